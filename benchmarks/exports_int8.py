"""Measure each model's int8 accuracy loss: `python -m benchmarks.exports_int8 TASKS MODELS`.

TASKS is a directory of .npz files. MODELS is a directory of MODEL-TASK.keras files. A missing model
is trained briefly first, so the directory may also hold models that an earlier release saved.
"""

import argparse
import tempfile
from pathlib import Path

import keras

from coshkeras import training, zoo
from coshkeras.data import Dataset, data_format, load_dataset
from coshkeras.export import export
from harness import Record
from harness.timing import save_record

EPOCHS = {"coshnet": 8}  # The others train for 20.


def load_or_train_model(name: str, data: Dataset, path: Path) -> keras.Model:
    if not path.exists():
        recipe = training.get_recipe("fast", epochs=EPOCHS.get(name, 20))
        training.train(name, data, recipe).model.save(path)
    return zoo.load_model(path)


def measure_accuracy(model: keras.Model, data: Dataset) -> Record:
    with tempfile.TemporaryDirectory() as directory:
        report = export(
            model,
            Path(directory, "model.tflite"),
            int8=True,
            calibration_images=data.train.images,
            check_images=data.test.images,
            check_labels=data.test.labels,
        )
    keys = "images", "keras_accuracy", "accuracy", "agreement"
    return {
        "saved_by_0_1_0": data_format(model.trained_on) == 1,
        **{key: getattr(report, key) for key in keys},
    }


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.exports_int8")
    parser.add_argument("tasks", type=Path, help="directory of .npz data sets")
    parser.add_argument("models", type=Path, help="directory in which the models are cached")
    options = parser.parse_args()
    options.models.mkdir(parents=True, exist_ok=True)
    tasks = {path.stem: load_dataset(path) for path in sorted(options.tasks.glob("*.npz"))}
    results: dict[str, Record] = {name: {} for name in zoo.list_models()}
    for name, by_task in results.items():
        for task, data in tasks.items():
            model = load_or_train_model(name, data, options.models / f"{name}-{task}.keras")
            by_task[task] = measure_accuracy(model, data)
            print(name, task, by_task[task], flush=True)
            keras.backend.clear_session()
    save_record("exports-int8", "python -m benchmarks.exports_int8 TASKS MODELS", models=results)


if __name__ == "__main__":
    main()
