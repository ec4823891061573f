"""The layers that prepare pixels."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import assert_close, compute_gradients, random_normal, to_numpy

from coshkeras import layers


@given(st.integers(1, 9), st.integers(1, 130))
def test_area_resizing_matches_block_means(height, width):
    x = random_normal(2, 6, 120, 2)
    upsampled = x.repeat(height, 1).repeat(width, 2).reshape(2, height, 6, width, 120, 2)
    assert_close(layers.AreaResizing(height, width)(x), upsampled.mean(axis=(2, 4)))


@given(st.floats(1e-4, 10), st.floats(1e4, 1e8), st.sampled_from([-1, 1]))
def test_soft_root_is_sqrt_above_the_knee_and_linear_below(knee, factor, sign):
    x = sign * np.array([knee * factor, knee / factor, 0], "float32")
    expected = [sign * abs(x[0]) ** 0.5, x[1] / knee**0.5, 0]
    np.testing.assert_allclose(to_numpy(layers.SoftRoot(knee)(x)), expected, rtol=1e-4)


@pytest.mark.every_backend
def test_soft_root_has_finite_gradients_at_zero():
    zeros = np.zeros((2, 3), "float32")
    roots = [layers.SoftRoot(knee) for knee in (1, 1e-4)]
    assert not any(to_numpy(root(zeros)).any() for root in roots)
    (small_gradient,), (large_gradient,) = (compute_gradients(root, zeros)[0] for root in roots)
    assert np.all(small_gradient != 0)
    assert_close(large_gradient, 100 * small_gradient)


@pytest.mark.every_backend
@given(st.integers(2, 255))
def test_auto_scaling_keeps_brightness_at_every_bit_depth(peak):
    image = np.linspace(0, peak, 12).round().reshape(1, 2, 2, 3)
    forms = np.concatenate([image, image / 255, image * 257]).astype("float32")
    assert_close(layers.ImageScaling()(forms), np.tile(image / 255, (3, 1, 1, 1)))
    for pixels in (image, image.clip(0, 1)):
        assert_close(layers.ImageScaling()(pixels.astype("uint8")), pixels / 255)


@pytest.mark.parametrize(
    ("value_range", "expected"), [("peak", 0.25), (None, 0.25), ((0, 200), -0.125)]
)
def test_peak_and_fixed_scaling(value_range, expected):
    scaling = layers.ImageScaling(value_range, mean=0.5, deviation=2)
    assert_close(scaling(np.full((1, 1, 1, 1), 50)), np.full((1, 1, 1, 1), expected))


@pytest.mark.parametrize(
    ("values", "dtype", "expected"),
    [
        ([0, 30], "uint8", (0, 255)),
        ([0, 1], "uint8", (0, 1)),
        ([0, 0], "float32", (0, 1)),
        ([0.25, 1], "float32", (0, 1)),
        ([-20, 270], "float32", (0, 255)),
        ([9000, 60_000], "uint16", (0, 65535)),
        ([300, 4095], "uint16", (0, 4095)),
        ([3, 4], "float32", (0, 4)),
        ([-1, 1], "float32", (-1, 1)),
        ([-0.5, 3], "float32", (-0.5, 3)),
        ([-124, 152], "float32", (-124, 152)),
    ],
)
def test_adapt_infers_one_range_from_all_images(values, dtype, expected):
    scaling, images = layers.ImageScaling(), np.array(values, dtype).reshape(-1, 1, 1, 1)
    scaling.adapt(images)
    assert scaling.get_fixed_range() == expected
    assert_close(scaling(images), (images - np.float32(expected[0])) / np.ptp(expected))


@pytest.mark.parametrize(
    ("maximum", "is_sample", "expected"),
    [(1000, False, 4095), (200, False, 255), (200, True, 4095), (1, True, 1)],
)
def test_adapt_replaces_only_an_unsuitable_range(maximum, is_sample, expected):
    scaling = layers.ImageScaling()
    scaling.adapt(np.array([0, 4000.0]))
    scaling.adapt(np.array([0.0, maximum]), is_sample=is_sample)
    assert scaling.get_fixed_range() == (0, expected)


def test_unadapted_scaling_keeps_standardized_images_unless_stored_by_format_2():
    images = np.array([[-1, 1.5], [-1, 3]], "float32").reshape(2, 1, 2, 1)
    assert_close(layers.ImageScaling()(images), images)
    stored = layers.ImageScaling.from_config({"value_range": "auto"})
    assert_close(stored(images), images / np.reshape([1, 255], (2, 1, 1, 1)))
