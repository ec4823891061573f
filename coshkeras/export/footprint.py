"""The flash, RAM and instructions that a TFLite Micro file needs on each family of processors.

The scratch buffer sizes are those that the optimized kernels request, in the versions that
`conformance` names.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from coshkeras.export.conformance import (
    get_paddings,
    get_s3_padded_size,
)
from coshkeras.export.flatbuffer import CONVOLUTIONS, Graph, Op, Tensor, read_graph
from coshkeras.export.formats.micro import find_minimum_arena
from coshkeras.utils.budget import (
    S3_MAX_UNTILED_INT8,
    S3_MAX_UNTILED_INT16,
    align_size,
    plan_buffers,
)

_KERNEL_STATE_BYTES = 32  # An optimized kernel's extra state and scratch buffer handle, at most.
_POOLS = ("AVERAGE_POOL_2D", "MAX_POOL_2D")
_REDUCTIONS = ("MEAN", "SUM", "REDUCE_MAX", "REDUCE_MIN")
_STATEFUL_OPS = (*CONVOLUTIONS, *_POOLS, "FULLY_CONNECTED", "BATCH_MATMUL", "SOFTMAX")
# Cortex-M4 instructions for each output element. Any other op is counted as a copy.
_COPY_INSTRUCTIONS = 4.2
_ELEMENTWISE_INSTRUCTIONS = {
    **dict.fromkeys(("ADD", "SUB", "SQUARED_DIFFERENCE"), 80.6),
    **dict.fromkeys(("MUL", "QUANTIZE"), 36),
    "RESIZE_BILINEAR": 88,
    "MIRROR_PAD": 131,
}

type ScratchRule = Callable[[Op], int]


class Footprint(NamedTuple):
    """The resources that a file needs. The runtime's own code and stack are not included.

    Attributes:
        flash_bytes: The size of the model array.
        arena_bytes: An arena that fits the reference kernels, CMSIS-NN on any Cortex-M, and
            ESP-NN on any chip that is not in `chip_arena_bytes`.
        chip_arena_bytes: The arenas for "ESP32S3" and "ESP32P4", whose kernels copy whole tensors.
        m4_instructions: The estimated instructions for one image on a Cortex-M4 with CMSIS-NN.
    """

    flash_bytes: int
    arena_bytes: int
    chip_arena_bytes: dict[str, int]
    m4_instructions: int


def estimate_footprint(content: bytes) -> Footprint:
    """Return the footprint of an int8 file with batch size 1.

    The arena is measured with the reference kernels. Each other kernel library adds the growth of
    the memory plan that its scratch buffers cause.
    """
    graph = read_graph(content)
    state_bytes = _KERNEL_STATE_BYTES * sum(op.opcode in _STATEFUL_OPS for op in graph.ops)
    reference_plan = plan_memory(graph, lambda op: 0)
    persistent_bytes = find_minimum_arena(content) - reference_plan + state_bytes

    def compute_arena(rule: ScratchRule) -> int:
        return persistent_bytes + max(plan_memory(graph, rule), reference_plan)

    # With Helium, a dense layer's kernel sums are persistent if CMSIS-NN is optimized for speed.
    dense_ops = (op for op in graph.ops if op.opcode == "FULLY_CONNECTED")
    helium_arena = compute_arena(_get_helium_scratch) + sum(
        align_size(_get_helium_scratch(op)) for op in dense_ops
    )
    return Footprint(
        len(content),
        max(compute_arena(_get_dsp_scratch), helium_arena, compute_arena(_get_esp_scratch)),
        {"ESP32S3": compute_arena(_get_s3_scratch), "ESP32P4": compute_arena(_get_p4_scratch)},
        round(sum(map(estimate_m4_instructions, graph.ops))),
    )


def estimate_m4_instructions(op: Op) -> float:
    """Estimate the instructions of `op` on a Cortex-M4 with CMSIS-NN.

    The coefficients were fitted to the counts of single ops under QEMU, with GCC 12.2 at -O2.
    """
    x, outputs = op.inputs[0], sum(math.prod(y.shape) for y in op.outputs)
    pixels = math.prod(op.output.shape[:-1])
    if op.opcode in _REDUCTIONS:
        return 130 * math.prod(x.shape)
    if op.opcode == "FULLY_CONNECTED":
        return 2.28 * pixels * math.prod(op.inputs[1].shape)
    if op.opcode == "BATCH_MATMUL":
        return 2.28 * outputs * x.shape[-2 if op.options.adjX else -1]
    if op.opcode in _POOLS:
        taps = op.options.filterHeight * op.options.filterWidth
        return outputs * (9.9 + 6.28 * taps) + 37 * pixels * taps
    if op.opcode not in CONVOLUTIONS:
        return outputs * _ELEMENTWISE_INSTRUCTIONS.get(op.opcode, _COPY_INSTRUCTIONS)
    channels, taps = x.shape[3], _count_taps(op)
    if op.opcode == "DEPTHWISE_CONV_2D":
        if op.inputs[1].shape[1:3] == (3, 3):
            return 74.1 * outputs + 83 * pixels * (channels % 4)
        return outputs * (39.9 + 7.04 * taps) + pixels * (102 + 41.5 * taps)
    if _is_pointwise(op):
        return (
            outputs * (43.9 + 1.41 * channels + 0.02 * (channels % 16)) + 0.06 * pixels * channels
        )
    return outputs * (54.5 + 1.61 * taps * channels) + pixels * taps * (41 + 3.08 * channels)


def plan_memory(graph: Graph, get_scratch: ScratchRule) -> int:
    """Return the bytes in which TFLite Micro's greedy planner places activations and scratch."""
    lifetimes: dict[Tensor, list[int]] = {graph.input: [0, 0]}  # The first and the last step.
    scratch_buffers = []
    for step, op in enumerate(graph.ops, start=1):
        for tensor in (*op.inputs, *op.outputs):
            if tensor and tensor.data is None:
                lifetimes.setdefault(tensor, [step, step])[1] = step
        sizes = get_scratch(op), *_get_reference_scratch(op)
        scratch_buffers += [(size, step, step) for size in sizes if size]
    for output in (graph.output, *graph.extra_outputs):
        lifetimes[output][1] = len(graph.ops)
    buffers = [
        (math.prod(x.shape) * np.dtype(x.dtype).itemsize, first, last)
        for x, (first, last) in lifetimes.items()
    ]
    return plan_buffers([*buffers, *scratch_buffers])


