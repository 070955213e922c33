"""The one list of algorithms, and the candidates that it yields for a problem."""

from typing import Any

from algosel.algorithms.contract import Algorithm, Candidate, Refusal
from algosel.algorithms.cpu import direct as cpu_direct
from algosel.algorithms.cpu import direct_3d as cpu_direct_3d
from algosel.algorithms.cpu import direct_depthwise as cpu_direct_depthwise
from algosel.algorithms.cpu import direct_dgrad as cpu_direct_dgrad
from algosel.algorithms.cpu import direct_wgrad as cpu_direct_wgrad
from algosel.algorithms.cpu import fft as cpu_fft
from algosel.algorithms.cpu import implicit_gemm as cpu_implicit_gemm
from algosel.algorithms.cpu import unroll_gemm as cpu_unroll_gemm
from algosel.algorithms.cpu import winograd as cpu_winograd
from algosel.algorithms.cuda.depthwise.algorithm import DirectDepthwise, DirectDepthwiseDgrad
from algosel.algorithms.cuda.depthwise.signals import DirectDepthwise1d, DirectDepthwise1dDgrad
from algosel.algorithms.cuda.depthwise.volumes import DirectDepthwise3d, DirectDepthwise3dDgrad
from algosel.algorithms.cuda.depthwise.weight_gradient import DirectDepthwise3dWgrad, DirectDepthwiseWgrad
from algosel.algorithms.cuda.direct import Direct
from algosel.algorithms.cuda.direct_3d import Direct3d, Direct3dDgrad, Direct3dWgrad
from algosel.algorithms.cuda.direct_long import DirectLong
from algosel.algorithms.cuda.fft.algorithm import Fft
from algosel.algorithms.cuda.gradients.direct import DirectDgrad, DirectWgrad
from algosel.algorithms.cuda.gradients.input_gemm import (
    ImplicitGemmWgmma3dDgrad,
    ImplicitGemmWgmmaDgrad,
    Phased3dDgrad,
    PhasedDgrad,
)
from algosel.algorithms.cuda.gradients.turned import Turned, Turned3d
from algosel.algorithms.cuda.gradients.weight_mma import ImplicitGemmMma3dWgrad, ImplicitGemmMmaWgrad
from algosel.algorithms.cuda.gradients.weight_thin import ImplicitGemmThin3dWgrad, ImplicitGemmThinWgrad
from algosel.algorithms.cuda.gradients.weight_wgmma.algorithm import (
    ImplicitGemmWgmma3dWgrad,
    ImplicitGemmWgmmaWgrad,
)
from algosel.algorithms.cuda.implicit_gemm_fma import ImplicitGemmFma
from algosel.algorithms.cuda.implicit_gemm_mma import ImplicitGemmMma, ImplicitGemmMma3d
from algosel.algorithms.cuda.thin.algorithm import ImplicitGemmThin, ImplicitGemmThin3d
from algosel.algorithms.cuda.tiled.algorithm import DirectTiled
from algosel.algorithms.cuda.unroll_gemm import UnrollGemm, UnrollGemm3d
from algosel.algorithms.cuda.wgmma.algorithm import ImplicitGemmWgmma, ImplicitGemmWgmma3d
from algosel.algorithms.cuda.winograd import Winograd
from algosel.device import Device
from algosel.problem import Problem

ALGORITHMS: dict[str, tuple[Algorithm[Any, Any], ...]] = {
    "cuda": (
        Direct(),
        Fft(),
        DirectDepthwise(),
        DirectDepthwise1d(),
        DirectTiled(),
        DirectLong(),
        UnrollGemm(),
        ImplicitGemmWgmma(),
        ImplicitGemmMma(),
        ImplicitGemmThin(),
        ImplicitGemmFma(),
        Winograd(),
        DirectDgrad(),
        DirectDepthwiseDgrad(),
        DirectDepthwise1dDgrad(),
        PhasedDgrad(),
        Turned(Fft()),
        Turned(DirectTiled()),
        Turned(DirectLong()),
        ImplicitGemmWgmmaDgrad(),
        Turned(ImplicitGemmMma()),
        Turned(ImplicitGemmThin()),
        Turned(ImplicitGemmFma()),
        Turned(Winograd()),
        DirectWgrad(),
        DirectDepthwiseWgrad(),
        ImplicitGemmWgmmaWgrad(),
        ImplicitGemmMmaWgrad(),
        ImplicitGemmThinWgrad(),
        Direct3d(),
        DirectDepthwise3d(),
        UnrollGemm3d(),
        ImplicitGemmWgmma3d(),
        ImplicitGemmMma3d(),
        ImplicitGemmThin3d(),
        Direct3dDgrad(),
        DirectDepthwise3dDgrad(),
        Phased3dDgrad(),
        ImplicitGemmWgmma3dDgrad(),
        Turned3d(ImplicitGemmMma3d()),
        Turned3d(ImplicitGemmThin3d()),
        Direct3dWgrad(),
        DirectDepthwise3dWgrad(),
        ImplicitGemmWgmma3dWgrad(),
        ImplicitGemmMma3dWgrad(),
        ImplicitGemmThin3dWgrad(),
    ),
    "cpu": (
        cpu_direct.Direct(),
        cpu_direct_depthwise.DirectDepthwise(),
        cpu_unroll_gemm.UnrollGemm(),
        cpu_implicit_gemm.ImplicitGemm(),
        cpu_implicit_gemm.ImplicitGemmPointwise(),
        cpu_winograd.Winograd(),
        cpu_fft.Fft(),
        cpu_direct_dgrad.DirectDgrad(),
        cpu_direct_wgrad.DirectWgrad(),
        cpu_direct_3d.Direct3d(),
        cpu_direct_3d.Direct3dDgrad(),
        cpu_direct_3d.Direct3dWgrad(),
    ),
}


def in_direction(kind: str, direction: str, rank: int = 2) -> list[Algorithm[Any, Any]]:
    return [
        each for each in ALGORITHMS[kind] if direction in each.scope.directions and rank in each.scope.ranks
    ]


def candidates(problem: Problem, device: Device) -> tuple[list[Candidate], list[Refusal]]:
    """All that can run the problem within the workspace limit, and why its direction's others cannot."""
    accepted, refused, limit = [], [], device.workspace_limit
    for algorithm in ALGORITHMS[device.kind]:
        if not algorithm.scope.answers_for(problem):
            continue
        reason = algorithm.scope.refusal(problem) or algorithm.refusal(problem, device)
        if reason is None:
            costed = algorithm.candidates(problem, device)
            fitting = [each for each in costed if each.cost.workspace_bytes <= limit]
            accepted += fitting
            if not fitting:
                least = min(each.cost.workspace_bytes for each in costed)
                reason = f"needs {least:,} bytes of workspace, over the limit of {limit:,}"
        if reason is not None:
            refused.append(Refusal(algorithm.name, reason))
    return accepted, refused
