"""What dispatch asks of a GPU, checked against a fake one."""

import gc
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext

import pytest

import algosel
from algosel import dispatch, selection
from algosel.backends.cuda import capture
from tests.support import fake_dispatch


@pytest.fixture
def gpu(monkeypatch):
    fake = fake_dispatch.Gpu(monkeypatch)
    yield fake
    capture._kept.clear()


def operands(gpu, /, **where):
    return gpu.array(1, 2, 6, 6, **where), gpu.array(4, 2, 3, 3, **where), gpu.array(4, **where)


def test_runs_what_explain_reports_on_the_arrays_as_they_lie(gpu):
    x, w, bias = operands(gpu)
    y = algosel.conv2d(x, w, bias)
    (launch,) = gpu.launches
    assert launch.id == algosel.explain(x, w, bias).chosen == "winograd:f2"
    assert (launch.x, launch.w, launch.bias, launch.y) == (x.address, w.address, bias.address, y.address)
    assert launch.workspace not in gpu.live and not gpu.copies


def test_a_first_call_makes_no_ranking_with_its_intervals_and_cautions(gpu, monkeypatch):
    monkeypatch.delattr(selection, "decide")
    algosel.conv2d(*operands(gpu))
    assert [launch.id for launch in gpu.launches] == ["winograd:f2"]


def test_a_repeated_call_loads_nothing_and_follows_the_stream_of_its_own_gpu(gpu):
    algosel.conv2d(*operands(gpu, gpu=1), padding=[1, 1])
    gpu.streams = {0: 5, 1: 6}
    algosel.conv2d(*operands(gpu, gpu=1), padding=[1, 1])
    assert [launch.stream for launch in gpu.launches] == [0, 6]
    assert gpu.loads == [fake_dispatch.RELAXED] and gpu.driver.mode == fake_dispatch.GLOBAL


def test_a_residual_is_read_where_it_lies_and_updated_in_place(gpu):
    (x, w, bias), residual = operands(gpu), gpu.array(1, 4, 4, 4)
    y = algosel.conv2d(x, w, residual=residual)
    algosel.conv2d(x, w, bias, residual=residual, out=residual)
    alias = fake_dispatch.Array(residual.view, residual.address)
    algosel.conv2d(x, w, bias, residual=residual, out=alias)
    assert [(each.bias, each.residual, each.y) for each in gpu.launches] == [
        (0, residual.address, y.address),
        *[(bias.address, residual.address, residual.address)] * 2,
    ]
    assert not gpu.copies


@pytest.mark.parametrize("flaw", [{"offset": 4}, {"layout": "nhwc"}, {"strides": (0, 1, 0, 0)}])
def test_a_residual_that_no_plan_can_read_is_copied(gpu, flaw):
    algosel.conv2d(*operands(gpu), residual=gpu.array(1, 4, 4, 4))
    algosel.conv2d(*operands(gpu), residual=(residual := gpu.array(1, 4, 4, 4, **flaw)))
    ((copy, source),) = gpu.copies
    assert source is residual and gpu.launches[-1].residual == copy.address


@pytest.mark.parametrize(("shift_bytes", "copies"), [(-256, 0), (-240, 1), (16, 1), (240, 1), (256, 0)])
def test_an_out_that_overlaps_a_part_of_the_residual_is_written_afterwards(gpu, shift_bytes, copies):
    residual = gpu.array(1, 4, 4, 4, offset=256)
    out = fake_dispatch.Array(residual.view, residual.address + shift_bytes)
    algosel.conv2d(*operands(gpu), residual=residual, out=out)
    assert [target for target, _ in gpu.copies] == [out] * copies


def test_a_residual_on_another_gpu_is_an_error(gpu):
    with pytest.raises(algosel.ArgumentError, match="input is on cuda:0 but residual is on cuda:1"):
        algosel.conv2d(*operands(gpu), residual=gpu.array(1, 4, 4, 4, gpu=1))


def test_arrays_on_two_gpus_are_an_error(gpu):
    with pytest.raises(algosel.ArgumentError, match="input is on cuda:1 but weight is on cuda:0"):
        algosel.conv2d(gpu.array(1, 2, 6, 6, gpu=1), gpu.array(4, 2, 3, 3))


@pytest.mark.parametrize("which", range(3))
def test_a_misaligned_array_is_copied_even_after_an_aligned_call(gpu, which):
    arrays = list(operands(gpu))
    algosel.conv2d(*arrays)
    arrays[which] = operands(gpu, offset=4)[which]
    algosel.conv2d(*arrays)
    assert [source for _, source in gpu.copies] == [arrays[which]]


def test_channels_last_filters_convert_the_input_but_other_filters_stay(gpu):
    x, w, _ = operands(gpu)
    algosel.conv2d(gpu.array(1, 2, 6, 6, layout="nhwc"), w)
    assert not gpu.copies
    algosel.conv2d(x, gpu.array(4, 2, 3, 3, layout="nhwc"))
    assert [(target.view.strides, source) for target, source in gpu.copies] == [((72, 1, 12, 2), x)]


@pytest.mark.parametrize(
    ("form", "direct"), [({}, True), ({"offset": 8}, False), ({"layout": "nhwc"}, False)]
)
def test_out_is_written_directly_when_a_plan_can(gpu, form, direct):
    out = gpu.array(1, 4, 4, 4, **form)
    assert algosel.conv2d(*operands(gpu), out=out) is out
    assert (gpu.launches[0].y == out.address) == direct
    assert [target for target, _ in gpu.copies] == ([] if direct else [out])


