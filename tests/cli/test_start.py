"""Commands that need no Keras import neither it nor any other slow library."""

import json

import pytest
from support import make_stripes, run_python, write_class_directories

from coshkeras import zoo
from coshkeras.export import export

SLOW_MODULES = {"keras", "tensorflow", "jax", "torch", "scipy", "sklearn", "matplotlib"}
EXPECTED_ERRORS = {
    "train --model nope": "'wavpool'",
    "train --model gone.keras": "There is no model at gone.keras",
    "train --weights phots": "shearlite:photos",
    "train --model coshnet --set rank=3": "'dcf'",
    "train --model mlp --set hidden_size=big": "Python literal",
    "train --model mlp --set dropout=0 --set dropout=0.5": "dropout only once",
    "train --epochs 0": "--epochs must be",
    "train --augment -1": "--augment must be",
    "train --zoom 5": "--zoom must be",
    "train --folds 1": "--folds must be",
    "train --validation -5": "--validation must be",
    "train --image-size 8 8 8": "--image-size must be",
    "train --groups (": "--groups",
    "train --data gone.npz": "gone.npz does not exist",
    "tune --set hidden_size=0": "--set hidden_size must be",
    "tune --workers 1000": "--workers must be at most",
    "evaluate gone": "There is no model at gone",
    "predict gone a": "There is no model at gone",
    "predict wavpool:mnist gone.png": "gone.png",
    "predict wavpool:mnist a --top 0": "--top must be",
    "export gone --out m.tflite": "There is no model at gone",
    "export wavpool:mnist --int8 --format onnx --out m": "--format must be litert or micro",
    "export wavpool:mnist --out a/000.png": "--overwrite",
}


@pytest.fixture
def data_directory(tmp_path):
    return write_class_directories(tmp_path, make_stripes(3))


def run_without_slow_libraries(lines, directory):
    """Run the command lines in one new process, and return their exit statuses and output."""
    script = """
import json, sys
from coshkeras.cli import main
print(json.dumps([[main(line.split()) for line in sys.argv[1:]], list(sys.modules)]))
"""
    result = run_python("-c", script, *lines, cwd=directory)
    statuses, modules = json.loads(result.stdout.splitlines()[-1])
    assert not SLOW_MODULES & set(modules)
    return statuses, result


def test_help_does_not_import_numpy():
    result = run_python("-m", "coshkeras", "--help", PYTHONPROFILEIMPORTTIME="1")
    assert "predict" in result.stdout
    assert "argparse" in result.stderr
    assert "numpy" not in result.stderr


def test_list_does_not_import_keras(tmp_path):
    statuses, result = run_without_slow_libraries(["list"], tmp_path)
    assert statuses == [0]
    assert all(text in result.stdout for text in [*zoo.list_models(), "49990", "wavpool:mnist"])


def test_invalid_options_fail_without_keras(data_directory):
    statuses, result = run_without_slow_libraries(EXPECTED_ERRORS, data_directory)
    assert set(statuses) == {1}
    for message, line in zip(EXPECTED_ERRORS.values(), result.stderr.splitlines(), strict=True):
        assert message in line


def test_predict_on_exported_files_does_not_import_keras(data_directory):
    pytest.importorskip("tflite_micro")
    model, images = zoo.mlp((8, 8, 1), 3, hidden_size=4), make_stripes(12).images
    model.class_names = ["top", "middle", "low"]
    files = {
        "float.tflite": {},
        "int8.tflite": {"int8": True},
        "micro.tflite": {"format": "micro"},
        "float.onnx": {"format": "onnx"},
    }
    for name, options in files.items():
        export(model, data_directory / name, calibration_images=images, **options)
    lines = [f"predict {name} a/000.png --top 3" for name in files]
    statuses, result = run_without_slow_libraries(lines, data_directory)
    assert set(statuses) == {0}
    assert result.stdout.count(" middle ") == len(files)
