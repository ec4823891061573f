"""The Keras layers that zoo models save under this package's name."""

import warnings

import keras
import numpy as np
import pytest
from support import assert_close, compile_inference, random_normal

from coshkeras.zoo import builtin_layers


@pytest.mark.every_backend
def test_dropout_drops_its_rate_with_a_new_mask_in_each_step():
    model = keras.Sequential([keras.Input((264,)), builtin_layers.Dropout(0.25, seed=1)])
    model.compile("sgd", "mean_absolute_error", jit_compile=keras.backend.backend() != "torch")
    ones = np.ones((50, 264))
    with warnings.catch_warnings(action="ignore"):  # The model has no weights.
        fractions = [model.train_on_batch(ones, ones / 0.75) * 0.75 for _ in range(2)]
    assert fractions[0] != fractions[1]
    assert fractions == pytest.approx([0.25] * 2, abs=0.015)
    assert_close(model.predict_on_batch(ones), ones)


@pytest.mark.skipif(keras.backend.backend() != "tensorflow", reason="specific to TensorFlow")
@pytest.mark.parametrize("jit_compile", [False, True])
def test_dropout_uses_threefry_only_under_xla(jit_compile, monkeypatch):
    import tensorflow as tf

    algorithms, layer = [], builtin_layers.Dropout(0.5)
    monkeypatch.setattr(
        tf.nn.experimental,
        "stateless_dropout",
        lambda x, *_, rng_alg=None, **__: algorithms.append(rng_alg) or x,
    )
    tf.function(lambda x: layer(x, training=True), jit_compile=jit_compile)(tf.ones((2, 3)))
    assert algorithms == ["threefry" if jit_compile else None]


@pytest.mark.parametrize(
    ("name", "expected_class", "config"),
    [
        ("Dropout", builtin_layers.Dropout, {"rate": 0.3}),
        ("BatchNormalization", keras.layers.BatchNormalization, {"momentum": 0.9}),
    ],
)
def test_saved_class_names_load(name, expected_class, config):
    identity = {"class_name": name, "registered_name": f"coshkeras>{name}"}
    layer = keras.saving.deserialize_keras_object(
        {"module": "coshkeras.zoo.stock", **identity, "config": config}
    )
    assert type(layer) is expected_class
    assert config.items() <= layer.get_config().items()


@pytest.mark.every_backend
@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("Conv2D", (5, 1)),
        ("Conv2D", (5, 1, 2)),
        ("Conv2D", (5, 3, 2)),
        ("Conv2D", (5, (2, 3), 1, "same", None, 2)),
        ("DepthwiseConv2D", (3, 1, "same")),
        ("DepthwiseConv2D", (3, 2, "same")),
    ],
)
def test_convolutions_under_xla_equal_those_of_keras(name, arguments):
    images = random_normal(2, 8, 7, 3)
    ours, reference = (
        getattr(module, name)(*arguments, use_bias=False)
        for module in (builtin_layers, keras.layers)
    )
    expected = reference(images)
    ours.build(images.shape)
    ours.set_weights(reference.get_weights())
    assert_close(compile_inference(ours)(images), expected)
