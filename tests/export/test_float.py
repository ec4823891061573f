"""Float files, run in their real runtimes."""

import keras
import numpy as np
import onnxruntime
import pytest
import tensorflow as tf
from support import MODELS, to_numpy

from coshkeras import zoo
from coshkeras.export import export, load_exported, tracing
from coshkeras.export.formats import litert

FORMATS = "litert", "onnx", "saved_model"


def make_images(count, shape):
    return np.random.default_rng(count).integers(256, size=(count, *shape)).astype("float32")


def assert_matches_at_batches_1_and_7(model, run):
    for images in (make_images(count, model.input_shape[1:]) for count in (1, 7)):
        np.testing.assert_allclose(run(images), to_numpy(model(images)), rtol=0, atol=1e-4)


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("name", MODELS)
def test_every_model_matches_keras(name, format, tmp_path):
    model = zoo.build_model(name, input_shape=(21, 35, 3), classifier_activation=None)
    export(model, tmp_path / "file", format)
    assert_matches_at_batches_1_and_7(model, load_exported(tmp_path / "file"))


@pytest.mark.parametrize("format", ["litert", "onnx"])
@pytest.mark.parametrize(
    ("name", "shape", "arguments"),
    [
        ("tiny_coshnet", (256, 200, 1), {}),
        ("tiny_coshnet", (260, 33, 1), {"max_size": None}),
        ("wavpool", (120, 31, 1), {"wavelet": "db2", "hidden_size": 8}),
    ],
)
def test_large_images_match_keras(name, shape, arguments, format, tmp_path):
    model = zoo.build_model(name, input_shape=shape, classifier_activation=None, **arguments)
    assert (
        export(model, tmp_path / "file", format, check_images=make_images(2, shape)).max_error
        < 1e-4
    )


@pytest.mark.parametrize(
    ("name", "max_multiply_adds", "max_bytes"),
    [("shearnet", 100e6, 1.3e6), ("tiny_coshnet", 100e6, 4.6e6), ("coshnet", 200e6, 10e6)],
)
def test_shearlets_on_photos_are_cheap(name, max_multiply_adds, max_bytes, tmp_path):
    """As a direct convolution of the image size, each would take over 2,000M multiply-adds."""
    model = zoo.build_model(name, input_shape=(64, 64, 3))
    report = export(model, tmp_path / "file", check_images=make_images(1, (64, 64, 3)))
    assert 30e6 < report.multiply_adds < max_multiply_adds
    assert report.size_bytes == (tmp_path / "file").stat().st_size < max_bytes


def test_multiply_adds_are_counted_exactly(tmp_path):
    expected = 9 * (28 * 28 * 16 + 14 * 14 * 16 * 32 + 7 * 7 * 32 * 64) + 7 * 7 * 64 * 10
    assert export(zoo.small_cnn(), tmp_path / "file").multiply_adds == expected


def test_a_wrong_export_is_discarded_and_the_previous_one_kept(tmp_path, monkeypatch):
    export(zoo.mlp(hidden_size=2), tmp_path / "file")
    previous = (tmp_path / "file").read_bytes()
    compute_outputs = tracing.compute_keras_outputs
    monkeypatch.setattr(
        tracing, "compute_keras_outputs", lambda *args: compute_outputs(*args) + 2e-4
    )
    with pytest.raises(ValueError, match=r"differs from Keras by 2\.0e-04"):
        export(zoo.mlp(), tmp_path / "file", overwrite=True)
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [previous]


def test_mixed_precision_exports_in_float32(tmp_path):
    float_model = zoo.small_cnn((8, 8, 1))
    keras.config.set_dtype_policy("mixed_bfloat16")
    mixed = zoo.small_cnn((8, 8, 1))
    mixed.set_weights(float_model.get_weights())
    export(mixed, tmp_path / "file")
    assert_matches_at_batches_1_and_7(float_model, load_exported(tmp_path / "file"))
    assert mixed.get_layer("conv1").compute_dtype == "bfloat16"


@pytest.mark.parametrize(
    ("name", "format"),
    [
        *((name, "litert") for name in MODELS),
        ("tiny_coshnet", "onnx"),
        ("tiny_coshnet", "tf_saved_model"),
    ],
)
def test_keras_model_export_works_but_has_no_description(name, format, tmp_path):
    shape = (90, 12, 1) if "coshnet" in name else (16, 16, 1)
    extra = {"max_size": None} if name == "coshnet" else {}  # Training would use an FFT.
    model, path = zoo.build_model(name, input_shape=shape, **extra), tmp_path / "own.tflite"
    model(make_images(1, shape))
    model.export(path, format, verbose=False)
    if format == "litert":
        run, _ = litert.load_model(path)
    elif format == "onnx":
        session = onnxruntime.InferenceSession(path)
        run = lambda x: session.run(None, {session.get_inputs()[0].name: x})[0]  # noqa: E731
    else:
        loaded = tf.saved_model.load(path)
        run = loaded.serve
    assert_matches_at_batches_1_and_7(model, run)
    with pytest.raises(ValueError, match=r"has no description\.json"):
        load_exported(path, format.removeprefix("tf_"))


def test_mixed_precision_in_nested_layers_exports_in_float32(tmp_path):
    class Block(keras.Layer):
        def __init__(self):
            super().__init__()
            self.dense = keras.layers.Dense(5)

        def build(self, input_shape):
            self.dense.build(input_shape)

        def call(self, x):
            return self.dense(x)

    def build_model():
        stem = [keras.Input((4, 4, 1)), keras.layers.Rescaling(1 / 255), keras.layers.Flatten()]
        return keras.Sequential([*stem, Block(), keras.Sequential([keras.layers.Dense(3)])])

    float_model = build_model()
    keras.config.set_dtype_policy("mixed_float16")
    mixed = build_model()
    mixed.set_weights(float_model.get_weights())
    assert export(mixed, tmp_path / "file").max_error < 1e-5
    assert_matches_at_batches_1_and_7(float_model, load_exported(tmp_path / "file"))
    assert mixed.layers[2].dense.compute_dtype == mixed.layers[3].inputs[0].dtype == "float16"
