import keras
import numpy as np
import pytest
from oracles import build_randomized
from scipy import linalg, stats
from support import assert_close, compute_gradients, random_normal, randomize_weights, to_numpy

from coshkeras import activations, initializers, layers
from coshkeras.ops import from_complex, to_complex

pytestmark = pytest.mark.every_backend


def apply_elu(x):
    return np.where(x > 0, x, np.expm1(x))


FORMULAS = {
    "split_relu": lambda z: z.real.clip(0) + 1j * z.imag.clip(0),
    "split_elu": lambda z: apply_elu(z.real) + 1j * apply_elu(z.imag),
    "modrelu": lambda z: (abs(z) - 0.5).clip(0) * np.exp(1j * np.angle(z)),
    "zrelu": lambda z: z * ((np.angle(z) >= 0) & (np.angle(z) <= np.pi / 2)),
    "cardioid": lambda z: z * (1 + np.cos(np.angle(z))) / 2,
    "modulus": np.abs,
    "phase": np.angle,
}


@pytest.mark.parametrize("name", activations.BY_NAME)
def test_activation_matches_its_formula(name):
    x = random_normal(20, 8)
    x[0] = 0
    expected, layer = FORMULAS[name](to_complex(x)), layers.ComplexActivation(name)
    assert_close(layer(x), from_complex(expected) if np.iscomplexobj(expected) else expected)
    assert np.isfinite(compute_gradients(layer, x)[0]).all()


def test_modrelu_adds_its_bias_to_the_modulus():
    layer = layers.ModReLU(keras.initializers.Constant(-0.5))
    assert to_complex(layer(from_complex([[1 + 0j]]))).tolist() == [[0.5]]


@pytest.mark.parametrize(("name", "fans"), [("complex_glorot", 450 + 360), ("complex_he", 450)])
def test_initial_moduli_are_rayleigh_and_phases_uniform(name, fans):
    weights = to_complex(initializers.get(name)((3, 3, 50, 80))).ravel()
    assert stats.kstest(abs(weights), stats.rayleigh(scale=fans**-0.5).cdf).pvalue > 1e-3
    assert stats.kstest(np.angle(weights), stats.uniform(-np.pi, 2 * np.pi).cdf).pvalue > 1e-3


@pytest.mark.parametrize("channel_major", [False, True])
def test_flatten_preserves_the_complex_layout(channel_major):
    x = random_normal(2, 3, 4, 6)
    z = to_complex(x).transpose(0, 3, 1, 2) if channel_major else to_complex(x)
    assert_close(layers.ComplexFlatten(channel_major)(x), from_complex(z.reshape(2, -1)))


def test_dropout_masks_both_parts_together():
    x, layer = random_normal(50, 40), layers.ComplexDropout(0.25)
    ratio = to_complex(layer(x, training=True)) / to_complex(x)
    assert_close(ratio, (abs(ratio) > 0) / 0.75)
    assert (ratio == 0).mean() == pytest.approx(0.25, abs=0.05)
    assert_close(layer(x), x)


def test_batch_normalization_whitens():
    x = random_normal(300, 2) @ np.array([[2, 1], [0, 0.5]], "float32") + 3
    layer = layers.ComplexBatchNormalization(momentum=0)
    layer.build(x.shape)
    gamma, beta = (
        to_numpy(weight).ravel() for weight in randomize_weights(layer).trainable_weights
    )
    whitening = linalg.inv(linalg.sqrtm(np.cov(x.T, bias=True) + 1e-4 * np.eye(2)))
    expected = (x - x.mean(axis=0)) @ whitening @ gamma[[[0, 1], [1, 2]]] + beta
    assert_close(layer(x, training=True), expected, 1e-4)
    assert_close(layer(x[:5]), expected[:5], 1e-4)


@pytest.mark.parametrize("axis", [-1, (1, 2)])
def test_layer_normalization_whitens_each_example(axis):
    x = random_normal(2, 3, 4, 10) + random_normal(2, 3, 4, 1) + 3
    layer = build_randomized(layers.ComplexLayerNormalization(axis), x)
    gamma, beta = layer.get_weights()
    pairs = x.reshape(2, 3, 4, 2, 5).swapaxes(3, 4)[..., None].astype("float64")  # Column vectors.
    axes = 3 if axis == -1 else axis
    pairs -= pairs.mean(axes, keepdims=True)
    covariance = (pairs @ pairs.mT).mean(axes, keepdims=True) + 1e-4 * np.eye(2)
    values, vectors = np.linalg.eigh(covariance)
    whitened = vectors / np.sqrt(values)[..., None, :] @ vectors.mT @ pairs
    scaled = gamma.T[:, [[0, 1], [1, 2]]] @ whitened
    assert_close(layer(x), scaled[..., 0].swapaxes(3, 4).reshape(x.shape) + beta, 1e-4)


@pytest.mark.parametrize("axis", [-1, 2, 1])
def test_concatenation_preserves_the_complex_layout(axis):
    tensors = [
        random_normal(2, 3, 4),
        random_normal(2, 5, 4) if axis == 1 else random_normal(2, 3, 6),
    ]
    expected = np.concatenate([*map(to_complex, tensors)], axis)
    assert_close(layers.ComplexConcatenate(axis)(tensors), from_complex(expected))


def test_numpy_conversion_round_trips():
    z = random_normal(2, 3) + 1j * random_normal(2, 3, seed=1)
    np.testing.assert_array_equal(to_complex(keras.ops.convert_to_tensor(from_complex(z))), z)


def test_real_to_complex_keeps_every_value_as_a_real_part():
    x, dense = random_normal(2, 3, 3), layers.ComplexDense(4, use_bias=False)
    outputs = keras.Sequential([keras.layers.Flatten(), layers.RealToComplex(), dense])(x)
    assert_close(outputs, from_complex(x.reshape(2, 9) @ to_complex(dense.kernel)))
