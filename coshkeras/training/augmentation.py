"""Random image augmentation in NumPy."""

from dataclasses import dataclass
from functools import lru_cache

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from scipy import ndimage

from coshkeras.utils.value_range import ValueRange, infer_value_range

AugmentationParameters = dict[str, np.ndarray]
_VALUES_PER_CHUNK = 2**17  # A chunk that fits in the CPU cache is several times as fast.
_ZOOM_STEPS = 8  # In each direction. Images with the same step share interpolation weights.
_CROP_POSITIONS = 4  # On each side of the centre.


@dataclass(frozen=True)
class Augmentation:
    """The augmentation fields of `Recipe`. The defaults leave images unchanged."""

    shift: int = 0
    flip: bool = False
    erase: float = 0.0
    stretch: float = 0.0
    gamma: float = 1.0
    flip_vertical: bool = False
    turn: bool = False
    zoom: float = 0.0
    gain: float = 0.0
    blur: float = 0.0
    crop: float = 0.0

    def sample_parameters(self, rng: np.random.Generator, count: int) -> AugmentationParameters:
        """Sample the random parameters of `count` images. The last axis indexes the images."""
        return {
            "offsets": rng.integers(2 * self.shift + 1, size=(2, count)),
            "horizontal_flips": (rng.random(count) < 0.5) & bool(self.flip),
            "patches": rng.random((3, count)),  # A coin toss, then the centre's row and column.
            "scales": 1 + self.stretch * rng.uniform(-1, 1, (2, count)) * [[0.5], [1]],
            "exponents": self.gamma ** rng.uniform(-1, 1, count),
            "vertical_flips": (rng.random(count) < 0.5) & bool(self.flip_vertical),
            "rotations": rng.integers(4, size=count) * self.turn,
            "zooms": (1 + self.zoom)
            ** (rng.integers(-_ZOOM_STEPS, _ZOOM_STEPS + 1, count) / _ZOOM_STEPS),
            "gains": (1 + self.gain) ** rng.uniform(-1, 1, count),
            "blurs": self.blur * rng.uniform(-0.5, 1, count),
            "is_cropped": (rng.random(count) < 0.5) & bool(self.crop),
            "crop_sides": 1
            - self.crop * rng.integers(_ZOOM_STEPS + 1, size=(2, count)) / _ZOOM_STEPS,
            "crop_positions": rng.integers(-_CROP_POSITIONS, _CROP_POSITIONS + 1, (2, count))
            / _CROP_POSITIONS,
        }

    def transform_images(
        self,
        images: np.ndarray,
        parameters: AugmentationParameters,
        value_range: ValueRange | None = None,
    ) -> np.ndarray:
        """Augment `images`, of shape (N, height, width, channels), in place and return them.

        Gain saturates at `value_range`, as a sensor does. It defaults to that of `images`.
        """
        if self == Augmentation():
            return images
        value_range = value_range or infer_value_range(images)
        size = max(1, _VALUES_PER_CHUNK // images[0].size)
        for chunk in (slice(start, start + size) for start in range(0, len(images), size)):
            images[chunk] = self._augment_chunk(
                images[chunk], select_parameters(parameters, chunk), value_range
            )
        return images

    def _augment_chunk(
        self, images: np.ndarray, parameters: AugmentationParameters, value_range: ValueRange
    ) -> np.ndarray:
        if self.flip or self.flip_vertical or self.turn:
            images = _flip_and_rotate(images, parameters)
        if self.zoom or self.crop:  # A crop is a zoom about another point, and replaces the zoom.
            is_cropped = parameters["is_cropped"]
            factors = np.where(is_cropped, 1 / parameters["crop_sides"], parameters["zooms"])
            _zoom_in_place(images, factors, parameters["crop_positions"] * is_cropped)
        if self.shift:
            padding = (self.shift, self.shift)
            padded = np.pad(images, ((0, 0), padding, padding, (0, 0)), mode="edge")
            crops = sliding_window_view(padded, images.shape[1:], axis=(1, 2, 3))
            images = crops[np.arange(len(images)), *parameters["offsets"], 0]
        if self.erase:
            toss, *centres = parameters["patches"][..., None]
            row_mask, column_mask = (
                abs((np.arange(size) + 0.5) / size - centre) < self.erase / 2
                for size, centre in zip(images.shape[1:3], centres, strict=True)
            )
            images[(row_mask & (toss < 0.5))[:, :, None] & column_mask[:, None]] = 0
        if self.stretch:
            images = _apply_stretch(images, parameters["scales"])
        if self.blur:
            images = _apply_blur(images, parameters["blurs"])
        if self.gain:
            values = images * parameters["gains"].astype("float32")[:, None, None, None]
            low, high = min(value_range[0], images.min()), max(value_range[1], images.max())
            images = _cast_like(values.clip(low, high), images)
        return images if self.gamma == 1 else _apply_gamma(images, parameters["exponents"])


def select_parameters(
    parameters: AugmentationParameters, indices: np.ndarray | slice
) -> AugmentationParameters:
    """Return the parameters of the images at `indices`."""
    return {name: values[..., indices] for name, values in parameters.items()}


def _flip_and_rotate(images: np.ndarray, parameters: AugmentationParameters) -> np.ndarray:
    """Flip, then rotate by multiples of 90 degrees, or of 180 if the images are not square."""
    count, height, width, channels = images.shape
    horizontal, vertical = parameters["horizontal_flips"], parameters["vertical_flips"]
    indices = np.arange(count * height * width).reshape(count, height, width)
    indices[horizontal] = indices[horizontal, :, ::-1]
    indices[vertical] = indices[vertical, ::-1]
    rotations = parameters["rotations"] if height == width else parameters["rotations"] // 2 * 2
    for rotation in np.unique(rotations[rotations > 0]):
        mask = rotations == rotation
        indices[mask] = np.rot90(indices[mask], rotation, axes=(1, 2))
    return images.reshape(-1, channels).take(indices, axis=0)  # One gather of whole pixels.


def _zoom_in_place(images: np.ndarray, factors: np.ndarray, positions: np.ndarray) -> None:
    """Zoom with cubic splines, which keep fine texture, and clip to each image's range.

    `factors` and `positions` are (axis, image). See `_get_zoom_matrix`.
    """
    for image, *per_axis in zip(images, factors.T.tolist(), positions.T.tolist(), strict=True):
        rows, columns = map(_get_zoom_matrix, image.shape[:2], *per_axis, strict=True)
        planes = np.ascontiguousarray(image.transpose(2, 0, 1), "float32")  # (c, h, w)
        zoomed = rows @ planes @ columns.T
        image[:] = _cast_like(zoomed.clip(planes.min(), planes.max()), images).transpose(1, 2, 0)


@lru_cache(maxsize=256)
def _get_zoom_matrix(size: int, factor: float, position: float) -> np.ndarray:
    """Return (output, input) weights that zoom about a fixed point, and reflect at the borders.

    The point's `position` runs from -1 at the first pixel to 1 at the last.
    """
    offset = (1 + position) * (size - 1) / 2 * (1 - 1 / factor)
    matrix = ndimage.affine_transform(np.eye(size), [1 / factor, 1], [offset, 0], mode="reflect")
    return np.asarray(matrix.round(7), "float32")  # Denormal weights would be very slow.


def _apply_blur(images: np.ndarray, strengths: np.ndarray) -> np.ndarray:
    """Interpolate each image towards its 3x3 binomial blur. A negative strength sharpens."""
    values = images.astype("float32")
    sums: np.ndarray = np.pad(values, ((0, 0), (1, 1), (1, 1), (0, 0)), mode="edge")
    for _ in range(2):
        sums = sums[:, 1:] + sums[:, :-1]
        sums = sums[:, :, 1:] + sums[:, :, :-1]
    bounds = (reduce(images, axis=(1, 2, 3), keepdims=True) for reduce in (np.min, np.max))
    blurred = values + strengths.astype("float32")[:, None, None, None] * (sums / 16 - values)
    return _cast_like(blurred.clip(*bounds), images)


def _apply_stretch(images: np.ndarray, scales: np.ndarray) -> np.ndarray:
    """Scale each axis by nearest-neighbour sampling, since interpolation blurs fine texture."""
    rows, columns = (
        np.rint((np.arange(size) - (size - 1) / 2) * scale[:, None] + (size - 1) / 2)
        .clip(0, size - 1)
        .astype(int)
        for size, scale in zip(images.shape[1:3], scales, strict=True)
    )
    return np.asarray(
        images[np.arange(len(images))[:, None, None], rows[..., None], columns[:, None]]
    )


def _apply_gamma(images: np.ndarray, exponents: np.ndarray) -> np.ndarray:
    """Raise magnitudes to a power, preserving zero, signs and each image's largest magnitude."""
    magnitudes = abs(images).astype("float32")
    max_abs = magnitudes.max(axis=(1, 2, 3), keepdims=True).clip(np.finfo("float32").tiny)
    powers = (magnitudes / max_abs) ** exponents.astype("float32")[:, None, None, None]
    return _cast_like(np.sign(images) * max_abs * powers, images)


def _cast_like(values: np.ndarray, images: np.ndarray) -> np.ndarray:
    return np.asarray(values.round() if images.dtype == "uint8" else values, images.dtype)
