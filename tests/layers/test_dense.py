import re

import keras
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from oracles import contract_tensor_train
from support import assert_close, random_normal, randomize_weights, to_numpy

from coshkeras import layers
from coshkeras.ops import from_complex, to_complex

mode_pairs = st.lists(st.tuples(st.integers(1, 4), st.integers(1, 4)), min_size=1, max_size=4)


@given(st.integers(1, 9), st.integers(1, 6), st.integers(1, 6))
def test_complex_dense_matches_numpy(rows, inputs, units):
    x, layer = random_normal(rows, 2 * inputs), layers.ComplexDense(units)
    layer.build(x.shape)
    kernel, bias = map(to_complex, randomize_weights(layer).get_weights())
    assert_close(layer(x), from_complex(to_complex(x) @ kernel + bias))


@given(mode_pairs, st.integers(1, 4), st.booleans())
def test_tensor_train_matches_numpy(pairs, rank, complex_valued):
    input_modes, output_modes = zip(*pairs, strict=True)
    to_array, to_layout = (to_complex, from_complex) if complex_valued else (to_numpy, to_numpy)
    layer = layers.TTDense(np.prod(output_modes), rank, input_modes, output_modes, complex_valued)
    x = random_normal(2, 3, layer.parts * np.prod(input_modes))
    layer.build(x.shape)
    *cores, bias = map(to_array, randomize_weights(layer).get_weights())
    matrix = contract_tensor_train(cores)
    assert_close(layer.kernel, to_layout(matrix))
    assert_close(layer(x), to_layout(to_array(x) @ matrix + bias))


@pytest.mark.every_backend
@pytest.mark.filterwarnings("error:With rank")
@pytest.mark.parametrize("layer_class", [keras.layers.Dense, layers.ComplexDense])
def test_from_dense_is_exact_at_full_rank(layer_class):
    dense, x = layer_class(12, activation="tanh"), random_normal(3, 24)
    dense.build(x.shape)
    expected = randomize_weights(dense)(x)
    assert_close(layers.TTDense.from_dense(dense, 99, output_modes=(2, 3, 2))(x), expected)


@pytest.mark.parametrize("layer_class", [keras.layers.Dense, layers.ComplexDense])
def test_from_dense_warns_with_the_true_relative_error(layer_class):
    dense = layer_class(12)
    dense.build((None, 24))
    with pytest.warns(UserWarning, match="With rank=2") as caught:
        layer = layers.TTDense.from_dense(dense, 2, output_modes=(2, 3, 2))
    kernel = to_numpy(dense.kernel)
    error = np.linalg.norm(to_numpy(layer.kernel) - kernel) / np.linalg.norm(kernel)
    reported = re.search(r"relative error of ([\d.]+),", str(caught[0].message))[1]
    assert float(reported) == pytest.approx(error, abs=0.0051)


def test_initial_cores_have_the_norm_of_the_dense_sample():
    initializer = keras.initializers.RandomNormal(seed=1)
    layer = layers.TTDense(60, 2, complex_valued=True, kernel_initializer=initializer)
    layer.build((None, 200))
    expected = np.linalg.norm(to_numpy(initializer((100, 120))))
    assert np.linalg.norm(to_numpy(layer.kernel)) == pytest.approx(expected, rel=1e-4)


@pytest.mark.every_backend
def test_tensor_train_builds_inside_a_traced_model():
    class Subclassed(keras.Model):
        def __init__(self):
            super().__init__()
            self.dense = layers.TTDense(4)

        def call(self, x):
            return self.dense(x)

    model = Subclassed()
    model.compile("sgd", "mse")
    assert np.isfinite(
        model.fit(random_normal(8, 12), random_normal(8, 4), verbose=0).history["loss"]
    ).all()


def test_regularizers_and_constraints_apply_to_the_kernel():
    layer = layers.ComplexDense(2, kernel_regularizer="l2", kernel_constraint="non_neg")
    model = keras.Sequential([keras.Input((4,)), layer])
    assert_close(model.losses[0], np.array(0.01 * (abs(to_complex(layer.kernel)) ** 2).sum()))
    model.compile("sgd", "mse")
    model.train_on_batch(random_normal(2, 4), random_normal(2, 4, seed=1))
    assert to_numpy(layer.kernel).min() == 0
