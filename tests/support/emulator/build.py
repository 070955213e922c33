"""Compiles the runtime and the kernels with g++, into a cache on disk keyed by content."""

import ctypes
import hashlib
import shutil
import subprocess
import sys
import tempfile
from functools import cache
from pathlib import Path

from algosel.backends.cuda import compiler
from algosel.resources import data_folder

HERE = Path(__file__).parent
CACHE = HERE.parents[2] / "build" / "emulator"

_COMMON = "-std=c++17", "-shared", "-fPIC", "-fno-strict-aliasing", "-w", f"-I{HERE / 'include'}"
# -nostdlib leaves out the sanitizers' own libraries: the runtime has their hooks.
_KERNEL = (
    *("-O1", "-g1", "-fno-exceptions", "-fno-gnu-unique", "-fno-semantic-interposition", "-nostdlib"),
    "-fsanitize=thread,alignment,bounds-strict,integer-divide-by-zero",
    "--param=tsan-instrument-func-entry-exit=0",
)


class EmulationError(AssertionError):
    """A kernel does not compile, or does what is illegal on a GPU."""


def missing():
    """Why the emulator cannot run here, or None if it can."""
    # What macOS calls g++ is Clang, and the libraries are linked as ELF.
    return None if sys.platform == "linux" and shutil.which("g++") else "the emulator needs Linux and g++"


def _library(name, text, options, *dependencies):
    identity = repr((text, options, dependencies, _headers()))
    path = CACHE / f"{name}-{hashlib.sha256(identity.encode()).hexdigest()[:24]}.so"
    if not path.exists():
        CACHE.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=CACHE) as staging:
            staged = Path(staging) / path.name
            command = ["g++", *_COMMON, "-pipe", "-x", "c++", "-", "-x", "none", *options, "-o", staged]
            done = subprocess.run(command, input=text, capture_output=True, text=True)
            if done.returncode:
                raise EmulationError(f"g++ could not compile {name}:\n{done.stderr[:6000]}")
            staged.replace(path)
    return ctypes.CDLL(str(path))


@cache
def _headers():
    return [path.read_text() for path in sorted((HERE / "include").rglob("*.*"))]


@cache
def runtime():
    text = "".join((HERE / name).read_text() for name in ("runtime.cpp", "hopper.cpp"))
    library = _library("runtime", text, ("-O3", "-fno-semantic-interposition", "-U_FORTIFY_SOURCE"))
    library.run_grid.restype = ctypes.c_bool
    return library


def compile_text(name, text, entry, defines=(), arch=90, dependencies=()):
    macros = *defines, ("ENTRY", entry), ("__CUDA_ARCH__", 10 * arch)
    options = *_KERNEL, f"-I{data_folder('kernels')}", *(f"-D{macro}={value}" for macro, value in macros)
    unit = f'#include "builtins.h"\n{text}\n#include "entry.h"\n'
    library = _library(name, unit, (*options, runtime()._name, "-lm", "-lc", "-lgcc"), dependencies)
    library.parameter_bytes.restype = ctypes.POINTER(ctypes.c_int)
    library.touch_static_shared.restype = ctypes.c_void_p
    return library


@cache
def compile_kernel(kernel, arch):
    # The text is pasted in, or g++ would find the real intrinsics beside the file.
    name = f"{kernel.source}.cu"
    sources = compiler.sources(name)
    text = f'#line 1 "{name}"\n{sources[name]}'
    return compile_text(kernel.source, text, kernel.entry, kernel.defines, arch, sources)


def source_lines(library, offset):
    """Where an offset into a kernel's library comes from, innermost first."""
    if not offset or not shutil.which("addr2line"):
        return ""
    command = ["addr2line", "--inlines", "--basenames", "-e", library._name, hex(offset)]
    return " at " + " < ".join(subprocess.run(command, capture_output=True, text=True).stdout.splitlines())
