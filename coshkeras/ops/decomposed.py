"""Convolutions whose kernels are weighted sums of Fourier-Bessel bases."""

import math
from collections.abc import Callable
from functools import lru_cache

import numpy as np
from keras import ops

from coshkeras.filters import fourier_bessel_bases
from coshkeras.ops.complex import to_block_matrix
from coshkeras.ops.convolution import (
    MIN_COST_RATIO,
    Window,
    convolve_builtin,
    convolve_by_dft,
    is_dft_cheaper,
)
from coshkeras.ops.dispatch import Target, apply_rule
from coshkeras.ops.layout import FeatureMaps
from coshkeras.ops.tensors import (
    Shape,
    Tensor,
    make_constant,
)

_MAX_MATRIX_PIXELS = 1024

get_bases = lru_cache(maxsize=32)(fourier_bessel_bases)


def expand_bases(coefficients: Tensor, size: int) -> Tensor:
    """Return the (size, size, in, out) kernel of (basis, in, out) `coefficients`."""
    bases = make_constant(get_bases(size, coefficients.shape[0]), coefficients)
    return ops.tensordot(bases, coefficients, 1)


def convolve_decomposed(
    images: Tensor, coefficients: Tensor, window: Window, complex_valued: bool
) -> FeatureMaps:
    """Convolve with the kernel of (basis, in, out) `coefficients`."""
    shapes = images.shape, coefficients.shape
    method = apply_rule(select_decomposed_method, *shapes, window, complex_valued)
    if complex_valued and method is not _convolve_bases_by_dft:  # The others take real weights.
        coefficients = to_block_matrix(coefficients)
    return method(images, coefficients, window)


def select_decomposed_method(
    shape: Shape,
    coefficients_shape: Shape,
    window: Window,
    complex_valued: bool,
    target: Target,
) -> Callable[[Tensor, Tensor, Window], FeatureMaps]:
    basis_count, _, output_width = coefficients_shape
    if target is not Target.KERAS:
        supports_depthwise = window.dilation == (1, 1) and len(set(window.strides)) == 1
        return _convolve_bases_depthwise if supports_depthwise else _convolve_expanded_bases
    if complex_valued and is_dft_cheaper(shape, output_width, window):
        return _convolve_bases_by_dft
    # Costs are multiply-adds per output pixel and input channel.
    pixel_count = shape[1] * shape[2]
    matrix_cost = basis_count * (pixel_count + output_width)
    is_cheaper = matrix_cost * MIN_COST_RATIO <= math.prod(window.size) * output_width
    use_matrix = is_cheaper and pixel_count <= _MAX_MATRIX_PIXELS
    return _convolve_bases_by_matrix if use_matrix else _convolve_expanded_bases


def _convolve_expanded_bases(images: Tensor, coefficients: Tensor, window: Window) -> FeatureMaps:
    return FeatureMaps(convolve_builtin(images, expand_bases(coefficients, window.size[0]), window))


def _convolve_bases_by_dft(images: Tensor, coefficients: Tensor, window: Window) -> FeatureMaps:
    return convolve_by_dft(images, expand_bases(coefficients, window.size[0]), window)


def _convolve_bases_by_matrix(images: Tensor, coefficients: Tensor, window: Window) -> FeatureMaps:
    _, height, width, _ = images.shape
    basis_count, input_width, output_width = coefficients.shape
    rows, columns = window.compute_output_size(height, width)
    x = ops.reshape(FeatureMaps(images).transpose_to("hwcn"), (height * width, -1))
    x = ops.matmul(make_constant(_build_bases_matrix(window, basis_count, height, width), x), x)
    x = ops.reshape(x, (rows * columns, basis_count * input_width, -1))  # (pixel, basis·in, batch)
    x = ops.matmul(ops.transpose(ops.reshape(coefficients, (-1, output_width))), x)
    return FeatureMaps(ops.reshape(x, (rows, columns, output_width, -1)), "hwcn")


@lru_cache(maxsize=32)
def _build_bases_matrix(window: Window, basis_count: int, height: int, width: int) -> np.ndarray:
    """Build the (output pixel·basis, input pixel) matrix that filters by every basis."""
    rows, columns = (
        np.add.outer(window.get_start_indices(axis, size), window.get_tap_offsets(axis))[..., None]
        == np.arange(size)
        for axis, size in enumerate((height, width))
    )
    bases = get_bases(window.size[0], basis_count)
    matrix = np.einsum("yih,xjw,ijb->yxbhw", rows * 1.0, columns * 1.0, bases, optimize=True)
    return matrix.reshape(-1, height * width).astype("float64", order="C")


def _convolve_bases_depthwise(images: Tensor, coefficients: Tensor, window: Window) -> FeatureMaps:
    """Use one op per basis, since LiteRT is ten times slower with a depth multiplier."""
    basis_count, input_width, output_width = coefficients.shape
    bases = np.repeat(get_bases(window.size[0], basis_count)[:, :, None], input_width, axis=2)
    geometry = window.strides, window.padding, "channels_last"
    filtered = [
        ops.depthwise_conv(images, make_constant(basis, images), *geometry)
        for basis in np.split(bases, basis_count, axis=3)
    ]
    pointwise = ops.reshape(coefficients, (1, 1, -1, output_width))
    return FeatureMaps(convolve_builtin(ops.concatenate(filtered, 3), pointwise, Window((1, 1))))
