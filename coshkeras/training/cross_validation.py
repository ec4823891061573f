"""Choosing the images that a model is not fitted to: folds, and the calibration holdout."""

from dataclasses import replace

import numpy as np
from sklearn.model_selection import StratifiedGroupKFold

from coshkeras.data import DataError, Dataset
from coshkeras.data.dataset import concatenate_splits
from coshkeras.data.splits.sampling import select_holdout
from coshkeras.utils.validation import check_settings

_HOLDOUT_FRACTION, _MAX_HOLDOUT_SIZE = 0.2, 300


def assign_folds(data: Dataset, fold_count: int, seed: int) -> np.ndarray:
    """Return the fold that holds out each training image. Duplicates and groups stay together.

    An image that trained the starting model is never held out, and gets -1.

    Raises:
        DataError: If a class has fewer than `fold_count` groups that can be held out.
    """
    check_settings(folds=fold_count)
    split, group_ids = data.train, data.train.units()
    is_unseen = _find_unseen_images(data)
    for label, name in enumerate(data.class_names):
        if (count := len(np.unique(group_ids[is_unseen & (split.labels == label)]))) < fold_count:
            raise DataError(
                f"Each class needs {fold_count} images, or groups of images, for "
                f"folds={fold_count}. The class {name!r} has {count} that can be held out."
            )
    indices, fold_ids = np.flatnonzero(is_unseen), np.full(len(split), -1)
    splitter = StratifiedGroupKFold(fold_count, shuffle=True, random_state=seed)
    folds = splitter.split(indices, split.labels[indices], group_ids[indices])
    for fold, (_, held_out) in enumerate(folds):
        fold_ids[indices[held_out]] = fold
    return fold_ids


def select_calibration_holdout(data: Dataset, seed: int) -> np.ndarray | None:
    """Return a mask of about a fifth of the training images, or `None` if none can be held out.

    Duplicates and groups stay together, and every class keeps an image outside the mask.
    """
    split, is_unseen = data.train, _find_unseen_images(data)
    count = min(round(_HOLDOUT_FRACTION * len(split)), _MAX_HOLDOUT_SIZE)
    mask = select_holdout(split.labels, split.units(), max(count, 1), seed) & is_unseen
    return mask if mask.any() else None


def _find_unseen_images(data: Dataset) -> np.ndarray:
    """Return a mask of the training images whose groups did not train the starting model."""
    if (inherited := data.origin.inherited) is None:
        return np.ones(len(data.train), bool)
    group_ids = data.train.units()
    return ~np.isin(group_ids, group_ids[inherited.was_seen(data.train.digests)])


def merge_splits(data: Dataset) -> Dataset:
    """Return `data` with every image that may be trained on in its training split.

    A test split that came with the source stays separate, since it may follow groups that are not
    labelled. An automatic test split is merged, but also kept as `test` to identify the source.
    """
    train = concatenate_splits(data.train, data.validation) if data.validation else data.train
    train = concatenate_splits(train, data.test) if data.origin.is_automatic_split else train
    return replace(data, train=train, validation=None)
