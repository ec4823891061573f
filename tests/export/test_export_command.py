"""The images that the command verifies on, and the files that it may replace."""

import json
import re
import sys
from dataclasses import replace

import numpy as np
import pytest
from support import make_stripes, write_class_directories

from coshkeras import zoo
from coshkeras.cli import main
from coshkeras.data import Split, load_dataset
from coshkeras.data.dataset import concatenate_splits
from coshkeras.export import export
from coshkeras.export.api import check_output_path


def run_command(capsys, *arguments):
    assert main(list(map(str, arguments))) == 0
    return capsys.readouterr().out


def write_images(directory, start, count, names="abc"):
    """Write `count` random images, numbered from `start`, in groups of four per class."""
    rng, total = np.random.default_rng(start), start + count
    images = rng.integers(256, size=(total, 8, 8, 1), dtype="uint8")
    write_class_directories(directory / "new", Split(images, np.arange(total) % len(names)), names)
    for file in sorted((directory / "new").glob("*/*.png")):
        if (index := int(file.stem)) >= start:
            target = (
                directory
                / "photos"
                / file.parent.name
                / f"g{index // 12}{file.parent.name}_{index}.png"
            )
            target.parent.mkdir(parents=True, exist_ok=True)
            file.rename(target)
    return directory / "photos"


@pytest.mark.parametrize("scenario", ["folds", "groups", "added images", "added class"])
def test_a_run_and_its_export_are_scored_on_the_same_images(scenario, tmp_path, capsys):
    photos, model_path = write_images(tmp_path, 0, 72), tmp_path / "model.keras"
    data = load_dataset(photos, groups=r"g\d+\w" if scenario == "groups" else None)
    if scenario == "folds":
        data = replace(data, train=concatenate_splits(data.train, data.test))
    model = zoo.mlp(data.input_shape, 3, hidden_size=4)
    model.metadata = model.metadata.record_dataset(data, holds_out=scenario != "folds")
    model.save(model_path)
    if scenario.startswith("added"):
        write_images(tmp_path, 100, 24, "abc" if scenario == "added images" else "d")

    output = run_command(capsys, "export", model_path, "--data", photos, "--out", tmp_path / "x")
    expected, actual = (
        json.loads(run_command(capsys, "evaluate", path, "--data", photos, "--format", "json"))
        for path in (model_path, tmp_path / "x")
    )
    assert (actual["scored"], actual["confusion"]) == (expected["scored"], expected["confusion"])
    assert ("trained on" in actual["scored"]) == (scenario == "folds")
    split_name = "training" if scenario == "folds" else "test"
    assert f"on {np.sum(expected['confusion'])} {split_name} images" in output
    assert f"and {expected['accuracy']:.4f} in Keras" in output


def test_the_command_says_when_accuracy_was_not_measured(tmp_path, capsys):
    photos = write_class_directories(tmp_path / "photos", make_stripes(15))
    output = run_command(
        capsys, "export", "wavpool:mnist", "--data", photos, "--out", tmp_path / "x"
    )
    assert "Accuracy was not measured" in output


@pytest.mark.parametrize("format", ["litert", "onnx", "saved_model"])
def test_overwrite_replaces_only_an_earlier_export(format, tmp_path):
    model, path = zoo.mlp((4, 4, 1), hidden_size=2), tmp_path / "exported"
    export(model, path, format)
    check_output_path(path, format, False, overwrite=True)
    with pytest.raises(FileExistsError, match="pass `overwrite=True`"):
        check_output_path(path, format, False, overwrite=False)

    source = (path if format == "saved_model" else tmp_path) / "source.keras"
    model.save(source)
    with pytest.raises(FileExistsError, match=f"cannot replace {re.escape(str(source))}"):
        export(model, path if format == "saved_model" else source, format, overwrite=True)
    assert zoo.load_model(source).input_shape == model.input_shape


@pytest.mark.skipif(sys.platform != "linux", reason="tflite-micro requires Linux")
def test_overwrite_keeps_a_users_c_source(tmp_path):
    model, images = zoo.mlp((8, 8, 1), hidden_size=2), make_stripes(6).images
    export(model, tmp_path / "main.tflite", "micro", calibration_images=images)
    check_output_path(tmp_path / "main.tflite", "micro", False, overwrite=True)
    (tmp_path / "main.c").write_text("int main() {}")
    for overwrite in False, True:
        with pytest.raises(FileExistsError, match=r"cannot replace \S*main\.c,"):
            export(
                model,
                tmp_path / "main.tflite",
                "micro",
                calibration_images=images,
                overwrite=overwrite,
            )
    assert (tmp_path / "main.c").read_text() == "int main() {}"
