"""Every algorithm's kernels compile, and take the arguments and the block that their plans give them."""

import itertools

import pytest

from algosel.algorithms.cuda.depthwise.algorithm import DirectDepthwise
from algosel.algorithms.cuda.depthwise.tiling import usable_tiles
from algosel.algorithms.cuda.direct import Direct
from algosel.algorithms.cuda.wgmma.algorithm import ImplicitGemmWgmma
from algosel.algorithms.cuda.wgmma.table import Tile
from algosel.algorithms.registry import ALGORITHMS, candidates
from algosel.backends.cuda import compiler, probes
from algosel.backends.cuda.program import Int64, Kernel, Launch, Pointer, TensorMap
from algosel.backends.cuda.structs import words
from algosel.device import H100
from algosel.errors import BackendError
from algosel.problem import DIRECTIONS, LAYOUTS, PRECISIONS, Problem
from algosel.resources import data_folder
from tests.support import cubin
from tests.support.gpus import A100, OTHER_GPUS, accepted_problems, candidates_of

pytestmark = pytest.mark.usefixtures("nvrtc")
every_algorithm = pytest.mark.parametrize("algorithm", ALGORITHMS["cuda"], ids=lambda each: each.name)


def size_of(argument):
    if isinstance(argument, tuple):
        return 4 * len(words(argument))
    return {TensorMap: 128, Pointer: 8, Int64: 8, int: 4, float: 4}[type(argument)]


def launches_of(program):
    return [s for s in (*program.all_steps, *program.filter_steps, *program.steps) if isinstance(s, Launch)]


def check_compiled(algorithm, problem, device, turn):
    offered = candidates_of(algorithm, problem, device)
    for launch in launches_of(offered[turn % len(offered)].plan(problem, device)):
        found = cubin.signature(compiler.cubin(launch.kernel, device.arch), launch.kernel.entry, device.arch)
        assert found.parameter_bytes == [size_of(argument) for argument in launch.arguments], launch
        assert launch.threads <= found.most_threads, launch
        assert found.static_shared_bytes + launch.shared_bytes <= device.shared_bytes, launch


@every_algorithm
def test_each_precision_and_layout_on_hopper(algorithm):
    assert accepted_problems(algorithm), "no random problem reaches this algorithm"
    for turn, mode in enumerate(itertools.product(PRECISIONS, LAYOUTS)):
        for problem in [p for p in accepted_problems(algorithm) if (p.precision, p.layout) == mode][:1]:
            check_compiled(algorithm, problem, H100, turn)


@pytest.mark.parametrize("device", OTHER_GPUS, ids=lambda device: f"sm_{device.arch}")
def test_what_applies_on_another_gpu(device):
    applying = [algorithm for algorithm in ALGORITHMS["cuda"] if accepted_problems(algorithm, device)]
    assert {"direct", "fft"} <= {algorithm.name for algorithm in applying}
    turn = OTHER_GPUS.index(device)
    for algorithm in applying:
        problems = accepted_problems(algorithm, device)
        check_compiled(algorithm, problems[turn % len(problems)], device, turn)


@pytest.mark.parametrize("direction", DIRECTIONS)
def test_the_timers_check_of_a_volume(direction):
    problem = Problem(n=1, c=2, d=3, h=3, w=3, k=2, t=2, r=2, s=2, bias=True, direction=direction)
    arena = probes.Arena.of(problem, 0, H100)
    for launch in probes.setup(arena, dict.fromkeys(arena.bands, slice(0, 2)), H100).steps:
        found = cubin.signature(compiler.cubin(launch.kernel, H100.arch), launch.kernel.entry, H100.arch)
        assert found.parameter_bytes == [size_of(argument) for argument in launch.arguments], launch


def test_every_source_file_is_reached():
    reached = {
        launch.kernel.source
        for device in (H100, A100)
        for algorithm in ALGORITHMS["cuda"]
        for problem in accepted_problems(algorithm, device)[:60]
        for candidate in candidates_of(algorithm, problem, device)
        for launch in launches_of(candidate.plan(problem, device))
    }
    assert reached == {path.stem for path in data_folder("kernels").glob("*.cu")} - {"timer", "timer_3d"}


@pytest.mark.parametrize("arch", [80, 90, 120])
def test_the_signature_of_a_known_kernel(arch):
    problem = Problem(n=1, c=1, h=1, w=1, k=1, r=1, s=1)
    (kernel,) = candidates_of(Direct(), problem)[0].plan(problem, H100).kernels
    found = cubin.signature(compiler.cubin(kernel, arch), kernel.entry, arch)
    assert found == cubin.Signature([8, 8, 8, 8, 68, 4, 4, 4, 8], 128, 128 * (16 + 4))


@pytest.mark.parametrize(
    ("precision", "side", "tile"),
    [
        ("fp16", 3, Tile(128, 256, 128, 1, 1, team=2)),
        ("bf16", 3, Tile(256, 64, 128, 1, 1, taps=3)),
        ("fp16", 1, Tile(256, 128, 128, 1, 1, resident=1)),
        ("fp16", 1, Tile(64, 64, 64, 4, 2)),
        ("tf32", 1, Tile(128, 256, 128, 1, 1)),
        ("fp32", 3, Tile(128, 128, 128, 1, 1)),
    ],
    ids=lambda value: getattr(value, "id", value),
)
def test_hoppers_products_stay_asynchronous_and_in_registers(precision, side, tile):
    """The assembler serialises them with no more than a note, and the results stay right."""
    problem = Problem(n=8, c=256, h=32, w=32, k=256, r=side, s=side, precision=precision)
    kernel = ImplicitGemmWgmma().plan(problem, tile, H100).steps[-1].kernel
    _, log = compiler.build(kernel, H100.arch, "--ptxas-options=-v")
    assert " 0 bytes spill stores" in log
    assert "Performance Loss" not in log


@pytest.mark.parametrize("direction", ["input_grad", "weight_grad"])
@pytest.mark.parametrize(("precision", "layout", "stride"), [("bf16", "nhwc", 1), ("tf32", "nchw", 2)])
def test_so_do_those_of_its_gradients(direction, precision, layout, stride):
    sizes = {"n": 32, "c": 256, "h": 32, "w": 32, "k": 256, "r": 3, "s": 3, "padding": 1, "stride": stride}
    problem = Problem(**sizes, precision=precision, layout=layout, direction=direction, bias=True)
    best = next(each for each in candidates(problem, H100)[0] if "wgmma" in each.id)
    (kernel,) = (each for each in best.plan(problem, H100).kernels if "wgmma" in each.source)
    _, log = compiler.build(kernel, H100.arch, "--ptxas-options=-v")
    assert " 0 bytes spill stores" in log
    assert "Performance Loss" not in log


@pytest.mark.parametrize(("side", "precision"), [(9, "fp32"), (11, "fp32"), (11, "fp16"), (21, "fp16")])
def test_large_depthwise_filters_stay_in_registers(side, precision):
    problem = Problem(
        n=2, c=64, h=80, w=80, k=64, r=side, s=side, groups=64, precision=precision, layout="nhwc"
    )
    for tile, _, _ in usable_tiles(problem):
        (kernel,) = DirectDepthwise().plan(problem, tile, H100).kernels
        assert " 0 bytes spill stores" in compiler.build(kernel, H100.arch, "--ptxas-options=-v")[1], tile.id


def test_a_failure_carries_the_compilers_log():
    with pytest.raises(BackendError, match=r"(?s)could not compile.*PIXELS"):
        compiler.build(Kernel.of("direct", PRECISION=0, ACTIVATION=0, FILTERS=1), 90)
