"""Hypermodels, searches, resuming and worker processes."""

import csv
import json
import os
import socket
import subprocess
import sys
import time
from dataclasses import replace

import keras
import keras_tuner
import numpy as np
import pytest
from support import MODELS, make_stripes, make_stripes_dataset, run_python

from coshkeras import tuning
from coshkeras.cli import main
from coshkeras.data import Dataset, Split, load_dataset
from coshkeras.training import Recipe
from coshkeras.training.config import resolve_training_config
from coshkeras.tuning import workers
from coshkeras.tuning.search import configure_paper_final_run

SHAPE = (8, 8, 1)


def read_trials(directory):
    path = directory / "search.json"
    return json.loads(path.read_text())["trials"] if path.exists() else []


@pytest.fixture
def command(tmp_path):
    train, test = make_stripes(60), make_stripes(15, seed=1)
    np.savez(
        tmp_path / "d.npz",
        x_train=train.images,
        y_train=train.labels,
        x_test=test.images,
        y_test=test.labels,
    )
    return [
        "tune",
        "--epochs",
        "1",
        "--data",
        str(tmp_path / "d.npz"),
        "--out",
        str(tmp_path),
    ]


@pytest.mark.parametrize("model", ["wavpool", "mlp", "cnn", "tiny_coshnet"])
def test_hypermodels_work_in_a_built_in_tuner(model, tmp_path):
    split = make_stripes(30)
    tuner = keras_tuner.RandomSearch(
        tuning.ZooHyperModel(SHAPE, 3, model=model), tuning.OBJECTIVE, 1, seed=1, directory=tmp_path
    )
    tuner.search(split.images[..., 0], split.labels[:, None], epochs=2, verbose=0)
    (trial,) = tuner.oracle.get_best_trials()
    assert trial.status == "COMPLETED", trial.message
    assert 0 < trial.score <= 1
    assert tuner.get_best_models()[0].output_shape == (None, 3)


def test_plain_search_takes_a_dataset_class_weight_and_any_objective(tmp_path):
    tf, split = pytest.importorskip("tensorflow"), make_stripes(60)
    dataset = tf.data.Dataset.from_tensor_slices((split.images, np.eye(3)[split.labels]))
    dataset = dataset.shuffle(60).batch(7)
    metrics = ["accuracy", keras.metrics.SparseTopKCategoricalAccuracy(2, name="top2")]
    tuner = keras_tuner.RandomSearch(
        tuning.MLPHyperModel(), "val_accuracy", 1, seed=1, directory=tmp_path, metrics=metrics
    )
    tuner.search(dataset, validation_data=dataset, class_weight={0: 0, 1: 0}, epochs=3, verbose=0)
    (trial,), (model,) = tuner.oracle.get_best_trials(), tuner.get_best_models()
    assert (model.input_shape, model.output_shape) == ((None, *SHAPE), (None, 3))
    assert set(model.predict_on_batch(split.images).argmax(axis=1)) == {2}
    assert trial.score == pytest.approx(1 / 3)
    assert trial.metrics.get_last_value("val_top2") >= trial.score
    assert 0 < trial.metrics.get_last_value("val_loss") < 16


@pytest.mark.parametrize(
    ("labels", "message"),
    [([0, 3] * 5, "labels up to 3"), ([0, -1] * 5, "non-negative"), (["a"] * 10, "non-negative")],
)
def test_invalid_labels_abort_the_search(labels, message):
    hypermodel, hp = tuning.MLPHyperModel(SHAPE, 3), keras_tuner.HyperParameters()
    with pytest.raises(keras_tuner.errors.FatalValueError, match=message):
        hypermodel.fit(hp, hypermodel.build(hp), make_stripes(10).images, labels)


@pytest.mark.parametrize("model", MODELS)
def test_every_model_builds_at_the_bounds_of_its_space(model):
    hypermodel, hp = (
        tuning.ZooHyperModel((32, 32, 3), 3, model=model),
        keras_tuner.HyperParameters(),
    )
    hypermodel.declare_hyperparameters(hp)
    for quantile in (0, 0.999):
        hp.values = {parameter.name: parameter.prob_to_value(quantile) for parameter in hp.space}
        assert hypermodel.build(hp).output_shape == (None, 3)


def test_hyperband_continues_its_trials(tmp_path):
    split, hypermodel = make_stripes(30), tuning.MLPHyperModel(SHAPE, 3, fixed={"hidden_size": 4})
    tuner = keras_tuner.Hyperband(hypermodel, tuning.OBJECTIVE, 2, 2, seed=1, directory=tmp_path)
    tuner.search(split.images, split.labels, verbose=0)
    continued = [
        t for t in tuner.oracle.trials.values() if t.hyperparameters["tuner/initial_epoch"]
    ]
    assert {(t.status, t.metrics.get_last_value("epochs")) for t in continued} == {("COMPLETED", 1)}


