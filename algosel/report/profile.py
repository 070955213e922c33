"""The tables of `algosel profile`."""

from collections.abc import Iterator

from rich.console import Group, RenderableType
from rich.text import Text

from algosel import backends
from algosel.profiling.results import ONE_OFFS, LayerProfile, Profile, StepProfile
from algosel.report.text import field, new_table, printable
from algosel.units import counted, microseconds, scaled, size

_LIMITS = {
    "launch": "too short to get up to speed",
    "small grid": "leaves over half of the multiprocessors without a block",
    "stalls": "under half of both ceilings; Nsight Compute can say what it waits for",
    "overhead": "under half of both ceilings; the rest goes to copies and to Python",
}


def profile_report(profile: Profile) -> RenderableType:
    """Each layer's steps; for several layers, their ranking; then the one-off costs."""
    device = profile.device
    ranked = sorted(profile.layers, key=lambda each: -each.layer.count * each.time_us)
    parts: list[RenderableType] = [field("Device", f"{device.key} ({device.name})")]
    for layer in ranked:
        parts += _layer(layer)
    limits = {step.limit for layer in ranked for step in layer.steps}
    notes = [f"{limit}: {meaning}" for limit, meaning in _LIMITS.items() if limit in limits]
    if any(len(layer.steps) > 1 for layer in ranked):
        notes.append("Steps are timed apart, so their sum is near a call's time but not equal to it.")
    if backends.of(device).is_host:
        notes.append(f"The ceilings are nominal ones, for {counted(device.processors, 'thread')}.")
    parts += [Text(each, style="dim") for each in notes]
    if len(ranked) > 1 or ranked[0].layer.count > 1:
        parts += [Text(), *_ranking(profile, ranked)]
    return Group(*parts, Text(), *_one_offs(profile))


def _layer(profile: LayerProfile) -> Iterator[RenderableType]:
    problem, chosen = profile.decision.problem, profile.decision.candidates[0]
    if profile.layer.name:
        yield field("Layer", profile.layer.name)
    yield field("Problem", str(problem))
    yield field("Chosen", chosen.id)
    times = f"{microseconds(profile.time_us)} us a call, {microseconds(chosen.predicted_us)} predicted"
    yield field("Time", f"{times}; the roofline's floor is {microseconds(profile.floor_us)}")
    yield Text()
    yield _steps(profile)
    yield Text()
    if any(step.kernels for step in profile.steps):
        yield _kernels(profile.steps)
        yield Text()


def _steps(profile: LayerProfile) -> RenderableType:
    table = new_table(("Step",), ("Runs", "us", "Share", "FLOP/s", "of peak", "B/s", "of peak", "Limit"))
    for step in profile.steps:
        times = f"{step.runs:,}", microseconds(step.time_us), f"{profile.share(step):.0%}"
        compute = _rate(step.flops, step.time_us, step.compute_share)
        memory = _rate(step.bytes, step.time_us, step.memory_share)
        table.add_row(*map(Text, (step.name, *times, *compute, *memory, step.limit or "?")))
    return table


def _rate(amount: float | None, time_us: float, share: float | None) -> tuple[str, str]:
    if not amount:
        return ("?", "?") if amount is None else ("-", "-")
    return scaled(1e6 * amount / time_us, ""), f"{share:.0%}"


def _kernels(steps: tuple[StepProfile, ...]) -> RenderableType:
    figures = "Grid", "Threads", "Regs", "Local", "Shared", "Occupancy", "Waves"
    table = new_table(("Kernel",), figures)
    for step in steps:
        for kernel in step.kernels:
            grid = "x".join(map(str, kernel.grid)).removesuffix("x1").removesuffix("x1")
            uses = str(kernel.registers), size(kernel.local_bytes), size(kernel.shared_bytes)
            fill = f"{kernel.occupancy:.0%}", f"{kernel.waves:,.2f}"
            table.add_row(*map(printable, (kernel.name, grid, str(kernel.threads), *uses, *fill)))
    return table


def _ranking(profile: Profile, ranked: list[LayerProfile]) -> Iterator[RenderableType]:
    table = new_table(("Layer", "Problem"), ("Limit", "Count", "us", "Share"))
    for each in ranked:
        longest = max(each.steps, key=lambda step: step.time_us)
        share = each.layer.count * each.time_us / profile.total_us
        names = each.layer.name, str(each.decision.problem), longest.limit or "?"
        figures = f"{each.layer.count:,}", microseconds(each.time_us), f"{share:.1%}"
        table.add_row(*map(printable, names + figures))
    yield table
    calls = counted(sum(each.layer.count for each in ranked), "call")
    yield field("Total", f"{microseconds(profile.total_us)} us for {calls}")


def _one_offs(profile: Profile) -> Iterator[RenderableType]:
    table = new_table(("One-off cost",), ("ms", "Size", "Rate"))
    for entry in profile.one_offs.entries():
        name, time_us, size_bytes = entry["name"], entry["time_us"], entry["bytes"]
        rate = scaled(1e6 * size_bytes / time_us, "B/s") if name.startswith("copy") else ""
        cells = ONE_OFFS[name], f"{time_us / 1000:,.2f}", size(size_bytes) if size_bytes else "", rate
        table.add_row(*map(Text, cells))
    yield table
    once_us = sum(profile.one_offs.times_us.values())
    runs = "calls" if len(profile.layers) == profile.layers[0].layer.count == 1 else "runs of the workload"
    yield field("Once", f"{once_us / 1000:,.1f} ms, as long as {once_us / profile.total_us:,.0f} {runs}")
