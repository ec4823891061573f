"""One level of the two-dimensional wavelet transform, its inverse, and WavPool's pooling."""

from collections.abc import Callable, Sequence
from functools import reduce

import keras
import numpy as np
from keras import ops

from coshkeras.filters.matrices import build_wavelet_analysis, build_wavelet_synthesis
from coshkeras.ops.dispatch import Target, apply_rule
from coshkeras.ops.layout import transform_axes
from coshkeras.ops.tensors import Tensor, is_compiled_by_xla, make_constant


def decompose_haar_level(images: Tensor) -> tuple[Tensor, Tensor]:
    """Apply `decompose_level` for the Haar wavelet, which needs only sums and differences."""
    if images.shape[1] % 2:
        images = ops.concatenate([images, images[:, -1:]], axis=1)
    if images.shape[2] % 2:
        images = ops.concatenate([images, images[:, :, -1:]], axis=2)
    return apply_rule(select_haar_method)(images)


def select_haar_method(target: Target) -> Callable[[Tensor], tuple[Tensor, Tensor]]:
    return _decompose_by_convolution if target is Target.INT8 else _decompose_by_slices


def _decompose_by_convolution(images: Tensor) -> tuple[Tensor, Tensor]:
    """Convolve, which rounds once in int8 and gives the details their own quantization range."""
    signs = np.array([[1, 1, 1, 1], [1, 1, -1, -1], [1, -1, 1, -1], [1, -1, -1, 1]]) / 2
    channels = images.shape[3]
    kernel = np.kron(signs, np.eye(channels)).reshape(2, 2, channels, -1)
    approximation, details = (
        ops.conv(images, make_constant(weights, images), 2, "valid", "channels_last")
        for weights in np.split(kernel, [channels], axis=3)
    )
    return approximation, details


def _decompose_by_slices(images: Tensor) -> tuple[Tensor, Tensor]:
    a, b, c, d = (images[:, row::2, column::2] for row in (0, 1) for column in (0, 1))
    top, bottom, top_difference, bottom_difference = a + b, c + d, a - b, c - d
    bands = top - bottom, top_difference + bottom_difference, top_difference - bottom_difference
    return (top + bottom) * 0.5, ops.concatenate([band * 0.5 for band in bands], axis=3)


def decompose_level(images: Tensor, wavelet: str, mode: str) -> tuple[Tensor, Tensor]:
    """Return `pywt.dwt2` of (n, h, w, c) `images`: cA, and cH, cV, cD as channels."""
    _, height, width, channels = images.shape
    rows, columns = (build_wavelet_analysis(length, wavelet, mode) for length in (height, width))
    size = len(rows) // 2, len(columns) // 2
    bands = transform_axes(images, rows, columns)
    # TFLite Micro slices at most four axes: (n·h, band, w, band·c).
    bands = ops.reshape(bands, (-1, 2, size[1], 2 * channels))
    approximation, *details = (
        ops.reshape(
            bands[:, row_band, :, column_offset : column_offset + channels], (-1, *size, channels)
        )
        for column_offset in (0, channels)
        for row_band in (0, 1)
    )
    return approximation, ops.concatenate(details, axis=-1)


def reconstruct_level(
    approximation: Tensor, details: Tensor, size: Sequence[int], wavelet: str, mode: str
) -> Tensor:
    """Invert `decompose_level`, for images of this `size`."""
    _, height, width, channels = approximation.shape
    bands = ops.concatenate([approximation, details], axis=-1)
    bands = ops.reshape(bands, (-1, 2 * width, 2, channels))  # (n·h, w·band, band, c)
    bands = ops.reshape(ops.swapaxes(bands, 1, 2), (-1, 2 * height, 2 * width, channels))
    rows, columns = (build_wavelet_synthesis(length, wavelet, mode) for length in size)
    return transform_axes(bands, rows, columns)


def compute_pooled_length(length: int, size: int, stride: int) -> int:
    """Return the number of windows. A window longer than the axis is clamped to it."""
    return max(length - size, 0) // stride + 1


def pool_levels(
    levels: Sequence[Tensor], size: Sequence[int], strides: Sequence[int], mode: str
) -> Tensor:
    """Pad (n, 3, units) `levels` at the front, and pool them to (n, units, orientation, level)."""
    return apply_rule(select_pooling_method, keras.backend.backend())(levels, size, strides, mode)


def select_pooling_method(backend: str, target: Target) -> Callable[..., Tensor]:
    return _pool_builtin if backend == "torch" and target is Target.KERAS else _pool_each_axis


def _pool_builtin(
    levels: Sequence[Tensor], size: Sequence[int], strides: Sequence[int], mode: str
) -> Tensor:
    """Use one built-in op, with the batch as channels. Gradients of slices are slow on PyTorch."""
    max_units = max(level.shape[-1] for level in levels)
    padded = [ops.transpose(_pad_front(level, max_units), (2, 1, 0)) for level in levels]
    block = ops.stack(padded, axis=2)[None]  # (1, unit, orientation, level, n)
    window = tuple(map(min, size, block.shape[1:4], strict=True))
    pool = ops.max_pool if mode == "max" else ops.average_pool
    return ops.transpose(pool(block, window, strides, "valid", "channels_last")[0], (3, 0, 1, 2))


def _pool_each_axis(
    levels: Sequence[Tensor], size: Sequence[int], strides: Sequence[int], mode: str
) -> Tensor:
    """Pool one axis at a time, since the maximum and the mean are separable.

    The orientations go first and the levels are pooled as a list, so that nothing is padded or
    stacked until it is small.
    """
    combine: Callable[[Sequence[Tensor]], Tensor] = (
        _reduce_maximum if mode == "max" else _reduce_mean
    )

    def pool_axis(x: Tensor, axis: int, window_axis: int) -> Tensor:
        """Pool `axis` of `x`, by `size[window_axis]` and `strides[window_axis]`."""
        length, stride = x.shape[axis], strides[window_axis]
        if size[window_axis] >= length and mode == "max" and is_compiled_by_xla(x):
            # XLA saves a reduction's result, but would recompute the slices for each gradient.
            return ops.max(x, axis, keepdims=True)
        span = (compute_pooled_length(length, size[window_axis], stride) - 1) * stride + 1
        windows = (slice(i, i + span, stride) for i in range(min(size[window_axis], length)))
        return combine([x[(slice(None),) * axis + (window,)] for window in windows])

    max_units = max(level.shape[-1] for level in levels)
    levels = [_pad_front(pool_axis(ops.transpose(x, (1, 0, 2)), 0, 1), max_units) for x in levels]
    starts = range(
        0, compute_pooled_length(len(levels), size[2], strides[2]) * strides[2], strides[2]
    )
    block = ops.stack([combine(levels[start : start + size[2]]) for start in starts])
    return ops.transpose(pool_axis(block, 3, 0), (2, 3, 1, 0))  # from (level, orientation, n, unit)


def _pad_front(x: Tensor, width: int) -> Tensor:
    # On PyTorch, `ops.pad` takes longer than the pooling.
    *leading, units = ops.shape(x)
    zeros = [ops.zeros((*leading, width - units), x.dtype)] if units < width else []
    return ops.concatenate([*zeros, x], axis=-1)


def _reduce_maximum(items: Sequence[Tensor]) -> Tensor:
    return reduce(ops.maximum, items)


def _reduce_mean(items: Sequence[Tensor]) -> Tensor:
    return reduce(ops.add, items) * (1 / len(items))
