"""Data for a trained model, whose test images must exclude those that trained it."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from coshkeras.data import format1
from coshkeras.data.dataset import Dataset, Split, concatenate_splits
from coshkeras.data.errors import DataError, emit_warning, format_items
from coshkeras.data.images.reader import ImageReader
from coshkeras.data.loading import build_split, create_test_split, read_dataset
from coshkeras.data.readers.raw import RawDataset, RawSplit, extract_groups, sort_names
from coshkeras.data.readers.source import has_image_files, read_source, resolve_source_path
from coshkeras.data.reloading import match_pixel_scale, reload_images
from coshkeras.data.splits.duplicates import hash_images
from coshkeras.data.splits.provenance import (
    DataProvenance,
    TrainedOn,
    decode_digests,
    encode_digests,
)
from coshkeras.utils.io import PathLike
from coshkeras.utils.value_range import ValueRange

_UNLISTED_IMAGES_WARNING = (
    "The model does not list the images that trained it, and {} differs from its training data. "
    "If it contains some of those images, the score is too high."
)
_UNLISTED_FOLDS_WARNING = (
    "This export does not list the images that trained it. If it was trained with `folds`, the "
    "scored images are among them. Export the model again to include the list."
)


def for_fine_tuning(data: Dataset, trained_on: TrainedOn) -> Dataset:
    """Return `data` with a test split that excludes the images that trained a model.

    The model's held-out images stay held out. A test split that came with the source is not
    changed, and causes a warning if the model trained on some of its images. Pixels are
    converted to the model's units.

    Args:
        data: A data set at the model's input size.
        trained_on: The model's `trained_on`.

    Raises:
        DataError: If no image remains for the test split.
    """
    start = DataProvenance.from_dict(trained_on)
    if not start or data.format == 1 or data.origin.start == start:
        return data
    data, source = match_pixel_scale(data, start.pixel_scale), data.origin.source
    provenance = _rehash_provenance(start, list(data.splits.values()), source)
    origin = replace(data.origin, start=start, inherited=provenance)
    if not origin.is_automatic_split:
        digests = data.test.digests
        rows = np.flatnonzero(provenance.was_seen(digests) & ~provenance.was_held_out(digests))
        if names := [data.test.name(row) for row in rows.tolist()]:
            emit_warning(
                f"{len(names):,} test images trained the starting model, which inflates the "
                f"scores: {format_items(names)}."
            )
        return replace(data, origin=origin)

    pool = concatenate_splits(data.train, data.test)
    if start.format == 1:
        provenance = format1.recover_provenance(start, source, pool) or start
        origin = replace(origin, inherited=provenance)
        if provenance is start:
            emit_warning(_UNLISTED_IMAGES_WARNING.format(source or "the data"))
    if not (provenance.was_seen(pool.digests) | provenance.was_held_out(pool.digests)).any():
        return replace(data, origin=origin)
    if pool.groups is None and source is not None:
        pool = _apply_group_pattern(pool, start.groups, source)
        origin = replace(origin, groups=None if pool.groups is None else start.groups)
    is_test = _compute_test_mask(pool, np.arange(len(pool)) >= len(data.train), provenance)
    # Every class needs training images, including one that is new or has only test images left.
    group_ids = pool.units()
    is_test &= ~np.isin(group_ids, group_ids[~np.isin(pool.labels, pool.labels[~is_test])])
    if not is_test.any():
        raise DataError(
            f"Cannot create a test split: the starting model trained on the {len(pool):,} images "
            f"of {source or 'the data'} or on their groups. Add images that it has not seen."
        )
    return replace(data, train=pool.take(~is_test), test=pool.take(is_test), origin=origin)


def load_dataset_for(
    source: PathLike,
    input_shape: Sequence[int | None],
    *,
    trained_on: TrainedOn = None,
    value_range: ValueRange | None = None,
) -> Dataset:
    """Load `source` at a trained model's `input_shape`, split as it was in training.

    The arguments are those of `load_test_split`.
    """
    provenance = DataProvenance.from_dict(trained_on)
    reader = _create_reader(input_shape, provenance, value_range)
    return for_fine_tuning(
        read_dataset(source, reader, provenance.seed if provenance else 0), provenance
    )


def load_test_split(
    source: PathLike,
    input_shape: Sequence[int | None],
    class_names: Sequence[str],
    *,
    trained_on: TrainedOn = None,
    value_range: ValueRange | None = None,
    unknown: bool = False,
) -> tuple[Split, str]:
    """Load the images to score a model on.

    These are the test split, else the validation split, else every image, excluding any that
    trained the model. For the model's own source, they are its held-out images, plus the images
    added since then that hash into the test split.

    Args:
        source: As for `load_dataset`.
        input_shape: The model's height, width and channel count. `None` accepts any length.
        class_names: The model's classes.
        trained_on: The model's `trained_on`.
        value_range: The model's black and white, if `trained_on` records no pixel scale.
        unknown: Whether to accept classes that the model lacks. They are numbered after its own.

    Returns:
        The split, labelled with the model's class indices, and a description of its images.
    """
    provenance = DataProvenance.from_dict(trained_on)
    reader = _create_reader(input_shape, provenance, value_range)
    recorded = provenance or DataProvenance(seen="")
    raw = read_source(source, reader)
    seen_splits = []
    for name in filter(raw.splits.__contains__, ("test", "validation", "train")):
        raw_split = raw.splits[name]
        labels = _map_class_names(class_names, raw_split, raw)
        if unknown and (extra_labels := sort_names(set(raw_split.labels.tolist()) - set(labels))):
            extra_names = format_items(raw.get_class_names(extra_labels))
            emit_warning(f"The model was not trained on these classes: {extra_names}.")
            labels += extra_labels
        split = build_split(raw_split, labels, reader, str(source))
        split = _apply_group_pattern(split, recorded.groups, source)
        provenance = _rehash_provenance(recorded, [split], source)
        is_seen = provenance.was_seen(split.digests)
        description = f"the {name} split"
        if raw.splits.keys() == {"train"}:
            description = "every image"
            if held_out := _find_held_out(split, raw_split, provenance):
                if provenance.seen is None and provenance.format > 1:
                    emit_warning(_UNLISTED_FOLDS_WARNING)
                return held_out, "the images held out from training"
            if provenance.seen is None:
                emit_warning(_UNLISTED_IMAGES_WARNING.format(source))
        if not is_seen.any():  # Avoids the search for duplicates.
            return split, description
        group_ids = split.units()
        is_unseen = provenance.was_held_out(split.digests) | ~np.isin(group_ids, group_ids[is_seen])
        if is_unseen.all():
            return split, description
        if is_unseen.any():
            excluded = f"but the {(~is_unseen).sum():,} known from training"
            return split.take(is_unseen), f"{description} {excluded}"
        seen_splits.append((split, f"{description}, which the model trained on"))
    if (accuracy := recorded.cross_validated_accuracy) is not None:
        emit_warning(
            f"Every image in {source} trained the model, so this score is too high. Its "
            f"cross-validated accuracy is {accuracy:.4f}."
        )
    return seen_splits[0]


def _create_reader(
    input_shape: Sequence[int | None],
    provenance: DataProvenance | None,
    value_range: ValueRange | None = None,
) -> ImageReader:
    """Create a reader for `input_shape`. A `None` axis takes the training images' length."""
    training_shape = (provenance and provenance.shape) or input_shape
    height, width, channels = (
        length or default for length, default in zip(input_shape, training_shape, strict=True)
    )
    size = (height, width) if height and width else None
    return ImageReader(size, channels).match_model(provenance, value_range)


