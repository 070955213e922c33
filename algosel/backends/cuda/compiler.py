"""CUDA C++ to machine code through NVRTC. Needs no GPU."""

import hashlib
import re
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial
from typing import Any

from algosel.backends.cuda import cache as disk
from algosel.backends.cuda.driver import check, require
from algosel.backends.cuda.packages import install_hint, unknown_arch
from algosel.backends.cuda.program import Kernel
from algosel.errors import BackendError
from algosel.resources import data_folder

_INCLUDE = re.compile(r'^#include "([^"]+)"', re.MULTILINE)

_built: list[None] = []  # an entry for each compilation, as threads can append safely


@cache
def sources(name: str) -> dict[str, str]:
    """The text of a file under kernels/, and then of every header that it reaches."""
    found = {name: (data_folder("kernels") / name).read_text(encoding="utf-8")}
    for header in _INCLUDE.findall(found[name]):
        found |= sources(header)
    return found


@cache
def source_digest(source: str) -> str:
    """Changes whenever `kernels/<source>.cu` or one of its headers does."""
    return hashlib.sha256(repr(sources(f"{source}.cu")).encode()).hexdigest()


@cache
def _nvrtc() -> tuple[Any, tuple[int, int]]:
    nvrtc = require("cuda.bindings.nvrtc")
    try:
        return nvrtc, check(nvrtc.nvrtcVersion(), "loading NVRTC")
    except RuntimeError as error:
        raise BackendError(f"NVRTC, the CUDA compiler library, was not found: {install_hint()}") from error


def version() -> str:
    """NVRTC's."""
    return "{}.{}".format(*_nvrtc()[1])


def check_arch(arch: int) -> None:
    """Raises, with the remedy, if the GPU is too old or too new for this NVRTC."""
    nvrtc, found = _nvrtc()
    known = check(nvrtc.nvrtcGetSupportedArchs(), "listing NVRTC's architectures")
    if arch not in known:
        raise BackendError(unknown_arch(arch, found, known))


def _options(kernel: Kernel, arch: int) -> list[str]:
    target = "sm_90a" if arch == 90 else f"sm_{arch}"  # wgmma exists only in Hopper's own target
    return [f"-arch={target}", "-std=c++17", *(f"-D{name}={value}" for name, value in kernel.defines)]


def build(kernel: Kernel, arch: int, *extra_options: str) -> tuple[bytes, str]:
    """Compiles afresh. Returns the binary and the log, to which `--ptxas-options=-v` adds resources."""
    check_arch(arch)
    nvrtc, _ = _nvrtc()
    names, texts = zip(
        *((n.encode(), t.encode()) for n, t in sources(f"{kernel.source}.cu").items()), strict=True
    )
    created = nvrtc.nvrtcCreateProgram(texts[0], names[0], len(names) - 1, list(texts[1:]), list(names[1:]))
    program = check(created, "starting a compilation")
    try:
        options = [option.encode() for option in (*_options(kernel, arch), *extra_options)]
        (failed,) = nvrtc.nvrtcCompileProgram(program, len(options), options)
        if failed == nvrtc.nvrtcResult.NVRTC_ERROR_OUT_OF_MEMORY:  # which the log would not tell
            check((failed,), f"compiling {kernel.source}")
        log = bytes(check(nvrtc.nvrtcGetProgramLogSize(program), "reading the compiler's log"))
        check(nvrtc.nvrtcGetProgramLog(program, log), "reading the compiler's log")
        message = log.rstrip(b"\0").decode(errors="replace")
        if failed:
            raise BackendError(f"NVRTC could not compile {kernel} for sm_{arch}:\n{message}")
        binary = bytes(check(nvrtc.nvrtcGetCUBINSize(program), "reading the compiled kernel"))
        check(nvrtc.nvrtcGetCUBIN(program, binary), "reading the compiled kernel")
        return binary, message
    finally:
        nvrtc.nvrtcDestroyProgram(program)


def _cache_key(kernel: Kernel, arch: int) -> str:
    identity = source_digest(kernel.source), _options(kernel, arch), _nvrtc()[1]
    return f"{kernel.source}-{hashlib.sha256(repr(identity).encode()).hexdigest()[:32]}"


def is_cached(kernel: Kernel, arch: int) -> bool:
    """Whether `cubin` would return without compiling."""
    return disk.read(_cache_key(kernel, arch)) is not None


def cached_sources() -> set[str]:
    """No kernel of any other source is in the cache."""
    return {key.rpartition("-")[0] for key in disk.listing()}


def compilations() -> int:
    """How many kernels this process has compiled because the cache lacked them."""
    return len(_built)


def preload() -> None:
    """Does now what the first lookup of a kernel would: loads NVRTC, and reads the sources."""
    _nvrtc()
    for path in data_folder("kernels").glob("*.cu"):
        source_digest(path.stem)


def cubin(kernel: Kernel, arch: int) -> bytes:
    """From the disk cache if it is there. NVRTC releases the GIL, so threads compile in parallel."""
    key = _cache_key(kernel, arch)
    binary = disk.read(key)
    if binary is None:
        binary, _ = build(kernel, arch)
        _built.append(None)
        disk.write(key, binary)
    return binary


def attempt(kernel: Kernel, arch: int) -> BackendError | None:
    """Compiles what the cache lacks, for a thread with no caller to raise to. Returns why that failed."""
    try:
        cubin(kernel, arch)
    except BackendError as error:
        return error
    except Exception as error:  # such as a lack of memory, or a warning that the program made an error
        return BackendError(f"compiling {kernel.source} failed: {error!r}")
    return None


def compile_all(kernels: Iterable[Kernel], arch: int) -> Iterator[BackendError | None]:
    """Compiles on all cores what the cache lacks. Yields for each kernel why that failed, or None."""
    import joblib  # slow to import; it knows a container's share of the cores

    with ThreadPoolExecutor(joblib.cpu_count()) as pool:
        yield from pool.map(partial(attempt, arch=arch), kernels)  # leaving early cancels those not started
