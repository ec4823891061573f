"""Feature maps with named axes, and ops that depend on the order of the axes."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from keras import ops

from coshkeras.filters.matrices import compute_area_weights, split_banded_matrix
from coshkeras.ops.dispatch import Target, apply_rule
from coshkeras.ops.tensors import Tensor, is_compiled_by_xla, make_constant

# A larger banded matrix is applied in blocks, so that the cost stays linear.
_MAX_DENSE_LENGTH = 96
_BLOCK_ROWS = 16
_MAX_BATCH_FIRST_SIDE = 256


class FeatureMaps(NamedTuple):
    """Holds a batch of feature maps. `axes` names their axes: a permutation of n, h, w and c.

    With the batch innermost, a linear map along any other axis is a plain matrix product.
    Ops return their result in the order in which they computed it, so that the activation
    and the pooling can reduce it before any transpose. Maps that are about to be
    pooled may have one more axis, p, for the columns within each window.
    """

    values: Tensor
    axes: str = "nhwc"

    @classmethod
    def from_tensor(cls, values: Tensor) -> FeatureMaps:
        """Wrap channels-last signals, images or volumes."""
        return cls(values, f"n{'dhw'[5 - len(values.shape) :]}c")

    @property
    def keras_axes(self) -> str:
        return "".join(axis for axis in "ndhwc" if axis in self.axes)

    def to_tensor(self) -> Tensor:
        """Return the values in channels-last order."""
        return self.transpose_to(self.keras_axes)

    def get_size(self, axis: str) -> int:
        """Return the length of `axis`, or -1 for the batch, which may be dynamic."""
        return -1 if axis == "n" else int(self.values.shape[self.axes.index(axis)])

    def transpose_to(self, axes: str) -> Tensor:
        if axes == self.axes:
            return self.values
        return ops.transpose(self.values, [self.axes.index(axis) for axis in axes])

    def add_bias(self, bias: Tensor | None) -> FeatureMaps:
        if bias is None:
            return self
        bias = ops.reshape(bias, [-1 if axis == "c" else 1 for axis in self.axes])
        return FeatureMaps(self.values + bias, self.axes)

    def apply_average_pool(self, pool_size: tuple[int, ...]) -> FeatureMaps:
        """Average over non-overlapping windows, dropping any remainder."""
        if math.prod(pool_size) == 1:
            return self
        if self.axes == self.keras_axes:
            return FeatureMaps.from_tensor(
                ops.average_pool(self.values, pool_size, pool_size, "valid", "channels_last")
            )
        maps = self._split_axis("h", "q", pool_size[0])
        if "p" in maps.axes:
            maps = maps._sum_axes("qp")
        else:
            maps = maps._sum_axes("q")._split_axis("w", "p", pool_size[1])._sum_axes("p")
        return FeatureMaps(maps.values * (1 / math.prod(pool_size)), maps.axes)

    def _split_axis(self, axis: str, inner: str, window_size: int) -> FeatureMaps:
        """Split `axis` into windows of `window_size`, indexed within by the new axis `inner`."""
        index, count = self.axes.index(axis), self.get_size(axis) // window_size
        values = self.values
        if self.get_size(axis) % window_size:
            values = values[(slice(None),) * index + (slice(count * window_size),)]
        shape = [self.get_size(name) for name in self.axes]
        windows = ops.reshape(values, [*shape[:index], count, window_size, *shape[index + 1 :]])
        return FeatureMaps(windows, self.axes.replace(axis, axis + inner))

    def _sum_axes(self, axes: str) -> FeatureMaps:
        """Sum over adjacent `axes`.

        Adding slices is twice as fast as a reduction on a CPU, on every backend. XLA
        vectorizes the additions only if the axes after these are merged.
        """
        before, after = ([*map(self.get_size, part)] for part in self.axes.split(axes))
        count = math.prod(map(self.get_size, axes))
        outer, inner = (-1 if -1 in sizes else math.prod(sizes) for sizes in (before, after))
        slices = ops.reshape(self.values, (outer, count, inner))
        first, *others = ops.unstack(slices, count, axis=1)
        return FeatureMaps(
            ops.reshape(sum(others, first), before + after), self.axes.replace(axes, "")
        )


def transform_axes(images: Tensor, row_matrix: np.ndarray, column_matrix: np.ndarray) -> Tensor:
    """Apply a constant matrix along each spatial axis of (n, h, w, c) `images`."""
    method = apply_rule(select_axes_method, max(images.shape[1:3]))
    return method(FeatureMaps(images), row_matrix, column_matrix).to_tensor()


def select_axes_method(
    longest_side: int, target: Target
) -> Callable[[FeatureMaps, np.ndarray, np.ndarray], FeatureMaps]:
    use_banded = target is Target.KERAS and longest_side > _MAX_BATCH_FIRST_SIDE
    return _transform_batch_last if use_banded else _transform_batch_first


def _transform_batch_first(
    maps: FeatureMaps, row_matrix: np.ndarray, column_matrix: np.ndarray
) -> FeatureMaps:
    """Keep the data on the left. LiteRT's converter crashes on constant @ dynamic-width data."""
    for matrix, axes in ((row_matrix, "nwch"), (column_matrix, "nhcw")):
        flat = ops.reshape(maps.transpose_to(axes), (-1, matrix.shape[1]))
        flat = ops.matmul(flat, make_constant(matrix.T, flat))
        maps = FeatureMaps(ops.reshape(flat, (*map(maps.get_size, axes[:3]), len(matrix))), axes)
    return maps


