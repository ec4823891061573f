"""Construction of a `Dataset` from a source or from arrays in memory."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from coshkeras.data.dataset import Dataset, Origin, Split
from coshkeras.data.errors import DataArgumentError, DataError, emit_warning, format_items
from coshkeras.data.images.pixel_scale import PixelScale
from coshkeras.data.images.reader import ImageReader
from coshkeras.data.images.resize import Size, check_size
from coshkeras.data.readers.arrays import NamedArray, build_raw_dataset, build_raw_split
from coshkeras.data.readers.columns import ColumnOptions
from coshkeras.data.readers.raw import (
    RawDataset,
    RawSplit,
    compile_group_pattern,
    encode_labels,
    extract_groups,
    sort_names,
)
from coshkeras.data.readers.source import (
    SAMPLE,
    TableSource,
    has_image_files,
    read_source,
    resolve_source_path,
    select_columns,
)
from coshkeras.data.readers.tf_data import is_tf_dataset
from coshkeras.data.splits import duplicates, sampling
from coshkeras.utils.io import FORMAT_VERSION, PathLike
from coshkeras.utils.validation import check_integer


def load_dataset(
    source: PathLike | Any = SAMPLE,
    *,
    image_size: int | Size | None = None,
    channels: int | None = None,
    seed: int = 0,
    groups: str | None = None,
    label_column: str | None = None,
    group_column: str | None = None,
    split_column: str | None = None,
    format: int = FORMAT_VERSION,
) -> Dataset:
    r"""Load labelled images.

    Args:
        source: A directory of class directories, a table of labels, an .npz file, a directory of
            IDX files, a TFDS name, or "sample" for the 3,000 Fashion-MNIST images in the package.
            Or a finite `tf.data.Dataset` of (image, label), batched or not, or a dictionary of
            them with the keys "train", "validation" and "test".
        image_size: The size to resize to. By default, arrays keep their size, and image files
            take their median size, downscaled to at most 4,096 pixels (64x64).
        channels: 1 for grayscale or 3 for colour. Defaults to the images' own channel count.
        seed: The seed of the automatic test split (about 20%), which is made if the source has
            neither a test nor a validation split.
        groups: A regular expression, such as `patient\d+`, that extracts each file's group from
            its path relative to the source. A group is never divided between splits.
        label_column: The heading of a table's class column, if its cells leave that ambiguous.
        group_column: The heading of a table's group column.
        split_column: The heading of a table's column of split names or booleans.
        format: An earlier data format, to resume a run that an earlier release started. See
            `data_format`.

    Raises:
        DataError: If the source cannot be read.

    >>> data = load_dataset("sample")
    >>> len(data.train), len(data.test), data.input_shape
    (2000, 1000, (28, 28, 1))
    """
    reader = ImageReader(check_size(image_size), channels, format)
    source = select_columns(source, ColumnOptions(label_column, group_column, split_column))
    return read_dataset(source, reader, seed, groups)


def read_dataset(
    source: PathLike, reader: ImageReader, seed: int, groups: str | None = None
) -> Dataset:
    check_integer("seed", seed, minimum=0)
    if groups is not None and compile_group_pattern(groups) and not has_image_files(source):
        requirement = (
            f"needs a source of image files with paths, unlike {source} "
            "(an .npz file can hold an array named groups)"
        )
        raise DataArgumentError("groups", requirement, groups)
    raw = read_source(source, reader)
    if groups is not None:
        has_groups = any(split.groups is not None for split in raw.splits.values())
        if has_groups and not raw.has_inferred_groups:
            raise DataArgumentError(
                "groups", f"conflicts with the group column of {source}", groups
            )
        raw = raw._replace(has_inferred_groups=False)
        for name, split in raw.splits.items():
            extracted = extract_groups(split.names, resolve_source_path(source), groups)
            raw.splits[name] = split._replace(groups=extracted)
    # A pipeline may be random, so it is never read a second time.
    origin = Origin(None if is_tf_dataset(source) else source, groups=groups)
    return _build_dataset(raw, reader, seed, origin)


def dataset_from_arrays(
    images: Any,
    labels: Any,
    *,
    test_images: Any = None,
    test_labels: Any = None,
    groups: Any = None,
    class_names: Sequence[str] | None = None,
    image_size: int | Size | None = None,
    channels: int | None = None,
    seed: int = 0,
) -> Dataset:
    """Create a data set from arrays in memory, validated and split like an .npz file.

    Args:
        images: Real numbers or booleans, of shape (N, height, width) or
            (N, height, width, channels).
        labels: Integers with any first value, strings, a column of either, or one-hot rows.
        test_images: The test split. By default, about 20% of `images` is held out.
        test_labels: The labels of `test_images`, in the same form as `labels`.
        groups: A number or a name for each of `images`. A group is never divided between splits.
        class_names: The names of numeric labels, in order.
        image_size: The size to resize to.
        channels: 1 for grayscale or 3 for colour.
        seed: The seed of the automatic test split.

    >>> images = np.random.default_rng(0).random((40, 8, 8))
    >>> data = dataset_from_arrays(images, [1, 2] * 20, class_names=["good", "cracked"])
    >>> data.class_names, data.input_shape, len(data.train) + len(data.test)
    (['good', 'cracked'], (8, 8, 1), 40)
    """
    check_integer("seed", seed, minimum=0)
    if (test_images is None) != (test_labels is None):
        missing = "test_images" if test_images is None else "test_labels"
        raise DataError(
            f"Pass both `test_images` and `test_labels`, or neither. Received: {missing}=None"
        )
    wrap = NamedArray.from_argument
    named_groups = None if groups is None else wrap("groups", groups)
    splits = {
        "train": build_raw_split(wrap("images", images), wrap("labels", labels), named_groups)
    }
    if test_images is not None:
        test = wrap("test_images", test_images), wrap("test_labels", test_labels)
        splits["test"] = build_raw_split(*test)
    raw = build_raw_dataset(
        splits, None if class_names is None else wrap("class_names", class_names)
    )
    return _build_dataset(raw, ImageReader(check_size(image_size), channels), seed, Origin())


def _build_dataset(raw: RawDataset, reader: ImageReader, seed: int, origin: Origin) -> Dataset:
    source_name = origin.source or "the data"
    if "train" not in raw.splits:
        raise DataError(
            f"There is no training split in {source_name}, only: {', '.join(raw.splits)}."
        )
    raw_train = raw.splits["train"]
    labels = sort_names(raw_train.labels.tolist())
    class_count = len(labels)
    if class_count == 1:  # The data of a detector, whose other splits may hold other classes.
        all_labels = {label for split in raw.splits.values() for label in split.labels.tolist()}
        labels += sort_names(all_labels - {*labels})
    all_class_names = raw.get_class_names(labels)
    class_names = all_class_names[:class_count]
    if reader.format > 2 and not reader.pixel_scale:
        pixel_scale = raw_train.pixel_scale or PixelScale.from_array(raw_train.images)
        reader = replace(reader, pixel_scale=pixel_scale)
    splits = {
        name: build_split(raw_split, labels, reader, f"The {name} split of {source_name}")
        for name, raw_split in raw.splits.items()
    }
    shapes = {name: split.images.shape[1:] for name, split in splits.items()}
    if len(set(shapes.values())) > 1:
        raise DataError(f"The splits of {source_name} have images of different shapes: {shapes}.")
    _check_groups_are_disjoint(splits, raw.has_inferred_groups)
    duplicates.warn_about_duplicates(splits, all_class_names)

    train = splits.pop("train")
    test = splits.pop("test", None) or splits.pop("validation", None)
    origin = replace(
        origin,
        is_automatic_split=not test,
        source_size=raw_train.source_size,
        columns=origin.source.columns[:3] if isinstance(origin.source, TableSource) else None,
        image_size=reader.size,
        pixel_scale=reader.pixel_scale,
    )
    if test is None:
        train, test = create_test_split(train, raw_train, seed)
        if untested := [class_names[label] for label in np.setdiff1d(train.labels, test.labels)]:
            names = format_items(untested)
            emit_warning(f"Some classes have too few images or groups to be tested: {names}.")
    return Dataset(train, test, class_names, splits.get("validation"), seed, origin=origin)


def _check_groups_are_disjoint(splits: Mapping[str, Split], is_inferred: bool) -> None:
    split_names = defaultdict(list)
    for name, split in splits.items():
        for group in () if split.groups is None else np.unique(split.groups).tolist():
            split_names[group].append(name)
    if divided := [
        f"{group!r} ({' and '.join(names)})"
        for group, names in split_names.items()
        if group and len(names) > 1
    ]:
        if is_inferred:
            emit_warning(
                "Related images are in several splits, which inflates the scores: "
                f"{format_items(divided)}."
            )
            return
        raise DataError(
            f"Each group must be in one split, but these are not: {format_items(divided)}. Move "
            "their images, or omit either the splits or the groups."
        )


def build_split(raw: RawSplit, labels: Sequence[str], reader: ImageReader, context: str) -> Split:
    """Resize `raw` with `reader`, and encode each label as its index in `labels`."""
    indices = encode_labels(raw.labels, labels, context)
    return Split(
        raw.convert_images(reader),
        indices,
        names=raw.names,
        groups=raw.groups,
        format=reader.format,
    )


def create_test_split(pool: Split, raw: RawSplit, seed: int) -> tuple[Split, Split]:
    """Divide `pool`, which was built from `raw`, into a training and a test split."""
    if pool.format == 1:
        return pool.hold_out(round(sampling.TEST_FRACTION * len(pool)), seed=seed)
    keys = raw.keys
    if keys is None:
        keys = pool.digests if raw.images is pool.images else duplicates.hash_images(raw.images)
    if pool.groups is not None:  # Keyed by its name, a group keeps its split as it gains images.
        name_keys = np.array(
            [duplicates.hash_bytes(name.encode()) for name in pool.groups], "uint64"
        )
        keys = np.where(pool.groups == "", keys, name_keys)
    is_test = sampling.split_by_hash(pool.labels, pool.units(), keys, seed, pool.format)
    return pool.take(~is_test), pool.take(is_test)
