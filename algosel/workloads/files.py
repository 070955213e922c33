"""Tells what kind of workload a file or a name is, and hands it to that kind's reader."""

import json
import math
import os
import re
from collections.abc import Sequence
from pathlib import Path

from charset_normalizer import from_bytes

from algosel.errors import ArgumentError, FileError
from algosel.resources import data_folder
from algosel.workloads import json_text, miopen, network, tables, zoo
from algosel.workloads.layer import Layer
from algosel.workloads.reading import Reading

LARGEST_FILE_BYTES = 16 << 20
_CODE_FENCE = re.compile(r"^```\w*[^\S\n]*$", re.MULTILINE)
_COMMENT_LINE = re.compile(r"^[^\S\n]*(//|#).*", re.MULTILINE)
_JSON_START = re.compile(r"\s*(\{|\[\s*([{\[\]\d\"]|$))")


def load(file_or_name: str | os.PathLike[str]) -> list[Layer]:
    """The layers to run, of a file, a workload that ships, a model or pasted text.

    One that cannot be read or run is left out with a warning. If none is left, that is a FileError.
    """
    return _reading(file_or_name).layers()


def load_as_run(file_or_name: str | os.PathLike[str]) -> list[Layer]:
    """`load`, but a PyTorch model has the precision and the layouts that PyTorch gives it on a GPU."""
    reading = _reading(file_or_name)
    layers = reading.layers()
    return reading.as_routed.layers() if reading.as_routed else layers


def _reading(file_or_name: str | os.PathLike[str]) -> Reading:
    is_text = isinstance(file_or_name, str) and not os.path.exists(file_or_name)
    if is_text and miopen.holds_command(str(file_or_name)):
        return miopen.read("pasted text", str(file_or_name))
    name = os.fspath(file_or_name)
    if isinstance(file_or_name, str) and name in _shipped():
        return _read_text(_shipped()[name])
    if os.path.exists(name):
        return _read_onnx(name, ()) if _is_onnx(name) else _read_text(Path(name))
    return _read_network(name)


def _read_network(source: str) -> Reading:
    """Of `model.onnx@SHAPE`, or of `[library:]name[@SHAPE]`."""
    name, size = source.rsplit("@", 1) if "@" in source and not _is_onnx(source) else (source, None)
    library, colon, model = name.partition(":")
    is_file = _is_onnx(name) and os.path.exists(name)
    if not (is_file or (colon and library in zoo.LIBRARIES)):
        if size is not None and (os.path.exists(name) or name in _shipped()):
            raise FileError(f"{source}: only an ONNX, torchvision or timm model takes a size after @")
        library, model = (re.fullmatch(r"\w+", name) and zoo.holder_of(name)) or "", name
        if not library:
            raise FileError(
                f"{source}: no such file; the workloads that ship are {', '.join(_shipped())}, "
                "and a model is torchvision:NAME or timm:NAME"
            )
    shapes = () if size is None else network.parse_shapes(size)
    return _read_onnx(name, shapes) if is_file else zoo.read(library, model, shapes)


def _is_onnx(name: str) -> bool:
    return name.lower().endswith(".onnx")


def _read_onnx(name: str, shapes: Sequence[network.Shape]) -> Reading:
    try:
        from algosel.workloads import onnx_model
    except ImportError as error:
        raise FileError(f"{name}: reading an ONNX model needs onnx ({error}): pip install onnx") from error
    return onnx_model.read(Path(name), shapes)


def _read_text(path: Path) -> Reading:
    text = _CODE_FENCE.sub("", _text(path))
    if not text.strip():
        raise FileError(f"{path}: is empty")
    if _JSON_START.match(uncommented := _COMMENT_LINE.sub("", text)):
        return json_text.read(path, uncommented)
    if tables.is_table(path, text):
        return tables.read(path, text)
    if miopen.holds_command(text):
        return miopen.read(str(path), text)
    # None of them: the reader that the file's name suggests says what is wrong.
    return (json_text.read if path.suffix.lower() == ".json" else tables.read)(path, text)


def read_pasted(text: str) -> list[Layer]:
    """The layers of one MIOpenDriver line or several."""
    if not miopen.holds_command(text):
        hint = f"; for a file, use --workload {text}" if os.path.exists(text) else ""
        raise ArgumentError(f"{text[:60]!r} is not a line such as 'MIOpenDriver conv -n 8 -c 64 ...'{hint}")
    return load(text)


def _shipped() -> dict[str, Path]:
    return {path.stem: path for path in sorted((data_folder("datasets") / "workloads").glob("*.csv"))}


def _text(path: Path) -> str:
    try:
        with path.open("rb") as file:
            data = file.read(LARGEST_FILE_BYTES + 1)
    except OSError as error:
        raise FileError(f"{path}: cannot be read: {error.strerror}") from error
    if len(data) > LARGEST_FILE_BYTES:
        raise FileError(f"{path}: larger than the limit of {LARGEST_FILE_BYTES >> 20} MiB for a workload")
    # Only the first bytes count. Judged as prose, a table or a coloured log would pass for Chinese in UTF-16.
    encodings = [json.detect_encoding(data).removesuffix("-sig"), "cp1252"]
    best = from_bytes(
        data, steps=1, chunk_size=1, threshold=math.inf, cp_isolation=encodings, preemptive_behaviour=False
    ).best()
    if best is None or "\0" in str(best):
        raise FileError(
            f"{path}: not a text file; save a table as CSV, TSV or JSON, and a model as NAME.onnx"
        )
    return re.sub(r"\r+\n|\r", "\n", str(best)).rstrip("\x1a")
