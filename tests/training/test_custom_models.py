"""Training, scoring and predicting with any Keras model, and any head."""

import json

import keras
import numpy as np
import pytest
from keras import layers
from support import assert_close, make_stripes, to_numpy, write_class_directories

from coshkeras import zoo
from coshkeras.cli import main
from coshkeras.data import Dataset, Split
from coshkeras.training import evaluate, fit, get_recipe, predict, train
from coshkeras.training.recipes import resolve_learning_rate
from coshkeras.zoo.heads import Head, get_head

RECIPE = get_recipe("fast", epochs=6, batch_size=10, learning_rate=0.03)


def make_dataset(classes):
    return Dataset(
        make_stripes(60, classes), make_stripes(20, classes, seed=1), list("abc"[:classes])
    )


def build_custom_model(*head_layers, shape=(8, 8, 1)):
    backbone = [
        layers.Rescaling(1 / 255),
        layers.Flatten(),
        layers.Dense(8, "tanh", name="backbone"),
    ]
    return keras.Sequential([keras.Input(shape), *backbone, *head_layers])


class Subclassed(keras.Model):
    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self.dense = layers.Dense(3)

    def call(self, x):
        return keras.ops.softmax(self.dense(keras.ops.reshape(x, (-1, 64)) / 255))


@pytest.mark.parametrize(
    ("head_layers", "head"),
    [
        (lambda: [layers.Dense(3), layers.Softmax()], Head("softmax", 3)),
        (lambda: [layers.Dense(1), layers.Activation("sigmoid")], Head("sigmoid", 1)),
        (lambda: [layers.Dense(1, kernel_initializer="zeros")], Head(None, 1)),
        (lambda: [layers.Dense(3, "log_softmax")], Head(None, 3)),
        (lambda: [layers.Dense(3, "softmax"), layers.Activation(None)], Head("softmax", 3)),
        (lambda: [keras.Sequential([layers.Dense(2, "sigmoid")])], Head("sigmoid", 2)),
        (lambda: [layers.Dense(3), layers.Lambda(keras.ops.softmax)], Head("softmax", 3)),
        (lambda: [layers.Dense(1), layers.Lambda(keras.ops.sigmoid)], Head("sigmoid", 1)),
        (lambda: [layers.Dense(3), layers.BatchNormalization()], Head(None, 3)),
    ],
)
def test_heads_are_recognised(head_layers, head):
    assert get_head(build_custom_model(*head_layers())) == head


@pytest.mark.every_backend
@pytest.mark.parametrize(
    ("units", "activation"), [(3, None), (3, "sigmoid"), (1, "sigmoid"), (1, None)]
)
def test_every_head_learns_and_reports_its_classes(units, activation, tmp_path):
    data = make_dataset(max(units, 2))
    run = train(build_custom_model(layers.Dense(units, activation)), data, RECIPE, out=tmp_path)
    history = run.record["history"]
    assert (run.record["test_accuracy"], history["accuracy"][-1], history["macro_f1"][-1]) == (
        1,
        1,
        1,
    )
    model = keras.models.load_model(tmp_path / "model.keras")
    assert get_head(model) == Head(activation, units)
    assert model.evaluate(data.test.images, data.test.labels, verbose=0)[1] == 1
    scores = predict(model, data.test.images)
    assert_close(scores.sum(axis=1), np.ones(20))
    assert 0.7 < scores[np.arange(20), data.test.labels].mean() < 0.99


def test_logits_train_exactly_as_a_softmax_does():
    runs = [
        train(
            "mlp",
            make_dataset(3),
            RECIPE,
            arguments={"classifier_activation": activation, "hidden_size": 8},
        )
        for activation in (None, "softmax")
    ]
    assert_close(*(run.model.get_weights() for run in runs), 1e-3)


def test_subclassed_and_variable_size_models_are_supported(tmp_path):
    data, model = make_dataset(3), Subclassed()
    fit(model, data.train, RECIPE)
    assert evaluate(model, data.test).accuracy == 1
    assert train(model, data, RECIPE, out=tmp_path).record["test_accuracy"] == 1
    stack = [layers.Conv2D(2, 3), layers.GlobalMaxPooling2D(), layers.Dense(3)]
    assert predict(
        keras.Sequential([keras.Input((None, None, 1)), *stack]), data.test.images
    ).shape == (20, 3)


@pytest.mark.parametrize("classes", [2, 3])
@pytest.mark.parametrize("kind", ["zoo", "nested"])
def test_frozen_layers_stay_frozen_and_the_original_is_untouched(kind, classes):
    model = zoo.small_cnn((8, 8, 1), 3)
    if kind == "nested":
        inner = keras.Model(model.input, model.get_layer("flatten").output)
        model = keras.Sequential([keras.Input((8, 8, 1)), inner, layers.Dense(3, "softmax")])
    for layer in model.layers[:-1]:
        layer.trainable = False
    before = model.get_weights()
    after = train(model, make_dataset(classes), RECIPE).model.get_weights()
    assert_close(model.get_weights(), before, 0)
    assert_close(after[:-2], before[:-2], 0)
    assert after[-1].shape == (classes,)
    assert after[-1].any()


