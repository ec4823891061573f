"""Fourier-Bessel bases for decomposed convolution kernels."""

import numpy as np
from scipy import special

from coshkeras.utils.validation import check_integer


def fourier_bessel_bases(size: int, count: int) -> np.ndarray:
    """Return the `count` lowest-frequency Fourier-Bessel functions, as (size, size, count).

    The zeros z of the Bessel functions J_m, in increasing order, each give J_m(zρ) for
    m = 0 and otherwise the pair J_m(zρ)·cos mθ, J_m(zρ)·sin mθ. Each has unit norm.

    >>> fourier_bessel_bases(5, 3).shape
    (5, 5, 3)
    """
    if check_integer("kernel_size", size) % 2 == 0:
        raise ValueError(
            f"Fourier-Bessel bases need an odd `kernel_size`. Received: kernel_size={size}"
        )
    check_integer("num_bases", count)
    offsets = np.arange(size) - size // 2
    rows, columns = offsets[:, None], offsets[None, :]
    radius, angle = np.hypot(rows, columns) / (size / 2), np.arctan2(columns, rows)

    candidate_count = min(count, size * size)
    zeros = sorted(
        (z, m) for m in range(candidate_count) for z in special.jn_zeros(m, candidate_count)
    )
    functions = [
        special.jv(order, zero * radius) * (radius < 1) * harmonic(order * angle)
        for zero, order in zeros[:candidate_count]
        for harmonic in ((np.cos, np.sin) if order else (np.cos,))
    ]
    bases = np.stack(functions[:candidate_count], axis=-1)
    norms = np.linalg.norm(bases, axis=(0, 1))
    # A small grid can sample a high harmonic only at its zeros.
    max_count = int(np.cumprod(norms > 1e-9).sum())
    if count > max_count:
        raise ValueError(
            f"`num_bases` can be at most {max_count} for a {size}x{size} kernel. "
            f"Received: num_bases={count}"
        )
    return bases / norms
