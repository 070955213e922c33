import time
from contextlib import closing

from algosel.backends.cuda import compiler, probes
from algosel.backends.cuda.program import Kernel
from algosel.sweep.compilers import Compilers


def test_a_sweeps_compilers_fill_the_cache_and_keep_errors(nvrtc, tmp_path, monkeypatch):
    monkeypatch.setenv("ALGOSEL_CACHE", str(tmp_path))
    (sound,) = (kernel.binary for kernel in probes.clock().kernels)
    broken = Kernel.of("timer")  # without its macros
    with closing(Compilers(90, workers=1000)) as compilers:
        assert compilers.want([sound, broken]) == {sound, broken}
        while len(compilers.done) < 2:
            compilers.poll()
            time.sleep(0.01)
    assert list(compilers.errors) == [broken]
    assert "could not compile" in str(compilers.errors[broken])
    assert compiler.is_cached(sound, 90)
    assert Compilers(90, workers=1).want([sound]) == set()
