"""Signals whose filters reach further than TMA unrolls those of an image."""

from algosel.algorithms.cuda.gradients.input_gemm import ImplicitGemmWgmmaDgrad
from algosel.algorithms.cuda.wgmma.algorithm import ImplicitGemmWgmma
from algosel.problem import Problem

BY_DIRECTION = {"forward": ImplicitGemmWgmma(), "input_grad": ImplicitGemmWgmmaDgrad()}


def signal(length, taps, padding, dilation=1, stride=1, **rest):
    window = {"padding": (0, padding), "dilation": (1, dilation), "stride": (1, stride)}
    return Problem(**{"n": 2, "c": 16, "k": 24} | rest, h=1, w=length, r=1, s=taps, **window)


FAR_SIGNALS = {
    "dilated": signal(700, 3, 512, dilation=512, precision="bf16"),
    "unpadded": signal(1400, 2, 0, dilation=1024, precision="tf32", bias=True),
    "strided": signal(901, 3, 150, dilation=301, stride=2, precision="fp16", layout="nhwc"),
    "long": signal(200, 300, 149, stride=3, n=1, c=8, precision="fp16"),
    "the furthest": signal(90, 3, 16_000, dilation=16_000 - 1, precision="fp32"),
}
