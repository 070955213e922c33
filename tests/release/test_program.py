"""A program written for release 0.1.0 (commit 54d3ccf), against which it passes.

It uses only what that release's manual names. If it fails, a promise is broken: mend the package, not this.
"""

import csv
import json
import math
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import algosel

LAYERS = Path(__file__).with_name("layers.csv")
FAMILIES = ["direct", "unroll_gemm", "implicit_gemm", "winograd", "fft"]
SHAPE = "--input 2x8x12x12 --weight 16x8x3x3 --padding 1"
PASTED = "MIOpenDriver convfp16 -n 8 -c 64 -H 56 -W 56 -k 64 -y 3 -x 3 -p 1 -q 1"
DECISION = "problem device chosen source candidates refused cautions"
PROBLEM = algosel.Problem(n=2, c=8, h=12, w=12, k=16, r=3, s=3, padding=1)

rng = np.random.default_rng(0)
X, W, BIAS = (rng.standard_normal(shape, np.float32) for shape in ((2, 8, 12, 12), (16, 8, 3, 3), 16))


def expected(stride=1):
    """With a padding of 1 and the bias."""
    padded = np.pad(X.astype(float), ((0, 0), (0, 0), (1, 1), (1, 1)))
    windows = np.lib.stride_tricks.sliding_window_view(padded, (3, 3), (2, 3))[:, :, ::stride, ::stride]
    return np.einsum("ncpqrs,kcrs->nkpq", windows, W) + BIAS[:, None, None]


def assert_close(found, wanted):
    np.testing.assert_allclose(found, wanted, atol=2e-4)


def assert_keys(found, names):
    """Later releases may add keys."""
    assert not set(names.split()) - set(found)


def test_conv2d():
    assert_close(algosel.conv2d(X, W, BIAS, 2, 1, 1, 1), expected(stride=2))
    assert_close(algosel.conv2d(X[0], W, BIAS, padding="same"), expected()[0])
    assert_close(algosel.conv2d(X, W, BIAS, padding="valid"), expected()[:, :, 1:-1, 1:-1])
    assert algosel.conv2d(X[:0], W).shape == (0, 16, 10, 10)
    for family in FAMILIES:
        assert_close(algosel.conv2d(X, W, BIAS, padding=1, algorithm=family), expected())
    for dtype in (np.float16, np.float64, np.complex64, np.int32):
        y = algosel.conv2d(np.ones((1, 2, 3, 3), dtype), np.ones((1, 2, 3, 3), dtype))
        assert (y.dtype, y.item()) == (dtype, 18)

    out = np.empty((2, 16, 12, 12), np.float32)
    y = algosel.conv2d(
        input=X,
        weight=W,
        bias=BIAS,
        stride=(1, 1),
        padding=[1],
        dilation=np.int64(1),
        groups=1,
        activation="relu6",
        precision="tf32",
        algorithm=["direct", "fft"],
        workspace_limit=0,
        out=out,
    )
    assert y is out
    assert_close(y, expected().clip(0, 6))


def test_activations():
    y = expected()
    gelu = y * (1 + np.vectorize(math.erf)(y / math.sqrt(2))) / 2
    for name, wanted in {"relu": y.clip(0), "silu": y / (1 + np.exp(-y)), "gelu": gelu}.items():
        assert_close(algosel.conv2d(X, W, BIAS, padding=1, activation=name), wanted)


def test_prepare_and_options():
    weight = W.copy()
    layer = algosel.prepare(
        weight,
        BIAS,
        1,
        1,
        1,
        1,
        activation="relu",
        precision="fp32",
        algorithm="fft",
        workspace_limit=1 << 24,
    )
    weight[:] = 0
    assert_close(layer(X), expected().clip(0))
    with algosel.options(precision="tf32", algorithm="winograd", workspace_limit=64 << 20, model=None):
        decision = algosel.explain(X, W, padding=1)
    assert decision.problem.precision == "tf32" and decision.chosen.startswith("winograd")


def test_problem():
    fields = {"n": 2, "c": 8, "h": 9, "w": 10, "k": 4, "r": 3, "s": 1, "stride": [2, 1], "padding": [1, 0]}
    fields |= {"dilation": [1, 1], "groups": 2, "precision": "fp16", "layout": "nhwc"}
    fields |= {"weight_layout": "nchw", "bias": True, "activation": "silu"}
    problem = algosel.Problem(**fields)
    assert json.loads(json.dumps(problem.to_dict())) == fields
    assert json.loads(json.dumps({name: getattr(problem, name) for name in fields})) == fields
    assert len({problem, algosel.Problem(**fields), PROBLEM}) == 2
    assert (
        str(problem) == "2x8x9x10 * 4x4x3x1 stride 2x1 padding 1x0 groups 2 fp16 nhwc weights nchw bias silu"
    )
    with pytest.raises(AttributeError):
        problem.n = 3


