"""Compare denoising by `ShearletMRD` and PyWavelets: `python -m benchmarks.denoising DIRECTORY`.

DIRECTORY holds data sets as NAME.npz, with `x_train` and `x_test`. Every transform's settings are
searched in the same way, on images that are not scored.
"""

import sys
import warnings
from collections.abc import Callable, Sequence
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
import pywt
from keras import ops
from matplotlib import cbook
from PIL import Image, ImageOps
from sklearn.datasets import load_sample_images

from coshkeras import layers
from harness import Record
from harness.timing import save_record

Bands = list[np.ndarray]
Transform = tuple[Callable[[np.ndarray], Bands], Callable[[Bands], np.ndarray]]
TransformFactory = Callable[[Any, int], Transform]

TUNING_IMAGE_COUNT, TEST_IMAGE_COUNT = 16, 100
SPATIAL_AXES = (1, 2)
PADDING = 16  # The stationary transform is circular, so its input is padded by reflection.
WAVELETS = pywt.wavelist(kind="discrete")
# A mode of `pywt.threshold`, and its threshold in standard deviations of each band's noise.
SHRINKAGES = [
    (mode, float(threshold))
    for mode, minimum in (("hard", 2.2), ("garrote", 1.2), ("soft", 0.8))
    for threshold in np.arange(minimum, minimum + 1.5, 0.2).round(1)
]
SEARCH_SPACE: dict[str, Sequence[Any]] = {
    "shrinkage": SHRINKAGES,
    "levels": [2, 3, 4, 5],
    "finest": [0.85, 1, 1.15, 1.3, 1.5, 1.8],  # A factor on the finest level's threshold.
}
SEARCH_ORDER = "shrinkage", "filters", "levels", "finest", "shrinkage"


def stack_orientations(coefficients: Sequence[Any]) -> Bands:
    approximation, *levels = coefficients
    return [approximation, *(np.concatenate(level, axis=-1) for level in levels)]


def split_orientations(bands: Bands) -> list[Any]:
    approximation, *levels = bands
    return [approximation, *(tuple(np.split(level, 3, axis=-1)) for level in levels)]


def make_decimated_transform(wavelet: str, levels: int) -> Transform:
    return (
        lambda x: stack_orientations(pywt.wavedec2(x, wavelet, "symmetric", levels, SPATIAL_AXES)),
        lambda bands: pywt.waverec2(split_orientations(bands), wavelet, "symmetric", SPATIAL_AXES),
    )


def make_stationary_transform(wavelet: str, levels: int) -> Transform:
    def decompose_images(images: np.ndarray) -> Bands:
        padded = np.pad(images, [(0, 0), (PADDING,) * 2, (PADDING,) * 2, (0, 0)], "symmetric")
        coefficients = pywt.swt2(padded, wavelet, levels, axes=SPATIAL_AXES, trim_approx=True)
        return stack_orientations(coefficients)

    def reconstruct_images(bands: Bands) -> np.ndarray:
        padded = pywt.iswt2(split_orientations(bands), wavelet, axes=SPATIAL_AXES)
        return padded[:, PADDING:-PADDING, PADDING:-PADDING]

    return decompose_images, reconstruct_images


def make_shearlet_transform(orientations: int, levels: int) -> Transform:
    frame = layers.ShearletMRD(levels, orientations)
    return (
        lambda x: [*map(ops.convert_to_numpy, frame(x))],
        lambda bands: ops.convert_to_numpy(frame.inverse(bands)),
    )


# Each transform, the `filters` setting that its search starts from, and the candidates for it.
TRANSFORMS: dict[str, tuple[TransformFactory, Any, Sequence[Any]]] = {
    "wavelet": (make_decimated_transform, "sym4", WAVELETS),
    "stationary": (
        make_stationary_transform,
        "db2",
        [name for name in WAVELETS if pywt.Wavelet(name).dec_len <= 12],
    ),
    "shearlets": (make_shearlet_transform, 16, [4, 8, 16, 32]),
}


