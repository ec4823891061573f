"""The HTML report, the comparison of runs, and changing a saved model's threshold."""

import base64
import itertools
import json
import shutil
from html.parser import HTMLParser

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats
from support import make_stripes, write_class_directories

from coshkeras import zoo
from coshkeras.cli import main
from coshkeras.data import DataError, Split, load_dataset
from coshkeras.evaluation.compare import compute_paired_p_value
from coshkeras.inference.predictor import Predictor
from coshkeras.training import compare_models, evaluate, predict, set_threshold
from coshkeras.zoo.metadata import ModelMetadata

CLASS_NAMES = ["good", "<script>x&y"]


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.links, self.text = set(), [], ""
        self.feed(path.read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.links += [value for name, value in attributes if name in ("src", "href")]

    def handle_data(self, text):
        self.text += text


class BrightestRow(Predictor):
    """Classifies `make_stripes` images, wrongly for the classes in `wrong_labels`."""

    run_detector = None  # Its metadata has no detector.

    def __init__(self, data, wrong_labels=()):
        super().__init__(ModelMetadata().record_dataset(data), data.class_names, data.input_shape)
        self.wrong_labels = wrong_labels

    def compute_probabilities(self, images):
        labels = images.sum(axis=(2, 3)).argmax(axis=1) // 2
        return np.eye(3)[(labels + np.isin(labels, self.wrong_labels)) % 3]


def run_command(capsys, *arguments):
    assert main([str(argument) for argument in arguments]) == 0, capsys.readouterr().err
    return capsys.readouterr().out


@pytest.fixture(scope="module")
def trained_run(tmp_path_factory):
    """Train on two overlapping classes, so that the threshold matters."""
    root, labels = tmp_path_factory.mktemp("decisions"), (np.arange(150) % 3 == 0).astype(int)
    noise = np.random.default_rng(0).integers(200, size=(150, 4, 4, 1))
    images = (noise + 20 * labels[:, None, None, None]).astype("uint8")
    write_class_directories(root / "images", Split(images, labels), CLASS_NAMES)
    options = "--model=mlp", "--set=hidden_size=8", "--epochs=4"
    assert main(["train", "--data", f"{root}/images", "--out", f"{root}/run", *options]) == 0
    return root / "run"


@pytest.fixture
def run(trained_run, tmp_path):
    return shutil.copytree(trained_run, tmp_path / "run")


def read_record(directory):
    return json.loads((directory / "metrics.json").read_bytes())


def test_the_report_is_self_contained_and_escapes_names(run):
    page, record = Page(run / "report.html"), read_record(run)
    assert "script" not in page.tags
    assert f"Thresholds for {CLASS_NAMES[1]}" in page.text
    assert f"Test accuracy {record['test_accuracy']:.4f}" in page.text
    assert "model.hidden_size8" in page.text
    assert page.links == [
        "data:image/png;base64," + base64.b64encode((run / name).read_bytes()).decode()
        for name in ("curves.png", "confusion.png", "mistakes.png")
    ]


def test_a_report_gives_the_starting_weights_terms(tmp_path):
    preset = next(preset for preset in zoo.list_presets() if preset.full_name == "wavpool:mnist")
    evaluate(zoo.load_model(preset.full_name), make_stripes(3, size=28), out=tmp_path)
    assert preset.license in Page(tmp_path / "report.html").text


def test_an_export_adds_its_footprint_to_the_reports(run, tmp_path, capsys):
    pytest.importorskip("tflite_micro")
    path, record = tmp_path / "board.tflite", read_record(run)
    run_command(capsys, "export", run, "--format", "micro", "--out", path)
    run_command(capsys, "evaluate", path, "--data", record["source"], "--out", tmp_path / "scores")
    assert "No recorded setting differs" in run_command(capsys, "compare", run, path)
    entry = read_record(run)["exports"][str(path.resolve())]
    for directory in (run, tmp_path / "scores"):
        text = Page(directory / "report.html").text
        assert f"{entry['flash_bytes']:,}{entry['arena_bytes']:,}" in "".join(text.split())
        assert f"{entry['accuracy']:.4f}" in text


def test_each_listed_threshold_gives_its_row(run):
    model, record = zoo.load_model(run), read_record(run)
    test = load_dataset(record["source"]).test
    is_positive = test.labels == record["class_names"].index(CLASS_NAMES[1])
    original, points = predict(model, test.images), record["test_trade_off"]
    assert len(points) >= 3
    for point in points:
        set_threshold(model, point["threshold"], positive=point["class"])
        is_correct = predict(model, test.images).argmax(axis=1) == test.labels
        assert is_correct[is_positive].mean() == pytest.approx(point["recall"])
        assert 1 - is_correct[~is_positive].mean() == pytest.approx(point["false_alarms"])
    assert evaluate(model, test).trade_off == points
    set_threshold(model, 0.5)
    np.testing.assert_allclose(predict(model, test.images), original, atol=1e-5)


def test_the_threshold_and_compare_commands(run, capsys):
    content, path = (run / "model.keras").read_bytes(), run / "threshold-1e-09.keras"
    assert f"predicts {CLASS_NAMES[1]}" in run_command(capsys, "threshold", run, 1e-9)
    for arguments in (["1e-9"], ["0.3", "--out", str(run / "model.keras")], ["1"]):
        assert main(["threshold", str(run), *arguments]) == 1
    assert (run / "model.keras").read_bytes() == content

    result, record = (
        json.loads(run_command(capsys, "compare", path, run, "--format=json")),
        read_record(run),
    )
    accuracies = {row["model"]: row["accuracy"] for row in result["scores"]}
    expected = {
        str(run): record["test_accuracy"],
        str(path): 1 - record["test_commonest_class_share"],
    }
    assert accuracies == pytest.approx(expected)
    assert set(result["settings"]) == {"calibration.logit_bias", "calibration.positive_class"}
    assert "p-value" in run_command(capsys, "compare", path, run)


def test_a_comparison_uses_only_images_that_no_model_trained_on(tmp_path):
    source = write_class_directories(tmp_path, make_stripes(450))
    first, second = (load_dataset(source, seed=seed) for seed in (0, 1))
    common = set(first.test.names) & set(second.test.names)
    models = {"flawed": BrightestRow(first, [0, 1]), "perfect": BrightestRow(second)}
    best, other = compare_models(models, source)
    error_count = sum("/c/" not in name for name in common)
    assert (best["model"], best["images"], best["accuracy"]) == ("perfect", len(common), 1)
    assert other["difference"] == pytest.approx(-error_count / len(common))
    assert other["p_value"] == pytest.approx(2 * 0.5**error_count)
    with pytest.raises(DataError, match="held out from every model"):
        compare_models({"a": BrightestRow(first), "b": BrightestRow(first.swapped())}, source)


@given(
    st.lists(st.tuples(st.booleans(), st.booleans(), st.integers(0, 5)), min_size=1, max_size=30)
)
def test_the_paired_test_matches_mcnemar_and_enumeration(rows):
    first, second, groups = map(np.array, zip(*rows, strict=True))
    wins, losses = int((first & ~second).sum()), int((second & ~first).sum())
    expected = stats.binomtest(wins, wins + losses).pvalue if wins + losses else 1
    assert compute_paired_p_value(first, second, np.arange(len(rows))) == pytest.approx(expected)
    differences = first.astype(int) - second
    signs = np.array([*itertools.product((1, -1), repeat=6)])[:, groups]
    expected = np.mean(abs(signs @ differences) >= abs(differences.sum()))
    assert compute_paired_p_value(first, second, groups) == pytest.approx(expected)