def _count_taps(op: Op) -> int:
    return int(math.prod(op.inputs[1].shape[1:3]))


def _is_pointwise(op: Op) -> bool:
    return _count_taps(op) == op.options.strideH == op.options.strideW == 1


def _get_reference_scratch(op: Op) -> list[int]:
    """Return the scratch sizes of the reference kernels that no library replaces."""
    accumulators = [4 * math.prod(op.output.shape)] if op.opcode in ("MEAN", "SUM") else []
    index_vectors = [4 * len(op.inputs[0].shape)] * 2
    return [*accumulators, *index_vectors] if op.opcode in (*_REDUCTIONS, "MIRROR_PAD") else []


def _get_dsp_scratch(op: Op) -> int:
    """Return CMSIS-NN's scratch size on a Cortex-M4, M7 or M33. Smaller cores need no more."""
    channels = op.inputs[0].shape[-1:]
    if op.opcode == "CONV_2D":  # A pointwise convolution needs this only with Arm Compiler.
        return 4 * align_size(_count_taps(op) * channels[0], 4)
    if op.opcode == "DEPTHWISE_CONV_2D" and op.inputs[1].shape[1:3] != (3, 3):
        return 2 * _count_taps(op) * channels[0] if op.output.shape[3:] == channels else 0
    return 4 * channels[0] if op.opcode == "AVERAGE_POOL_2D" else 0


def _get_helium_scratch(op: Op) -> int:
    """Return CMSIS-NN's scratch size on a Cortex-M55 or M85."""
    if op.opcode in ("FULLY_CONNECTED", "BATCH_MATMUL"):
        return 4 * op.output.shape[-1] if op.output.dtype == "int8" else 0
    if op.opcode not in CONVOLUTIONS:
        return 0
    channels, filters, taps = op.inputs[0].shape[3], op.output.shape[3], _count_taps(op)
    im2col_bytes = 4 * align_size(taps * channels) if taps > 1 else 0
    if op.opcode == "CONV_2D":
        return im2col_bytes
    if channels == 1 < filters:  # It runs as a convolution with a transposed kernel.
        return im2col_bytes + taps * filters
    return 4 * 124 * taps if channels == filters else 0


