"""The shape of each tensor of an ONNX model, found without its weights."""

import copy
import math
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import onnx
from onnx import helper, inliner, numpy_helper, shape_inference

from algosel.errors import ArgumentError
from algosel.workloads.network import Shape

_LARGEST_CONSTANT = 64  # elements; larger tensors are weights, not sizes
_NEVER_FOLDED = ("If", "Loop", "Scan")
# Operators of onnxruntime's, which ONNX cannot follow.
RUNTIME = "com.microsoft"
_SAME_SHAPE = ("Gelu", "FastGelu", "QuickGelu", "BiasGelu", "BiasAdd", "GroupNorm", "SkipGroupNorm")
_SAME_NAME = ("QuantizeLinear", "DequantizeLinear")


def shape_of(kind: Any) -> Shape | None:
    """Of a TypeProto, if every size is known."""
    if kind is None or not kind.tensor_type.HasField("shape"):
        return None
    sizes = kind.tensor_type.shape.dim
    return tuple(each.dim_value for each in sizes) if all(map(_is_fixed, sizes)) else None


def _is_fixed(dimension: Any) -> bool:
    return bool(dimension.HasField("dim_value") and dimension.dim_value >= 0)


def written(value: Any) -> str:
    sizes = value.type.tensor_type.shape.dim
    return "x".join(str(each.dim_value) if _is_fixed(each) else each.dim_param or "?" for each in sizes)


def bind_inputs(model: Any, shapes: Sequence[Shape]) -> None:
    """Fills the sizes that the model leaves open. A batch size that `shapes` does not give is 1."""
    graph = model.graph
    stored = {each.name for each in graph.initializer}
    inputs = [each for each in graph.input if each.name not in stored and each.type.HasField("tensor_type")]
    if len(shapes) > len(inputs):
        raise ArgumentError(f"{len(shapes)} shapes follow the @, but the model's inputs are {len(inputs)}")
    only_batch = len(shapes) == 1 and len(shapes[0]) == 1
    named: dict[str, int] = {}
    for value, shape in zip(inputs, shapes, strict=False):
        sizes = value.type.tensor_type.shape.dim
        if not value.type.tensor_type.HasField("shape") and not only_batch:
            sizes.extend(onnx.TensorShapeProto.Dimension() for _ in shape)
        pairs = list(zip(sizes, shape, strict=False))
        if (len(sizes) != len(shape) and not only_batch) or any(
            _is_fixed(each) and each.dim_value != size for each, size in pairs
        ):
            raise ArgumentError(
                f"input {value.name} is {written(value)}, which {'x'.join(map(str, shape))} does not fit; "
                "only the sizes that a model leaves open can be set"
            )
        for each, size in pairs:
            named[each.dim_param], each.dim_value = size, size
    batch = shapes[0][0] if shapes else 1
    for value in inputs:
        for each in value.type.tensor_type.shape.dim[:1]:
            if not _is_fixed(each):
                each.dim_value = named.setdefault(each.dim_param, batch) if each.dim_param else batch
    for value in (*graph.input, *graph.value_info, *graph.output):
        for each in value.type.tensor_type.shape.dim:
            if each.dim_param and each.dim_param in named:
                each.dim_value = named[each.dim_param]
            elif each.dim_value < 0:  # some exporters' way to leave a size open
                each.Clear()


def inferred(model: Any) -> tuple[Any, dict[str, Any]]:
    """The model with its functions inlined, and the TypeProto of each tensor."""
    _drop_weights(model.graph)
    if model.functions:
        model = inliner.inline_local_functions(model)
    plain = copy.deepcopy(model)
    del plain.graph.node[:]
    plain.graph.node.extend(each for node in model.graph.node for each in _in_plain_onnx(node))
    with suppress(Exception):  # one bad node can fail the whole; `_fold_sizes` goes node by node
        plain = shape_inference.infer_shapes(plain, data_prop=True)
    graph = plain.graph
    types = {each.name: each.type for each in (*graph.value_info, *graph.input, *graph.output)}
    types |= {
        each.name: helper.make_tensor_type_proto(each.data_type, each.dims) for each in graph.initializer
    }
    if any(shape_of(types.get(name)) is None for node in graph.node for name in node.output):
        _fold_sizes(plain, types)
    return model, types


