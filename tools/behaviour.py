"""Records a digest of what decides each algorithm's behaviour, so that the tests notice a change.

    python tools/behaviour.py                                  # after raising a revision, or a new algorithm
    python tools/behaviour.py --harmless cuda/fft cpu/direct   # these changed, but are as fast as they were

A GPU algorithm's digest covers its launches on fixed problems, and the tokens of their kernels and headers.
A CPU algorithm's covers the syntax of its module and of the shared ones that it reaches.
"""

import argparse
import ast
import hashlib
import itertools
import json
import re
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import fields, is_dataclass, replace
from enum import Enum
from functools import cache
from pathlib import Path
from typing import Any

from algosel.algorithms.contract import Algorithm
from algosel.algorithms.registry import ALGORITHMS
from algosel.backends.cuda import compiler
from algosel.backends.cuda.program import Kernel, Launch
from algosel.backends.cuda.structs import words
from algosel.device import H100
from algosel.problem import Problem

ROOT = Path(__file__).resolve().parents[1]
RECORD = ROOT / "tools" / "behaviour.json"

Reader = Callable[[str], str]  # a file's text, by its path from ROOT
Record = dict[str, str]  # "revision digest", by "kind/name"

_FOLLOWED = "algosel/algorithms/", "algosel/backends/cpu/"
_NOT_RUN = "algosel/algorithms/contract.py", "algosel/algorithms/cpu/estimates.py"  # types and costs
_STRING = r'"(?:\\.|[^"\\])*"' r"|'(?:\\.|[^'\\])'"
_COMMENT = re.compile(rf"({_STRING})|//[^\n]*|/\*.*?\*/", re.DOTALL)
_TOKEN = re.compile(rf"{_STRING}|\w+|([-+&|<>:#])\1|\S")

# A probe that an algorithm refuses is no part of its digest, so those for a new scope change no others.
_DEVICES = H100, replace(H100, arch=80, processors=108, shared_bytes=163 << 10, workspace_limit=24 << 20)
_MODES = ("fp16", "nhwc"), ("fp16", "nchw"), ("fp32", "nchw"), ("tf32", "nhwc"), ("bf16", "nchw")
_LAYERS: tuple[tuple[int, int, int, int, int, int, dict[str, Any]], ...] = (  # n, c, h, w, k, filter's side
    (32, 64, 56, 56, 64, 3, {"padding": 1}),
    (16, 256, 28, 28, 512, 3, {"padding": 1, "bias": True, "activation": "relu"}),
    (1, 512, 7, 7, 512, 3, {"padding": 1}),
    (64, 64, 56, 56, 256, 1, {}),
    (1, 70, 500, 490, 36, 4, {"padding": "same", "weight_layout": "nchw"}),
    (4, 48, 31, 45, 40, 3, {"stride": (2, 1), "padding": (1, 4), "dilation": (1, 2)}),
    (16, 3, 224, 224, 64, 7, {"stride": 2, "padding": 3}),
    (8, 128, 28, 28, 128, 3, {"padding": 1, "groups": 32}),
    (32, 96, 56, 56, 96, 3, {"padding": 1, "groups": 96}),
    (2, 16, 40, 36, 32, 5, {"stride": 2, "groups": 16}),
    (8, 64, 32, 32, 64, 13, {"padding": 6, "groups": 64}),
    (24, 1, 300, 300, 4, 21, {}),
)
_FORWARD = [
    Problem(n=n, c=c, h=h, w=w, k=k, r=side, s=side, precision=precision, layout=layout, **rest)
    for (n, c, h, w, k, side, rest), (precision, layout) in itertools.product(_LAYERS, _MODES)
]
_FORWARD += [
    replace(each, d=9, t=3, stride=(step, *each.stride), padding=(1, *each.pad), dilation=(1, *each.dilation))
    for each, step in itertools.product(_FORWARD[::7], (1, 2))
]
_FORWARD += [
    Problem(n=2, c=3, d=8, h=64, w=64, k=96, t=2, r=16, s=16, stride=(2, 16, 16), precision="bf16"),
    Problem(n=8, c=768, h=1, w=499, k=768, r=1, s=31, padding=(0, 15), groups=768),
]
PROBES = [
    *_FORWARD,
    *(replace(each, direction="input_grad") for each in _FORWARD),
    *(replace(each, direction="weight_grad", activation=None) for each in _FORWARD),
]


def read_text(path: str) -> str:
    return (ROOT / path).read_text(encoding="utf-8")


def _digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()[:12]


def tokens(text: str) -> Iterator[str]:
    """Of C++. The end of a line counts only where it ends a directive."""
    for line in _COMMENT.sub(lambda match: match[1] or " ", text.replace("\\\n", "")).splitlines():
        yield from (match[0] for match in _TOKEN.finditer(line))
        if line.lstrip().startswith("#"):
            yield "\n"


@cache
def _token_list(text: str) -> list[str]:
    return list(tokens(text))


def _plain(value: Any) -> Any:
    """A step as the GPU sees it: without the names of fields, and without its counted work."""
    if isinstance(value, Kernel):
        return value.entry, sorted(value.defines)
    if is_dataclass(value):
        return [_plain(getattr(value, field.name)) for field in fields(value) if field.compare]
    if hasattr(value, "_fields"):
        return list(map(int, words(value)))
    if isinstance(value, tuple):
        return list(map(_plain, value))
    return value.name if isinstance(value, Enum) else int(value) if isinstance(value, bool) else value


