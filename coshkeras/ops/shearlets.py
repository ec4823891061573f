"""The shearlet transform, alone and fused with the convolution that follows it."""

import math
from collections.abc import Callable
from functools import lru_cache
from typing import NamedTuple

import numpy as np
from keras import ops

from coshkeras.filters import ShearletBank
from coshkeras.filters.shearlets import Support, crop_response, get_centered_offsets
from coshkeras.ops.circular import FilterRegion, convolve_circular
from coshkeras.ops.complex import from_complex, to_block_matrix, to_complex
from coshkeras.ops.convolution import Window, convolve_builtin
from coshkeras.ops.decomposed import get_bases
from coshkeras.ops.dispatch import Target, apply_rule
from coshkeras.ops.layout import FeatureMaps, fold_channels, unfold_channels
from coshkeras.ops.tensors import Tensor, make_constant

# A spectrum exceeds the range of int8, so integer files convolve with filters cropped to the first
# of these sizes that meets the error bound. The modulus and root after a strip amplify its error.
_SQUARE_SIDES, _MAX_SQUARE_ERROR = (20, 28, 44), 0.025
_STRIP_WIDTHS, _MAX_STRIP_ERROR = (8, 16, 24), 0.01
_MAX_BASIS_RESPONSE_SIZE = 2**20


class _Filters(NamedTuple):
    """Identifies the filters of `bank` at one image size, cropped to `support`."""

    bank: ShearletBank
    height: int
    width: int
    support: Support


@lru_cache(maxsize=8)
def select_filters(bank: ShearletBank, height: int, width: int, target: Target) -> _Filters:
    """Select the filters to fuse. A convolution mixes all orientations, so the crop is square."""
    for side in _SQUARE_SIDES if target is Target.INT8 else ():
        support = get_centered_offsets(side, height), get_centered_offsets(side, width)
        if crop_response(bank.impulse_response(height, width), support)[1] <= _MAX_SQUARE_ERROR:
            return _Filters(bank, height, width, support)
    return _Filters(bank, height, width, (range(height), range(width)))


@lru_cache(maxsize=8)
def _compute_impulse_response(filters: _Filters) -> np.ndarray:
    bank, height, width, support = filters
    response = bank.impulse_response(height, width)
    is_uncropped = support == (range(height), range(width))
    return from_complex(response if is_uncropped else crop_response(response, support)[0])


