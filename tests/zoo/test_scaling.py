"""A model takes its pixel scale from its training set, never from a single image."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from support import assert_close, make_stripes

from coshkeras import zoo
from coshkeras.data import DataWarning, Split
from coshkeras.export import export, load_exported
from coshkeras.training import Recipe, fit, predict

SPLIT = make_stripes(12)
PIXELS = SPLIT.images.copy()
PIXELS[0, 0, :2, 0] = 0, 255
DARK_FRAME = PIXELS[:1] // 200
STANDARDIZED = ((PIXELS - 73.0) / 90).astype("float32")


class StandardizedBatches(keras.utils.PyDataset):
    def __len__(self):
        return 1

    def __getitem__(self, index):
        return STANDARDIZED, SPLIT.labels


def build_model():
    keras.utils.set_random_seed(0)
    model = zoo.mlp((8, 8, 1), 3, hidden_size=4)
    model.compile("sgd", "sparse_categorical_crossentropy")
    return model


def fit_model(x, y=SPLIT.labels):
    model = build_model()
    model.fit(x, y, shuffle=False, verbose=0)
    return model


@pytest.fixture(scope="module")
def raw_model():
    return fit_model(PIXELS)


@pytest.mark.every_backend
@pytest.mark.parametrize(
    "get_arguments",
    [
        lambda: (STANDARDIZED,),
        lambda: (PIXELS * np.float32(4095 / 255),),
        lambda: (keras.ops.convert_to_tensor(STANDARDIZED),),
        lambda: (StandardizedBatches(), None),
        lambda: (tf.data.Dataset.from_tensors((STANDARDIZED, SPLIT.labels)), None),
        lambda: (((STANDARDIZED, SPLIT.labels) for _ in range(1)), None),
    ],
    ids=["standardized", "12-bit", "tensor", "PyDataset", "tf.data", "generator"],
)
@pytest.mark.filterwarnings("ignore:Your input ran out of data")
def test_fit_gives_the_same_model_on_every_scale(raw_model, get_arguments):
    model = fit_model(*get_arguments())
    assert_close(model.get_weights(), raw_model.get_weights(), 1e-4)
    assert_close(model(PIXELS), raw_model(PIXELS), 1e-4)


def test_dark_frame_is_not_read_as_white(raw_model):
    unfitted, expected = build_model(), DARK_FRAME / np.float32(255)
    assert_close(unfitted(DARK_FRAME), unfitted(expected))
    unfitted.set_weights(raw_model.get_weights())
    for frame in (DARK_FRAME, DARK_FRAME.astype("float32")):
        assert_close(raw_model(frame), unfitted(expected))


def test_adapted_range_survives_saving_and_copying(tmp_path):
    model = build_model()
    model.adapt(STANDARDIZED)
    model.save(tmp_path / "m.keras")
    model.save_weights(tmp_path / "m.weights.h5")
    copies = [
        zoo.load_model(tmp_path / "m.keras"),
        zoo.mlp((8, 8, 1), 3, tmp_path / "m.weights.h5", hidden_size=4),
        zoo.with_classes(model, "abc"),
        zoo.with_classes(model, "ab"),
    ]
    for copy in copies:
        assert copy.metadata.preprocessing.value_range == (STANDARDIZED.min(), STANDARDIZED.max())
        assert_close(copy.get_layer("scaling")(STANDARDIZED), PIXELS / 255)


def test_adapt_discards_the_traced_range():
    model = build_model()
    model.predict_on_batch(STANDARDIZED)
    model.adapt(STANDARDIZED)
    assert_close(model.predict_on_batch(STANDARDIZED), model(PIXELS))


def test_training_fit_adapts_a_nested_model():
    backbone = zoo.mlp((8, 8, 1), include_top=False, hidden_size=4)
    model = keras.Sequential([keras.Input((8, 8, 1)), backbone, keras.layers.Dense(3)])
    fit(model, Split(STANDARDIZED, SPLIT.labels), Recipe(epochs=1))
    assert_close(backbone.get_layer("scaling")(STANDARDIZED), PIXELS / 255)


def test_floats_on_another_scale_warn(raw_model):
    with pytest.warns(DataWarning, match="trained on values from 0 to 255"):
        predict(raw_model, PIXELS / 255)


@pytest.mark.parametrize("int8", [False, True])
def test_export_of_a_standardized_model_takes_raw_pixels(int8, tmp_path):
    model = build_model()
    model.adapt(STANDARDIZED)
    export(model, tmp_path / "m.tflite", int8=int8, calibration_images=STANDARDIZED)
    exported = load_exported(tmp_path / "m.tflite")
    for images in (PIXELS, STANDARDIZED):
        assert_close(exported(images), model(STANDARDIZED), 0.03 if int8 else 1e-4)
