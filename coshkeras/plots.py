"""Plots of runs, searches and the fixed transforms. Each function returns a `Figure`."""

import math
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pywt
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator
from scipy import fft

from coshkeras.filters import ShearletBank, fourier_bessel_bases
from coshkeras.utils.io import PathLike, write_atomically
from coshkeras.utils.text import escape_control_characters
from coshkeras.utils.value_range import infer_max_value

__all__ = [
    "confusion_matrix",
    "evidence",
    "fourier_bessel",
    "learning_curves",
    "magnitude_and_phase",
    "mistakes",
    "save",
    "search_trials",
    "shearlet_bank",
    "wavelet_pyramid",
]

_MAX_LABELLED_CLASSES = 40
_MISTAKES_PER_ROW = 6
_MIN_EVIDENCE_RANGE = 0.1  # Smaller values do not fill the colour scale.


def save(figure: Figure, path: PathLike) -> None:
    """Write a figure to an image file, whose suffix decides the format."""
    with write_atomically(path) as temporary_path, warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing|Matplotlib currently does not support")
        figure.savefig(temporary_path, dpi=110)


def _create_grid(rows: int, columns: int, width: float, height: float) -> tuple[Figure, np.ndarray]:
    figure = Figure((width * columns, height * rows), layout="constrained")
    return figure, np.asarray(figure.subplots(rows, columns, squeeze=False))


def _draw_image(axes: Any, image: np.ndarray, cmap: str = "RdBu_r", **options: Any) -> None:
    """Draw `image` without ticks. The default colour map is centred on zero."""
    if cmap == "RdBu_r":
        limit = np.abs(image).max() or 1
        options.update(vmin=-limit, vmax=limit)
    axes.imshow(image, cmap=cmap, interpolation="nearest", **options)
    axes.set(xticks=[], yticks=[])


def _to_greyscale(image: Any) -> np.ndarray:
    return np.atleast_3d(np.asarray(image, "float64")).mean(axis=-1)


def learning_curves(history: Mapping[str, Sequence[float]]) -> Figure:
    """Plot the loss and accuracy at each epoch, from a Keras history or a run's record."""
    figure, grid = _create_grid(1, 2, 4.2, 3.2)
    for axes, metric in zip(grid[0], ("loss", "accuracy"), strict=True):
        for key, label in ((metric, "training"), (f"val_{metric}", "validation")):
            if key in history:
                axes.plot(np.arange(len(history[key])) + 1, history[key], ".-", label=label)
        axes.set(xlabel="epoch", ylabel=metric)
        axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
        axes.grid(alpha=0.3)
    grid[0, 0].legend()
    return figure


def confusion_matrix(counts: Any, class_names: Sequence[str]) -> Figure:
    """Plot `counts` by true and predicted class, shaded by their fraction of the true class."""
    counts, class_count = np.asarray(counts), len(class_names)
    inches = min(2.5 + 0.42 * class_count, 14)
    figure, grid = _create_grid(1, 1, inches, inches)
    axes, fractions = grid[0, 0], counts / counts.sum(axis=1, keepdims=True).clip(1)
    axes.imshow(fractions, cmap="Blues", vmin=0, vmax=1)
    axes.set(xlabel="predicted", ylabel="true")
    if class_count <= _MAX_LABELLED_CLASSES:
        names = [_truncate_name(name, 24) for name in class_names]
        axes.set_xticks(range(class_count), names, rotation=45, ha="right", parse_math=False)
        axes.set_yticks(range(class_count), names, parse_math=False)
        for row, column in np.argwhere(counts):
            colour = "white" if fractions[row, column] > 0.5 else "black"
            axes.text(
                column, row, counts[row, column], ha="center", va="center", color=colour, size=8
            )
    return figure


