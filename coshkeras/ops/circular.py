"""Circular convolution of real images with complex filters as large as the image.

No method uses XLA's FFT. On a CPU it runs on a thread of XLA's pool and then waits for that pool,
so as many concurrent FFTs as there are threads deadlock.
"""

import math
import operator
from collections.abc import Callable
from functools import lru_cache, reduce
from typing import Any, NamedTuple

import keras
import numpy as np
from keras import ops

from coshkeras.filters.matrices import build_complex_dft, build_real_dft
from coshkeras.filters.shearlets import Support
from coshkeras.ops.complex import split_parts
from coshkeras.ops.dispatch import Target, apply_rule
from coshkeras.ops.layout import FeatureMaps
from coshkeras.ops.tensors import (
    Shape,
    Tensor,
    get_dtype,
    is_compiled_by_xla,
    make_constant,
    promote_to_float32,
)

_MAX_DIRECT_TAPS = 80 * 80
_MAX_CIRCULANT_SIDE = 80
_MAX_FIXED_CIRCULANT_SIDE = 56  # For a fixed response, under XLA.
# (one factor's part, the product's, the other factor's)
_COMPLEX_PRODUCT = np.array([[[1, 0], [0, 1]], [[0, -1], [1, 0]]])

KernelBuilder = Callable[[Tensor], Tensor]


class FilterRegion(NamedTuple):
    """Describes the outputs that `convolve_circular` computes, and the support of its filter.

    Attributes:
        rows: The values of y to compute.
        columns: The values of x to compute.
        support: The values of i and of j outside which the response is zero.
        pool_width: If above 1, the caller will pool this many columns, and can take maps
            with a p axis.
    """

    rows: range
    columns: range
    support: Support
    pool_width: int = 1

    @property
    def slices(self) -> tuple[slice, ...]:
        return tuple(slice(span.start, span.stop, span.step) for span in (self.rows, self.columns))


Method = Callable[[Tensor, Tensor, FilterRegion, Tensor | None], FeatureMaps]


def convolve_circular(
    images: Tensor, response: Tensor, region: FilterRegion, bias: Tensor | None = None
) -> FeatureMaps:
    """Compute out[n, y, x, f] = Σ images[n, y - i, x - j, c] · response[i, j, c, f] + bias[f].

    Indices wrap around. Every method gives the same result.

    Args:
        images: (batch, height, width, channels), real.
        response: (height, width, channels, 2·filters), the complex impulse response, as a tensor
            or, if it is fixed, as a NumPy array.
        region: The outputs to compute.
        bias: (2·filters,), if any.
    """
    is_fixed = isinstance(response, np.ndarray)
    method = apply_rule(
        select_circular_method, response.shape, region, is_fixed, is_compiled_by_xla(images)
    )
    return method(images, response, region, bias)


def select_circular_method(
    response_shape: Shape, region: FilterRegion, is_fixed: bool, is_xla: bool, target: Target
) -> Method:
    if target is Target.INT8 and math.prod(map(len, region.support)) <= _MAX_DIRECT_TAPS:
        return _convolve_directly
    if target is not Target.KERAS:
        return _convolve_by_dft_matrices
    max_side = _MAX_CIRCULANT_SIDE
    # On TensorFlow without XLA, matrix products use several cores better than FFTs do.
    if is_fixed and is_xla:
        max_side = _MAX_FIXED_CIRCULANT_SIDE
    elif is_fixed and keras.backend.backend() == "torch":
        max_side = 0
    if region.pool_width > 1 and max(response_shape[:2]) <= max_side:
        return _convolve_by_circulants
    return _convolve_by_dft_matrices if is_xla else _convolve_by_fft


