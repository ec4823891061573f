"""Draw the figures of docs/layers.md."""

from pathlib import Path

import keras
import numpy as np
from matplotlib.figure import Figure
from scipy import ndimage

from coshkeras import layers, plots
from coshkeras.data import load_dataset


def plot_phase_congruency() -> Figure:
    rows, columns = np.mgrid[:96, :144]
    disc = np.clip(28.5 - np.hypot(rows - 48, columns - 40), 0, 1)
    diamond = np.clip(28.5 - abs(rows - 48) - abs(columns - 108), 0, 1)
    ring = np.clip(1.5 - abs(np.hypot(rows - 48, columns - 40) - 28), 0, 1)
    noise = np.random.default_rng(0).normal(0, 50**0.5, disc.shape)
    images = {
        "edges, one a tenth as strong": 60 + 150 * disc + 15 * diamond,
        "edges, with blur and noise": ndimage.gaussian_filter(60 + 150 * (disc + diamond), 1)
        + noise,
        "ridges, beside an edge": 60 + 150 * (ring + diamond) + noise,
    }
    figure = Figure((9, 6), layout="constrained")
    for column, (title, image) in zip(figure.subplots(3, 3).T, images.items(), strict=True):
        layer = layers.PhaseCongruency(feature=title.partition(",")[0], return_orientations=True)
        maps = layer(image[None, ..., None])
        strength, angles = (keras.ops.convert_to_numpy(output)[0, ..., 0] for output in maps)
        column[0].imshow(image, cmap="gray", vmin=0, vmax=255)
        column[1].imshow(strength, cmap="magma", vmin=0, vmax=1)
        column[2].imshow(angles, cmap="hsv", vmin=-np.pi / 2, vmax=np.pi / 2, alpha=strength)
        column[0].set_title(title)
        for axes in column:
            axes.set(xticks=[], yticks=[])
    return figure


if __name__ == "__main__":
    image = np.pad(load_dataset().train.images[0, ..., 0], 2)
    figures = {
        "shearlets": plots.shearlet_bank(size=128),
        "coefficients": plots.magnitude_and_phase(image),
        "pyramid": plots.wavelet_pyramid(image, levels=3),
        "bases": plots.fourier_bessel(size=7, count=6),
        "edges": plot_phase_congruency(),
    }
    for name, figure in figures.items():
        plots.save(figure, Path(__file__).with_name(f"{name}.png"))