def test_out_of_memory_runs_the_next_that_fits_for_that_call_alone(gpu):
    gpu.largest_bytes = 2000
    with pytest.warns(RuntimeWarning, match="out of memory.*winograd:f2.*direct_tiled:small") as caught:
        algosel.conv2d(*operands(gpu))
    gpu.largest_bytes = 1 << 20
    algosel.conv2d(*operands(gpu))
    assert [launch.id for launch in gpu.launches] == ["direct_tiled:small", "winograd:f2"]
    assert caught[0].filename == __file__


def test_out_of_memory_never_leaves_the_pinned_family(gpu):
    gpu.largest_bytes = 2000
    with pytest.raises(MemoryError):
        algosel.conv2d(*operands(gpu), algorithm="fft")


def test_options_reach_a_call_that_was_made_before(gpu):
    arrays = operands(gpu)
    algosel.conv2d(*arrays)
    with algosel.options(algorithm="direct"):
        algosel.conv2d(*arrays)
        with algosel.options(workspace_limit=0):
            algosel.conv2d(*arrays)
        algosel.conv2d(*arrays, algorithm="fft")
    algosel.conv2d(*arrays)
    ran = [launch.id for launch in gpu.launches]
    assert ran == ["winograd:f2", "direct_tiled:large", "direct:plain", "fft:whole", "winograd:f2"]


def test_calls_follow_a_choice_that_explain_finds_changed(gpu, monkeypatch):
    arrays = operands(gpu)
    algosel.conv2d(*arrays)
    monkeypatch.setitem(fake_dispatch.registry.ALGORITHMS, "cuda", fake_dispatch.ALGORITHMS[:1])
    chosen = algosel.explain(*arrays).chosen
    algosel.conv2d(*arrays)
    assert gpu.launches[-1].id == chosen == "direct:plain"


def test_plans_are_bounded_even_if_a_graph_captured_one(gpu):
    gpu.streams[0] = 5
    gpu.driver.capturing = {5}
    algosel.conv2d(*operands(gpu), algorithm="fft")
    gpu.driver.capturing = set()
    for height in range(7, 30):
        algosel.conv2d(gpu.array(1, 2, height, 6), gpu.array(4, 2, 3, 3), algorithm="fft")
    assert len(dispatch._shared.calls) == 8 and len(gpu.executables) == 8


def test_prepare_transforms_once_for_each_stream_whatever_the_image_size(gpu):
    x, w, bias = operands(gpu)
    layer = algosel.prepare(w, bias)
    layer(x), layer(x), layer(gpu.array(3, 2, 9, 9))
    gpu.streams[0] = 5
    layer(x), layer(x)
    assert "".join(launch.kind[0] for launch in gpu.launches) == "fpppfpp"
    assert len({launch.filters for launch in gpu.launches[:4]}) == 1
    assert w.address not in {launch.w for launch in gpu.launches}


def test_the_per_thread_stream_is_one_for_each_thread(gpu):
    x, w, _ = operands(gpu)
    layer = algosel.prepare(w)
    gpu.streams[0] = 2
    layer(x), layer(x)
    with ThreadPoolExecutor(1) as pool:
        pool.submit(layer, x).result()
    assert "".join(launch.kind[0] for launch in gpu.launches) == "fppfp"


def test_a_transform_that_was_only_captured_is_not_taken_for_done(gpu):
    x, w, _ = operands(gpu)
    layer = algosel.prepare(w)
    gpu.streams[0], gpu.driver.capturing = 5, {5}
    layer(x)
    gpu.driver.capturing = set()
    layer(x)
    assert [launch.kind for launch in gpu.launches] == ["whole", "filters", "prepared"]


def test_a_graph_uses_and_keeps_the_filters_of_the_warm_up(gpu):
    x, w, _ = operands(gpu)
    layer = algosel.prepare(w)
    layer(x)
    gpu.streams[0], gpu.driver.capturing = 5, {5}
    layer(x)
    del layer
    gc.collect()
    assert [launch.kind for launch in gpu.launches] == ["filters", "prepared", "prepared"]
    assert gpu.launches[-1].filters in gpu.live


def test_prepare_keeps_the_options_of_its_time_and_takes_the_rest_from_each_call(gpu):
    x, w, _ = operands(gpu)
    with algosel.options(algorithm="direct"):
        layer = algosel.prepare(w)
    layer(x)
    with algosel.options(algorithm="fft", workspace_limit=0):
        layer(x)
    assert [launch.id for launch in gpu.launches] == ["direct_tiled:large", "direct:plain"]


def test_cupy_arrays_allocate_on_their_gpu_and_a_graph_keeps_the_workspace(gpu, monkeypatch):
    cupy = pytest.importorskip("cupy")
    entered = []

    def alloc(size_bytes):
        block = gpu.array(size_bytes, gpu=1)
        return cupy.cuda.MemoryPointer(cupy.cuda.UnownedMemory(block.address, size_bytes, block, 1), 0)

    monkeypatch.setattr(cupy.cuda, "alloc", alloc)
    monkeypatch.setattr(cupy.cuda, "Device", lambda index: nullcontext(entered.append(index)))
    monkeypatch.setattr(cupy.cuda, "get_current_stream", lambda index: type("Stream", (), {"ptr": 5}))
    x = cupy.ndarray((1, 2, 6, 6), "float16", alloc(144), (144, 2, 24, 4))
    w = cupy.ndarray((4, 2, 3, 3), "float16", alloc(144))
    gpu.driver.capturing = {5}
    y = algosel.conv2d(x, w)
    assert (y.shape, y.strides, y.dtype) == ((1, 4, 4, 4), (128, 2, 32, 8), x.dtype)
    assert set(entered) == {1} and gpu.launches[0].workspace in gpu.live
    gpu.driver.capturing = set()
    gpu.driver.destroy_graphs()
    algosel.conv2d(x, w)
    assert not {launch.workspace for launch in gpu.launches} & set(gpu.live)
