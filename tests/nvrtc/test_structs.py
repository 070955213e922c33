"""Each field of a struct that the host packs lies where the kernel's own source puts it."""

import re
from collections import namedtuple
from dataclasses import replace

import pytest

from algosel.algorithms.registry import ALGORITHMS
from algosel.backends.cuda import compiler
from algosel.backends.cuda.program import Launch
from algosel.backends.cuda.structs import words
from algosel.device import H100
from algosel.errors import BackendError
from algosel.problem import Problem
from algosel.resources import data_folder
from tests.support.gpus import A100, accepted_problems, candidates_of

pytestmark = pytest.mark.usefixtures("nvrtc")

# The types come from the kernel's parameter list, so a struct in the wrong place fails too.
PARAMETER = """
template <int AT, typename Kernel> struct Parameter;
template <typename First, typename... Rest> struct Parameter<0, void(First, Rest...)> { using Type = First; };
template <int AT, typename First, typename... Rest>
struct Parameter<AT, void(First, Rest...)> : Parameter<AT - 1, void(Rest...)> {};
"""


def assertions(struct, kind, path):
    """C++ that holds if `struct` has the fields of the type `kind`, with their offsets and sizes."""
    name, offset = path.replace(".", "_"), 0
    yield f"using {name} = {kind};"
    for field, value in struct._asdict().items():
        member, size = f"((({name}*)0)->{field})", 4 * len(words((value,)))
        holds = f"__INTADDR__(&{member}) == {offset} && sizeof{member} == {size}"
        yield f'static_assert({holds}, "{path}.{field} is misplaced");'
        if isinstance(value, tuple):
            yield from assertions(value, f"decltype{member}", f"{path}.{field}")
        offset += size
    yield f'static_assert(sizeof({name}) == {offset}, "{path} lacks a field");'


def check(launch, edit=lambda text: text):
    """Compiles the launch's kernel, after `edit`, with the assertions for its arguments."""
    kernel, lines = launch.kernel, [PARAMETER]
    for at, argument in enumerate(launch.arguments):
        if hasattr(argument, "_fields"):
            lines += assertions(argument, f"Parameter<{at}, decltype({kernel.entry})>::Type", f"argument{at}")
        else:  # a plain tuple may only stand for an unused tensor map
            assert not isinstance(argument, tuple) or argument == (0,) * 32, launch
    name = f"{kernel.source}.cu"
    texts = dict(compiler.sources(name))
    texts[name] = "\n".join([edit(texts[name]), *lines])
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(compiler, "sources", lambda _: texts)
        compiler.build(kernel, H100.arch)


def test_the_structs_of_every_entry_point():
    launches = {
        (step.kernel.entry, *(type(each) for each in step.arguments if hasattr(each, "_fields"))): step
        for device in (A100, H100)
        for algorithm in ALGORITHMS["cuda"]
        for problem in reversed(accepted_problems(algorithm, device)[:30])
        for candidate in candidates_of(algorithm, problem, device)[:1]
        for step in candidate.plan(problem, device).all_steps
        if isinstance(step, Launch)
    }
    entries = {
        entry
        for path in data_folder("kernels").glob("*.cu")
        if not path.stem.startswith("timer")
        for entry in re.findall(
            r"__global__ void.*?\s(\w+)\(\s*(?:const|Element\*)", path.read_text(), re.DOTALL
        )
    }
    assert {entry for entry, *_ in launches} == entries
    for launch in launches.values():
        check(launch)


@pytest.fixture
def hoppers_launch():
    problem = Problem(n=1, c=16, h=8, w=8, k=16, r=1, s=1, precision="fp16", layout="nhwc")
    algorithm = next(each for each in ALGORITHMS["cuda"] if each.name == "implicit_gemm_wgmma")
    return candidates_of(algorithm, problem)[0].plan(problem, H100).steps[-1]


def test_two_fields_swapped_in_the_kernel_are_named(hoppers_launch):
    with pytest.raises(
        BackendError, match=r"(?s)argument5.stages is misplaced.*argument5.tiles is misplaced"
    ):
        check(hoppers_launch, lambda text: text.replace("int stages, tiles,", "int tiles, stages,"))


def test_two_fields_swapped_on_the_host_are_named(hoppers_launch):
    *before, work, output = hoppers_launch.arguments
    swapped = namedtuple("Work", [*work._fields[:-2], "p", "q"])(**work._asdict())
    with pytest.raises(BackendError, match=r"(?s)argument5.p is misplaced.*argument5.q is misplaced"):
        check(replace(hoppers_launch, arguments=(*before, swapped, output)))
