"""Properties of `Problem` over seeded random geometries."""

import json
import pickle
import random
from dataclasses import replace
from math import prod

import numpy as np
import pytest

import algosel
from algosel.problem import ACTIVATIONS, DIRECTIONS, LAYOUTS, PRECISIONS, Problem, fields


def draw(rng, rank, direction):
    """Arguments of a problem that fits."""

    def sides(low, high):
        return [rng.randint(low, high) for _ in range(rank)]

    taps, dilation, groups = sides(1, 4), sides(1, 3), rng.randint(1, 3)
    padding = rng.choice(["same", "valid", sides(0, 3), sides(0, 3), 1])
    sizes = [(size - 1) * step + rng.randint(2, 6) for size, step in zip(taps, dilation, strict=True)]
    finishes = direction != "weight_grad"
    return {
        "n": rng.randint(1, 3),
        "c": groups * rng.randint(1, 3),
        "k": groups * rng.randint(1, 3),
        **dict(zip("dhw"[-rank:], sizes, strict=True)),
        **dict(zip("trs"[-rank:], taps, strict=True)),
        "stride": 1 if padding == "same" else sides(1, 3),
        "padding": padding,
        "dilation": dilation,
        "groups": groups,
        "precision": rng.choice(PRECISIONS),
        "layout": rng.choice(LAYOUTS),
        "weight_layout": rng.choice([None, *LAYOUTS]),
        "bias": rng.random() < 0.5,
        "activation": rng.choice(ACTIVATIONS) if finishes else None,
        "residual": finishes and rng.random() < 0.5,
        "direction": direction,
    }


@pytest.fixture(params=[(rank, direction) for rank in (2, 3) for direction in DIRECTIONS], ids=str)
def drawn(request):
    rng = random.Random(str(request.param))
    return [draw(rng, *request.param) for _ in range(60)]


@pytest.mark.filterwarnings("ignore:Using padding='same'")
def test_operands_and_work_are_those_of_pytorchs_convolution(drawn):
    """With ones for data, each value of a result counts the products in it."""
    torch = pytest.importorskip("torch")
    formats = {4: torch.channels_last, 5: torch.channels_last_3d}
    for arguments in drawn:
        problem = Problem(**arguments)
        x, w = (torch.ones(each, requires_grad=True) for each in (problem.input_shape, problem.weight_shape))
        window = {name: arguments[name] for name in ("stride", "padding", "dilation", "groups")}
        y = getattr(torch, f"conv{problem.rank}d")(x, w, **window)
        dx, dw = torch.autograd.grad(y.sum(), (x, w))
        read, result = {
            "forward": ({"input": x, "weight": w}, y),
            "input_grad": ({"output": y, "weight": w}, dx),
            "weight_grad": ({"input": x, "output": y}, dw),
        }[problem.direction]
        first, second, *extras, last = problem.operands
        assert {each.role: each.shape for each in (first, second)} == {k: v.shape for k, v in read.items()}
        assert last.shape == result.shape and last.written and not (first.written or second.written)
        channels = result.shape[0 if result is dw else 1]
        expected = [("bias", (channels,), result is dw)] * problem.bias
        expected += [("residual", result.shape, False)] * problem.residual
        assert [(each.role, each.shape, each.written) for each in extras] == expected
        assert result.max() <= problem.terms and 2 * result.sum() <= problem.flops
        if not any(problem.pad_after):
            assert 2 * result.sum() == problem.flops
        large = [each for each in problem.operands if each.role != "bias"]
        assert sum(each.size_bytes for each in large) == problem.least_bytes
        for each in large:
            layout = formats[x.ndim] if each.layout == "nhwc" else torch.contiguous_format
            assert each.strides == torch.empty(each.shape, memory_format=layout).stride()
            assert each.layout == (problem.weight_layout if each.role == "weight" else problem.layout)
            assert each.size_bytes == prod(each.shape) * (4 if "32" in problem.precision else 2)


def test_every_stored_form_gives_the_same_problem_back(drawn):
    problems = [Problem(**arguments) for arguments in drawn]
    for problem in problems:
        for copy in (
            fields.problem_of(dict(zip(fields.COLUMNS, fields.row_of(problem), strict=True))),
            Problem(**json.loads(json.dumps(problem.to_dict()))),
            eval(repr(problem)),
            pickle.loads(pickle.dumps(problem)),
            replace(problem),
        ):
            assert (copy, hash(copy), vars(copy)) == (problem, hash(problem), vars(problem))
    assert len({str(each) for each in problems}) == len(set(problems))


