"""Equivalent rewrites of a float graph that make its quantized form faster or more precise."""

from typing import Any

import numpy as np
from ai_edge_litert import schema_py_generated as schema

from coshkeras.export.conformance import get_paddings
from coshkeras.export.flatbuffer import Graph, Op, Tensor, build_evaluator, build_reshape
from coshkeras.utils.budget import MIN_GATHERED_ROWS

# Ops that keep the channels apart, provided that the last dimension is unchanged.
_PER_CHANNEL_OPS = ("MAX_POOL_2D", "PAD", "MIRROR_PAD", "AVERAGE_POOL_2D", "RESHAPE")
# Ops that move or pool the values of their first input, so they commute with a positive gain.
_HOMOGENEOUS_OPS = (
    *_PER_CHANNEL_OPS,
    *("TRANSPOSE", "GATHER", "SLICE", "STRIDED_SLICE", "RESIZE_BILINEAR"),
)
_MAX_EQUALIZATION_IMAGES = 32
# Equalization is partial, because few images underestimate the range of a rarely active channel.
_EQUALIZATION_EXPONENT, _MIN_RELATIVE_RANGE = 0.75, 1 / 16


def rewrite_graph(graph: Graph, for_npu: bool) -> None:
    for rule in (
        _convert_pool_to_convolution,
        _convert_mean_to_pool,
        _fold_scalar_gain,
        _convert_norm_to_convolution,
        _move_norm_before_concatenation,
        _fold_norm_backward,
        _fold_norm_forward,
        *([] if for_npu else [_move_rows_to_channels]),
        _replace_slow_op,
    ):
        for op in list(graph.ops):
            if op in graph.ops:
                rule(graph, op)
        graph.remove_unused_ops()


def _convert_pool_to_convolution(graph: Graph, op: Op) -> None:
    """An integer average pool cannot rescale, and rounds every tie in the same direction."""
    if op.opcode == "AVERAGE_POOL_2D" and op.options.padding == schema.Padding.VALID:
        pool, channels = op.options, op.output.shape[3]
        ones = np.ones((1, pool.filterHeight, pool.filterWidth, channels))
        weights = map(Tensor.from_data, (ones * channels / ones.size, np.zeros(channels)))
        geometry = pool.padding, pool.strideW, pool.strideH
        options = schema.DepthwiseConv2DOptionsT(*geometry, 1, op.activation)
        graph.replace_op(op, Op("DEPTHWISE_CONV_2D", [op.inputs[0], *weights], op.outputs, options))


def _convert_mean_to_pool(graph: Graph, op: Op) -> None:
    """On a Cortex-M4, MEAN takes 130 instructions for each element, and a pool takes 7."""
    if op.opcode != "MEAN" or op.output.dtype != "float32" or op.inputs[1].data is None:
        return
    x, axes = op.inputs
    if len(x.shape) != 4 or sorted(axes.data.ravel() % 4) != [1, 2]:
        return
    _, height, width, channels = x.shape
    pooled = x.create_reshaped(1, 1, channels)
    options = schema.Pool2DOptionsT(schema.Padding.VALID, 1, 1, width, height)
    graph.replace_op(
        op, Op("AVERAGE_POOL_2D", [x], [pooled], options), build_reshape(pooled, op.output)
    )


def _fold_scalar_gain(graph: Graph, op: Op) -> None:
    """Fold a multiplication by a scalar, such as 1/255, into the kernels that follow it."""

    def find_next_kernels(tensor: Tensor) -> list[Op | None]:
        """Return the op that ends each path from `tensor`, or `None` where it has no kernel."""
        kernels: list[Op | None] = [None] * (tensor is graph.output)
        for consumer in graph.get_consumers(tensor):
            if consumer.opcode in _HOMOGENEOUS_OPS and not consumer.activation:
                kernels += find_next_kernels(consumer.output)
            elif consumer.opcode != "SHAPE":
                kernels.append(consumer if consumer.has_kernel else None)
        return kernels

    gain = op.inputs[1].scalar if op.opcode == "MUL" and not op.activation else None
    if gain is None or gain <= 0 or None in (next_kernels := find_next_kernels(op.output)):
        return
    for kernel_op in filter(None, next_kernels):
        kernel_op.inputs[1] = Tensor.from_data(kernel_op.inputs[1].data * gain)
    for consumer in graph.get_consumers(op.output):
        consumer.inputs[0] = op.inputs[0]


