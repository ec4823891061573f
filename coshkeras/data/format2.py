"""The defaults of release 0.2.0 (format 2), which reproduce the data of its runs and searches."""

from collections.abc import Iterator

import numpy as np

MIN_IMAGES_FOR_TEST = 4
MAX_COMPARED_IMAGES = 10_000


def fit_default_size(height: int, width: int) -> tuple[int, int]:
    """Downscale a size to fit in 64x64. Format 1 does the same."""
    scale = min(1, 64 / max(height, width))
    return max(1, round(height * scale)), max(1, round(width * scale))


def find_near_duplicates(thumbnails: np.ndarray, labels: np.ndarray) -> Iterator[np.ndarray]:
    """Yield pairs in one class that are close relative to contrast and to the tenth neighbor."""
    for label in np.unique(labels):
        rows = np.flatnonzero(labels == label)
        vectors = thumbnails[rows].astype("float64")
        norms = (vectors**2).sum(axis=1)  # Norms, contrasts and distances are all squared.
        contrasts = vectors.shape[1] * vectors.var(axis=1)
        rank = min(10, len(rows) // 2)
        for start in range(0, len(rows), 512):
            chunk = slice(start, start + 512)
            distances = norms[chunk, None] + norms - 2 * vectors[chunk] @ vectors.T
            limits = np.minimum(np.partition(distances, rank, axis=1)[:, rank], contrasts[chunk])
            first, second = np.nonzero(distances < 0.2**2 * limits[:, None])
            yield rows[np.stack([start + first, second])]
