"""Column names as people write them, and the fields that they stand for."""

import difflib
import re
from collections.abc import Iterable, Sequence
from functools import lru_cache

from algosel.errors import ArgumentError
from algosel.problem.fields import PAIRS, REQUIRED
from algosel.workloads.words import squeezed

MOST_COLUMNS = 1000

_OTHER_NAMES = {
    "name": "layer layer_name network model",
    "family": "",
    "count": "repeats calls",
    "n": "batch batch_size minibatch",
    "c": "in_channels input_channels channels c_in in_c ic",
    "h": "height in_height input_height in_h input_h h_in ih",
    "w": "width in_width input_width in_w input_w w_in iw",
    "k": "out_channels output_channels filters num_filters c_out out_c oc",
    "r": "kernel_h kernel_height kernel_size_h filter_h filter_height kh",
    "s": "kernel_w kernel_width kernel_size_w filter_w filter_width kw",
    "kernel_size": "kernel kernel_shape filter_size",
    "stride": "strides",
    "stride_h": "stride_height stride_y h_stride sh",
    "stride_w": "stride_width stride_x w_stride sw",
    "padding": "pad pads",
    "pad_h": "padding_h pad_height padding_height pad_y h_pad ph",
    "pad_w": "padding_w pad_width padding_width pad_x w_pad pw",
    "dilation": "dil dilations",
    "dil_h": "dilation_h dilation_height dilation_y dh",
    "dil_w": "dilation_w dilation_width dilation_x dw",
    "groups": "group group_count num_groups g",
    "precision": "dtype data_type",
    "layout": "memory_format data_format",
    "weight_layout": "filter_layout",
    "bias": "has_bias use_bias",
    "residual": "",
    "activation": "",
    "direction": "",
    "transposed": "transpose is_transposed is_transpose deconv is_deconv",
    "output_padding": "output_pad out_padding out_pad",
    "output_padding_h": "output_pad_h out_padding_h out_pad_h",
    "output_padding_w": "output_pad_w out_padding_w out_pad_w",
}
HALVES = {"kernel_size": ("r", "s"), **PAIRS, "output_padding": ("output_padding_h", "output_padding_w")}
# What a 3-D layer has in front of those two.
DEPTHS = {
    "kernel_size": "t",
    "stride": "stride_d",
    "padding": "pad_d",
    "dilation": "dil_d",
    "output_padding": "output_padding_d",
}
# These count only in a row that is 3-D. Elsewhere "t" may be a time, "d" a dilation and "ind" an index.
_DEPTH_NAMES = {
    "d": "in_d input_d d_in depth in_depth input_depth",
    "t": "kd kt kernel_t kernel_d kernel_depth kernel_size_d filter_d filter_depth fil_d",
    "stride_d": "stride_depth stride_t stride_z conv_stride_d sd",
    "pad_d": "padding_d pad_depth padding_depth pad_t padding_t pad_z pd",
    "dil_d": "dilation_d dilation_depth dil_t dilation_t dilation_z dd",
    "output_padding_d": "output_pad_d out_padding_d out_pad_d",
}
# These give sizes that have fields of their own.
SHAPES = {
    "input": ("n", "c", "h", "w"),
    "weight": ("k", "group_c", "r", "s"),
    "image_size": ("h", "w"),
    "length": ("h", "w"),
}
# These may mean other things too, so they count only where no other column gives the field.
_LOOSE_NAMES = {
    "n": "bs",
    "h": "ifmap_height ifmap_h",
    "w": "ifmap_width ifmap_w",
    "k": "num_filter",
    "input": "input input_shape in_shape x_shape",
    "weight": "weight weights weight_shape filter_shape w_shape",
    "image_size": "image_size input_size in_size resolution hw",
    "length": "length input_length in_length l_in seq_len sequence_length",
    "stride": "conv_stride",
    "stride_h": "u vertical_stride conv_stride_h",
    "stride_w": "v horizontal_stride conv_stride_w",
    "dilation": "dilation_rate",
}
# An unknown column of such a name may hold a field that the table otherwise leaves to its default.
_HINTS = {
    "n": r"batch(?!norm)|^b$",
    "stride": "stride",
    "padding": r"pad(?!.*mode)|^[pq]$|^o(ut|utput)?(h|w|height|width)$",
    "dilation": "dilat",
    "groups": "group(?!norm)",
    "activation": "^act$|activation",
    "transposed": "^(is)?tran?sp[os]",
}
# Many harmless names come near to these, as "output_path" does.
_NEVER_MISTYPED = ("name", "family", "residual", "transposed", "output_padding", *HALVES["output_padding"])
# Under such a name, a cell like "fp16" or "wgrad" is about the layer itself.
_DESCRIBING = re.compile(
    "(in|input|activation|filter|wei|weight|out|output|conv|layer|op|operation|tensor|data|element|memory)?"
    "(d?type|datatype|prec|precision|format|layout|kind|mode|pass|phase|dir|direction|op|operator)?"
)
_FIELDS = {
    squeezed(name): field for field, others in _OTHER_NAMES.items() for name in (field, *others.split())
}
_LOOSE_FIELDS = {squeezed(name): field for field, others in _LOOSE_NAMES.items() for name in others.split()}
_DEPTH_FIELDS = {
    squeezed(name): field for field, others in _DEPTH_NAMES.items() for name in (field, *others.split())
}


