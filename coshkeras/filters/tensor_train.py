"""Tensor-train factorization of a matrix (Oseledets, 2011)."""

import math
from collections.abc import Sequence

import numpy as np
from scipy import linalg


def compute_balanced_modes(width: int, count: int) -> tuple[int, ...]:
    """Factor `width` into `count` nearly equal integers, largest first.

    >>> compute_balanced_modes(1250, 2)
    (50, 25)
    """
    if count == 1:
        return (width,)
    first = next(d for d in range(1, width + 1) if width % d == 0 and d**count >= width)
    return (first, *compute_balanced_modes(width // first, count - 1))


def compute_core_shapes(
    input_modes: Sequence[int], output_modes: Sequence[int], rank: int
) -> list[tuple[int, int, int, int]]:
    """Return each core's (rank in, input mode, output mode, rank out), capped at full rank."""
    sizes = [m * n for m, n in zip(input_modes, output_modes, strict=True)]
    ranks = [min(rank, math.prod(sizes[:k]), math.prod(sizes[k:])) for k in range(len(sizes) + 1)]
    return list(zip(ranks[:-1], input_modes, output_modes, ranks[1:], strict=True))


def tt_svd(
    matrix: np.ndarray,
    input_modes: Sequence[int],
    output_modes: Sequence[int],
    rank: int,
    *,
    keep_norm: bool = False,
) -> list[np.ndarray]:
    """Return cores of equal norm whose product approximates a real or complex `matrix`.

    Truncating a random matrix keeps only a few percent of its energy. With `keep_norm` the
    product is rescaled to the norm of `matrix`, as an initializer needs.
    """
    count = len(input_modes)
    paired_axes = [axis for k in range(count) for axis in (k, count + k)]
    remainder = matrix.astype(np.result_type(matrix, np.float64))
    remainder = remainder.reshape(*input_modes, *output_modes).transpose(paired_axes)
    *leading_shapes, last_shape = compute_core_shapes(input_modes, output_modes, rank)
    cores = []
    for shape in leading_shapes:
        remainder = remainder.reshape(math.prod(shape[:3]), -1)
        basis = _compute_left_singular_vectors(remainder, shape[3])
        cores.append(basis.reshape(shape))
        remainder = basis.conj().T @ remainder
    cores.append(remainder.reshape(last_shape))

    # The other cores are orthonormal, so the last one carries the product's whole norm.
    norms = np.array([np.linalg.norm(core) for core in cores])
    if norms[-1] == 0:
        return cores
    gain = np.linalg.norm(matrix) / norms[-1] if keep_norm else 1.0
    common_norm = (gain * norms.prod()) ** (1 / count)
    return [core * (common_norm / norm) for core, norm in zip(cores, norms, strict=True)]


def compute_norm(cores: Sequence[np.ndarray]) -> float:
    """Return the Frobenius norm of the product of `cores`, without forming that product."""
    gram = np.ones((1, 1))
    for core in cores:
        gram = np.einsum("ab,aijc,bijd->cd", gram, core, core.conj(), optimize=True)
    return math.sqrt(gram.real.item())


def _compute_left_singular_vectors(matrix: np.ndarray, rank: int) -> np.ndarray:
    """Return the first `rank` left singular vectors, from the smaller Gram matrix for speed."""
    if matrix.shape[0] > matrix.shape[1]:
        return np.linalg.qr(matrix @ _compute_left_singular_vectors(matrix.conj().T, rank))[0]
    size = len(matrix)
    _, vectors = linalg.eigh(matrix @ matrix.conj().T, subset_by_index=(size - rank, size - 1))
    return vectors[:, ::-1]
