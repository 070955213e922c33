"""Command lines of MIOpenDriver, as MIOpen logs them and bug reports quote them."""

import difflib
import re
from typing import Any

from algosel.errors import ArgumentError
from algosel.problem import Problem, as_integer, check_choice
from algosel.problem.fields import FIELDS, REQUIRED
from algosel.workloads import fields, transposed
from algosel.workloads.reading import Place, Reading

# The program's name may be left out where the line starts with the command.
_COMMAND = re.compile(
    r"(?:MIOpenDriver(?:\.exe)?[^\S\n]+|^[^\S\n]*)((?:conv|CBAInfer)\w*)[^\S\n]+(?=-\S)", re.MULTILINE
)
_SEARCH = "LogCmdFindConvolution"  # marks a line that MIOpen logs as it looks for a kernel, before the calls
_COMMAND_END = re.compile(r"""\s(?:#|\d?>|\||&)|[;`'"]\W*$""")  # a comment, the shell's part, a closing quote

_PRECISIONS = {"conv": "fp32", "convfp16": "fp16", "convbfp16": "bf16"}
_PASSES = {1: "forward", 2: "input_grad", 4: "weight_grad"}  # the bits of -F
_DEPTH_FLAGS = {  # logged for 2-D too, where they mean nothing
    "d": ("-!", "--in_d"),
    "t": ("-@", "--fil_d"),
    "pad_d": ("-$", "--pad_d"),
    "stride_d": ("-#", "--conv_stride_d"),
    "dil_d": ("-^", "--dilation_d"),
    "output_padding_d": ("-%", "--trans_output_pad_d"),
}
_FLAGS = {
    **_DEPTH_FLAGS,
    "n": ("-n", "--batchsize"),
    "c": ("-c", "--in_channels"),
    "h": ("-H", "--in_h"),
    "w": ("-W", "--in_w"),
    "k": ("-k", "--out_channels"),
    "r": ("-y", "--fil_h"),
    "s": ("-x", "--fil_w"),
    "pad_h": ("-p", "--pad_h"),
    "pad_w": ("-q", "--pad_w"),
    "stride_h": ("-u", "--conv_stride_h"),
    "stride_w": ("-v", "--conv_stride_w"),
    "dil_h": ("-l", "--dilation_h"),
    "dil_w": ("-j", "--dilation_w"),
    "groups": ("-g", "--group_count"),
    "bias": ("-b", "--bias"),
    "layout": ("-I", "--in_layout"),
    "weight_layout": ("-f", "--fil_layout"),
    "out_layout": ("-O", "--out_layout"),
    "mode": ("-m", "--mode"),
    "output_padding_h": ("-Y", "--trans_output_pad_h"),
    "output_padding_w": ("-X", "--trans_output_pad_w"),
    "pad_mode": ("-z", "--pad_mode"),
    "passes": ("-F", "--forw"),
    "dimensions": ("-_", "--spatial_dim"),
    "vectors": ("-Z", "--tensor_vect"),
    "vector_length": ("-L", "--vector_length"),
    "in_cast": ("-U", "--in_cast_type"),
    "weight_cast": ("-R", "--wei_cast_type"),
    "out_cast": ("-T", "--out_cast_type"),
}
# The one value of each of these that algosel runs, and what another stands for.
_ONLY = {
    "vectors": ("0", "a vectorised layout"),
    "vector_length": ("1", "a vectorised layout"),
    **dict.fromkeys(("in_cast", "weight_cast", "out_cast"), ("-1", "a cast to another type")),
}
_NAMES = {flag: name for name, flags in _FLAGS.items() for flag in flags}
_WINDOW = {field.column: field.default for field in FIELDS if field.column in _FLAGS and field.part_of}


def holds_command(text: str) -> bool:
    return bool(_COMMAND.search(_joined(text)))


def read(source: str, text: str) -> Reading:
    reading = Reading(source)
    searched: dict[Problem, tuple[Place, str]] = {}
    for number, line in enumerate(_joined(text).split("\n"), start=1):
        if line.lstrip().startswith("#") or not (command := _COMMAND.search(line)):
            continue
        place = Place(line=number)
        with reading.attempt(place):
            check_choice("MIOpenDriver's command", command[1], _PRECISIONS)
            given, ignored = _read_flags(_COMMAND_END.split(line[command.end() :], maxsplit=1)[0].split())
            for problem in _problems(_PRECISIONS[command[1]], dict(given)):
                kind = transposed.kind_of(problem) if given.get("mode") == "trans" else ""
                if _SEARCH in line:
                    searched.setdefault(problem, (place, kind))
                else:
                    reading.tally(place, problem, kind)
            for flag in ignored:
                if re.search("type|layout|format|precision|direction", flag):
                    reading.remark(place, f"{flag} is not known, and is ignored")
            if given.get("layout") in ("nhwc", "ndhwc") and "out_layout" not in given:
                reading.remark(
                    place, "the output is read as NHWC like the input; without -O the driver's is NCHW"
                )
    called = {layer.problem for _, layer in reading.found}
    for problem, (place, kind) in searched.items():
        if problem not in called:
            reading.add(place, problem, kind=kind)
    return reading


