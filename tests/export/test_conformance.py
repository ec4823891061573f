"""The limits of CMSIS-NN and ESP-NN, the rewrites that meet them, and the footprint."""

from copy import deepcopy
from itertools import pairwise

import numpy as np
import pytest
from ai_edge_litert import schema_py_generated as schema
from hypothesis import given, settings
from hypothesis import strategies as st
from support import MODELS, REFERENCE, random_normal

from coshkeras import zoo
from coshkeras.export import footprint, tracing
from coshkeras.export.conformance import check_conformance, legalize_graph
from coshkeras.export.flatbuffer import Graph, Op, Tensor, build_evaluator, read_graph
from coshkeras.export.formats.litert import convert_function
from coshkeras.export.quantization import quantize_model

SAME, VALID = schema.Padding.SAME, schema.Padding.VALID
SMALL_ARGUMENTS = {"mlp": {"hidden_size": 4}, "wavpool": {"hidden_size": 4}}


def build_graph(opcode, input_shape, operands, output_shape, options=None, dtype="float32"):
    x, y = Tensor(tuple(input_shape), dtype), Tensor(tuple(output_shape), dtype)
    return Graph(x, y, [Op(opcode, [x, *operands], [y], options)])


def build_convolution(input_shape, kernel_shape, stride=1, padding=SAME, is_depthwise=False):
    """Return a graph of one convolution. `kernel_shape` is (outputs, rows, columns, inputs)."""
    filters = kernel_shape[3 if is_depthwise else 0]
    margins = np.subtract(kernel_shape[1:3], 1) * (padding == VALID)
    size = (-((margins - input_shape[:2]) // stride)).tolist()
    weights = [Tensor.from_data(random_normal(*shape)) for shape in (kernel_shape, (filters,))]
    opcode, options = "CONV_2D", schema.Conv2DOptionsT(padding, stride, stride)
    if is_depthwise:
        opcode = "DEPTHWISE_CONV_2D"
        options = schema.DepthwiseConv2DOptionsT(padding, stride, stride, filters // input_shape[2])
    return build_graph(opcode, (1, *input_shape), weights, (1, *size, filters), options)


def build_transpose(shape, order):
    operands = [Tensor.from_data(order, "int32")]
    return build_graph("TRANSPOSE", shape, operands, [shape[axis] for axis in order])


def build_dense(input_shape, scale=None, dtype="float32"):
    kernel = Tensor.from_data(random_normal(2, input_shape[-1]), scale=scale)
    options = schema.FullyConnectedOptionsT(keepNumDims=True)
    weights = [kernel, Tensor.from_data([1, 2], "float32" if dtype == "float32" else "int32")]
    return build_graph(
        "FULLY_CONNECTED", input_shape, weights, (*input_shape[:-1], 2), options, dtype
    )


def run_graph(graph, x):
    return build_evaluator(graph, [graph.output])(x)[0]


@pytest.mark.parametrize(("channels", "classes"), [(1, 2), (3, 10), (1, 200)])
@pytest.mark.parametrize("name", MODELS)
def test_every_model_conforms(name, channels, classes):
    shape = 12, 12, channels
    images = np.random.default_rng(0).integers(256, size=(3, *shape), dtype="uint8")
    model = zoo.build_model(
        name, input_shape=shape, classes=classes, **SMALL_ARGUMENTS.get(name, {})
    )
    function = tracing.trace_model(*tracing.prepare_model(model, images, "int8"), 1, None)
    graph = read_graph(quantize_model(convert_function(function), images, "int8"))
    check_conformance(graph)
    for op in graph.ops:
        assert op.opcode != "TRANSPOSE" or len(op.output.shape) <= 4
        if op.opcode == "FULLY_CONNECTED":
            assert op.inputs[1].scale.size == 1
            assert op.inputs[2].dtype == {"int8": "int32", "int16": "int64"}[op.output.dtype]


@pytest.mark.parametrize(
    ("graph", "message"),
    [
        (build_dense((1, 4), scale=np.ones(2), dtype="int8"), "one weight scale"),
        (build_dense((1, 4), scale=1.0, dtype="int16"), "int64 bias"),
        (build_dense((1, 2**16)), "at most 65,535"),
        (build_transpose((2, 10_000), (1, 0)), "9,362 columns"),
        (build_convolution((1, 8, 4), (2, 1, 3, 4), 2, VALID), "every column"),
        (build_graph("PAD", (1,) * 5, [], (2,) * 5), "rank of at most 4"),
    ],
)
def test_an_op_outside_the_limits_is_rejected(graph, message):
    with pytest.raises(ValueError, match=f"{graph.ops[0].opcode} must .*{message}"):
        check_conformance(graph)


@pytest.mark.parametrize(
    "graph",
    [
        build_transpose((1, 3, 4, 4, 5), (0, 2, 3, 1, 4)),
        build_dense((1, 3, 4)),
        build_graph("SOFTMAX", (1, 2, 3), [], (1, 2, 3), schema.SoftmaxOptionsT(1.0)),
        build_graph("MAXIMUM", (1, 2, 3, 2, 2), [Tensor.from_data(0.5)], (1, 2, 3, 2, 2)),
        build_convolution((5, 6, 6), (9, 3, 3, 2), 2),
        build_convolution((5, 6, 3), (6, 3, 3, 1)),
        build_convolution((6, 6, 4), (2, 5, 5, 4), 2),
        build_convolution((5, 6, 16), (1, 3, 3, 16), 2, is_depthwise=True),
        build_convolution((32, 32, 48), (1, 3, 3, 48), 2, is_depthwise=True),
        build_convolution((32, 32, 24), (1, 5, 5, 24), is_depthwise=True),
    ],
)
def test_a_rewritten_op_conforms_and_keeps_its_outputs(graph):
    with pytest.raises(ValueError, match="optimized TFLite Micro kernels"):
        check_conformance(graph)
    x, legalized = random_normal(*graph.input.shape), deepcopy(graph)
    legalize_graph(legalized)
    check_conformance(legalized)
    np.testing.assert_allclose(run_graph(legalized, x), run_graph(graph, x), atol=1e-4)


@settings(max_examples=30, derandomize=True, deadline=None)
@given(st.lists(st.integers(1, 3), min_size=6, max_size=6), st.permutations(range(6)))
def test_a_factored_transpose_matches_numpy(shape, order):
    graph, x = build_transpose(shape, order), random_normal(*shape)
    legalize_graph(graph)
    check_conformance(graph)
    np.testing.assert_array_equal(run_graph(graph, x), x.transpose(order))


def test_the_instruction_estimate_matches_the_count_for_resnet8():
    """Under QEMU, MLPerf Tiny's ResNet-8 takes 29.9 million instructions."""
    if not (path := REFERENCE / "mlperf_resnet8_int8.tflite").exists():
        pytest.skip("the reference files are absent; set COSHKERAS_SHARED")
    ops = read_graph(path.read_bytes()).ops
    assert sum(map(footprint.estimate_m4_instructions, ops)) == pytest.approx(29.9e6, rel=0.02)


def test_the_memory_plan_reuses_dead_tensors_and_adds_scratch():
    tensors = [Tensor((size,), "int8") for size in (64, 160, 30, 100)]
    graph = Graph(tensors[0], tensors[-1], [Op("RELU", [x], [y]) for x, y in pairwise(tensors)])
    assert footprint.plan_memory(graph, lambda op: 0) == 64 + 160
    assert footprint.plan_memory(graph, lambda op: 500 * (op is graph.ops[2])) == 512 + 32 + 112


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        (((16, 16, 32), (48, 3, 3, 32), 2), [1152, 1152, 38272, 14048]),
        (((64, 64, 3), (16, 5, 5, 3), 2), [304, 320, 1520, 171]),
        (((8, 8, 48), (1, 3, 3, 48), 1, SAME, True), [0, 4464, 5248, 0]),
        (((16, 16, 24), (1, 3, 3, 24), 2, SAME, True), [0, 4464, 12768, 0]),
        (((14, 14, 64), (1, 5, 5, 64), 1, VALID, True), [3200, 12400, 28320, 0]),
    ],
)
def test_scratch_sizes_match_the_kernel_libraries(arguments, expected):
    """`expected` is what their C functions return for a Cortex-M4, M55, ESP32-S3 and ESP32-P4."""
    (op,) = build_convolution(*arguments).ops
    targets = "dsp", "helium", "s3", "p4"
    assert [getattr(footprint, f"_get_{target}_scratch")(op) for target in targets] == expected
