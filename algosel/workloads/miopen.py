"""Command lines of MIOpenDriver, as MIOpen logs them and bug reports quote them."""

import difflib
import re
from typing import Any

from algosel.errors import ArgumentError
from algosel.problem import Problem, check_choice
from algosel.problem.fields import FIELDS, REQUIRED
from algosel.workloads import fields

# The program's name may be left out where the line starts with the command.
COMMAND = re.compile(r"(?:MIOpenDriver(?:\.exe)?[^\S\n]+|^[^\S\n]*)(conv\w*)[^\S\n]+(?=-\S)", re.MULTILINE)
_COMMAND_END = re.compile(r"""\s(?:#|\d?>|\||&)|[;`'"]\W*$""")  # a comment, the shell's part, a closing quote

_PRECISIONS = {"conv": "fp32", "convfp16": "fp16", "convbfp16": "bf16"}
_FLAGS = {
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
    "pad_mode": ("-z", "--pad_mode"),
    "passes": ("-F", "--forw"),
    "dimensions": ("-_", "--spatial_dim"),
}
_NAMES = {flag: name for name, flags in _FLAGS.items() for flag in flags}
_DEPTH_FLAGS = ("--in_d", "--fil_d", "--pad_d", "--conv_stride_d", "--dilation_d")  # logged for 2-D too
_WINDOW = {field.column: field.default for field in FIELDS if field.column in _FLAGS and field.part_of}


def parse(line: str) -> Problem | None:
    """The forward convolution on this line. None if it holds no command, or one for backward passes alone."""
    if not (command := COMMAND.search(line)):
        return None
    check_choice("MIOpenDriver's command", command[1], _PRECISIONS)
    given = _read_flags(_COMMAND_END.split(line[command.end() :], maxsplit=1)[0].split())
    if given.pop("mode", "conv") != "conv":
        raise ArgumentError("only -m conv is supported, not a transposed convolution")
    if given.pop("dimensions", "2") != "2":
        raise ArgumentError("only --spatial_dim 2 is supported")
    passes = fields.integer("-F", given.pop("passes", "0"))  # a bit for each, the forward one first; 0 is all
    if passes and not passes & 1:
        return None
    if missing := [_FLAGS[name][0] for name in ("n", *REQUIRED) if name not in given]:
        raise ArgumentError(f"no value for {', '.join(missing)}")
    layout = given.get("layout", "nchw")
    if given.pop("out_layout", layout) != layout:
        raise ArgumentError("--out_layout must be the same as --in_layout")
    pad_mode = given.pop("pad_mode", "default")
    check_choice("--pad_mode", pad_mode, ("default", "same", "valid"))
    values: dict[str, Any] = _WINDOW | {name: fields.parse(name, text) for name, text in given.items()}
    if pad_mode != "default":
        del values["pad_h"], values["pad_w"]
        values["padding"] = pad_mode
    return fields.make_problem(values | {"precision": _PRECISIONS[command[1]]})


def _read_flags(words: list[str]) -> dict[str, str]:
    """Every flag takes one value. Those that steer the driver, such as -r, -s, -t and -w, are ignored."""
    given: dict[str, str] = {}
    for flag, value in zip(words[::2], [*words[1::2], ""], strict=False):
        if not re.fullmatch(r"-\D|--\w+", flag):
            raise ArgumentError(f"expected a flag, got {flag!r}")
        if not value or re.match(r"-\D", value):
            raise ArgumentError(f"{flag} has no value")
        if name := _NAMES.get(flag):
            if given.setdefault(name, value.lower()) != value.lower():
                raise ArgumentError(f"{flag} is given twice, with different values")
        elif flag not in _DEPTH_FLAGS and (near := difflib.get_close_matches(flag, _NAMES, 1, 0.85)):
            raise ArgumentError(f"{flag} is not a known flag; did you mean {near[0]}?")
    return given