@pytest.mark.parametrize("device", ["cpu", "h100", "h200"])
def test_decision(device):
    decision = algosel.explain(X, W, padding=1, device=device)
    assert isinstance(decision, algosel.Decision)
    assert (decision.problem, decision.device, decision.source) == (PROBLEM, device, "model")
    assert decision.chosen == decision.candidates[0].id and decision.chosen in str(decision)
    times_us = [each.predicted_us for each in decision.candidates]
    assert times_us == sorted(times_us)
    for each in decision.candidates:
        low, high = each.interval_us
        assert each.family in FAMILIES and each.workspace_bytes >= 0 and 0 < low < high
    assert decision.refused and all(each.algorithm and each.reason for each in decision.refused)

    data = json.loads(json.dumps(decision.to_dict()))
    assert_keys(data, DECISION)
    assert_keys(data["candidates"][0], "id family predicted_us workspace_bytes interval_us")
    assert_keys(data["refused"][0], "algorithm reason")

    last = decision.candidates[-1].id
    pinned = algosel.explain(PROBLEM, algorithm=last, workspace_limit=1 << 30, device=device)
    assert (pinned.chosen, pinned.source) == (last, "pinned")
    far = algosel.Problem(n=10**6, c=1, h=3, w=3, k=1, r=1, s=1)
    assert "batch size" in algosel.explain(far, device=device).cautions[0]


def test_errors_and_warnings(tmp_path):
    assert issubclass(algosel.AlgoselError, RuntimeError)
    for name in ("ArgumentError", "ArgumentTypeError", "RefusedError", "BackendError", "FileError"):
        assert issubclass(getattr(algosel, name), algosel.AlgoselError)
    with pytest.raises(ValueError) as caught:
        algosel.conv2d(X, W, stride=0)
    assert caught.type is algosel.ArgumentError
    with pytest.raises(TypeError) as caught:
        algosel.conv2d(X, W.astype(np.float16))
    assert caught.type is algosel.ArgumentTypeError
    with pytest.raises(algosel.RefusedError):
        algosel.conv2d(X, W, stride=2, algorithm="winograd")
    with pytest.raises(algosel.FileError), algosel.options(model=tmp_path):
        algosel.conv2d(X, W)
    with pytest.warns(RuntimeWarning):
        assert algosel.explain(X, W, algorithm="fft:retired").candidates[0].family == "fft"


def test_torch(shell):
    torch = pytest.importorskip("torch")
    x, w, bias = (torch.tensor(each, requires_grad=True) for each in (X, W, BIAS))
    algosel.conv2d(x, w, bias, padding=1).sum().backward()
    assert_close(w.grad, torch.nn.grad.conv2d_weight(x, w.shape, torch.ones(2, 16, 12, 12), 1, 1).detach())

    layer = torch.nn.Conv2d(8, 16, 3, padding=1)
    layer.load_state_dict({"weight": w, "bias": bias})
    with algosel.torch.enable() as routing, torch.no_grad():
        for _ in range(2):
            assert_close(layer(x), expected())
        torch.nn.functional.conv2d(x.double(), w.double())
    routed, left = sorted(routing.routes, key=lambda each: -each.calls)
    assert (routed.calls, routed.problem.k) == (2, 16) and routed.call in str(routing)
    assert (routed.chosen is None) != (routed.reason is None)
    assert (left.calls, left.problem, left.chosen) == (1, None, None) and left.reason
    routing.save("calls.csv")
    (saved,) = shell("explain --workload calls.csv --device cpu --json")
    assert (saved["count"], algosel.Problem(**saved["problem"])) == (2, routed.problem)

    routing = algosel.torch.enable()
    algosel.torch.disable()
    layer(x)
    with pytest.raises(algosel.FileError):
        routing.save("none.csv")


