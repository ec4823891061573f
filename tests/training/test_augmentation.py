"""Each augmentation, against NumPy or SciPy."""

from dataclasses import asdict

import numpy as np
import pytest
from scipy import ndimage
from support import make_stripes

from coshkeras import zoo
from coshkeras.data import Split
from coshkeras.training import Batches, Recipe, fit, get_recipe
from coshkeras.training.augmentation import Augmentation


def augment_images(images, **fields):
    augmentation = Recipe(**fields).augmentation
    parameters = augmentation.sample_parameters(np.random.default_rng(0), len(images))
    return augmentation.transform_images(images.copy(), parameters), parameters


def repeat_random_image(shape, dtype="uint8", count=80):
    return np.random.default_rng(1).integers(256, size=(1, *shape)).astype(dtype).repeat(count, 0)


def to_byte_set(images):
    return {image.tobytes() for image in images}


def test_vertical_flip_gives_the_original_or_the_flipped_image():
    images = repeat_random_image((4, 5, 3))
    assert to_byte_set(augment_images(images, flip_vertical=True)[0]) == to_byte_set(
        [images[0], images[0, ::-1]]
    )


@pytest.mark.parametrize(("shape", "rotations"), [((4, 4, 3), [0, 1, 2, 3]), ((4, 5, 1), [0, 2])])
def test_rotations_keep_the_shape(shape, rotations):
    images = repeat_random_image(shape)
    expected = [np.rot90(images[0], count) for count in rotations]
    assert to_byte_set(augment_images(images, turn=True)[0]) == to_byte_set(expected)


@pytest.mark.parametrize(("dtype", "tolerance"), [("uint8", 0.51), ("float32", 0.01)])
def test_zoom_matches_scipy(dtype, tolerance):
    images = repeat_random_image((14, 19, 2), dtype)
    zoomed, parameters = augment_images(images, zoom=0.5)
    assert (parameters["zooms"].min(), parameters["zooms"].max()) == pytest.approx((1 / 1.5, 1.5))
    centre = np.array([6.5, 9])[:, None, None]
    for image, factor in zip(zoomed, parameters["zooms"], strict=True):
        coordinates = (np.mgrid[:14, :19] - centre) / factor + centre
        expected = ndimage.map_coordinates(images[0, ..., 1], coordinates, float, mode="reflect")
        np.testing.assert_allclose(
            image[..., 1], expected.clip(images.min(), images.max()), atol=tolerance
        )


@pytest.mark.parametrize(
    ("dtype", "max_value"), [("uint8", 255), ("float32", 1), ("float32", 255), ("float32", 65535)]
)
def test_gain_scales_and_saturates_at_the_maximum_value(dtype, max_value):
    images = (max_value * np.array([0, 0.2, 0.8])).astype(dtype).reshape(1, 1, 3, 1).repeat(80, 0)
    actual, parameters = augment_images(images, gain=2)
    assert 1 / 3 <= parameters["gains"].min() < 0.5 < 2.5 < parameters["gains"].max() <= 3
    expected = np.minimum(images * parameters["gains"][:, None, None, None], max_value)
    assert actual.dtype == dtype
    np.testing.assert_allclose(actual, expected, atol=max_value / 500)


def test_gain_saturates_at_the_range_of_the_split_not_of_each_image():
    images = np.float32([1] * 79 + [200]).reshape(-1, 1, 1, 1)
    batches = Batches(
        Split(images, np.zeros(80, "int32")), 1, seed=0, augmentation=Augmentation(gain=2)
    )
    assert sum(1.5 < batches[index][0].item() <= 3 for index in range(80)) > 10


def test_blur_mixes_in_a_binomial_filter():
    images = repeat_random_image((6, 7, 2), "float32")
    actual, parameters = augment_images(images, blur=0.8)
    assert -0.4 <= parameters["blurs"].min() < 0 < 0.7 < parameters["blurs"].max() <= 0.8
    kernel = np.outer([1, 2, 1], [1, 2, 1])[None, ..., None] / 16
    weights = parameters["blurs"][:, None, None, None]
    expected = (1 - weights) * images + weights * ndimage.convolve(images, kernel, mode="nearest")
    np.testing.assert_allclose(actual, expected.clip(images.min(), images.max()), atol=1e-3)


@pytest.mark.parametrize("field", ["zoom", "gain", "blur", "repeats"])
def test_negative_strengths_are_rejected(field):
    with pytest.raises(ValueError, match=f"`{field}`"):
        Recipe(**{field: -1})