def _convert_norm_to_convolution(graph: Graph, op: Op) -> None:
    """Fuse a batch norm's MUL and ADD into a 1x1 depthwise convolution with per-channel scales."""
    gain = _get_channel_constant(op, "MUL")
    if gain is None:
        return
    last_op, offset = op, np.zeros_like(gain)
    next_op = _get_only_consumer(graph, op.output)
    if (
        next_op
        and not op.activation
        and (bias := _get_channel_constant(next_op, "ADD")) is not None
    ):
        last_op, offset = next_op, bias
    norm = _build_norm(op.inputs[0], gain, offset, last_op.activation, last_op.output)
    graph.replace_op(last_op, norm)


def _get_channel_constant(op: Op, opcode: str) -> np.ndarray | None:
    if op.opcode != opcode or op.inputs[1].data is None or len(op.inputs[0].shape) != 4:
        return None
    data = op.inputs[1].data
    return data.ravel() if data.shape[-1:] == (data.size,) == op.inputs[0].shape[3:] else None


def _get_only_consumer(graph: Graph, tensor: Tensor) -> Op | None:
    consumers = graph.get_consumers(tensor)
    is_output = tensor in (graph.output, *graph.extra_outputs)
    return consumers[0] if len(consumers) == 1 and not is_output else None


def _build_norm(x: Tensor, gain: np.ndarray, offset: np.ndarray, activation: int, y: Tensor) -> Op:
    options = schema.DepthwiseConv2DOptionsT(schema.Padding.VALID, 1, 1, 1, activation)
    inputs = [x, Tensor.from_data(gain.reshape(1, 1, 1, -1)), Tensor.from_data(offset)]
    return Op("DEPTHWISE_CONV_2D", inputs, [y], options)


def _is_norm(op: Op) -> bool:
    if op.opcode != "DEPTHWISE_CONV_2D" or not op.has_kernel:
        return False
    strides = op.options.strideH, op.options.strideW
    return bool(op.inputs[1].shape == (1, 1, 1, op.inputs[0].shape[3]) and strides == (1, 1))


def _get_norm_producer(graph: Graph, op: Op) -> Op | None:
    """Return the producer of `op`'s input, if `op` is a norm and its only consumer."""
    if not _is_norm(op):
        return None
    x = op.inputs[0]
    producer = graph.get_producer(x)
    return (
        producer if producer and not producer.activation and _get_only_consumer(graph, x) else None
    )


def _move_norm_before_concatenation(graph: Graph, op: Op) -> None:
    """Concatenated tensors share one scale, at which unnormalized small ones round to zero."""
    concatenation = _get_norm_producer(graph, op)
    if not concatenation or not concatenation.concatenates_channels:
        return
    boundaries = np.cumsum([part.shape[3] for part in concatenation.inputs])[:-1]
    gains, offsets = (np.split(weight.data.ravel(), boundaries) for weight in op.inputs[1:])
    norms = [
        _build_norm(part, gain, offset, op.activation, part.create_like())
        for part, gain, offset in zip(concatenation.inputs, gains, offsets, strict=True)
    ]
    graph.ops.remove(concatenation)
    concatenation.inputs, concatenation.outputs = [norm.output for norm in norms], op.outputs
    graph.replace_op(op, *norms, concatenation)


