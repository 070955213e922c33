"""`algosel profile` on a GPU: a fake driver runs the real kernels in the emulator, each for a set time."""

import ctypes
import json
import math
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest

from algosel import cli
from algosel.algorithms import registry
from algosel.backends.cuda import compiler
from algosel.backends.cuda.program import SCRATCH, Program, Slot, aligned
from algosel.backends.cuda.transforms import Transforms
from algosel.problem import Problem
from algosel.profiling.gpu import work_of
from tests.support import fake_driver
from tests.support.emulator import machine
from tests.support.fake_driver import DEVICE, OK, READING_NS, FakeDriver, real

TIMES_US = {"fft_filters": 2.0, "fft_gather": 3.0, "fft_multiply": 40.0, "fft_scatter": 5.0, "direct": 7.0}
TRANSFORM_US = 11.0
SHAPES = ["--input", "1x2x6x6", "--weight", "2x2x3x3", "--device", "cuda"]


class ProfiledDriver(FakeDriver):
    """Adds what a profile asks of a driver: several allocations, and the nodes of a graph."""

    def __init__(self):
        super().__init__()
        self.pool = machine.allocate(self.free_bytes)
        self.buffers, self.nodes = {}, []  # buffers: from start to end

    def cuMemAlloc(self, size_bytes):
        address = aligned(max(self.buffers.values(), default=self.pool.ctypes.data))
        if address + size_bytes > self.pool.ctypes.data + self.pool.size:
            return real.CUresult.CUDA_ERROR_OUT_OF_MEMORY, None
        self.buffers[address] = address + size_bytes
        return OK, real.CUdeviceptr(address)

    def cuMemFree(self, address):
        del self.buffers[address]
        return (OK,)

    def cuStreamBeginCapture(self, stream, mode):
        self.nodes = []
        return super().cuStreamBeginCapture(stream, mode)

    def cuLaunchKernelEx(self, config, kernel, table, extra):
        self.add_node(kernel.entry, config.gridDimX, config.blockDimX, config.sharedMemBytes)
        return super().cuLaunchKernelEx(config, kernel, table, extra)

    def add_node(self, name, blocks, threads, shared_bytes):
        sizes = dict.fromkeys(("gridDimY", "gridDimZ", "blockDimY", "blockDimZ"), 1)
        sizes |= {"gridDimX": blocks, "blockDimX": threads, "sharedMemBytes": shared_bytes}
        self.nodes.append(SimpleNamespace(name=name, func=real.CUfunction(len(self.nodes) + 1), **sizes))

    def cuGraphGetNodes(self, graph, count=0):
        return OK, [real.CUgraphNode(1 + index) for index in range(count)], len(self.nodes)

    def cuGraphNodeGetType(self, node):
        return OK, real.CUgraphNodeType.CU_GRAPH_NODE_TYPE_KERNEL

    def cuGraphKernelNodeGetParams(self, node):
        return OK, self.nodes[int(node) - 1]

    def cuFuncGetName(self, function):
        return OK, self.nodes[int(function) - 1].name.encode()

    def cuFuncGetAttribute(self, which, function):
        return OK, {"NUM_REGS": 40, "SHARED_SIZE_BYTES": 64}.get(which.name.split("ATTRIBUTE_")[1], 0)

    def cuOccupancyMaxActiveBlocksPerMultiprocessor(self, function, threads, shared_bytes):
        return OK, 1024 // threads

    def transforms(self, step):
        def transform(address):
            data = self._bytes(address, step.data_bytes).view(np.complex64).reshape(step.count, *step.shape)
            axes = range(1, data.ndim)
            data[...] = (
                np.fft.ifftn(data, axes=axes, norm="forward")
                if step.inverse
                else np.fft.fftn(data, axes=axes)
            )
            self._pass(1000 * TRANSFORM_US)

        def run(addresses, stream):
            self.add_node("_Z11regular_fftILj8EEvPf", 3, 64, 100)
            self._enqueue(stream, lambda: transform(addresses[step.data.slot] + step.data.offset_bytes))

        return run

    def _emulate(self, launch):
        if launch.kernel.entry == "read_clock":
            low, high = launch.arguments[0]
            log = (ctypes.c_uint64 * 16).from_address(low | high << 32)
            log[0] += 1
            log[log[0]] = self.clock_ns
        else:
            machine.execute(fake_driver._library(launch.kernel), launch, {Slot.SCRATCH: self.pool})
        self._pass(1000 * TIMES_US.get(launch.kernel.entry, READING_NS / 1000))


@pytest.fixture
def gpu(monkeypatch):
    gpu = ProfiledDriver().install(monkeypatch)
    monkeypatch.setattr(Transforms, "load", lambda step: gpu.transforms(step))
    monkeypatch.setattr(compiler, "is_cached", lambda kernel, arch: kernel.entry != "fft_gather")
    return gpu


