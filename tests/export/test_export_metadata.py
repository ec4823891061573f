"""The metadata in an export, and its use without coshkeras, Keras or the model."""

import json
import re
import sys
import zipfile
from dataclasses import replace

import keras
import numpy as np
import onnxruntime
import pytest
from PIL import Image
from support import ROOT, run_python, to_numpy

from coshkeras import zoo
from coshkeras.cli import main
from coshkeras.data import load_dataset
from coshkeras.export import export, load_exported
from coshkeras.export.formats import load_runner
from coshkeras.inference.out_of_distribution import OutOfDistributionDetector
from coshkeras.training import predict, unfamiliar
from coshkeras.zoo.metadata import Calibration, StartingWeights

DATA = load_dataset("sample")
NAMES = ["Ünï", "two\nlines", "=1+1"]
keras_layers = keras.layers


@pytest.fixture(scope="module")
def export_directory(tmp_path_factory):
    """Exports of a preset in data formats 1 and 2, and tinted photos of other sizes."""
    root, model = tmp_path_factory.mktemp("use"), zoo.wavpool(weights="fashion_mnist")
    for index in range(60):
        name = DATA.class_names[DATA.test.labels[index]]
        pixels = (DATA.test.images[index] * [1, 0.9, 0.7]).astype("uint8")
        file = root / "photos" / str(DATA.class_names.index(name)) / f"{index}.jpg"
        file.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels).resize([(20, 31), (45, 50), (300, 240)][index % 3]).save(file)
    calibration = {"calibration_images": DATA.train.images[:60]}
    export(model, root / "uint8.tflite", int8=True, **calibration)
    if sys.platform == "linux":
        export(model, root / "int8.tflite", "micro", **calibration)
    model.trained_on = {"seed": 0, "test": "0" * 16}
    export(model, root / "old.tflite")
    return root


@pytest.mark.parametrize(
    "name", ["uint8.tflite", "old.tflite"] + ["int8.tflite"] * (sys.platform == "linux")
)
def test_the_documented_script_matches_the_commands(export_directory, name, capsys):
    (script,) = re.findall(r"```py\n(.*?)```", (ROOT / "docs/export.md").read_text(), re.S)
    (export_directory / "classify.py").write_text(script)
    assert "coshkeras" not in script
    assert (
        main(
            [
                "predict",
                str(export_directory / name),
                str(export_directory / "photos"),
                "--format",
                "json",
            ]
        )
        == 0
    )
    rows = json.loads(capsys.readouterr().out)
    lines = run_python(
        export_directory / "classify.py", export_directory / name, *(row["file"] for row in rows)
    ).stdout
    assert lines.splitlines() == [f"{row['file']} {row['class']}" for row in rows]

    main(
        [
            "evaluate",
            str(export_directory / name),
            "--data",
            str(export_directory / "photos"),
            "--format",
            "json",
        ]
    )
    true_classes = [
        DATA.class_names[int(row["file"].replace("\\", "/").split("/")[-2])] for row in rows
    ]
    accuracy = np.mean(
        [row["class"] == label for row, label in zip(rows, true_classes, strict=True)]
    )
    assert json.loads(capsys.readouterr().out)["accuracy"] == pytest.approx(accuracy)
    assert accuracy > 0.7


def test_predict_on_an_export_loads_neither_keras_nor_tensorflow(export_directory):
    command = (
        "-m",
        "coshkeras",
        "predict",
        export_directory / "uint8.tflite",
        export_directory / "photos/0",
    )
    result = run_python(*command, PYTHONPROFILEIMPORTTIME="1")
    assert "T-shirt/top" in result.stdout
    assert not re.search(r"\| +(keras|tensorflow)$", result.stderr, re.M)


