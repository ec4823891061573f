"""Measure the accuracy that a model loses when images are resized with another Pillow filter.

`python -m benchmarks.filters NAME DIRECTORY`, for class directories of full-size images. The
default command trains a model, which is then scored on the same test files under each filter.
"""

import csv
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from coshkeras import cli, training, zoo
from coshkeras.data import Split, load_dataset
from harness.timing import save_record

FILTERS = "BICUBIC", "BILINEAR", "LANCZOS"
TRAINING_IMAGE_COUNT, TEST_IMAGE_COUNT = 300, 1000


def train_default_model(data_directory: Path, run_directory: Path) -> tuple[zoo.Classifier, Split]:
    """Return a trained model, and a test split that has no duplicate of its training images."""
    train, test = load_dataset(data_directory, image_size=16).train.hold_out(TEST_IMAGE_COUNT)
    table_path = run_directory / "labels.csv"
    with table_path.open("w", newline="", encoding="utf-8") as stream:
        writer = csv.writer(stream)
        writer.writerow(["file", "class", "split"])
        for name, split in (("train", train.sample(TRAINING_IMAGE_COUNT)), ("test", test)):
            assert split.names is not None
            writer.writerows((*row, name) for row in zip(split.names, split.labels, strict=True))
    assert cli.main(["train", "--data", str(table_path), "--out", str(run_directory)]) == 0
    return zoo.load_model(run_directory), test


def read_resized_image(path: str, shape: Sequence[int], filter_name: str) -> np.ndarray:
    height, width, channels = shape
    image = ImageOps.exif_transpose(Image.open(path)).convert("RGB" if channels == 3 else "L")
    return np.atleast_3d(np.asarray(image.resize((width, height), Image.Resampling[filter_name])))


if __name__ == "__main__":
    name, data_directory = sys.argv[1:]
    with tempfile.TemporaryDirectory() as run_directory:
        model, test = train_default_model(Path(data_directory).resolve(), Path(run_directory))
    assert test.names is not None
    shape, accuracy = model.input_shape[1:], {}
    for filter_name in FILTERS:
        images = np.stack([read_resized_image(path, shape, filter_name) for path in test.names])
        predictions = training.predict(model, images).argmax(axis=1)
        accuracy[filter_name] = float(np.mean(predictions == test.labels))
    print(accuracy)
    results = {"model": model.builder, "shape": shape, "test_images": len(test)}
    command = f"python -m benchmarks.filters {name} DIRECTORY"
    save_record(f"filters-{name}", command, **results, accuracy=accuracy)
