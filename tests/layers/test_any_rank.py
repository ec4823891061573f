"""Convolutions and pooling along one, two and three axes, against NumPy."""

import keras
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from oracles import (
    build_randomized,
    compute_layer_output,
    compute_max_pooling,
    compute_shearlets,
    compute_transposed_convolution,
)
from support import assert_close, compile_inference, compute_gradients, random_normal, to_numpy

from coshkeras import layers
from coshkeras.ops import from_complex, to_complex

parametrize_rank = pytest.mark.parametrize("rank", [1, 2, 3])
paddings = st.sampled_from(["valid", "same"])


def get_layer_class(name, rank):
    return getattr(layers, f"{name}{rank}D")


def generate_tuples(rank, minimum, maximum):
    return st.tuples(*[st.integers(minimum, maximum)] * rank)


@parametrize_rank
@given(data=st.data())
def test_convolution_matches_numpy(rank, data):
    layer_class = get_layer_class("ComplexConv", rank)
    geometry = {
        name: data.draw(generate_tuples(rank, 1, 2)) for name in ("strides", "dilation_rate")
    }
    geometry["padding"] = data.draw(st.sampled_from(layer_class.paddings))
    x = random_normal(2, *data.draw(generate_tuples(rank, 5, 8)), 12)
    size, groups = data.draw(generate_tuples(rank, 1, 3)), data.draw(st.sampled_from([1, 2, 3]))
    layer = build_randomized(layer_class(6, size, groups=groups, **geometry), x)
    expected = compute_layer_output(layer, to_complex(x), geometry)
    assert layer.compute_output_shape(x.shape) == expected.shape
    assert_close(layer(x), expected)


@parametrize_rank
def test_activation_and_pooling_equal_separate_layers(rank):
    x = random_normal(2, *[7] * rank, 4)
    layer = build_randomized(
        get_layer_class("ComplexConv", rank)(3, 3, activation="cardioid", pool_size=2), x
    )
    separate = layers.ComplexActivation("cardioid")(compute_layer_output(layer, to_complex(x), {}))
    assert_close(layer(x), getattr(keras.layers, f"AveragePooling{rank}D")(2)(separate))


def test_causal_output_is_independent_of_later_inputs():
    x = random_normal(2, 16, 4)
    changed = np.concatenate([x[:, :9], 1e6 * x[:, 9:]], axis=1)
    predict = compile_inference(build_randomized(layers.ComplexConv1D(3, 5, padding="causal"), x))
    assert (predict(x) == predict(changed)).all(axis=(0, 2)).tolist() == [True] * 9 + [False] * 7


def test_grouped_factorized_convolutions_match_numpy():
    x = random_normal(2, 8, 9, 4)
    for complex_valued, to_array in (True, to_complex), (False, to_numpy):
        layer = build_randomized(layers.DCFConv(6, 3, 3, complex_valued, groups=2), x)
        assert_close(layer(x), compute_layer_output(layer, to_array(x), {}))
    layer = build_randomized(layers.ShearletConv2D(4, 3, groups=4), x)
    assert_close(layer(x), compute_layer_output(layer, compute_shearlets(x), {}))


@given(
    generate_tuples(2, 1, 4),
    generate_tuples(2, 1, 3),
    generate_tuples(2, 1, 3),
    paddings,
    st.integers(1, 2),
)
def test_transposed_convolution_matches_numpy(size, strides, dilation_rate, padding, groups):
    x, geometry = random_normal(2, 1, 4, 8), {"strides": strides, "dilation_rate": dilation_rate}
    layer = layers.ComplexConv2DTranspose(6, size, padding=padding, groups=groups, **geometry)
    kernel, bias = map(to_complex, build_randomized(layer, x).get_weights())
    expected = (
        compute_transposed_convolution(to_complex(x), kernel, padding=padding, **geometry) + bias
    )
    assert layer.compute_output_shape(x.shape) == from_complex(expected).shape
    assert_close(layer(x), from_complex(expected))


@pytest.mark.every_backend
@pytest.mark.parametrize(("padding", "output_padding"), [("same", (1, 1)), ("valid", (0, 2))])
def test_transposed_convolution_is_aligned_with_keras(padding, output_padding):
    x, arguments = random_normal(2, 3, 4, 1), (1, (3, 4), (2, 3), padding)
    builtin = build_randomized(
        keras.layers.Conv2DTranspose(*arguments, output_padding, use_bias=False), x
    )
    layer = layers.ComplexConv2DTranspose(*arguments, output_padding=output_padding, use_bias=False)
    build_randomized(layer, from_complex(x)).set_weights(
        [from_complex(1j * to_numpy(builtin.kernel))]
    )
    assert_close(layer(from_complex(x)), from_complex(1j * to_numpy(builtin(x))))


@parametrize_rank
@given(data=st.data())
def test_max_pooling_matches_numpy(rank, data):
    size, strides = data.draw(generate_tuples(rank, 1, 3)), data.draw(generate_tuples(rank, 1, 3))
    # Integer values, so that many moduli tie.
    x, padding = (
        random_normal(2, *data.draw(generate_tuples(rank, 3, 6)), 4).round(),
        data.draw(paddings),
    )
    layer = get_layer_class("ComplexMaxPooling", rank)(size, strides, padding)
    expected = from_complex(compute_max_pooling(to_complex(x), size, strides, padding))
    assert layer.compute_output_shape(x.shape) == expected.shape
    np.testing.assert_array_equal(to_numpy(layer(x)), expected)


@pytest.mark.every_backend
def test_max_pooling_propagates_nan_and_routes_gradient_to_maximum():
    x = np.float32([[[3, 0], [-2, 4], [1, 1]]])
    layer = build_randomized(layers.ComplexMaxPooling1D(3), x)
    assert (compute_gradients(layer, x)[0][0] != 0).tolist() == [[[0, 0], [1, 1], [0, 0]]]
    x[0, 2, 0] = np.nan
    assert np.isnan(to_numpy(layer(x))).any()


def test_pooling_and_transposed_convolution_accept_dynamic_sizes():
    stack = [
        layers.ComplexMaxPooling2D(3, 2, "same"),
        layers.ComplexConv2DTranspose(2, 3, 2, groups=2),
    ]
    model = keras.Sequential([keras.Input((None, None, 4)), *stack])
    for side in (4, 5, 7):  # By the third, TensorFlow traces with the sizes unknown.
        x = random_normal(1, side, side, 4)
        assert_close(model.predict_on_batch(x), stack[1](stack[0](x)))
