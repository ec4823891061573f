"""The out-of-distribution detector in integer files, and as the model of a single class."""

import json

import numpy as np
import pytest
from support import write_class_directories

from coshkeras import zoo
from coshkeras.cli import main
from coshkeras.data import Split, dataset_from_arrays, load_dataset
from coshkeras.export import export, load_exported
from coshkeras.export.formats.micro import import_runtime
from coshkeras.inference.out_of_distribution import OutOfDistributionDetector
from coshkeras.inference.predictor import as_predictor
from coshkeras.training import train
from coshkeras.tuning import tune

SAMPLE = load_dataset()
TROUSERS, SANDALS, BAGS = (SAMPLE.train.images[SAMPLE.train.labels == k] for k in (1, 5, 8))


@pytest.mark.parametrize("format", ["litert", "micro"])
def test_integer_score_follows_the_float_one(format, tmp_path):
    model = zoo.shearlite_small((28, 28, 1), classes=2, weights="synthetic")
    split = Split(np.concatenate([TROUSERS[:60], SANDALS[:60]]), np.arange(120) // 60)
    predictor, path = as_predictor(model), tmp_path / "m.tflite"
    model.familiarity = predictor.fit_detector(split).get_config()
    report = export(
        model, path, format, int8=True, unfamiliar=True, calibration_images=split.images[::2]
    )
    images = np.concatenate([TROUSERS[60:90], SANDALS[60:90], 255 - BAGS[:30]])
    predictor.detector = OutOfDistributionDetector.from_config(model.familiarity["maps_only"])
    actual, expected = (x.compute_ood_scores(images) for x in (load_exported(path), predictor))
    np.testing.assert_allclose(actual[:60], expected[:60], rtol=0.2)
    assert (actual[:60] > 1).mean() < 0.15
    assert (actual[60:] > 1).all()
    if format == "micro":
        header = path.with_suffix(".h").read_text()
        threshold = int(header.partition("M_NOVELTY_THRESHOLD (")[2].partition(")")[0])
        interpreter = import_runtime().Interpreter.from_file(
            str(path), arena_size=report.arena_bytes
        )
        for index in (actual.argmin(), actual.argmax()):
            interpreter.set_input((images[[index]] - 128.0).astype("int8"), 0)
            interpreter.invoke()
            assert (interpreter.get_output(1).item() >= threshold) == (actual[index] > 1)


def test_a_single_class_gives_a_detector_that_every_command_accepts(tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_class_directories(tmp_path / "parts/train", Split(TROUSERS[:60], np.zeros(60, int)))
    test = Split(np.concatenate([BAGS[:20], TROUSERS[60:80]]), 1 - np.arange(40) // 20)
    write_class_directories(tmp_path / "parts/test", test)
    assert main(["train", "--data", "parts", "--out", "run"]) == 0
    assert "ccuracy" not in capsys.readouterr().out
    assert main(["export", "run", "--format", "micro", "--out", "m.tflite"]) == 0
    for model in ("run", "m.tflite"):
        capsys.readouterr()
        assert main(["evaluate", model, "--data", "parts", "--format", "json"]) == 0
        report = json.loads(capsys.readouterr().out)
        assert report["unknown"]["auc"] > 0.9
        assert report["unfamiliar"] <= 0.2 < 0.7 < report["unknown"]["unfamiliar"]
    assert main(["predict", "m.tflite", "parts/test/b/000.png", "--format", "json"]) == 0
    (row,) = json.loads(capsys.readouterr().out)
    assert (set(row), row["unfamiliar"]) == ({"file", "unfamiliar", "novelty"}, True)


def test_a_single_class_cannot_train_a_classifier(tmp_path):
    data = dataset_from_arrays(TROUSERS[:20], ["good"] * 20)
    for model, options in (("wavpool", {}), ("auto", {"folds": 2}), ("auto", {"recipe": "fast"})):
        with pytest.raises(ValueError, match="at least 2 classes"):
            train(model, data, **options)
    with pytest.raises(ValueError, match="at least 2 classes"):
        tune("auto", data, tmp_path)
