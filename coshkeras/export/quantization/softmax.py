"""Preserving the argmax of a final softmax whose int8 logits or probabilities would tie."""

import numpy as np
from ai_edge_litert import schema_py_generated as schema

from coshkeras.export.flatbuffer import Graph, Op, Tensor
from coshkeras.export.quantization.calibration import Statistics

_PROBABILITY_SCALE = 1 / 256
_MAX_LOGIT_SCALE, _MAX_TIE_FRACTION = 0.1, 0.05
_MAX_MARGIN = 10  # A logit this far below the maximum has a probability that rounds to zero.


def break_softmax_ties(graph: Graph, statistics: Statistics) -> None:
    """Add one quantization step to the top class, if the quantized outputs would often tie."""
    softmax = graph.ops[-1]
    logits = softmax.inputs[0]
    if softmax.opcode != "SOFTMAX" or len(logits.shape) != 2:
        return
    dense = graph.get_producer(logits)
    # Every nonzero margin to the maximum saturates at one step below zero.
    saturated = logits.create_like("int8", _PROBABILITY_SCALE, -127)
    if dense and dense.has_kernel and not dense.activation and _needs_int16(logits, statistics):
        margins = _widen_logits(graph, dense, max(map(abs, statistics.ranges[logits])))
        graph.ops.append(Op("QUANTIZE", [margins], [saturated], version=2))
    elif logits.scale / logits.shape[1] < _PROBABILITY_SCALE:
        graph.ops += _build_max_subtraction(logits, saturated, version=2)
    else:
        return
    increment, output = (logits.create_like("int8", _PROBABILITY_SCALE, -128) for _ in range(2))
    one_step = Tensor.from_data(-127, "int8", _PROBABILITY_SCALE, -128)
    graph.ops += [
        Op("ADD", [saturated, one_step], [increment], schema.AddOptionsT(), version=2),
        Op("ADD", [graph.output, increment], [output], schema.AddOptionsT(), version=2),
    ]
    graph.output = output


def _needs_int16(logits: Tensor, statistics: Statistics) -> bool:
    """Return whether the int8 scale is too coarse, as when a few images have very large logits."""
    if logits.scale > _MAX_LOGIT_SCALE:
        return True
    samples = statistics.samples[logits]
    if len(samples) != statistics.image_count * logits.shape[1]:
        return False  # Only a random subset was stored.
    second, first = np.sort(samples.reshape(statistics.image_count, -1), axis=1)[:, -2:].T
    return bool(np.mean(first - second < logits.scale) > _MAX_TIE_FRACTION)


def _widen_logits(graph: Graph, dense: Op, max_abs: float) -> Tensor:
    """Compute the logits in int16, feed the softmax their margins, and return those."""
    features, logits = dense.inputs[0], dense.output
    wide_features = features.create_like("int16", features.scale)
    bias = dense.inputs[2]
    # A scale below the accumulator's would add no precision, and could overflow the output shift.
    scale = max(4 * max_abs / 2**15, float(bias.scale.min()))
    wide_logits, margins = (logits.create_like("int16", scale) for _ in range(2))
    dense.inputs[0], dense.outputs = wide_features, [wide_logits]
    if bias.scale.size == 1:  # CMSIS-NN and ESP-NN read the bias as int64, whatever its type.
        dense.inputs[2] = Tensor.from_data(bias.data, "int64", bias.scale)
    logits.scale, logits.zero_point = _MAX_MARGIN / 255, 127
    graph.replace_op(
        dense,
        Op("QUANTIZE", [features], [wide_features], version=2),
        dense,
        *_build_max_subtraction(wide_logits, margins, version=3),
        Op("QUANTIZE", [margins], [logits], version=2),
    )
    return margins


def _build_max_subtraction(logits: Tensor, margins: Tensor, version: int) -> list[Op]:
    """Build `margins = logits - max(logits)` with a pool: TFLite Micro has no int16 REDUCE_MAX."""
    class_count = logits.shape[1]
    row, pooled, maximum = (
        logits.create_reshaped(*shape) for shape in ((1, class_count, 1), (1, 1, 1), (1,))
    )
    pool_options = schema.Pool2DOptionsT(schema.Padding.VALID, 1, 1, class_count, 1)
    return [
        Op("RESHAPE", [logits, Tensor.from_data([-1, *row.shape[1:]], "int32")], [row]),
        Op("MAX_POOL_2D", [row], [pooled], pool_options, version),
        Op("RESHAPE", [pooled, Tensor.from_data([-1, 1], "int32")], [maximum]),
        Op("SUB", [logits, maximum], [margins], schema.SubOptionsT(potScaleInt16=False), version),
    ]