def test_each_format_embeds_the_labels_and_the_metadata(tmp_path):
    model = zoo.mlp((4, 6, 3), len(NAMES), value_range=(0, 1))
    model.metadata = replace(
        model.metadata,
        class_names=NAMES,
        provenance=DATA.get_provenance(),
        starting_weights=StartingWeights("mlp:example", "MIT"),
        calibration=Calibration(temperature=1.5),
    )
    expected = json.dumps(model.metadata.to_dict())
    for format in "litert", "onnx", "saved_model":
        export(model, tmp_path / format, format)
        exported = load_exported(tmp_path / format)
        assert exported.class_names == NAMES
        assert json.dumps(exported.metadata.to_dict()) == expected
    session, archive = onnxruntime.InferenceSession(tmp_path / "onnx"), tmp_path / "litert"
    assert [endpoint.name for endpoint in (*session.get_inputs(), *session.get_outputs())] == [
        "images",
        "scores",
    ]
    for read_file in (
        lambda name: zipfile.Path(archive, name).read_text("utf-8"),
        session.get_modelmeta().custom_metadata_map.get,
        lambda name: (tmp_path / "saved_model/assets" / name).read_text("utf-8"),
    ):
        assert read_file("labels.txt") == "Ünï\ntwo lines\n=1+1\n"
        description = json.loads(read_file("description.json"))
        assert (description["shape"], description["mode"], description["shrink"]) == (
            [4, 6, 3],
            "RGB",
            "BICUBIC",
        )
        assert description["gain"] == 1 / 255


@pytest.mark.parametrize("int8", [False, True])
@pytest.mark.parametrize(("units", "activation"), [(1, "sigmoid"), (1, None), (3, None)])
def test_a_custom_model_keeps_its_probabilities(units, activation, int8, tmp_path):
    inner = zoo.mlp(hidden_size=16, include_top=False)
    layers = [
        keras_layers.RandomFlip(),
        inner,
        keras_layers.Dropout(0.5),
        keras_layers.Dense(units, activation),
    ]
    model, images = keras.Sequential([keras.Input((28, 28, 1)), *layers]), DATA.train.images[:40]
    original_outputs = to_numpy(model(images / 255, training=False))
    export(model, tmp_path / "file", int8=int8, calibration_images=images)
    actual, expected = predict(load_exported(tmp_path / "file"), images), predict(model, images)
    assert actual.shape == (40, max(units, 2))
    assert abs(actual - expected).max() < (0.2 * expected.std(axis=0).mean() if int8 else 1e-5)
    np.testing.assert_array_equal(to_numpy(model(images / 255, training=False)), original_outputs)


@pytest.mark.parametrize("format", ["litert", "onnx", "saved_model"])
def test_the_second_output_flags_out_of_distribution_images(format, tmp_path):
    model, path = zoo.mlp(hidden_size=8), tmp_path / "file"
    with pytest.raises(ValueError, match="a model from `train`"):
        export(model, path, format, unfamiliar=True)
    model.familiarity = OutOfDistributionDetector.fit(DATA.train.sample(300)).get_config()
    with pytest.raises(ValueError, match="needs a float file"):
        export(model, path, int8=True, unfamiliar=True, calibration_images=DATA.train.images)
    export(model, path, format, unfamiliar=True)
    images = np.concatenate([DATA.test.images[:3], 255 - DATA.test.images[:3]])
    novelty = load_runner(path, format, 1)[0](images.astype("float32"))
    expected = [False] * 3 + [True] * 3
    assert (novelty > 1).tolist() == unfamiliar(load_exported(path), images).tolist() == expected


def test_a_variable_size_model_takes_the_size_of_its_images(tmp_path):
    model = keras.Sequential(
        [keras_layers.Conv2D(2, 3), keras_layers.GlobalMaxPooling2D(), keras_layers.Dense(2)]
    )
    with pytest.raises(ValueError, match="fixed image size"):
        export(model, tmp_path / "file")
    export(model, tmp_path / "file", check_images=DATA.test.images[:3])
    assert load_exported(tmp_path / "file").image_shape == (28, 28, 1)


@pytest.mark.parametrize("name", ["truncated.tflite", "truncated.onnx"])
def test_a_damaged_file_prints_one_error_line(export_directory, name, capsys):
    (export_directory / name).write_bytes((export_directory / "uint8.tflite").read_bytes()[8:999])
    assert main(["predict", str(export_directory / name), str(export_directory / "photos")]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert f"Cannot load {export_directory / name}" in line
