"""Selection of held-out images from labels and group IDs alone.

A group ID is shared by images that must stay in one split: duplicates, or the members of a
user-defined group. Every other image has an ID of its own.
"""

from collections import Counter, defaultdict

import numpy as np

from coshkeras.data import format2
from coshkeras.data.errors import DataError
from coshkeras.data.splits.duplicates import hash_bytes

TEST_FRACTION = 0.2


def compute_stratified_order(labels: np.ndarray, seed: int, random_ties: bool = True) -> np.ndarray:
    """Return a permutation that starts with one image per class, then interleaves the classes.

    Classes of equal size tie at every step. Without `random_ties`, label order breaks the ties.
    """
    rng = np.random.default_rng(seed)
    shuffled = rng.permutation(len(labels))
    by_class = shuffled[np.argsort(labels[shuffled], kind="stable")]
    _, starts, counts = np.unique(labels[by_class], return_index=True, return_counts=True)
    rank = np.arange(len(labels)) - np.repeat(starts, counts)
    position = np.where(rank == 0, 0, (rank + 0.5) / np.repeat(counts, counts))
    tie_breakers = rng.permutation(len(labels)) if random_ties else np.arange(len(labels))
    return by_class[np.lexsort((tie_breakers, position))]


def select_holdout(labels: np.ndarray, group_ids: np.ndarray, count: int, seed: int) -> np.ndarray:
    """Return a stratified mask of whole groups that has approximately `count` images."""
    order = compute_stratified_order(labels, seed)
    quotas = Counter(labels[order[-count:]].tolist())
    remaining = Counter(labels.tolist())
    group_labels = _count_labels_by_group(labels, group_ids)
    # A group is ranked by its first image, so its size does not affect its probability.
    is_first = np.zeros(len(labels), bool)
    is_first[np.unique(group_ids, return_index=True)[1]] = True
    candidates = group_ids[order[is_first[order]]][::-1].tolist()

    def can_hold_out(group: int) -> bool:
        return all(remaining[label] > size for label, size in group_labels[group].items())

    selected = []
    for group in candidates:
        counts = group_labels[group]
        if 2 * sum(quotas[label] for label in counts) > counts.total() and can_hold_out(group):
            selected.append(group)
            quotas.subtract(counts)
            remaining.subtract(counts)
    if not selected:
        eligible = filter(can_hold_out, candidates)
        selected = sorted(eligible, key=lambda group: group_labels[group].total())[:1]
    return _build_mask(labels, group_ids, selected)


def split_by_hash(
    labels: np.ndarray, group_ids: np.ndarray, keys: np.ndarray, seed: int, format: int
) -> np.ndarray:
    """Return a test mask that is stable when other images are added or removed.

    A group is held out if the hash of `seed` and its smallest key is below `TEST_FRACTION`.
    Exact per-class fractions would move the threshold as a class grows, so only the extremes are
    corrected: a class with two groups gets a test group, and at most half of them are held out.
    """
    min_keys = np.full(group_ids.max() + 1, np.iinfo("uint64").max, "uint64")
    np.minimum.at(min_keys, group_ids, keys)
    group_labels = _count_labels_by_group(labels, group_ids)
    hashes = {
        group: hash_bytes(f"{seed} {min_keys[group]}".encode()) / 2**64 for group in group_labels
    }
    candidates = sorted(hashes, key=hashes.__getitem__)
    group_counts = Counter(label for counts in group_labels.values() for label in counts)
    image_counts = Counter(labels.tolist())
    min_images = format2.MIN_IMAGES_FOR_TEST if format < 3 else 2
    test_counts: Counter[int] = Counter()
    selected: list[int] = []

    def can_hold_out(group: int) -> bool:
        return all(
            2 * (test_counts[label] + 1) <= group_counts[label] for label in group_labels[group]
        )

    for group in candidates:
        is_required = any(
            not test_counts[label] and image_counts[label] >= min_images
            for label in group_labels[group]
        )
        if (hashes[group] < TEST_FRACTION or is_required) and can_hold_out(group):
            selected.append(group)
            test_counts.update(group_labels[group].keys())
    return _build_mask(labels, group_ids, selected or list(filter(can_hold_out, candidates))[:1])


def _count_labels_by_group(labels: np.ndarray, group_ids: np.ndarray) -> dict[int, Counter[int]]:
    counts: dict[int, Counter[int]] = defaultdict(Counter)
    for group, label in zip(group_ids.tolist(), labels.tolist(), strict=True):
        counts[group][label] += 1
    return counts


def _build_mask(labels: np.ndarray, group_ids: np.ndarray, selected: list[int]) -> np.ndarray:
    if not selected:
        raise DataError(
            "Cannot hold out any image: a class with a single image, duplicates of a single image "
            "or a single group would have no training data. Add more images. Received: "
            f"{len(labels)} images in {len(set(group_ids))} groups and {len(set(labels))} classes"
        )
    return np.isin(group_ids, selected)