def _transform_batch_last(
    maps: FeatureMaps, row_matrix: np.ndarray, column_matrix: np.ndarray
) -> FeatureMaps:
    for matrix, axes in ((row_matrix, "hwcn"), (column_matrix, "whcn")):
        flat = _multiply_banded(matrix, ops.reshape(maps.transpose_to(axes), (matrix.shape[1], -1)))
        maps = FeatureMaps(ops.reshape(flat, (len(matrix), *map(maps.get_size, axes[1:]))), axes)
    return maps


def _multiply_banded(matrix: np.ndarray, x: Tensor) -> Tensor:
    if min(matrix.shape) <= _MAX_DENSE_LENGTH or 2 * np.count_nonzero(matrix) > matrix.size:
        return ops.matmul(make_constant(matrix, x), x)
    blocks, columns = split_banded_matrix(matrix, _BLOCK_ROWS)
    # (block, row, rest)
    products = ops.matmul(make_constant(blocks, x), ops.take(x, columns, axis=0))
    return ops.reshape(products, (len(blocks) * _BLOCK_ROWS, -1))[: len(matrix)]


def resize_by_area(images: Tensor, height: int, width: int) -> Tensor:
    """Resize by averaging the area that each output pixel covers."""
    matrices = map(compute_area_weights, images.shape[1:3], (height, width), strict=True)
    return transform_axes(images, *matrices)


def compute_max_abs(images: Tensor) -> Tensor:
    """Return each image's maximum magnitude. XLA reduces one long axis fastest."""
    pixels = ops.reshape(images, (ops.shape(images)[0], -1))
    if is_compiled_by_xla(pixels):  # XLA does not vectorize a reduction fused with `abs`.
        return ops.maximum(ops.max(pixels, axis=1), -ops.min(pixels, axis=1))
    return ops.max(ops.abs(pixels), axis=1)


def fold_channels(images: Tensor, channels: int) -> Tensor:
    """Move the channels into the batch: (n, h, w, k·c) -> (n·c, h, w, k)."""
    _, height, width, total_channels = images.shape
    pixels = ops.reshape(images, (-1, height * width * total_channels // channels, channels))
    return ops.reshape(ops.swapaxes(pixels, 1, 2), (-1, height, width, total_channels // channels))


def unfold_channels(planes: Tensor, channels: int, filters: int = 1) -> Tensor:
    """Move the channels out of the batch: (n·c, h, w, k·filters) -> (n, h, w, k·c·filters)."""
    _, height, width, plane_channels = planes.shape
    pixels = ops.reshape(
        planes, (-1, channels, height * width * plane_channels // filters, filters)
    )
    return ops.reshape(ops.swapaxes(pixels, 1, 2), (-1, height, width, plane_channels * channels))
