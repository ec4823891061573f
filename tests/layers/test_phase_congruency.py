"""PhaseCongruency on synthetic shapes."""

import numpy as np
import pytest
from scipy import ndimage
from support import assert_close, random_normal, to_numpy

from coshkeras.filters import ShearletBank
from coshkeras.layers import PhaseCongruency

SIDE, RADIUS = 96, 30
CENTRE = (SIDE - 1) / 2
DISTANCE = np.hypot(*(np.mgrid[:SIDE, :SIDE] - CENTRE))
DISC = np.clip(RADIUS - DISTANCE + 0.5, 0, 1)


def draw_ring(width):
    return np.clip(width / 2 + 0.5 - abs(DISTANCE - RADIUS), 0, 1)


def detect_features(image, **options):
    return to_numpy(PhaseCongruency(**options)(image[None, ..., None].astype("float32")))[0, ..., 0]


def sample_circle(image):
    """Return the maximum response within 1.5 pixels of the circle, at each of 180 angles."""
    angles = np.linspace(0, 2 * np.pi, 180, endpoint=False)[:, None]
    radii = RADIUS + np.linspace(-1.5, 1.5, 13)
    points = CENTRE + radii * np.sin(angles), CENTRE + radii * np.cos(angles)
    return ndimage.map_coordinates(image, points, order=0).max(axis=1)


def select_background(image):
    return image[abs(DISTANCE - RADIUS) > 3]


@pytest.mark.every_backend
def test_circle_strength_is_isotropic():
    feature_map = detect_features(DISC)
    strength = sample_circle(feature_map)
    assert strength.min() > 0.95
    assert strength.std() < 0.05 * strength.mean()
    assert select_background(feature_map).max() < 0.05


@pytest.mark.parametrize(("gain", "offset"), [(255, 0), (0.01, 0.5), (-3, 1)])
def test_output_is_invariant_to_brightness_contrast_and_polarity(gain, offset):
    assert_close(detect_features(gain * DISC + offset), detect_features(DISC), 1e-3)


def test_low_and_high_contrast_shapes_have_equal_strength():
    feature_map = detect_features(np.hstack([DISC, 0.1 * DISC]))
    assert_close(sample_circle(feature_map[:, SIDE:]), sample_circle(feature_map[:, :SIDE]), 0.02)


def test_edges_are_detected_under_blur_and_noise():
    feature_map = detect_features(
        ndimage.gaussian_filter(80 + 100 * DISC, 1) + 50**0.5 * random_normal(SIDE, SIDE)
    )
    assert sample_circle(feature_map).min() > 0.5
    assert (select_background(feature_map) > 0.25).mean() < 0.002


def test_flat_images_and_borders_have_no_edges():
    assert not detect_features(np.full((20, 30), 7.0)).any()
    assert not detect_features(np.repeat([0.0, 1.0], 30) * np.ones((20, 1)))[
        :, [0, 1, -2, -1]
    ].any()


@pytest.mark.parametrize("width", [1, 3, 5])
def test_ridge_is_detected_on_its_centerline(width):
    feature_map = detect_features(draw_ring(width), feature="ridges")
    assert sample_circle(feature_map).min() > 0.5
    assert feature_map[abs(DISTANCE - RADIUS) > max(1.5, width / 2)].max() < 0.05


def test_each_feature_ignores_the_others():
    ridge, valley = (
        detect_features(draw_ring(2), feature="ridges"),
        detect_features(-draw_ring(2), feature="valleys"),
    )
    assert_close(valley, ridge, 1e-3)
    assert_close(detect_features(-draw_ring(2), feature="lines"), ridge, 0.05)
    assert detect_features(draw_ring(2), feature="valleys").max() < 0.05
    assert detect_features(DISC, feature="lines").max() < 0.05


@pytest.mark.parametrize(("feature", "image"), [("edges", DISC), ("ridges", draw_ring(2))])
def test_orientations_are_the_circles_tangents(feature, image):
    wide = np.pad(image, [(0, 0), (0, 60)])  # The filters' own angles depend on the shape.
    layer = PhaseCongruency(feature=feature, return_orientations=True)
    feature_map, angles = (
        to_numpy(output)[0, :, :SIDE, 0] for output in layer(wide[None, ..., None])
    )
    rows, columns = np.mgrid[:SIDE, :SIDE] - CENTRE
    errors = np.angle(np.exp(2j * (angles - np.arctan2(columns, rows)))) / 2
    assert np.degrees(abs(errors[feature_map > 0.5])).max() < 3


def test_edge_map_matches_numpy():
    image = ndimage.gaussian_filter(random_normal(24, 31), 2)
    image = (image - image.min()) / np.ptp(image)
    spectra = abs(ShearletBank(2, 1, 4, 0.5, 16, 16).spectra(56, 63))
    padded = np.fft.fft2(np.pad(image, 16, "symmetric"))[..., None]
    z = np.fft.ifft2(padded * spectra, axes=(0, 1))[16:-16, 16:-16].reshape(24, 31, 2, 18)
    step, amplitude = abs(z.imag.mean(axis=2)).max(axis=2), abs(z).max(axis=(2, 3))
    ratio = step / ndimage.maximum_filter(amplitude, 17, mode="constant")
    expected = ((ratio - 0.5) / 0.3).clip(0, 1) * (step / (0.3 * amplitude.max() + 1e-4) - 1).clip(
        0, 1
    )
    assert_close(PhaseCongruency(0, 0.3)(image[None, ..., None]), expected[None, ..., None], 1e-4)
