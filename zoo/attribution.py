"""Measure `explain` on images with a planted defect: `python -m zoo.attribution DATA`.

DATA holds each benchmark task as NAME.npz. Half of a task's images get one defect at a random
position, and the default model learns to tell them from the others.
"""

import argparse
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageDraw
from scipy import ndimage

from coshkeras.data import dataset_from_arrays, load_dataset
from coshkeras.inference.attribution import compute_occlusion_map
from coshkeras.inference.predictor import as_predictor
from coshkeras.runs.environment import describe_environment
from coshkeras.training import explain, train
from coshkeras.utils.io import write_json
from harness.tables import ROOT

CASES = ("steel", "crack"), ("satellite", "spot")
TRAIN_COUNT, TEST_COUNT = 120, 200
TOLERANCE = 3  # The distance in pixels from the defect at which a peak still counts as on it.


def draw_defect(kind: str, size: int, rng: np.random.Generator) -> np.ndarray:
    """Return the mask of a jagged crack of three 7-pixel segments, or of a 9-pixel spot."""
    canvas = ImageDraw.Draw(mask := Image.new("1", (size, size)))
    if kind == "spot":
        canvas.circle(tuple(rng.uniform(6, size - 6, 2)), 4, fill=1)
    else:
        angles = rng.uniform(0, np.pi) + rng.normal(0, 0.5, 4)
        points = np.cumsum(7 * np.stack([np.cos(angles), np.sin(angles)], axis=1), axis=0)
        points += rng.uniform(12, size - 12, 2) - points.mean(axis=0)
        canvas.line(points.ravel().tolist(), fill=1, width=2)
    return np.asarray(mask)


def measure_case(path: Path, kind: str) -> dict[str, Any]:
    """Return how often each method's peak lies on a defect that the model detected."""
    rng, count = np.random.default_rng(0), TRAIN_COUNT + TEST_COUNT
    images = rng.permutation(load_dataset(path).test.images)[:count]
    labels = np.arange(count) % 2
    masks = np.stack([draw_defect(kind, images.shape[1], rng) & bool(label) for label in labels])
    images = np.where(masks[..., None], images * 0.4, images).astype("uint8")
    data = dataset_from_arrays(
        images[:TRAIN_COUNT],
        labels[:TRAIN_COUNT],
        test_images=images[TRAIN_COUNT:],
        test_labels=labels[TRAIN_COUNT:],
    )
    run = train("auto", data)
    predictor = as_predictor(run.model)
    is_detected = (predictor.probabilities(data.test.images).argmax(1) == 1) & (
        labels[TRAIN_COUNT:] == 1
    )
    distances = [ndimage.distance_transform_edt(~mask) for mask in masks[TRAIN_COUNT:][is_detected]]
    result = {
        "task": path.stem,
        "defect": kind,
        "accuracy": run.report.accuracy,
        "images": len(distances),
        "chance": float(np.mean(np.array(distances) <= TOLERANCE)),
    }
    for name, method in ("activation", explain), ("occlusion", compute_occlusion_map):
        pairs = zip(data.test.images[is_detected], distances, strict=True)
        errors = np.array(
            [distance.flat[method(predictor, image).argmax()] for image, distance in pairs]
        )
        result |= {
            name: float(np.mean(errors <= TOLERANCE)),
            f"{name}_exact": float(np.mean(errors == 0)),
        }
    return result


def main() -> None:
    parser = argparse.ArgumentParser("python -m zoo.attribution", description=__doc__)
    parser.add_argument("data", type=Path, help="the directory of the tasks")
    directory, record = parser.parse_args().data, describe_environment()
    record["command"] = f"{parser.prog} DATA"
    record["cases"] = [measure_case(directory / f"{task}.npz", kind) for task, kind in CASES]
    write_json(ROOT / "zoo/records/trust-attribution.json", record)


if __name__ == "__main__":
    main()
