"""The command's messages about its data, and its splits for a second run."""

import json
import shutil

import pytest
from support import make_stripes, run_python, write_class_directories

from coshkeras import training, zoo
from coshkeras.cli import main
from coshkeras.data import load_dataset, load_test_split
from coshkeras.training.checkpoints import CheckpointCallback

QUICK_OPTIONS = ["--model", "mlp", "--epochs", "1"]


@pytest.fixture
def data_directory(tmp_path, monkeypatch):
    """Fill the working directory with class directories."""
    monkeypatch.chdir(write_class_directories(tmp_path, make_stripes(45)))
    return tmp_path


def test_split_is_stable_when_images_are_added(data_directory, capsys):
    initial_data = load_dataset(".", groups=r"./\d\d")
    assert main(["train", "--data", ".", "--groups", r"./\d\d", *QUICK_OPTIONS]) == 0
    lines = [line.split() for line in capsys.readouterr().out.splitlines()]
    assert all([str(cell) for cell in row.values()] in lines for row in initial_data.class_counts())

    write_class_directories(data_directory, make_stripes(90))
    assert main(["evaluate", "runs/mlp", "--data", ".", "--format", "json"]) == 0
    assert json.loads(capsys.readouterr().out)["scored"] == "the images held out from training"

    # With another seed, most of the test images would be ones that trained the first model.
    data = load_dataset(".", seed=1)
    assert set(data.test.names) & set(initial_data.train.names)
    recipe = training.get_recipe("fast", epochs=1)
    run = training.train(zoo.load_model("runs/mlp"), data, recipe)
    held_out, _ = load_test_split(
        ".", data.input_shape, data.class_names, trained_on=run.model.trained_on
    )
    assert len(held_out) == run.record["data"]["test_images"]
    assert set(initial_data.test.names) <= set(held_out.names)
    assert set(initial_data.train.names).isdisjoint(held_out.names)


def test_output_inside_the_data_directory_is_not_a_class(data_directory, monkeypatch):
    expected, save_checkpoint = load_dataset(".").class_counts(), CheckpointCallback.on_epoch_end

    def save_and_interrupt(self, epoch, logs):
        save_checkpoint(self, epoch, logs)
        raise KeyboardInterrupt

    command = ["train", "--data", ".", "--folds", "2", "--out", "study", *QUICK_OPTIONS]
    with monkeypatch.context() as patch:
        patch.setattr(CheckpointCallback, "on_epoch_end", save_and_interrupt)
        assert main(command) == 130
    assert load_dataset(".").class_counts() == expected
    assert main(command) == 0
    assert main(["predict", "study", "a/000.png", "--explain", "evidence"]) == 0
    assert list(data_directory.glob("evidence/*.png"))
    assert load_dataset(".").class_counts() == expected


def test_warnings_and_errors_escape_control_characters(data_directory, capsys):
    shutil.copy("a/000.png", "b/copy\x1b[2J.png")
    assert main(["train", "--data", ".", "--validation", "500"]) == 1
    *warning, error = capsys.readouterr().err.splitlines()
    assert warning == [
        "Warning: 1 image has duplicates with different labels:",
        r"  a/000.png (a) = b/copy\x1b[2J.png (b)",
    ]
    assert error.startswith("coshkeras: --validation")
    for name in ("a/bad\x1b.png", "c/bad.jpg"):
        (data_directory / name).touch()
    assert main(["train", "--data", "."]) == 1
    listing = capsys.readouterr().err.splitlines()[1:]
    assert listing == [r"  a/bad\x1b.png: it is empty", "  c/bad.jpg: it is empty"]


def test_data_loads_without_keras_or_other_slow_imports(data_directory):
    script = "import sys, coshkeras.data as d; d.load_dataset('.'); print(*sys.modules)"
    modules = run_python("-c", script, cwd=data_directory).stdout.split()
    assert "coshkeras.data" in modules
    assert not {"keras", "tensorflow", "sklearn", "pywt"} & set(modules)
