"""The compact shearlets and the layers around them, against NumPy and SciPy."""

import numpy as np
import pytest
from scipy import ndimage, signal
from support import assert_close, to_numpy

from coshkeras import layers
from coshkeras.filters import compact_shearlets


def build_shearlet(size, orientation):
    """Evaluate the docstring's formula, one tap at a time."""
    if orientation >= 3:
        return build_shearlet(size, 5 - orientation).T
    angle, centre = np.radians(30 * (orientation - 1)), (size - 1) / 2
    b = centre + 1
    a = b - centre / np.sqrt(3)
    window, wave = np.zeros((size, size)), np.zeros((size, size), complex)
    for row, column in np.ndindex(size, size):
        x, y = column - centre, row - centre
        if abs(u := x + y * np.tan(angle)) < a:
            window[row, column] = np.cos(np.pi * u / 2 / a) * np.cos(np.pi * y / 2 / b)
        wave[row, column] = np.exp(2j * np.pi * (x * np.cos(angle) + y * np.sin(angle)) / 3.5)
    psi = window * wave - window * (window * wave).sum() / window.sum()
    return psi / np.sqrt((abs(psi) ** 2).sum())


def compute_coefficients(images, size, strides):
    """Return complex (batch, rows, columns, channel, orientation)."""
    extra = [(-(-side // strides) - 1) * strides + size - side for side in images.shape[1:3]]
    padded = np.pad(images, [(0, 0), *((e // 2, e - e // 2) for e in extra), (0, 0)], "reflect")
    bank = (build_shearlet(size, k)[None, ::-1, ::-1, None] for k in range(6))
    return np.stack([signal.convolve(padded, psi, "valid") for psi in bank], -1)[
        :, ::strides, ::strides
    ]


@pytest.mark.parametrize("size", [5, 7, 8, 11])
def test_filters_have_zero_mean_and_peak_at_their_orientation(size):
    bank = compact_shearlets(size)
    np.testing.assert_allclose(bank.sum(axis=(0, 1)), 0, atol=1e-12)
    y, x = np.mgrid[:size, :size]
    for k, angle in enumerate(np.radians(range(-30, 150, 30))):
        grating = np.cos(2 * np.pi * (x * np.cos(angle) + y * np.sin(angle)) / 3.5)
        assert abs(np.tensordot(grating, bank, 2)).argmax() == k


@pytest.mark.every_backend
@pytest.mark.parametrize("seed", range(8))
def test_phases_match_scipy(seed):
    rng = np.random.default_rng(seed)
    size, strides, channels = int(rng.integers(5, 10)), 1 + seed % 2, 1 + seed // 6
    images = rng.random((2, *rng.integers(6, 20, 2), channels), "float32")
    z = compute_coefficients(images, size, strides)[..., None]
    phases = abs(z) * np.cos(np.angle(z) - np.radians([0, 120, 240]))
    expected = 6 * (phases / 0.4).clip(0, 1).reshape(*z.shape[:3], -1)
    layer = layers.CompactShearlets(size, strides=strides, ceiling=0.4)
    assert_close(layer(images), expected)


def test_sum_of_phases_approximates_the_modulus():
    images = np.random.default_rng(0).random((2, 16, 16, 1), "float32")
    sums = (
        to_numpy(layers.CompactShearlets(ceiling=6)(images)).reshape(2, 8, 8, 1, 6, 3).sum(axis=-1)
    )
    ratios = sums / abs(compute_coefficients(images, 8, 2))
    assert 0.865 < ratios.min() < ratios.max() < 1.001


@pytest.mark.every_backend
def test_root_energy_interpolates_the_square_root():
    phases = 4 * np.random.default_rng(0).random((3, 5, 4, 6), "float32") ** 6
    knots = np.array([0, 1 / 64, 1 / 16, 1 / 4, 1])
    energies = phases.reshape(3, 5, 4, 2, 3).sum(axis=-1)
    assert_close(layers.RootEnergy()(phases), 6 * np.interp(energies / 6, knots, np.sqrt(knots)))


@pytest.mark.every_backend
def test_opponent_colours_match_their_definition():
    images = np.random.default_rng(0).random((2, 7, 6, 3), "float32")
    luminance, colours = layers.OpponentColours()(images)
    assert_close(luminance, images @ [[0.299], [0.587], [0.114]])
    r, g, b = np.moveaxis(ndimage.uniform_filter(images, (1, 2, 2, 1))[:, 1::2, 1::2], -1, 0)
    light, blue = 0.299 * r + 0.587 * g + 0.114 * b, b - (r + g) / 2
    assert_close(colours, 6 * np.stack([light, r - g, blue, 1 - light, g - r, -blue], -1).clip(0))


def test_grayscale_input_matches_its_rgb_conversion():
    grey = np.random.default_rng(0).random((2, 6, 6, 1), "float32")
    assert_close(layers.OpponentColours()(grey), layers.OpponentColours()(grey.repeat(3, axis=3)))


@pytest.mark.parametrize(
    ("make_layer", "shape", "message"),
    [
        (layers.CompactShearlets, (1, 3, 20, 1), "too small to reflect"),
        (layers.RootEnergy, (1, 4, 4, 4), "multiple of 3"),
        (lambda: layers.CompactShearlets(3), (1, 9, 9, 1), "`kernel_size`"),
        (lambda: layers.CompactShearlets(strides=3), (1, 9, 9, 1), "`strides`"),
    ],
)
def test_invalid_arguments_raise(make_layer, shape, message):
    with pytest.raises(ValueError, match=message):
        make_layer()(np.ones(shape, "float32"))


def test_stem_starts_with_the_phases_of_the_luminance():
    images = 0.1 * np.random.default_rng(0).random((2, 14, 19, 3), "float32")
    luminance = images @ [0.299, 0.587, 0.114]
    bank = (build_shearlet(6, k)[None, ::-1, ::-1] for k in range(6))
    z = np.stack([signal.convolve(luminance, psi, "valid") for psi in bank], -1)[:, ::4, ::4]
    phases = (z[..., None] * np.exp(-2j * np.pi * np.arange(3) / 3)).real.reshape(2, 3, 4, 18)
    assert_close(to_numpy(layers.ShearletStem()(images))[..., :18], (24 * phases).clip(0, 6))


@pytest.mark.parametrize("strides", [1, 2, 3])
def test_a_lower_stem_stride_equals_enlarging_a_smooth_image(strides):
    def sample_image(spacing, size):
        y, x = spacing * (np.mgrid[:size, :size] - (size - 1) / 2)
        return np.float32(0.4 + 0.02 * x + 0.01 * x * y - 0.02 * y * y)[None, ..., None]

    actual = layers.ShearletStem(strides)(sample_image(1, strides + 2))
    assert_close(actual, layers.ShearletStem()(sample_image(strides / 4, 6)), 1e-4)
