"""The readers' common result type, with labels as text, and the conversion of those labels."""

import os
import re
import unicodedata
from collections.abc import Iterable, Mapping, Sequence
from itertools import chain
from pathlib import Path
from typing import NamedTuple

import numpy as np

from coshkeras.data.errors import DataArgumentError, DataError, format_items
from coshkeras.data.images.pixel_scale import PixelScale
from coshkeras.data.images.reader import ImageReader
from coshkeras.data.images.resize import Size

SPLIT_NAMES = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("val", "valid", "validation"), "validation"),
    **dict.fromkeys(("test", "testing", "t10k"), "test"),
}


class RawSplit(NamedTuple):
    """Images of shape (N, height, width, channels), with labels, names and groups as text.

    `source_size` is the median height and width before resizing. Only decoded files have `keys`,
    which are checksums that do not depend on the size, and a `pixel_scale`.
    """

    images: np.ndarray
    labels: np.ndarray
    names: np.ndarray
    groups: np.ndarray | None
    source_size: Size
    keys: np.ndarray | None = None
    pixel_scale: PixelScale | None = None

    def convert_images(self, reader: ImageReader) -> np.ndarray:
        """Apply `reader` to arrays. Files were already converted when they were decoded."""
        return reader.convert_arrays(self.images) if self.keys is None else self.images


class RawDataset(NamedTuple):
    """A source's splits, keyed by the values of `SPLIT_NAMES`. An unsplit source has only "train".

    `class_names` maps numeric labels to names, if the source provides them.
    """

    splits: dict[str, RawSplit]
    class_names: Mapping[str, str] = {}

    def get_class_names(self, labels: list[str]) -> list[str]:
        names = self.class_names
        return [names[label] for label in labels] if names.keys() >= set(labels) else labels


class LabeledFile(NamedTuple):
    label: str
    file: Path
    group: str = ""


def read_labeled_files(
    entries: Mapping[str, Sequence[LabeledFile]], reader: ImageReader
) -> RawDataset:
    """Decode all splits at once, so that they share a size and one error lists all bad files."""
    labels, files, groups = zip(*chain.from_iterable(entries.values()), strict=True)
    images, source_size, keys, pixel_scale = reader.read_files(files)
    names = np.array([str(file) for file in files], dtype=object)
    splits, start = {}, 0
    for name, split_entries in entries.items():
        rows = slice(start, start := start + len(split_entries))
        split_groups = np.array(groups[rows]) if any(groups) else None
        splits[name] = RawSplit(
            images[rows],
            np.array(labels[rows]),
            names[rows],
            split_groups,
            source_size,
            keys[rows],
            pixel_scale,
        )
    return RawDataset(splits)


def compile_group_pattern(groups: str) -> re.Pattern[str]:
    try:
        return re.compile(groups)
    except (re.error, TypeError) as error:
        raise DataArgumentError(
            "groups", f"must be a regular expression ({error})", groups
        ) from error


def extract_groups(
    files: np.ndarray, source: Path, pattern: str, strict: bool = True
) -> np.ndarray:
    """Return the captures of `pattern`, or else its match, in each path relative to `source`.

    A path without a match is an error if `strict`, and otherwise has no group.
    """
    root, regex = source if source.is_dir() else source.parent, compile_group_pattern(pattern)
    paths = [normalize_name(Path(os.path.relpath(file, root)).as_posix()) for file in files]
    matches = map(regex.search, paths)
    groups = ["/".join(match.groups("") or [match[0]]) if match else "" for match in matches]
    unmatched = [path for path, group in zip(paths, groups, strict=True) if not group]
    if strict and unmatched:
        requirement = f"must match every path, but does not match: {format_items(unmatched)}"
        raise DataArgumentError("groups", requirement, pattern)
    return np.array(groups)


def normalize_name(text: str) -> str:
    """Escape undecodable bytes, and compose accents, which macOS stores decomposed."""
    escaped = text.encode(errors="surrogateescape").decode(errors="backslashreplace")
    return unicodedata.normalize("NFC", escaped)


def sort_names(names: Iterable[str]) -> list[str]:
    """Return the distinct `names`: integers in numeric order, then the rest in code point order."""

    def get_sort_key(name: str) -> tuple[float, str]:
        return (int(name) if name.removeprefix("-").isdecimal() else np.inf, name)

    return sorted(map(str, set(names)), key=get_sort_key)


def encode_labels(labels: np.ndarray, class_names: Sequence[str], context: str) -> np.ndarray:
    """Return the index of each label in `class_names`. `context` names the labels in errors."""
    indices = {name: index for index, name in enumerate(class_names)}
    values, inverse = np.unique(labels, return_inverse=True)
    if unknown := [str(value) for value in values if value not in indices]:
        raise DataError(
            f"{context} has the class {unknown[0]!r}, which is not among the training classes: "
            f"{format_items(class_names)}."
        )
    return np.array([indices[value] for value in values], dtype="int32")[inverse]


def name_array_rows(array_name: str, row_count: int) -> np.ndarray:
    return np.array([f"{array_name}[{row}]" for row in range(row_count)], dtype=object)
