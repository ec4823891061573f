"""Recipes, batches, fitting and resuming."""

import json
import re
from dataclasses import replace

import keras
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn import metrics
from support import assert_close, make_stripes, make_stripes_dataset, random_normal, to_numpy

from coshkeras import zoo
from coshkeras.data import Dataset, Split
from coshkeras.metrics import MacroF1
from coshkeras.training import Batches, Recipe, Report, evaluate, fit, get_recipe, predict, train
from coshkeras.training.checkpoints import CheckpointCallback
from coshkeras.training.fitting import has_diverged
from coshkeras.utils.io import write_atomically

SHORT_RECIPE = Recipe(
    epochs=3, batch_size=16, learning_rate=0.01, schedule="cosine", shift=1, flip=True
)


@pytest.mark.every_backend
@given(st.integers(1, 30), st.integers(2, 6), st.booleans())
def test_macro_f1_equals_scikit_learns(count, classes, as_column):
    scores, labels = (
        random_normal(count, classes),
        random_normal(count, classes, seed=1).argmax(axis=1),
    )
    metric = MacroF1(classes)
    for rows in np.array_split(np.arange(count), min(count, 2)):
        metric.update_state(labels[rows, None] if as_column else labels[rows], scores[rows])
    expected = metrics.f1_score(labels, scores.argmax(axis=1), average="macro")
    assert to_numpy(metric.result()) == pytest.approx(expected, abs=1e-6)


def test_cosine_schedule_warms_up_and_decays():
    schedule = (
        Recipe(epochs=10, learning_rate=0.01, schedule="cosine").make_optimizer(20).get_config()
    )
    rate = keras.optimizers.schedules.deserialize(schedule["learning_rate"])
    assert [float(rate(step)) for step in (30, 115, 200)] == pytest.approx(
        [0.01, 0.005, 0], abs=1e-6
    )
    assert get_recipe("paper", images=60_000) == Recipe(
        epochs=20, batch_size=256, learning_rate=0.001
    )


@given(st.integers(1, 40), st.integers(1, 12), st.integers(1, 4))
def test_epoch_contains_every_image_once(count, batch_size, devices):
    split = Split(np.arange(count).reshape(-1, 1, 1, 1), np.zeros(count, "int32"))
    batches = Batches(split, batch_size, seed=0, devices=devices)
    images, _, weights = map(np.stack, zip(*(batches[i] for i in range(len(batches))), strict=True))
    assert weights.shape[1] % devices == 0
    assert sorted(images[weights > 0].flat) == list(range(count))
    assert weights.mean() == pytest.approx(1)


@given(st.lists(st.booleans(), min_size=9, max_size=9), st.integers(1, 3))
def test_excluded_images_are_replaced_within_their_class(flags, repeats):
    split = Split(np.arange(12).reshape(-1, 1, 1, 1), np.arange(12) % 3)
    excluded = np.array([False] * 3 + flags)
    batches = Batches(split, 12 * repeats, seed=0, repeats=repeats)
    batches.set_epoch(0, excluded)
    images, labels, _ = batches[0]
    assert set(images.flat) == set(np.flatnonzero(~excluded))
    np.testing.assert_array_equal(images.ravel() % 3, labels)
    assert np.bincount(labels).tolist() == [4 * repeats] * 3


def test_grouped_epochs_are_all_trained_printed_and_recorded(capsys):
    model = zoo.mlp((8, 8, 1), 3, hidden_size=2)
    recipe = Recipe(epochs=6, batch_size=6, epochs_per_execution=3)
    history = fit(model, make_stripes(12), recipe, verbose=2)
    assert (int(model.optimizer.iterations), len(history["loss"])) == (12, 6)
    assert re.findall(r"Epoch \S+", capsys.readouterr().out) == ["Epoch 3/6", "Epoch 6/6"]


def test_memorized_random_labels_are_not_predicted_confidently():
    rng = np.random.default_rng(0)
    splits = (Split(random_normal(n, 24, 24, 1), rng.integers(2, size=n)) for n in (150, 200))
    data, recipe = (
        Dataset(*splits, ["a", "b"]),
        get_recipe("fast", epochs=60, epochs_per_execution=10, learning_rate=0.001),
    )
    run = train("mlp", data, recipe)
    assert run.record["history"]["accuracy"][-1] > 0.95
    assert run.record["calibration"]["on"] == "holdout"
    assert predict(run.model, data.test.images).max() < 0.9


def test_class_weights_balance_the_classes():
    labels = np.array([0] * 9 + [1], "int32")
    _, labels, weights = Batches(Split(random_normal(10, 1, 1, 1), labels), 10, class_weights=True)[
        0
    ]
    np.testing.assert_allclose(np.bincount(labels, weights), [5, 5], rtol=1e-6)


