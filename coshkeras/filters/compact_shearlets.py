"""Complex shearlets with small support, and the fixed stem that is built from them."""

from functools import cache

import numpy as np
from scipy import interpolate

ORIENTATION_COUNT, PHASE_COUNT = 6, 3
STEM_STRIDES = 4  # On the grid for which the stem's filters are designed.
_SHEAR = np.tan(np.pi / ORIENTATION_COUNT)
_PERIOD = 3.5  # In pixels. A shorter period would alias, and a longer one exceed the kernel.
_LUMA = np.array([0.299, 0.587, 0.114])
_OPPONENTS = np.array([[1, -1, 0], [-0.5, -0.5, 1]])  # Red-green and blue-yellow axes.
_STEM_KERNEL_SIZE = 6
_FINE_GAIN, _COARSE_GAIN = 4, 2  # Fine details are fainter than coarse ones.


@cache
def compact_shearlets(size: int) -> np.ndarray:
    """Return six shearlets, 30° apart: complex (size, size, 6), each of zero mean and unit norm.

    The generator is ψ(u, v) = cos(πu/2a)·cos(πv/2b)·(exp(2πiu/3.5) - c) where |u| < a and
    |v| < b, and zero elsewhere. It oscillates across an edge, along u, and c removes its mean.
    Filter k responds to waves directed at (k - 1)·30° from the x axis, with y downwards. The
    first three are ψ(x + sy, y) for the shears s = -tan 30°, 0 and tan 30°, and the others
    are their transposes. The support is the widest that still fits when it is sheared.

    >>> compact_shearlets(8).shape
    (8, 8, 6)
    """
    offsets = np.arange(size) - (size - 1) / 2
    y, x, shears = np.meshgrid(offsets, offsets, [-_SHEAR, 0, _SHEAR], indexing="ij")
    u = x + shears * y
    half_length = (size + 1) / 2
    half_width = half_length - _SHEAR * offsets[-1]
    window = _compute_cosine_window(u / half_width) * _compute_cosine_window(y / half_length)
    # Shearing shortens the wave, so this keeps one period at every orientation.
    wave = np.exp(2j * np.pi * u / (_PERIOD * np.hypot(1, shears)))
    cone = window * (wave - np.average(wave, axis=(0, 1), weights=window))
    cone /= np.linalg.norm(cone, axis=(0, 1))
    return np.concatenate([cone, cone.swapaxes(0, 1)[..., ::-1]], axis=-1)


def compute_phase_filters(size: int) -> np.ndarray:
    """Return the real (size, size, 18) projections of each shearlet on three phases."""
    phases = np.exp(-2j * np.pi * np.arange(PHASE_COUNT) / PHASE_COUNT)
    return (compact_shearlets(size)[..., None] * phases).real.reshape(size, size, -1)


def compute_colour_axes(channels: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the luminance weights, and the (channel, colour) matrix and bias of the colours."""
    luma = _LUMA if channels == 3 else np.full(channels, 1 / channels)
    axes, offsets = np.eye(channels), np.ones(channels)
    if channels in (1, 3):
        opponents = _OPPONENTS if channels == 3 else np.zeros((2, 1))
        axes, offsets = np.vstack([luma, opponents]), np.array([1, 0, 0])
    return luma, np.vstack([axes, -axes]).T, np.append(0 * offsets, offsets)


@cache
def compute_stem_filters(channels: int, strides: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the (row, column, channel, map) kernel and the bias of `ShearletStem`.

    They map pixels from 0 to 1 to responses that the stem clips to 0..1. Below `STEM_STRIDES`, the
    kernel includes the quadratic interpolation that enlarges the image by STEM_STRIDES / strides.
    """
    luma, colour_matrix, colour_bias = compute_colour_axes(channels)
    fine = compute_phase_filters(_STEM_KERNEL_SIZE)
    coarse, window = _compute_coarse_filters(_STEM_KERNEL_SIZE)
    details = np.concatenate([_FINE_GAIN * fine, _COARSE_GAIN * coarse], axis=-1)
    parts = details[:, :, None] * luma[:, None], window[..., None, None] * colour_matrix
    pixels, taps = (np.arange(n) - (n - 1) / 2 for n in (strides + 2, _STEM_KERNEL_SIZE))
    spline = interpolate.make_interp_spline(pixels, np.eye(len(pixels)), k=2)
    weights = spline(taps * strides / STEM_STRIDES)  # (tap, pixel)
    kernel = np.einsum("ia,jb,ijcm->abcm", weights, weights, np.concatenate(parts, axis=-1))
    return kernel, np.pad(colour_bias, (details.shape[-1], 0))


def _compute_coarse_filters(size: int) -> tuple[np.ndarray, np.ndarray]:
    """Return filters for the frequencies below those of `compact_shearlets(size)`.

    Returns:
        (size, size, 8) band-pass filters of zero mean and unit norm: ramps in six directions,
        then a bright and a dark spot. Also the (size, size) low-pass window, which sums to 1.
    """
    taps = (np.arange(size) - (size - 1) / 2) / ((size + 1) / 2)
    y, x = taps[:, None, None], taps[None, :, None]
    window, angles = _compute_cosine_window(y) * _compute_cosine_window(x), np.arange(6) * np.pi / 3
    ramps = window * (x * np.cos(angles) + y * np.sin(angles))
    spot = window * (window - np.average(window, weights=window))
    bank = np.concatenate([ramps, spot, -spot], axis=-1)
    return bank / np.linalg.norm(bank, axis=(0, 1)), window[..., 0] / window.sum()


def _compute_cosine_window(t: np.ndarray) -> np.ndarray:
    return np.where(abs(t) < 1, np.cos(np.pi * t / 2), 0)
