"""Gradients and transposed layers in tables, flags, grids and the sampler."""

import json
from collections import Counter
from dataclasses import replace
from itertools import islice

import pytest

from algosel import cli, workloads
from algosel.device import H100
from algosel.errors import FileError
from algosel.problem import DIRECTIONS, Problem
from algosel.workloads import grid, sampler

# What ConvTranspose2d(8, 6, 3, stride=2, padding=1, output_padding=(1, 0), groups=2) does to 2x8x5x7.
UP = Problem(n=2, c=6, h=10, w=13, k=8, r=3, s=3, stride=2, padding=1, groups=2, direction="input_grad")
WINDOW = {"stride": 2, "padding": 1, "groups": 2}
BY_SHAPES = {"input": "2x8x5x7", "weight": "8x3x3x3", "output_padding": "1x0", "transposed": 1, **WINDOW}
FLAGS = "--input 2x8x5x7 --weight 8x3x3x3 --stride 2 --padding 1 --groups 2 --transposed --output-padding 1x0"

pytestmark = pytest.mark.filterwarnings("error")


def explained(capsys, flags):
    assert cli.run(["explain", *flags.split(), "--device", "cpu", "--json"]) == 0
    printed = json.loads(capsys.readouterr().out)
    return [Problem(**each["problem"]) for each in (printed if isinstance(printed, list) else [printed])]


def test_a_transposed_row_has_the_layers_own_sizes(load):
    sizes = {"n": 2, "in_channels": 8, "h": 5, "w": 7, "out_channels": 6, "kernel_size": 3, **WINDOW}
    halves = {"output_padding_h": 1, "output_padding_w": 0}
    for row in (BY_SHAPES, sizes | halves | {"type": "ConvTranspose2d"}):
        assert (load(row).kind, load(row).problem) == ("transposed", UP)


@pytest.mark.parametrize(
    ("direction", "changes"),
    [
        ("forward", {"bias": True, "activation": "relu"}),
        ("input_grad", {"direction": "forward"}),
        ("weight_grad", {"direction": "weight_grad"}),
    ],
)
def test_the_direction_of_a_transposed_row_is_the_layers_own(load, direction, changes):
    row = BY_SHAPES | {"pass": direction, "bias": 1, "activation": "relu"}
    assert load(row).problem == replace(UP, **changes)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"output_padding": 2}, "must be smaller than the stride"),
        ({"padding": "same"}, "must be given in numbers"),
        ({"padding": 9}, "no output"),
        ({"weight": "6x4x3x3"}, "the weight takes 6 channels"),
        ({"transposed": 0, "weight": "6x4x3x3"}, "only a transposed layer"),
    ],
)
def test_an_impossible_transposed_layer_is_named(load, changes, message):
    with pytest.raises(FileError, match=message):
        load(BY_SHAPES | changes)


def test_miopens_transposed_mode_has_all_three_passes():
    line = "conv -n 2 -c 8 -H 5 -W 7 -k 6 -y 3 -x 3 -u 2 -v 2 -p 1 -q 1 -g 2 -m trans -Y 1 -F 0"
    found = [each.problem for each in workloads.load(line)]
    assert found == [replace(UP, direction=each) for each in ("input_grad", "forward", "weight_grad")]


def test_flags_and_their_variations_are_the_layers_own(capsys):
    assert explained(capsys, FLAGS) == [UP]
    assert explained(capsys, f"{FLAGS} --direction weight_grad") == [replace(UP, direction="weight_grad")]
    assert explained(capsys, f"{FLAGS} --vary h=5,6") == [UP, replace(UP, h=12)]
    assert explained(capsys, f"{FLAGS} --vary output_padding=0,1") == [replace(UP, h=9), replace(UP, w=14)]


def test_a_grid_over_directions_keeps_of_the_epilogue_what_each_has():
    layer = replace(UP, direction="forward", bias=True, activation="relu")
    found = set(grid.expand([layer], [f"direction={','.join(DIRECTIONS)}"]))
    assert found == {layer, UP, replace(UP, direction="weight_grad", bias=True)}


def test_a_grid_transposes_layers_and_varies_their_output_padding():
    plain = Problem(n=2, c=8, h=5, w=7, k=6, r=3, s=3, **WINDOW)
    assert set(grid.expand([plain], ["transposed=0,1", "output_padding=0,1x0"])) == {
        plain,
        UP,
        replace(UP, h=9),
    }
    assert set(grid.expand([UP], ["output_padding=0,1,2"])) == {replace(UP, h=9), replace(UP, w=14)}


def test_the_shipped_gradients_are_of_the_scoreboards_layers():
    layers = workloads.load("gradients")
    assert len({each.problem for each in layers}) == len(layers) == 480
    assert {each.problem.direction for each in layers} == set(DIRECTIONS[1:])
    assert workloads.layer_keys(layers) <= workloads.layer_keys(workloads.load("scoreboard"))


def test_the_sampler_draws_gradients_only_when_asked():
    def drawn(*directions):
        return list(islice(sampler.sample(H100, directions=directions), 200))

    assert drawn() == drawn("forward") and {each.direction for each in drawn()} == {"forward"}
    assert Counter(each.direction for each in drawn(*DIRECTIONS[1:])) == dict.fromkeys(DIRECTIONS[1:], 100)
