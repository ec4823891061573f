"""Analysis and synthesis in the shearlet frame, for images with symmetric boundary extension.

The extended image is a sum of products of cosines. A window's even part maps them to cosines, and
its odd part to products of sines, so the extended image is never materialized.
"""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
from keras import ops

from coshkeras.filters.matrices import build_dct_and_dst
from coshkeras.filters.shearlet_frame import FrameLevel, build_shearlet_frame
from coshkeras.ops.chunks import map_in_chunks
from coshkeras.ops.layout import fold_channels, transform_axes, unfold_channels
from coshkeras.ops.tensors import Tensor, make_constant

_COSINES, _SINES = 0, 1


def analyze_frame(images: Tensor, orientations: tuple[int, ...]) -> list[Tensor]:
    """Return the low-pass band, then each level as (n, h, w, orientation·c), coarsest first."""
    _, height, width, _ = images.shape
    lowpass, levels = build_shearlet_frame(height, width, orientations)
    spectrum = _to_spectrum(images, _COSINES)
    bands = [_from_spectrum(spectrum * make_constant(lowpass, images), _COSINES)]
    for level, count in zip(levels, orientations, strict=True):
        bands.append(_map_channels(partial(_analyze_level, level=level), spectrum, 1, count))
    return bands


def synthesize_frame(bands: Sequence[Tensor]) -> Tensor:
    """Apply the adjoint of `analyze_frame`, which is also its inverse."""
    _, height, width, channels = bands[0].shape
    orientations = tuple(band.shape[3] // channels for band in bands[1:])
    lowpass, levels = build_shearlet_frame(height, width, orientations)
    spectrum = _to_spectrum(bands[0], _COSINES) * make_constant(lowpass, bands[0])
    for band, level, count in zip(bands[1:], levels, orientations, strict=True):
        spectrum = spectrum + _map_channels(partial(_synthesize_level, level=level), band, count, 1)
    return _from_spectrum(spectrum, _COSINES)


def _analyze_level(spectrum: Tensor, level: FrameLevel) -> Tensor:
    """Map a (n, h, w, 1) spectrum to (n, h, w, orientation) bands."""
    even = _from_spectrum(spectrum * make_constant(level.even, spectrum), _COSINES)
    odd = _from_spectrum(spectrum * make_constant(level.odd, spectrum), _SINES)
    parts = ops.concatenate([even, odd], axis=3)
    return ops.matmul(parts, make_constant(_build_pairing_matrix(parts.shape[3]), parts))


def _synthesize_level(bands: Tensor, level: FrameLevel) -> Tensor:
    """Map (n, h, w, orientation) bands to a (n, h, w, 1) spectrum."""
    parts = ops.matmul(bands, make_constant(_build_pairing_matrix(bands.shape[3]).T, bands))
    even, odd = ops.split(parts, [level.even.shape[2]], axis=3)
    even = _to_spectrum(even, _COSINES) * make_constant(level.even, bands)
    odd = _to_spectrum(odd, _SINES) * make_constant(level.odd, bands)
    return ops.sum(even, axis=3, keepdims=True) + ops.sum(odd, axis=3, keepdims=True)


def _map_channels(
    function: Callable[[Tensor], Tensor], x: Tensor, input_count: int, output_count: int
) -> Tensor:
    """Apply `function` per channel: (n, h, w, input_count·c) -> (n, h, w, output_count·c)."""
    _, height, width, total_channels = x.shape
    channels = total_channels // input_count

    def process_chunk(chunk: Tensor) -> Tensor:
        return unfold_channels(function(fold_channels(chunk, channels)), channels)

    return map_in_chunks(
        process_chunk, x, 2 * height * width * channels * max(input_count, output_count)
    )


def compute_noise_gains(height: int, width: int, orientations: tuple[int, ...]) -> list[np.ndarray]:
    """Return the root mean square of each band, for white noise of unit variance."""
    lowpass, levels = build_shearlet_frame(height, width, orientations)
    gains = [np.sqrt(np.mean(lowpass**2, axis=(0, 1)))]
    for level, count in zip(levels, orientations, strict=True):
        powers = np.mean(np.concatenate(level, axis=2) ** 2, axis=(0, 1))
        gains.append(np.sqrt(powers @ _build_pairing_matrix(count) ** 2))
    return gains


def _build_pairing_matrix(count: int) -> np.ndarray:
    """Build the (even then odd part, orientation) matrix, from cos(a + b) = cos·cos - sin·sin."""
    half = count // 2
    identity, reflection = np.eye(count), np.eye(count)[-np.arange(count)]
    return np.vstack(
        [np.maximum(identity, reflection)[: half + 1], (reflection - identity)[1:half]]
    )


def _to_spectrum(maps: Tensor, basis: int) -> Tensor:
    return transform_axes(maps, *(build_dct_and_dst(length)[basis] for length in maps.shape[1:3]))


def _from_spectrum(spectra: Tensor, basis: int) -> Tensor:
    return transform_axes(
        spectra, *(build_dct_and_dst(length)[basis].T for length in spectra.shape[1:3])
    )
