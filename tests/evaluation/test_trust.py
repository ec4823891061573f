"""Reports, calibration, thresholds, cross-validation and out-of-distribution flags."""

import csv
import json
from dataclasses import asdict, replace

import keras
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import special, stats
from support import (
    assert_close,
    make_stripes,
    make_stripes_dataset,
    random_normal,
    write_class_directories,
)

from coshkeras import zoo
from coshkeras.cli import main
from coshkeras.cli.output import print_summary
from coshkeras.data import Dataset, Split, dataset_from_arrays
from coshkeras.evaluation.report import Predictions, compute_confidence_interval
from coshkeras.inference.out_of_distribution import OutOfDistributionDetector
from coshkeras.training import Recipe, Report, explain, predict, train, unfamiliar
from coshkeras.training.calibration import LogitCalibration, compute_logit_bias, fit_temperature
from coshkeras.training.checkpoints import CheckpointCallback
from coshkeras.training.cross_validation import assign_folds

QUICK_RECIPE, SMALL_MODEL = Recipe(epochs=4, batch_size=16, learning_rate=0.02), {"hidden_size": 8}


def test_report_on_imbalanced_classes():
    labels = np.array([0] * 72 + [1] * 8)
    defect = np.array([0.05] * 70 + [0.35] * 2 + [0.25] * 4 + [0.45] + [0.95] * 3)
    report = Report.of(labels, np.stack([1 - defect, defect], 1), ["good", "bad"])
    assert (report.images, report.accuracy, report.commonest_class_share) == (80, 0.9375, 0.9)
    assert report.accuracy_interval == pytest.approx([0.8619, 0.9730], abs=1e-4)
    assert report.weakest_class == {"class": "bad", "recall": 3 / 8}
    assert report.calibration_error == pytest.approx((73 * 0.05 + 2 * 0.35 + 4 * 0.75 + 0.55) / 80)
    points = [(point["recall"], point["false_alarms"]) for point in report.trade_off]
    assert points == [(0.5, 0), (1, 2 / 72)]


def test_classes_without_images_are_named_and_not_averaged(capsys):
    labels, predicted = np.array([0] * 20 + [1] * 2), np.array([0] * 19 + [2] + [1] * 2)
    report = Report.of(labels, np.eye(3)[predicted], ["good", "scratch", "dent"])
    assert report.macro_f1 == pytest.approx((38 / 39 + 1) / 2)
    assert report.untested_classes == ["dent"]
    assert report.per_class[2]["recall"] is None
    print_summary("Test accuracy", asdict(report))
    headline, untested, rare, *_ = capsys.readouterr().out.splitlines()
    assert "22 images of only 2 of 3 classes" in headline
    assert untested.endswith(": dent.")
    assert rare.endswith(": scratch (2).")


def test_unknown_classes_are_counted_without_a_detector(capsys):
    report = Predictions(make_stripes(30), np.full((30, 2), 0.5), ["a", "b"]).compute_report()
    assert (report.images, report.unknown) == (20, {"images": 10, "unfamiliar": None})
    print_summary("Accuracy", asdict(report))
    assert "Of 10 images of classes that the model lacks, none" in capsys.readouterr().out


@given(st.lists(st.booleans(), min_size=1, max_size=40), st.integers(1, 30))
def test_repeating_each_image_does_not_narrow_the_interval(outcomes, repeats):
    expected = stats.binomtest(sum(outcomes), len(outcomes)).proportion_ci(method="wilson")
    groups = np.repeat(np.arange(len(outcomes)), repeats)
    assert compute_confidence_interval(np.array(outcomes), None) == pytest.approx(
        expected, abs=1e-6
    )
    actual = compute_confidence_interval(np.array(outcomes)[groups], groups)
    assert actual == pytest.approx(expected, abs=1e-6)


def test_the_interval_covers_the_accuracy_of_correlated_groups():
    generator, groups = np.random.default_rng(0), np.repeat(np.arange(10), 30)
    intervals = [
        compute_confidence_interval(generator.random(300) < accuracies[groups], groups)
        for accuracies in generator.beta(0.8, 0.2, (500, 10))
    ]
    assert 0.92 < np.mean([low < 0.8 < high for low, high in intervals]) < 0.99


def test_a_reports_interval_follows_the_splits_groups():
    split = replace(make_stripes(60), groups=np.repeat(["a", "b", "c"], 20))
    report = Predictions(split, np.eye(3)[split.labels], list("xyz")).compute_report()
    assert report.accuracy_interval == pytest.approx([0.4385, 1], abs=1e-4)  # Wilson's for 3 of 3.


