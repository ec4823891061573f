"""Fixed small-kernel filters, built from operators with int8 kernels on microcontrollers."""

from typing import Any

import numpy as np
from keras import ops

from coshkeras.filters.compact_shearlets import (
    ORIENTATION_COUNT,
    PHASE_COUNT,
    STEM_STRIDES,
    compute_colour_axes,
    compute_phase_filters,
    compute_stem_filters,
)
from coshkeras.layers.base import ImageLayer, register
from coshkeras.ops.tensors import Shape, Tensor, make_constant
from coshkeras.utils.validation import check_choice, check_integer, check_number

RELU6_MAX = 6.0  # Every runtime fuses ReLU6 into the preceding convolution.
_KNOTS = 4.0 ** np.arange(-3, 1)  # Of the piecewise linear approximation of the square root.


@register
class CompactShearlets(ImageLayer):
    """Filters each channel by six small complex shearlets, and rectifies the result.

    The cost is linear in the pixel count, and there are no weights. For coarser scales, apply it
    to pooled images. Reflection padding avoids false edges at the borders. The filters are
    `coshkeras.filters.compact_shearlets`.

    Each coefficient z is projected on three phases, 6·clip(Re(z·exp(-2πik/3))/ceiling, 0, 1).
    Below `ceiling` their sum is |z|·6/ceiling, or up to 13% less, so no squares are needed.

    Args:
        kernel_size: The side of the filters, at least 5. They are centred on each stride if
            this and `strides` are both even or both odd.
        strides: Pixels between coefficients. A side of n gives ceil(n/strides) of them.
        ceiling: The response at which the output saturates. The filters have unit norm.

    Returns:
        (batch, rows, columns, channels·18), ordered by channel, orientation and phase.

    >>> tuple(CompactShearlets()(np.ones((1, 64, 48, 1))).shape)
    (1, 32, 24, 18)
    """

    config_attributes = ("kernel_size", "strides", "ceiling")

    def __init__(
        self, kernel_size: int = 8, *, strides: int = 2, ceiling: float = 0.5, **kwargs: Any
    ) -> None:
        super().__init__(**kwargs)
        self.kernel_size = check_integer("kernel_size", kernel_size, minimum=5)
        self.strides = check_choice("strides", strides, (1, 2))
        self.ceiling = check_number("ceiling", ceiling, 1e-6, 1e6)

    def _compute_padding(self, side: int) -> tuple[int, int]:
        total = self.kernel_size - 1 - (side - 1) % self.strides
        return total // 2, total - total // 2

    def call(self, inputs: Tensor) -> Tensor:
        _, height, width, channels = inputs.shape
        kernel = compute_phase_filters(self.kernel_size)[:, :, None] * (RELU6_MAX / self.ceiling)
        x = ops.pad(
            inputs,
            ((0, 0), self._compute_padding(height), self._compute_padding(width), (0, 0)),
            "reflect",
        )
        convolve = ops.conv if channels == 1 else ops.depthwise_conv
        kernel = make_constant(kernel.repeat(channels, axis=2), x)
        return ops.relu6(convolve(x, kernel, self.strides, "valid", "channels_last"))

    def build(self, input_shape: Shape) -> None:
        self.compute_output_shape(input_shape)

    def compute_output_shape(self, input_shape: Shape) -> Shape:
        *sides, channels = self.get_image_shape(input_shape)
        if any(side <= max(self._compute_padding(side)) for side in sides):
            raise ValueError(
                f"The images are too small to reflect for kernel_size={self.kernel_size}. Height "
                f"and width must exceed {self.kernel_size // 2}. Received: {input_shape=}"
            )
        rows, columns = (-(-side // self.strides) for side in sides)
        return (input_shape[0], rows, columns, channels * ORIENTATION_COUNT * PHASE_COUNT)


@register
class ShearletStem(ImageLayer):
    """Turns images of values from 0 to 1 into 32 smaller maps from 0 to 6, with no weights.

    It is one unpadded convolution with ReLU6, so it is one operator on a microcontroller. The maps
    are the 18 phases that `CompactShearlets` gives for the luminance, 8 coarser edges and spots,
    and the local means of the 6 colours of `OpponentColours`. With other than one or three
    channels, there are two colour maps for each channel.

    Args:
        strides: Pixels between outputs, from 1 to 4. The kernel has `strides` + 2 pixels a side.
            A value below 4 has the effect of first enlarging the images by 4 / `strides`.

    >>> tuple(ShearletStem()(np.ones((1, 96, 64, 3))).shape)
    (1, 23, 15, 32)
    """

    config_attributes = ("strides",)

    def __init__(self, strides: int = STEM_STRIDES, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.strides = check_integer("strides", strides, maximum=STEM_STRIDES)

    def call(self, inputs: Tensor) -> Tensor:
        filters = compute_stem_filters(inputs.shape[-1], self.strides)
        kernel, bias = (make_constant(RELU6_MAX * array, inputs) for array in filters)
        return ops.relu6(ops.conv(inputs, kernel, self.strides, "valid", "channels_last") + bias)

    def build(self, input_shape: Shape) -> None:
        self.compute_output_shape(input_shape)

    def compute_output_shape(self, input_shape: Shape) -> Shape:
        *sides, channels = self.get_image_shape(input_shape)
        kernel_size, _, _, map_count = compute_stem_filters(channels, self.strides)[0].shape
        if min(sides) < kernel_size:
            raise ValueError(
                f"Height and width must be at least {kernel_size} for strides={self.strides}. "
                f"Received: {input_shape=}"
            )
        rows, columns = ((side - kernel_size) // self.strides + 1 for side in sides)
        return (input_shape[0], rows, columns, map_count)


@register
class RootEnergy(ImageLayer):
    """Sums each triple of phases from `CompactShearlets` to e, and returns about 6·√(e/6) ≤ 6.

    The root amplifies low-contrast texture relative to strong edges. It is piecewise linear,
    exact where e/6 is 0, 1/64, 1/16, 1/4 or 1, and computed as a weighted sum of clipped multiples
    of e. In int8 each term has 256 quantized values, so small energies keep their precision.

    >>> ops.convert_to_numpy(RootEnergy()(np.full((1, 1, 1, 3), 0.5))).round(3).item()
    3.0
    """

    def call(self, inputs: Tensor) -> Tensor:
        identity = np.eye(inputs.shape[-1] // PHASE_COUNT)
        slopes = np.diff(np.sqrt(_KNOTS), prepend=0) / np.diff(_KNOTS, prepend=0)
        term_weights = -np.diff(slopes, append=0) * _KNOTS
        terms = _project_and_clip(inputs, np.kron(identity, np.tile(1 / _KNOTS, (PHASE_COUNT, 1))))
        return _project_and_clip(terms, np.kron(identity, term_weights[:, None]))

    def build(self, input_shape: Shape) -> None:
        self.compute_output_shape(input_shape)

    def compute_output_shape(self, input_shape: Shape) -> Shape:
        height, width, channels = self.get_image_shape(input_shape)
        if channels % PHASE_COUNT:
            raise ValueError(
                "RootEnergy expects three phases per coefficient, so the channel count must be a "
                f"multiple of 3. Received: {input_shape=}"
            )
        return (input_shape[0], height, width, channels // PHASE_COUNT)


@register
class OpponentColours(ImageLayer):
    """Splits images with values in [0, 1] into luminance and six half-resolution colour channels.

    The colours are light, red, blue, dark, green and yellow, each from 0 to 6. Unlike red, green
    and blue, they vary independently, and a max pool of them keeps both extremes. A grayscale
    image gives the same output as its RGB conversion. With other than one or three channels, the
    luminance is the mean, and the colours are each channel and its complement.

    >>> [tuple(x.shape) for x in OpponentColours()(np.ones((1, 8, 6, 3)))]
    [(1, 8, 6, 1), (1, 4, 3, 6)]
    """

    def call(self, inputs: Tensor) -> list[Tensor]:
        channels = inputs.shape[-1]
        luma, matrix, bias = compute_colour_axes(channels)
        kernel = RELU6_MAX * np.tile(matrix / 4, (2, 2, 1, 1))  # Also averages 2x2.
        colours = ops.conv(inputs, make_constant(kernel, inputs), 2, "valid", "channels_last")
        colours += make_constant(RELU6_MAX * bias, inputs)
        return [
            inputs if channels == 1 else _project_channels(inputs, luma[:, None]),
            ops.relu6(colours),
        ]

    def compute_output_shape(self, input_shape: Shape) -> list[Shape]:
        height, width, channels = self.get_image_shape(input_shape)
        colour_count = 6 if channels == 1 else 2 * channels
        return [
            (input_shape[0], height, width, 1),
            (input_shape[0], height // 2, width // 2, colour_count),
        ]


def _project_channels(maps: Tensor, matrix: np.ndarray) -> Tensor:
    return ops.conv(maps, make_constant(matrix[None, None], maps), data_format="channels_last")


def _project_and_clip(maps: Tensor, matrix: np.ndarray) -> Tensor:
    return ops.relu6(_project_channels(maps, matrix))