def make_scorer(
    make_transform: TransformFactory, clean: np.ndarray, noise_std: float
) -> Callable[..., np.ndarray]:
    """Return a function from settings to each image's peak signal-to-noise ratio, in decibels."""
    generator = np.random.default_rng(0)
    noise, calibration_noise = generator.normal(0, noise_std, (2, *clean.shape)).astype("float32")

    @lru_cache(maxsize=1)
    def decompose_noisy_images(filters: Any, levels: int) -> tuple[Bands, Bands, Any]:
        decompose, reconstruct = make_transform(filters, levels)
        noise_bands = decompose(calibration_noise[:TUNING_IMAGE_COUNT])
        band_stds = [band.std(axis=(0, *SPATIAL_AXES)) for band in noise_bands]
        return decompose(clean + noise), band_stds, reconstruct

    def compute_psnr(
        filters: Any, levels: int, shrinkage: tuple[str, float], finest: float
    ) -> np.ndarray:
        (approximation, *details), band_stds, reconstruct = decompose_noisy_images(filters, levels)
        (mode, threshold), factors = shrinkage, [*[1] * (levels - 1), finest]
        thresholded = [
            pywt.threshold(band / std, threshold * factor, mode) * std
            for band, std, factor in zip(details, band_stds[1:], factors, strict=True)
        ]
        errors = reconstruct([approximation, *thresholded]).clip(0, 255) - clean
        return 10 * np.log10(255**2 / np.mean(errors**2, axis=(1, 2, 3), dtype=float))

    return compute_psnr


def search_settings(
    compute_psnr: Callable[..., np.ndarray], initial_filters: Any, filters: Sequence[Any]
) -> Record:
    """Return the best settings of a coordinate search."""
    best = {"filters": initial_filters, "levels": 4, "shrinkage": ("hard", 3.0), "finest": 1}
    for name in SEARCH_ORDER:
        trials = [{**best, name: value} for value in {**SEARCH_SPACE, "filters": filters}[name]]
        best = max(trials, key=lambda settings: compute_psnr(**settings).mean())
    return best


def measure_case(
    name: str, tuning_images: np.ndarray, test_images: np.ndarray, noise_std: float
) -> Record:
    case: Record = {"images": name, "shape": test_images.shape, "deviation": noise_std}
    for label, (make_transform, initial_filters, filters) in TRANSFORMS.items():
        tuning_scorer = make_scorer(make_transform, tuning_images, noise_std)
        settings = search_settings(tuning_scorer, initial_filters, filters)
        decibels = make_scorer(make_transform, test_images, noise_std)(**settings)
        case[label] = {"settings": settings, "decibels": decibels.round(2).tolist()}
        print(name, noise_std, label, settings, f"{decibels.mean():.2f} dB", flush=True)
    return case


def load_photos() -> tuple[np.ndarray, np.ndarray]:
    """Return scikit-learn's and Matplotlib's photos for tuning, and PyWavelets' for testing."""
    photos = [*map(Image.fromarray, load_sample_images().images)]
    photos.append(Image.open(cbook.get_sample_data("grace_hopper.jpg", asfileobj=False)))
    tuning = np.stack(
        [np.asarray(ImageOps.fit(photo.convert("L"), (256, 256))) for photo in photos]
    )
    test = np.stack([pywt.data.aero(), pywt.data.ascent(), pywt.data.camera()])
    return tuning[..., None].astype("float32"), test[..., None].astype("float32")


def sample_images(images: np.ndarray, count: int) -> np.ndarray:
    """Return `count` evenly spaced images as float32."""
    return images[np.linspace(0, len(images) - 1, count, dtype=int)].astype("float32")


if __name__ == "__main__":
    warnings.filterwarnings("ignore", "Level value")  # Long wavelets get as many levels as others.
    cases = [measure_case("photos", *load_photos(), noise_std) for noise_std in (10, 25, 50)]
    for path in sorted(Path(sys.argv[1]).glob("*.npz")):
        arrays = np.load(path)
        tuning_images = sample_images(arrays["x_train"], TUNING_IMAGE_COUNT)
        test_images = sample_images(arrays["x_test"], TEST_IMAGE_COUNT)
        cases.append(measure_case(path.stem, tuning_images, test_images, 25))
    save_record("denoising", "python -m benchmarks.denoising DIRECTORY", cases=cases)
