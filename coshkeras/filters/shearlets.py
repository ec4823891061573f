"""The complex shearlet (CoShRem) filter bank, and cropped approximations of its filters."""

from dataclasses import dataclass

import numpy as np
from scipy import fft, linalg

from coshkeras.utils.validation import check_integer, check_number

# The effective supports of CoShRem's two generators.
_HAT_SUPPORT, _GAUSSIAN_SUPPORT = 63 / 512, 74 / 512

Support = tuple[range, range]


@dataclass(frozen=True)
class ShearletBank:
    """Holds the parameters of a bank of complex shearlets, and builds its filters at any size.

    Each filter is a Mexican hat across an edge and a Gaussian along it, made analytic so
    that its real and imaginary parts are an even/odd Hilbert pair (Reisenhofer and King's
    CoShRem). Filters are ordered scale first, coarsest first.

    Args:
        scales_per_octave: Scales in each doubling of size.
        octaves: Doublings of size.
        shear_level: Gives `2**shear_level + 2` orientations. At least 2.
        alpha: How a filter's length grows with its width: 1 gives wavelets, 0.5
            shearlets and 0 ridgelets.
        wavelet_support: Pixels across the edge. Defaults to a seventh of the shorter side.
        gaussian_support: Pixels along the edge. Defaults to a fourteenth of it.

    >>> ShearletBank().spectra(32, 32).shape
    (32, 32, 20)
    """

    scales_per_octave: int = 2
    octaves: int = 1
    shear_level: int = 3
    alpha: float = 0.5
    wavelet_support: float | None = None
    gaussian_support: float | None = None

    def __post_init__(self) -> None:
        check_integer("scales_per_octave", self.scales_per_octave)
        check_integer("octaves", self.octaves)
        check_integer("shear_level", self.shear_level, minimum=2)
        check_number("alpha", self.alpha, 0, 1)
        for name in ("wavelet_support", "gaussian_support"):
            if getattr(self, name) is not None:
                check_number(name, getattr(self, name), 0.1, 1e5)

    @property
    def scales(self) -> int:
        return self.scales_per_octave * self.octaves

    @property
    def orientations(self) -> list[tuple[str, int]]:
        """The axis that each orientation oscillates along, and its shear."""
        max_shear = 2 ** (self.shear_level - 2)
        return [
            *(("columns", shear) for shear in range(max_shear + 1)),
            *(("rows", shear) for shear in range(max_shear, -max_shear - 1, -1)),
            *(("columns", shear) for shear in range(-max_shear, 0)),
        ]

    def __len__(self) -> int:
        return self.scales * len(self.orientations)

    def support(self, height: int, width: int) -> float:
        """Return `wavelet_support`, or its default on images of this size."""
        return self.wavelet_support or min(height, width) / 7

    def wavelength(self, height: int, width: int) -> float:
        """Return the peak wavelength of the middle scale, in pixels."""
        dilation = 2 ** ((self.scales - 1) / self.scales_per_octave / 2)
        return 2**0.5 * np.pi * _HAT_SUPPORT * self.support(height, width) / dilation

    def spectra(self, height: int, width: int) -> np.ndarray:
        """Return the filters' spectra, complex (height, width, filters), in `fft2`'s order."""
        spectra = [
            self._compute_spectrum(
                height, width, 2 ** (scale / self.scales_per_octave), axis, shear
            )
            for scale in range(self.scales)
            for axis, shear in self.orientations
        ]
        return np.stack(spectra, axis=-1)

    def impulse_response(self, height: int, width: int) -> np.ndarray:
        """Return the transform of a unit impulse at (0, 0): complex (height, width, filters)."""
        return fft.ifft2(self.spectra(height, width).conj(), axes=(0, 1))

    def _compute_spectrum(
        self, height: int, width: int, dilation: float, axis: str, shear: int
    ) -> np.ndarray:
        gaussian_support = self.gaussian_support or min(height, width) / 14
        length, other_length = (height, width) if axis == "rows" else (width, height)
        normal_frequencies = _compute_integer_frequencies(length)[:, None]
        tangent_frequencies = _compute_integer_frequencies(other_length)[None, :]

        angle = 2 * np.pi * normal_frequencies / length
        t = _HAT_SUPPORT * self.support(height, width) * angle / dilation
        mexican_hat = 2 * np.pi * t**2 * np.exp(-(t**2) / 2)

        max_shear = 2 ** (self.shear_level - 2)
        period = max_shear * other_length
        sheared = (
            max_shear * tangent_frequencies - shear * normal_frequencies + period / 2
        ) % period - period / 2
        u = (
            _GAUSSIAN_SUPPORT
            * gaussian_support
            * (2 * np.pi * sheared / period)
            / dilation**self.alpha
        )

        analytic = (normal_frequencies > 0 if axis == "rows" else normal_frequencies < 0) & (
            2 * normal_frequencies != -length
        )
        sign = -1 if axis == "columns" and shear < 0 else 1
        half_pixel = np.exp(0.5j * angle)
        spectrum = (sign * analytic * mexican_hat * half_pixel) * np.exp(-(u**2) / 2)
        return spectrum if axis == "rows" else spectrum.T


class TwoSidedBank(ShearletBank):
    """Follows each scale's filters with their reflections, which cover the opposite frequencies."""

    @property
    def orientations(self) -> list[tuple[str, int]]:
        return 2 * super().orientations

    def spectra(self, height: int, width: int) -> np.ndarray:
        spectra = super().spectra(height, width).reshape(height, width, self.scales, 2, -1)
        opposite = np.ix_(-np.arange(height), -np.arange(width))
        spectra[:, :, :, 1] = spectra[opposite][:, :, :, 1].conj()
        return spectra.reshape(height, width, -1)


def _compute_integer_frequencies(length: int) -> np.ndarray:
    return np.rint(fft.fftfreq(length) * length)


def get_centered_offsets(side: int, length: int) -> range:
    """Return up to `side` offsets on an axis of `length`, centered at ½ as the shearlets are."""
    return range(length) if length <= side else range(1 - side // 2, 1 + side // 2)


def crop_response(response: np.ndarray, support: Support) -> tuple[np.ndarray, float]:
    """Return the least-squares approximation of `response` that is zero outside `support`.

    Plain truncation would pass low frequencies, which dominate natural images, so the error is
    weighted by a natural image's power spectrum.

    Returns:
        The (height, width, filters) response, and the relative RMS error of its output.
    """
    height, width = response.shape[:2]
    power = (fft.fftfreq(height)[:, None] ** 2 + fft.fftfreq(width) ** 2 + 1e-4) ** -1.25
    power[0, 0] *= 100  # Mean brightness.
    spectra = fft.fft2(response, axes=(0, 1))
    y, x = (axis.ravel() for axis in np.meshgrid(*support, indexing="ij"))
    covariance = fft.ifft2(power).real[(y[:, None] - y) % height, (x[:, None] - x) % width]
    target = fft.ifft2(power[..., None] * spectra, axes=(0, 1))[y, x]

    cropped = np.zeros_like(response)
    cropped[y, x] = linalg.cho_solve(linalg.cho_factor(covariance), target)
    error = fft.fft2(cropped, axes=(0, 1)) - spectra
    error_power, total_power = (
        np.tensordot(power, abs(spectrum) ** 2).sum() for spectrum in (error, spectra)
    )
    return cropped, float(np.sqrt(error_power / total_power))