def launched(algorithm: Algorithm[Any, Any]) -> tuple[str, set[str]]:
    """A digest of the plans of its candidates, and the files under kernels/ that those compile."""
    plans = []
    files: set[str] = set()
    for problem, device in itertools.product(PROBES, _DEVICES):
        if problem.direction not in algorithm.scope.directions:
            continue
        if algorithm.scope.refusal(problem) or algorithm.refusal(problem, device):
            continue
        for candidate in sorted(algorithm.candidates(problem, device), key=lambda each: each.id):
            program = candidate.plan(problem, device)
            plans.append((candidate.id, _plain(program)))
            for step in (*program.all_steps, *program.filter_steps, *program.steps):
                if isinstance(step, Launch):
                    files |= compiler.sources(f"{step.kernel.source}.cu").keys()
    if not plans:
        raise ValueError(f"{algorithm.name} takes none of the PROBES in tools/behaviour.py; add one")
    return _digest(plans), files


_launched = cache(launched)


def _is_inert(node: object) -> bool:
    """A docstring, or an import, which `_imports` takes in a fixed order."""
    is_docstring = isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)
    return is_docstring or isinstance(node, ast.Import | ast.ImportFrom)


def _syntax(node: object) -> object:
    """Unlike `ast.dump`, this leaves out empty fields, of which each version of Python has more."""
    if isinstance(node, list):
        return [_syntax(each) for each in node if not _is_inert(each)]
    if not isinstance(node, ast.AST):
        return repr(node)
    parts = {name: _syntax(value) for name, value in ast.iter_fields(node) if value not in (None, [])}
    return type(node).__name__, sorted(parts.items())


def _imports(tree: ast.AST) -> Iterator[tuple[str, str, str]]:
    for node in ast.walk(tree):
        if isinstance(node, ast.Import | ast.ImportFrom):
            yield from ((getattr(node, "module", ""), each.name, each.asname or "") for each in node.names)


@cache
def _parsed(text: str) -> tuple[str, set[str]]:
    """A digest of a module, and the paths of those that it imports and that count."""
    tree = ast.parse(text)
    imports = sorted(set(_imports(tree)))
    names = {each for module, name, _ in imports for each in (module, f"{module}.{name}".lstrip("."))}
    paths = {name.replace(".", "/") + ".py" for name in names}.difference(_NOT_RUN)
    followed = {path for path in paths if path.startswith(_FOLLOWED) and (ROOT / path).exists()}
    return _digest((imports, _syntax(tree))), followed


def _of_cpu(algorithm: Algorithm[Any, Any], read: Reader) -> str:
    found, waiting = {}, {type(algorithm).__module__.replace(".", "/") + ".py"}
    while waiting:
        path = waiting.pop()
        found[path], imported = _parsed(read(path))
        waiting |= imported - found.keys()
    return _digest(sorted(found.items()))


def _of_gpu(algorithm: Algorithm[Any, Any], read: Reader) -> str:
    plans, files = _launched(algorithm)
    return _digest((plans, [_token_list(read(f"kernels/{name}")) for name in sorted(files)]))


def current(read: Reader = read_text) -> Record:
    return {
        f"{kind}/{each.name}": f"{each.revision} {digest_of(each, read)}"
        for kind, digest_of in (("cuda", _of_gpu), ("cpu", _of_cpu))
        for each in ALGORITHMS[kind]
    }


def undeclared(recorded: Record, now: Record) -> list[str]:
    """Those that differ from the record although their revision has not risen."""
    return [
        name
        for name, entry in now.items()
        if recorded.get(name, entry) != entry and int(entry.split()[0]) <= int(recorded[name].split()[0])
    ]


def complaint(recorded: Record, now: Record) -> str | None:
    if names := " ".join(undeclared(recorded, now)):
        return (
            f"The code or the launches of these algorithms have changed: {names}\n"
            "For each that may now be faster or slower, raise its `revision` and run\n"
            "    python tools/behaviour.py\n"
            "For those whose stored times are still true, declare the edit harmless:\n"
            f"    python tools/behaviour.py --harmless {names}"
        )
    return None if recorded == now else "Algorithms or revisions are new: run `python tools/behaviour.py`"


def record(path: Path, now: Record, harmless: Collection[str]) -> None:
    """Writes nothing unless `harmless` names exactly the undeclared changes."""
    recorded = json.loads(path.read_text(encoding="utf-8"))
    changed = set(undeclared(recorded, now))
    if unchanged := set(harmless) - changed:
        raise SystemExit(f"Not among the undeclared changes: {' '.join(sorted(unchanged))}")
    if changed != set(harmless):
        raise SystemExit(complaint(recorded, now))
    path.write_text(json.dumps(now, indent=2) + "\n", encoding="utf-8")


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--harmless", nargs="+", default=[], metavar="KIND/NAME")
    harmless = parser.parse_args(arguments).harmless
    record(RECORD, current(), harmless)


if __name__ == "__main__":
    main()