def _get_esp_scratch(op: Op) -> int:
    """Return ESP-NN's scratch size on a chip without vector instructions, such as the ESP32."""
    return 4 * op.output.shape[-1] if op.opcode == "SOFTMAX" else 0


def _get_pointwise_esp_scratch(op: Op) -> int:
    _, height, width, channels = op.inputs[0].shape
    rows = op.output.shape[3] + 16 * (height * width >= 8) + height * width * (channels % 8 > 0)
    return rows * align_size(channels, 8)


def _get_p4_scratch(op: Op) -> int:
    if op.opcode != "CONV_2D":
        return _get_esp_scratch(op)
    (_, height, width, channels), filters = op.inputs[0].shape, op.output.shape[3]
    taps, ((top, _), (left, _)) = _count_taps(op), get_paddings(op)
    if _is_pointwise(op):
        return 32 + (20 * filters + 32 if channels < 16 else _get_pointwise_esp_scratch(op))
    kernel_bytes, base_bytes = taps * align_size(channels) * filters, 32 + 4 * filters
    if not (top or left) and op.inputs[1].shape[2] * channels >= 16:
        return base_bytes + kernel_bytes
    if taps * channels >= 16:
        return base_bytes + taps * channels
    # A small window is padded to 16 channels. With a leading pad, this is an upper bound.
    padded_channels = channels if (top or left) and height * width * channels < 2**14 else 16
    return base_bytes + kernel_bytes + (height + 4 * top) * (width + 2 * left) * padded_channels


def _get_s3_scratch(op: Op) -> int:
    if op.opcode != "CONV_2D":
        return (
            _get_s3_depthwise_scratch(op)
            if op.opcode == "DEPTHWISE_CONV_2D"
            else _get_esp_scratch(op)
        )
    if _is_pointwise(op):
        return 64 + _get_pointwise_esp_scratch(op)
    (_, height, width, channels), (filters, rows, columns, _) = (
        op.inputs[0].shape,
        op.inputs[1].shape,
    )
    if columns * channels < 16 <= (window := rows * columns * channels):
        return 96 + 4 * filters + (filters + 1) * align_size(window)
    (top, _), (left, _) = get_paddings(op)
    padded_size = tuple(map(max, get_s3_padded_size(op), (height, width), strict=True))
    pixels = (height + 2 * top) * (width + 2 * left) if top or left else 0
    pixels += math.prod(padded_size) if padded_size != (height, width) else 0
    kernel_bytes = rows * (columns * align_size(channels) + align_size(columns * channels))
    return 64 + pixels * channels + filters * (kernel_bytes + 4)


def _get_s3_depthwise_scratch(op: Op) -> int:
    (_, height, width, channels), (_, rows, columns, filters) = (
        op.inputs[0].shape,
        op.inputs[1].shape,
    )
    output_pixels, kernel_bytes = math.prod(op.output.shape[1:3]), rows * columns * filters
    int16_bytes = 2 * (kernel_bytes + height * width * channels)
    if filters != channels:
        return 32 + (0 if filters // channels % 4 else int16_bytes)
    if channels % 8:
        channel_bytes = 2 * (rows * columns + height * width) + output_pixels + 12
        return 32 if channels < 4 else 32 + channel_bytes * align_size(channels, 8)
    if (rows, columns) != (3, 3) or channels == 8:
        is_tiled = (rows, columns) != (3, 3) and int16_bytes > S3_MAX_UNTILED_INT16
        return 32 + (2 * (kernel_bytes + rows * width * channels) if is_tiled else int16_bytes)
    ((top, _), (left, _)), (padded_height, padded_width) = get_paddings(op), get_s3_padded_size(op)
    if channels % 16:
        pixels = (max(padded_height, height) + 2 * top) * (max(padded_width, width) + 2 * left)
        return 64 + (9 + pixels + output_pixels) * align_size(channels)
    if top or left:
        padded_height, padded_width = height + 2 * top, width + 2 * left
    if (padded_height, padded_width) == (height, width):
        return 16 + kernel_bytes
    is_tiled = padded_height * padded_width * channels > S3_MAX_UNTILED_INT8
    return 16 + kernel_bytes + (3 if is_tiled else padded_height) * padded_width * channels
