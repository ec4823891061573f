"""Edge and ridge detection by the congruency of shearlet phases across scales."""

import math
from functools import lru_cache, reduce
from typing import Any

import numpy as np
from keras import ops
from scipy import fft, special

from coshkeras import activations
from coshkeras.filters import ShearletBank
from coshkeras.layers.base import register, select_arguments
from coshkeras.layers.shearlets import BANK_ARGUMENTS, BankLayer
from coshkeras.ops.chunks import map_in_chunks
from coshkeras.ops.circular import FilterRegion, convolve_circular
from coshkeras.ops.complex import from_complex, join_parts, split_parts
from coshkeras.ops.layout import fold_channels, unfold_channels
from coshkeras.ops.tensors import Shape, Tensor, promote_to_float32
from coshkeras.utils.validation import check_choice, check_number

_EPSILON = 1e-12
# The signs of the even response that each feature has. Edges use the odd response instead.
_FEATURE_SIGNS = {"edges": (), "ridges": (1,), "valleys": (-1,), "lines": (1, -1)}


@register
class PhaseCongruency(BankLayer):
    """Computes a contrast-invariant map of edges or ridges, with values from 0 to 1.

    At a step, the odd response peaks at every scale and the even one vanishes (CoShNet's section
    3.2). So the mean odd response over scales, at the best orientation, is there as large as any
    amplitude nearby. The output rises from 0 to 1 as their ratio goes from 0.5 to 0.8, which an
    edge reaches wherever it falls between pixels. It falls to 0 where the response is no larger
    than the expected response to the image's noise. The border is padded symmetrically.

    A ridge is found likewise in the even response, where the odd one also shows a slope on each
    side. The default filters find ridges from 1 to 5 pixels wide.

    Args:
        noise_threshold: In standard deviations of the response to noise, which is estimated
            from each image.
        faintest: Features weaker than this fraction of the image's strongest are dropped.
        feature: "edges"; "ridges", which are bright lines; "valleys", which are dark ones; or
            "lines", which are both.
        return_orientations: Whether to return a second map, of the feature's tangent
            direction: radians from -π/2 to π/2, anticlockwise from the horizontal as the image
            is shown. It is undefined where the first map is 0.
        wavelet_support: Increase it to detect wider features. This and the other arguments are
            those of `coshkeras.filters.ShearletBank`.

    Shapes: (batch, height, width, channels) -> the same, per channel; or a list of two such maps.

    >>> step = np.repeat([0.0, 1.0], 16) * np.ones((1, 32, 1))
    >>> edges = ops.convert_to_numpy(PhaseCongruency()(step[..., None]))
    >>> np.flatnonzero(edges[0, 9] > 0.9).tolist()
    [15, 16]
    """

    config_attributes = ("noise_threshold", "faintest", "feature", "return_orientations")

    def __init__(
        self,
        noise_threshold: float = 2.0,
        faintest: float = 0.02,
        *,
        feature: str = "edges",
        return_orientations: bool = False,
        scales_per_octave: int = 2,
        octaves: int = 1,
        shear_level: int = 4,
        alpha: float = 0.5,
        wavelet_support: float | None = 16,
        gaussian_support: float | None = 16,
        **kwargs: Any,
    ) -> None:
        super().__init__(**select_arguments(locals(), *BANK_ARGUMENTS))
        self.noise_threshold = check_number("noise_threshold", noise_threshold, 0, 100)
        self.faintest = check_number("faintest", faintest, 0, 1)
        self.feature = check_choice("feature", feature, list(_FEATURE_SIGNS))
        self.return_orientations = bool(return_orientations)

    def build(self, input_shape: Shape) -> None:
        if min(self.get_image_shape(input_shape)[:2]) < 2:
            raise ValueError(f"Images must be at least 2x2 pixels. Received: {input_shape=}")

    def call(self, inputs: Tensor) -> Tensor:
        _, height, width, channels = inputs.shape
        planes = fold_channels(promote_to_float32(inputs), channels)
        # Normalizing to [0, 1] makes the rounding error independent of brightness and contrast too.
        planes = planes - ops.min(planes, axis=(1, 2), keepdims=True)
        planes = planes / (ops.max(planes, axis=(1, 2), keepdims=True) + _EPSILON)
        strength = map_in_chunks(self._detect_features, planes, 2 * height * width * len(self.bank))
        strength = unfold_channels(ops.cast(strength, self.compute_dtype), channels)
        return [*ops.split(strength, 2, axis=-1)] if self.return_orientations else strength

    def _detect_features(self, planes: Tensor) -> Tensor:
        """Map (n, h, w, 1) to the strength and, with `return_orientations`, the orientation."""
        _, height, width, _ = planes.shape
        margin = round(self.bank.support(height, width) * 2 ** (self.bank.octaves - 1))
        # Ridges and orientations read neighboring pixels, up to 3/8 of a wavelength away.
        reads_neighbors = self.feature != "edges" or self.return_orientations
        border = (
            max(1, round(3 / 8 * self.bank.wavelength(height, width))) if reads_neighbors else 0
        )
        even, odd, gain = _compute_responses(planes, self.bank, max(margin, border), border)

        amplitude = _crop_border(
            ops.sqrt(_reduce_max_channel(even * even + odd * odd) + _EPSILON), border
        )
        # A feature's side lobes have its symmetry too, but a lower amplitude than the feature.
        local_max, side = amplitude, margin // 2 * 2 + 1
        for window in (side, 1), (1, side):
            local_max = ops.max_pool(local_max, window, 1, "same", "channels_last")
        global_max = ops.max(amplitude, axis=(1, 2), keepdims=True)
        noise = _estimate_noise_deviation(planes) * gain
        threshold = self.noise_threshold * noise + self.faintest * global_max + 1e-4

        scales = self.bank.scales
        even, odd = (sum(ops.split(part, scales, axis=-1)) / scales for part in (even, odd))
        if self.feature == "edges":
            step = _reduce_max_channel(ops.abs(_crop_border(odd, border)))
            strength = _apply_ramp(step / local_max, 0.5, 0.8) * _apply_ramp(step / threshold, 1, 2)
        else:
            strength = 0.0
            for sign in _FEATURE_SIGNS[self.feature]:
                peak_response = _reduce_max_channel(sign * _crop_border(even, border))
                slopes = _apply_ramp(
                    _compute_min_flank_slope(sign * odd, self.bank, border) / local_max, 0.3, 0.5
                )
                ridges = (
                    _apply_ramp(peak_response / local_max, 0.4, 0.6)
                    * slopes
                    * _apply_ramp(peak_response / threshold, 1, 2)
                )
                strength = ops.maximum(ridges, strength)
        if not self.return_orientations:
            return strength
        return ops.concatenate(
            [strength, _crop_border(_compute_orientations(even, odd), border - 1)], axis=-1
        )

    def compute_output_shape(self, input_shape: Shape) -> Shape | list[Shape]:
        return [input_shape, input_shape] if self.return_orientations else input_shape


