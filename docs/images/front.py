"""Draw the README's figure: shearlite's fixed filters, and their responses to a photo."""

from pathlib import Path

import keras
import numpy as np
from matplotlib.figure import Figure
from PIL import Image, ImageOps
from sklearn.datasets import load_sample_image

from coshkeras import plots, zoo
from coshkeras.filters import compact_shearlets

if __name__ == "__main__":
    photo = np.asarray(ImageOps.fit(Image.fromarray(load_sample_image("flower.jpg")), (64, 64)))
    model = zoo.shearlite()
    stem = keras.Model(model.input, model.get_layer("middle_energy").output)
    energies, filters = stem.predict_on_batch(photo[None])[0], compact_shearlets(8).real
    figure = Figure((9, 2.5), layout="constrained")
    left, right = figure.subfigures(1, 2, squeeze=False, width_ratios=(1, 2.9))[0]
    left.suptitle("A 64x64 photo")
    left.subplots().imshow(photo)
    right.suptitle("shearlite's six fixed filters, and the edges that each finds")
    for index, (filter_axes, response_axes) in enumerate(right.subplots(2, 6).T):
        filter_axes.imshow(
            filters[..., index], cmap="RdBu_r", vmin=-filters.max(), vmax=filters.max()
        )
        response_axes.imshow(energies[..., index], cmap="magma", vmin=0, vmax=energies.max())
    for axes in figure.axes:
        axes.set_axis_off()
    plots.save(figure, Path(__file__).with_name("front.png"))
