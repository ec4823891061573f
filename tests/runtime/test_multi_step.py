"""Multi-step execution and traced PyTorch steps give the results of single steps."""

import math
import re
import warnings
from functools import partial

import keras
import numpy as np
import pytest
from keras.optimizers.schedules import ExponentialDecay
from support import assert_close, make_stripes, to_numpy

from coshkeras import zoo
from coshkeras.runtime import jit, multi_step
from coshkeras.runtime.batch_source import ArrayBatchSource, Arrays

pytestmark = [pytest.mark.every_backend, pytest.mark.usefixtures("low_thresholds")]
SPLIT, LOSS = make_stripes(23, classes=2), "sparse_categorical_crossentropy"
X, Y = SPLIT.images, SPLIT.labels


def require_backend(name):
    return pytest.mark.skipif(keras.backend.backend() != name, reason=f"specific to {name}")


@require_backend("tensorflow")
def test_forced_train_function_respects_a_frozen_layer(create_models):
    model, _ = create_models()
    model.fit(X, Y, 4, verbose=0)
    model.get_layer("hidden").trainable = False
    before = model.get_weights()
    model.make_train_function(force=True)
    with warnings.catch_warnings(action="ignore"):
        model.fit(X, Y, 4, verbose=0)
    is_unchanged = [*map(np.array_equal, before, model.get_weights(), strict=True)]
    assert is_unchanged == [True, True, False, False]


@pytest.mark.parametrize("count", [4 * 40 + 1, 4 * 37 + 3])
def test_multi_step_runs_and_matches_single_steps(create_models, count, capsys, monkeypatch):
    (model, _), split, results = create_models(), make_stripes(count, classes=2), []
    initial_weights, calls, step_count = model.get_weights(), [], math.ceil(count / 4)
    monkeypatch.setattr(
        keras.callbacks.History, "on_train_batch_begin", lambda _, i, logs=None: calls.append(i)
    )
    batch_callback = keras.callbacks.LambdaCallback(on_train_batch_end=lambda step, logs: None)
    for batch_callbacks in ([batch_callback], []):
        model.set_weights(initial_weights)
        calls.clear()
        losses = []
        evaluator = keras.callbacks.LambdaCallback(
            on_epoch_end=lambda *_, losses=losses: losses.append(model.test_on_batch(X, Y)[0])
        )
        callbacks = [*batch_callbacks, evaluator]
        history = model.fit(
            split.images, split.labels, 4, 2, 1, callbacks, shuffle=False, validation_data=(X, Y)
        ).history
        assert calls == [*range(step_count)] * 2 if batch_callbacks else len(calls) <= 6
        assert losses == pytest.approx(history["val_loss"], rel=1e-4)
        outputs = model.predict(split.images, 4, verbose=0), model.predict_on_batch(split.images)
        results.append([np.array(history["loss"]), *outputs])
    assert_close(*results)
    assert max(map(int, re.findall(rf"(\d+)/{step_count}", capsys.readouterr().out))) == step_count

    model.compile(keras.optimizers.SGD(0.0), LOSS)  # This must invalidate the cached functions.
    model.fit(split.images, split.labels, 4, verbose=0)
    assert to_numpy(model.optimizer.iterations) == step_count
    assert_close(model(split.images), results[0][1])


@pytest.mark.parametrize(("hook", "expected_steps"), [("on_train_begin", 1), ("on_epoch_begin", 7)])
def test_stop_training_before_an_epoch_runs_one_step(create_models, hook, expected_steps):
    def stop_training(model, epoch_or_logs, logs=None):
        model.stop_training = epoch_or_logs != 0

    results = []
    for model in create_models():
        callback = keras.callbacks.LambdaCallback(**{hook: partial(stop_training, model)})
        history = model.fit(X, Y, 4, 3, 0, [callback], shuffle=False, validation_data=(X, Y))
        assert to_numpy(model.optimizer.iterations) == expected_steps
        results.append([*map(np.array, history.history.values()), *model.get_weights()])
    assert_close(*results, 1e-4)


@pytest.mark.parametrize(
    ("batch_count", "epochs", "expected"),
    [(400, 1, 25), (97, 1, 1), (97, 5, 32), (5, 9, 5), (5, 1, 1)],
)
def test_jax_steps_divide_the_epoch_or_amortize_compilation(
    batch_count, epochs, expected, monkeypatch
):
    model = zoo.mlp((8, 8, 1), 3)
    monkeypatch.setattr(multi_step, "_STEPS_TO_AMORTIZE_COMPILATION", 300)
    monkeypatch.setattr(multi_step, "_MIN_STEPS", 8)
    source = ArrayBatchSource(model, Arrays(np.zeros((2 * batch_count + 1, 8))), 2)
    monkeypatch.setattr(keras.backend, "backend", lambda: "jax")
    assert multi_step.choose_steps_per_execution(model, [source], epochs, None) == expected