def _fold_norm_backward(graph: Graph, op: Op) -> None:
    producer = _get_norm_producer(graph, op)
    if not producer or not producer.has_kernel or producer.opcode == "FULLY_CONNECTED":
        return
    producer.scale_outputs(*(weight.data.ravel() for weight in op.inputs[1:]))
    producer.outputs, producer.options.fusedActivationFunction = op.outputs, op.activation
    graph.ops.remove(op)


def _fold_norm_forward(graph: Graph, op: Op) -> None:
    """Fold a norm into the next convolution, unless that pads the normalized values with zeros."""
    consumer = _get_only_consumer(graph, op.output) if _is_norm(op) and not op.activation else None
    if not consumer or consumer.opcode != "CONV_2D" or not consumer.has_kernel:
        return
    kernel = consumer.inputs[1].data  # (output, row, column, input)
    if kernel.shape[3] != op.output.shape[3] or np.any(get_paddings(consumer)):
        return
    gains, offsets = (weight.data.ravel() for weight in op.inputs[1:])
    consumer.scale_outputs(np.ones(len(kernel)), kernel.sum(axis=(1, 2)) @ offsets)
    consumer.inputs[:2] = op.inputs[0], Tensor.from_data(kernel * gains)


def _move_rows_to_channels(graph: Graph, op: Op) -> None:
    """Gather the window rows of a single-channel convolution into channels.

    Integer kernels have a fixed cost per tap, and this leaves a kernel of height 1. The gathers
    also apply a preceding MIRROR_PAD, which in LiteRT is slower than the convolution.
    """
    if op.opcode != "CONV_2D" or not op.has_kernel or op.options.padding != schema.Padding.VALID:
        return
    (x, kernel), options = op.inputs[:2], op.options
    height, taps = op.output.shape[1], kernel.shape[1]
    if x.shape[3] > 1 or taps < MIN_GATHERED_ROWS:
        return
    x, rows, columns = _resolve_mirror_pad(graph, x)
    starts, width = np.arange(height)[:, None] * options.strideH, x.shape[2]
    rows = rows[starts + np.arange(taps) * options.dilationHFactor]
    steps = [  # The opcode, its constant operand, its options and its output shape.
        ("RESHAPE", [-1, *x.shape[1:3]], None, x.shape[1:3]),
        ("GATHER", rows, schema.GatherOptionsT(axis=1), (height, taps, width)),
        ("TRANSPOSE", [0, 1, 3, 2], None, (height, width, taps)),
    ]
    if len(columns) > width:
        steps += [("GATHER", columns, schema.GatherOptionsT(axis=2), (height, len(columns), taps))]
    for opcode, operand, step_options, shape in steps:
        y = x.create_reshaped(*shape)
        graph.replace_op(
            op, Op(opcode, [x, Tensor.from_data(operand, "int32")], [y], step_options), op
        )
        x = y
    op.inputs[:2] = x, Tensor.from_data(kernel.data.swapaxes(1, 3))
    options.strideH = options.dilationHFactor = 1


def _resolve_mirror_pad(graph: Graph, x: Tensor) -> tuple[Tensor, np.ndarray, np.ndarray]:
    """Return `x` before any MIRROR_PAD, and the row and column indices that reproduce `x`."""
    pad = graph.get_producer(x)
    if not pad or pad.opcode != "MIRROR_PAD" or pad.inputs[1].data is None:
        return x, np.arange(x.shape[1]), np.arange(x.shape[2])
    unpadded, paddings = pad.inputs[0], pad.inputs[1].data
    mode: Any = "reflect" if pad.options.mode == schema.MirrorPadMode.REFLECT else "symmetric"
    rows, columns = (
        np.pad(np.arange(unpadded.shape[axis]), paddings[axis], mode) for axis in (1, 2)
    )
    return unpadded, rows, columns


