"""The out-of-distribution score as integer ops, on the means of a model's feature maps.

Calibration would fit each range to in-distribution images, and so clip the very values that the
score must detect. These ops therefore get their quantization parameters here, with headroom.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from ai_edge_litert import schema_py_generated as schema

from coshkeras.export.flatbuffer import Graph, Op, Tensor, build_evaluator, build_reshape
from coshkeras.export.quantization.rounding import compute_parameters
from coshkeras.inference.out_of_distribution import MEAN_OFFSET, OutOfDistributionDetector

_VALID = schema.Padding.VALID
_COLUMN_HEADROOM, _MEAN_HEADROOM = 1.5, 2.5
# In the detector's whitened space, where the threshold is a distance of about 1.
_MAX_DEVIATION, _MAX_DISTANCE = 0.7, 2.5
_MATCHED_QUANTILE = 0.9


class NoveltyTarget(NamedTuple):
    """A detector without statistics, and its features of the calibration images, from Keras."""

    detector: OutOfDistributionDetector
    features: np.ndarray


class _OpWriter:
    """Inserts ops into a graph, in order, after a tensor's producer."""

    def __init__(self, graph: Graph, tensor: Tensor) -> None:
        self.graph, self.index = graph, graph.ops.index(graph.get_producer(tensor)) + 1

    def add_op(
        self,
        opcode: str,
        inputs: Sequence[Any],
        shape: Sequence[int],
        value_range: tuple[float, float],
        options: Any = None,
    ) -> Tensor:
        """Insert an op whose arrays are constants. `shape` is the output's, without the batch."""
        output = inputs[0].create_reshaped(*shape)
        output.scale, output.zero_point = compute_parameters(*value_range)
        operands = [x if isinstance(x, Tensor) else Tensor.from_data(x) for x in inputs]
        is_reshape = opcode == "RESHAPE"
        op = (
            build_reshape(inputs[0], output)
            if is_reshape
            else Op(opcode, operands, [output], options)
        )
        self.graph.ops.insert(self.index, op)
        self.index += 1
        return output

    def add_weighted_sum(
        self, x: Tensor, axis: int, gains: np.ndarray, offsets: np.ndarray
    ) -> Tensor:
        """Insert `gains` · (the mean along a spatial `axis`) + `offsets`, clipped to 0..1."""
        window, shape = [1, 1, 1, 1], list(x.shape)
        window[axis], shape[axis] = shape[axis], 1
        kernel = np.ones(window) * gains / window[axis]
        options = schema.DepthwiseConv2DOptionsT(_VALID, 1, 1, 1)
        return self.add_op("DEPTHWISE_CONV_2D", [x, kernel, offsets], shape[1:], (0, 1), options)


def add_novelty_output(
    graph: Graph, maps: Sequence[Tensor], target: NoveltyTarget, images: np.ndarray
) -> None:
    """Add the score of `target` to a float graph, as its second output.

    Args:
        graph: The graph, after its channels have been equalized.
        maps: The tensors of the detector's layers, in order.
        target: The detector, with its features of `images`.
        images: The calibration images.
    """
    detector, true_means = target.detector, target.features**2 - MEAN_OFFSET
    ranges = _MEAN_HEADROOM * (true_means.max(axis=0) + MEAN_OFFSET)
    boundaries = np.cumsum([x.shape[3] for x in maps])[:-1]
    evaluate_maps = build_evaluator(graph, maps)
    columns = zip(
        *([x[0].mean(axis=0) for x in evaluate_maps(image[None])] for image in images), strict=True
    )
    parts = []
    for x, column_means, means, mean_ranges in zip(
        maps,
        map(np.array, columns),  # (image, column, channel)
        np.split(true_means, boundaries, axis=1),
        np.split(ranges, boundaries),
        strict=True,
    ):
        # Equalization has scaled each channel. A mean in two steps keeps the kernels small.
        gains = (column_means.mean(axis=1).clip(0).sum(axis=0) + 1e-4) / (
            means.sum(axis=0).clip(0) + 1e-4
        )
        column_ranges = (
            _COLUMN_HEADROOM * column_means.max(axis=(0, 1)).clip(0) + gains * mean_ranges
        )
        writer = _OpWriter(graph, x)
        y = writer.add_weighted_sum(x, 1, 1 / column_ranges, 0 * gains)
        scales = column_ranges / gains / mean_ranges
        parts.append(writer.add_weighted_sum(y, 2, scales, MEAN_OFFSET / mean_ranges))
    graph.extra_outputs = [_add_distance(writer, parts, ranges, detector)]


def _add_distance(
    writer: _OpWriter,
    parts: Sequence[Tensor],
    ranges: np.ndarray,
    detector: OutOfDistributionDetector,
) -> Tensor:
    """Add the distance to the nearest class, from `parts` that hold (mean + offset) / `ranges`."""
    (class_count, size), add_op = detector.centres.shape, writer.add_op
    assert detector.radii is not None
    pointwise, x = schema.Conv2DOptionsT(_VALID, 1, 1), parts[0]
    if len(parts) > 1:
        x = add_op("CONCATENATION", parts, (1, 1, size), (0, 1), schema.ConcatenationOptionsT(3))
    x = add_op("SQRT", [x], (1, 1, size), (0, 1))
    kernel = (detector.whitening.T * np.sqrt(ranges))[:, None, None]  # (output, 1, 1, input)
    limit, bias = abs(detector.centres).max() + _MAX_DEVIATION, -detector.mean @ detector.whitening
    x = add_op("CONV_2D", [x, kernel, bias], (1, 1, size), (-limit, limit), pointwise)
    centres, squares = detector.centres[None, None], (0, _MAX_DEVIATION**2)
    x = add_op("SQUARED_DIFFERENCE", [x, centres], (1, class_count, size), squares)
    # The squared distances are negated, since there is no integer pool for a minimum.
    negated, shape = (-(_MAX_DISTANCE**2), 0), (1, class_count, 1)
    x = add_op("CONV_2D", [x, -np.ones((1, 1, 1, size)), np.zeros(1)], shape, negated, pointwise)
    x = add_op(
        "MUL", [x, detector.radii.reshape(1, *shape) ** -2], shape, negated, schema.MulOptionsT()
    )
    pool = schema.Pool2DOptionsT(_VALID, 1, 1, class_count, 1)
    x = add_op("RESHAPE", [add_op("MAX_POOL_2D", [x], (1, 1, 1), negated, pool)], (1,), negated)
    x = add_op("MUL", [x, np.array(-1)], (1,), (0, _MAX_DISTANCE**2), schema.MulOptionsT())
    return add_op("SQRT", [x], (1,), (0, _MAX_DISTANCE))


def match_novelty_scale(graph: Graph, target: NoveltyTarget, images: np.ndarray) -> None:
    """Rescale the quantized score, so that rounding noise does not raise the false positives."""
    (output,), evaluate_score = graph.extra_outputs, build_evaluator(graph, graph.extra_outputs)
    steps = np.ravel([evaluate_score(image[None] - 128.0) for image in images]) - float(
        output.zero_point
    )
    expected = target.detector.score_features(target.features)
    scale = np.quantile(expected, _MATCHED_QUANTILE) / max(np.quantile(steps, _MATCHED_QUANTILE), 1)
    output.scale = graph.get_producer(output).inputs[0].scale = float(scale)  # The table's too.
