"""The words in which people and other tools state a type, a layout or a direction."""

import re
import unicodedata
from functools import lru_cache

_BACKWARD = "(bwd|backward|backprop)"
# A field, its value and the spellings of that. Those without a value are beyond algosel, and stay as written.
_SPELLINGS = (
    ("precision", "fp32", "fp?32|float(32)?|single"),
    ("precision", "tf32", "tf32|t(ensor)?float32"),
    ("precision", "fp16", "fp?16|float16|half"),
    ("precision", "bf16", "bfp?16|bfloat16"),
    ("precision", "", r"q?u?int\d+(x\d+)?|[su][48]|i8|s32|(fp|float)(4|8|64)\w*|f64|bf8|double|e4m3|e5m2"),
    ("layout", "nchw", "ncd?hw|channelsfirst|contiguousformat"),
    ("layout", "nhwc", "nd?hwc|channelslast(3d)?"),
    ("layout", "", r"nc\d*hw(\d+|c\d*|\d+c|vectc)|chwn\d*"),
    ("weight_layout", "nchw", "kct?rs|oid?hw"),
    ("weight_layout", "nhwc", "kt?rsc|od?hwi"),
    ("weight_layout", "", "rsck|hwio|hwcn"),
    ("direction", "forward", "forward|fwd[bdi]?|fprop"),
    ("direction", "input_grad", f"(input|data|d)grad(ient)?|gradinput|{_BACKWARD}(d|data|input(v2)?)"),
    (
        "direction",
        "weight_grad",
        f"(weight|filter|w)grad(ient)?|gradweight|wrw|{_BACKWARD}(wb?|weights?|filter(v2)?)",
    ),
    ("direction", "", f"{_BACKWARD}|transposed"),
)
_PREFIX = re.compile(r"^(torch|np|numpy|tf)\.|^(aten::|cudnn)?conv(olution)?([23]d)?")
_LONGEST = 60  # letters

TRUE = ("true", "yes", "y", "1", "1.0", "1,0")
FALSE = ("false", "no", "n", "0", "0.0", "0,0")


def squeezed(text: str) -> str:
    return re.sub(r"[\W_]+", "", unicodedata.normalize("NFKC", text).lower())


@lru_cache(maxsize=1024)
def meaning(word: str) -> tuple[str, str] | None:
    """The field and its value: ("precision", "fp16") for "torch.Float16"."""
    bare = squeezed(_PREFIX.sub("", word.lower()))
    matches = ((field, value or bare) for field, value, form in _SPELLINGS if re.fullmatch(form, bare))
    return next(matches, None)


def stated(cell: object) -> dict[str, str]:
    """The fields in a cell that holds such words and nothing else, as "f16:nhwc" does."""
    if not isinstance(cell, str) or len(cell) > _LONGEST or not re.search("[a-zA-Z]{2}|^[a-zA-Z]", cell):
        return {}
    for separator in ("$", "[:,;/+|]", r"[:,;/+|\s]", r"[\W_]"):
        found = [meaning(word) for word in re.split(separator, cell) if word]
        if all(found):
            return dict(filter(None, reversed(found)))
    return {}
