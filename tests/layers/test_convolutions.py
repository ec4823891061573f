"""Shearlet and convolution layers against NumPy, with the methods that their rules select."""

import keras
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from oracles import build_randomized, compute_layer_output, compute_shearlets
from support import assert_close, compute_gradients, random_normal, to_numpy

from coshkeras import layers
from coshkeras.filters import ShearletBank, fourier_bessel_bases
from coshkeras.ops import from_complex, to_complex
from coshkeras.ops.dispatch import Target, use_target

pairs = st.tuples(st.integers(1, 2), st.integers(1, 2))
geometries = st.fixed_dictionaries(
    {"strides": pairs, "dilation_rate": pairs, "padding": st.sampled_from(["valid", "same"])}
)
sizes = st.tuples(st.integers(10, 15), st.integers(10, 15))
targets = st.sampled_from([Target.KERAS, Target.FLOAT])


@given(st.integers(1, 16), st.integers(2, 20), st.integers(2, 20), st.integers(1, 3), targets)
def test_coshrem_matches_numpy(batch, height, width, channels, target):
    x = random_normal(batch, height, width, channels)
    bank = {"wavelet_support": 4, "gaussian_support": 3}
    with use_target(target):
        coefficients = layers.CoShRem(**bank)(x)
    assert_close(coefficients, from_complex(compute_shearlets(x, ShearletBank(**bank))))


@pytest.mark.every_backend
def test_large_images_match_numpy():
    x = random_normal(2, 101, 12, 2)
    assert_close(layers.CoShRem()(x), from_complex(compute_shearlets(x)))
    layer = build_randomized(layers.ShearletConv2D(2, 3, strides=(3, 2)), x)
    assert_close(layer(x), compute_layer_output(layer, compute_shearlets(x), {"strides": (3, 2)}))


@pytest.mark.skipif(keras.backend.backend() == "torch", reason="only XLA's FFT can deadlock")
def test_parallel_branches_cannot_deadlock_xla(monkeypatch):
    """XLA deadlocks on as many concurrent FFTs as it has threads, so the graph must have none."""
    inputs, x = keras.Input((96, 12, 1)), random_normal(2, 96, 12, 1)
    branches = [layers.PhaseCongruency(shear_level=2, wavelet_support=n) for n in (4, 6)]
    branches += [layers.CoShRem(shear_level=2), layers.ShearletConv2D(2, 3, shear_level=2)]
    model = keras.Model(inputs, [branch(inputs) for branch in branches])
    expected = model(x)
    for name in "fft", "fft2", "ifft2", "rfft", "irfft":
        monkeypatch.setattr(keras.ops, name, None)  # A regression fails instead of hanging.
    model.compile(jit_compile=True)
    assert_close(model.predict_on_batch(x), expected, 1e-4)


@pytest.mark.parametrize(("num_bases", "padding"), [(3, "valid"), (None, "same")])
def test_complex_images_match_numpy(num_bases, padding):
    x = random_normal(2, 8, 9, 4)
    z, rotated = to_complex(x), from_complex(1j * to_complex(x))
    transform = layers.CoShRem(complex_images=True)
    assert_close(transform(x), from_complex(compute_shearlets(z)))
    assert_close(transform(rotated), from_complex(1j * to_complex(transform(x))))
    layer = build_randomized(
        layers.ShearletConv2D(2, 3, num_bases, complex_images=True, padding=padding), x
    )
    assert_close(layer(x), compute_layer_output(layer, compute_shearlets(z), {"padding": padding}))


def test_two_sided_bank_covers_the_opposite_frequencies():
    x = random_normal(2, 8, 9, 2)
    half_planes = compute_shearlets(to_complex(x)), compute_shearlets(to_complex(x).conj()).conj()
    expected = np.stack([side.reshape(2, 8, 9, 2, 10) for side in half_planes], 4).reshape(
        2, 8, 9, 40
    )
    assert_close(layers.CoShRem(complex_images=True, two_sided=True)(x), from_complex(expected))
    layer = build_randomized(layers.ShearletConv2D(2, 3, complex_images=True, two_sided=True), x)
    assert_close(layer(x), compute_layer_output(layer, expected, {}))


