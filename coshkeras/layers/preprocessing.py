"""Scaling, compressing and resizing inside the model, so that it takes raw images."""

from typing import Any, Self

import keras
import numpy as np
from keras import ops

from coshkeras.layers.base import ImageLayer, Layer, register
from coshkeras.ops.layout import compute_max_abs, resize_by_area
from coshkeras.ops.tensors import Shape, Tensor, promote_to_float32
from coshkeras.utils.validation import check_integer, check_number
from coshkeras.utils.value_range import ValueRange, infer_max_value, infer_value_range


@register
class ImageScaling(ImageLayer):
    """Scales pixels to 0..1, then applies (x - mean)/deviation.

    Args:
        value_range: The input values that become 0 and 1.
            "auto" takes them from the training images, through `adapt`. A zoo model's `fit`
            calls that. Until then, each float image is divided by 1 if its largest magnitude is
            below 2, by 255 if that is below 512, and otherwise by 65535.
            "peak", or `None`, divides each image by its own largest magnitude.
            `(low, high)` is a fixed range.
        mean: Subtracted after scaling.
        deviation: The divisor of the result.
        adapted_range: The range that `adapt` found.
        adapted_to_uint8: Whether it found it in uint8 images. If not, "auto" maps uint8 inputs
            from 0..255 to that range.
        detect_standardized: Whether "auto", until it is adapted, divides an image by 1 if it has
            negative values and no magnitude of 32 or more.
    """

    config_attributes = (
        *("value_range", "mean", "deviation"),
        *("adapted_range", "adapted_to_uint8", "detect_standardized"),
    )

    def __init__(
        self,
        value_range: str | ValueRange | None = "auto",
        *,
        mean: float = 0.0,
        deviation: float = 1.0,
        adapted_range: ValueRange | None = None,
        adapted_to_uint8: bool = False,
        detect_standardized: bool = True,
        **kwargs: Any,
    ) -> None:
        # 16-bit pixels overflow float16, so they are cast only after scaling.
        super().__init__(**{**kwargs, "autocast": False})
        self.value_range = _parse_value_range(value_range)
        self.mean, self.deviation = float(mean), float(deviation)
        self.adapted_range = adapted_range and (adapted_range[0], adapted_range[1])
        self.adapted_to_uint8, self.detect_standardized = adapted_to_uint8, detect_standardized

    def adapt(self, images: np.ndarray, *, is_sample: bool = False) -> None:
        """Fix the range of "auto" from training images. An earlier range is kept if it suits them.

        Args:
            images: The training images.
            is_sample: Whether they are only part of those. A sample may be darker than the whole,
                so it replaces an earlier range only if that is wrong by a factor over 128.
        """
        if self.value_range == "auto":
            tolerance = 128 if is_sample else 8
            self.adapted_range = infer_value_range(images, self.adapted_range, tolerance)
            self.adapted_to_uint8 = bool(images.dtype == "uint8")
            if self.adapted_to_uint8 and not is_sample and images.max() == 1:
                self.adapted_range = 0.0, 1.0  # Binary masks.

    def get_input_range(self) -> ValueRange | None:
        """Return black and white in the type of the images that `adapt` saw, if it was called."""
        if not self.adapted_range:
            return None
        return (0.0, 255.0) if self.adapted_to_uint8 else self.get_fixed_range()

    def get_fixed_range(self) -> ValueRange | None:
        """Return the range of every image, or `None` if each image has its own."""
        if isinstance(self.value_range, str):
            return self.adapted_range and (self.adapted_range[0], self.adapted_range[1])
        return self.value_range[0], self.value_range[1]

    def convert_uint8(self, inputs: Any) -> Any:
        """Map uint8 pixels to the range that "auto" expects. Other inputs are returned as they are.

        This has to precede any cast to float, after which 1 could mean white or nearly black.
        """
        is_uint8 = "uint8" in str(getattr(inputs, "dtype", ""))
        is_converted = is_uint8 and self.value_range == "auto" and not self.adapted_to_uint8
        if not is_converted or isinstance(inputs, keras.KerasTensor):
            return inputs
        low, high = self.adapted_range or (0, 1)
        return ops.cast(inputs, self.variable_dtype) / 255 * (high - low) + low

    def __call__(self, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        return super().__call__(self.convert_uint8(inputs), *args, **kwargs)

    def call(self, inputs: Tensor) -> Tensor:
        x = promote_to_float32(inputs)
        if fixed_range := self.get_fixed_range():
            low, high = fixed_range
            x = (x - low) / (high - low)
        else:
            x = x / self._compute_divisors(x)[:, None, None, None]
        if (self.mean, self.deviation) != (0, 1):
            x = (x - self.mean) / self.deviation
        return ops.cast(x, self.compute_dtype)

    def _compute_divisors(self, x: Tensor) -> Tensor:
        max_abs = compute_max_abs(x)
        if self.value_range == "peak":
            return ops.where(max_abs == 0, 1.0, max_abs)
        if self.detect_standardized:
            is_standardized = ops.logical_and(ops.min(x, axis=(1, 2, 3)) < 0, max_abs < 32)
            max_abs = ops.where(is_standardized, 1.0, max_abs)
        return ops.cast(infer_max_value(max_abs, ops), x.dtype)

    def compute_output_shape(self, input_shape: Shape) -> Shape:
        return input_shape

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Self:
        return cls(**{"detect_standardized": False, **config})  # Format 2 lacks the key.

    def save_own_variables(self, store: Any) -> None:
        if self.value_range == "auto":
            flags = self.detect_standardized, self.adapted_to_uint8
            store["adaptation"] = np.array([*flags, *(self.adapted_range or ())], "float64")
        if self.value_range != "peak":
            store["value_range"] = np.array(() if self.value_range == "auto" else self.value_range)

    def load_own_variables(self, store: Any) -> None:
        """Replace "auto" with the scaling that the loaded weights were trained under."""
        if self.value_range != "auto":
            return
        stored = {key: np.asarray(store[key]).tolist() for key in store.keys()}  # noqa: SIM118
        # A file that records no range, such as any of format 1, means "peak".
        self.value_range = _parse_value_range(stored.get("value_range", "peak") or "auto")
        detect_standardized, adapted_to_uint8, *bounds = stored.get("adaptation", (False, False))
        self.detect_standardized = bool(detect_standardized)
        self.adapted_to_uint8, self.adapted_range = bool(adapted_to_uint8), tuple(bounds) or None


def _parse_value_range(value: Any) -> str | ValueRange:
    if value is None or (isinstance(value, str) and value in ("auto", "peak")):
        return value or "peak"
    bounds = np.asarray(value)
    is_pair = bounds.shape == (2,) and bounds.dtype.kind in "iuf"
    if not (is_pair and -np.inf < bounds[0] < bounds[1] < np.inf):
        raise ValueError(
            f'`value_range` must be "auto", "peak" or (low, high). Received: value_range={value!r}'
        )
    return float(bounds[0]), float(bounds[1])


@register
class SoftRoot(Layer):
    """x/√(|x| + knee): the signed square root, made linear near zero.

    A true root is infinitely steep there, and would magnify rounding errors in blank regions.

    Args:
        knee: The magnitude of the transition from linear to square root.

    >>> ops.convert_to_numpy(SoftRoot(knee=1)(np.array([-3.0, 0.0]))).round(3).tolist()
    [-1.5, 0.0]
    """

    config_attributes = ("knee",)

    def __init__(self, knee: float = 0.001, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.knee = check_number("knee", knee, 1e-4, 1e4)

    def call(self, inputs: Tensor) -> Tensor:
        x = promote_to_float32(inputs)
        return ops.cast(x * ops.rsqrt(ops.abs(x) + self.knee), self.compute_dtype)

    def compute_output_shape(self, input_shape: Shape) -> Shape:
        return input_shape


@register
class AreaResizing(ImageLayer):
    """Resizes by averaging the area that each output pixel covers: adaptive average pooling.

    It is linear and treats channels alike, so it suits real and complex maps.

    >>> tuple(AreaResizing(5, 5)(np.ones((1, 13, 9, 2))).shape)
    (1, 5, 5, 2)
    """

    config_attributes = ("height", "width")

    def __init__(self, height: int, width: int, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.height = check_integer("height", height)
        self.width = check_integer("width", width)

    def call(self, inputs: Tensor) -> Tensor:
        return resize_by_area(inputs, self.height, self.width)

    def compute_output_shape(self, input_shape: Shape) -> Shape:
        return (input_shape[0], self.height, self.width, self.get_image_shape(input_shape)[2])
