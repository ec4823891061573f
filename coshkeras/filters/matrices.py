"""One-dimensional linear maps written as matrices: DFTs, wavelet steps and resampling.

On short axes a matrix product is faster than an FFT or a convolution, and every runtime has one.
Results are cached, so callers must not modify them.
"""

import math
from functools import lru_cache

import numpy as np
import pywt

cached = lru_cache(maxsize=64)


@cached
def build_real_dft(length: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Build the real DFT in bins of two real numbers, and the circular convolution on those bins.

    Bin f holds frequency f's real and imaginary parts. Bin 0 holds the two frequencies
    that are purely real, zero and Nyquist, so that the transform is square.

    Returns:
        analysis: (bin, part, sample), which transforms a signal.
        mixing: (bin, part out, part in, sample), which turns a filter into each bin's
            2x2 matrix.
        synthesis: (sample, bin, part), the inverse of `analysis`.
    """
    samples = np.arange(length)
    angles = 2 * np.pi * np.outer(np.arange((length + 1) // 2), samples) / length
    real, imag = np.cos(angles), -np.sin(angles)
    mixing = np.stack([np.stack([real, -imag], 1), np.stack([imag, real], 1)], 1)
    analysis = np.stack([real, imag], 1)
    analysis[0, 1] = mixing[0, 1, 1] = (-1.0) ** samples * (length % 2 == 0)
    synthesis = analysis.transpose(2, 0, 1) * (2 / length)
    synthesis[:, 0] /= 2
    return analysis, mixing, synthesis


@cached
def build_complex_dft(length: int, samples: tuple[int, ...], sign: int) -> np.ndarray:
    """Build exp(sign·2πi·f·s/length) as real blocks: (frequency, part out, part in, sample)."""
    phasors = np.exp(sign * 2j * np.pi * np.outer(np.arange(length), samples) / length)
    return np.stack(
        [np.stack([phasors.real, -phasors.imag], 1), np.stack([phasors.imag, phasors.real], 1)], 1
    )


@cached
def build_wavelet_analysis(length: int, wavelet: str, mode: str) -> np.ndarray:
    """Build `pywt.dwt` as a banded matrix, whose rows alternate approximation and detail."""
    bands = pywt.dwt(np.eye(length), wavelet, mode, axis=0)
    return np.stack(bands, axis=1).reshape(-1, length)


@cached
def build_wavelet_synthesis(length: int, wavelet: str, mode: str) -> np.ndarray:
    """Build the left inverse of `build_wavelet_analysis` that `pywt.idwt` computes."""
    identity = np.eye(2 * compute_band_length(length, wavelet, mode))
    return pywt.idwt(identity[0::2], identity[1::2], wavelet, mode, axis=0)[:length]


def compute_band_length(length: int, wavelet: str, mode: str) -> int:
    return int(pywt.dwt_coeff_len(length, pywt.Wavelet(wavelet).dec_len, mode))


@cached
def compute_area_weights(source: int, target: int) -> np.ndarray:
    """Return (target, source): the fraction of each output cell that each input cell covers."""
    edges = np.arange(target + 1) * (source / target)
    cells = np.arange(source)
    overlap = np.minimum(edges[1:, None], cells + 1) - np.maximum(edges[:-1, None], cells)
    return np.maximum(overlap, 0) * (target / source)


def split_banded_matrix(matrix: np.ndarray, block_rows: int) -> tuple[np.ndarray, np.ndarray]:
    """Split a banded matrix into blocks of `block_rows` rows, each with only its nonzero columns.

    Returns:
        The blocks, (block, row, column), with zero rows at the end to fill the last one,
        and the columns of `matrix` that they correspond to, (block, column).
    """
    padded = np.pad(matrix, ((0, -len(matrix) % block_rows), (0, 0)))
    blocks = padded.reshape(-1, block_rows, matrix.shape[1])
    is_nonzero = blocks.any(axis=1)
    columns = np.argsort(~is_nonzero, axis=1, kind="stable")[:, : is_nonzero.sum(axis=1).max()]
    return np.take_along_axis(blocks, columns[:, None], axis=2), columns


@cached
def build_dct_and_dst(length: int) -> tuple[np.ndarray, np.ndarray]:
    """Build (frequency, sample) matrices: the orthonormal DCT-II, and sines at its frequencies."""
    angles = np.pi * np.outer(np.arange(length), np.arange(length) + 0.5) / length
    cosines, sines = np.cos(angles), np.sin(angles)
    cosines[0] /= math.sqrt(2)
    return cosines * math.sqrt(2 / length), sines * math.sqrt(2 / length)
