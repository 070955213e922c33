"""A change to an algorithm's behaviour is declared, and an edit trips only the algorithms that it reaches."""

import json
from dataclasses import replace

import pytest

from algosel.algorithms.cuda import direct
from algosel.algorithms.cuda.gemm import packing
from algosel.algorithms.registry import ALGORITHMS, in_direction
from algosel.resources import data_folder
from tools import behaviour

GPU, CPU = ({f"{kind}/{each.name}" for each in in_direction(kind, "forward")} for kind in ("cuda", "cpu"))
ELEMENT, EPILOGUE = "kernels/common/element.cuh", "algosel/algorithms/cpu/epilogue.py"


def tripped_by(path, old, new):
    assert old in behaviour.read_text(path)

    def read(name):
        text = behaviour.read_text(name)
        return text.replace(old, new) if name == path else text

    return set(behaviour.undeclared(behaviour.current(), behaviour.current(read)))


def test_every_change_of_behaviour_is_declared():
    if complaint := behaviour.complaint(json.loads(behaviour.RECORD.read_text()), behaviour.current()):
        pytest.fail(complaint, pytrace=False)


@pytest.mark.parametrize(
    ("path", "old", "new"),
    [
        (ELEMENT, "#pragma once", '// It\'s a "comment".\n#pragma once  /* and\nanother */'),
        (ELEMENT, "{ T at[COUNT]; }", "{\n  T at [ COUNT ];\n}"),
        (EPILOGUE, "divisor += 1", "divisor += (\n            1  # a comment\n        )"),
        (EPILOGUE, "What `finish` allocates", "The floats that `finish` allocates"),
        (EPILOGUE, '"silu"', "'silu'"),
        ("algosel/algorithms/cpu/estimates.py", "stream_us: float = ", "stream_us: float = 2 * "),
        ("kernels/timer.cu", "CLOCK_SLOTS", "SLOTS"),
    ],
)
def test_comments_layout_and_code_that_no_algorithm_runs_trip_nothing(path, old, new):
    assert tripped_by(path, old, new) == set()


@pytest.mark.parametrize(
    ("path", "old", "new", "expected"),
    [
        (EPILOGUE, "divisor += 1", "divisor += 2", CPU),
        (EPILOGUE, "import ndtr", "import erf as ndtr", CPU),
        ("algosel/backends/cpu/blas.py", "np.matmul", "np.dot", CPU - {"cpu/direct_depthwise"}),
        ("algosel/backends/cpu/scratch.py", "import numpy as np", "import numpy as np\nnp.seterr()", CPU),
        ("algosel/backends/cpu/storage.py", "import numpy as np", "import numpy as np\nnp.seterr()", CPU),
        ("algosel/algorithms/cpu/winograd.py", "np.add(", "np.subtract(", {"cpu/winograd"}),
        (ELEMENT, "T at[COUNT]", "T at[COUNT + 1]", GPU),
        ("kernels/fft.cu", "int height, width;", "int width, height;", {"cuda/fft"}),
        (
            "kernels/common/wgmma_steps.cuh",
            "BARRIER_BYTES = 256",
            "BARRIER_BYTES = 512",
            {"cuda/implicit_gemm_wgmma", "cuda/unroll_gemm", "cuda/winograd"},
        ),
    ],
)
def test_an_edit_trips_the_forward_algorithms_that_use_the_file(path, old, new, expected):
    assert tripped_by(path, old, new) & (GPU | CPU) == expected


def test_what_cpp_tells_apart_stays_apart():
    for one, other in ("a - -b", "a--b"), ('"// a"', '"// b"'), ("#if A\nB", "#if A B"), ("int a", "inta"):
        assert list(behaviour.tokens(one)) != list(behaviour.tokens(other))


def test_a_changed_launch_counts_and_its_counted_work_does_not(monkeypatch):
    algorithm = next(each for each in ALGORITHMS["cuda"] if each.name == "implicit_gemm_mma")
    before, launch = behaviour.launched(algorithm), packing.launch
    monkeypatch.setattr(packing, "launch", lambda *jobs: replace(launch(*jobs), work=None))
    assert behaviour.launched(algorithm) == before
    monkeypatch.setattr(packing, "THREADS", 2 * packing.THREADS)
    assert behaviour.launched(algorithm) != before


def test_the_probes_reach_every_kernel_and_header():
    folder = data_folder("kernels")
    reached = set().union(*(behaviour._launched(each)[1] for each in ALGORITHMS["cuda"]))
    files = {path.relative_to(folder).as_posix() for path in folder.rglob("*.cu*")}
    assert reached == files - {"timer.cu", "timer_3d.cu"}


def test_an_algorithm_that_no_probe_reaches_is_an_error(monkeypatch):
    monkeypatch.setattr(direct.Direct, "scope", replace(direct.Direct.scope, ranks=()))
    with pytest.raises(ValueError, match="direct takes none of the PROBES"):
        behaviour.launched(direct.Direct())


def test_recording_needs_a_higher_revision_or_the_names(tmp_path):
    path, recorded = tmp_path / "record.json", {"a": "1 x", "b": "1 x", "c": "2 x", "d": "1 x"}
    now = {"a": "1 y", "b": "2 y", "c": "1 x", "d": "1 x", "new": "1 x"}
    path.write_text(json.dumps(recorded))
    for harmless, message in (
        ([], "(?s)`revision`.*--harmless a c$"),
        (["a"], "a c"),
        (["a", "c", "d"], ": d"),
    ):
        with pytest.raises(SystemExit, match=message):
            behaviour.record(path, now, harmless)
        assert json.loads(path.read_text()) == recorded
    behaviour.record(path, now, ["a", "c"])
    assert behaviour.complaint(json.loads(path.read_text()), now) is None
    assert "tools/behaviour.py" in behaviour.complaint(now, now | {"b": "3 y"})