def test_explain(shell):
    flags = "--stride 2x1 --dilation 1 --groups 1 --precision fp16 --layout nhwc --bias --activation relu"
    limits = "--algorithm direct --algorithm implicit_gemm --workspace-limit 64MiB"
    found = shell(f"explain {SHAPE} {flags} {limits} --device h100 --all --html page.html --json")
    assert_keys(found, DECISION)
    assert_keys(found["roofline"], "flops bytes peak_flops_per_us peak_bytes_per_us floor_us limit")
    assert found["chosen"] in Path("page.html").read_text()
    first, second, *_ = found["candidates"]
    assert found["margin"] == pytest.approx(second["predicted_us"] / first["predicted_us"])
    predicted_us = {each["id"]: each["predicted_us"] for each in found["candidates"]}
    assert {each["id"] for each in found["analysis"]} == set(predicted_us)
    for each in found["analysis"]:
        assert_keys(each, "arithmetic launches roofline bound compute_us memory_us latency_us")
        assert_keys(each["contributions"][1], "feature value factor text")
        factor = math.prod(part["factor"] for part in each["contributions"])
        assert each["estimate_us"] * factor == pytest.approx(predicted_us[each["id"]], rel=1e-4)

    measured = shell(f"explain {SHAPE} --device cpu --measure --json")["measurement"]
    assert measured["cost_of_choice"] == pytest.approx(measured["chosen_us"] / measured["fastest_us"])
    assert measured["fastest"] in {each["id"] for each in measured["candidates"]}
    assert_keys(measured["candidates"][0], "id status measured_us note")

    steps = shell("explain --gemm 64 32 16 --vary m=64..256 --device h200 --json")
    assert [each["varied"] for each in steps] == [{"m": 64}, {"m": 128}, {"m": 256}]
    assert_keys(steps[1], "new_winner")
    assert "fp16" in shell("explain --device h100", PASTED)


def test_workloads(shell):
    table = "layer batch in_channels input_size out_channels kernel_size pad_h pad_w\nconv 2 8 12 16 3 1 1\n"
    Path("a.tsv").write_text(table.replace(" ", "\t"), "utf-16")
    layer = {"name": "conv", "input": [2, 8, 12, 12], "weight": [16, 8, 3, 3], "padding": 1}
    Path("b.json").write_text(json.dumps({"layers": [layer]}))
    Path("c.json").write_text(json.dumps(shell("explain --workload b.json --device cpu --json")))
    for name in ("a.tsv", "b.json", "c.json"):
        (found,) = shell(f"explain --workload {name} --device cpu --json")
        assert (found["name"], found["count"], algosel.Problem(**found["problem"])) == ("conv", 1, PROBLEM)


def test_profile(shell):
    found = shell(f"profile {SHAPE} --algorithm winograd --workspace-limit 1GiB --device cpu --json")
    assert_keys(found, "device total_us layers one_off")
    assert_keys(found["one_off"][0], "name time_us bytes")
    assert {each["name"] for each in found["one_off"]} == {"choice", "first_call"}
    (layer,) = found["layers"]
    assert_keys(layer, "name count problem chosen predicted_us time_us floor_us steps")
    assert_keys(layer["steps"][0], "name runs time_us share flops bytes peak_flops_per_us peak_bytes_per_us")
    assert_keys(layer["steps"][0], "compute_share memory_share limit kernels")


def test_sweep_train_evaluate_and_use_the_model(shell, monkeypatch):
    Path("test.csv").write_text("".join(LAYERS.read_text().splitlines(keepends=True)[:2]))
    swept = shell("sweep --vary n=1,2 --device cpu --budget 100 --out timings --json --workload", LAYERS)
    assert_keys(swept, "device device_name folder seconds ended measured statuses already_stored")
    assert swept["problems"] == 8
    manifest = json.loads(Path("timings/manifest.json").read_text())
    assert manifest["format"] == "algosel-measurements"
    assert_keys(manifest, "version device driver method")

    card = shell("train timings --out first --exclude test.csv --json")
    assert card == json.loads(Path("first/model_card.json").read_text())
    assert "test.csv" in Path("first/model_card.md").read_text()
    scored = shell("evaluate timings --model first --device cpu --json")
    assert_keys(scored, "model model_device model_device_name datasets device device_name problems novel")
    assert_keys(scored, "retired_rows outdated_measurements outdated_model")
    assert_keys(scored["host"], "choose_ms model_ms load_ms")
    assert set(scored["evaluation"]) == set(card["validation"])
    assert (scored["scored"], scored["trained_on"]) == ("unseen", 6)

    shell("train timings --base first --out second")
    shutil.rmtree("first")  # the second is complete in itself
    stored = json.loads(Path("second/model.json").read_text())
    assert_keys(stored, "format version forest_sha256 device_key device_name device_kind features algorithms")
    assert_keys(stored, "default_offset coarse_trees shortlist device_processors default_band kernels")
    assert_keys(stored, "estimates margin")
    assert_keys(stored["algorithms"][0], "name config_fields offset details near far")
    guided = "sweep --model second --exclude test.csv --device cpu --out guided --json --workload"
    assert shell(guided, LAYERS)["problems"] == 3

    with algosel.options(model="second"):
        named = algosel.explain(X, W, padding=1).to_dict()
    assert named != algosel.explain(X, W, padding=1).to_dict()
    assert shell(f"explain {SHAPE} --model second --device cpu --json")["candidates"] == named["candidates"]
    monkeypatch.setenv("ALGOSEL_MODEL", "second")
    assert algosel.explain(X, W, padding=1).to_dict() == named


