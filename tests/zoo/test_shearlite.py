"""shearlite's budgets, and its preset at other sizes."""

import numpy as np
import pytest
from support import assert_close

from coshkeras import zoo
from coshkeras.export import export
from coshkeras.export.formats.micro import find_minimum_arena


def make_images(*shape):
    return np.random.default_rng(0).integers(256, size=shape, dtype="uint8")


def test_photos_preset_fits_a_microcontroller(tmp_path):
    model = zoo.with_classes(zoo.shearlite(weights="photos"), [f"class {n}" for n in range(10)])
    report = export(
        model, tmp_path / "m.tflite", "micro", calibration_images=make_images(8, 64, 64, 3)
    )
    assert model.count_params() <= 100_000
    assert report.multiply_adds <= 6_000_000
    assert report.size_bytes <= 128_000
    assert report.arena_bytes <= 64_000


def test_cifar10_fits_mlperf_tinys_budget(tmp_path):
    model, images = zoo.shearlite(weights="cifar10"), make_images(8, 32, 32, 3)
    report = export(model, tmp_path / "m.tflite", "micro", calibration_images=images)
    assert report.size_bytes <= 98_496
    reference_arena = find_minimum_arena((tmp_path / "m.tflite").read_bytes())
    assert reference_arena <= 55_000
    assert reference_arena + 4_000 < report.arena_bytes <= 60_000  # A Cortex-M55 needs scratch.


def test_photos_preset_rejects_separable():
    with pytest.raises(ValueError, match="needs separable=False"):
        zoo.shearlite(weights="photos", separable=True)


@pytest.mark.parametrize("size", [(24, 24), (47, 30), (50, 101), (256, 256)])
def test_the_preset_reads_grey_as_colour_at_any_size(size):
    images = make_images(1, *size, 1)
    grey, colour = (zoo.shearlite((*size, channels), weights="photos") for channels in (1, 3))
    assert_close(grey(images), colour(images.repeat(3, axis=3)), 1e-4)


def test_the_preset_keeps_brightness():
    assert zoo.shearlite(weights="photos").get_layer("scaling").value_range == "auto"