def _convolve_by_circulants(
    images: Tensor, response: Tensor, region: FilterRegion, bias: Tensor | None
) -> FeatureMaps:
    """Apply a real DFT along the height, which leaves one small circulant product per frequency.

    The columns of a pooling window form the p axis, so pooling adds contiguous slices.
    """
    rows, columns, _, tile_width = region
    height, _, _, filters = response.shape
    analysis, _, synthesis = build_real_dft(height)
    indices = _compute_circulant_indices(response.shape, columns, tile_width)
    # A term is (part, channel, column). A tile is `tile_width` adjacent output columns.
    bin_count, (term_count, tile_count) = len(analysis), indices.shape

    spectrum = _contract_first_axis(analysis, FeatureMaps(images).transpose_to("hcwn"))
    spectrum = ops.reshape(spectrum, (bin_count, term_count, -1))
    kernel = make_constant(
        _get_kernel(_build_circulant_kernel, response, columns.step, tile_width), images
    )

    if bias is not None:
        # As one more term, always 1, the bias and its gradient need no pass over the output.
        spectrum = ops.concatenate([spectrum, ops.ones_like(spectrum[:, :1])], axis=1)
        indices = np.pad(indices, ((0, 1), (0, 0)), constant_values=term_count)
        ones_spectrum = make_constant(analysis.sum(-1, keepdims=True).round(), images)
        offset = ones_spectrum * ops.tile(bias, [tile_width])
        kernel = ops.concatenate([kernel, ops.reshape(offset, (bin_count, -1, 1))], axis=2)

    circulant = ops.take(spectrum, indices, axis=1)  # (bin, term, tile, batch)
    filtered = ops.matmul(kernel, ops.reshape(circulant, (bin_count, len(indices), -1)))
    inverse = synthesis[np.array(rows)].reshape(len(rows), -1)  # (row, bin·part)
    outputs = _contract_first_axis(inverse, ops.reshape(filtered, (inverse.shape[1], -1)))
    return FeatureMaps(
        ops.reshape(outputs, (len(rows), tile_width, filters, tile_count, -1)), "hpcwn"
    )


def _compute_circulant_indices(
    response_shape: Shape, columns: range, tile_width: int
) -> np.ndarray:
    """Return the index into an image's spectrum for each (filter term, tile).

    A tile's other columns are its first one under shifted filters, so they need no indices.
    """
    _, width, channels, _ = response_shape
    tile_starts = np.array(columns[: len(columns) - tile_width + 1 : tile_width])
    shifts = (tile_starts - np.arange(width)[:, None]) % width
    indices = np.arange(0, 2 * channels * width, width)[:, None, None] + shifts
    return np.reshape(indices, (-1, len(tile_starts)))


def _get_kernel(builder: KernelBuilder, response: Tensor, step: int, tile_width: int) -> Tensor:
    """Apply `builder` to the tiled response. The result for a fixed response is cached."""
    if isinstance(response, np.ndarray):
        return _build_fixed_kernel(
            builder, response.tobytes(), response.dtype, response.shape, step, tile_width
        )
    return builder(_tile_response(response, step, tile_width))


@lru_cache(maxsize=4)
def _build_fixed_kernel(
    builder: KernelBuilder, values: bytes, dtype: np.dtype, shape: Shape, step: int, tile_width: int
) -> Tensor:
    return builder(_tile_response(np.frombuffer(values, dtype).reshape(shape), step, tile_width))


def _tile_response(response: Tensor, step: int, tile_width: int) -> Tensor:
    """Concatenate shifted copies of `response`. The last axis becomes (column in tile, filter)."""
    xp = _get_array_module(response)
    return xp.concatenate(
        [xp.roll(response, -index * step, axis=1) for index in range(tile_width)], -1
    )


def _build_circulant_kernel(response: Tensor) -> Tensor:
    """Build the left operand of the circulant product: (bin, out·filter, term)."""
    xp, (height, width, channels, filters) = _get_array_module(response), response.shape
    kernel = _contract_first_axis(build_real_dft(height)[1], xp.transpose(response, (0, 3, 2, 1)))
    kernel = xp.reshape(kernel, (-1, 2, filters, channels * width))  # (bin·out, in, filter, c·w)
    return xp.reshape(xp.transpose(kernel, (0, 2, 1, 3)), (-1, 2 * filters, 2 * channels * width))


