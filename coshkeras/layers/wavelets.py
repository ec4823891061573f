"""The multi-resolution wavelet decomposition (MRD) and its inverse."""

from collections.abc import Sequence
from typing import Any

import pywt

from coshkeras.filters.matrices import compute_band_length
from coshkeras.layers.base import ImageLayer, register
from coshkeras.ops.tensors import Shape, Tensor
from coshkeras.ops.wavelets import decompose_haar_level, decompose_level, reconstruct_level
from coshkeras.utils.validation import check_choice, check_integer, check_integers


class _WaveletLayer(ImageLayer):
    def __init__(self, wavelet: str, mode: str, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.wavelet = check_choice("wavelet", wavelet, pywt.wavelist(kind="discrete"))
        self.mode = check_choice("mode", mode, pywt.Modes.modes)

    def compute_level_sizes(self, image_size: Sequence[int], levels: int) -> list[tuple[int, ...]]:
        """Return `image_size`, followed by the size of each level, finest first."""
        sizes = [tuple(image_size)]
        for _ in range(levels):
            sizes.append(tuple(compute_band_length(n, self.wavelet, self.mode) for n in sizes[-1]))
        return sizes

    def compute_pyramid_shapes(self, image_shape: Shape, levels: int) -> list[Shape]:
        batch, *size, channels = image_shape
        sizes = self.compute_level_sizes(size, levels)[:0:-1]
        return [
            (batch, *sizes[0], channels),
            *((batch, *level_shape, 3 * channels) for level_shape in sizes),
        ]


@register
class WaveletMRD(_WaveletLayer):
    """Computes `pywt.wavedec2` of each channel, differentiably.

    Args:
        wavelet: Any discrete wavelet that PyWavelets names, orthogonal or biorthogonal.
        levels: The number of levels. Defaults to `pywt.dwt_max_level`, and at least 1.
        mode: The signal extension mode, as in PyWavelets.

    Shapes: (batch, height, width, C) -> a list of the approximation (batch, h, w, C), then one
    (batch, h, w, 3·C) tensor for each level, coarsest first, with channels cH, cV, cD.

    >>> layer = WaveletMRD("db2", levels=2)
    >>> pyramid = layer(np.ones((1, 25, 31, 1)))
    >>> [tuple(level.shape) for level in pyramid]
    [(1, 8, 10, 1), (1, 8, 10, 3), (1, 14, 17, 3)]
    >>> tuple(layer.inverse(pyramid).shape)
    (1, 25, 31, 1)
    """

    config_attributes: tuple[str, ...] = ("wavelet", "levels", "mode")

    def __init__(
        self,
        wavelet: str = "haar",
        levels: int | None = None,
        mode: str = "symmetric",
        **kwargs: Any,
    ) -> None:
        super().__init__(wavelet, mode, **kwargs)
        self.levels = None if levels is None else check_integer("levels", levels)

    def build(self, input_shape: Shape) -> None:
        self._count_levels(input_shape)
        self.image_size = tuple(input_shape[1:3])

    def _count_levels(self, shape: Shape) -> int:
        height, width, _ = self.get_image_shape(shape)
        max_levels = max(1, pywt.dwt_max_level(min(height, width), self.wavelet))
        if (self.levels or 0) > max_levels:
            raise ValueError(
                f"`levels` can be at most {max_levels} for {self.wavelet} on a {height}x{width} "
                f"image. Received: levels={self.levels}"
            )
        return self.levels or int(max_levels)

    def call(self, inputs: Tensor) -> list[Tensor]:
        approximation, pyramid = inputs, []
        for _ in range(self._count_levels(inputs.shape)):
            if (self.wavelet, self.mode) == ("haar", "symmetric"):
                approximation, details = decompose_haar_level(approximation)
            else:
                approximation, details = decompose_level(approximation, self.wavelet, self.mode)
            pyramid.append(details)
        return [approximation, *reversed(pyramid)]

    def inverse(self, pyramid: Sequence[Tensor]) -> Tensor:
        """Reconstruct the images from `pyramid`, at the size that this layer was built for."""
        if not self.built:
            raise ValueError("`inverse` needs a built layer. Call it, or use InverseWaveletMRD.")
        layer_arguments = {"dtype": self.dtype_policy, "data_format": "channels_last"}
        return InverseWaveletMRD(self.image_size, self.wavelet, self.mode, **layer_arguments)(
            pyramid
        )

    def compute_output_shape(self, input_shape: Shape) -> list[Shape]:
        return self.compute_pyramid_shapes(input_shape, self._count_levels(input_shape))


@register
class HaarMRD(WaveletMRD):
    """Computes `WaveletMRD` for the Haar wavelet, with only sums and differences.

    An odd side repeats its last pixel, so a side of 28 gives details of side 14, 7, 4 and 2.
    """

    config_attributes = ("levels",)

    def __init__(self, levels: int | None = None, **kwargs: Any) -> None:
        super().__init__("haar", levels, "symmetric", **kwargs)


@register
class InverseWaveletMRD(_WaveletLayer):
    """Reconstructs images from the output of `WaveletMRD`.

    Args:
        image_size: Their height and width. An odd side and the next even one give details of
            the same size, so the input does not determine it.
        wavelet: As in the decomposition.
        mode: As in the decomposition.
    """

    config_attributes = ("image_size", "wavelet", "mode")

    def __init__(
        self, image_size: Any, wavelet: str = "haar", mode: str = "symmetric", **kwargs: Any
    ) -> None:
        super().__init__(wavelet, mode, **kwargs)
        self.image_size = check_integers("image_size", image_size, 2)
        self.input_spec = None

    def call(self, pyramid: Sequence[Tensor]) -> Tensor:
        self.compute_output_shape([tuple(level.shape) for level in pyramid])
        approximation, *levels = pyramid
        sizes = self.compute_level_sizes(self.image_size, len(levels))[-2::-1]
        for details, size in zip(levels, sizes, strict=True):
            approximation = reconstruct_level(approximation, details, size, self.wavelet, self.mode)
        return approximation

    def compute_output_shape(self, pyramid_shape: Sequence[Shape]) -> Shape:
        shape = (pyramid_shape[0][0], *self.image_size, pyramid_shape[0][-1])
        expected = self.compute_pyramid_shapes(shape, max(1, len(pyramid_shape) - 1))
        if [tuple(level_shape[1:]) for level_shape in pyramid_shape] != [
            level_shape[1:] for level_shape in expected
        ]:
            raise ValueError(
                f"With wavelet={self.wavelet!r}, images of image_size={self.image_size} decompose "
                f"into shapes {expected}. Received: {pyramid_shape=}"
            )
        return shape