@given(sizes, st.booleans(), st.sampled_from([2, 90]), geometries, targets)
def test_decomposed_convolution_matches_numpy(size, complex_valued, filters, geometry, target):
    x = random_normal(2, *size, 4)
    layer = build_randomized(layers.DCFConv(filters, 5, 3, complex_valued, **geometry), x)
    with use_target(target):
        assert_close(
            layer(x), compute_layer_output(layer, to_complex(x) if complex_valued else x, geometry)
        )


@given(sizes, st.integers(1, 2), st.sampled_from([None, 3]), geometries, targets)
def test_shearlet_convolution_matches_numpy(size, channels, num_bases, geometry, target):
    x = random_normal(10, *size, channels)
    layer = build_randomized(layers.ShearletConv2D(3, 3, num_bases, **geometry), x)
    with use_target(target):
        assert_close(layer(x), compute_layer_output(layer, compute_shearlets(x), geometry))


@pytest.mark.every_backend
@pytest.mark.parametrize("num_bases", [None, 3])
def test_fused_gradients_equal_composed(num_bases):
    x = random_normal(2, 11, 12, 2)
    fused = build_randomized(
        layers.ShearletConv2D(3, 5, num_bases, activation="relu", pool_size=2), x
    )
    second = layers.DCFConv(3, 5, 3, True) if num_bases else layers.ComplexConv2D(3, 5)
    builtin_layers = [keras.layers.ReLU(), keras.layers.AveragePooling2D(2)]
    composed = keras.Sequential(
        [keras.Input(x.shape[1:]), layers.CoShRem(), second, *builtin_layers]
    )
    composed.set_weights(fused.get_weights())
    assert_close(fused(x), composed(x))
    assert_close(compute_gradients(fused, x), compute_gradients(composed, x))


@pytest.mark.parametrize("pool_size", [(2, 3), (3, 1), (1, 2)])
@pytest.mark.parametrize("activation", ["modulus", "cardioid", "split_elu"])
def test_activation_and_pooling_equal_separate_layers(activation, pool_size):
    x = random_normal(2, 9, 11, 2)
    separate = layers.ComplexActivation(activation)(layers.CoShRem()(x))
    together = layers.CoShRem(activation=activation, pool_size=pool_size)(x)
    assert_close(together, keras.layers.AveragePooling2D(pool_size)(separate))


@pytest.mark.every_backend
def test_convolutions_accept_dynamic_sizes():
    stack = [layers.ComplexConv2D(2, 3, pool_size=2), layers.DCFConv(2, 3, padding="same")]
    model = keras.Sequential([keras.Input((None, None, 2)), *stack])
    for side in (8, 11, 14):
        x = random_normal(1, side, side, 2)
        assert_close(model.predict(x, verbose=0), stack[1](stack[0](x)))


@pytest.mark.every_backend
@pytest.mark.parametrize(
    ("layer_class", "arguments"),
    [
        (keras.layers.Conv2D, {"strides": 2, "padding": "same", "activation": "relu"}),
        (keras.layers.Conv2D, {"dilation_rate": 2, "use_bias": False}),
        (layers.ComplexConv2D, {"groups": 2, "pool_size": 2, "activation": "cardioid"}),
    ],
)
def test_from_conv_is_exact_for_a_kernel_in_the_span_of_the_bases(layer_class, arguments):
    x = random_normal(2, 11, 12, 8)
    conv = build_randomized(layer_class(4, 5, **arguments), x)
    coefficients = random_normal(6, *conv.kernel.shape[2:])
    conv.kernel.assign(np.tensordot(fourier_bessel_bases(5, 6), coefficients, 1))
    assert_close(layers.DCFConv.from_conv(conv, 6)(x), conv(x))


@given(st.sampled_from([3, 5, 7]), st.integers(1, 6))
def test_from_conv_residual_is_orthogonal_to_the_bases(size, num_bases):
    conv = build_randomized(keras.layers.Conv2D(3, size), random_normal(1, 8, 8, 2))
    residual = to_numpy(conv.kernel) - to_numpy(layers.DCFConv.from_conv(conv, num_bases).kernel)
    projection = np.einsum("ijb,ijcf->bcf", fourier_bessel_bases(size, num_bases), residual)
    assert abs(projection).max() < 1e-5 < abs(residual).max()