def _contract_first_axis(matrix: np.ndarray, x: Tensor) -> Tensor:
    """Contract the last axis of `matrix` with the first of `x`, flattening the others."""
    xp, matrix = _get_array_module(x), matrix.reshape(-1, matrix.shape[-1])
    left = matrix if xp is np else make_constant(matrix, x)
    return xp.matmul(left, x if len(x.shape) == 2 else xp.reshape(x, (matrix.shape[1], -1)))


def _get_array_module(x: Tensor) -> Any:
    """Return NumPy for an array, so that a fixed response is transformed at trace time."""
    return np if isinstance(x, np.ndarray) else ops


class _NativeFFT(NamedTuple):
    """Holds the backend's complex-dtype functions, which avoid the copies that `ops.fft2` makes."""

    join: Callable[[Tensor, Tensor], Tensor]
    split: Callable[[Tensor], list[Tensor]]
    forward: Callable[[Tensor], Tensor]
    inverse: Callable[[Tensor], Tensor]


def _get_native_fft() -> _NativeFFT:
    if keras.backend.backend() == "tensorflow":
        import tensorflow as tf

        transforms = tf.signal.fft2d, tf.signal.ifft2d
        return _NativeFFT(tf.complex, lambda z: [tf.math.real(z), tf.math.imag(z)], *transforms)
    if keras.backend.backend() == "torch":
        from torch import complex as join
        from torch import fft
    else:
        from jax.lax import complex as join
        from jax.numpy import fft
    return _NativeFFT(join, lambda z: [z.real, z.imag], fft.fft2, fft.ifft2)


def _convolve_by_fft(
    images: Tensor, response: Tensor, region: FilterRegion, bias: Tensor | None
) -> FeatureMaps:
    fft = _get_native_fft()
    pixels = promote_to_float32(FeatureMaps(images).transpose_to("cnhw"))[:, :, None]
    kernel = make_constant(_get_kernel(_compute_spectrum, response, 1, 1), pixels)
    spectrum = fft.join(*split_parts(kernel, axis=1))
    spectra = fft.forward(fft.join(pixels, ops.zeros_like(pixels)))  # (c, n, 1, h, w)
    product = reduce(operator.add, (spectra[c] * spectrum[c] for c in range(images.shape[3])))
    outputs = ops.concatenate(fft.split(fft.inverse(product)[(..., *region.slices)]), axis=1)
    return FeatureMaps(ops.cast(outputs, get_dtype(images)), "nchw").add_bias(bias)


def _compute_spectrum(response: Tensor) -> Tensor:
    """Return the spectrum of `response`: (c, part·filter, h, w)."""
    xp = _get_array_module(response)
    real, imag = xp.split(xp.transpose(response, (2, 3, 0, 1)), 2, axis=1)
    if xp is np:
        spectrum = np.fft.fft2(real + 1j * imag)
        return np.concatenate([spectrum.real, spectrum.imag], axis=1).astype(
            response.dtype, order="C"
        )
    return ops.concatenate(ops.fft2((promote_to_float32(real), promote_to_float32(imag))), axis=1)