def test_the_commands_take_a_model_with_one_sigmoid(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    write_class_directories(tmp_path / "photos", make_stripes(40, 2), ["good", "scratched"])
    build_custom_model(layers.Dense(1, "sigmoid"), shape=(8, 8)).save("own.keras")

    def run_command(command):
        assert main(command.split()) == 0
        return capsys.readouterr().out

    run_command("train --model own.keras --data photos --learning-rate 0.03 --out run")
    assert json.loads(run_command("evaluate run --data photos --format json"))["accuracy"] == 1
    rows = json.loads(run_command("predict run photos --format json"))
    assert [row["class"] for row in rows] == ["good"] * 20 + ["scratched"] * 20
    assert {
        row["class"] for row in json.loads(run_command("predict own.keras photos --format json"))
    } <= {
        "0",
        "1",
    }
    run_command("export run --out own.tflite")


@pytest.mark.parametrize(("model", "rate"), [("wavpool", 0.003), ("cnn", 0.01)])
def test_recipe_defaults_to_the_learning_rate_of_its_model(model, rate):
    network = zoo.build_model(model, input_shape=(8, 8, 1), classes=3)
    fit(network, make_stripes(6), get_recipe("fast", epochs=1, schedule="constant"))
    assert to_numpy(network.optimizer.learning_rate) == pytest.approx(rate)


@pytest.mark.parametrize(
    ("model", "size", "expected"),
    [
        ("mlp", 64, 0.00025),
        ("small_cnn", 64, 0.0025),
        ("small_cnn", 32, 0.01),
        ("shearnet", 64, 0.01),
    ],
)
def test_default_rate_falls_with_the_fan_in(model, size, expected):
    network = zoo.build_model(model, input_shape=(size, size, 3))
    assert resolve_learning_rate(get_recipe("fast"), network).learning_rate == expected


@pytest.mark.every_backend
def test_batch_norm_statistics_are_those_of_the_training_images():
    split, frozen = make_stripes(90), layers.BatchNormalization(trainable=False)
    norm = layers.BatchNormalization()
    stack = [frozen, keras.Sequential([norm]), layers.Flatten(), layers.Dense(3)]
    fit(keras.Sequential([keras.Input((8, 8, 1)), *stack]), split, get_recipe("fast", epochs=1))
    statistics = [to_numpy(x).item() for x in (norm.moving_mean, norm.moving_variance)]
    assert statistics == pytest.approx([split.images.mean(), split.images.var()], rel=2e-3)
    assert (norm.momentum, to_numpy(frozen.moving_mean).item()) == (0.99, 0)


def test_reported_scores_are_those_of_the_saved_file(tmp_path):
    class LosesItsScale(layers.Layer):
        """Stands for any state that a model's file does not restore."""

        scale = 1.0

        def call(self, inputs):
            return inputs * self.scale

        def load_own_variables(self, store):
            self.scale = 0.0

    data, normalization = make_dataset(3), layers.Normalization()
    normalization.adapt(data.train.images)
    for index, layer in enumerate([normalization, LosesItsScale()]):
        model = keras.Sequential([keras.Input((8, 8, 1)), layer, layers.Flatten(), layers.Dense(3)])
        run = train(model, data, RECIPE, out=tmp_path / str(index))
        saved = keras.saving.load_model(
            run.folder / "model.keras", {"LosesItsScale": LosesItsScale}
        )
        assert run.report.loss == pytest.approx(evaluate(saved, data.test).loss)
        assert (run.report.accuracy == 1) == (layer is normalization)


def test_brightness_is_preserved_by_default():
    def make_split(seed):
        images, labels = make_stripes(60, 1, seed=seed).images, np.arange(60, dtype="int32") % 2
        return Split(images // (1 + 3 * labels[:, None, None, None]).astype("uint8"), labels)

    run = train("mlp", Dataset(make_split(0), make_split(1), ["lit", "dim"]), RECIPE)
    assert run.record["test_accuracy"] == 1


@pytest.mark.parametrize(
    ("invalid_call", "message"),
    [
        (
            lambda: predict(build_custom_model(layers.Dense(1, "softmax")), make_stripes(2).images),
            "always 1",
        ),
        (
            lambda: predict(
                zoo.shearnet((8, 8, 1)), np.array([0, np.nan])[:, None, None] + np.ones((8, 8))
            ),
            "Image 1 has NaN",
        ),
        (lambda: predict(zoo.mlp(), make_stripes(2).images), r"shape \(28, 28, 1\)"),
        (
            lambda: fit(build_custom_model(layers.Dense(1)), make_stripes(9), RECIPE),
            "2 classes. Received: label=2",
        ),
        (
            lambda: train(build_custom_model(layers.Dense(5), layers.ReLU()), make_dataset(3)),
            "Give it 3 outputs",
        ),
    ],
)
@pytest.mark.filterwarnings("ignore:You are using a softmax")
def test_invalid_calls_raise_a_specific_error(invalid_call, message):
    with pytest.raises(ValueError, match=message):
        invalid_call()
