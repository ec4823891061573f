"""Finite `tf.data.Dataset` objects of images and labels, batched or not."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from coshkeras.data.errors import DataArgumentError, DataError
from coshkeras.data.images.reader import ImageReader
from coshkeras.data.readers.arrays import (
    NamedArray,
    build_raw_dataset,
    build_raw_split,
    convert_labels_to_text,
)
from coshkeras.data.readers.raw import SPLIT_NAMES, RawDataset, RawSplit, name_array_rows
from coshkeras.data.splits.duplicates import hash_bytes
from coshkeras.data.storage import build_in_chunks

_INFINITE_CARDINALITY, _UNKNOWN_CARDINALITY = -1, -2
_MAX_UNKNOWN_LENGTH_BYTES = 2**32  # Stops a pipeline that repeats forever behind a filter.


def is_tf_dataset(source: Any) -> bool:
    """Return whether `source` is a `tf.data.Dataset` or a mapping of splits to them."""
    datasets = source.values() if isinstance(source, Mapping) else [source]
    return any(hasattr(dataset, "as_numpy_iterator") for dataset in datasets)


def read_tf_dataset(source: Any, reader: ImageReader) -> RawDataset:
    datasets = source if isinstance(source, Mapping) else {"train": source}
    if not datasets.keys() <= SPLIT_NAMES.keys():
        raise DataArgumentError(
            "source", "must have only the keys train, validation and test", list(datasets)
        )
    splits, class_names = {}, None
    for key in sorted(datasets, key=lambda key: SPLIT_NAMES[key] != "train"):
        raw = splits[SPLIT_NAMES[key]] = _read_split(datasets[key], key, reader)
        if raw.keys is not None:
            size, channels = raw.images.shape[1:3], raw.images.shape[3]
            reader = replace(reader, size=size, channels=channels, pixel_scale=raw.pixel_scale)
        # Keras's `image_dataset_from_directory` sets this attribute.
        class_names = class_names or vars(datasets[key]).get("class_names")
    return build_raw_dataset(
        splits, class_names and NamedArray.from_argument("class_names", class_names)
    )


def convert_to_arrays(dataset: Any) -> tuple[np.ndarray, np.ndarray]:
    """Return the images and labels of a `dataset` of equal-sized images, as it yields them."""
    images, labels = zip(*_iterate_examples(dataset), strict=True)
    return build_in_chunks(len(images), lambda chunk: np.stack(images[chunk])), np.stack(labels)


def _read_split(dataset: Any, name: str, reader: ImageReader) -> RawSplit:
    if not (examples := list(_iterate_examples(dataset))):
        raise DataError(f"The {name} tf.data.Dataset has no elements.")
    # Sorting by content undoes any shuffle, so that a run's fingerprints are reproducible.
    rows = np.argsort(
        [np.uint64(hash_bytes(image.tobytes())) for image, _ in examples], kind="stable"
    )
    images = [examples[row][0] for row in rows]
    names, context = name_array_rows(name, len(rows))[rows], f"The {name} tf.data.Dataset"
    label_values = [examples[row][1] for row in rows]
    labels = NamedArray(np.array([label.tolist() for label in label_values]), name, context)
    if len({image.shape for image in images}) == 1:
        stacked = build_in_chunks(len(images), lambda chunk: np.stack(images[chunk]))
        return build_raw_split(NamedArray(stacked, name, context), labels)._replace(names=names)
    pixels, source_size, keys, scale = reader.read_files(
        list(map(np.atleast_3d, images)), list(names)
    )
    return RawSplit(pixels, convert_labels_to_text(labels), names, None, source_size, keys, scale)


def _iterate_examples(dataset: Any) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yield each (image, label), from tuples or from dictionaries with those two keys."""
    cardinality, byte_count = int(dataset.cardinality()), 0
    for element in dataset.as_numpy_iterator():
        if cardinality == _INFINITE_CARDINALITY or byte_count > _MAX_UNKNOWN_LENGTH_BYTES:
            raise DataError(
                "A tf.data.Dataset must be finite. Remove `repeat()`, or state its length with "
                f"`tf.data.experimental.assert_cardinality`. Received: cardinality={cardinality}"
            )
        if isinstance(element, Mapping) and element.keys() >= {"image", "label"}:
            element = element["image"], element["label"]
        if not isinstance(element, tuple) or len(element) < 2:
            raise DataError(
                "A tf.data.Dataset must yield (image, label), or dictionaries with those keys. "
                f"Received: element_spec={dataset.element_spec}"
            )
        image, label = np.asarray(element[0]), np.asarray(element[1])
        byte_count += image.nbytes * (cardinality == _UNKNOWN_CARDINALITY)
        # Three axes and a vector of labels are a batch of grayscale images, unless the last axis
        # is short enough to be channels, in which case the label is one-hot.
        is_batch = image.ndim > 3 or (
            image.ndim == 3
            and (
                label.ndim > 1
                or (label.ndim == 1 and image.shape[2] > 4 and len(label) == len(image))
            )
        )
        yield from zip(image, map(np.asarray, label), strict=True) if is_batch else [(image, label)]