class ConditionalHyperModel(tuning.MLPHyperModel):
    """A space of three points."""

    def recipe(self, hp):
        return Recipe()

    def arguments(self, hp):
        wide = hp.Boolean("wide")
        with hp.conditional_scope("wide", [True]):
            units = hp.Choice("units", [8, 16])
        return {"hidden_size": units if wide else 2}


def test_a_small_conditional_space_is_searched_once(tmp_path):
    result = tuning.tune(
        ConditionalHyperModel(SHAPE, 3), make_stripes_dataset(), tmp_path, trials=9, epochs=1
    )
    assert {trial["status"] for trial in result.trials} == {"ok"}
    rows = csv.DictReader((tmp_path / "trials.csv").read_text().splitlines())
    actual = sorted((row["wide"], row["units"]) for row in rows)
    assert actual == [("False", ""), ("True", "16"), ("True", "8")]


def test_fixed_arguments_leave_the_space_and_reach_the_final_run(command, tmp_path):
    options = "--model shearnet --trials 1 --set filters=(3,4,5) --set dropout=0.1 --class-weights"
    assert main([*command, *options.split()]) == 0
    record = json.loads((tmp_path / "metrics.json").read_text())
    assert (record["arguments"]["filters"], record["arguments"]["dropout"]) == ([3, 4, 5], 0.1)
    assert record["recipe"]["class_weights"]
    assert not {"dropout", "filters_1"} & set(read_trials(tmp_path)[0]["values"])


def test_auto_searches_around_the_default_configuration(command, tmp_path):
    assert main([*command, "--model", "auto", "--trials", "1"]) == 0
    record, (trial,) = json.loads((tmp_path / "metrics.json").read_text()), read_trials(tmp_path)
    assert set(trial["values"]) == {"learning_rate", "weight_decay", "dropout"}
    expected = resolve_training_config(
        "auto", load_dataset(tmp_path / "d.npz"), recipe_changes={"epochs": 1}
    ).settings
    searched = {name: trial["values"][name] for name in ("learning_rate", "weight_decay")}
    assert record["recipe"] == expected["recipe"] | searched
    assert record["starting_weights_sum"] == expected["starting_weights_sum"]


def test_paper_space_and_final_run_match_the_paper():
    hp = keras_tuner.HyperParameters()
    model = tuning.WavPoolHyperModel(space="paper").build(hp)
    ranges = {
        parameter.name: (parameter.min_value, parameter.max_value)
        for parameter in hp.space
        if hasattr(parameter, "min_value")
    }
    assert ranges == {"learning_rate": (1e-6, 0.8), "hidden_size": (200, 300), "pool_size": (2, 4)}
    assert set(hp.values) - set(ranges) == {"optimizer", "hidden_scaling"}
    assert model.get_layer("pool").strides == model.get_layer("pool").pool_size

    split = Split(np.arange(14_000).reshape(-1, 1, 1, 1), np.arange(14_000) % 10)
    data, recipe = configure_paper_final_run(Dataset(split, split, list("0123456789")), Recipe(), 0)
    assert (len(data.train), len(data.validation)) == (10_000, 4000)
    assert not np.intersect1d(data.train.images, data.validation.images).size
    assert (recipe.epochs, recipe.batch_size, recipe.patience) == (120, 640, 5)


class UnstableHyperModel(tuning.MLPHyperModel):
    """A linear network, which diverges at most of its learning rates."""

    rates = (1e12, 1e11, 1e10, 1e9, 0.1)

    def __init__(self):
        super().__init__(SHAPE, 3)

    def recipe(self, hp):
        return Recipe(
            learning_rate=self.rates[hp.Int("rate", 0, len(self.rates) - 1)], optimizer="sgd"
        )

    def arguments(self, hp):
        return {"activation": None, "hidden_size": 4}


def test_diverging_trials_stop_early_and_the_search_continues(tmp_path):
    result = tuning.tune(
        UnstableHyperModel(), make_stripes_dataset(400), tmp_path, trials=5, epochs=6
    )
    best, *others = result.trials
    assert (best["status"], best["values"]) == ("ok", {"rate": 4})
    assert [(t["status"], t["score"], t["epochs"] < 6) for t in others] == [
        ("diverged", 0, True)
    ] * 4
    assert result.run.record["test_accuracy"] == 1
    assert len(list(csv.DictReader((tmp_path / "trials.csv").read_text().splitlines()))) == 5
    assert (tmp_path / "trials.png").stat().st_size > 5000