@lru_cache(maxsize=1024)
def depth_named(name: str) -> str | None:
    return _DEPTH_FIELDS.get(squeezed(name))


@lru_cache(maxsize=1024)
def field_named(name: str) -> str | None:
    return _FIELDS.get(squeezed(name))


@lru_cache(maxsize=1024)
def is_describing(name: str) -> bool:
    return bool(squeezed(name) and _DESCRIBING.fullmatch(squeezed(name)))


def fields_named(names: Sequence[str]) -> list[str | None]:
    """A remark in brackets, as in "K (filters)", makes a name a loose one."""
    found = [field_named(name) for name in names]
    given = _parts(found)
    for index, name in enumerate(names):
        bare = squeezed(re.split(r"[(\[]", name, maxsplit=1)[0])
        field = None if found[index] else _FIELDS.get(bare) or _LOOSE_FIELDS.get(bare)
        if field and given.isdisjoint(_parts([field])):
            found[index] = field
            given |= _parts([field])
    lone = {half for halves in HALVES.values() if not given.issuperset(halves) for half in halves}
    return [field_named(name) if field in lone else field for name, field in zip(names, found, strict=True)]


def _parts(fields: Iterable[str | None]) -> set[str]:
    return {part for field in fields if field for part in HALVES.get(field) or SHAPES.get(field) or (field,)}


@lru_cache(maxsize=16)
def recognise(names: tuple[str, ...]) -> tuple[str | None, ...]:
    """The field under each name. Other names are ignored, unless one looks like a field's, mistyped."""
    if sum(map(bool, names)) > MOST_COLUMNS:
        raise ArgumentError(f"more columns than the limit of {MOST_COLUMNS:,}")
    found = fields_named(names)
    for index, (name, field) in enumerate(zip(names, found, strict=True)):
        if field is None:
            near = None if is_describing(name) or depth_named(name) else _near_field(name)
            if near and _parts(found).isdisjoint(_parts([near])):
                raise ArgumentError(f"{name!r} is not a known column; did you mean {near!r}?")
        elif (first := found.index(field)) != index and field != "name":
            raise ArgumentError(f"both {names[first]!r} and {name!r} give {field}")
    return tuple(found)


@lru_cache(maxsize=1024)
def _near_field(name: str) -> str | None:
    near = difflib.get_close_matches(squeezed(name), _FIELDS, n=1, cutoff=0.82)
    return next((_FIELDS[each] for each in near if _FIELDS[each] not in _NEVER_MISTYPED), None)


@lru_cache(maxsize=16)
def doubts(names: tuple[str, ...]) -> tuple[str, ...]:
    """A sentence for each ignored column that may have been meant as a field."""
    found = recognise(names)
    absent = [field for field in _HINTS if _parts(found).isdisjoint(_parts([field]))]
    return tuple(
        f"{name!r} is ignored, and {field} has its default; to set that, name a column {field!r}"
        for name, known in zip(names, found, strict=True)
        for field in absent
        if name and not known and re.search(_HINTS[field], squeezed(name))
    )


def missing_from(fields: Iterable[str | None]) -> list[str]:
    given = _parts(fields)
    return [field for field in REQUIRED if field not in given]
