"""The `Dataset` and `Split` containers, with seeded stratified sampling."""

import hashlib
from collections import defaultdict
from dataclasses import KW_ONLY, dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np

from coshkeras.data import format1
from coshkeras.data.errors import DataArgumentError, DataError
from coshkeras.data.images.pixel_scale import PixelScale
from coshkeras.data.images.resize import Size
from coshkeras.data.splits import duplicates, sampling
from coshkeras.data.splits.provenance import DataProvenance, decode_digests, encode_digests
from coshkeras.data.storage import allocate_array, build_in_chunks, iterate_chunks
from coshkeras.utils.io import FORMAT_VERSION
from coshkeras.utils.validation import check_integer, check_settings


@dataclass(frozen=True, eq=False)
class Split:
    """Labelled images.

    Attributes:
        images: An array of shape (N, height, width, channels).
        labels: Class indices of shape (N,), starting at 0.
        names: Each image's path or array index, such as "x_test[7]", or `None`.
        groups: Each image's group name (empty for no group), or `None`.
        format: The data format, which selects the sampling algorithm. See `data_format`.
    """

    images: np.ndarray
    labels: np.ndarray
    _: KW_ONLY
    names: np.ndarray | None = None
    groups: np.ndarray | None = None
    format: int = FORMAT_VERSION

    def __len__(self) -> int:
        return len(self.labels)

    def name(self, row: int) -> str:
        """Return the name that identifies image `row` in messages."""
        return f"image {row}" if self.names is None else str(self.names[row])

    def take(self, rows: np.ndarray) -> Split:
        """Return the images selected by `rows`, an array of indices or a boolean mask."""
        rows = np.arange(len(self))[rows]
        return Split(
            build_in_chunks(len(rows), lambda chunk: self.images[rows[chunk]]),
            self.labels[rows],
            names=None if self.names is None else self.names[rows],
            groups=None if self.groups is None else self.groups[rows],
            format=self.format,
        )

    def sample(self, count: int, *, seed: int = 0) -> Split:
        """Return a stratified sample of `count` images. For one `seed`, samples are nested."""
        check_settings(train_size=count)
        if count > len(self):
            requirement = f"must be at most the split's {len(self):,} images"
            raise DataArgumentError("train_size", requirement, count)
        order = sampling.compute_stratified_order(self.labels, seed, random_ties=self.format > 1)
        return self.take(np.sort(order[:count]))

    def hold_out(self, count: int, *, seed: int = 0) -> tuple[Split, Split]:
        """Return the remaining images and a stratified holdout of approximately `count` images.

        Groups and duplicates are never divided, and every class keeps a remaining image.
        """
        count = min(max(check_integer("count", count, minimum=0), 1), self._max_holdout_size)
        if count == 0:
            raise DataError(
                f"Cannot hold out any image: each of the {len(self)} classes has a single image."
            )
        if self.format == 1:
            mask = format1.select_holdout(self.labels, count, seed)
        else:
            mask = sampling.select_holdout(self.labels, self.units(), count, seed)
        return self.take(~mask), self.take(mask)

    @property
    def _max_holdout_size(self) -> int:
        return len(self) - len(np.unique(self.labels))

    @cached_property
    def digests(self) -> np.ndarray:
        """A 64-bit hash of each image."""
        return duplicates.hash_images(self.images)

    @cached_property
    def duplicate_ids(self) -> np.ndarray:
        """An ID for each image that only its duplicates share."""
        return duplicates.find_duplicates([self])

    def units(self) -> np.ndarray:
        """Return each image's group ID, shared transitively with its duplicates and its group."""
        if self.groups is None:
            return self.duplicate_ids
        rows = np.arange(len(self))
        same_group = np.where(
            self.groups == "", rows, duplicates.find_first_occurrences(self.groups)
        )
        same_image = duplicates.find_first_occurrences(self.duplicate_ids)
        edges = np.hstack([[rows, same_image], [rows, same_group]])
        return duplicates.label_components(len(self), edges)

    def fingerprint(self) -> str:
        """Return a hash of the pixels and labels, to detect changes to the data."""
        digest = hashlib.sha256(f"{self.images.shape}{self.images.dtype}".encode())
        for chunk in iterate_chunks(self.images):
            digest.update(self.images[chunk].tobytes())
        digest.update(self.labels.astype("<i8").tobytes())
        return digest.hexdigest()[:16]


def concatenate_splits(first: Split, second: Split) -> Split:
    def join_optional(head: np.ndarray | None, tail: np.ndarray | None) -> np.ndarray | None:
        return None if head is None or tail is None else np.concatenate([head, tail])

    shape = (len(first) + len(second), *first.images.shape[1:])
    images = allocate_array(shape, np.result_type(first.images, second.images))
    return Split(
        np.concatenate([first.images, second.images], out=images),
        np.concatenate([first.labels, second.labels]),
        names=join_optional(first.names, second.names),
        groups=join_optional(first.groups, second.groups),
        format=first.format,
    )


