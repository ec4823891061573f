"""Trains the MNIST and Fashion-MNIST presets, and measures their exports for the model cards."""

import tempfile
from collections.abc import Iterator
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any

from coshkeras import zoo
from coshkeras.export import export, load_exported
from coshkeras.runs.environment import describe_environment
from coshkeras.training import evaluate, get_recipe, train
from harness import Record
from harness.experiments import PEAK_SCALING, Experiment, load_experiment_dataset
from zoo.shipping import save_preset

# Each preset's changes to the recipe "thorough". Digits are never flipped.
RECIPE_CHANGES: dict[tuple[str, str], dict[str, Any]] = {
    ("shearnet", "fashion_mnist"): {"flip": True, "epochs": 100},
    ("tiny_coshnet", "fashion_mnist"): {"flip": True},
    ("wavpool", "fashion_mnist"): {"epochs": 40},
    ("shearnet", "mnist"): {"shift": 2, "epochs": 30},
    ("tiny_coshnet", "mnist"): {"shift": 2, "epochs": 30},
    ("wavpool", "mnist"): {"epochs": 30},
}
LICENSES = {
    "fashion_mnist": "Trained on Fashion-MNIST (Zalando Research), which has the MIT licence.",
    "mnist": "Trained on MNIST (LeCun, Cortes and Burges).",
}
EXPORTS = {
    "LiteRT": ("litert", False),
    "LiteRT int8": ("litert", True),
    "TFLite Micro": ("micro", True),
    "ONNX": ("onnx", False),
}
_LOAD_TIME_ARGUMENTS = ("include_top", "classifier_activation", "pooling")
_MICRO_IMAGE_COUNT = 100  # TFLite Micro's reference kernels are slow.


def train_preset(builder: str, name: str) -> Iterator[Record]:
    data = load_experiment_dataset(name)
    recipe = get_recipe("thorough", images=len(data.train), **RECIPE_CHANGES[builder, name])
    run = train(builder, data, recipe, arguments=PEAK_SCALING)
    model = zoo.with_classes(run.model, data.class_names)  # A copy with no optimizer state.
    required_arguments = [key for key in model.arguments if key not in _LOAD_TIME_ARGUMENTS]
    command = f"python -m zoo.reproduce preset-{builder}-{name}"
    save_preset(model, name, data.test, required_arguments, command, LICENSES[name])
    yield run.record


def measure_exports(builder: str, name: str) -> Iterator[Record]:
    model, data, reports = zoo.build_model(builder, weights=name), load_experiment_dataset(name), {}
    with tempfile.TemporaryDirectory() as directory:
        for title, (format, int8) in EXPORTS.items():
            report = export(
                model,
                Path(directory, f"{title}.{'onnx' if format == 'onnx' else 'tflite'}"),
                format,
                int8=int8,
                calibration_images=data.train.images,
                check_images=data.test.images[: _MICRO_IMAGE_COUNT if format == "micro" else None],
            )
            reports[title] = asdict(report)
        int8_report = evaluate(load_exported(Path(directory, "LiteRT int8.tflite")), data.test)
    yield {
        "test_accuracy": evaluate(model, data.test).accuracy,
        "int8_accuracy": int8_report.accuracy,
        "exports": reports,
        **describe_environment(),
    }


# The cards come last, since they measure the presets.
EXPERIMENTS: dict[str, Experiment] = {
    f"{prefix}-{builder}-{name}": partial(function, builder, name)
    for prefix, function in (("preset", train_preset), ("card", measure_exports))
    for builder, name in RECIPE_CHANGES
}
