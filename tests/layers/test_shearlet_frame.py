"""ShearletMRD is a Parseval frame, and equals an FFT filter on the symmetrically extended image."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import assert_close, random_normal, to_numpy

from coshkeras.layers import ShearletMRD


def compute_frame(x, orientations):
    """Evaluate the formulas of docs/layers.md, on the whole frequency plane."""
    _, height, width, _ = x.shape
    extended = np.pad(x.astype("float64"), [(0, 0), (0, height), (0, width), (0, 0)], "symmetric")
    spectrum = np.fft.fft2(extended, axes=(1, 2))[:, :, :, None]
    v, u = np.meshgrid(*(2 * np.fft.fftfreq(2 * n) for n in (height, width)), indexing="ij")
    with np.errstate(invalid="ignore", divide="ignore"):
        t = np.nan_to_num(np.where(abs(u) <= abs(v), u / v, 2 - v / u))[..., None]
    depths = range(len(orientations) - 1, -1, -1)
    low = [*(0.5 ** (2**j * np.hypot(u, v)[..., None] / 0.7) ** 4 for j in depths), 1]
    windows = [np.sqrt(low[0])]
    for level, count in enumerate(orientations):
        d = (t * count / 4 - np.arange(count) + count / 2) % count - count / 2
        wedges = np.cos(np.pi * d / 4) ** 2 * (abs(d) < 2)
        windows.append(np.sqrt((low[level + 1] - low[level]) / 1.5) * wedges)
    bands = [np.fft.ifft2(spectrum * window[..., None], axes=(1, 2)).real for window in windows]
    return [band[:, :height, :width].reshape(*x.shape[:3], -1) for band in bands]


@pytest.mark.every_backend
def test_bands_match_numpy():
    x = random_normal(2, 9, 12, 2)
    assert_close(ShearletMRD(2, 8)(x), compute_frame(x, (4, 8)))


@given(st.integers(1, 40), st.integers(1, 40), st.integers(1, 3), st.sampled_from([4, 16, 64]))
def test_inverse_reconstructs_and_energy_is_preserved(height, width, channels, orientations):
    x, layer = random_normal(2, height, width, channels), ShearletMRD(orientations=orientations)
    bands = layer(x)
    assert_close(layer.inverse(bands), x, 1e-5)
    assert sum((to_numpy(band) ** 2).sum() for band in bands) == pytest.approx((x**2).sum(), 1e-5)


def test_large_image_round_trips():
    x, layer = np.random.default_rng(0).random((1, 130, 300, 1)), ShearletMRD()
    assert_close(layer.inverse(layer(x)), x, 1e-5)


def test_noise_gains_are_the_bands_deviations():
    impulses = np.eye(8 * 9).reshape(-1, 8, 9, 1).repeat(2, axis=-1)
    layer = ShearletMRD(2)
    deviations = [np.sqrt((to_numpy(band) ** 2).sum(0).mean((0, 1))) for band in layer(impulses)]
    assert_close(layer.noise_gains, deviations)


def test_orientations_rotate_anticlockwise_from_the_horizontal():
    rows, columns = np.mgrid[:32, :32]
    stripes = np.cos(2.0 * np.stack([rows, rows + columns, columns, rows - columns]))  # - / | \
    finest = to_numpy(ShearletMRD(1, 8)(stripes[..., None])[1])
    assert finest.std(axis=(1, 2)).argmax(axis=1).tolist() == [0, 2, 4, 6]
