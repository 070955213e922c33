"""The whole loop in about a minute: sweep, train, explain, and convolve with the new model.

It runs on the GPU if there is one, else on the CPU, and writes to ./demo-output.
"""

import shutil
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np

import algosel
from algosel import backends, cli, reference, selection
from algosel.problem import Problem

OUTPUT = Path("demo-output")
SWEEP_SECONDS = 30
SHAPES = {
    "stem": Problem(n=2, c=3, h=96, w=96, k=32, r=7, s=7, stride=2, padding=3),
    "3x3": Problem(n=2, c=64, h=40, w=40, k=96, r=3, s=3, padding=1, bias=True, activation="relu"),
    "1x1": Problem(n=4, c=256, h=20, w=20, k=96, r=1, s=1),
    "depthwise": Problem(n=2, c=96, h=36, w=36, k=96, r=7, s=7, padding=3, groups=96, bias=True),
    "large filter": Problem(n=2, c=4, h=128, w=128, k=4, r=25, s=25),
}


def command(line: str) -> None:
    print(f"\n$ algosel {line}", flush=True)
    if status := cli.run(line.split()):
        sys.exit(status)


def convolve_and_check(name: str, problem: Problem, on_gpu: bool) -> bool:
    rng = np.random.default_rng(0)
    dtype = np.float16 if problem.precision == "fp16" else np.float32
    shapes = [problem.input_shape, problem.weight_shape] + [(problem.k,)] * problem.bias
    host = arrays = [rng.standard_normal(shape).astype(dtype) for shape in shapes]
    if on_gpu:
        import cupy

        arrays = [cupy.asarray(array) for array in host]
    arguments = {key: getattr(problem, key) for key in ("stride", "padding", "groups", "activation")}

    y = algosel.conv2d(*arrays, **arguments)
    decision = algosel.explain(*arrays, **arguments)

    errors = reference.errors(y.get() if on_gpu else y, reference.convolve(problem, *host))
    bound = reference.error_bound(problem, decision.candidates[0].family)
    right = errors.within(bound)
    print(
        f"{name:<12} {problem.precision}  error {errors.l2:.1e} of {bound:.0e} allowed  "
        f"{'ok' if right else 'WRONG'}  {decision.chosen} ({decision.source})"
    )
    return right


def main() -> None:
    device = selection.resolve_device(None)
    on_gpu = not backends.of(device).is_host
    sweep, model = OUTPUT / "sweep", OUTPUT / "model"
    for folder in (sweep, model):
        shutil.rmtree(folder, ignore_errors=True)
    print(f"algosel {algosel.__version__} on {device.name}")

    command(f"sweep --budget {SWEEP_SECONDS} --out {sweep}")
    command(f"train {sweep} --out {model}")
    command(f"explain --input 8x64x56x56 --weight 64x64x3x3 --padding 1 --model {model}")

    print("\nconv2d with the new model, against the float64 reference:")
    with algosel.options(model=model):
        verdicts = [
            convolve_and_check(name, replace(problem, precision=precision), on_gpu)
            for name, problem in SHAPES.items()
            for precision in ("fp32", "fp16")
        ]
    if not all(verdicts):
        sys.exit("some results are outside the error bounds")


if __name__ == "__main__":
    main()
