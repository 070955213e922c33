"""Which of the extras `cuda12` and `cuda13` a machine needs, in words for its user.

An extra brings the libraries of one major version of CUDA. So does PyTorch, and a process can use only one.
"""

import sys
from collections.abc import Sequence
from functools import cache

from algosel.errors import warn

_OLDEST_OF_CUDA_12 = 50  # architecture


def install_hint() -> str:
    """For when a CUDA package is missing or does not load."""
    if sys.platform == "darwin":
        return "macOS has no CUDA, so use the CPU"
    if conflict := two_stacks():
        return conflict
    if (major := _torch_major()) in (12, 13):
        return f"install algosel's `cuda{major}` extra, as your PyTorch is built for CUDA {major}"
    return (
        "install algosel's `cuda13` extra, or `cuda12` for a PyTorch built for CUDA 12, "
        "a driver older than 580 or a GPU older than sm_75"
    )


def two_stacks() -> str | None:
    """What to do if the PyTorch and the `cuda.bindings` that are imported belong to different CUDAs."""
    ours, theirs = _major(getattr(sys.modules.get("cuda.bindings"), "__version__", None)), _torch_major()
    if not ours or not theirs or ours == theirs:
        return None
    remedy = f"a PyTorch built for CUDA {ours}"
    if theirs in (12, 13):
        remedy = f"algosel's `cuda{theirs}` extra after `pip uninstall cupy-cuda{ours}x`, or {remedy}"
    return (
        f"PyTorch is built for CUDA {theirs} but algosel's packages are for CUDA {ours}, and with both "
        f"loaded the `fft` family can fail: install {remedy}"
    )


def warn_of_two_stacks() -> None:
    if conflict := two_stacks():
        _warn_once(conflict)


def unknown_arch(arch: int, nvrtc: tuple[int, int], known: Sequence[int]) -> str:
    """For a GPU that is not among the architectures `known` to the NVRTC of this version."""
    if arch < _OLDEST_OF_CUDA_12:
        remedy = "it is too old for algosel, so use the CPU"
    elif arch < min(known):
        remedy = _other_extra(12, nvrtc[0])
    elif nvrtc[0] < 13:
        remedy = _other_extra(13, nvrtc[0])
    else:
        remedy = "upgrade the package `cuda-toolkit[nvrtc]`, and PyTorch if that holds it back"
    return f"NVRTC {nvrtc[0]}.{nvrtc[1]} cannot compile for this GPU, an sm_{arch}: {remedy}"


def old_driver(driver: str, nvrtc: str) -> str | None:
    """Of two versions such as "12.8". A driver runs what any NVRTC up to its major version compiles."""
    if _major(driver) >= _major(nvrtc):
        return None
    other = f", or {_other_extra(12, _major(nvrtc))}" * (_major(driver) == 12)
    return f"the driver is for CUDA {driver}, too old for the kernels of NVRTC {nvrtc}: upgrade it{other}"


def _other_extra(wanted: int, present: int) -> str:
    return (
        f"install algosel's `cuda{wanted}` extra in an environment without `cuda{present}`, "
        f"where any PyTorch is built for CUDA {wanted}"
    )


def _torch_major() -> int:
    return _major(getattr(sys.modules.get("torch.version"), "cuda", None))


def _major(version: str | None) -> int:
    return int(version.partition(".")[0]) if version else 0


_warn_once = cache(warn)