def _reduce_max_channel(maps: Tensor) -> Tensor:
    return ops.max(maps, axis=-1, keepdims=True)


def _crop_border(maps: Tensor, border: int, row_offset: int = 0, column_offset: int = 0) -> Tensor:
    """Remove `border` pixels from each side of `maps`, with the crop shifted by the offsets."""
    return maps[
        :,
        border + row_offset : row_offset - border or None,
        border + column_offset : column_offset - border or None,
    ]


def _apply_ramp(x: Tensor, start: float, stop: float) -> Tensor:
    return ops.clip((x - start) / (stop - start), 0, 1)


def _compute_responses(
    planes: Tensor, bank: ShearletBank, margin: int, border: int
) -> tuple[Tensor, Tensor, float]:
    """Return the even and odd responses, extended by `border`, and their maximum noise gain."""
    size = planes.shape[1:3]
    for axis, length in enumerate(size, start=1):
        planes = ops.take(planes, np.pad(np.arange(length), margin, "symmetric"), axis=axis)
    response = _compute_centered_response(bank, *planes.shape[1:3])
    rows, columns = (range(margin - border, margin + length + border) for length in size)
    extent = FilterRegion(rows, columns, (range(len(response)), range(response.shape[1])))
    even, odd = split_parts(convolve_circular(planes, response, extent).transpose_axes("nhwc"))
    return even, odd, float(np.linalg.norm(response, axis=(0, 1)).max())


@lru_cache(maxsize=4)
def _compute_centered_response(bank: ShearletBank, height: int, width: int) -> np.ndarray:
    """Return CoShRem's filters without their half-pixel shift, which is anisotropic."""
    spectra = np.abs(bank.spectra(height, width))
    return from_complex(fft.ifft2(spectra, axes=(0, 1)))[:, :, None]


def _compute_min_flank_slope(odd: Tensor, bank: ShearletBank, border: int) -> Tensor:
    """Return the smaller of the slopes on a pixel's two sides. It is zero beside a step edge."""
    is_row_filter = np.array([axis == "rows" for axis, _ in bank.orientations])

    def compute_max_slope(side: int) -> Tensor:
        # The filters take positive frequencies along the rows, and negative ones along the columns.
        steps = sorted({side * math.ceil(border * third / 3) for third in (1, 2, 3)})
        slopes = (
            side
            * ops.where(
                is_row_filter,
                _crop_border(odd, border, row_offset=step),
                -_crop_border(odd, border, column_offset=step),
            )
            for step in steps
        )
        return reduce(ops.maximum, slopes)

    return _reduce_max_channel(ops.minimum(compute_max_slope(1), compute_max_slope(-1)))


def _compute_orientations(even: Tensor, odd: Tensor) -> Tensor:
    """Return the direction of minimum gradient of the responses, except at the outermost pixels.

    Every response is constant along a straight feature, so this is not tied to the filters' angles.
    """
    responses = join_parts(even, odd)
    row_gradient, column_gradient = (
        responses[:, 2:] - responses[:, :-2],
        responses[:, :, 2:] - responses[:, :, :-2],
    )
    # Smoothing by (1, 4, 1) along the other axis makes the differences isotropic to fourth order.
    row_gradient = row_gradient[:, :, :-2] + 4 * row_gradient[:, :, 1:-1] + row_gradient[:, :, 2:]
    column_gradient = (
        column_gradient[:, :-2] + 4 * column_gradient[:, 1:-1] + column_gradient[:, 2:]
    )
    double_angle = (
        row_gradient * row_gradient - column_gradient * column_gradient,
        2 * row_gradient * column_gradient,
    )
    return (
        activations.phase(ops.stack([ops.sum(part, axis=-1) for part in double_angle], axis=-1)) / 2
    )


def _estimate_noise_deviation(planes: Tensor) -> Tensor:
    """Estimate the noise from the median magnitude of the finest diagonal details (Donoho)."""
    details = ops.diff(ops.diff(ops.stop_gradient(planes), axis=1), axis=2) / 2
    count = details.shape[1] * details.shape[2]
    median = ops.sort(ops.reshape(ops.abs(details), (-1, count)), axis=1)[:, count // 2]
    return ops.reshape(median, (-1, 1, 1, 1)) / float(special.ndtri(0.75))
