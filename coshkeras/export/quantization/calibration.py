"""Calibration: each activation's scale and zero point, from its statistics on images."""

from collections import defaultdict
from typing import NamedTuple

import numpy as np
from ai_edge_litert import schema_py_generated as schema
from scipy.cluster.hierarchy import DisjointSet

from coshkeras.export.flatbuffer import LINEAR_OPS, Graph, Op, Tensor, build_evaluator
from coshkeras.export.quantization.rounding import Parameters, compute_parameters, search_parameters

# Ops that only move or compare values, so their inputs and outputs share quantization parameters.
SCALE_PRESERVING_OPS = (
    *("RESHAPE", "SQUEEZE", "EXPAND_DIMS", "TRANSPOSE", "REVERSE_V2", "TILE", "BROADCAST_TO"),
    *("GATHER", "GATHER_ND", "SLICE", "STRIDED_SLICE", "SPLIT", "SPLIT_V", "UNPACK", "PACK"),
    *("CONCATENATION", "FILL", "PAD", "PADV2", "MIRROR_PAD", "MAX_POOL_2D", "AVERAGE_POOL_2D"),
    *("MAXIMUM", "MINIMUM", "REDUCE_MAX", "REDUCE_MIN", "SPACE_TO_DEPTH", "DEPTH_TO_SPACE"),
    *("SPACE_TO_BATCH_ND", "BATCH_TO_SPACE_ND", "RESIZE_BILINEAR", "RESIZE_NEAREST_NEIGHBOR"),
)
_MIXING_OPS = ("CONV_2D", "FULLY_CONNECTED", "BATCH_MATMUL")
_AVERAGING_OPS = ("AVERAGE_POOL_2D", "RESIZE_BILINEAR")
_PIXEL_PARAMETERS = (1.0, -128)
# The output parameters that LiteRT prescribes, and those of an image divided by its maximum.
_FIXED_PARAMETERS: dict[str, Parameters] = {
    "SOFTMAX": (1 / 256, -128),
    "LOGISTIC": (1 / 256, -128),
    "TANH": (1 / 128, 0),
    "L2_NORMALIZATION": (1 / 128, 0),
    "LOG_SOFTMAX": (16 / 256, 127),
    "DIVIDE_BY_MAX": (1 / 255, -128),
}
_OUTPUT_HEADROOM = 1.25
_MAX_SAMPLES, _MAX_PATCHES = 2**16, 2**12


class Statistics(NamedTuple):
    """Random samples of a float graph's activations, drawn from all calibration images.

    Attributes:
        samples: Values of each tensor. A small tensor is stored completely and in order.
        ranges: The minimum and maximum of each tensor.
        patches: For each op with a kernel, (sample, input) receptive fields of single outputs.
    """

    samples: dict[Tensor, np.ndarray]
    ranges: dict[Tensor, tuple[float, float]]
    patches: dict[Op, np.ndarray]
    image_count: int


def filter_activations(tensors: list[Tensor]) -> list[Tensor]:
    """Return the non-constant float tensors among `tensors`."""
    return [x for x in tensors if x and x.dtype == "float32" and x.data is None]


def collect_statistics(graph: Graph, tensors: list[Tensor], images: np.ndarray) -> Statistics:
    """Run `graph` on `images` and sample `tensors`, which must include every kernel's input."""
    evaluate_tensors, rng = build_evaluator(graph, tensors), np.random.default_rng(0)
    sample_count, patch_count = _MAX_SAMPLES // len(images) + 1, _MAX_PATCHES // len(images) + 1
    samples, patches = defaultdict(list), defaultdict(list)
    extrema: dict[Tensor, list[float]] = defaultdict(list)
    for image in images:
        arrays = dict(zip(tensors, evaluate_tensors(image[None]), strict=True))
        arrays[graph.input] = image[None].astype("float32")
        for tensor, array in arrays.items():
            flat = array.ravel()
            extrema[tensor] += flat.min(), flat.max()
            is_small = len(flat) <= sample_count
            samples[tensor].append(flat if is_small else rng.choice(flat, sample_count))
        for op in graph.ops:
            if op.opcode in LINEAR_OPS and op.inputs[0] in arrays:
                patches[op].append(_sample_patches(op, arrays[op.inputs[0]], patch_count, rng))
    for tensor, values in extrema.items():
        if not np.isfinite(values).all():
            raise ValueError(
                "`model` must have finite activations on `calibration_images`. Received: NaN or "
                f"infinity in a tensor of shape {tensor.shape}"
            )
    return Statistics(
        {tensor: np.concatenate(chunks) for tensor, chunks in samples.items()},
        {tensor: (float(min(values)), float(max(values))) for tensor, values in extrema.items()},
        {op: np.concatenate(chunks) for op, chunks in patches.items()},
        len(images),
    )


def _sample_patches(op: Op, x: np.ndarray, count: int, rng: np.random.Generator) -> np.ndarray:
    kernel_shape = op.inputs[1].shape
    if op.opcode == "FULLY_CONNECTED":
        rows = x.reshape(-1, kernel_shape[1])
        return rows[rng.choice(len(rows), min(count, len(rows)), replace=False)]
    indices, in_bounds = [], np.ones((count, 1, 1), bool)
    for axis, dilation in (1, op.options.dilationHFactor), (2, op.options.dilationWFactor):
        taps = dilation * np.arange(kernel_shape[axis])
        padding = taps[-1] if op.options.padding == schema.Padding.SAME else 0
        starts = rng.integers(x.shape[axis] + padding - taps[-1], size=count) - padding // 2
        index = np.expand_dims(starts[:, None] + taps, 3 - axis)  # (sample, row, column)
        in_bounds = in_bounds & (index >= 0) & (index < x.shape[axis])
        indices.append(index % x.shape[axis])
    batch_index = rng.integers(len(x), size=(count, 1, 1))
    return (x[batch_index, *indices] * in_bounds[..., None]).reshape(count, -1)


