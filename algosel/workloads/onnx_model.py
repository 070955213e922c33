"""The convolutions of an ONNX model. Imported only to read one, since `onnx` is optional."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import onnx

from algosel.errors import ArgumentError, FileError
from algosel.problem import check_choice
from algosel.problem.activations import leaky_relu
from algosel.workloads import network, onnx_shapes
from algosel.workloads.network import Shape, Window
from algosel.workloads.reading import Place, Reading

LARGEST_MODEL_BYTES = 2 << 30  # protobuf's own; a larger model keeps its weights in other files
_PRECISIONS = {"FLOAT": "fp32", "FLOAT16": "fp16", "BFLOAT16": "bf16"}
_CONVOLUTIONS = {
    *((domain, kind) for domain in ("", "ai.onnx") for kind in ("Conv", "ConvTranspose")),
    *((onnx_shapes.RUNTIME, kind) for kind in ("FusedConv", "NhwcConv")),
}
_ATTRIBUTES = (
    "strides",
    "dilations",
    "pads",
    "auto_pad",
    "group",
    "kernel_shape",
    "output_padding",
    "output_shape",
    "activation",
    "activation_params",
)
_INTEGER_CONVOLUTIONS = ("QLinearConv", "ConvInteger")
_SELECTING = ("NonZero", "NonMaxSuppression", "Compress", "Unique", "If", "Loop")  # values decide their sizes
_MOVING = (
    "Cast",
    "Identity",
    "Pad",
    "Reshape",
    "Squeeze",
    "Transpose",
    "Unsqueeze",
)  # values stay as they are


def read(path: Path, shapes: Sequence[Shape]) -> Reading:
    """`shapes` are those of the first inputs, or a batch size alone."""
    if path.stat().st_size > LARGEST_MODEL_BYTES:
        raise FileError(f"{path}: larger than the limit of {LARGEST_MODEL_BYTES >> 30} GiB for an ONNX model")
    try:
        model = onnx.load(path, format="protobuf", load_external_data=False)
        if not model.graph.node:
            raise ValueError("it holds no graph")
        onnx_shapes.bind_inputs(model, shapes)
        model, types = onnx_shapes.inferred(model)
    except ArgumentError as error:
        raise FileError(f"{path}: {error}") from error
    except Exception as error:  # protobuf's and ONNX's errors share no base class
        raise FileError(f"{path}: cannot be read as an ONNX model: {error}") from error

    reading, graph = Reading(path), _Graph(model, types)
    for number, node in enumerate(model.graph.node, start=1):
        place = Place(str(node.name or f"node {number}"))
        if "Conv" in str(node.op_type):
            try:
                _add(reading, place, node, graph)
            except (TypeError, ValueError) as error:  # algosel's, or from an attribute of the wrong type
                reading.leave_out(place, str(error))
        for inner in _nested(node):
            if "Conv" in str(inner.op_type):
                cause = f"it is inside {node.op_type}, so the data decides how often it runs"
                reading.leave_out(Place(str(inner.name or f"{inner.op_type} in {place.name}")), cause)
    for function in model.functions:  # those that could not be inlined
        for inner in function.node:
            if "Conv" in str(inner.op_type):
                cause = f"it is inside the function {function.name}, which ONNX cannot inline"
                reading.leave_out(Place(str(inner.name or inner.op_type)), cause)
    return reading


def _nested(node: Any) -> Iterator[Any]:
    for attribute in node.attribute:
        for inner in attribute.g.node:
            yield inner
            yield from _nested(inner)


class _Graph:
    """What is known of each tensor, and where it comes from."""

    def __init__(self, model: Any, types: dict[str, Any]) -> None:
        self._types = types
        self._inputs = {each.name: each for each in model.graph.input}
        self._producers = {output: node for node in model.graph.node for output in node.output}

    def element(self, tensor: str) -> str:
        """Such as "FLOAT16"."""
        code = self._types[tensor].tensor_type.elem_type if tensor in self._types else 0
        return str(onnx.TensorProto.DataType.Name(code))

    def shape(self, tensor: str) -> Shape:
        if (shape := onnx_shapes.shape_of(self._types.get(tensor))) is None:
            raise ArgumentError(self._why_unknown(tensor))
        return shape

    def quantized_to(self, tensor: str) -> str | None:
        """The type from which the tensor was dequantized, if it was."""
        seen = set()
        while tensor not in seen and (node := self._producers.get(tensor)) and node.input:
            seen.add(tensor)
            if "Dequantize" in str(node.op_type):
                return self.element(node.input[0]).lower().replace("undefined", "a narrow type")
            if node.op_type in _MOVING:
                tensor = node.input[0]
        return None

    def _why_unknown(self, tensor: str) -> str:
        seen, cause = set(), "the shape of an operand is unknown"
        while tensor not in seen and (node := self._producers.get(tensor)):
            seen.add(tensor)
            origin = f"{node.op_type} {node.name}".rstrip()
            if node.op_type in _SELECTING:
                return f"its size depends on the data, through {origin}"
            cause = f"the shape of an operand is unknown: ONNX cannot tell what {origin} returns"
            inputs = (each for each in node.input if each)
            tensor = next(
                (each for each in inputs if onnx_shapes.shape_of(self._types.get(each)) is None), ""
            )
        is_open = (each for each in self._inputs.values() if onnx_shapes.shape_of(each.type) is None)
        # Sizes that a graph computes from an open input are lost later than that input, so it is the suspect.
        if value := self._inputs.get(tensor) or next(is_open, None):
            return (
                f"input {value.name} is {onnx_shapes.written(value) or 'of any shape'}; "
                "give the sizes after the file's name, as in model.onnx@1x3x224x224"
            )
        return cause


def _add(reading: Reading, place: Place, node: Any, graph: _Graph) -> None:
    if node.op_type in _INTEGER_CONVOLUTIONS:
        raise ArgumentError(f"algosel does not run {node.op_type}, which takes 8-bit integers")
    if (node.domain, node.op_type) not in _CONVOLUTIONS:
        raise ArgumentError(f"algosel does not run {f'{node.domain}.{node.op_type}'.lstrip('.')}")
    if len(node.input) < 2:
        raise ArgumentError(f"a {node.op_type} needs an input and weights")
    if len(w := graph.shape(node.input[1])) > 5:
        raise ArgumentError(f"algosel does not run a {len(w) - 2}-D {node.op_type}")
    x, element = graph.shape(node.input[0]), graph.element(node.input[0])
    if element not in _PRECISIONS:
        raise ArgumentError(f"algosel does not run the type {element.lower()}")
    mode: dict[str, Any] = {"precision": _PRECISIONS[element], "bias": any(node.input[2:3])}
    if node.op_type == "NhwcConv":
        x, w = ((*each[:1], *each[-1:], *each[1:-1]) for each in (x, w))
        mode["layout"] = "nhwc"
    attributes = {each.name: onnx.helper.get_attribute_value(each) for each in node.attribute}
    fused = _text(attributes, "activation")
    mode.update(
        residual=any(node.input[3:]), activation=_activation(fused, attributes.get("activation_params"))
    )
    window, groups = _window(x, w, attributes), attributes.get("group", 1)
    if node.op_type == "ConvTranspose":
        network.add_transposed(reading, place, x, w, *_transposed(x, w, window, attributes), groups, **mode)
    else:
        network.add(reading, place, x, w, window, groups, **mode)

    if narrow := graph.quantized_to(node.input[1]) or graph.quantized_to(node.input[0]):
        reading.remark(
            place, f"quantized to {narrow}, which algosel does not run; read as {mode['precision']}"
        )
    if fused and not mode["activation"]:
        reading.remark(place, f"read without the fused {fused}, which algosel does not have")
    for name in attributes:
        if name not in _ATTRIBUTES:
            reading.remark(place, f"the attribute {name!r} is not known, and is ignored")


def _text(attributes: dict[str, Any], name: str) -> str:
    if not isinstance(value := attributes.get(name, b""), bytes):
        raise ArgumentError(f"{name} must be text, got {value!r}")
    return value.decode()


def _activation(fused: str, parameters: Any) -> str | None:
    match fused, parameters:
        case "Relu", _:
            return "relu"
        case "Clip", [0, 6]:
            return "relu6"
        case "LeakyRelu", [float(slope)]:
            return leaky_relu(float(f"{slope:.7g}"))  # as it was written, before it became a float32
    return None


def _window(x: Shape, w: Shape, attributes: dict[str, Any]) -> Window:
    axes = len(w) - 2
    stride, dilation = (attributes.get(each) or [1] * axes for each in ("strides", "dilations"))
    pads = attributes.get("pads") or [0] * 2 * axes
    before, after = pads[:axes], pads[axes:]
    mode = _text(attributes, "auto_pad") or "NOTSET"
    check_choice("auto_pad", mode, ("NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER"))
    if mode != "NOTSET":
        totals = [
            0 if mode == "VALID" else max(0, (taps - 1) * gap - (size - 1) % max(step, 1))
            for size, taps, step, gap in zip(x[2:], w[2:], stride, dilation, strict=False)
        ]
        before, after = [each // 2 for each in totals], [each - each // 2 for each in totals]
        if mode == "SAME_LOWER":
            before, after = after, before
    return Window(stride, before, after, dilation)


def _transposed(x: Shape, w: Shape, window: Window, attributes: dict[str, Any]) -> tuple[Window, list[int]]:
    """The window and the output padding. A stated size of the output, or a "SAME", decides the padding."""
    axes, mode = len(w) - 2, _text(attributes, "auto_pad")
    extra, wanted = attributes.get("output_padding") or [0] * axes, attributes.get("output_shape", [])[-axes:]
    if not wanted and mode.startswith("SAME"):
        wanted = [size * step for size, step in zip(x[2:], window.stride, strict=False)]
    if len(extra) != axes or len(wanted) not in (0, axes):
        raise ArgumentError(f"its attributes do not fit an input of {x} and weights of {w}")
    if not wanted:
        return window, extra
    totals = [
        (size - 1) * step + (taps - 1) * gap + 1 + more - output
        for size, taps, step, gap, more, output in zip(
            x[2:], w[2:], window.stride, window.dilation, extra, wanted, strict=True
        )
    ]
    small, large = ([(max(total, 0) + odd) // 2 for total in totals] for odd in (0, 1))
    before, after = (small, large) if mode == "SAME_UPPER" else (large, small)
    extra = [more - min(total, 0) for more, total in zip(extra, totals, strict=True)]
    return window._replace(before=before, after=after), extra