def transform_planes(
    images: Tensor, bank: ShearletBank, parts: int, pool_width: int = 1
) -> FeatureMaps:
    """Return the complex coefficients of (n, h, w, part·c) `images`, with a batch of (n, c).

    All channels share the filters, so they stay folded into the batch until `join_planes`.
    """
    planes = fold_channels(images, images.shape[3] // parts)
    return apply_rule(select_planes_method)(planes, bank, pool_width)


def _expand_input_parts(response: np.ndarray, planes: Tensor) -> np.ndarray:
    """Map (h, w, 2·filters) to (h, w, part, 2·filters). The imaginary part gets i·response."""
    if planes.shape[3] == 1:
        return response[:, :, None]
    return np.stack([response, from_complex(1j * to_complex(response))], axis=2)


def select_planes_method(target: Target) -> Callable[[Tensor, ShearletBank, int], FeatureMaps]:
    return _filter_by_strips if target is Target.INT8 else _filter_uncropped


def _filter_uncropped(planes: Tensor, bank: ShearletBank, pool_width: int) -> FeatureMaps:
    _, height, width, _ = planes.shape
    full_support = range(height), range(width)
    response = _expand_input_parts(
        _compute_impulse_response(_Filters(bank, height, width, full_support)), planes
    )
    return convolve_circular(
        planes, response, FilterRegion(*full_support, full_support, pool_width)
    )


def _filter_by_strips(planes: Tensor, bank: ShearletBank, pool_width: int) -> FeatureMaps:
    """Crop each shearlet to a strip, since it decays slowly only along its axis of oscillation."""
    response = bank.impulse_response(*planes.shape[1:3])
    is_row_filter = np.array([axis == "rows" for axis, _ in bank.orientations] * bank.scales)
    cones = ("nhwc", is_row_filter, response), ("nwhc", ~is_row_filter, response.swapaxes(0, 1))
    outputs, indices = [], []
    for axes, mask, cone_response in cones:
        strips, support = _crop_to_strip(cone_response[..., mask])
        region = FilterRegion(range(len(strips)), range(strips.shape[1]), support)
        taps = _expand_input_parts(from_complex(strips), planes)
        maps = convolve_circular(FeatureMaps(planes).transpose_axes(axes), taps, region)
        outputs.append(FeatureMaps(maps.transpose_axes("nhwc"), axes).transpose_axes("nhwc"))
        indices.append(np.flatnonzero(np.tile(mask, 2)))
    return FeatureMaps(
        ops.take(ops.concatenate(outputs, axis=3), np.argsort(np.hstack(indices)), axis=3)
    )


def _crop_to_strip(response: np.ndarray) -> tuple[np.ndarray, Support]:
    """Return `response` cropped to the narrowest strip within the error bound, and its support."""
    height, width, _ = response.shape
    for strip_width in _STRIP_WIDTHS:
        support = range(height), get_centered_offsets(strip_width, width)
        cropped, error = crop_response(response, support)
        if error <= _MAX_STRIP_ERROR:
            return cropped, support
    return response, (range(height), range(width))


def join_planes(planes: FeatureMaps, channels: int, filters: int) -> Tensor:
    """Convert real or complex maps with a batch of (n, c) to (n, h, w, part·c·filter)."""
    if channels == 1:
        return planes.to_tensor()
    if planes.axes == "nhwc":  # As in every export, which must not transpose over four axes.
        return unfold_channels(planes.values, channels, filters)
    height, width, plane_channels = map(planes.get_size, "hwc")
    part = "z" if plane_channels > filters else ""
    sizes = {"n": -1, "h": height, "w": width, "z": 2, "c": channels, "f": filters}
    axes = planes.axes.replace("c", f"{part}f").replace("n", "nc")
    factored = FeatureMaps(ops.reshape(planes.values, [sizes[axis] for axis in axes]), axes)
    return ops.reshape(
        factored.transpose_axes(f"nhw{part}cf"), (-1, height, width, channels * plane_channels)
    )


def convolve_shearlets(
    images: Tensor,
    weights: Tensor,
    bias: Tensor | None,
    bank: ShearletBank,
    window: Window,
    pool_width: int = 1,
) -> FeatureMaps:
    """Apply the shearlet transform and a "valid" complex convolution as one circular filter.

    Both are linear and commute with shifts, so together they equal the filter whose impulse
    response is the convolution of the transform's. Building that costs as much as one image
    does unfused, and the coefficients of the batch are never materialized.

    Args:
        images: (batch, height, width, channels), real.
        weights: A kernel (rows, columns, channels·shearlets, 2·filters), or coefficients of
            Fourier-Bessel bases (basis, channels·shearlets, 2·filters).
        bias: (2·filters,), if any.
        bank: The shearlets.
        window: The convolution's geometry.
        pool_width: See `FilterRegion`.
    """
    _, height, width, channels = images.shape
    *taps, _, outputs = weights.shape
    # (..., c·shearlet, out) -> (..., part·shearlet, c·out): a response for each channel.
    real_weights = to_block_matrix(ops.reshape(weights, (-1, channels, len(bank), outputs)))
    real_weights = ops.reshape(
        ops.swapaxes(real_weights, 1, 2), (*taps, 2 * len(bank), channels * outputs)
    )
    filters = apply_rule(select_filters, bank, height, width)
    unstrided = window._replace(strides=(1, 1))
    # A product costs what a convolution does, but its gradient stays fast inside an XLA loop.
    if (
        len(taps) == 1
        or height * width * math.prod(real_weights.shape[:-1]) <= _MAX_BASIS_RESPONSE_SIZE
    ):
        basis_count = taps[0] if len(taps) == 1 else None
        basis_responses = make_constant(
            _compute_basis_responses(filters, unstrided, basis_count), images
        )
        response = ops.matmul(basis_responses, ops.reshape(real_weights, (-1, channels * outputs)))
    else:
        wrapped = make_constant(_wrap_response(filters, unstrided)[None], images)
        response = convolve_builtin(wrapped, real_weights, unstrided)
    response = ops.reshape(response, (height, width, channels, outputs))
    # The convolution widens the support by its kernel's span, up to the whole image.
    row_support, column_support = (
        range(max(span.start - window.get_tap_offsets(axis)[-1], span.stop - size), span.stop)
        for axis, (span, size) in enumerate(zip(filters.support, (height, width), strict=True))
    )
    rows, columns = window.get_start_indices(0, height), window.get_start_indices(1, width)
    region = FilterRegion(rows, columns, (row_support, column_support), pool_width)
    return convolve_circular(images, response, region, bias)


def _wrap_response(filters: _Filters, window: Window) -> np.ndarray:
    padding = [(0, window.get_tap_offsets(axis)[-1]) for axis in (0, 1)]
    return np.pad(_compute_impulse_response(filters), [*padding, (0, 0)], mode="wrap")


@lru_cache(maxsize=4)
def _compute_basis_responses(
    filters: _Filters, window: Window, basis_count: int | None
) -> np.ndarray:
    """Filter the impulse response by each basis, or each tap: (pixel, basis·part·shearlet)."""
    _, height, width, _ = filters
    wrapped = _wrap_response(filters, window)
    shifted = [
        wrapped[row : row + height, column : column + width, None]
        for row in window.get_tap_offsets(0)
        for column in window.get_tap_offsets(1)
    ]
    if basis_count is None:
        responses: Tensor = np.concatenate(shifted, axis=2)
    else:
        bases = get_bases(window.size[0], basis_count).reshape(
            -1, basis_count, 1
        )  # (tap, basis, 1)
        responses = sum(weights * shift for weights, shift in zip(bases, shifted, strict=True))
    return responses.reshape(height * width, -1)
