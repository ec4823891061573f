import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import special
from support import load_reference, random_normal

from coshkeras.filters import ShearletBank, fourier_bessel_bases, tt_svd
from coshkeras.filters.matrices import (
    build_wavelet_analysis,
    compute_area_weights,
    split_banded_matrix,
)
from coshkeras.filters.tensor_train import compute_balanced_modes
from coshkeras.layers import CoShRem
from coshkeras.ops import to_complex


@pytest.mark.parametrize(
    ("key", "bank"),
    [
        ("bank_32x32", ShearletBank()),
        ("bank_24x40_level4_octaves2_alpha08", ShearletBank(1, 2, 4, 0.8)),
    ],
)
def test_bank_matches_the_reference(key, bank):
    expected = load_reference("coshrem.npz")[key]
    centred = np.fft.fftshift(bank.spectra(*expected.shape[:2]), axes=(0, 1))
    np.testing.assert_allclose(centred, expected, rtol=0, atol=1e-5)


@pytest.mark.every_backend
def test_coefficients_match_the_reference():
    stored = load_reference("coshrem.npz")
    coefficients = to_complex(CoShRem()(stored["images"][..., None]))
    np.testing.assert_allclose(coefficients, stored["coefficients"], rtol=0, atol=1e-5)


@pytest.mark.parametrize(("size", "count"), [(3, 3), (5, 6), (7, 10)])
def test_bases_match_the_reference(size, count):
    expected = load_reference("fourier_bessel.npz")[f"size{size}"]
    expected = expected / np.linalg.norm(expected, axis=(0, 1))
    np.testing.assert_allclose(fourier_bessel_bases(size, count), expected, rtol=0, atol=1e-5)


def test_shearlet_sample_matches_the_formula():
    # Row axis, shear 1, second scale, at frequency (5, 2) of a 32x32 image.
    angle = 2 * np.pi * 5 / 32
    t = 63 * (32 / 7) / 512 * angle / 2**0.5
    u = 74 * (32 / 14) / 512 * (2 * np.pi * (2 * 2 - 5) / 64) / 2**0.25
    expected = 2 * np.pi * t**2 * np.exp(-(t**2 + u**2) / 2 + 0.5j * angle)
    assert ShearletBank().spectra(32, 32)[5, 2, 14] == pytest.approx(expected)


@given(st.integers(3, 30), st.integers(3, 30))
def test_shearlets_are_analytic_with_zero_mean(height, width):
    spectra = ShearletBank().spectra(height, width)
    mirrored = np.roll(spectra[::-1, ::-1], 1, axis=(0, 1))
    assert not (spectra * mirrored).any()
    assert np.abs(spectra).max(axis=(0, 1)).all()


def test_first_bases_match_their_definition():
    bases = fourier_bessel_bases(5, 3)
    assert bases[2, 3, 0] / bases[2, 2, 0] == pytest.approx(special.j0(2.404826 / 2.5))
    np.testing.assert_allclose(bases[..., 1].T, bases[..., 2], atol=1e-12)
    np.testing.assert_allclose(np.einsum("ija,ijb->ab", bases, bases), np.eye(3), atol=1e-12)


def test_two_cores_are_the_best_approximation():
    matrix = random_normal(12, 20) + 1j * random_normal(12, 20, seed=1)
    first, second = tt_svd(matrix, (4, 3), (5, 4), rank=3)
    rebuilt = np.einsum("aijr,rklb->ikjl", first, second).reshape(12, 20)
    values = np.linalg.svd(matrix.reshape(4, 3, 5, 4).swapaxes(1, 2).reshape(20, 12))[1]
    assert np.linalg.norm(matrix - rebuilt) == pytest.approx(np.linalg.norm(values[3:]), rel=1e-5)
    assert np.linalg.norm(first) == pytest.approx(np.linalg.norm(second))


@given(st.integers(1, 5000), st.integers(1, 4))
def test_modes_multiply_to_the_width(width, count):
    modes = compute_balanced_modes(width, count)
    assert (len(modes), np.prod(modes)) == (count, width)


@given(st.integers(1, 40), st.integers(1, 40))
def test_area_weights_average_a_finer_grid(source, target):
    x = random_normal(source)
    expected = x.repeat(target).reshape(target, source).mean(axis=1)
    np.testing.assert_allclose(compute_area_weights(source, target) @ x, expected, atol=1e-6)


def test_band_blocks_are_narrow_and_exact():
    matrix, x = build_wavelet_analysis(201, "db3", "periodization"), random_normal(201)
    blocks, columns = split_banded_matrix(matrix, 16)
    assert columns.shape[1] <= 24
    product = np.einsum("brc,bc->br", blocks, x[columns]).ravel()[: len(matrix)]
    np.testing.assert_allclose(product, matrix @ x, atol=1e-12)