@pytest.mark.parametrize("class_count", [2, 10])
def test_calibration_on_random_labels_leaves_no_confident_predictions(class_count):
    probabilities = special.softmax(12 * random_normal(1100, class_count).astype("float64"), axis=1)
    temperature = fit_temperature(probabilities[:100], np.arange(100) % class_count)
    calibrated = LogitCalibration(temperature).transform_probabilities(probabilities[100:])
    assert np.mean(calibrated.max(axis=1) >= 0.9) < 0.005


@pytest.mark.parametrize("positive_class", [0, 1])
def test_a_high_recall_is_reached_from_eight_images(positive_class):
    recalls = []
    for seed in range(100):
        known, new = np.split(special.softmax(random_normal(400, 2, seed=seed), axis=1), [8])
        logit_bias = compute_logit_bias(known, np.full(8, positive_class), positive_class, 0.99)
        calibrated = LogitCalibration(logit_bias=logit_bias).transform_probabilities(new)
        recalls.append(np.mean(calibrated.argmax(axis=1) == positive_class))
    assert np.mean(recalls) == pytest.approx(0.99, abs=0.008)


@given(st.floats(0.3, 4), st.integers(2, 6))
def test_fit_temperature_recovers_the_true_temperature(temperature, classes):
    logits = 2 * random_normal(6000, classes).astype("float64")
    labels = (logits + np.random.default_rng(0).gumbel(size=logits.shape)).argmax(axis=1)
    actual = fit_temperature(special.softmax(logits * temperature, axis=1), labels)
    assert actual == pytest.approx(temperature, rel=0.07)


@given(st.sampled_from([0.5, 0.8, 0.9]), st.integers(0, 1))
def test_a_threshold_gives_its_recall_on_new_images(recall, positive_class):
    def measure_recall(seed):
        known, new = np.split(special.softmax(random_normal(400, 2, seed=seed), axis=1), [39])
        logit_bias = compute_logit_bias(known, np.full(39, positive_class), positive_class, recall)
        return np.mean(
            LogitCalibration(logit_bias=logit_bias).transform_probabilities(new).argmax(axis=1)
            == positive_class
        )

    assert np.mean([measure_recall(seed) for seed in range(100)]) == pytest.approx(
        recall, abs=0.025
    )


@pytest.mark.every_backend
@pytest.mark.parametrize(("units", "activation"), [(3, "softmax"), (2, None), (1, "sigmoid")])
def test_a_calibration_folds_into_the_model(units, activation):
    model = zoo.mlp((8, 8, 1), units, classifier_activation=activation)
    model.get_layer("top").bias.assign(random_normal(units))
    images, calibration = make_stripes(5).images, LogitCalibration(0.6, -1.5)
    expected = calibration.transform_probabilities(predict(model, images))
    calibration.fold_into(model)
    assert_close(predict(model, images), expected)


@pytest.mark.parametrize("shape", [(8, 8, 1), (21, 10, 3), (1, 1, 5)])
def test_five_percent_of_in_distribution_images_are_flagged(shape):
    def make_noise(seed):
        return (100 + 12 * random_normal(900, *shape, seed=seed)).round().astype("uint8")

    detector, new = (
        OutOfDistributionDetector.fit(Split(make_noise(0), np.arange(900) % 2)),
        make_noise(1),
    )
    flags = detector.score_images(new) > 1
    assert flags.mean() == pytest.approx(0.05, abs=0.025)
    assert np.mean((detector.score_images(new.astype("float32")) > 1) != flags) < 0.005
    assert detector.score_images(np.stack([0 * new[0], 255 + 0 * new[0]])).min() > 1
    images = new[:9].astype("float32")
    in_keras = detector.compute_scores(keras.ops.convert_to_tensor(images), keras.ops)
    assert_close(in_keras, detector.compute_scores(images), 1e-3)


def test_attribution_peaks_in_the_models_receptive_field():
    images = keras.Input((24, 16, 1))
    corner = keras.layers.Flatten()(keras.layers.Cropping2D(((2, 18), (10, 2)))(images))
    dense = keras.layers.Dense(1, kernel_initializer=keras.initializers.Constant(0.001))
    image = np.zeros((24, 16, 1), "uint8")
    image[2:6, 10:14] = image[16:22, 1:7] = 255
    attribution = explain(keras.Model(images, dense(corner)), image)
    row, column = np.unravel_index(attribution.argmax(), (24, 16))
    assert row < 6 and 10 <= column < 14
    assert abs(attribution[12:]).max() < 1e-4


def test_folds_keep_groups_together():
    split, groups = make_stripes(60), np.arange(60) // 4
    data = dataset_from_arrays(split.images, split.labels, groups=groups)
    fold_ids = assign_folds(data, 3, seed=0)
    assert set(fold_ids) == {0, 1, 2}
    assert len(set(zip(data.train.groups, fold_ids, strict=True))) == len(set(data.train.groups))
    with pytest.raises(ValueError, match="needs 20 images, or groups"):
        assign_folds(data, 20, seed=0)


