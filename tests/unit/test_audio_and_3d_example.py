"""examples/audio_and_3d.py and its models, at small sizes on the CPU."""

from dataclasses import replace
from functools import partial
from importlib import import_module

import pytest

import algosel
from algosel.dispatch.call import Call

torch = pytest.importorskip("torch")
example = import_module("audio_and_3d")

CPU = torch.device("cpu")


def shrunk(name, input_shape, *sizes):
    task = example.TASKS[name]
    return replace(task, build=partial(task.build, *sizes), input_shape=input_shape)


SMALL = {
    "hifigan": shrunk("hifigan", (1, 80, 12), 8, (8,)),
    "unet3d": shrunk("unet3d", (2, 1, 8, 8, 8), (4, 8)),
    "video_vae": shrunk("video_vae", (1, 16, 2, 3, 4), (8, 4), 1),
}


@pytest.fixture(autouse=True)
def quick(no_known_losses, monkeypatch):
    monkeypatch.setattr(example, "SECONDS", 0)
    monkeypatch.setattr("algosel.bench.turns.LEAST_ROUNDS", 1)
    torch.manual_seed(0)


def spoil(monkeypatch, factor, wanted):
    right = Call.run

    def run(call, *arguments):
        result = right(call, *arguments)
        return result * factor if wanted(call.request) else result

    monkeypatch.setattr(Call, "run", run)


def test_it_prints_a_row_for_each_setting_and_routes_every_call(capsys):
    assert example.run(SMALL, CPU) == []
    printed = capsys.readouterr()
    rows = [line.strip("| ").split(" | ") for line in printed.out.splitlines()[2:]]
    assert [row[:3] for row in rows] == [
        ["hifigan", "inference", "default"],
        ["hifigan", "inference", "bf16"],
        ["unet3d", "training step", "bf16 autocast"],
        ["video_vae", "inference", "bf16"],
    ]
    assert not printed.err


@pytest.mark.parametrize("factor", [-1, float("nan")])
@pytest.mark.parametrize("name", SMALL)
def test_it_notices_wrong_results(name, factor, monkeypatch):
    spoil(monkeypatch, factor, lambda request: True)
    faults = example.run({name: SMALL[name]}, CPU)
    assert sum("the results differ" in fault for fault in faults) == len(SMALL[name].settings)


@pytest.mark.parametrize("function", ["conv_transpose", "conv_input", "conv_weight"])
def test_it_notices_a_small_error_in_one_kind_of_call(function, monkeypatch):
    spoil(monkeypatch, 1.05, lambda request: request.function == function)
    faults = example.run({"unet3d": SMALL["unet3d"]}, CPU)
    assert any("the layer differs" in fault for fault in faults)


@pytest.mark.parametrize("name", SMALL)
def test_it_compiles_ahead_for_the_problems_that_are_routed(name):
    task = SMALL[name]
    case = example.make_case(task.build(), torch.randn(task.input_shape), task.settings[-1], task.loss)
    foreseen = {each for problems in case.layers() for each in problems}
    with algosel.torch.enable() as routing:
        case.work()
    routed = {route.problem for route in routing.routes}
    assert routed <= foreseen
    assert len(foreseen - routed) == (name == "unet3d")  # the gradient of the scans


@pytest.mark.parametrize(
    ("name", "output_shape"),
    [("hifigan", (1, 1, 204800)), ("unet3d", (2, 3, 128, 128, 128)), ("video_vae", (1, 3, 8, 480, 832))],
)
def test_the_sizes_are_those_in_the_manual(name, output_shape):
    task = example.TASKS[name]
    with torch.device("meta"), torch.no_grad():
        assert task.build()(torch.empty(task.input_shape)).shape == output_shape


@torch.no_grad()
def test_a_video_frame_depends_on_earlier_latents_and_not_on_later_ones():
    decoder, latents = SMALL["video_vae"].build(), torch.randn(1, 16, 3, 3, 4)
    changed = latents.clone()
    changed[:, :, 1] += 1
    differs = (decoder(latents) != decoder(changed)).any(dim=(0, 1, 3, 4))
    assert differs.tolist() == [False, False, True, True, True, True]


def test_an_unknown_name_lists_the_models():
    with pytest.raises(SystemExit, match="unknown model 'wan'; choose from hifigan, unet3d, video_vae"):
        example.main(["hifigan", "wan"])
