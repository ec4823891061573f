"""Write small tasks whose classes a wrong augmentation would merge, as files for `zoo.fields`.

    python -m zoo.unseen_tasks MNIST CIFAR10 DIRECTORY

They take the first images of each class and split.
"""

import argparse
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from coshkeras.data import Split, load_dataset

Transform = Callable[[np.ndarray], np.ndarray]

_IMAGE_COUNTS = {"train": 200, "test": 600}


def take_balanced_subset(split: Split, count: int) -> Split:
    """Return the first `count` images of `split`, with an equal number from each class."""
    classes = np.unique(split.labels)
    rows = [np.flatnonzero(split.labels == label)[: count // len(classes)] for label in classes]
    return split.take(np.stack(rows, axis=1).ravel())


def label_by_transform(split: Split, *transforms: Transform) -> Split:
    """Apply a random one of `transforms` to each image, and use its index as the label."""
    labels = np.random.default_rng(0).permutation(len(split)) % len(transforms)
    images = [transforms[label](image) for image, label in zip(split.images, labels, strict=True)]
    return Split(np.rint(images).astype("uint8"), labels)


def make_shift(column_count: int) -> Transform:
    return lambda image: np.roll(np.pad(image, ((2, 2), (2, 2), (0, 0))), column_count, axis=1)


def make_tint(channel: int) -> Transform:
    return lambda image: image * np.roll([1, 0.8, 0.8], channel)


def generate_tasks(digits: Split, photos: Split) -> Iterator[tuple[str, Split]]:
    yield "digits", digits
    yield "objects", photos
    asymmetric_digits = digits.take(np.isin(digits.labels, [2, 4, 5, 7]))
    yield "mirrored", label_by_transform(asymmetric_digits, np.copy, np.fliplr)
    yield "upside_down", label_by_transform(photos, np.copy, np.flipud)
    yield "position", label_by_transform(digits, *map(make_shift, (-1, 0, 1)))
    yield "recoloured", label_by_transform(photos, *map(make_tint, range(3)))
    images = (photos.images / photos.images.mean(axis=(1, 2, 3), keepdims=True) * 100).clip(0, 255)
    equalized = Split(images.astype("uint8"), photos.labels)
    yield "lit_or_dim", label_by_transform(equalized, np.copy, lambda image: 0.85 * image)


if __name__ == "__main__":
    parser = argparse.ArgumentParser("python -m zoo.unseen_tasks", description=__doc__)
    parser.add_argument("mnist", help="a source of MNIST")
    parser.add_argument("cifar10", help="a source of CIFAR-10")
    parser.add_argument("directory", type=Path, help="where to write each task as NAME.npz")
    options = parser.parse_args()
    datasets = load_dataset(options.mnist), load_dataset(options.cifar10)
    tasks: dict[str, dict[str, Any]] = {}
    for split_name, count in _IMAGE_COUNTS.items():
        subsets = (take_balanced_subset(data.splits[split_name], count) for data in datasets)
        for name, split in generate_tasks(*subsets):
            arrays = tasks.setdefault(name, {})
            arrays |= {f"x_{split_name}": split.images, f"y_{split_name}": split.labels}
    options.directory.mkdir(parents=True, exist_ok=True)
    for name, arrays in tasks.items():
        np.savez(options.directory / name, **arrays)