def test_cross_validation_resumes_and_cannot_learn_noise(tmp_path, monkeypatch):
    data = dataset_from_arrays(abs(random_normal(80, 8, 8)) / 4, np.arange(80) % 2)
    options = {"folds": 2, "out": tmp_path, "arguments": {"hidden_size": 64}}
    recipe, save_checkpoint, epochs = (
        replace(QUICK_RECIPE, epochs=25),
        CheckpointCallback.on_epoch_end,
        [],
    )

    def save_and_interrupt(self, epoch, logs):
        save_checkpoint(self, epoch, logs)
        epochs.append(epoch)
        if len(epochs) == 30:
            raise KeyboardInterrupt

    monkeypatch.setattr(CheckpointCallback, "on_epoch_end", save_and_interrupt)
    with pytest.raises(KeyboardInterrupt):
        train("mlp", data, recipe, **options)
    run = train("mlp", data, recipe, **options)
    assert len(epochs) == 75
    assert run.record["history"]["accuracy"][-1] > 0.95
    assert run.report.images == run.record["data"]["train_images"] == 80
    assert run.report.accuracy < 0.68
    assert not list(tmp_path.glob("checkpoint*"))


def test_a_recall_is_reached_without_the_test_images():
    def make_tiles(count, seed):
        labels = (np.arange(count) % 8 == 0).astype("int32")
        images = (
            0.5
            + 0.1 * random_normal(count, 2, 2, 1, seed=seed)
            + 0.07 * labels[:, None, None, None]
        )
        return Split(images.astype("float32"), labels)

    data = Dataset(make_tiles(600, 0), make_tiles(2400, 1), ["good", "defect"], make_tiles(800, 2))
    plain = train("mlp", data, QUICK_RECIPE, arguments=SMALL_MODEL)
    runs = [
        train("mlp", dataset, QUICK_RECIPE, recall=0.9, arguments=SMALL_MODEL)
        for dataset in (data, replace(data, test=make_tiles(16, 3)))
    ]
    assert plain.report.per_class[1]["recall"] < 0.5
    assert runs[0].report.per_class[1]["recall"] == pytest.approx(0.9, abs=0.07)
    assert runs[0].record["threshold"]["class"] == "defect"
    assert_close(runs[0].model.get_weights(), runs[1].model.get_weights(), 0)


def test_evaluate_and_predict_on_an_unknown_class(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)

    def run_command(command):
        assert main(command.split()) == 0
        return capsys.readouterr().out

    write_class_directories(tmp_path / "photos", make_stripes(120), ["007", "b", "c"])
    assert "95% interval" in run_command("train --data photos --model mlp --epochs 8 --out run")
    blank = Split(np.full((4, 8, 8, 1), 128, "uint8"), np.full(4, 2))
    mislabelled = replace(make_stripes(6, seed=7), labels=np.array([0, 1, 1] * 2))
    for split in (blank, mislabelled):
        write_class_directories(tmp_path / "new", split, ["007", "b", "lens cap"])

    report = json.loads(run_command("evaluate run --data new --out seen --format json"))
    assert (report["images"], report["accuracy"]) == (6, pytest.approx(2 / 3))
    assert report["unknown"] == {"images": 4, "unfamiliar": 1, "auc": 1}
    for directory in ("run", "seen"):
        rows = list(
            csv.DictReader((tmp_path / directory / "predictions.csv").open(encoding="utf-8-sig"))
        )
        assert (tmp_path / rows[0]["file"]).is_file()
        assert (rows[0]["true_class"], rows[0]["predicted_class"]) == ("'007", "'007")
        assert (tmp_path / directory / "mistakes.png").stat().st_size > 1000
    assert main(["evaluate", "run", "--data", "new", "--out", "run"]) == 1

    rows = json.loads(run_command("predict run new --top 5 --format json"))
    assert [row["unfamiliar"] for row in rows[-4:]] == [True] * 4
    assert {rows[0][key] for key in ("class", "class_2", "class_3")} == {"007", "b", "c"}
    assert rows[0]["confidence"] > rows[0]["confidence_2"] >= rows[0]["confidence_3"]
    run_command("predict run new/007 --explain why")
    assert len(list((tmp_path / "why").glob("*-evidence.png"))) == 2


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda: train("mlp", make_stripes_dataset(), recall=0.9), "two classes"),
        (lambda: train("mlp", make_stripes_dataset(), folds=1), "`folds`"),
        (lambda: train("mlp", make_stripes_dataset(), positive="top"), "needs a target recall"),
        (lambda: unfamiliar(zoo.mlp(), np.ones((1, 28, 28))), "no out-of-distribution detector"),
    ],
)
def test_invalid_arguments_raise(function, message):
    with pytest.raises(ValueError, match=message):
        function()
