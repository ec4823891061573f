"""The limits of the optimized TFLite Micro kernels, CMSIS-NN's and ESP-NN's.

The `tflite-micro` package has only the reference kernels, which accept more. Outside these limits
an optimized kernel fails to load, aborts, or returns wrong values without an error. The limits are
from tflite-micro 90b983c2, CMSIS-NN 99f736a6, esp-tflite-micro 99f49e1 and esp-nn d45b843.
"""

import math
from collections.abc import Iterator, Sequence
from copy import copy

import numpy as np
from ai_edge_litert import schema_py_generated as schema

from coshkeras.export.flatbuffer import CONVOLUTIONS, LINEAR_OPS, Graph, Op, Tensor, build_reshape
from coshkeras.utils.budget import S3_MAX_UNTILED_INT8, S3_MAX_UNTILED_INT16

_MAX_DIMENSION = 2**16 - 1
_MAX_RANKS = {
    **dict.fromkeys(("TRANSPOSE", "PAD", "PADV2", "MAXIMUM", "MINIMUM", "BATCH_MATMUL"), 4),
    # CMSIS-NN asserts on some higher ranks, and ESP-NN sizes its buffer for this one.
    **dict.fromkeys(("FULLY_CONNECTED", "SOFTMAX"), 2),
}


def check_conformance(graph: Graph) -> None:
    """Check that CMSIS-NN and ESP-NN run the quantized `graph` as the reference kernels do.

    Raises:
        ValueError: For the first op that they do not.
    """
    for op in graph.ops:
        for requirement in _find_violations(op):
            raise ValueError(
                f"The export was discarded: with optimized TFLite Micro kernels, {op.opcode} "
                f"{requirement}. Received: input shapes {[x.shape for x in op.inputs if x]}"
            )


def _find_violations(op: Op) -> Iterator[str]:
    x, y = op.inputs[0], op.output
    if len(y.shape) > _MAX_RANKS.get(op.opcode, math.inf):
        yield f"must have a rank of at most {_MAX_RANKS[op.opcode]}"
    if op.opcode == "FULLY_CONNECTED":
        kernel, bias = op.inputs[1:]
        if np.size(kernel.scale) > 1:
            yield "must have one weight scale"
        if x.dtype == "int16" and (bias.dtype != "int64" or x.zero_point or y.zero_point):
            yield "must have an int64 bias and zero points of 0 in int16"
    if op.opcode in (*LINEAR_OPS, "AVERAGE_POOL_2D", "MAX_POOL_2D"):
        shapes = [op.inputs[1].shape] if op.opcode == "FULLY_CONNECTED" else [x.shape, y.shape]
        if max(map(max, shapes)) > _MAX_DIMENSION:
            yield f"must have dimensions of at most {_MAX_DIMENSION:,}"
    # CMSIS-NN's fast path for Helium has 16-bit offsets to eight rows.
    is_swap = op.opcode == "TRANSPOSE" and op.inputs[1].data.tolist() in ([1, 0], [0, 1, 3, 2])
    if is_swap and max(x.shape[-2], 7 * x.shape[-1]) > _MAX_DIMENSION:
        yield f"must have at most {_MAX_DIMENSION:,} rows of {_MAX_DIMENSION // 7:,} columns"
    if op.opcode in CONVOLUTIONS and _needs_explicit_padding(op):
        yield "must not need this implicit padding on the ESP32-S3"
    if op.opcode == "CONV_2D":
        (_, height, width, channels), stride = op.inputs[1].shape, op.options.strideW
        if channels != x.shape[3]:
            yield "must not be grouped"
        is_one_row = x.shape[1] == height == 1 < width and stride * channels % 4 == 0
        if is_one_row and (y.shape[2] - 1) * stride + width < x.shape[2]:
            yield "must read every column of a one-row input on Helium"


