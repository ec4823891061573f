"""Image hashes, and the sets of exact duplicates and near-duplicates in splits."""

import hashlib
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

import numpy as np

from coshkeras.data import format2
from coshkeras.data.errors import emit_warning, format_items
from coshkeras.data.images.resize import compute_luminance
from coshkeras.data.storage import iterate_chunks

if TYPE_CHECKING:
    from coshkeras.data.dataset import Split

_THUMBNAIL_SIDE = 16


def hash_bytes(content: bytes) -> int:
    return int.from_bytes(hashlib.sha256(content).digest()[:8], "little")


def hash_images(images: np.ndarray) -> np.ndarray:
    """Return a 64-bit hash of each image's values that does not depend on their dtype."""
    digests = []
    for chunk in iterate_chunks(images):
        values = list(images[chunk])
        if images.dtype != "uint8":
            floats = np.asarray(images[chunk], "float32")
            pairs = zip(floats, floats.clip(0, 255).astype("uint8"), strict=True)
            values = [octets if (octets == image).all() else image for image, octets in pairs]
        digests += [hash_bytes(image.tobytes()) for image in values]
    return np.array(digests, "uint64")


def find_first_occurrences(values: np.ndarray) -> np.ndarray:
    """Return, for each element, the index of the first element that equals it."""
    _, first_indices, inverse = np.unique(values, return_index=True, return_inverse=True)
    return first_indices[inverse]


def find_duplicates(splits: Sequence[Split]) -> np.ndarray:
    """Return an ID for each image of the concatenated `splits` that only its duplicates share."""
    labels = np.concatenate([split.labels for split in splits])
    originals = find_first_occurrences(np.concatenate([split.digests for split in splits]))
    edges = [np.stack([np.arange(len(labels)), originals])]
    is_current_format = splits[0].format > 2
    if is_current_format or len(labels) <= format2.MAX_COMPARED_IMAGES:
        from coshkeras.data.splits import near_duplicates  # It imports SciPy, which is slow.

        chunks = (split.images[chunk] for split in splits for chunk in iterate_chunks(split.images))
        rows = np.unique(originals)
        thumbnails = np.concatenate([_compute_thumbnails(images) for images in chunks])[rows]
        module = near_duplicates if is_current_format else format2
        edges += [rows[links] for links in module.find_near_duplicates(thumbnails, labels[rows])]
    return label_components(len(labels), np.concatenate(edges, axis=1))


def label_components(node_count: int, edges: np.ndarray) -> np.ndarray:
    """Return the connected component of each node, given `edges` of shape (2, edge count)."""
    from scipy import sparse

    graph = sparse.coo_array((np.ones(edges.shape[1]), tuple(edges)), shape=(node_count,) * 2)
    return sparse.csgraph.connected_components(graph, directed=False)[1]


def warn_about_duplicates(splits: Mapping[str, Split], class_names: Sequence[str]) -> None:
    """Warn about duplicates that occur in several of `splits` or have different labels."""
    first, *other_splits = splits.values()
    ids = find_duplicates([first, *other_splits]) if other_splits else first.duplicate_ids
    locations = [(name, row) for name, split in splits.items() for row in range(len(split))]
    members = defaultdict(list)
    for index in np.flatnonzero(np.bincount(ids)[ids] > 1):
        name, row = locations[index]
        split = splits[name]
        members[ids[index]].append((split.name(row), name, class_names[split.labels[row]]))
    problems = "in more than one split, which inflates the scores", "with different labels"
    for column, problem in enumerate(problems, start=1):
        conflicts = [rows for rows in members.values() if len({row[column] for row in rows}) > 1]
        if lines := [
            format_items([f"{row[0]} ({row[column]})" for row in rows], " = ") for rows in conflicts
        ]:
            subject = "1 image has" if len(lines) == 1 else f"{len(lines):,} images have"
            emit_warning(f"{subject} duplicates {problem}:\n  " + format_items(lines, "\n  "))


def _compute_thumbnails(images: np.ndarray) -> np.ndarray:
    """Return flattened block means of the luminance, which are robust to compression."""
    pixels = np.asarray(images, "float32")
    gray = compute_luminance(pixels)[..., 0] if pixels.shape[3] == 3 else pixels.mean(axis=3)
    count, height, width = gray.shape
    means = _build_block_weights(height).T @ (gray @ _build_block_weights(width))
    return means.reshape(count, -1)


def _build_block_weights(length: int) -> np.ndarray:
    """Return the (length, block count) matrix that averages an axis over adjacent blocks."""
    widths = np.diff(np.linspace(0, length, min(length, _THUMBNAIL_SIDE) + 1).astype(int))
    return np.diag(1 / widths).repeat(widths, axis=0).astype("float32")
