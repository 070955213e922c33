"""Networks under frozen `torch.compile`, with Inductor and with algosel as the back end, as Markdown.

    python examples/compiled.py [resnet50 vae_decoder unet ...] [--batch 1 64] [--kernels]

Needs a GPU, and timm for its networks. Inference is fp16 channels-last, in a CUDA graph, with random weights
and cuDNN autotuning. Exits with an error if a run fails or algosel's results are too far from float32's.
"""

import argparse
import copy
import multiprocessing
import os
import sys
import time
import traceback
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import closing, suppress
from multiprocessing.connection import Connection, wait
from statistics import geometric_mean, median
from typing import Any, NamedTuple

import compiled_models
import torch
from measuring import ROUNDING_BOUNDS, captured, difference, joined, print_machine
from torch import Tensor, nn

import algosel.torch
from algosel.bench.turns import LEAST_ROUNDS, Work, seconds_each

TIMM = ("resnet50", "convnext_tiny", "efficientnet_b0", "regnety_040")
LATENT = {"vae_decoder": compiled_models.vae_decoder, "unet": compiled_models.UNet}  # they take 4x64x64
BACKENDS = {  # the arguments of `torch.compile`
    "inductor": {},
    "algosel": {"backend": "algosel"},
    "enable": {},  # Inductor, with `algosel.torch.enable()`
    "max-autotune": {"mode": "max-autotune-no-cudagraphs"},
}
MOST_THREADS = 16  # for compiling; a container may count more cores than it can use
TURN_SECONDS = 0.02
ANSWER_SECONDS = 30  # that a process may take over a turn or a profile


class Job(NamedTuple):
    network: str
    batch: int
    backend: str
    training: bool = False
    device: str = "cuda"

    def __str__(self) -> str:
        return f"{self.network} at batch {self.batch} with {self.backend}"


class Ready(NamedTuple):
    error: float  # of the results, relative to those of eager float32
    eager_error: float  # the same for eager PyTorch at the job's precision
    compile_seconds: float


def build(job: Job) -> tuple[nn.Module, Tensor]:
    """In float32. Errors would hide in branches that start at zero, and without batch norm's statistics."""
    torch.manual_seed(0)
    if job.network in LATENT:
        model, sample = LATENT[job.network](), (4, 64, 64)
    else:
        import timm

        model, sample = timm.create_model(job.network), (3, 224, 224)
    model.to(job.device, memory_format=torch.channels_last)
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            if not name.endswith("bias") and parameter.abs().max() < 1e-3:
                parameter.fill_(0.2)
        if norms := [each for each in model.modules() if isinstance(each, nn.BatchNorm2d)]:
            for each in norms:
                each.momentum = 1.0
            model(torch.randn(4, *sample, device=job.device))
    x = torch.randn(job.batch, *sample, device=job.device).contiguous(memory_format=torch.channels_last)
    return model.train(job.training), x


def step(model: nn.Module, forward: Callable[[Tensor], Tensor], x: Tensor, mixed: bool) -> Sequence[Tensor]:
    """The output, or in training the gradients, for which `mixed` turns bf16 autocast on."""
    if not model.training:
        with torch.no_grad():
            return (forward(x),)
    with torch.autocast(x.device.type, torch.bfloat16, mixed, cache_enabled=False):
        loss = forward(x).float().square().mean()
    return torch.autograd.grad(loss, list(model.parameters()))


def prepare(job: Job) -> tuple[Work, Work, Ready]:
    """What to time; what it replays, which holds the tensors that it reads; and the report."""
    model, x = build(job)
    if not job.training:
        model, x = model.half(), x.half()
    torch.backends.cudnn.benchmark = True
    if job.backend == "enable":
        algosel.torch.enable()
    start, compiled = time.perf_counter(), torch.compile(model, **BACKENDS[job.backend])

    def work() -> Sequence[Tensor]:
        return step(model, compiled, x, True)

    for _ in range(2):
        results = work()
    seconds = time.perf_counter() - start
    replay, results = captured(work) if x.is_cuda else (work, results)

    # These come last, because PyTorch keeps its first choice for a layer, and they are not worth tuning.
    algosel.torch.disable()
    torch.backends.cudnn.benchmark = torch.backends.cudnn.allow_tf32 = False
    eager = joined(step(model, model, x, True))
    precise = copy.deepcopy(model).float()
    exact = joined(step(precise, precise, x.float(), False))
    ready = Ready(difference(joined(results), exact), difference(eager, exact), seconds)
    torch.cuda.empty_cache()
    return replay, work, ready


