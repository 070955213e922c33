"""examples/lenet.py on the CPU, with a few images whose class is where their bright band lies."""

import gzip
import runpy
import struct
from pathlib import Path

import numpy as np
import pytest

import algosel
from algosel import workloads

torch = pytest.importorskip("torch")

OPTIONS = ["--device", "cpu", "--epochs", "8", "--batches", "4", "100"]


@pytest.fixture(scope="module")
def example():
    return runpy.run_path(Path(__file__).parents[2] / "examples" / "lenet.py")


@pytest.fixture
def folder(tmp_path):
    for name, count, opener, suffix in (("train", 12, gzip.open, ".gz"), ("t10k", 6, open, "")):
        labels = (np.arange(count) % 3).astype(np.uint8)
        images = np.random.default_rng(count).integers(0, 40, (count, 28, 28), np.uint8)
        images[np.arange(28) // 10 == labels[:, None]] = 255
        for kind, array in (("images", images), ("labels", labels)):
            with opener(tmp_path / f"{name}-{kind}-idx{array.ndim}-ubyte{suffix}", "wb") as file:
                file.write(struct.pack(f">{1 + array.ndim}I", 0x800 + array.ndim, *array.shape))
                file.write(array.tobytes())
    return tmp_path


def test_its_convolutions_are_the_scoreboards(example):
    problems = []
    network = example["LeNet"]()
    for layer in network.convolutions:
        layer.register_forward_hook(lambda m, x, _: problems.append(algosel.explain(x[0], m.weight).problem))
    network(example["scaled"](torch.zeros(1, 28, 28)))
    lenet = [layer for layer in workloads.load("scoreboard") if layer.name == "lenet"]
    assert set(map(workloads.layer_key, problems)) == workloads.layer_keys(lenet)


def test_it_learns_and_every_way_agrees(example, folder, capsys):
    example["main"]([str(folder), *OPTIONS])
    printed = capsys.readouterr().out
    rows = [line.split(" | ")[:3] for line in printed.splitlines() if "%" in line]
    ways = "PyTorch", "automatic", "direct", "unroll_gemm", "implicit_gemm", "fft"
    assert rows == [[f"| {batch}", way, "100.00%"] for batch in (4, 6) for way in ways]
    assert "winograd does not apply" in printed


def test_training_in_algosel_reaches_pytorchs_accuracy(example, folder, capsys, no_known_losses):
    accuracies = []
    for library in ("pytorch", "algosel"):
        example["main"]([str(folder), *OPTIONS, "--train-with", library])
        printed = capsys.readouterr()
        accuracies.append({line.split(" | ")[2] for line in printed.out.splitlines() if "%" in line})
    assert accuracies == [{"100.00%"}] * 2
    assert "40 convolutions ran in algosel and 0 in PyTorch" in printed.err


def test_it_fails_if_a_family_is_wrong(example, folder, monkeypatch):
    right = algosel.conv2d

    def wrong(x, w, algorithm=None, **options):
        return right(x, w, algorithm=algorithm, **options) * (algorithm != "fft")

    monkeypatch.setattr(algosel, "conv2d", wrong)
    with pytest.raises(SystemExit, match=r"disagree:\nfft at batch 4 puts [1-6] images"):
        example["main"]([str(folder), *OPTIONS])


@pytest.mark.parametrize(
    ("content", "cause"),
    [(None, "dataset-fashion-mnist"), (b"<html>", "IDX"), (b"\0\0\x08\x03\0", "be read")],
)
def test_missing_or_damaged_data_is_named(example, folder, content, cause):
    path = folder / "t10k-images-idx3-ubyte"
    path.unlink() if content is None else path.write_bytes(content)
    with pytest.raises(SystemExit, match=cause):
        example["main"]([str(folder), *OPTIONS])
