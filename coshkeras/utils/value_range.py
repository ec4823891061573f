"""The values of black and white in a set of images."""

from typing import Any

import numpy as np

type ValueRange = tuple[float, float]

_COUNT_MAXIMA = 255.0, 1023.0, 4095.0, 65535.0


def infer_max_value(max_abs: Any, xp: Any = np) -> Any:
    """Return 1, 255 or 65535: the least that holds `max_abs`, allowing for a resize's overshoot.

    `xp` is NumPy or `keras.ops`.
    """
    return xp.where(max_abs < 2, 1.0, xp.where(max_abs < 512, 255.0, 65535.0))


def select_value_range(minimum: float, maximum: float) -> ValueRange:
    """Return black and white for a data set whose values span `minimum` to `maximum`."""
    minimum, maximum = float(minimum), float(maximum)
    # Standardized values and physical units have no conventional range. A slightly negative
    # minimum, or a maximum slightly above white, is the overshoot of a resize.
    if minimum < -0.1 * abs(maximum) or 2 <= maximum < 16:
        return min(minimum, 0.0), max(maximum, 0.0)
    return 0.0, 1.0 if maximum < 2 else 255.0 if maximum < 512 else round_up_count(maximum)


def round_up_count(maximum: float) -> float:
    """Return the largest count of the smallest common bit depth that holds `maximum`."""
    return next((white for white in _COUNT_MAXIMA if maximum <= white), float(maximum))


def infer_value_range(
    images: np.ndarray, previous: ValueRange | None = None, tolerance: float = 8
) -> ValueRange:
    """Return the values of black and white for a whole training set.

    Args:
        images: The training images, of any shape.
        previous: A range to keep, unless `images` are uint8 or clearly have another range.
        tolerance: The factor by which the width of the range may differ from that of `previous`.

    >>> [infer_value_range(np.array(x)) for x in ([0.1, 0.9], [3, 200], [0, 4000], [-0.8, 2.1])]
    [(0.0, 1.0), (0.0, 255.0), (0.0, 4095.0), (-0.8, 2.1)]
    """
    if images.dtype == "uint8":
        return 0.0, 255.0
    low, high = select_value_range(images.min(), images.max())
    if previous and (previous[0] < 0) == (low < 0):
        ratio = (high - low) / (previous[1] - previous[0])
        if 1 / tolerance <= ratio <= tolerance:
            return previous
    return low, high
