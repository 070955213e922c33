"""The convolutions of an ONNX model. Imported only to read one, since `onnx` is optional."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import onnx

from algosel.errors import ArgumentError, ArgumentTypeError, FileError
from algosel.problem import check_choice
from algosel.workloads import onnx_shapes
from algosel.workloads.layer import Layer
from algosel.workloads.network import Network, Shape, Window

LARGEST_MODEL_BYTES = 2 << 30  # protobuf's own; a larger model keeps its weights in other files
_PRECISIONS = {"FLOAT": "fp32", "FLOAT16": "fp16", "BFLOAT16": "bf16"}


def read(path: Path, shapes: Sequence[Shape]) -> list[Layer]:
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

    network = Network(str(path))
    for number, node in enumerate(model.graph.node, start=1):
        name = node.name or f"node {number}"
        try:
            if node.op_type == "Conv" and node.domain in ("", "ai.onnx"):
                _add(network, str(name), node, model, types)
            elif "Conv" in str(node.op_type):
                network.leave_out(f"{node.domain}.{node.op_type}".lstrip("."))
        except (ArgumentError, ArgumentTypeError, TypeError, ValueError) as error:
            raise FileError(f"{path}: {name}: {error}") from error
        for inner in _nested(node):
            if "Conv" in str(inner.op_type):  # whether it runs, and how often, depends on the data
                network.leave_out(f"{inner.op_type} inside {node.op_type}")
    return network.layers()


def _nested(node: Any) -> Iterator[Any]:
    for attribute in node.attribute:
        for inner in attribute.g.node:
            yield inner
            yield from _nested(inner)


def _add(network: Network, name: str, node: Any, model: Any, types: dict[str, Any]) -> None:
    if len(node.input) < 2:
        raise ArgumentError("a Conv needs an input and weights")
    x, w = (onnx_shapes.shape_of(types.get(each)) for each in node.input[:2])
    if w is not None and len(w) > 4:
        return network.leave_out(f"{len(w) - 2}-D Conv")
    if x is None or w is None:
        raise ArgumentError(_why_unknown(node.input[x is not None], model, types))
    element = onnx.TensorProto.DataType.Name(types[node.input[0]].tensor_type.elem_type)
    if element not in _PRECISIONS:
        return network.leave_out(f"Conv of type {element.lower()}")

    attributes = {each.name: onnx.helper.get_attribute_value(each) for each in node.attribute}
    axes = len(w) - 2
    stride, dilation = (attributes.get(each) or [1] * axes for each in ("strides", "dilations"))
    pads = attributes.get("pads") or [0] * 2 * axes
    before, after = pads[:axes], pads[axes:]
    mode = bytes(attributes.get("auto_pad") or b"NOTSET").decode()
    check_choice("auto_pad", mode, ("NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER"))
    if mode != "NOTSET":
        totals = [
            0 if mode == "VALID" else max(0, (taps - 1) * gap - (size - 1) % max(step, 1))
            for size, taps, step, gap in zip(x[2:], w[2:], stride, dilation, strict=False)
        ]
        before, after = [each // 2 for each in totals], [each - each // 2 for each in totals]
        if mode == "SAME_LOWER":
            before, after = after, before
    window, groups = Window(stride, before, after, dilation), attributes.get("group", 1)
    network.add(name, x, w, window, groups, precision=_PRECISIONS[element], bias=any(node.input[2:]))


def _why_unknown(tensor: str, model: Any, types: dict[str, Any]) -> str:
    if unknown := onnx_shapes.open_inputs(model):
        return (
            f"input {', '.join(unknown)}; give the sizes after the file's name, as in model.onnx@1x3x224x224"
        )
    producers = {output: node for node in model.graph.node for output in node.output}
    cause = ""
    while node := producers.pop(tensor, None):
        cause = f": ONNX cannot tell what {node.op_type} {node.name}".rstrip() + " returns"
        unknown = [each for each in node.input if each and onnx_shapes.shape_of(types.get(each)) is None]
        tensor = unknown[0] if unknown else ""
    return f"the shape of an operand is unknown{cause}"