@dataclass(frozen=True, eq=False)
class Origin:
    """Where a data set came from, and how it was split.

    Attributes:
        source: The argument of `load_dataset`, or `None` for arrays in memory.
        is_automatic_split: Whether coshkeras chose the test images because the source has none.
        groups: The regular expression that extracted groups from file paths.
        source_size: The median height and width of the images before resizing.
        image_size: The size that the caller requested, if any.
        pixel_scale: The units in which the images were loaded.
        start: The provenance of the model that `for_fine_tuning` last prepared this data for.
        inherited: That provenance, extended with hashes at this data's image size.
    """

    source: Any = None
    is_automatic_split: bool = False
    groups: str | None = None
    source_size: Size | None = None
    image_size: Size | None = None
    pixel_scale: PixelScale | None = None
    start: DataProvenance | None = None
    inherited: DataProvenance | None = None


@dataclass(frozen=True, eq=False)
class Dataset:
    """Training, test and optional validation splits, with the class names."""

    train: Split
    test: Split
    class_names: list[str]
    validation: Split | None = None
    seed: int = 0  # Of the automatic test split.
    _: KW_ONLY
    origin: Origin = field(default_factory=Origin)

    @property
    def input_shape(self) -> tuple[int, ...]:
        """The height, width and channel count of each image."""
        return tuple(self.train.images.shape[1:])

    @property
    def source_size(self) -> Size:
        """The median height and width of the source images, before resizing."""
        return self.origin.source_size or self.input_shape[:2]

    @property
    def aspect_ratio(self) -> float:
        """The width / height of `source_size`."""
        return self.source_size[1] / self.source_size[0]

    @property
    def pixel_scale(self) -> PixelScale:
        """The units of the pixels. Its `value_range` holds the values of black and white."""
        scale, images = self.origin.pixel_scale, self.train.images
        # The caller may have rescaled the images since they were loaded.
        return scale if scale and scale.is_plausible(images) else PixelScale.from_array(images)

    @property
    def format(self) -> int:
        """The data format in which the images were read and split. See `data_format`."""
        return self.train.format

    @property
    def splits(self) -> dict[str, Split]:
        """The non-empty splits, under the keys "train", "validation" and "test"."""
        splits = {"train": self.train, "validation": self.validation, "test": self.test}
        return {name: split for name, split in splits.items() if split}

    def summary(self) -> dict[str, Any]:
        """Return the size and the fingerprint of each split."""
        return {
            **{f"{name}_images": len(split) for name, split in self.splits.items()},
            **{name: split.fingerprint() for name, split in self.splits.items()},
        }

    def class_counts(self) -> list[dict[str, Any]]:
        """Return a row for each class, with its name and its image count in each split."""
        split_counts = {
            name: np.bincount(split.labels, minlength=len(self.class_names)).tolist()
            for name, split in self.splits.items()
        }
        return [
            {"class": class_name, **{name: counts[label] for name, counts in split_counts.items()}}
            for label, class_name in enumerate(self.class_names)
        ]

    def copies(self) -> list[list[str]]:
        """Return the image names of each set of duplicates."""
        splits = list(self.splits.values())
        names = (split.name(row) for split in splits for row in range(len(split)))
        members = defaultdict(list)
        for set_id, name in zip(duplicates.find_duplicates(splits).tolist(), names, strict=True):
            members[set_id].append(name)
        return [names for names in members.values() if len(names) > 1]

    def get_provenance(self, *, holds_out: bool = True) -> DataProvenance:
        """Return the record that a model trained on this data stores.

        Args:
            holds_out: `False` if the test images were trained on too, as after cross-validation.
        """
        if self.format == 1:
            return DataProvenance(self.seed, self.test.fingerprint())
        seen = [split.digests for name, split in self.splits.items() if name != "test"]
        inherited = self.origin.inherited or DataProvenance()
        return DataProvenance(
            self.seed,
            self.test.fingerprint(),
            self.format,
            self.input_shape,
            self.origin.groups,
            seen=encode_digests(*seen, decode_digests(inherited.seen)),
            held_out=encode_digests(self.test.digests) if holds_out else "",
            pixel_scale=self.pixel_scale if self.format > 2 else None,
        )

    def trained_on(self, *, holds_out: bool = True) -> dict[str, Any]:
        """Return the JSON form of `get_provenance`, which is a trained model's `trained_on`."""
        return self.get_provenance(holds_out=holds_out).to_dict()

    def swapped(self) -> Dataset:
        """Exchange the training and test splits, as in the CoShNet paper's "10k" protocol."""
        origin = replace(self.origin, start=None)  # `for_fine_tuning` must check the new splits.
        return replace(self, train=self.test, test=self.train, origin=origin)

    def with_train_size(self, count: int, *, seed: int = 0) -> Dataset:
        """Keep `count` training images, selected by `Split.sample`."""
        return replace(self, train=self.train.sample(count, seed=seed))

    def with_validation(self, count: int, *, seed: int = 0) -> Dataset:
        """Move `count` training images to the validation split, selected by `Split.hold_out`."""
        check_settings(validation=count)
        if count > (maximum := self.train._max_holdout_size):
            requirement = f"must be at most {maximum:,}, so that each class keeps a training image"
            raise DataArgumentError("validation", requirement, count)
        train, validation = self.train.hold_out(count, seed=seed)
        return replace(self, train=train, validation=validation)
