"""Record the figures of docs/trust.md: `python -m zoo.trust [DATA [RUNS]]`.

Without arguments, run the page's example. With DATA, which holds the tasks, train on an
imbalanced task. With RUNS too, measure the default models that `zoo.fields` saved there.
"""

import argparse
import contextlib
import io
import json
import re
import shutil
import tempfile
from pathlib import Path
from typing import Any

import numpy as np

from coshkeras import cli, zoo
from coshkeras.data import Dataset, dataset_from_arrays, load_dataset
from coshkeras.data.dataset import concatenate_splits
from coshkeras.evaluation.report import Report
from coshkeras.export import export, load_exported
from coshkeras.inference.keras_predictor import KerasPredictor
from coshkeras.inference.predictor import Predictor
from coshkeras.runs.environment import describe_environment
from coshkeras.training import predict, train, unfamiliar
from coshkeras.training.calibration import LogitCalibration
from coshkeras.training.post_training import fit_detector
from coshkeras.utils.io import write_json
from harness.tables import ROOT
from zoo.tasks import BENCHMARK_TASKS, find_task

_OTHER_IMAGE_COUNT = 100  # From each other task.


def run_example() -> dict[str, str]:
    """Run the page's example, copy its plots to docs/images, and return each command's output."""
    page, outputs = (ROOT / "docs/trust.md").read_text(), {}
    with tempfile.TemporaryDirectory() as directory, contextlib.chdir(directory):
        exec(re.findall(r"```python\n(.*?)```", page, re.S)[0], {})
        for command in re.findall(r"^\$ coshkeras (.*)", page, re.M):
            with contextlib.redirect_stdout(io.StringIO()) as output:
                assert cli.main(command.split()) == 0
            outputs[command] = output.getvalue()
        shutil.copy("first/mistakes.png", ROOT / "docs/images/mistakes.png")
        shutil.copy(next(Path("why").glob("*.png")), ROOT / "docs/images/evidence.png")
    return outputs


def measure_task(task: str, data_directory: Path, run_directory: Path) -> dict[str, Any]:
    """Measure a run's calibration error, and a newly fitted detector's flag on several inputs."""
    model = zoo.load_model(run_directory)
    *size, channels = shape = model.input_shape[1:]
    datasets = {
        name: load_dataset(
            find_task(data_directory, name), image_size=(size[0], size[1]), channels=channels
        )
        for name in BENCHMARK_TASKS
    }
    data = datasets.pop(task)
    fit_detector(model, data)
    record = json.loads((run_directory / "metrics.json").read_text())
    inverse = LogitCalibration(1 / record["calibration"]["temperature"])
    uncalibrated = inverse.transform_probabilities(predict(model, data.test.images))
    other_images = np.concatenate(
        [x.test.sample(_OTHER_IMAGE_COUNT).images for x in datasets.values()]
    )
    noise = np.random.default_rng(0).integers(256, size=(50, *shape), dtype="uint8")
    blanks = np.arange(0, 256, 5, dtype="uint8")[:, None, None, None] * np.ones(shape, "uint8")
    inputs = {"own": data.test.images, "others": other_images, "noise": noise, "blank": blanks}

    def measure_flags(predictor: Predictor) -> dict[str, float]:
        flags = {name: unfamiliar(predictor, images) for name, images in inputs.items()}
        class_rates = np.bincount(data.test.labels, flags["own"]) / np.bincount(data.test.labels)
        return {name: x.mean() for name, x in flags.items()} | {"worst_class": class_rates.max()}

    with tempfile.TemporaryDirectory() as directory:
        path, images = Path(directory, "model.tflite"), data.train.images
        report = export(
            model,
            path,
            "micro",
            unfamiliar=True,
            calibration_images=images,
            check_images=images[::10],
        )
        int8 = measure_flags(load_exported(path))
    labels = range(len(data.class_names))
    return {
        "task": task,
        "trained_at": record["commit"],
        "error_before": Report.of(
            data.test.labels, uncalibrated, data.class_names
        ).calibration_error,
        "error": record["test_calibration_error"],
        **measure_flags(KerasPredictor(model)),
        "left_out": float(np.mean([measure_omitted_class(model, data, label) for label in labels])),
        "int8": int8 | {key: getattr(report, key) for key in ("flash_bytes", "m4_instructions")},
    }


def measure_omitted_class(model: zoo.Classifier, data: Dataset, label: int) -> float:
    """Return the fraction of a class that a detector fitted to the other classes flags."""
    predictor = KerasPredictor(model)
    predictor.detector = predictor.fit_detector(data.train.take(data.train.labels != label))
    return float(unfamiliar(predictor, data.test.images[data.test.labels == label]).mean())


def measure_recall(data_directory: Path, target_recall: float | None) -> dict[str, Any]:
    """Train on 360 healthy and 40 infected cells of the malaria task, and test on the others."""
    source = load_dataset(find_task(data_directory, "malaria"))
    cells = concatenate_splits(source.train, source.test)
    infected = [name.lower().startswith("para") for name in source.class_names].index(True)
    order = np.random.default_rng(0).permutation(len(cells))
    is_infected = cells.labels[order] == infected
    train_indices = np.concatenate([order[~is_infected][:360], order[is_infected][:40]])
    test_indices = np.setdiff1d(order, train_indices)
    data = dataset_from_arrays(
        cells.images[train_indices],
        cells.labels[train_indices],
        test_images=cells.images[test_indices],
        test_labels=cells.labels[test_indices],
    )
    per_class = train("auto", data, recall=target_recall).record["per_class"]
    return {
        "asked": target_recall,
        "recall": per_class[infected]["recall"],
        "false_alarms": 1 - per_class[1 - infected]["recall"],
    }


def main() -> None:
    parser = argparse.ArgumentParser("python -m zoo.trust", description=__doc__)
    parser.add_argument("data", type=Path, nargs="?", help="the directory of the tasks")
    parser.add_argument("runs", type=Path, nargs="?", help="the output directory of zoo.fields")
    options, record = parser.parse_args(), describe_environment()
    if options.runs:
        name, record["command"] = "fields", f"{parser.prog} DATA RUNS"
        record["tasks"] = [
            measure_task(task, options.data, options.runs / f"tasks-default/{task}-0")
            for task in BENCHMARK_TASKS
        ]
    elif options.data:
        name, record["command"] = "rare", f"{parser.prog} DATA"
        record["runs"] = [measure_recall(options.data, recall) for recall in (None, 0.95)]
    else:
        name, record["command"] = "example", parser.prog
        record["outputs"] = run_example()
    write_json(ROOT / f"zoo/records/trust-{name}.json", record)


if __name__ == "__main__":
    main()
