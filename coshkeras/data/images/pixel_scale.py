"""The units of a data set's pixel values, and the conversion of other images to those units.

The units are chosen once per data set, never per image, and are stored with the trained model.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from coshkeras.data.storage import build_in_chunks
from coshkeras.utils.value_range import ValueRange, round_up_count, select_value_range

# How a decoded file's values are scaled. "normalized": white is 255, since the file states its
# bit depth. "uint16": sensor counts divided by `COUNTS_PER_LEVEL`. "float": as stored.
type PixelType = Literal["normalized", "uint16", "float"]

COUNTS_PER_LEVEL = 257  # 65535 / 255
_UINT8_RANGE = 0.0, 255.0
_UINT16_MAX = 65535.0
# Floats whose maximum is outside these multiples of the training maximum are in other units.
_MIN_FLOAT_RATIO, _MAX_FLOAT_RATIO = 1 / 64, 8


@dataclass(frozen=True)
class PixelScale:
    """The values that stand for black and white in a loaded data set and in its sources.

    Attributes:
        value_range: Black and white in the loaded images. 8-bit images are mapped to this range.
        uint16_max: The 16-bit count that is white, such as 4095 for a 12-bit camera. `None` if
            the data set has no such images.
        float_range: Black and white in floating-point sources. `None` if the data set has none.
    """

    value_range: ValueRange = _UINT8_RANGE
    uint16_max: float | None = None
    float_range: ValueRange | None = None

    @classmethod
    def from_dict(cls, config: Mapping[str, Any]) -> PixelScale:
        float_range = config["float_range"] and tuple(config["float_range"])
        return cls(tuple(config["value_range"]), config["uint16_max"], float_range)

    @classmethod
    def from_value_range(cls, value_range: ValueRange) -> PixelScale:
        """Return the scale of arrays that range from black to white over `value_range`."""
        min_value, max_value = map(float, value_range)
        return cls(
            (min_value, max_value), max_value if max_value > 255 else None, (min_value, max_value)
        )

    @classmethod
    def from_array(cls, images: np.ndarray) -> PixelScale:
        """Return the scale in which `images` need no conversion."""
        if images.dtype == "uint8":
            return cls()
        if images.dtype == "uint16":
            max_value = round_up_count(images.max())
            return cls((0.0, max_value), max_value)
        return cls.from_value_range(select_value_range(images.min(), images.max()))

    @classmethod
    def from_files(cls, extrema: Mapping[PixelType, ValueRange]) -> PixelScale:
        """Return the scale for decoded files, given the minimum and maximum of each pixel type.

        Files of a single type keep their values. A mixture is mapped to 0..255.
        """
        float_range = select_value_range(*extrema["float"]) if "float" in extrema else None
        if float_range and len(extrema) == 1:
            return cls.from_value_range(float_range)
        if "uint16" not in extrema:
            return cls(float_range=float_range)
        uint16_max = round_up_count(round(extrema["uint16"][1] * COUNTS_PER_LEVEL))
        if len(extrema) == 1:
            return cls((0.0, uint16_max / COUNTS_PER_LEVEL), uint16_max)
        if float_range and float_range[1] > 255:  # The floats are counts too.
            uint16_max = max(uint16_max, float_range[1])
            float_range = 0.0, uint16_max
        return cls(_UINT8_RANGE, uint16_max, float_range)

    @property
    def keeps_counts(self) -> bool:
        """Whether the loaded values are raw 16-bit counts of more than 8 bits."""
        return self.value_range[1] == self.uint16_max and self.value_range != _UINT8_RANGE

    def get_file_range(self, pixel_type: PixelType, extrema: ValueRange) -> ValueRange:
        """Return black and white in decoded files of `pixel_type` that span `extrema`."""
        if pixel_type == "uint16":
            return 0.0, (self.uint16_max or _UINT16_MAX) / COUNTS_PER_LEVEL
        # A few dark files are no evidence of other units, so there is no minimum ratio.
        return self._get_float_range(extrema, 0) if pixel_type == "float" else _UINT8_RANGE

    def get_array_range(self, images: np.ndarray) -> ValueRange:
        """Return black and white in `images`, which is a whole split."""
        if images.dtype == "uint8":
            return _UINT8_RANGE
        if images.dtype == "uint16" and self.uint16_max:
            return 0.0, self.uint16_max
        return self._get_float_range((images.min(), images.max()), _MIN_FLOAT_RATIO)

    def extend_to(self, other: PixelScale) -> tuple[PixelScale, ValueRange]:
        """Combine this model's `value_range` with the sources of a data set in the scale `other`.

        Returns:
            The combined scale, and black and white in the images that were loaded in `other`.
        """
        uint16_max, float_range = (
            other.uint16_max or self.uint16_max,
            other.float_range or self.float_range,
        )
        source_range = other.value_range
        if other.float_range == other.value_range:
            float_range = source_range = self._get_float_range(other.value_range, _MIN_FLOAT_RATIO)
        elif other.uint16_max and other.value_range != _UINT8_RANGE:
            # A darker subset of the model's own images may fit a smaller bit depth.
            uint16_max = max(other.uint16_max, self.uint16_max or 0)
            source_range = 0.0, uint16_max / (1 if other.keeps_counts else COUNTS_PER_LEVEL)
        return PixelScale(self.value_range, uint16_max, float_range), source_range

    def is_plausible(self, images: np.ndarray) -> bool:
        """Return whether loaded `images` can be in this scale."""
        extrema = _UINT8_RANGE if images.dtype == "uint8" else (images.min(), images.max())
        return _has_same_units(extrema, self.value_range, _MIN_FLOAT_RATIO)

    def _get_float_range(self, extrema: ValueRange, min_ratio: float) -> ValueRange:
        if self.float_range and _has_same_units(extrema, self.float_range, min_ratio):
            return self.float_range
        min_value, max_value = select_value_range(*extrema)
        return (min_value, max_value) if max_value <= 255 else (0.0, self.uint16_max or max_value)

    def convert_images(self, images: np.ndarray, source_range: ValueRange) -> np.ndarray:
        """Apply `convert_pixels` in chunks, or return `images` if they need no conversion."""
        if source_range == self.value_range:
            return images
        return build_in_chunks(
            len(images), lambda chunk: self.convert_pixels(images[chunk], source_range)
        )

    def convert_pixels(self, pixels: np.ndarray, source_range: ValueRange) -> np.ndarray:
        """Map `pixels` linearly from `source_range` to `value_range`, as float32."""
        (source_min_value, source_max_value), (min_value, max_value) = (
            source_range,
            self.value_range,
        )
        fractions = (pixels - np.float64(source_min_value)) / (source_max_value - source_min_value)
        return (min_value + fractions * (max_value - min_value)).astype("float32")


def _has_same_units(extrema: ValueRange, value_range: ValueRange, min_ratio: float) -> bool:
    max_abs, range_max_abs = np.abs(np.array([extrema, value_range], "float64")).max(axis=1)
    return bool(min_ratio * range_max_abs <= max_abs <= _MAX_FLOAT_RATIO * range_max_abs)