def test_tune_and_info(shell, monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path / "data"))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.delenv("ALGOSEL_CACHE", raising=False)
    tuned = shell("tune --budget 1 --device cpu --json --workload", LAYERS)
    assert_keys(tuned, "device device_name seconds interrupted measured faults problems validation installed")
    assert_keys(tuned, "set_aside winners")
    assert (tuned["workload_problems"], tuned["folder"]) == (4, str(tmp_path / "data/algosel/models/cpu"))

    info = shell("info --device cpu --json")
    assert info["version"] == algosel.__version__ and algosel.__version__ in shell("--version")
    assert_keys(info, "device device_name processors compute_capability versions missing")
    assert_keys(info["model"], "origin folder trained_on predates_kernels changed_algorithms ignored")
    assert (info["model"]["winners"], info["model"]["outdated_winners"]) == (tuned["winners"], 0)
    assert_keys(info["caches"]["tuning"], "folder files bytes")
    assert info["caches"]["kernels"]["folder"] == str(tmp_path / "cache/algosel")
    assert_keys(shell("tune --reset --device cpu --json"), "device device_name folder removed restored kept")

    shutil.copytree(shell("info --device h200 --json")["model"]["folder"], "copied")
    assert shell("info --device h200 --model copied --json")["model"]["origin"] == "named"


def test_bench(shell):
    pytest.importorskip("torch")
    filters = "--name pointwise --family dense --precision fp32 --layout nhwc --batch 1"
    more = "--algorithm direct --prepared --device cpu --out rows.csv --json"
    (row,) = shell(f"bench {filters} {more} --workload", LAYERS)
    columns = "name family speed_up status note chosen source algosel_us prepared_us peer_us autotuned_us"
    columns += " difference device_name peer versions algorithm"
    assert_keys(row, f"problem {columns}")
    with open("rows.csv") as file:
        assert_keys(next(csv.reader(file)), f"n c h w k r s precision layout {columns}")
    assert row["status"] == "ok" and row["speed_up"] == pytest.approx(
        row["peer_us"] / row["algosel_us"], 0.01
    )
    assert "| pointwise |" in shell("bench --from rows.csv --markdown")


def test_warmup(shell, monkeypatch, tmp_path):
    if shell("info --device h100 --json")["versions"]["nvrtc"] is None:
        pytest.skip("needs NVRTC")
    monkeypatch.setenv("ALGOSEL_CACHE", str(tmp_path / "kernels"))
    layer = "MIOpenDriver conv -n 1 -c 8 -H 9 -W 9 -k 8 -y 3 -x 3 -g 8"
    found = shell("warmup --vary n=1,2 --precision fp16 --layout nhwc --device h100 --json --workload", layer)
    assert (found["device"], found["problems"], found["cache"]) == ("h100", 2, str(tmp_path / "kernels"))
    assert found["kernels"] == shell("info --device h100 --json")["caches"]["kernels"]["files"] > 0


def test_exit_statuses_and_the_flags_that_no_other_test_here_gives(shell):
    assert shell("explain --workload absent.csv", status=1).count("\n") == 1
    shell("explain --no-such-option", status=2)
    for command, flags in {
        "sweep": "--ray",
        "bench": "--model",
        "warmup": "--model --all",
        "profile": "--model --workload --stride --dilation --groups --precision --layout --bias --activation",
    }.items():
        assert_keys(shell(f"{command} --help").split(), flags)


def test_the_variables_for_a_gpu_do_no_harm_on_the_cpu():
    code = "import algosel, numpy; x = numpy.ones((1, 2, 3, 3), 'f'); print(algosel.conv2d(x, x).item())"
    variables = {"ALGOSEL_NVTX": "1", "ALGOSEL_OVERLAP": "0", "ALGOSEL_PORTABLE": "1"}
    assert (
        subprocess.check_output([sys.executable, "-c", code], env=os.environ | variables).strip() == b"18.0"
    )
