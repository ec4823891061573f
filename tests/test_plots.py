import numpy as np
import pytest
from support import random_normal

from coshkeras import plots

IMAGE = random_normal(17, 24, 3)


@pytest.mark.parametrize(
    ("plot", "image_count"),
    [
        (plots.shearlet_bank, 60),
        (lambda: plots.magnitude_and_phase(IMAGE), 44),
        (lambda: plots.wavelet_pyramid(IMAGE, wavelet="db2"), 8),
        (plots.fourier_bessel, 6),
        (lambda: plots.confusion_matrix(np.eye(60, dtype=int), list(map(str, range(60)))), 1),
    ],
)
def test_every_panel_shows_a_nonconstant_image(plot, image_count):
    images = [image.get_array() for axes in plot().axes for image in axes.images]
    assert len(images) == image_count
    assert all(np.ptp(image) > 0 for image in images)


def test_curves_show_the_history():
    figure = plots.learning_curves({"loss": [3, 2], "val_loss": [4, 1], "accuracy": [0.1, 0.2]})
    assert [list(line.get_ydata()) for line in figure.axes[0].lines] == [[3, 2], [4, 1]]