def get_paddings(op: Op) -> list[tuple[int, int]]:
    """Return the implicit (before, after) padding of a convolution's rows and columns."""
    x, kernel, options = op.inputs[0], op.inputs[1], op.options
    steps = (options.strideH, options.dilationHFactor), (options.strideW, options.dilationWFactor)
    totals = (
        max(
            0,
            (op.output.shape[axis] - 1) * stride
            + (kernel.shape[axis] - 1) * dilation
            + 1
            - x.shape[axis],
        )
        for axis, (stride, dilation) in enumerate(steps, start=1)
    )
    return [(total // 2, total - total // 2) for total in totals]


def get_s3_padded_size(op: Op) -> tuple[int, int]:
    """Return the input size to which the ESP32-S3 kernels pad a convolution with no leading pad."""
    (_, height, width, _), kernel_shape = op.output.shape, op.inputs[1].shape
    return (
        height * op.options.strideH + kernel_shape[1] - 1,
        width * op.options.strideW + kernel_shape[2] - 1,
    )


def _needs_explicit_padding(op: Op) -> bool:
    """Return whether an ESP32-S3 kernel would pad wrongly or overrun its scratch buffer."""
    if (op.options.dilationHFactor, op.options.dilationWFactor) != (1, 1):
        return False  # The reference kernel runs.
    (_, height, width, channels), kernel_shape = op.inputs[0].shape, op.inputs[1].shape
    (top, bottom), (left, right) = get_paddings(op)
    is_asymmetric = bool(top or left) and (top, left) != (bottom, right)
    if op.opcode == "CONV_2D":
        row_length = kernel_shape[2] * channels
        return is_asymmetric and not row_length < 16 <= row_length * kernel_shape[1]
    if kernel_shape[3] != channels or channels % 8:
        return False
    if kernel_shape[1:3] != (3, 3):
        int16_bytes = 2 * (math.prod(kernel_shape) + height * width * channels)
        return bool(bottom) and int16_bytes > S3_MAX_UNTILED_INT16
    if channels % 16 or top or left:
        return channels % 16 == 0 and top != left
    padded_size = get_s3_padded_size(op)
    return (
        padded_size != (height, width) and math.prod(padded_size) * channels > S3_MAX_UNTILED_INT8
    )


def legalize_graph(graph: Graph) -> None:
    """Rewrite a float graph with static shapes into equivalent ops that are within the limits."""
    for rule in (_split_groups, _pad_explicitly, _reduce_rank):
        graph.ops = [new_op for op in graph.ops for new_op in rule(op)]


def _split_groups(op: Op) -> list[Op]:
    """Replace a grouped convolution with a depthwise one, or recursively with its two halves."""
    if (
        op.opcode != "CONV_2D"
        or not op.has_kernel
        or op.inputs[0].shape[3] == op.inputs[1].shape[3]
    ):
        return [op]
    op.scale_outputs(np.ones(op.output.shape[3]))  # This adds a missing bias.
    (x, kernel, bias), y, options = op.inputs, op.output, op.options
    group_count = x.shape[3] // kernel.shape[3]
    if kernel.shape[3] == 1:
        geometry = options.padding, options.strideW, options.strideH, y.shape[3] // group_count
        dilation = options.dilationWFactor, options.dilationHFactor
        options = schema.DepthwiseConv2DOptionsT(*geometry, op.activation, *dilation)
        kernel = Tensor.from_data(kernel.data.swapaxes(0, 3))
        return [Op("DEPTHWISE_CONV_2D", [x, kernel, bias], [y], options)]
    counts = group_count // 2, group_count - group_count // 2
    inputs, outputs = (
        [
            tensor.create_reshaped(*tensor.shape[1:3], tensor.shape[3] // group_count * n)
            for n in counts
        ]
        for tensor in (x, y)
    )
    sizes, axis = (Tensor.from_data(data, "int32") for data in ([x.shape[3] for x in inputs], 3))
    kernels, biases = (np.split(weight.data, [outputs[0].shape[3]]) for weight in (kernel, bias))
    halves = (
        Op("CONV_2D", [half_x, *map(Tensor.from_data, weights)], [half_y], copy(options))
        for half_x, half_y, *weights in zip(inputs, outputs, kernels, biases, strict=True)
    )
    return [
        Op("SPLIT_V", [x, sizes, axis], inputs, schema.SplitVOptionsT(2)),
        *(new_op for half in halves for new_op in _split_groups(half)),
        Op("CONCATENATION", outputs, [y], schema.ConcatenationOptionsT(3)),
    ]


def _pad_explicitly(op: Op) -> list[Op]:
    if op.opcode not in CONVOLUTIONS or not _needs_explicit_padding(op):
        return [op]
    x, ((top, bottom), (left, right)) = op.inputs[0], get_paddings(op)
    size = x.shape[1] + top + bottom, x.shape[2] + left + right
    if op.opcode == "DEPTHWISE_CONV_2D":
        size = get_s3_padded_size(op)
    paddings = [
        (0, 0),
        (top, size[0] - x.shape[1] - top),
        (left, size[1] - x.shape[2] - left),
        (0, 0),
    ]
    op.inputs[0], op.options.padding = x.create_reshaped(*size, x.shape[3]), schema.Padding.VALID
    return [
        Op("PAD", [x, Tensor.from_data(paddings, "int32")], op.inputs[:1], schema.PadOptionsT()),
        op,
    ]


def _reduce_rank(op: Op) -> list[Op]:
    y = op.output
    if len(y.shape) <= _MAX_RANKS.get(op.opcode, math.inf) or y.dtype != "float32":
        return [op]
    if op.opcode == "TRANSPOSE":
        return _factor_transpose(op)
    is_elementwise = op.opcode in ("MAXIMUM", "MINIMUM", "SOFTMAX")
    shape, reshapes = (math.prod(y.shape[:-1]), y.shape[-1]), []
    if op.opcode == "FULLY_CONNECTED":  # It flattens its own input.
        op.options.keepNumDims = False
    elif is_elementwise and all(x.shape in (y.shape, ()) for x in op.inputs):
        reshapes = [build_reshape(x, Tensor(shape)) for x in op.inputs if x.shape]
        op.inputs = [
            *(reshape.output for reshape in reshapes),
            *(x for x in op.inputs if not x.shape),
        ]
    else:
        return [op]
    op.outputs = [Tensor(shape)]
    return [*reshapes, op, build_reshape(op.output, y)]


def _factor_transpose(op: Op) -> list[Op]:
    """Factor a transpose into ones of rank 4, each of which moves adjacent axes to the left."""
    x, shape = op.inputs[0], op.inputs[0].shape
    ops: list[Op] = []
    target = [axis for axis in op.inputs[1].data.tolist() if shape[axis] > 1]
    axes = sorted(target)
    for position, axis in enumerate(target):
        start = stop = axes.index(axis)
        if start == position:
            continue
        while stop < len(axes) and axes[stop] == target[position + stop - start]:
            stop += 1
        blocks: Sequence[list[int]] = (
            axes[:position],
            axes[position:start],
            axes[start:stop],
            axes[stop:],
        )
        sizes = [math.prod(shape[axis] for axis in block) for block in blocks]
        order, blocked = [0, 2, 1, 3], Tensor(tuple(sizes))
        swapped = Tensor(tuple(sizes[index] for index in order))
        ops += (
            build_reshape(x, blocked),
            Op("TRANSPOSE", [blocked, Tensor.from_data(order, "int32")], [swapped]),
        )
        x, axes = swapped, [axis for index in order for axis in blocks[index]]
    return [*ops, build_reshape(x, op.output)]