@pytest.mark.parametrize(("frequency", "expected"), [("epoch", True), (2, False)])
def test_checkpoint_allows_multi_step_unless_it_counts_steps(frequency, expected, tmp_path):
    checkpoint = keras.callbacks.ModelCheckpoint(tmp_path / "m.keras", save_freq=frequency)
    model = zoo.mlp((8, 8, 1), 2)
    source = ArrayBatchSource(model, Arrays(X[:20], Y[:20]), 4)
    assert (multi_step.choose_steps_per_execution(model, [source], 2, [checkpoint]) > 1) == expected


@require_backend("jax")
def test_convolutions_are_detected_on_jax():
    assert jit.has_jax_cpu_convolution(zoo.cnn((8, 8, 1)), 4)
    assert not jit.has_jax_cpu_convolution(zoo.mlp((8, 8, 1)), 4)


@require_backend("tensorflow")
def test_convolutions_under_xla_match_single_steps():
    results = []
    for callbacks in [], [keras.callbacks.TerminateOnNaN()]:
        keras.utils.set_random_seed(0)
        model = zoo.cnn((8, 8, 1), 2)
        model.compile("sgd", LOSS, jit_compile=True)
        history = model.fit(X[:20], Y[:20], 4, 3, 0, callbacks).history
        results.append([np.array(history["loss"]), *model.get_weights()])
    assert_close(*results, 1e-4)


@require_backend("torch")
@pytest.mark.parametrize(
    ("learning_rate", "dropout", "is_traced"),
    [
        (0.01, 0.0, True),
        (0.01, 0.5, False),
        (ExponentialDecay(0.01, 9, 0.5), 0.0, False),
        (lambda: 0.01, 0.0, False),
    ],
)
def test_step_is_traced_only_if_it_is_static(learning_rate, dropout, is_traced):
    weights, call_counts = [], []
    for jit_compile in ("auto", False):
        keras.utils.set_random_seed(0)
        model = zoo.wavpool((8, 8, 1), 2, hidden_size=6, dropout=dropout)
        model.compile(keras.optimizers.Adam(learning_rate), LOSS, jit_compile=jit_compile)
        pool, calls = model.get_layer("pool"), []
        pool.call = lambda x, call=pool.call, calls=calls: calls.append(1) or call(x)
        model.fit(X[:20], Y[:20], 4, epochs=3, shuffle=False, verbose=0)
        weights.append(model.get_weights())
        call_counts.append(len(calls))
    assert_close(*weights)
    assert (call_counts[0] < call_counts[1]) == is_traced


@require_backend("torch")
def test_traced_step_follows_an_annealed_regularizer():
    weights = []
    for jit_compile in ("auto", False):
        keras.utils.set_random_seed(0)
        model, penalty = zoo.mlp((8, 8, 1), 2, hidden_size=4), keras.regularizers.L2(0.0)
        model.get_layer("hidden").kernel.regularizer = penalty
        model.compile("sgd", LOSS, jit_compile=jit_compile)
        callback = keras.callbacks.LambdaCallback(
            on_epoch_begin=lambda epoch, logs, penalty=penalty: setattr(penalty, "l2", epoch / 2)
        )
        model.fit(X[:20], Y[:20], 4, 3, 0, [callback], shuffle=False)
        weights.append(model.get_weights())
    assert_close(*weights)


@require_backend("torch")
def test_changed_settings_and_hooks_invalidate_a_traced_step(create_models):
    model, _ = create_models()
    model.fit(X, Y, 4, verbose=0)
    hidden, calls = model.get_layer("hidden"), []
    hidden.trainable, before = False, hidden.get_weights()
    model.fit(X, Y, 4, verbose=0)
    assert_close(hidden.get_weights(), before, 0)
    model.predict(X, 4, verbose=0)
    model.layers[-1].activation = keras.activations.linear
    assert_close(model.predict(X, 4, verbose=0), model(X))
    hidden.register_forward_hook(lambda *_: calls.append(1))
    model.fit(X, Y, 4, verbose=0)
    assert len(calls) == 6