def _convolve_by_dft_matrices(
    images: Tensor, response: Tensor, region: FilterRegion, bias: Tensor | None
) -> FeatureMaps:
    """Apply a real DFT along each axis as matrix products, with the batch outermost throughout.

    It stores about as many numbers as the response has. A pair of frequencies (fh, fw) holds
    four of them: a part p along the height, times a part q along the width.
    """
    height, width, channels, filters = response.shape
    row_dft, row_inverse = _build_half_dft(height)
    column_dft, column_inverse = _build_half_dft(width)
    fh, fw = len(row_dft) // 2, len(column_dft) // 2
    rows, columns = len(region.rows), len(region.columns)

    def compute_spectra(x: Tensor) -> Tensor:
        """Map (plane, h, w) to (plane·fh·fw, q·p). A left constant crashes LiteRT's converter."""
        xp = _get_array_module(x)
        for matrix, other_size in (column_dft, height), (row_dft, 2 * fw):
            right = matrix.T if xp is np else make_constant(matrix.T, x)
            x = xp.matmul(xp.reshape(x, (-1, len(matrix.T))), right)
            x = xp.swapaxes(xp.reshape(x, (-1, other_size, len(matrix))), 1, 2)
        return xp.reshape(xp.swapaxes(xp.reshape(x, (-1, 2, 2 * fw)), 1, 2), (-1, 4))

    xp = _get_array_module(response)
    kernel = compute_spectra(xp.reshape(xp.transpose(response, (2, 3, 0, 1)), (-1, height, width)))
    kernel = xp.transpose(xp.reshape(kernel, (channels, filters, fh * fw, 4)), (2, 3, 0, 1))
    kernel = make_constant(xp.reshape(kernel, (fh * fw, 4 * channels, filters)), images)

    x = compute_spectra(ops.reshape(FeatureMaps(images).transpose_to("nchw"), (-1, height, width)))
    # Each four numbers become the 4x4 matrix that multiplies by them: (n, fh·fw, out, in·c).
    x = ops.matmul(x, make_constant(np.kron(_COMPLEX_PRODUCT, _COMPLEX_PRODUCT).reshape(4, 16), x))
    x = ops.swapaxes(ops.reshape(x, (-1, channels, fh * fw * 16)), 1, 2)
    x = ops.matmul(ops.reshape(x, (-1, fh * fw, 4, 4 * channels)), kernel)
    x = ops.reshape(x, (-1, 2 * fw, 2 * filters))  # (n·fh, fw·q, p·filter)
    x = ops.matmul(make_constant(column_inverse[np.array(region.columns)], x), x)
    x = ops.swapaxes(ops.reshape(x, (-1, columns, 2, filters)), 1, 2)
    x = ops.reshape(x, (-1, 2 * fh, columns * filters))  # (n, fh·p, w·filter)
    x = ops.matmul(make_constant(row_inverse[np.array(region.rows)], x), x)
    return FeatureMaps(ops.reshape(x, (-1, rows, columns, filters))).add_bias(bias)


def _build_half_dft(length: int) -> tuple[np.ndarray, np.ndarray]:
    """Build the (frequency·part, sample) DFT of a real signal's half spectrum, and its inverse."""
    half = np.arange(length // 2 + 1)
    analysis = build_complex_dft(length, tuple(range(length)), -1)[half, :, 0].reshape(-1, length)
    multiplicity = np.where(2 * half % length == 0, 1, 2).repeat(2)
    return analysis, analysis.T * multiplicity / length


def _convolve_directly(
    images: Tensor, response: Tensor, region: FilterRegion, bias: Tensor | None
) -> FeatureMaps:
    """Use one built-in convolution: far more arithmetic, but no intermediate is quantized.

    A window's columns become channels, since integer kernels take channels eight at a time.
    """
    height, width, channels, filters = response.shape
    row_offsets, column_offsets = (np.array(offsets[::-1]) for offsets in region.support)
    columns = np.subtract.outer(region.columns, column_offsets).ravel() % width
    rows = (
        np.arange(region.rows[0] - row_offsets[0], region.rows[-1] - row_offsets[-1] + 1) % height
    )
    x = ops.take(images, columns, axis=2)
    x = ops.reshape(x, (-1, height, len(region.columns), len(column_offsets) * channels))
    kernel = ops.take(
        ops.take(make_constant(response, x), row_offsets % height, 0), column_offsets % width, 1
    )
    kernel = ops.reshape(kernel, (len(row_offsets), 1, -1, filters))
    x = ops.conv(ops.take(x, rows, axis=1), kernel, (region.rows.step, 1), "valid", "channels_last")
    return FeatureMaps(x).add_bias(bias)