def kernel_times(work: Work) -> list[tuple[str, int, float]]:
    """Each kernel's name, launches and microseconds in one run. Kernels that overlap both count."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        seconds_each(work, 1)
    launches, times_us = Counter[str](), Counter[str]()
    for event in profile.events():
        if event.device_type == torch.autograd.DeviceType.CUDA:
            launches[event.name] += 1
            times_us[event.name] += event.device_time
    return [(name, launches[name], time_us) for name, time_us in times_us.most_common()]


def serve(job: Job, parent: Connection) -> None:
    """One process. It answers with a Ready, and then takes a turn or lists its kernels when asked."""
    try:
        work, _replayed, ready = prepare(job)
        parent.send(ready)
        while True:
            if parent.recv() == "kernels":
                parent.send(kernel_times(work))
            else:
                parent.send(seconds_each(work, 1 + int(TURN_SECONDS / seconds_each(work, 2))))
    except EOFError:
        pass
    except Exception:
        print(f"{job}:\n{traceback.format_exc()}", file=sys.stderr, flush=True)


class Workers:
    """All compile side by side. Whichever fails or is late is left out, with its name in `faults`."""

    def __init__(self, jobs: Sequence[Job], wait_seconds: float) -> None:
        threads = str(max(1, min(os.cpu_count() or 1, MOST_THREADS) // len(jobs)))
        for name in ("TORCHINDUCTOR_COMPILE_THREADS", "OMP_NUM_THREADS"):
            os.environ.setdefault(name, threads)
        os.environ["TORCHINDUCTOR_FREEZING"] = "1"
        context, self.faults = multiprocessing.get_context("spawn"), []
        self._pipes, self._processes, self.ready = {}, {}, {}
        for job in jobs:
            self._pipes[job], theirs = context.Pipe()
            self._processes[job] = context.Process(target=serve, args=(job, theirs))
            self._processes[job].start()
            theirs.close()
        waiting, end = {pipe: job for job, pipe in self._pipes.items()}, time.monotonic() + wait_seconds
        while waiting and (answered := wait(list(waiting), max(0, end - time.monotonic()))):
            for job in map(waiting.pop, answered):
                if ready := self._answer(job):
                    self.ready[job] = ready
                    print(f"{job}: compiled in {ready.compile_seconds:.0f} s", file=sys.stderr, flush=True)
        for job in waiting.values():
            self._drop(job, f"not ready within {wait_seconds:.0f} s")

    def ask(self, job: Job, request: str) -> Any:
        """None if that process has failed."""
        if job not in self._processes:
            return None
        with suppress(OSError):
            self._pipes[job].send(request)
        return self._answer(job)

    def close(self) -> None:
        for process in self._processes.values():
            process.kill()

    def _answer(self, job: Job) -> Any:
        with suppress(EOFError, OSError):
            if self._pipes[job].poll(ANSWER_SECONDS):
                return self._pipes[job].recv()
        return self._drop(job, "failed")

    def _drop(self, job: Job, fault: str) -> None:
        self._processes.pop(job).kill()
        self.faults.append(f"{job}: {fault}")


def print_rows(workers: Workers, jobs: Sequence[Job]) -> dict[Job, float]:
    """Of one network and batch, whose back ends take turns. Returns their speed-ups over the first."""
    rounds = [
        {job: workers.ask(job, "turn") for job in jobs[:: (-1) ** turn]} for turn in range(LEAST_ROUNDS)
    ]
    times = {job: median(each[job] for each in rounds) for job in jobs if rounds[-1][job]}
    gains = {job: times[jobs[0]] / seconds for job, seconds in times.items() if jobs[0] in times}
    for job, seconds in times.items():
        error, eager_error, _ = workers.ready[job]
        if job.backend == "algosel" and not error <= ROUNDING_BOUNDS * eager_error:
            workers.faults.append(f"{job}: the results are off by {error:.1e}")
        gain = f"{gains[job]:.2f}" if job in gains else ""
        figures = f"{seconds * 1e3:.3f} | {gain} | {error:.1e} | {eager_error:.1e}"
        print(f"| {job.network} | {job.batch} | {job.backend} | {figures} |", flush=True)
    return gains


def report(workers: Workers, groups: Sequence[Sequence[Job]], kernels: bool) -> None:
    """A group is one network and batch."""
    jobs = [job for group in groups for job in group]
    print("| Network | Batch | Back end | ms | Speed-up | Error | Eager's error |")
    print("|---|--:|---|--:|--:|--:|--:|")
    gains = {job: gain for group in groups for job, gain in print_rows(workers, group).items()}
    print()
    for batch in dict.fromkeys(job.batch for job in jobs):
        found = [gain for job, gain in gains.items() if (job.batch, job.backend) == (batch, "algosel")]
        if len(found) > 1:
            print(
                f"Batch {batch}: {geometric_mean(found):.2f}, the geometric mean of {len(found)}", flush=True
            )
    for job in jobs:
        if kernels and job.backend == "algosel" and (listed := workers.ask(job, "kernels")):
            print(f"\n{job}: {sum(launches for _, launches, _ in listed)} kernels")
            for name, launches, time_us in listed:
                print(f"{time_us:9.1f} us {launches:4} x {name[:90]}", flush=True)


def run(groups: Sequence[Sequence[Job]], wait_seconds: float, kernels: bool) -> list[str]:
    """Returns what went wrong."""
    with closing(Workers([job for group in groups for job in group], wait_seconds)) as workers:
        report(workers, groups, kernels)
    return workers.faults


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("networks", nargs="*", default=TIMM, help=f"timm's, {' or '.join(LATENT)}")
    parser.add_argument(
        "--batch", nargs="+", type=int, help=f"by default 1 and 64; 1 and 4 for {', '.join(LATENT)}"
    )
    parser.add_argument(
        "--backend",
        nargs="+",
        choices=BACKENDS,
        default=["inductor", "algosel"],
        help="the first is the peer",
    )
    parser.add_argument("--training", action="store_true", help="forward and backward, under bf16 autocast")
    parser.add_argument("--kernels", action="store_true", help="list the kernels of algosel's graphs by time")
    parser.add_argument("--wait", type=float, default=480, help="seconds allowed for compiling")
    given = parser.parse_args()
    print_machine()
    groups = [
        [Job(network, batch, backend, given.training) for backend in dict.fromkeys(given.backend)]
        for network in dict.fromkeys(given.networks)
        for batch in dict.fromkeys(given.batch or (1, 4 if network in LATENT else 64))
    ]
    sys.exit("\n".join(run(groups, given.wait, given.kernels)) or None)


if __name__ == "__main__":
    main()