def _joined(text: str) -> str:
    """Without a shell's line continuations. Empty lines make up for them, so the numbering holds."""
    return re.sub(r"(?m)^(?:.*\\[^\S\n]*\n)+.*", _one_line, text)


def _one_line(match: re.Match[str]) -> str:
    return re.sub(r"\\[^\S\n]*\n", " ", match[0]) + "\n" * match[0].count("\n")


def _problems(precision: str, given: dict[str, str]) -> list[Problem]:
    """One for each pass that the command asks for."""
    if (dimensions := given.pop("dimensions", "2")) == "1":
        raise ArgumentError("MIOpenDriver has no --spatial_dim 1; a 1-D layer is written with -H 1 -y 1")
    check_choice("--spatial_dim", dimensions, ("2", "3"))
    rank = int(dimensions)
    if rank == 2 and (deep := {"ncdhw", "ndhwc"}.intersection(given.values())):
        raise ArgumentError(f"the layout {min(deep).upper()} needs --spatial_dim 3")
    unused = _DEPTH_FLAGS if rank == 2 else {}
    for name, (only, other) in _ONLY.items():
        if (value := given.pop(name, only)) != only:
            raise ArgumentError(f"{_FLAGS[name][1]} {value} is {other}, which algosel does not run")
    passes = fields.integer("-F", given.pop("passes", "1")) or sum(_PASSES)
    if not 0 < passes <= sum(_PASSES):
        raise ArgumentError(f"-F must be from 0 to {sum(_PASSES)}, got {passes}")
    if missing := [_FLAGS[name][0] for name in ("n", *REQUIRED, *"dt") if name not in (*given, *unused)]:
        raise ArgumentError(f"no value for {', '.join(missing)}{' under --spatial_dim 3' * (rank == 3)}")
    layout = fields.parse("layout", given.get("layout", "nchw"))
    if fields.parse("layout", given.pop("out_layout", layout)) != layout:
        raise ArgumentError("--out_layout must be the same as --in_layout")
    mode, pad_mode = given.pop("mode", "conv"), given.pop("pad_mode", "default")
    check_choice("--mode", mode, ("conv", "trans"))
    extras = [f"output_padding_{side}" for side in "dhw"[-rank:]]
    extra = tuple(fields.parse(name, given.pop(name, "0")) for name in extras)
    values: dict[str, Any] = {**_WINDOW, "weight_layout": "nchw", "precision": precision, "bias": False}
    values |= {name: fields.parse(name, text) for name, text in given.items() if name not in unused}
    values = {name: value for name, value in values.items() if name not in unused} | {"rank": rank}
    if mode == "trans":
        check_choice("--pad_mode of a transposed convolution", pad_mode, ("default",))
        values.update(transposed=True, output_padding=extra)
    values |= _padding(pad_mode, values)
    return [
        fields.make_problem(values | {"direction": to, "bias": values["bias"] and to != "input_grad"})
        for bit, to in _PASSES.items()
        if passes & bit
    ]


def _padding(mode: str, values: dict[str, Any]) -> dict[str, int]:
    """What the driver puts in place of -p and -q. It rounds a "same" down, so the output may shrink."""
    check_choice("--pad_mode", mode, ("default", "same", "valid"))
    axes = (("d", "t"), ("h", "r"), ("w", "s"))[-values["rank"] :]
    is_dilated = any(values[f"dil_{side}"] != 1 for side, _ in axes) and any(
        values[taps] != 1 for _, taps in axes
    )
    if mode == "default" or is_dilated:
        return {}
    padding = {}
    for side, taps in axes:
        step = as_integer("stride", values[f"stride_{side}"], 1)
        lacking = max(values[taps] - (values[side] % step or step), 0)  # of the last window
        padding[f"pad_{side}"] = lacking // 2 if mode == "same" else 0
    return padding


def _read_flags(words: list[str]) -> tuple[dict[str, str], list[str]]:
    """The value of each known flag, and the other flags, which steer the driver as -r, -s, -t and -w do."""
    given: dict[str, str] = {}
    ignored = []
    for flag, value in zip(words[::2], [*words[1::2], ""], strict=False):
        if not re.fullmatch(r"-\D|--\w+", flag):
            raise ArgumentError(f"expected a flag, got {flag!r}")
        if not value or re.match(r"-\D", value):
            raise ArgumentError(f"{flag} has no value")
        if name := _NAMES.get(flag):
            if given.setdefault(name, value.lower()) != value.lower():
                raise ArgumentError(f"{flag} is given twice, with different values")
        elif near := difflib.get_close_matches(flag, _NAMES, 1, 0.85):
            raise ArgumentError(f"{flag} is not a known flag; did you mean {near[0]}?")
        else:
            ignored.append(flag)
    return given, ignored
