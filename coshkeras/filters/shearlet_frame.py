"""A Parseval frame of real shearlets with a low-pass band, as windows on a DCT's frequencies."""

from functools import lru_cache
from typing import NamedTuple

import numpy as np

_FINEST_CUTOFF = 0.7  # Where the first low-pass window halves the power, in Nyquist frequencies.
_ANGULAR_HALF_WIDTH = 2  # In orientations. This overlap keeps the filters short.


class FrameLevel(NamedTuple):
    """Holds one level's K windows, each (height, width, orientation).

    Orientations k and K - k are mirror images. So window k is `even[..., k] + odd[..., k - 1]`,
    and window K - k is their difference. The first and the middle one are their own mirror images.
    """

    even: np.ndarray
    odd: np.ndarray


@lru_cache(maxsize=4)
def build_shearlet_frame(
    height: int, width: int, orientations: tuple[int, ...]
) -> tuple[np.ndarray, list[FrameLevel]]:
    """Return the low-pass window and the levels, coarsest first. The squared windows sum to 1.

    Args:
        height: The image's rows. Row m of a window is the frequency πm/height.
        width: Its columns, likewise.
        orientations: An even count for each level, coarsest first.
    """
    vertical, horizontal = np.meshgrid(
        np.arange(height) / height, np.arange(width) / width, indexing="ij"
    )
    radius = np.hypot(vertical, horizontal) / _FINEST_CUTOFF
    powers = [0.5 ** (radius * 2**level) ** 4 for level in reversed(range(len(orientations)))]
    rings = np.diff([*powers, np.ones_like(radius)], axis=0)
    # `direction` is linear in the shear: 0 to 1 in the cone around one axis, 1 to 2 in the other.
    slope = np.minimum(vertical, horizontal) / np.maximum(np.maximum(vertical, horizontal), 1e-9)
    direction = np.where(horizontal <= vertical, slope, 2 - slope)
    levels = [
        _build_level(ring, direction, count)
        for ring, count in zip(rings, orientations, strict=True)
    ]
    return np.sqrt(powers[0])[..., None], levels


def _build_level(ring: np.ndarray, direction: np.ndarray, count: int) -> FrameLevel:
    half = count // 2
    distance = abs((direction[..., None] * count / 4 - np.arange(count) + half) % count - half)
    wedges = np.cos(np.pi / 2 * np.minimum(distance / _ANGULAR_HALF_WIDTH, 1)) ** 2
    windows = wedges * np.sqrt(ring / (wedges**2).sum(axis=-1))[..., None]
    mirrored = windows[..., -np.arange(count)]
    return FrameLevel(
        (windows + mirrored)[..., : half + 1] / 2, (windows - mirrored)[..., 1:half] / 2
    )