def assign_parameters(graph: Graph, statistics: Statistics) -> None:
    """Set `scale` and `zero_point` on every activation of `graph`."""
    groups = _group_tensors(graph, statistics)
    for op in [None, *graph.ops]:
        for tensor in filter_activations(op.outputs if op else [graph.input]):
            if tensor.scale is not None:
                continue
            members = groups.subset(tensor)
            parameters = _PIXEL_PARAMETERS if op is None else _FIXED_PARAMETERS.get(op.opcode)
            if op and _is_scalar_affine(op):
                parameters = _propagate_parameters(op)
            parameters = parameters or _calibrate_group(graph, members, statistics)
            for member in members:
                member.scale, member.zero_point = parameters


def _group_tensors(graph: Graph, statistics: Statistics) -> DisjointSet:
    """Group the tensors that must share parameters.

    A tensor with predetermined parameters is requantized before it is combined with another.
    """
    groups, predetermined = DisjointSet([graph.input]), {graph.input}
    for op in list(graph.ops):
        for tensor in filter_activations(op.outputs):
            groups.add(tensor)
        if op.opcode in _FIXED_PARAMETERS or _is_scalar_affine(op):
            predetermined.add(op.output)
        if op.opcode not in SCALE_PRESERVING_OPS:
            continue
        inputs = filter_activations(op.inputs)
        has_constant = any(x.dtype == "float32" and x.scalar for x in op.inputs)
        if len({groups[x] for x in inputs}) + has_constant > 1:
            for tensor in predetermined.intersection(inputs):
                requantized = tensor.create_like()
                graph.replace_op(op, Op("QUANTIZE", [tensor], [requantized]), op)
                op.inputs = [requantized if x is tensor else x for x in op.inputs]
                statistics.samples[requantized] = statistics.samples[tensor]
                statistics.ranges[requantized] = statistics.ranges[tensor]
                groups.add(requantized)
        operands = filter_activations([*op.inputs, *op.outputs])
        for tensor in operands:
            groups.merge(operands[0], tensor)
        if predetermined.intersection(operands):
            predetermined.update(operands)
    return groups


def _is_scalar_affine(op: Op) -> bool:
    """Return whether `op` scales or shifts by a scalar, which changes only the parameters."""
    if op.opcode not in ("MUL", "ADD", "SUB") or op.activation:
        return False
    scalar = op.inputs[1].scalar if filter_activations(op.inputs[:1]) else None
    return scalar is not None and (op.opcode != "MUL" or scalar > 0)


def _propagate_parameters(op: Op) -> Parameters | None:
    x, scalar = op.inputs[0], op.inputs[1].scalar
    if op.opcode == "MUL":
        return x.scale * scalar, x.zero_point
    zero_point = x.zero_point - round((scalar if op.opcode == "ADD" else -scalar) / x.scale)
    return (x.scale, zero_point) if -128 <= zero_point <= 127 else None


def _calibrate_group(graph: Graph, members: set[Tensor], statistics: Statistics) -> Parameters:
    """Choose parameters from the `members` that leave the group. The others only feed those."""
    consumers = [
        op for op in graph.ops if op.opcode not in SCALE_PRESERVING_OPS and members & {*op.inputs}
    ]
    consumed = [x for op in consumers if op.opcode != "SHAPE" for x in op.inputs if x in members]
    pooled = [
        op.inputs[0] for op in graph.ops if op.opcode in _AVERAGING_OPS and op.output in members
    ]
    outputs = list(dict.fromkeys([*consumed, *pooled, *members & {graph.output}]))
    bounds = [bound for tensor in outputs for bound in statistics.ranges[tensor]] or [0]
    if graph.output in members or not outputs:  # Clipping would tie the highest scores.
        return compute_parameters(_OUTPUT_HEADROOM * min(bounds), _OUTPUT_HEADROOM * max(bounds))

    threshold = min(map(_get_relu_threshold, consumers), default=-np.inf)
    samples = np.concatenate([statistics.samples[tensor] for tensor in outputs]).clip(threshold)
    feeds_root = any(_feeds_root(graph, tensor) for tensor in outputs)
    return search_parameters(
        samples[:: len(outputs)],
        max(min(bounds), threshold),
        max(bounds),
        (lambda x: np.sign(x) * np.sqrt(abs(x))) if feeds_root else np.asarray,
    )


def _get_relu_threshold(consumer: Op) -> float:
    """Return the input value below which a ReLU in `consumer` outputs zero."""
    if consumer.opcode in ("RELU", "RELU6"):
        return 0.0
    if consumer.opcode == "ADD" and consumer.has_relu and consumer.inputs[1].data is not None:
        return -float(consumer.inputs[1].data.max())
    return -np.inf


def _feeds_root(graph: Graph, tensor: Tensor) -> bool:
    """Return whether a root amplifies small values of `tensor` before any kernel mixes them."""
    reachable = {tensor}
    for op in graph.ops:
        if op.opcode not in _MIXING_OPS and reachable.intersection(op.inputs):
            if op.opcode == "TABLE" and op.options.is_root:
                return True
            reachable.update(op.outputs)
    return False