def _replace_slow_op(graph: Graph, op: Op) -> None:
    """LiteRT's int8 ABS is twenty times slower than MUL and MAXIMUM, and it has no int8 NEG."""
    if op.opcode in ("ABS", "NEG") and op.output.dtype == "float32":
        x = op.inputs[0]
        negated = op.output if op.opcode == "NEG" else x.create_like()
        negation = Op("MUL", [x, Tensor.from_data(-1)], [negated], schema.MulOptionsT())
        maximum = [Op("MAXIMUM", [x, negated], op.outputs)] if op.opcode == "ABS" else []
        graph.replace_op(op, negation, *maximum)
    elif op.opcode == "GATHER" and op.inputs[1].data is not None:
        op.inputs[1] = Tensor.from_data(op.inputs[1].data, "int32")  # TFLite Micro has no int64.


def equalize_channels(graph: Graph, images: np.ndarray) -> None:
    """Equalize the channel ranges of each tensor between two kernels, since it has one scale.

    The producing kernels apply a gain to each channel, and the consuming kernels invert it.
    """
    tensors = [op.output for op in graph.ops if op.opcode == "CONCATENATION" or op.has_kernel]
    tensors = [
        x for x in tensors if _find_producer_kernels(graph, x) and _find_consumer_kernels(graph, x)
    ]
    if not tensors:
        return
    evaluate_tensors, ranges = (
        build_evaluator(graph, tensors),
        [np.zeros(x.shape[-1]) for x in tensors],
    )
    for image in images[:: -(-len(images) // _MAX_EQUALIZATION_IMAGES)]:
        for max_abs, array in zip(ranges, evaluate_tensors(image[None]), strict=True):
            np.maximum(max_abs, abs(array).reshape(-1, len(max_abs)).max(axis=0), out=max_abs)

    for tensor, max_abs in zip(tensors, ranges, strict=True):
        relative_ranges = np.maximum(max_abs / (max_abs.max() or 1), _MIN_RELATIVE_RANGE)
        gains, producers = (
            relative_ranges**-_EQUALIZATION_EXPONENT,
            _find_producer_kernels(graph, tensor),
        )
        boundaries = np.cumsum([op.output.shape[-1] for op in producers])[:-1]
        for op, op_gains in zip(producers, np.split(gains, boundaries), strict=True):
            op.scale_outputs(op_gains)
        for op in _find_consumer_kernels(graph, tensor):
            kernel = op.inputs[1].data
            op.inputs[1] = Tensor.from_data(kernel / gains.repeat(kernel.shape[-1] // len(gains)))


def _find_producer_kernels(graph: Graph, tensor: Tensor) -> list[Op]:
    """Return the kernel ops that produce `tensor`'s channels in order, or [] if not all do."""
    op = graph.get_producer(tensor)
    if op and op.has_kernel and (op.has_relu or not op.activation):
        return [op]
    if not op or op.activation or not op.concatenates_channels:
        return []
    parts = [
        _find_producer_kernels(graph, x) if graph.get_consumers(x) == [op] else []
        for x in op.inputs
    ]
    producers = [producer for part in parts for producer in part]
    return producers if all(parts) and len(set(producers)) == len(producers) else []


def _find_consumer_kernels(graph: Graph, tensor: Tensor) -> list[Op]:
    """Return the kernel ops that consume `tensor`, or [] if any other op depends on its scale."""
    consumers, channels = [], tensor.shape[-1]
    for op in graph.get_consumers(tensor):
        if op.has_kernel and op.inputs[1].shape[-1] % channels == 0:
            is_flattening = op.opcode == "FULLY_CONNECTED" and op.inputs[1].shape[-1] != channels
            kernel_ops = [] if is_flattening else [op]
        elif (
            op.opcode in _PER_CHANNEL_OPS and op.output.shape[-1] == channels and not op.activation
        ):
            kernel_ops = _find_consumer_kernels(graph, op.output)
        else:
            kernel_ops = []
        if not kernel_ops:
            return []
        consumers += kernel_ops
    return consumers