def test_a_forward_2d_problem_reads_as_in_the_first_release():
    sizes = {"n": 2, "c": 4, "h": 9, "w": 8, "k": 6, "r": 3, "s": 2}
    problem = Problem(
        **sizes, stride=(2, 1), padding=1, groups=2, layout="nhwc", weight_layout="nchw", bias=True
    )
    assert str(problem) == "2x4x9x8 * 6x2x3x2 stride 2x1 padding 1 groups 2 fp32 nhwc weights nchw bias"
    problem = Problem(**sizes, padding="same", dilation=3, precision="bf16", activation="silu")
    assert str(problem) == "2x4x9x8 * 6x4x3x2 padding same dilation 3 bf16 nchw silu"
    assert repr(problem) == (
        "Problem(n=2, c=4, h=9, w=8, k=6, r=3, s=2, stride=(1, 1), padding='same', dilation=(3, 3), "
        "groups=1, precision='bf16', layout='nchw', weight_layout='nchw', bias=False, activation='silu')"
    )
    assert json.dumps(problem.to_dict()) == (
        '{"n": 2, "c": 4, "h": 9, "w": 8, "k": 6, "r": 3, "s": 2, "stride": [1, 1], "padding": "same", '
        '"dilation": [3, 3], "groups": 1, "precision": "bf16", "layout": "nchw", "weight_layout": "nchw", '
        '"bias": false, "activation": "silu"}'
    )


SMALL = {"n": 1, "c": 2, "h": 5, "w": 5, "k": 2, "r": 3, "s": 3}


@pytest.mark.parametrize(
    ("given", "spelled", "kind", "slope"),
    [
        ("hardswish", "hardswish", "hardswish", 0),
        ("leaky_relu", "leaky_relu", "leaky_relu", 0.01),
        ("leaky_relu(1e-2)", "leaky_relu", "leaky_relu", 0.01),
        ("leaky_relu(.20)", "leaky_relu(0.2)", "leaky_relu", 0.2),
        ("leaky_relu(-1)", "leaky_relu(-1.0)", "leaky_relu", -1),
    ],
)
def test_an_activation_has_one_spelling(given, spelled, kind, slope):
    problem = Problem(**SMALL, activation=given)
    assert (problem.activation, problem.activation_kind, problem.slope) == (spelled, kind, slope)
    assert problem == fields.problem_of(dict(zip(fields.COLUMNS, fields.row_of(problem), strict=True)))
    assert problem != Problem(**SMALL, activation="leaky_relu(0.3)")


@pytest.mark.parametrize("given", ["leaky_relu()", "leaky_relu(nan)", "leaky_relu(inf)", "relu(0.2)", 0.2])
def test_a_slope_is_a_finite_number_of_leaky_relu(given):
    with pytest.raises(algosel.ArgumentError, match="activation must be one of"):
        Problem(**SMALL, activation=given)


@pytest.mark.parametrize("device", ["cpu", "h100"])
@pytest.mark.parametrize(("direction", "suffix"), [("input_grad", "_dgrad:"), ("weight_grad", "_wgrad:")])
def test_a_gradient_is_ranked_among_its_own_algorithms(direction, suffix, device):
    decision = algosel.explain(Problem(**SMALL, direction=direction), device=device)
    assert decision.candidates and all(suffix in each.id for each in decision.candidates)


@pytest.mark.parametrize(
    ("wrong", "message"),
    [
        ({"d": 0}, "d must be at least 1"),
        ({"t": 2}, "more than the padded input of 1x5x5"),
        ({"d": 3, "stride": (1, 2)}, "stride must be one integer or three"),
        ({"stride": (1, 1, 2)}, "stride must be one integer or two"),
        ({"d": 3, "stride": (2, 1, 1), "padding": "same"}, "needs stride 1"),
        ({"direction": "backward"}, "direction must be one of"),
        ({"direction": "weight_grad", "residual": True}, "no residual"),
        ({"residual": np.ones(3)}, "residual must be True or False"),
    ],
)
def test_mistakes_in_the_new_fields_are_named(wrong, message):
    with pytest.raises(algosel.AlgoselError, match=message):
        Problem(**SMALL, **wrong)