def profile(capsys, *arguments):
    assert cli.run(["profile", *SHAPES, *arguments, "--json"]) == 0
    return json.loads(capsys.readouterr().out)


def test_each_step_gets_its_own_time_and_resources(gpu, capsys):
    found = profile(capsys, "--algorithm", "fft")
    (layer,) = found["layers"]
    steps = layer["steps"]
    assert layer["time_us"] == pytest.approx(50 + 3 * TRANSFORM_US)
    assert sum(step["runs"] for step in steps) == 7
    assert sum(step["share"] for step in steps) == pytest.approx(1)
    for step in steps:
        assert step["time_us"] == pytest.approx(step["runs"] * TIMES_US.get(step["name"], TRANSFORM_US))
        assert step["memory_share"] == pytest.approx(step["bytes"] / step["time_us"] / DEVICE.bytes_per_us)
    assert next(step for step in steps if step["name"].startswith("cuFFT inverse"))["kernels"] == [
        {
            "name": "regular_fft", "grid": [3, 1, 1], "threads": 64, "registers": 40, "local_bytes": 0,
            "shared_bytes": 164, "resident_blocks": 16, "occupancy": 0.5, "waves": 3 / 16,
        }
    ]  # fmt: skip
    assert [(each["name"], each["bytes"]) for each in found["one_off"] if each["name"] != "allocate"] == [
        ("context", None), ("choice", None), ("compile", None), ("load", None), ("fft_plans", None),
        ("copy_in", 4 * (72 + 36)), ("first_call", None), ("copy_out", 4 * 32),
    ]  # fmt: skip
    assert not (gpu.buffers or gpu.graphs or gpu.executables)


def test_the_report_fits_a_terminal(gpu, capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    assert cli.run(["profile", *SHAPES, "--algorithm", "fft"]) == 0
    printed = capsys.readouterr().out
    print(printed)
    assert all(word in printed for word in ("fft_multiply", "regular_fft", "Occupancy", "Compile kernels"))
    assert "\N{HORIZONTAL ELLIPSIS}" not in printed


def test_a_problem_too_large_for_the_gpu_is_an_error(gpu, capsys):
    assert cli.run(["profile", *SHAPES, "--input", "1x2x2000x2000", "--algorithm", "fft"]) == 1
    assert "OUT_OF_MEMORY" in capsys.readouterr().err and not gpu.buffers


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
@pytest.mark.parametrize("layout", ["nchw", "nhwc"])
@pytest.mark.parametrize("limit_bytes", [1 << 30, 4 << 20])
def test_the_steps_of_every_candidate_account_for_its_work(precision, layout, limit_bytes):
    problem = Problem(n=16, c=36, h=28, w=28, k=64, r=3, s=3, padding=1, precision=precision, layout=layout)
    device = replace(DEVICE, processors=132, workspace_limit=limit_bytes)
    for candidate in registry.candidates(problem, device)[0]:
        program = candidate.plan(problem, device)
        works = [work_of(step, program, candidate) for step in program.all_steps]
        assert all(works), candidate.id
        assert 0.7 <= sum(each.flops for each in works) / candidate.cost.flops <= 1.3, candidate.id
        assert sum(each.bytes for each in works) >= problem.least_bytes, candidate.id
        on_cuda_cores = candidate.family in ("direct", "fft") or candidate.algorithm.name.endswith("_fma")
        assert any(each.tensor_cores for each in works) != on_cuda_cores, candidate.id


def test_a_step_that_states_no_work_gets_none():
    problem = Problem(n=1, c=2, h=6, w=6, k=2, r=3, s=3)
    candidate = registry.candidates(problem, DEVICE)[0][0]
    launch = replace(candidate.plan(problem, DEVICE).steps[0], work=None)
    assert work_of(launch, Program(steps=(launch, launch)), candidate) is None


def test_a_transform_has_the_customary_count():
    counted = work_of(Transforms(SCRATCH, (8, 4), 3, False, SCRATCH, 0), None, None)
    assert (counted.flops, counted.bytes) == (3 * 5 * 32 * math.log2(32), 2 * 3 * 32 * 8)


@pytest.mark.parametrize("direction", ["input_grad", "weight_grad"])
def test_a_gradient_is_run_checked_and_profiled(gpu, capsys, direction):
    found = profile(capsys, "--direction", direction, "--bias", "--stride", "2", "--algorithm", "direct")
    (layer,) = found["layers"]
    assert layer["problem"]["direction"] == direction and all(step["time_us"] > 0 for step in layer["steps"])
