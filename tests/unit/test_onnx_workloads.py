"""ONNX models as workloads."""

import json
import sys
from dataclasses import replace

import numpy as np
import pytest

from algosel import cli, workloads
from algosel.errors import ArgumentError, FileError
from algosel.problem import Problem

onnx = pytest.importorskip("onnx")
helper, node = onnx.helper, onnx.helper.make_node
ORT = "com.microsoft"


def conv(x="x", y="y", w="w", *bias, **attributes):
    return node("Conv", [x, w, *bias], [y], f"to_{y}", **attributes)


@pytest.fixture
def save(tmp_path):
    def saved(nodes, x=(1, 4, 8, 8), w=(4, 4, 3, 3), dtype=np.float32, functions=(), **constants):
        element = helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
        arrays = {"w": np.zeros(w, dtype), "b": np.zeros(w[0], dtype)} | constants
        graph = helper.make_graph(
            nodes,
            "test",
            [helper.make_tensor_value_info("x", element, x)],
            [helper.make_tensor_value_info("y", element, None)],
            [onnx.numpy_helper.from_array(np.asarray(value), name) for name, value in arrays.items()],
        )
        versions = [helper.make_opsetid("", 17), helper.make_opsetid("own", 1), helper.make_opsetid(ORT, 1)]
        onnx.save(helper.make_model(graph, opset_imports=versions, functions=functions), tmp_path / "m.onnx")
        return str(tmp_path / "m.onnx")

    return saved


def problem(**changes):
    return Problem(**{"n": 1, "c": 4, "h": 8, "w": 8, "k": 4, "r": 3, "s": 3} | changes)


def problems(source):
    return [layer.problem for layer in workloads.load(source)]