def mistakes(images: Any, rows: Sequence[Mapping[str, Any]], total: int) -> Figure:
    """Plot misclassified `images`, captioned from their `rows` of predictions.csv."""
    columns = min(max(len(rows), 3), _MISTAKES_PER_ROW)
    figure, grid = _create_grid(max(1, math.ceil(len(rows) / columns)), columns, 1.9, 2.6)
    for axes in grid.flat:
        axes.set_axis_off()
    for axes, image, row in zip(grid.flat, images, rows, strict=False):
        axes.imshow(_to_rgb(image), interpolation="nearest")
        lines = (
            _truncate_name(row["file"], keep_end=True),
            f"true: {_truncate_name(row['true_class'], 20)}",
            f"predicted: {_truncate_name(row['predicted_class'], 16)}",
            f"confidence {row['confidence']:.2f}",
        )
        axes.set_title("\n".join(lines), size=8, parse_math=False)
    subset = f"The {len(rows)} most confident of {total:,}" if total > len(rows) else f"All {total}"
    figure.suptitle(f"{subset} mistakes" if total > 1 else ("No mistakes", "One mistake")[total])
    return figure


def evidence(image: Any, heat: Any, title: str) -> Figure:
    """Plot `image` and its attribution map `heat`, from `coshkeras.training.explain`.

    Red is evidence for the class, and blue is evidence against it.
    """
    figure, grid = _create_grid(1, 2, 3, 3.3)
    rgb, limit = _to_rgb(image), max(abs(heat).max(), _MIN_EVIDENCE_RANGE)
    for axes, background in zip(grid.flat, (rgb, _to_greyscale(rgb)), strict=True):
        axes.imshow(background, cmap="gray", vmin=0, vmax=1, interpolation="nearest")
        axes.set_axis_off()
    colours = {"cmap": "RdBu_r", "vmin": -limit, "vmax": limit}
    overlay = grid[0, 1].imshow(heat, alpha=0.6, interpolation="bilinear", **colours)
    figure.colorbar(overlay, shrink=0.7, label="evidence (log-odds)")
    figure.suptitle(escape_control_characters(title), size=10, parse_math=False)
    return figure


def _to_rgb(image: Any) -> np.ndarray:
    """Convert to RGB in 0..1. Only values outside the standard ranges are min-max scaled."""
    values = np.atleast_3d(np.asarray(image, "float64"))
    values = values if values.shape[2] == 3 else _to_greyscale(values)[..., None].repeat(3, axis=2)
    low, high = 0, 255 if image.dtype == "uint8" else infer_max_value(values.max())
    if values.min() < 0 or (image.dtype != "uint8" and 0 < values.max() < high / 16):
        low, high = values.min(), values.max()
    return np.asarray(((values - low) / (high - low or 1)).clip(0, 1))


def _truncate_name(name: str, max_length: int = 26, *, keep_end: bool = False) -> str:
    name = escape_control_characters(name)
    if len(name) <= max_length:
        return name
    return "…" + name[1 - max_length :] if keep_end else name[: max_length - 1] + "…"


def search_trials(trials: Sequence[Mapping[str, Any]]) -> Figure:
    """Plot the score against the trial's number and against each hyperparameter."""
    scores = np.array([trial["score"] for trial in trials])
    succeeded = np.array([trial["status"] == "ok" for trial in trials])
    rows = [{"trial": trial["trial"], **trial["values"]} for trial in trials]
    columns = dict.fromkeys(name for row in rows for name in row)
    figure, grid = _create_grid(math.ceil(len(columns) / 3), 3, 3.4, 2.6)
    # A few outliers would compress the axis, so scores are clipped from below.
    lower_limit = max(scores.min(), scores.max() - 3 * (scores.max() - np.median(scores)) - 0.02)
    clipped_scores = scores.clip(lower_limit)
    styles = {
        "oC0": succeeded & (scores >= lower_limit),
        "vC7": succeeded & (scores < lower_limit),
        "xC3": ~succeeded,
        "*C1": np.arange(len(trials)) == scores.argmax(),
    }
    for axes, name in zip(grid.flat, columns, strict=False):
        is_active = np.array([name in row for row in rows])  # A hyperparameter may be conditional.
        values = [row[name] for row in rows if name in row]
        x = np.array([str(v) if isinstance(v, bool) else v for v in values])
        for style, selected in styles.items():
            size = 12 if "*" in style else 4
            axes.plot(
                x[selected[is_active]], clipped_scores[selected & is_active], style, markersize=size
            )
        axes.set(xlabel=name.replace("_", " "))
        if x.dtype.kind == "f" and x.min() > 0 and x.max() > 30 * x.min():
            axes.set_xscale("log")
        if x.dtype.kind == "i":
            axes.xaxis.set_major_locator(MaxNLocator(6, integer=True))
    grid[0, 0].step(
        [row["trial"] for row in rows], np.maximum.accumulate(clipped_scores), "C1", where="post"
    )
    for axes in grid.flat[len(columns) :]:
        axes.remove()
    figure.supylabel("validation macro F1")
    figure.suptitle("★ best     ▼ below the axis     × diverged or failed", size=10)
    return figure