@pytest.mark.parametrize("name", ["fast", "thorough", "paper"])
def test_named_recipes_preserve_pixel_values(name):
    images = np.full((80, 8, 8, 1), 100, "uint8")
    images[:, 3:5, 3:5] = 255
    actual, _ = augment_images(images, **asdict(get_recipe(name, images=len(images))))
    assert set(np.unique(actual)) <= {0, 100, 255}


def test_repeats_lengthen_an_epoch():
    model = zoo.mlp(input_shape=make_stripes(12).images.shape[1:], classes=3, hidden_size=2)
    fit(model, make_stripes(12), Recipe(epochs=1, batch_size=6, repeats=3))
    assert int(model.optimizer.iterations) == 6


def test_batches_augment_copies_and_leave_the_split_unchanged():
    images = np.zeros((300, 7, 8, 1), "uint8")
    images[:, 3, 2] = 1
    split = Split(images.copy(), np.zeros(300, "int32"))
    moved = Batches(split, 300, seed=0, augmentation=Augmentation(shift=1, flip=True))[0][0]
    positions = {(row, column) for _, row, column, _ in np.argwhere(moved)}
    assert positions == {(row, column) for row in (2, 3, 4) for column in range(1, 7)}
    np.testing.assert_array_equal(split.images, images)


def test_erase_zeroes_a_patch_in_half_of_the_images():
    erased = augment_images(np.ones((300, 8, 8, 1)), erase=0.5)[0]
    erased_counts = (erased == 0).sum(axis=(1, 2, 3))
    assert erased_counts.max() == 16
    assert (erased_counts > 0).mean() == pytest.approx(0.5, abs=0.1)


def test_a_stretch_is_centred_and_changes_the_height_half_as_much():
    box = np.pad(np.ones((300, 41, 41, 1), "uint8"), ((0, 0), (20, 20), (20, 20), (0, 0)))
    stretched = augment_images(box, stretch=0.2)[0]
    np.testing.assert_array_equal(stretched, stretched[:, ::-1, ::-1])
    heights, widths = (stretched.any(axis=axis).sum(axis=(1, 2)) for axis in (2, 1))
    assert [heights.min(), heights.max()] == pytest.approx([41 / 1.1, 41 / 0.9], abs=1.5)
    assert [widths.min(), widths.max()] == pytest.approx([41 / 1.2, 41 / 0.8], abs=1.5)


@pytest.mark.parametrize(("row", "dtype"), [([0, 50, 200], "uint8"), ([0, -0.5, 2], "float32")])
def test_gamma_changes_only_intermediate_values(row, dtype):
    images = np.tile(np.array(row, dtype)[:, None], (300, 1, 1, 1))
    dark, middle, light = augment_images(images, gamma=2)[0][:, 0, :, 0].T
    assert set(dark) == {0}
    assert set(light) == {row[2]}
    assert [(middle / row[1]).min(), (middle / row[1]).max()] == pytest.approx([0.25, 2], abs=0.05)
    assert not augment_images(0 * images, gamma=2)[0].any()


def test_prefetched_stacks_equal_single_batches_in_every_epoch():
    batches = Batches(make_stripes(20), 4, seed=0, augmentation=Augmentation(shift=1, gain=0.5))
    for epoch, ranges in enumerate([[(0, 2)], [(2, 4), (4, 5)]]):
        batches.set_epoch(epoch)
        for first, stop in ranges:
            ((images, _, _),) = batches.get_stacks(first, stop)
            np.testing.assert_array_equal(images, [batches[i][0] for i in range(first, stop)])


def test_crop_enlarges_a_region_inside_half_of_the_images():
    ramp = np.stack(np.mgrid[:41, :61], axis=-1).astype("float32")[None].repeat(200, 0)
    cropped, parameters = augment_images(ramp, crop=0.5)
    first, last = cropped[:, 0, 0], cropped[:, -1, -1]  # The region's corners, (image, axis).
    expected = np.where(parameters["is_cropped"], parameters["crop_sides"], 1).T * [40, 60]
    np.testing.assert_allclose(last - first, expected, atol=0.1)
    assert parameters["is_cropped"].mean() == pytest.approx(0.5, abs=0.1)
    assert (first.max(axis=0) > [15, 22]).all()
    assert (last.min(axis=0) < [25, 38]).all()
