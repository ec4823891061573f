"""Image classification data sets from tensorflow-datasets."""

import io
import re
from collections.abc import Iterator
from dataclasses import replace
from typing import Any
from urllib.error import URLError

import numpy as np

from coshkeras.data.errors import DataError, emit_warning, format_items
from coshkeras.data.images.reader import ImageReader
from coshkeras.data.readers.arrays import NamedArray, build_raw_split, check_image_shape
from coshkeras.data.readers.raw import SPLIT_NAMES, RawDataset, RawSplit, name_array_rows
from coshkeras.data.storage import allocate_array
from coshkeras.utils.io import summarize_error

# A namespace, the name, a configuration, a version and the builder's arguments.
NAME_PATTERN = re.compile(r"([\w-]+:)?[A-Za-z]\w*(/[\w+.-]+)?(:[\d.*]+)?(/\w+=.+)?", re.ASCII)
_BATCH_SIZE = 256


def read_tfds(name: str, reader: ImageReader) -> RawDataset:
    builder = _create_builder(name)
    image_key, label_key = _find_feature_keys(builder, name)
    try:
        builder.download_and_prepare()
    except Exception as error:
        raise _translate_error("prepare", name, error) from error
    splits = {}
    for split in sorted(
        set(builder.info.splits) & set(SPLIT_NAMES), key=lambda key: key != "train"
    ):
        if None in builder.info.features[image_key].shape:
            if raw := _read_variable_size(builder, split, image_key, label_key, reader):
                size, channels = raw.images.shape[1:3], raw.images.shape[3]
                reader = replace(reader, size=size, channels=channels, pixel_scale=raw.pixel_scale)
        else:
            raw = _read_fixed_size(builder, split, image_key, label_key, reader.format)
        if not raw:  # Benchmarks often withhold their test labels.
            continue
        if unlabeled_count := builder.info.splits[split].num_examples - len(raw.labels):
            if reader.format == 1:
                continue
            emit_warning(
                f"The {split} split skips its images without a label: {unlabeled_count:,}."
            )
        splits[SPLIT_NAMES[split]] = raw
    if not splits:
        raise DataError(f"The TFDS data set {name!r} has no labelled train or test split.")
    class_names = builder.info.features[label_key].names
    return RawDataset(splits, {str(index): name for index, name in enumerate(class_names)})


def _create_builder(name: str) -> Any:
    try:
        import tensorflow  # noqa: F401
        import tensorflow_datasets as tfds
    except ImportError as error:
        raise DataError(
            f"{name!r} is not a file or a directory, and a TFDS name needs {error.name} installed."
        ) from error
    try:
        return tfds.builder(name)
    except tfds.core.DatasetNotFoundError as error:
        raise DataError(
            f"{name!r} is not a file, a directory or a TFDS data set. Check the spelling."
        ) from error
    except Exception as error:
        raise _translate_error("open", name, error) from error


def _find_feature_keys(builder: Any, name: str) -> tuple[str, str]:
    """Return the keys of the image and label features, without downloading anything."""
    from tensorflow_datasets.core.features import ClassLabel, Image

    info = builder.info
    features = dict(info.features.items()) if hasattr(info.features, "items") else {}
    for image_key, label_key, *_ in (info.supervised_keys or (None, None), ("image", "label")):
        pair = (
            features.get(key) if isinstance(key, str) else None for key in (image_key, label_key)
        )
        if all(map(isinstance, pair, (Image, ClassLabel), strict=True)):
            break
    else:
        raise DataError(
            f"The TFDS data set {name!r} needs an Image and a ClassLabel feature. "
            f"Received: features={list(features)}"
        )
    if (splits := list(info.splits)) and SPLIT_NAMES.keys().isdisjoint(splits):
        raise DataError(
            f"The TFDS data set {name!r} has no train or test split: {format_items(splits)}."
        )
    if None not in features[image_key].shape:
        check_image_shape((1, *features[image_key].shape), f"The TFDS data set {name!r}")
    return str(image_key), str(label_key)


def _translate_error(action: str, name: str, error: Exception) -> DataError:
    import requests
    from tensorflow_datasets.core.download import DownloadError

    cause = summarize_error(error).rstrip(".")
    network_errors = (
        ConnectionError,
        TimeoutError,
        URLError,
        DownloadError,
        requests.RequestException,
    )
    if isinstance(error, network_errors):
        return DataError(
            f"Cannot download {name!r} with TFDS: {cause}. Check the network, or pass a local "
            ".npz file or directory instead."
        )
    # The later lines list the valid configurations, or the files to download manually.
    return DataError(f"TFDS cannot {action} {name!r}: {str(error).strip()[:1500] or cause}")


def _iterate_examples(
    builder: Any, split: str, image_key: str, label_key: str, encoded: bool = False
) -> Iterator[tuple[int, Any, int]]:
    """Yield each example's index, image and label, skipping the label -1 (unlabelled)."""
    from tensorflow_datasets.core.decode import SkipDecoding

    def select_features(example: Any) -> tuple[Any, Any]:
        return example[image_key], example[label_key]

    decoders = {image_key: SkipDecoding()} if encoded else None
    if (
        getattr(builder.info.file_format, "value", None) == "array_record"
    ):  # tf.data cannot read it.
        pairs: Any = map(select_features, builder.as_data_source(split, decoders=decoders))
    else:
        data = builder.as_dataset(split, decoders=decoders).map(select_features)
        # For small images, per-example conversion to NumPy would dominate the time.
        can_batch = encoded or None not in builder.info.features[image_key].shape
        batches = data.batch(_BATCH_SIZE if can_batch else 1).as_numpy_iterator()
        pairs = (pair for batch in batches for pair in zip(*batch, strict=True))
    return ((row, image, int(label)) for row, (image, label) in enumerate(pairs) if label >= 0)


def _read_fixed_size(
    builder: Any, split: str, image_key: str, label_key: str, format: int
) -> RawSplit | None:
    count, feature = builder.info.splits[split].num_examples, builder.info.features[image_key]
    images, labels = allocate_array((count, *feature.shape), feature.np_dtype), []
    rows: list[int] = []
    for row, pixels, label in _iterate_examples(builder, split, image_key, label_key):
        images[len(rows)] = pixels
        rows.append(row)
        labels.append(label)
    if not rows:
        return None
    context = f"The {split} split of {builder.name}"
    arrays = (
        NamedArray(array, split, context) for array in (images[: len(rows)], np.array(labels))
    )
    return build_raw_split(*arrays, format=format)._replace(
        names=name_array_rows(split, count)[rows]
    )


def _read_variable_size(
    builder: Any, split: str, image_key: str, label_key: str, reader: ImageReader
) -> RawSplit | None:
    # TFDS bit-casts floats into RGBA PNGs, which only its own decoder reads correctly.
    encoded = (
        np.issubdtype(builder.info.features[image_key].np_dtype, np.integer) or reader.format == 1
    )
    if not (examples := list(_iterate_examples(builder, split, image_key, label_key, encoded))):
        return None
    rows, contents, labels = zip(*examples, strict=True)
    names = name_array_rows(split, builder.info.splits[split].num_examples)[list(rows)]
    files = [io.BytesIO(content) if encoded else content for content in contents]
    images, source_size, keys, scale = reader.read_files(files, list(names))
    return RawSplit(images, np.array(labels).astype(str), names, None, source_size, keys, scale)
