"""A zoo model's `fit`, `evaluate` and `predict` behave as those of a plain Keras model."""

import inspect
import warnings

import keras
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import assert_close, make_stripes

from coshkeras import zoo
from coshkeras.runtime.batch_source import ArrayBatchSource, Arrays

pytestmark = pytest.mark.every_backend
SPLIT, LOSS = make_stripes(23, classes=2), "sparse_categorical_crossentropy"
X, Y, WEIGHTS = SPLIT.images, SPLIT.labels, np.linspace(0, 2, 23)
tensorflow_only = pytest.mark.skipif(
    keras.backend.backend() != "tensorflow", reason="specific to TensorFlow"
)


@pytest.fixture(scope="module")
def models(create_models):
    return create_models()


def call_method(model, method, arguments):
    """Return the call's result and the weights after it, and restore the weights."""
    initial_weights = model.get_weights()
    with warnings.catch_warnings(action="ignore"):
        result = getattr(model, method)(verbose=0, **arguments)
    outcome = [result.history if method == "fit" else result, model.get_weights()]
    model.set_weights(initial_weights)
    return keras.tree.map_structure(np.array, outcome)


def assert_same_result(models, method, **arguments):
    """Assert that both calls succeed, with the same result and the same weights."""
    actual, expected = (call_method(model, method, arguments) for model in models)
    keras.tree.assert_same_structure(actual, expected)
    assert_close(actual, expected, 1e-4)


def draw_options(**choices):
    optional = {name: st.sampled_from(values) for name, values in choices.items()}
    return st.fixed_dictionaries({}, optional=optional)


# The ranks stay the same, since TensorFlow cannot retrace one model for another.
images = st.sampled_from([X, X / 255])
labels = st.sampled_from([Y, Y.astype(bool), Y.astype("float64")])
# Repeated values bias the draws towards calls that take the fast path.
STEPS, BATCH_SIZES = [None, None, 2, 4], [None, 4, 4, 23]


@settings(max_examples=30)
@given(
    images,
    labels,
    draw_options(class_weight=[None, {}, {0: 3.0}, {"1": 2}])
    | draw_options(sample_weight=[None, WEIGHTS]),
    draw_options(
        batch_size=BATCH_SIZES,
        epochs=[0, 2, 3],
        initial_epoch=[1],
        validation_split=[None, 0.0, 0.3],
        validation_data=[None, (X[:8], Y[:8]), [X[:8], Y[:8], WEIGHTS[:8]]],
        steps_per_epoch=STEPS,
        validation_steps=STEPS,
        validation_batch_size=BATCH_SIZES,
        validation_freq=[2, [1]],
    ),
)
def test_fit_matches_keras(models, x, y, weighting, options):
    assert_same_result(models, "fit", x=x, y=y, shuffle=False, **weighting, **options)


@given(
    images,
    labels,
    draw_options(batch_size=BATCH_SIZES, steps=STEPS, sample_weight=[WEIGHTS], return_dict=[True]),
)
def test_evaluate_matches_keras(models, x, y, options):
    assert_same_result(models, "evaluate", x=x, y=y, **options)


@given(images, draw_options(batch_size=BATCH_SIZES, steps=STEPS))
def test_predict_matches_keras(models, x, options):
    assert_same_result(models, "predict", x=x, **options)


@pytest.mark.parametrize(
    ("method", "arguments"),
    [
        ("predict", {"steps": 4}),
        ("evaluate", {"y": Y, "steps": 4}),
        ("fit", {"y": Y, "steps_per_epoch": 2, "shuffle": False}),
        (
            "fit",
            {
                "y": Y,
                "validation_data": (np.tile(X, (4, 1, 1, 1)), np.roll(np.tile(Y, 4), 1)),
                "validation_steps": 2,
            },
        ),
        ("fit", {"y": Y, "validation_split": None}),
        ("fit", {"y": Y.astype(bool), "class_weight": {0: 2.0, "1": 0.5}}),
    ],
)
def test_edge_cases_match_keras(models, method, arguments):
    assert_same_result(models, method, x=X, **arguments)


@pytest.mark.parametrize(
    "arguments",
    [
        {"validation_split": 1.0},
        {"class_weight": {"one": 2}},
        {"class_weight": [1, 2]},
        {"class_weight": {0: 2.0}, "sample_weight": WEIGHTS},
        {"y": Y[1:]},
    ],
)
def test_invalid_fit_raises_the_error_of_keras(models, arguments):
    messages = []
    for model in models:
        with pytest.raises(ValueError) as error:
            model.fit(**{"x": X, "y": Y} | arguments, verbose=0)
        messages.append(str(error.value))
    assert messages[0] == messages[1]


def test_label_columns_and_images_without_channels_match_keras(create_models):
    assert_same_result(create_models(), "fit", x=X[..., 0], y=Y[:, None], class_weight={1: 3.0})


@pytest.mark.parametrize("name", ["compile", "fit", "evaluate", "predict", "load_weights"])
def test_signatures_match_keras(name):
    def list_parameters(cls):
        parameters = inspect.signature(getattr(cls, name)).parameters.values()
        return [(parameter.name, parameter.kind, parameter.default) for parameter in parameters]

    assert list_parameters(zoo.Classifier) == list_parameters(keras.Model)


@tensorflow_only
def test_custom_metric_is_not_compiled_with_xla():
    import tensorflow as tf

    def compute_median(y_true, y_pred):
        return tf.reshape(tf.numpy_function(np.median, [y_pred], "float32"), ())

    model = zoo.mlp((8, 8, 1), 2)
    model.compile("sgd", LOSS, metrics=[compute_median])
    assert model.evaluate(X, Y, verbose=0)[1] == pytest.approx(0.5)


def test_automatic_xla_keeps_batch_callbacks_and_eager_mode():
    model, split, steps = zoo.wavpool((8, 8, 1), 3), make_stripes(10), []
    model.compile("adam", LOSS)
    assert model.jit_compile == (keras.backend.backend() != "torch")
    callback = keras.callbacks.LambdaCallback(
        on_train_batch_end=lambda step, logs: steps.append(step)
    )
    model.fit(split.images, split.labels, batch_size=4, verbose=0, callbacks=[callback])
    assert steps == [0, 1, 2]
    model.compile("adam", LOSS, run_eagerly=True)
    assert model.run_eagerly
    assert not model.jit_compile


def test_stacks_hold_every_image_once_in_each_epoch():
    data = Arrays(np.arange(11), np.arange(11.0))
    source = ArrayBatchSource(zoo.mlp((1, 1, 1)), data, 3, shuffle=True)
    epochs = [[*source.get_stacks(0, 2), *source.get_stacks(2, 4)] for _ in range(2)]
    assert [x.shape for x, _ in epochs[0]] == [(2, 3), (1, 3), (1, 2)]
    orders = [np.concatenate([x.ravel() for x, _ in stacks]).tolist() for stacks in epochs]
    assert orders[0] != orders[1]
    assert sorted(orders[0]) == sorted(orders[1]) == [*range(11)]
    assert all((x == y).all() for x, y in epochs[0])


def test_each_epoch_is_shuffled_differently():
    model, split, losses = zoo.mlp((8, 8, 1), 3), make_stripes(8), []
    model.compile(keras.optimizers.SGD(0.0), LOSS)
    callback = keras.callbacks.LambdaCallback(
        on_train_batch_end=lambda step, logs: losses.append(logs["loss"])
    )
    model.fit(split.images, split.labels, 4, 4, 0, [callback])
    assert len(set(losses[::2])) > 1
    assert losses[1::2] == pytest.approx([losses[1]] * 4)