def shearlet_bank(*, bank: ShearletBank | None = None, size: int = 64) -> Figure:
    """Plot the centre of each filter's even and odd part, and the modulus of its spectrum."""
    bank = bank or ShearletBank()
    centre = slice(size // 2 - size // 10, size // 2 + size // 10 + 1)
    filters = fft.fftshift(bank.impulse_response(size, size), axes=(0, 1))[centre, centre]
    spectra = np.abs(fft.fftshift(bank.spectra(size, size), axes=(0, 1)))
    figure, grid = _create_grid(3 * bank.scales, len(bank.orientations), 0.9, 0.9)
    for index in range(len(bank)):
        scale, orientation = divmod(index, len(bank.orientations))
        even, odd, spectrum = grid[3 * scale : 3 * scale + 3, orientation]
        _draw_image(even, filters[..., index].real)
        _draw_image(odd, filters[..., index].imag)
        _draw_image(spectrum, spectra[..., index], "magma")
    for row, axes in enumerate(grid[:, 0]):
        axes.set_ylabel(f"scale {row // 3}\n{('even', 'odd', 'spectrum')[row % 3]}", size=9)
    return figure


def magnitude_and_phase(image: Any, *, bank: ShearletBank | None = None) -> Figure:
    """Plot the shearlet coefficients of `image`. Phase fades where the magnitude is small."""
    bank, image = bank or ShearletBank(), _to_greyscale(image)
    spectra = fft.fft2(image)[..., None] * bank.spectra(*image.shape).conj()
    coefficients = fft.ifft2(spectra, axes=(0, 1))
    magnitude = np.abs(coefficients) / (np.abs(coefficients).max() or 1)
    figure, grid = _create_grid(2 * bank.scales, len(bank.orientations) + 1, 0.95, 0.95)
    for index in range(len(bank)):
        scale, orientation = divmod(index, len(bank.orientations))
        magnitude_axes, phase_axes = grid[2 * scale : 2 * scale + 2, orientation + 1]
        _draw_image(magnitude_axes, magnitude[..., index], "magma", vmin=0, vmax=1)
        phase, opacity = np.angle(coefficients[..., index]), (3 * magnitude[..., index]).clip(0, 1)
        _draw_image(phase_axes, phase, "hsv", vmin=-np.pi, vmax=np.pi, alpha=opacity)
    for row, axes in enumerate(grid[:, 0]):
        _draw_image(axes, image, "gray")
        axes.set_ylabel(f"scale {row // 2}\n{('magnitude', 'phase')[row % 2]}", size=9)
    return figure


def wavelet_pyramid(image: Any, *, wavelet: str = "haar", levels: int | None = None) -> Figure:
    """Plot `image`, its wavelet approximation, and its three detail bands at each level."""
    image = _to_greyscale(image)
    approximation, *details = pywt.wavedec2(image, wavelet, level=levels)
    figure, grid = _create_grid(3, len(details) + 1, 1.6, 1.6)
    for axes, view, name in zip(
        grid[:2, 0], (image, approximation), ("image", "smooth"), strict=True
    ):
        _draw_image(axes, view, "gray", vmin=min(0, view.min()))
        axes.set_ylabel(name)
    grid[2, 0].remove()
    for level, bands in enumerate(reversed(details), start=1):
        grid[0, level].set_title(f"level {level}", size=10)
        for axes, band, name in zip(grid[:, level], bands, ("cH", "cV", "cD"), strict=True):
            _draw_image(axes, band)
            axes.set_ylabel(name if level == 1 else "")
    return figure


def fourier_bessel(*, size: int = 5, count: int = 6) -> Figure:
    """Plot the Fourier-Bessel bases from which `DCFConv` builds its kernels."""
    figure, grid = _create_grid(1, count, 1.2, 1.4)
    for index, basis in enumerate(np.moveaxis(fourier_bessel_bases(size, count), -1, 0)):
        _draw_image(grid[0, index], basis)
        grid[0, index].set_title(f"basis {index}", size=9)
    return figure
