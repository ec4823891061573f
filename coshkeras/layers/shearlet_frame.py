"""The multi-resolution shearlet decomposition (MRD) and its inverse."""

from collections.abc import Sequence
from typing import Any

import keras
import numpy as np
from keras import ops

from coshkeras.layers.base import ImageLayer, register
from coshkeras.ops.shearlet_frame import analyze_frame, compute_noise_gains, synthesize_frame
from coshkeras.ops.tensors import Shape, Tensor, promote_to_float32
from coshkeras.utils.validation import check_choice, check_integer

_ORIENTATIONS = 4, 8, 16, 32, 64
_DEFAULT_LEVELS = 4


@register
class ShearletMRD(ImageLayer):
    """Decomposes each channel in a Parseval frame of real shearlets, with a low-pass band.

    Unlike `CoShRem` it is invertible: `inverse` reconstructs the image, and the bands' energies
    sum to the image's. Every band has the image's size, and the border is extended symmetrically.

    Args:
        levels: Octaves of detail. Defaults to 4, or fewer below 64 pixels a side.
        orientations: At the finest level: 4, 8, 16, 32 or 64. The next two levels have half as
            many, the two after them a quarter, and so on down to 4.

    Shapes: (batch, height, width, C) -> a list of the low-pass band, of the same shape, then one
    (batch, height, width, K·C) tensor for each level, coarsest first. The orientation varies more
    slowly than the channel. Orientation 0 is horizontal, and later ones rotate anticlockwise.

    >>> layer = ShearletMRD(levels=3)
    >>> bands = layer(np.ones((1, 25, 31, 1)))
    >>> [band.shape[-1] for band in bands], tuple(layer.inverse(bands).shape)
    ([1, 8, 8, 16], (1, 25, 31, 1))
    """

    config_attributes = ("levels", "orientations")

    def __init__(self, levels: int | None = None, orientations: int = 16, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.levels = None if levels is None else check_integer("levels", levels)
        orientations = check_integer("orientations", orientations)
        self.orientations = check_choice("orientations", orientations, _ORIENTATIONS)

    def build(self, input_shape: Shape) -> None:
        self._count_orientations(input_shape)
        self.built_shape = tuple(input_shape)

    def _count_orientations(self, shape: Shape) -> tuple[int, ...]:
        """Return the number of orientations at each level, coarsest first."""
        height, width, _ = self.get_image_shape(shape)
        max_levels = max(1, int(np.log2(min(height, width))))
        if (self.levels or 0) > max_levels:
            raise ValueError(
                f"`levels` can be at most {max_levels} on a {height}x{width} image. "
                f"Received: levels={self.levels}"
            )
        levels = self.levels or min(max(1, max_levels - 2), _DEFAULT_LEVELS)
        counts = (self.orientations >> (level + 1) // 2 for level in reversed(range(levels)))
        return tuple(max(count, _ORIENTATIONS[0]) for count in counts)

    def call(self, inputs: Tensor) -> list[Tensor]:
        bands = analyze_frame(promote_to_float32(inputs), self._count_orientations(inputs.shape))
        return [ops.cast(band, self.compute_dtype) for band in bands]

    def inverse(self, bands: Sequence[Tensor]) -> Tensor:
        """Reconstruct the images from `bands`. For modified bands, return the least-squares fit."""
        return InverseShearletMRD(dtype=self.dtype_policy, data_format="channels_last")(bands)

    @property
    def noise_gains(self) -> list[np.ndarray]:
        """The standard deviation of each output's channels, for white noise of unit variance."""
        if not self.built:
            raise ValueError(
                "`noise_gains` depends on the image size. Build or call the layer first."
            )
        _, height, width, channels = self.built_shape
        gains = compute_noise_gains(height, width, self._count_orientations(self.built_shape))
        return [np.repeat(gain, channels).astype(self.variable_dtype) for gain in gains]

    def compute_output_shape(self, input_shape: Shape) -> list[Shape]:
        counts = (1, *self._count_orientations(input_shape))
        return [(*input_shape[:3], count * input_shape[3]) for count in counts]


@register
class InverseShearletMRD(ImageLayer):
    """Reconstructs images from the output of `ShearletMRD`. Its shapes determine the frame."""

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.input_spec = None

    def call(self, bands: Sequence[Tensor]) -> Tensor:
        self.compute_output_shape(keras.tree.map_structure(lambda band: tuple(band.shape), bands))
        return ops.cast(synthesize_frame([*map(promote_to_float32, bands)]), self.compute_dtype)

    def compute_output_shape(self, bands_shape: Sequence[Shape]) -> Shape:
        lowpass, *levels = bands_shape
        if levels and isinstance(lowpass, Sequence):
            height, width, channels = self.get_image_shape(lowpass)
            valid_shapes = [(height, width, count * channels) for count in _ORIENTATIONS]
            if all(tuple(level[1:]) in valid_shapes for level in levels):
                return tuple(lowpass)
        raise ValueError(
            "InverseShearletMRD expects the list that ShearletMRD returns: the low-pass band, then "
            "levels of the same size with 4, 8, 16, 32 or 64 times its channels. "
            f"Received: {bands_shape=}"
        )