@pytest.mark.every_backend
def test_validation_metrics_are_exact_and_callbacks_see_every_step():
    model, validation, steps = zoo.mlp((8, 8, 1), 3), make_stripes(131, seed=1), []
    callback = keras.callbacks.LambdaCallback(
        on_train_batch_end=lambda step, logs: steps.append(step)
    )
    history = fit(
        model,
        make_stripes(20),
        Recipe(epochs=1, batch_size=8),
        validation=validation,
        callbacks=[callback],
    )
    report = evaluate(model, validation)
    assert steps == [0, 1, 2]
    actual = [history[f"val_{name}"][0] for name in ("loss", "accuracy", "macro_f1")]
    assert actual == pytest.approx([report.loss, report.accuracy, report.macro_f1], rel=1e-4)


@pytest.mark.every_backend
def test_resumed_run_equals_an_uninterrupted_one(tmp_path, monkeypatch):
    data, arguments = make_stripes_dataset(), {"dropout": 0.3}
    uninterrupted = train("wavpool", data, SHORT_RECIPE, arguments=arguments)
    save = CheckpointCallback.on_epoch_end

    def save_and_interrupt(self, epoch, logs):
        assert epoch >= first_epoch
        save(self, epoch, logs)
        if epoch == 1:
            raise KeyboardInterrupt

    monkeypatch.setattr(CheckpointCallback, "on_epoch_end", save_and_interrupt)
    first_epoch = 0
    with pytest.raises(KeyboardInterrupt):
        train("wavpool", data, SHORT_RECIPE, out=tmp_path, arguments=arguments)
    with pytest.raises(FileExistsError, match="differs in: seed"):
        train("wavpool", data, SHORT_RECIPE, seed=1, out=tmp_path, arguments=arguments)
    first_epoch = 2
    resumed = train("wavpool", data, SHORT_RECIPE, out=tmp_path, arguments=arguments)
    assert_close(resumed.model.get_weights(), uninterrupted.model.get_weights(), 1e-6)
    assert resumed.record["history"]["loss"] == pytest.approx(
        uninterrupted.record["history"]["loss"]
    )

    names = sorted(path.name for path in tmp_path.glob("[!.]*"))
    assert (
        " ".join(names)
        == "confusion.png curves.png metrics.json mistakes.png model.keras predictions.csv"
    )
    assert json.loads((tmp_path / "metrics.json").read_text()) == resumed.record
    assert_close(
        resumed.model.predict_on_batch(data.test.images[:6]), resumed.model(data.test.images[:6])
    )
    with pytest.raises(FileExistsError, match="already holds a run"):
        train("wavpool", data, SHORT_RECIPE, out=tmp_path)


def test_weights_do_not_depend_on_the_test_split():
    data = make_stripes_dataset()
    runs = [
        train("mlp", dataset, SHORT_RECIPE)
        for dataset in (data, replace(data, test=make_stripes(9, seed=5)))
    ]
    assert_close(runs[0].model.get_weights(), runs[1].model.get_weights(), 0)
    assert train("mlp", data, SHORT_RECIPE, seed=1).record["history"] != runs[0].record["history"]


def test_patience_stops_training():
    split = make_stripes(30)
    mislabelled = Split(split.images, (split.labels + 1) % 3)
    history = fit(
        zoo.mlp((8, 8, 1), 3),
        split,
        Recipe(epochs=50, learning_rate=0.01, patience=2),
        validation=mislabelled,
    )
    assert len(history["loss"]) == np.argmin(history["val_loss"]) + 3


@pytest.mark.every_backend
def test_divergence_is_an_error_and_leaves_no_model(tmp_path):
    with pytest.raises(ValueError, match="diverged"):
        train(
            "mlp",
            make_stripes_dataset(),
            Recipe(epochs=9, batch_size=16, learning_rate=1e12, optimizer="sgd"),
            out=tmp_path,
            arguments={"activation": None},
        )
    assert not list(tmp_path.glob("[!.]*"))


@pytest.mark.parametrize(
    ("losses", "step_count", "expected"),
    [([3, 9], 4, False), ([3, 9], 100, True), ([9, 9], 4, True), ([1, np.nan], 4, True)],
)
def test_initial_overshoot_is_not_divergence(losses, step_count, expected):
    assert has_diverged({"loss": losses}, 3, step_count) == expected


def test_report_matches_a_manual_computation():
    scores = np.array([[0.7, 0.3, 0], [0.4, 0.6, 0], [0.45, 0.55, 0], [0.1, 0.9, 0]])
    report = Report.of(np.array([0, 0, 1, 1]), scores, ["a", "b", "unseen"])
    assert (report.accuracy, report.auc) == (0.75, 0.75)
    assert report.macro_f1 == pytest.approx((2 / 3 + 0.8) / 2)
    assert report.confusion == [[1, 1, 0], [0, 2, 0], [0, 0, 0]]
    assert report.per_class[0] == pytest.approx(
        {"class": "a", "precision": 1, "recall": 0.5, "f1": 2 / 3, "images": 2}
    )


def test_a_failed_write_keeps_the_old_file(tmp_path):
    (tmp_path / "file").write_text("old")
    with (
        pytest.raises(OSError, match="full"),
        write_atomically(tmp_path / "file") as temporary_path,
    ):
        temporary_path.write_text("half")
        raise OSError("disk full")
    assert [(path.name, path.read_text()) for path in tmp_path.iterdir()] == [("file", "old")]
