"""`compress_model` meets its budget, reports true errors, and leaves the rest of a model intact."""

import keras
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import assert_close, random_normal, randomize_weights, to_numpy

from coshkeras import layers, zoo
from coshkeras.filters import fourier_bessel_bases


def build_mixed_model():
    """Return a model with real and complex layers, a nested model, and an even kernel."""
    nested = keras.Sequential([keras.layers.Conv2D(4, 5, name="conv"), keras.layers.Conv2D(4, 2)])
    stack = [
        nested,
        layers.ComplexConv2D(3, 3, name="complex_conv"),
        layers.ComplexFlatten(),
        layers.ComplexDense(6, "modulus", name="complex_dense"),
        keras.layers.Dense(12, name="dense"),
    ]
    return randomize_weights(keras.Sequential([keras.Input((9, 9, 2)), *stack]))


def get_kernels(model):
    candidates = [*model.layers[0].layers, *model.layers[1:]]
    return {layer.name: to_numpy(layer.kernel) for layer in candidates if hasattr(layer, "kernel")}


@settings(max_examples=5)
@given(st.floats(0.35, 0.95))
def test_report_matches_the_compressed_model(size):
    model = build_mixed_model()
    original = get_kernels(model)
    compressed, report = zoo.compress_model(model, size, verbose=False)
    saving = sum(row.original_size - row.size for row in report)
    assert model.count_params() - saving == compressed.count_params()
    assert size - 0.1 < compressed.count_params() / model.count_params() <= size
    assert [row.name for row in report] == ["conv", "complex_conv", "complex_dense", "dense"]
    errors = {row.name: row.relative_error for row in report}
    for name, kernel in get_kernels(compressed).items():
        error = np.linalg.norm(kernel - original[name]) / np.linalg.norm(original[name])
        assert error == pytest.approx(errors.get(name, 0), abs=1e-4)
    assert_close(get_kernels(model), original, 0)


@pytest.mark.every_backend
def test_kernels_with_exact_factorizations_keep_their_outputs(capsys, tmp_path):
    inputs, x = keras.Input((7, 7, 2)), random_normal(3, 7, 7, 2)
    conv, dense = keras.layers.Conv2D(4, 5, name="conv"), keras.layers.Dense(20, name="dense")
    features = keras.layers.Flatten()(keras.layers.BatchNormalization()(conv(inputs)))
    model = randomize_weights(keras.Model(inputs, [dense(features), dense(-features)]))
    conv.kernel.assign(np.tensordot(fourier_bessel_bases(5, 3), random_normal(3, 2, 4), 1))
    dense.kernel.assign(random_normal(36, 2) @ random_normal(2, 20))
    conv.trainable = False
    compressed, _ = zoo.compress_model(model, 28 + 16 + 132)
    assert "conv: DCFConv, 3 bases. 204 to 28 parameters (86% saved)" in capsys.readouterr().out
    assert not compressed.get_layer("conv").trainable_weights
    compressed.save(tmp_path / "model.keras")
    assert_close(keras.models.load_model(tmp_path / "model.keras")(x), model(x))


def test_zoo_model_keeps_its_metadata_and_accepts_new_classes():
    model = zoo.small_cnn((8, 8, 1), classes=2)
    model.class_names = ["cat", "dog"]
    model.adapt(images := 1000 * abs(random_normal(4, 8, 8, 1)))
    assert_close(zoo.compress_model(model, 1, verbose=False)[0](images), model(images))
    compressed, _ = zoo.compress_model(model, 0.5, verbose=False)
    assert compressed.class_names == ["cat", "dog"]
    assert compressed.metadata.preprocessing == model.metadata.preprocessing
    assert zoo.with_classes(compressed, "abc").output_shape == (None, 3)


def test_invalid_arguments_raise():
    model = keras.Sequential([keras.Input((100,)), keras.layers.Dense(100)])
    with pytest.raises(ValueError, match=r"at least 300 of the 10,100 parameters.*size=0.01"):
        zoo.compress_model(model, 0.01)
    with pytest.raises(ValueError, match="`size` must be a number"):
        zoo.compress_model(model, "half")
    with pytest.raises(ValueError, match="built functional or Sequential"):
        zoo.compress_model(keras.Sequential([keras.layers.Dense(2)]), 0.1)