def test_shapes_are_inferred_and_repeats_counted(save, capsys):
    nodes = [
        conv("x", "a", pads=[1] * 4),
        conv("a", "c", pads=[1] * 4),
        node("MaxPool", ["c"], ["d"], kernel_shape=[2, 1], strides=[2, 1]),
        conv("d", "y", "v", "b", strides=[1, 2], dilations=[1, 3], group=2),
    ]
    path = save(nodes, dtype=np.float16, v=np.zeros((4, 2, 1, 3), np.float16))
    last = problem(h=4, r=1, stride=(1, 2), dilation=(1, 3), groups=2, bias=True, precision="fp16")
    assert workloads.load(path) == [
        workloads.Layer("to_a", "stem", 2, problem(padding=1, precision="fp16")),
        workloads.Layer("to_y", "grouped", 1, last),
    ]
    assert cli.run(["explain", "--workload", path, "--device", "h100", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)[1]["problem"] == last.to_dict()


@pytest.mark.parametrize(
    ("x", "suffix", "sizes"),
    [
        (("batch", 4, 8, 8), "", {}),
        ((-1, 4, 8, 8), "", {}),
        ((None, 4, 8, 8), "@16", {"n": 16}),
        (("n", 4, "h", "w"), "@2x4x9x7", {"n": 2, "h": 9, "w": 7}),
        (None, "@2X4X8X8", {"n": 2}),
    ],
)
def test_open_sizes(save, x, suffix, sizes):
    assert problems(save([conv()], x=x) + suffix) == [problem(**sizes)]


@pytest.mark.filterwarnings("ignore:.*uneven padding")
@pytest.mark.parametrize("taps", [1, 2, 3, 4])
@pytest.mark.parametrize("stride", [1, 2, 3])
@pytest.mark.parametrize(
    "padding",
    [{"auto_pad": mode} for mode in ("VALID", "SAME_UPPER", "SAME_LOWER")]
    + [{"pads": [0, 2, 1, 0]}, {"pads": [1, 1, 2, 2]}],
)
def test_any_padding_gives_the_models_own_output(save, taps, stride, padding):
    path = save([conv(strides=[stride] * 2, dilations=[1, 2], **padding)], (1, 4, 8, 9), (4, 4, taps, taps))
    output = onnx.shape_inference.infer_shapes(onnx.load(path)).graph.output[0].type.tensor_type.shape.dim
    assert problems(path)[0].output_shape == tuple(each.dim_value for each in output)


def test_uneven_padding_is_kept_where_it_can_be(save):
    assert problems(save([conv(auto_pad="SAME_UPPER")], w=(4, 4, 2, 2))) == [
        problem(r=2, s=2, padding="same")
    ]
    assert problems(save([conv(pads=[1, 1, 0, 0], strides=[2, 2])])) == [problem(stride=2, padding=1)]
    with pytest.warns(RuntimeWarning, match="'to_y': uneven padding"):
        assert problems(save([conv(auto_pad="SAME_UPPER", strides=[2, 2])])) == [problem(h=9, w=9, stride=2)]


def test_one_dimension_is_a_height_of_one(save):
    path = save([conv(pads=[2, 2], strides=[2])], x=(1, 4, 50), w=(4, 4, 5))
    assert problems(path) == [problem(h=1, w=50, r=1, s=5, stride=(1, 2), padding=(0, 2))]


def test_weights_may_be_inputs_or_in_a_file_that_is_gone(save, tmp_path):
    path = save([conv("x", "y", "w", "b")])
    model = onnx.load(path)
    onnx.save(model, path, save_as_external_data=True, location="weights", size_threshold=0)
    (tmp_path / "weights").unlink()
    assert problems(path) == [problem(bias=True)]
    del model.graph.initializer[0]
    model.graph.input.append(helper.make_tensor_value_info("w", onnx.TensorProto.FLOAT, (4, 4, 3, 3)))
    onnx.save(model, path)
    assert problems(path) == [problem(bias=True)]


def test_sizes_that_the_graph_computes_are_followed(save):
    nodes = [
        node("Shape", ["x"], ["shape"]),
        node("Div", ["shape", "by"], ["sizes"]),
        node("Resize", ["x", "", "", "sizes"], ["small"]),
        conv("small"),
    ]
    assert problems(save(nodes, x=("n", 4, 16, 24), by=[1, 1, 2, 3]) + "@3") == [problem(n=3)]


def test_functions_are_looked_into(save):
    block = helper.make_function("own", "Block", ["x", "w"], ["y"], [conv()], [helper.make_opsetid("", 17)])
    assert problems(save([node("Block", ["x", "w"], ["y"], domain="own")], functions=[block])) == [problem()]


BRANCH = helper.make_graph([conv("x", "z")], "branch", [], [helper.make_empty_tensor_value_info("z")])
QUANTIZED = {
    "scale": np.float32(1),
    "zero": np.int8(0),
    "narrow": np.zeros((4, 4, 3, 3), np.int8),
}


@pytest.mark.parametrize(
    ("others", "message"),
    [
        (
            [node("ConvTranspose", ["x", "w"], ["up"], output_padding=[1])],
            "'node 1': its attributes do not fit",
        ),
        ([node("If", ["flag"], ["a"], then_branch=BRANCH, else_branch=BRANCH)], "'to_z': it is inside If"),
        ([conv("x", "a", group=2)], "'to_a': its weights take 8 channels"),
        ([conv("x", "a", strides="two")], "'to_a': "),
        ([conv("x", "a", auto_pad=2**40)], "'to_a': auto_pad must be text"),
        ([conv("x", "a", pads=[2**62] * 4)], "'to_a': padding must be at most"),
        ([node("Warp", ["x"], ["a"], domain="undeclared"), conv("a", "c")], "'to_c': .* what Warp returns"),
        (
            [
                node("Compress", ["x", "mask"], ["a"], "pick", axis=0),
                node("Relu", ["a"], ["c"]),
                conv("c", "d"),
            ],
            "'to_d': its size depends on the data, through Compress pick",
        ),
        (
            [
                node("QuantizeLinear", ["x", "scale", "zero"], ["a"]),
                node("QLinearConv", ["a", "scale", "zero", "narrow", *["scale", "zero"] * 2], ["c"], "int"),
            ],
            "'int': .* QLinearConv, which takes 8-bit integers",
        ),
    ],
)
def test_a_node_that_cannot_be_read_or_run_costs_only_itself(save, others, message):
    path = save([*others, node("Relu", ["x"], ["later"]), conv("later")], flag=True, mask=[True], **QUANTIZED)
    with pytest.warns(RuntimeWarning, match=f"m.onnx: left out {message}") as caught:
        assert problems(path) == [problem()]
    assert len(caught) == 1


@pytest.mark.parametrize("domain", ["", ORT])
@pytest.mark.parametrize("operands", [("wide", "w"), ("x", "weights"), ("x", "turned")])
def test_a_quantized_model_is_read_with_a_warning(save, domain, operands):
    nodes = [
        node("QuantizeLinear", ["x", "scale", "zero"], ["a"], domain=domain),
        node("DequantizeLinear", ["a", "scale", "zero"], ["wide"], domain=domain),
        node("DequantizeLinear", ["narrow", "scale", "zero"], ["weights"], domain=domain),
        node("Transpose", ["weights"], ["turned"], perm=[1, 0, 2, 3]),
        conv(operands[0], "y", operands[1]),
    ]
    with pytest.warns(RuntimeWarning, match="'to_y': quantized to int8, .* read as fp32"):
        assert problems(save(nodes, **QUANTIZED)) == [problem()]


@pytest.mark.filterwarnings("error")
def test_onnxruntimes_operators_are_read_and_followed(save):
    nodes = [
        node(
            "FusedConv", ["x", "w", "b"], ["a"], domain=ORT, activation="Clip", activation_params=[0.0, 6.0]
        ),
        node("QuickGelu", ["a"], ["c"], domain=ORT, alpha=1.0),
        node("Transpose", ["c"], ["d"], perm=[0, 2, 3, 1]),
        node("NhwcConv", ["d", "v"], ["e"], domain=ORT, strides=[1, 2]),
        node("Transpose", ["e"], ["f"], perm=[0, 3, 1, 2]),
        conv("f"),
    ]
    assert problems(save(nodes, x=(1, 4, 8, 12), v=np.zeros((4, 1, 2, 4), np.float32))) == [
        problem(w=12, bias=True, activation="relu6"),
        problem(h=6, w=10, r=1, s=2, stride=(1, 2), layout="nhwc"),
        problem(h=6, w=5),
    ]


@pytest.mark.parametrize(("slope", "activation"), [(0.01, "leaky_relu"), (0.1, "leaky_relu(0.1)")])
def test_a_fused_addition_and_a_leaky_relu_are_read(save, slope, activation):
    attributes = {"activation": "LeakyRelu", "activation_params": [slope]}
    fused = node("FusedConv", ["x", "w", "", "x"], ["y"], domain=ORT, **attributes)
    assert problems(save([fused])) == [problem(residual=True, activation=activation)]


@pytest.mark.parametrize(
    ("other", "remark"),
    [
        (node("FusedConv", ["x", "w"], ["y"], domain=ORT, activation="Tanh"), "without the fused Tanh"),
        (conv(data_format="NHWC"), "'data_format' is not known"),
    ],
)
def test_what_a_node_states_beyond_the_problem_gets_a_warning(save, other, remark):
    with pytest.warns(RuntimeWarning, match=remark):
        assert problems(save([other])) == [problem()]


@pytest.mark.parametrize(
    ("nodes", "options", "suffix", "message"),
    [
        ([conv()], {"x": ("n", 4, "h", "w")}, "", "to_y: input x is 1x4xhxw; give the sizes"),
        ([conv()], {}, "@8", "input x is 1x4x8x8, which 8 does not fit"),
        ([conv()], {}, "@1x4x8x8,1x4", "2 shapes follow"),
        ([conv(group=2)], {}, "", "to_y: its weights take 8 channels, but its input has 4"),
        ([conv(strides=[0, 0])], {}, "", "to_y: stride must be at least 1"),
        ([conv(pads=[1])], {}, "", "to_y: its attributes do not fit"),
        ([conv(auto_pad="SAME")], {}, "", "to_y: auto_pad must be one of"),
        ([conv()], {"x": (1, 4, 8, 8, 8, 8), "w": (4, 4, 3, 3, 3, 3)}, "", "to_y: .* a 4-D Conv"),
        ([conv()], {"dtype": np.float64}, "", "to_y: .* the type double"),
        (
            [node("Warp", ["x"], ["a"], "warp", domain="own"), node("Relu", ["a"], ["c"]), conv("c")],
            {}, "", "to_y: .* cannot tell what Warp warp returns",
        ),
    ],
)  # fmt: skip
def test_a_fault_is_named_by_file_node_and_cause(save, nodes, options, suffix, message):
    with pytest.raises(FileError, match=f"m.onnx: {message}"):
        workloads.load(save(nodes, **options) + suffix)


@pytest.mark.parametrize("suffix", ["@", "@0", "@8x", "@big", "@" + "9" * 401])
def test_a_bad_size_is_refused(save, suffix):
    with pytest.raises(ArgumentError, match="after @"):
        workloads.load(save([conv()]) + suffix)


@pytest.mark.parametrize(
    ("content", "size_bytes", "message"),
    [(b"", 0, "no graph"), (b"version https://git-lfs", 23, "cannot be read as"), (b"", 3 << 30, "2 GiB")],
)
def test_what_is_no_model_is_refused(tmp_path, content, size_bytes, message):
    with (tmp_path / "M.ONNX").open("wb") as file:
        file.write(content)
        file.truncate(size_bytes)
    with pytest.raises(FileError, match=message):
        workloads.load(tmp_path / "M.ONNX")


def test_without_onnx_the_message_says_what_to_install(save, monkeypatch):
    path = save([conv()])
    monkeypatch.setitem(sys.modules, "onnx", None)
    monkeypatch.delitem(sys.modules, "algosel.workloads.onnx_model", raising=False)
    monkeypatch.delattr(workloads, "onnx_model", raising=False)
    with pytest.raises(FileError, match="pip install onnx"):
        workloads.load(path)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("attributes", "output", "padding"),
    [
        ({}, (17, 17), 0),
        ({"pads": [1, 0, 1, 0], "output_padding": [1, 0]}, (16, 17), (1, 0)),
        ({"pads": [1, 1, 0, 0]}, (16, 16), 1),
        ({"auto_pad": "SAME_LOWER"}, (16, 16), 1),
        ({"output_shape": [18, 15]}, (18, 15), (0, 1)),
    ],
)
def test_a_transposed_layer_is_the_input_gradient_with_its_output(save, attributes, output, padding):
    up = node("ConvTranspose", ["x", "w", "b"], ["y"], strides=[2, 2], group=2, **attributes)
    (layer,) = workloads.load(save([up], w=(4, 3, 3, 3), b=np.zeros(6, np.float32)))
    sizes = {"c": 6, "h": output[0], "w": output[1], "padding": padding}
    assert layer.problem == problem(**sizes, stride=2, groups=2, bias=True, direction="input_grad")
    assert (layer.kind, layer.problem.output_shape) == ("transposed", (1, 4, 8, 8))


def test_an_uneven_crop_of_a_transposed_layer_is_named(save):
    up = node("ConvTranspose", ["x", "w"], ["y"], strides=[2, 2], auto_pad="SAME_UPPER")
    with pytest.warns(RuntimeWarning, match="counted as part of the output"):
        assert problems(save([up])) == [problem(h=17, w=17, stride=2, direction="input_grad")]


@pytest.mark.filterwarnings("error")
def test_layers_of_three_dimensions(save):
    down = conv("x", "a", strides=[2, 1, 1], pads=[1, 0, 0] * 2)
    up = node(
        "ConvTranspose", ["a", "w"], ["y"], strides=[2, 1, 1], pads=[1, 0, 0] * 2, output_padding=[1, 0, 0]
    )
    volume = problem(d=6, t=3, stride=(2, 1, 1), padding=(1, 0, 0))
    found = problems(save([down, up], x=(1, 4, 6, 8, 8), w=(4, 4, 3, 3, 3)))
    assert found == [volume, replace(volume, direction="input_grad")]
    assert problems(save([conv()], x=(1, 4, 1, 8, 8), w=(4, 4, 1, 3, 3))) == [problem()]
