"""Plain words for a feature at its value, short enough that three fit a line."""

from collections.abc import Callable

from algosel.model.choice.features import Signature
from algosel.problem import ACTIVATIONS, PRECISIONS
from algosel.units import scaled, size

# A template may use {n}, a number, and {s}, its plural; {share}, a percentage; {size}, bytes; and {flops}.
Words = str | Callable[[float], str]


def _either(without: str, with_it: str) -> Words:
    return lambda value: with_it if value else without


FEATURES: dict[str, Words] = {
    "n": "batch of {n}",
    "c": "{n} input channel{s}",
    "k": "{n} filter{s}",
    "r": "filter height {n}",
    "s": "filter width {n}",
    "p": "output height {n}",
    "q": "output width {n}",
    "d": "input depth {n}",
    "w": "input width {n}",
    "t": "filter depth {n}",
    "groups": "group count {n}",
    "group_c": "{n} channel{s} a group",
    "group_k": "{n} filter{s} a group",
    "terms": "{n} term{s} a sum",
    "element_bytes": "{n}-byte elements",
    "bias": _either("no bias", "the bias"),
    "residual": _either("no residual", "the residual"),
    "input_bytes": "{size} of input",
    "weight_bytes": "{size} of weights",
    "output_bytes": "{size} of output",
    "taps": "{n}-tap filter",
    "plane": "{n} pixel{s} an image",
    "pixels": "{n} output pixel{s}",
    "stride": "stride area {n}",
    "dilation": "dilation area {n}",
    "padding": "padding {n} in all",
    "intensity": "{n} FLOP a byte",
    "precision": lambda value: f"{PRECISIONS[int(value)]} precision",
    "activation": lambda value: f"{ACTIVATIONS[int(value)] or 'no'} activation",
    "nhwc": _either("NCHW layout", "NHWC layout"),
    "weights_nhwc": _either("NCHW weights", "NHWC weights"),
    "c_alignment": "channels aligned to {size}",
    "k_alignment": "filters aligned to {size}",
    "row_alignment": "rows aligned to {size}",
    "plane_alignment": "planes aligned to {size}",
    "time_us": "the job's length",
    "launches": "launch count {n}",
    "tiles": "tile count {n}",
    "waves": "{n} wave{s} of tiles",
    "fill": "tiles {share} useful",
    "workspace_bytes": "{size} of workspace",
    "packing_blocks": "{n} packing block{s}",
    "compute_share": "{share} spent computing",
    "memory_share": "{share} spent on memory",
    "latency_share": "{share} spent waiting",
    "flops_per_tile": "{flops} a tile",
    "bytes_per_tile": "{size} moved a tile",
    "tiles_at_once": "room for {n} tiles at once",
    "extra_flops": "{n}x the least arithmetic",
    "extra_bytes": "{n}x the least traffic",
    "cache_pressure": "traffic {share} of the cache",
    "wave_fill": "waves {share} full",
    "processor_fill": "processors {share} occupied",
    "input_per_output": "input {n}x the output",
    "weight_share": "weights {share} of the data",
    "bytes": "{size} moved",
    "tiles_per_processor": "{n} tile{s} a processor",
    "compute_per_memory": "compute {n}x memory time",
    "compute_per_latency": "compute {n}x waiting time",
    "wave_us": "{n} us a wave",
    "bytes_per_us": "{size} a microsecond",
    "flops_per_us": "{flops} a microsecond",
    # These divide by a configuration's first fields, which need not be sizes, so their values say nothing.
    "tile_aspect": "its proportions",
    "plane_per_tile": "its fit to the image",
    "filters_per_tile": "its fit to the filters",
}

# By the name of a configuration's field.
SETTINGS: dict[str, Words] = {
    "bm": "{n}-row tiles",
    "bn": "{n}-column tiles",
    "bk": "{n} terms a step",
    "tm": "{n} rows a thread",
    "planes": "runs of {n} plane{s}",
    "tn": "{n} columns a thread",
    "outputs": "{n} outputs a thread",
    "row_bytes": "{size} of channels a step",
    "split": lambda value: f"sums split {value:.0f} ways" if value > 1 else "sums not split",
    "blocks": "{n}-block residency",
    "taps": lambda value: f"{value:.0f} taps a load" if value > 1 else "a load for each tap",
    "team": lambda value: "paired blocks" if value > 1 else "unpaired blocks",
    "resident": _either("streamed weights", "resident weights"),
    "teams": lambda value: f"{4 * value:.0f} warps a block",
    "waves": "parts for {n} wave{s}",
    "parts": "sums in {n} part{s}",
    "terms": "{n} weights a warp",
    "box": "{n}-channel loads",
    "planar": _either("gradient read by pixels", "gradient read by planes"),
    "stages": "{n} pipeline stage{s}",
    "height": "tile height {n}",
    "width": "tile width {n}",
    "vector": "vector width {n}",
    "pixels": "{n}-pixel tiles",
    "filters": "{n}-filter tiles",
    "channels": "{n}-channel tiles",
    "threads": "{n} threads a block",
    "warps": "{n} warp{s} a block",
    "passes": "{n}-pass patches",
    "shifts": "{n}-way shifted filters",
    "tile": "{n}x{n} output tiles",
    "side": "patches of side {n}",
    "chunk_mib": "chunks of {n} MiB",
    "megabytes": "chunks of {n} MiB",
    "kib": "blocks of {n} KiB",
    "channels_last": _either("NCHW scratch", "NHWC scratch"),
}

