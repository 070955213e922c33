"""Whatever happens to the cache on disk, the caller gets the right binary."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from algosel import files
from algosel.backends.cuda import cache, compiler
from algosel.backends.cuda.program import Kernel

KERNEL = Kernel.of("probe", VALUE=1)


@pytest.fixture
def kernels(nvrtc, tmp_path, monkeypatch):
    """A folder of sources of the test's own, and an empty cache."""

    def forget_sources():
        compiler.sources.cache_clear()
        compiler.source_digest.cache_clear()

    folder = tmp_path / "kernels"
    folder.mkdir()
    (folder / "probe.cu").write_text('#include "a.cuh"\nextern "C" __global__ void probe(int* y) { *y = A; }')
    (folder / "a.cuh").write_text('#include "b.cuh"\n#define A (VALUE + B)')
    (folder / "b.cuh").write_text("#define B 10")
    monkeypatch.setattr(compiler, "data_folder", lambda name: folder)
    monkeypatch.setenv("ALGOSEL_CACHE", str(tmp_path / "cache"))
    yield folder, forget_sources
    forget_sources()


@pytest.fixture
def builds(kernels, monkeypatch):
    seen, build = [], compiler.build
    monkeypatch.setattr(compiler, "build", lambda *arguments: seen.append(arguments) or build(*arguments))
    return seen


def test_the_second_request_is_a_hit(builds):
    assert not compiler.is_cached(KERNEL, 90)
    assert compiler.cubin(KERNEL, 90) == compiler.cubin(KERNEL, 90)
    assert len(builds) == 1 and compiler.is_cached(KERNEL, 90)


def test_macros_architecture_and_nested_headers_are_in_the_key(kernels):
    folder, forget_sources = kernels
    requests = (KERNEL, 90), (KERNEL, 80), (Kernel.of("probe", VALUE=2), 90)
    binaries = {compiler.cubin(*request) for request in requests}
    (folder / "b.cuh").write_text("#define B 20")
    forget_sources()
    assert len(binaries | {compiler.cubin(KERNEL, 90)}) == 4


def test_another_nvrtc_is_a_miss(builds, monkeypatch):
    compiler.cubin(KERNEL, 90)
    module, _ = compiler._nvrtc()
    monkeypatch.setattr(compiler, "_nvrtc", lambda: (module, (99, 0)))
    compiler.cubin(KERNEL, 90)
    assert len(builds) == 2


@pytest.mark.parametrize(
    "damage",
    [
        lambda entry: b"",
        lambda entry: entry[:-1],
        lambda entry: entry[:99] + bytes([entry[99] ^ 1]) + entry[100:],
    ],
    ids=["empty", "truncated", "one bit"],
)
def test_a_damaged_entry_is_compiled_again_and_mended(builds, damage):
    binary = compiler.cubin(KERNEL, 90)
    (entry,) = cache.folder().iterdir()
    entry.write_bytes(damage(entry.read_bytes()))
    assert compiler.cubin(KERNEL, 90) == compiler.cubin(KERNEL, 90) == binary
    assert len(builds) == 2


def test_a_folder_that_cannot_be_made_costs_only_time(builds, tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("ALGOSEL_CACHE", str(tmp_path / "file" / "cache"))
    with pytest.warns(RuntimeWarning, match="set ALGOSEL_CACHE"):
        assert compiler.cubin(KERNEL, 90) == compiler.cubin(KERNEL, 90)
    assert len(builds) == 1


def test_a_read_only_folder_serves_what_it_has_and_compiles_the_rest(builds, monkeypatch):
    def denied(**_):
        raise PermissionError  # a folder's mode would not stop root

    binary, other = compiler.cubin(KERNEL, 90), Kernel.of("probe", VALUE=2)
    monkeypatch.setattr(files.tempfile, "TemporaryDirectory", denied)
    with pytest.warns(RuntimeWarning, match="cannot be written to"):
        assert compiler.cubin(KERNEL, 90) == binary != compiler.cubin(other, 90)
    assert builds == [(KERNEL, 90), (other, 90)] and len(list(cache.folder().iterdir())) == 1


def test_a_failed_write_leaves_nothing_behind(kernels):
    binary = compiler.cubin(KERNEL, 90)
    (entry,) = cache.folder().iterdir()
    entry.unlink()
    entry.mkdir()
    with pytest.warns(RuntimeWarning, match="cannot be written to"):
        assert compiler.cubin(KERNEL, 90) == binary
    assert list(cache.folder().iterdir()) == [entry]


def test_a_reader_never_sees_half_an_entry(kernels):
    versions = [bytes([value]) * 200_000 for value in range(4)]

    def rewrite(version):
        cache.write("shared", version)
        return cache.read("shared")

    with ThreadPoolExecutor(4) as pool:
        assert set(pool.map(rewrite, versions * 10)) <= set(versions)
    assert len(list(cache.folder().iterdir())) == 1