def _in_plain_onnx(node: Any) -> list[Any]:
    """Nodes whose result has the same shape."""
    if node.domain != RUNTIME or not node.output:
        return [node]

    def like(kind: str, inputs: Sequence[str], output: str) -> Any:
        made = helper.make_node(kind, inputs, [output])
        made.attribute.extend(
            each for each in node.attribute if each.name in onnx.defs.get_schema(kind).attributes
        )
        return made

    result = node.output[0]
    if node.op_type in _SAME_SHAPE:
        return [like("Identity", node.input[:1], result)]
    if node.op_type in _SAME_NAME:
        return [like(node.op_type, node.input, result)]
    if node.op_type == "FusedConv":
        return [like("Conv", node.input[:2], result)]
    if node.op_type == "NhwcConv":
        x, w, y = (f"{result} {role} in NCHW" for role in "xwy")
        pairs = zip(node.input, (x, w), strict=False)
        before = [helper.make_node("Transpose", [old], [new], perm=(0, 3, 1, 2)) for old, new in pairs]
        return [
            *before,
            like("Conv", [x, w], y),
            helper.make_node("Transpose", [y], [result], perm=(0, 2, 3, 1)),
        ]
    return [node]


def _drop_weights(graph: Any) -> None:
    """Makes them inputs: inference would copy them several times, and cannot read those in other files."""
    declared = {each.name: each for each in graph.input}
    for index, tensor in reversed(list(enumerate(graph.initializer))):
        if math.prod(tensor.dims) > _LARGEST_CONSTANT or tensor.data_location == tensor.EXTERNAL:
            value = declared[tensor.name] if tensor.name in declared else graph.input.add()
            value.CopyFrom(helper.make_tensor_value_info(tensor.name, tensor.data_type, tensor.dims))
            del graph.initializer[index]


def _fold_sizes(model: Any, types: dict[str, Any]) -> None:
    """Exporters compute sizes in the graph, with more operators than ONNX's own inference follows."""
    versions = {each.domain or "": each.version for each in model.opset_import}
    constants = {each.name: each for each in model.graph.initializer}
    for node in model.graph.node:
        # ONNX raises all kinds for a node that it cannot follow. That matters only if a convolution
        # needs the result, and is reported there.
        with suppress(Exception):
            if any(shape_of(types.get(name)) is None for name in node.output):
                schema = onnx.defs.get_schema(node.op_type, versions[node.domain], node.domain)
                given = {name: types[name] for name in node.input if name}
                known = {name: constants[name] for name in given if name in constants}
                found = shape_inference.infer_node_outputs(schema, node, given, known, model.opset_import)
                types |= {name: kind for name, kind in found.items() if shape_of(kind) is not None}
            for name, value in zip(node.output, _values(node, types, constants, versions), strict=False):
                constants[name] = numpy_helper.from_array(np.asarray(value), name)


def _values(node: Any, types: dict[str, Any], constants: dict[str, Any], versions: dict[str, int]) -> Any:
    """The outputs of a node that computes a few numbers from constants or from a shape; else none."""
    from onnx.reference import ReferenceEvaluator

    shapes = [shape_of(types.get(name)) for name in node.output]
    if node.op_type in _NEVER_FOLDED or any(s is None or math.prod(s) > _LARGEST_CONSTANT for s in shapes):
        return []
    inputs = list(filter(None, node.input))
    if node.op_type in ("Shape", "Size") and (shape := shape_of(types.get(inputs[0]))) is not None:
        feeds = {inputs[0]: np.broadcast_to(np.uint8(0), shape)}
    elif all(name in constants for name in inputs):
        feeds = {name: numpy_helper.to_array(constants[name]) for name in inputs}
    else:
        return []
    if any(each.t.data_location == each.t.EXTERNAL for each in node.attribute):
        return []
    ends = [[helper.make_empty_tensor_value_info(name) for name in names] for names in (feeds, node.output)]
    with np.errstate(all="ignore"):
        return ReferenceEvaluator(helper.make_graph([node], "sizes", ends[0], ends[1]), versions).run(
            None, feeds
        )
