"""Post-training quantization of a float LiteRT file to integer ops only.

The graph is rewritten to requantize less often, calibrated on images, and then its weights are
rounded. Compared with TensorFlow's quantizer, this gives smaller files, and control of the ops that
microcontroller kernels receive.
"""

import math

import numpy as np

from coshkeras.export.conformance import check_conformance, legalize_graph
from coshkeras.export.flatbuffer import Graph, Op, Tensor, build_evaluator, read_graph, write_graph
from coshkeras.export.quantization import tables
from coshkeras.export.quantization.calibration import (
    SCALE_PRESERVING_OPS,
    assign_parameters,
    collect_statistics,
    filter_activations,
)
from coshkeras.export.quantization.novelty import (
    NoveltyTarget,
    add_novelty_output,
    match_novelty_scale,
)
from coshkeras.export.quantization.rewriting import equalize_channels, rewrite_graph
from coshkeras.export.quantization.rounding import (
    compute_parameters,
    quantize_kernel_and_bias,
    quantize_values,
)
from coshkeras.export.quantization.softmax import break_softmax_ties

_MAX_REFIT_IMAGES = 64
_SUPPORTED_OPS = (
    *(*SCALE_PRESERVING_OPS, "TABLE", "DIVIDE_BY_MAX"),
    *("ADD", "SUB", "MUL", "DIV", "SQUARED_DIFFERENCE", "MEAN", "SUM", "BATCH_MATMUL", "SHAPE"),
    *("RELU", "RELU6", "RELU_N1_TO_1", "LEAKY_RELU", "PRELU", "HARD_SWISH", "LOGISTIC", "TANH"),
    *("SOFTMAX", "LOG_SOFTMAX", "L2_NORMALIZATION"),
)
# The first version of each op that supports int8, where that is not 2.
_INT8_VERSIONS = {
    **dict.fromkeys(("RESHAPE", "SQUEEZE", "EXPAND_DIMS", "SHAPE", "GATHER_ND", "QUANTIZE"), 1),
    **dict.fromkeys(("RELU_N1_TO_1", "LEAKY_RELU", "PRELU", "HARD_SWISH"), 1),
    **dict.fromkeys(("CONV_2D", "DEPTHWISE_CONV_2D", "FILL", "TILE", "REVERSE_V2"), 3),
    "BROADCAST_TO": 3,
    "FULLY_CONNECTED": 12,  # With per-channel scales.
}


def quantize_model(
    content: bytes,
    images: np.ndarray,
    io_dtype: str,
    *,
    for_npu: bool = False,
    novelty: NoveltyTarget | None = None,
) -> bytes:
    """Quantize a float file whose input is pixels from 0 to 255.

    Args:
        content: The float file.
        images: The calibration images, from 0 to 255.
        io_dtype: The input and output type: "uint8" for LiteRT, or "int8" for TFLite Micro, whose
            input is pixel - 128, and whose graph must also conform to the optimized kernels.
        for_npu: Whether to avoid the GATHER ops that speed up a CPU, but that Ethos-U cannot run.
        novelty: A detector to add as a second output. The float file's other outputs are its maps.

    Raises:
        ValueError: If an op has no integer implementation, or an activation is not finite.
    """
    graph, is_micro = read_graph(content), io_dtype == "int8"
    maps: list[Tensor] = []
    if novelty:  # The converter does not keep the order of outputs, but their sizes decrease.
        outputs = graph.output, *graph.extra_outputs
        *maps, graph.output = sorted(
            outputs, key=lambda x: -math.prod(x.shape[1:-1]) - len(x.shape)
        )
        graph.extra_outputs = maps
    rewrite_graph(graph, for_npu)
    equalize_channels(graph, images)
    if novelty:
        add_novelty_output(graph, maps, novelty, images)
    if is_micro:
        legalize_graph(graph)
    float_graph = Graph(graph.input, graph.output, list(graph.ops))
    tables.fuse_elementwise_ops(graph)
    tables.fuse_divisions_by_max(graph)
    _check_supported_ops(graph)
    activations = filter_activations([tensor for op in graph.ops for tensor in op.outputs])
    statistics = collect_statistics(float_graph, activations, images)
    roots = [op.output for op in graph.ops if op.opcode == "TABLE" and op.options.is_root]
    refit_images = images[:: -(-len(images) // _MAX_REFIT_IMAGES)]
    targets = [*map(build_evaluator(float_graph, roots), refit_images[:, None])] if roots else []
    assign_parameters(graph, statistics)

    for op in list(graph.ops):
        graph.replace_op(op, *_quantize_op(op, statistics.patches.get(op), is_micro))
    for tensor in filter_activations([graph.input, *(y for op in graph.ops for y in op.outputs)]):
        tensor.dtype = "int8"
    if roots:
        tables.refit_tables(graph, roots, targets, refit_images)
    break_softmax_ties(graph, statistics)
    if novelty:
        match_novelty_scale(graph, novelty, images)
    if not is_micro:
        return write_graph(_wrap_in_uint8(graph))
    check_conformance(graph)
    return write_graph(graph)


def _wrap_in_uint8(graph: Graph) -> Graph:
    outputs = [graph.output, *graph.extra_outputs]
    x, *results = (
        tensor.create_like("uint8", tensor.scale, tensor.zero_point + 128)
        for tensor in (graph.input, *outputs)
    )
    last_ops = [Op("QUANTIZE", [y], [result]) for y, result in zip(outputs, results, strict=True)]
    ops = [Op("QUANTIZE", [x], [graph.input]), *graph.ops, *last_ops]
    return Graph(x, results[0], ops, results[1:])


def _check_supported_ops(graph: Graph) -> None:
    unsupported = {
        op.opcode
        for op in graph.ops
        if any(tensor and tensor.dtype == "float32" for tensor in (*op.inputs, *op.outputs))
        and not (op.opcode in _SUPPORTED_OPS or op.has_kernel)
    }
    if unsupported:
        raise ValueError(
            "`model` has ops without an int8 implementation, so export it in float. "
            f"Received: ops={sorted(unsupported)}"
        )


def _quantize_op(op: Op, patches: np.ndarray | None, is_micro: bool) -> list[Op]:
    x = op.inputs[0]
    if op.opcode == "TABLE":
        entries = op.options.function((tables.INT8_VALUES - x.zero_point) * x.scale)
        return tables.build_lookup(x, entries, op.output)
    if op.opcode == "DIVIDE_BY_MAX":
        return tables.build_division_by_max(x, op.inputs[1], op.output)
    if not filter_activations(op.outputs):
        return [op]
    if patches is not None:
        per_tensor = is_micro and op.opcode == "FULLY_CONNECTED"
        op.inputs[1:] = quantize_kernel_and_bias(op, patches, per_tensor)
    else:
        op.inputs = [_quantize_operand(op, tensor) for tensor in op.inputs]
    op.version = max(op.version, _INT8_VERSIONS.get(op.opcode, 2))
    return [op]


def _quantize_operand(op: Op, tensor: Tensor) -> Tensor:
    if tensor.dtype != "float32" or tensor.data is None:
        return tensor
    if op.opcode in SCALE_PRESERVING_OPS:
        parameters = op.output.scale, op.output.zero_point
    elif op.opcode == "BATCH_MATMUL":
        parameters = float(abs(tensor.data).max() or 1) / 127, 0
    else:
        parameters = compute_parameters(tensor.data.min(), tensor.data.max())
    return Tensor.from_data(quantize_values(tensor.data, parameters), "int8", *parameters)