def test_search_without_a_successful_trial_raises(tmp_path):
    hypermodel = UnstableHyperModel()
    hypermodel.rates = (1e12, 1e11)
    with pytest.raises(ValueError, match="All 2 trials diverged or failed"):
        tuning.tune(hypermodel, make_stripes_dataset(400), tmp_path, trials=2, epochs=3)
    assert not (tmp_path / "model.keras").exists()


def test_a_long_search_runs_in_fresh_processes(tmp_path, monkeypatch):
    class ProcessRecordingHyperModel(tuning.MLPHyperModel):
        def fit(self, *args, **kwargs):
            (tmp_path / f"{os.getpid()}.pid").touch()
            return super().fit(*args, **kwargs)

    monkeypatch.setattr(workers, "_TRIALS_PER_PROCESS", 2)
    result = tuning.tune(
        ProcessRecordingHyperModel(SHAPE, 3), make_stripes_dataset(), tmp_path, trials=3, epochs=1
    )
    assert len(result.trials) == 3
    assert len({path.stem for path in tmp_path.glob("*.pid")} - {str(os.getpid())}) == 2


def test_a_changed_search_is_never_resumed(tmp_path):
    data, options = (
        make_stripes_dataset(),
        {"model": "mlp", "out": tmp_path, "trials": 1, "epochs": 1},
    )
    tuning.tune(data=data, **options)
    before = read_trials(tmp_path)
    for change, name in (
        ({"data": replace(data, train=make_stripes(90, seed=2))}, "data"),
        ({"space": "paper", "protocol": "default"}, "space"),
        ({"model": tuning.MLPHyperModel(SHAPE, 3, fixed={"activation": "tanh"})}, "space"),
        ({"epochs": 2}, "epochs"),
    ):
        with pytest.raises(FileExistsError, match=f"differs in: {name}"):
            tuning.tune(**{"data": data, **options, **change})
    assert read_trials(tmp_path) == before


def test_a_killed_search_resumes_with_its_trials(command, tmp_path):
    arguments = ["-m", "coshkeras", *command, "--model", "mlp", "--trials", "10"]
    with subprocess.Popen([sys.executable, *arguments], stdout=subprocess.DEVNULL) as process:
        while len(read_trials(tmp_path)) < 2 and process.poll() is None:
            time.sleep(0.05)
        process.kill()
    before = read_trials(tmp_path)
    assert 2 <= len(before) < 10
    assert "Test accuracy" in run_python(*arguments).stdout
    after = read_trials(tmp_path)
    assert after[: len(before)] == before
    assert len({json.dumps(trial["values"], sort_keys=True) for trial in after}) == len(after) == 10


def test_workers_share_a_search_through_a_chief(command, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as unresponsive:  # A proxy that never answers.
        proxy = {"http_proxy": f"http://127.0.0.1:{unresponsive.getsockname()[1]}", "no_proxy": ""}
        result = run_python(
            "-m",
            "coshkeras",
            *command,
            "--model",
            "mlp",
            "--trials",
            "4",
            "--workers",
            "2",
            **proxy,
        )
    trials = read_trials(tmp_path)
    assert [trial["status"] for trial in trials] == ["ok"] * 4, result.stderr
    assert {trial["worker"] for trial in trials} == {"tuner0", "tuner1"}


def test_trials_still_run_if_every_worker_dies_while_starting(tmp_path, monkeypatch):
    (tmp_path / "sitecustomize.py").write_text(
        "import os, sys\nif 'popen_loky' in str(sys.orig_argv): os._exit(1)"
    )
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    data = make_stripes_dataset(3000)  # More than a pipe holds.
    result = tuning.tune("mlp", data, tmp_path, trials=1, epochs=1, workers=2)
    assert [(trial["status"], trial["worker"]) for trial in result.trials] == [("ok", "tuner0")]


@pytest.mark.parametrize("backend", ["jax", "torch"])
def test_search_runs_without_tensorflow(command, tmp_path, backend):
    script = "import sys; sys.modules['tensorflow'] = sys.modules['tensorboard'] = None\n"
    script += "from coshkeras.cli import main; sys.exit(main())"
    run_python("-c", script, *command, "--model", "wavpool", "--trials", "2", KERAS_BACKEND=backend)
    record = json.loads((tmp_path / "metrics.json").read_text())
    assert (record["backend"], record["search"]["trials"]) == (backend, 2)
    assert record["device"]
