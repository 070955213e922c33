"""`algosel info`."""

from collections.abc import Iterator, Sequence
from dataclasses import asdict

import algosel
from algosel import selection
from algosel.cli import flags
from algosel.cli.output import JsonFlag, console, print_json
from algosel.model.choice import lookup
from algosel.problem import DIRECTIONS
from algosel.report import rows
from algosel.tuning.status import ModelStatus, Status, survey
from algosel.units import counted, size

_ORIGINS = {
    "named": "named by --model or ALGOSEL_MODEL",
    "tuned": "this machine's own",
    "shipped": "shipped with algosel",
    "borrowed": "borrowed from another GPU until `algosel tune` learns this one",
}

_WITHOUT_CACHE = {
    "kernels": "each process compiles again what it lacks; ALGOSEL_CACHE names another folder",
    "tuning": "`algosel tune` cannot keep its results; XDG_DATA_HOME names another folder",
}


def command(device: flags.AnyDevice = None, model: flags.Model = None, as_json: JsonFlag = False) -> None:
    """Show the device, the model in use, the caches and the libraries.

    \b
    Example:
      algosel info --json
    """
    target = selection.resolve_device(device)
    status = survey(target, model)
    if as_json:
        print_json({"version": algosel.__version__, **asdict(status)})
        return
    screen, in_use = console(), lookup.find(target, model)
    scopes = in_use.description.scopes if in_use else ()
    facts = _facts(status, [direction for direction, rank in scopes if rank == 2])
    rows.show(screen, (line for fact in facts for line in rows.labelled(*fact, screen.width)))


def _facts(status: Status, learned: Sequence[str]) -> Iterator[tuple[str, str]]:
    capability = status.compute_capability
    traits = counted(status.processors, "multiprocessor" if capability else "thread")
    traits += f", compute capability {capability}" if capability else ""
    yield "Device", f"{status.device} ({status.device_name}; {traits})"
    yield from _model_facts(status.model, learned)
    for label, (name, cache) in zip(("Caches", ""), status.caches.items(), strict=True):
        yield label, f"{name}: {size(cache.bytes)} in {counted(cache.files, 'file')} under {cache.folder}"
        if not cache.writable:
            yield "", f"cannot be written to, so {_WITHOUT_CACHE[name]}"
    versions = {"algosel": algosel.__version__, **status.versions}
    yield "Versions", ", ".join(f"{name} {version}" for name, version in versions.items() if version)
    if absent := [name for name, version in versions.items() if not version]:
        yield "Absent", ", ".join(absent)
    for reason in status.missing:
        yield "No GPU", reason


def _model_facts(model: ModelStatus, learned: Sequence[str]) -> Iterator[tuple[str, str]]:
    if model.folder is None:
        yield "Model", "none, so the bare estimates choose; `algosel tune` trains one"
    else:
        yield "Model", f"{model.folder} ({_ORIGINS[model.origin]}; trained on {model.trained_on})"
        if others := [each for each in DIRECTIONS if each not in learned]:
            yield "", f"the bare estimates choose for {' and '.join(others)}, which it has not learned"
        if model.predates_kernels is None:
            yield "Kernels", "the model does not record which kernels it was trained on"
        elif model.predates_kernels:
            changed = ", ".join(model.changed_algorithms)
            yield "Kernels", f"the model predates today's {changed}; `algosel tune` measures again"
        else:
            yield "Kernels", "the model was trained on today's kernels"
    if model.winners:
        outdated = f"; {model.outdated_winners:,} unused, as their kernels changed" * bool(
            model.outdated_winners
        )
        yield "Winners", f"for {counted(model.winners, 'problem')}{outdated}"
    for reason in model.ignored:
        yield "Damaged", reason