def _find_held_out(pool: Split, raw: RawSplit, provenance: DataProvenance) -> Split | None:
    """Return the test split of a source without splits, if that source trained the model."""
    is_training_source = (
        provenance.was_seen(pool.digests).any() and provenance.was_held_out(pool.digests).any()
    )
    if not is_training_source and provenance.seen is not None:
        return None
    try:
        _, test = create_test_split(pool, raw, provenance.seed)
    except DataError:  # Too few images to have been split.
        return None
    if test.fingerprint() == provenance.test:
        return test
    if not is_training_source:
        return None
    is_test = _compute_test_mask(pool, np.isin(pool.digests, test.digests), provenance)
    return pool.take(is_test) if is_test.any() else None


def _compute_test_mask(pool: Split, is_test: np.ndarray, provenance: DataProvenance) -> np.ndarray:
    """Keep each group in the split recorded in `provenance`. New groups follow `is_test`."""
    group_ids = pool.units()
    # A group that was assigned after `is_test` may span both splits. Its lowest hash decides.
    order = np.argsort(pool.digests)
    unique_ids, first_indices = np.unique(group_ids[order], return_index=True)
    selected = unique_ids[is_test[order[first_indices]]]
    held_out = group_ids[provenance.was_held_out(pool.digests)]
    seen = group_ids[provenance.was_seen(pool.digests)]
    return np.isin(group_ids, np.setdiff1d(np.union1d(selected, held_out), seen))


def _apply_group_pattern(split: Split, pattern: str | None, source: PathLike) -> Split:
    """Assign groups to the files of `split` with the `pattern` that trained the model."""
    if (
        not pattern
        or split.groups is not None
        or split.names is None
        or not has_image_files(source)
    ):
        return split
    groups = extract_groups(split.names, resolve_source_path(source), pattern, strict=False)
    return replace(split, groups=groups)


def _rehash_provenance(
    provenance: DataProvenance, splits: Sequence[Split], source: PathLike | None
) -> DataProvenance:
    """Add hashes at the image size of `splits`, for a model that accepts any size."""
    if not provenance.seen or provenance.shape in (None, splits[0].images.shape[1:]):
        return provenance
    reader = _create_reader((None,) * 3, provenance)
    try:
        reloaded = (reload_images(split, source, reader) for split in splits)
        old_digests = np.concatenate([hash_images(images) for images in reloaded])
    except DataError:  # The channel counts are incompatible, so these are other images.
        return provenance
    digests = np.concatenate([split.digests for split in splits])
    return replace(
        provenance,
        seen=encode_digests(
            decode_digests(provenance.seen), digests[provenance.was_seen(old_digests)]
        ),
        held_out=encode_digests(digests[provenance.was_held_out(old_digests)]),
    )


def _map_class_names(class_names: Sequence[str], split: RawSplit, raw: RawDataset) -> list[str]:
    """Return the label that `split` uses for each of a model's `class_names`."""
    labels = sort_names(split.labels.tolist())
    labels_by_name = dict(zip(raw.get_class_names(labels), labels, strict=True))
    if not labels_by_name.keys().isdisjoint(class_names):
        return [labels_by_name.get(name, name) for name in class_names]
    indices = [str(index) for index in range(len(class_names))]
    # If the model's classes are named and the source's are not, numeric labels are class indices.
    may_be_indices = not raw.class_names and not any(name.isdecimal() for name in class_names)
    return indices if may_be_indices and set(labels) & set(indices) else list(class_names)