# By an entry of `Algorithm.detail_names`.
DETAILS: dict[str, Words] = {
    "passes_share": "{share} spent in copy passes",
    "turning_share": "{share} spent turning the filters",
    "parts": "sums in {n} part{s}",
    "merged_groups": "{n} group{s} a tile",
    "piece_bytes": "planes read {size} at a time",
    "window_step_bytes": "windows {size} apart",
    "gather_share": "{share} spent gathering windows",
    "tensor_share": "tensor cores {share} busy",
    "store_share": "{share} spent storing",
    "copy_share": "{share} spent loading tiles",
    "cache_share": "L2 {share} busy",
    "l1_share": "L1 {share} busy",
    "shared_share": "shared memory {share} busy",
    "chain_share": "{share} in dependent loads",
    "staging_share": "{share} spent staging input",
    "filters_share": "{share} spent loading filters",
    "fetch_share": "{share} spent fetching operands",
    "stage_taps": "{n} taps a stage",
    "block_lines": "{n} line{s} a block",
    "busy_share": "main loop {share} busy",
    "wait_share": "main loop {share} waiting",
    "ends_share": "{share} outside the main loop",
    "stages": "{n} pipeline stage{s}",
    "steps": "{n}-step main loop",
    "turns": "tiles in {n}-deep queues",
    "block_tiles": "{n}-tile blocks",
    "walked_tiles": "{n}-tile blocks",
    "grid": "a grid of {n} blocks",
    "resident_blocks": "{n}-block residency",
    "resident_warps": "{n} resident warp{s}",
    "fitting_blocks": "room for {n} block{s}",
    "crowding": "processors crowded {n}x",
    "shared_bytes": "{size} of shared memory",
    "filter_fill": "tile columns {share} useful",
    "registers": "{n} registers a thread",
    "window_registers": "a window of {n} registers",
    "row_tiles": "{n}-tile rows",
    "instructions": "{n} instructions a thread",
    "passes": "{n}-pass patches",
    "bank_conflicts": "{n}-way bank conflicts",
    "store_width": "stores of width {n}",
    "written_run_bytes": "writes in runs of {size}",
    "warp_tasks": "{n}-task warps",
    "warp_products": "{n} product{s} a warp",
    "halo_rounds": "{n}-round input loads",
    "step_cycles": "{n} tensor cycles a step",
    "step_us": "{n} us a step",
    "copy_per_tensor": "loading {n}x tensor time",
    "cache_per_tensor": "L2 {n}x tensor time",
    "occupancy": "{share} of the room for blocks",
    "flight_bytes": "{size} of loads in flight",
    "input_rate": "input at {size} a us",
    "weight_rate": "weights at {size} a us",
    "pixel_tiles": "{n} tile{s} of pixels",
}


def lookup(feature: str, signature: Signature) -> tuple[str, Words | None]:
    """The feature's own name, which for a numbered one is the algorithm's, and its words if it has any."""
    kind, _, slot = feature.partition("_")
    if kind not in ("config", "detail"):
        return feature, FEATURES.get(feature)
    names, words = (signature.config_fields, SETTINGS) if kind == "config" else (signature.details, DETAILS)
    if int(slot) >= len(names):
        return feature, None
    return f"{kind}.{names[int(slot)]}", words.get(names[int(slot)])


def describe(feature: str, signature: Signature, value: float) -> tuple[str, str]:
    """The feature's own name, and the words for it at this value."""
    name, words = lookup(feature, signature)
    if callable(words):
        return name, words(value)
    template = words or name.rpartition(".")[2].replace("_", " ") + " {n}"
    return name, template.format(
        n=f"{value:,.0f}" if abs(value) >= 10 else f"{value:.2g}",
        s="" if value == 1 else "s",
        share=f"{value:,.0%}",
        size=size(value),
        flops=scaled(value, "FLOP"),
    )
