"""Arrays of images and labels: their validation, and the .npz and IDX files that store them.

Files are read in chunks after their headers are validated, and are never unpickled.
"""

import gzip
import math
import re
import zipfile
import zlib
from collections import defaultdict
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np

from coshkeras.data.errors import DataError, emit_warning, format_items
from coshkeras.data.images.resize import check_size
from coshkeras.data.readers.directory import list_files
from coshkeras.data.readers.raw import (
    SPLIT_NAMES,
    RawDataset,
    RawSplit,
    name_array_rows,
    normalize_name,
    sort_names,
)
from coshkeras.data.storage import allocate_array, build_in_chunks, iterate_chunks
from coshkeras.utils.io import FORMAT_VERSION, summarize_error

_MAX_CHANNELS = 64
# The .npz keys of a split's images and labels, in the conventions of Keras and MedMNIST.
_SPLIT_KEYS = (("x_{}", "y_{}"), ("{}_images", "{}_labels"))
_UNSPLIT_KEYS = (("x", "y"), ("images", "labels"))
# Captures the data set's prefix (such as "emnist-digits-"), the split and the content type.
_IDX_PATTERN = re.compile(r"(.*?)(train|t10k|test)-(images|labels)[-.]idx[13]-ubyte(\.gz)?")
_IDX_DTYPES = {8: "u1", 9: "i1", 11: ">i2", 12: ">i4", 13: ">f4", 14: ">f8"}


class NamedArray(NamedTuple):
    """An array, with a `name` for its rows and a `context` that identifies it in errors."""

    array: np.ndarray
    name: str
    context: str

    @classmethod
    def from_argument(cls, name: str, value: Any) -> NamedArray:
        try:
            array = np.asanyarray(value)
        except ValueError as error:
            raise DataError(
                f"`{name}` must contain items that all have one shape: {summarize_error(error)}"
            ) from error
        is_text = array.dtype == object and all(isinstance(item, str) for item in array.flat)
        return cls(array.astype(str) if is_text else array, name, f"`{name}`")


def check_image_shape(shape: tuple[int, ...], context: str) -> None:
    channels = shape[3] if len(shape) == 4 else 1
    if len(shape) == 4 and _is_channels_first(*shape[1:]):
        raise DataError(
            f"{context} has shape {shape}, which appears to be channels first. Convert it to "
            "(N, height, width, channels) with `images.transpose(0, 2, 3, 1)`."
        )
    if len(shape) not in (3, 4) or 0 in shape or channels > _MAX_CHANNELS:
        raise DataError(
            f"{context} has shape {shape}, but images must be (N, height, width) or (N, height, "
            f"width, channels), with at least one image and at most {_MAX_CHANNELS} channels."
        )
    check_size(shape[1:3])


def _is_channels_first(first: int, middle: int, last: int) -> bool:
    """Return whether these axis lengths are more plausible as (channels, height, width)."""
    is_shortest = first < min(middle, last)
    return last > 4 and (first <= 4 or (is_shortest and (last == middle or last > 16)))


def _convert_labels_to_text(named: NamedArray) -> np.ndarray:
    """Convert integers or strings, as a vector, a column or one-hot rows, to a vector of text."""
    labels, _, context = named
    if labels.ndim == 2 and labels.shape[1] > 1:
        if (
            labels.dtype.kind not in "biuf"
            or ((labels == 1).sum(1) != 1).any()
            or ((labels != 0).sum(1) != 1).any()
        ):
            raise DataError(f"{context} has shape {labels.shape}, but its rows are not one-hot.")
        labels = labels.argmax(axis=1)
    if labels.shape[1:] not in ((), (1,)) or labels.ndim == 0:
        raise DataError(f"{context} must have one value per image. Received: shape={labels.shape}")
    if labels.dtype.kind not in "biufSU":
        raise DataError(
            f"{context} must contain integers or strings. Received: dtype={labels.dtype}"
        )
    values, inverse = np.unique(labels.ravel(), return_inverse=True)
    if values.dtype.kind in "SU":
        texts = np.char.decode(values, "utf-8") if values.dtype.kind == "S" else values
        return np.array([normalize_name(text) for text in texts], dtype=str)[inverse]
    if (invalid := values[~(np.isfinite(values) & (values % 1 == 0))]).size:
        raise DataError(f"{context} must contain integers or strings. Received: {invalid[0]}")
    return np.array([str(int(value)) for value in values], dtype=str)[inverse]


def build_raw_split(
    images: NamedArray,
    labels: NamedArray,
    groups: NamedArray | None = None,
    *,
    format: int = FORMAT_VERSION,
) -> RawSplit:
    """Validate one split's arrays, and convert its labels and groups to text."""
    pixels = images.array
    check_image_shape(pixels.shape, images.context)

    def convert_column(column: NamedArray, noun: str) -> np.ndarray:
        if len(texts := _convert_labels_to_text(column)) != len(pixels):
            raise DataError(
                f"{images.context} has {len(pixels)} images, but {column.context} has "
                f"{len(texts)} {noun}."
            )
        return texts

    label_texts = convert_column(labels, "labels")
    group_texts = groups and convert_column(groups, "groups")
    if pixels.dtype.kind not in "biuf":
        hint = " Take its magnitude with `np.abs`, or stack its two parts as channels."
        raise DataError(
            f"{images.context} must contain real numbers, not {pixels.dtype}."
            + hint * (pixels.dtype.kind == "c")
        )
    for chunk in iterate_chunks(pixels) if pixels.dtype.kind == "f" else ():
        if not (is_finite := np.abs(pixels[chunk]) <= np.finfo("float32").max).all():
            index = chunk.start + np.argwhere(~is_finite)[0, 0]
            raise DataError(f"{images.context} has NaN or infinite pixels, first in image {index}.")
    if pixels.dtype == bool:
        max_value = np.uint8(1 if format == 1 else 255)
        pixels = build_in_chunks(len(pixels), lambda chunk: max_value * images.array[chunk])
    pixels = pixels if pixels.ndim == 4 else pixels[..., None]
    names = name_array_rows(images.name, len(pixels))
    return RawSplit(pixels, label_texts, names, group_texts, pixels.shape[1:3])


def build_raw_dataset(
    splits: dict[str, RawSplit], class_names: NamedArray | None, format: int = FORMAT_VERSION
) -> RawDataset:
    """Match `class_names` to numeric labels: zero-based, else one-based, else in sorted order."""
    if class_names is None:
        return RawDataset(splits)
    labels = sort_names(label for split in splits.values() for label in np.unique(split.labels))
    names = _convert_labels_to_text(class_names).tolist()
    if len(set(names)) < len(names):
        raise DataError(f"{class_names.context} has a duplicate name: {format_items(names)}.")
    numberings = [[str(start + index) for index in range(len(names))] for start in (0, 1)]
    if format == 1 or not all(label.removeprefix("-").isdecimal() for label in labels):
        return RawDataset(splits, dict(zip(numberings[0], names, strict=True)))
    matching = [numbering for numbering in numberings if set(labels) <= set(numbering)]
    if len(matching) > 1:
        emit_warning(
            f"No label is 0 or {len(names)}, so {class_names.context} could be zero-based or "
            f"one-based. Zero-based is assumed, which makes label {labels[0]} "
            f"{names[int(labels[0])]!r}."
        )
    if not matching and len(labels) != len(names):
        emit_warning(
            f"{class_names.context} is ignored, because its {len(names)} names do not match the "
            f"labels: {format_items(labels)}."
        )
        return RawDataset(splits)
    return RawDataset(splits, dict(zip(matching[0] if matching else labels, names, strict=True)))


def read_npz(path: Path, format: int) -> RawDataset:
    with _translate_read_errors(path), zipfile.ZipFile(path) as archive:
        members = {name.lower().removesuffix(".npy"): name for name in archive.namelist()}

        def read_member(key: str, is_images: bool = False) -> NamedArray:
            if key not in members:
                raise DataError(
                    f"{path} has no array {key}, only: {', '.join(members)}. It needs x_train "
                    "and y_train, and may have x_test and y_test."
                )
            context = f"{key} in {path}"
            with archive.open(members[key]) as stream:
                return NamedArray(_read_npy(stream, context, is_images), key, context)

        splits = {
            name: build_raw_split(
                read_member(images_key, True), *map(read_member, keys), format=format
            )
            for name, (images_key, *keys) in _find_npz_keys(members, path).items()
        }
        class_names = read_member("class_names") if "class_names" in members else None
    return build_raw_dataset(splits, class_names, format)


def _find_npz_keys(members: Collection[str], path: Path) -> dict[str, list[str]]:
    """Return, for each split, the keys of its images, its labels and any groups."""
    keys: dict[str, list[str]] = {}
    for word, name in SPLIT_NAMES.items():
        group_keys = [key for key in (f"groups_{word}", f"{word}_groups") if key in members]
        for images_template, labels_template in _SPLIT_KEYS:
            if (images_key := images_template.format(word)) in members:
                if name in keys:
                    raise DataError(f"{path} has both {keys[name][0]} and {images_key}. Keep one.")
                keys[name] = [images_key, labels_template.format(word), *group_keys[:1]]
    for images_key, labels_key in _UNSPLIT_KEYS:
        if images_key in members:
            keys.setdefault("train", [images_key, labels_key])
    if "groups" in members and len(keys.get("train", ())) == 2:
        keys["train"].append("groups")
    return keys or {"train": ["x_train", "y_train"]}


def _read_npy(stream: IO[bytes], context: str, is_images: bool) -> np.ndarray:
    npy = np.lib.format
    read_header = (
        npy.read_array_header_1_0 if npy.read_magic(stream)[0] == 1 else npy.read_array_header_2_0
    )
    shape, is_column_major, dtype = read_header(stream)
    if dtype.hasobject:
        raise DataError(
            f"{context} contains Python objects, and unpickling them could run code. Save it as "
            "numbers or strings, as with `labels.astype(str)`."
        )
    if is_images:
        check_image_shape(shape, context)
    if is_column_major:
        return _read_raw_array(stream, shape[::-1], dtype).T
    return _read_raw_array(stream, shape, dtype)


def is_idx(path: Path) -> bool:
    """Return whether `path` is an IDX file or a directory that contains one."""
    files = list_files(path) if path.is_dir() else [path]
    return any(_IDX_PATTERN.fullmatch(file.name.lower()) for file in files)


def read_idx(path: Path) -> RawDataset:
    """Read the only data set in the directory `path`, or the one that includes the file `path`."""
    directory = path if path.is_dir() else path.parent
    datasets: dict[str, dict[tuple[str, str], list[Path]]] = defaultdict(lambda: defaultdict(list))
    for file in list_files(directory):
        if match := _IDX_PATTERN.fullmatch(file.name.lower()):
            datasets[match[1]][SPLIT_NAMES[match[2]], match[3]].append(file)
    if selected := not path.is_dir() and _IDX_PATTERN.fullmatch(path.name.lower()):
        datasets = {selected[1]: datasets[selected[1]]}
    if len(datasets) > 1:
        examples = [min(min(files.values())) for files in datasets.values()]
        raise DataError(
            f"{directory} contains {len(datasets)} sets of IDX files. Select one by passing any "
            f"of its files as the source: {format_items(examples)}."
        )
    (files,), splits = datasets.values(), {}
    for name in sorted({name for name, _ in files}):
        if missing := [kind for kind in ("images", "labels") if (name, kind) not in files]:
            raise DataError(f"{directory} lacks the IDX file of its {name} {missing[0]}.")
        arrays = _read_idx_array(files[name, "images"]), _read_idx_array(files[name, "labels"])
        splits[name] = build_raw_split(*arrays)
    return RawDataset(splits)


def _read_idx_array(files: list[Path]) -> NamedArray:
    """Read an IDX file, and check that any gzipped copy of it contains the same array."""
    array = _read_idx_file(files[0])
    for other in files[1:]:
        if not np.array_equal(array, _read_idx_file(other)):
            raise DataError(f"{files[0]} and {other} are from different data sets. Move one set.")
    return NamedArray(array, files[0].name, str(files[0]))


def _read_idx_file(path: Path) -> np.ndarray:
    open_file: Any = gzip.open if path.suffix.lower() == ".gz" else open
    with _translate_read_errors(path), open_file(path, "rb") as stream:
        magic = stream.read(4)
        if len(magic) < 4 or magic[:2] != b"\0\0" or magic[2] not in _IDX_DTYPES:
            raise ValueError(f"its magic number, {magic.hex()}, is not that of an IDX file")
        shape = tuple(np.frombuffer(stream.read(4 * magic[3]), ">u4").tolist())
        if len(shape) > 1:
            check_image_shape(shape, str(path))
        return _read_raw_array(stream, shape, np.dtype(_IDX_DTYPES[magic[2]]))


def _read_raw_array(stream: IO[bytes], shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    array = allocate_array(shape, dtype.newbyteorder("="))
    flat = array.reshape(math.prod(shape))
    for chunk in iterate_chunks(flat):
        data = stream.read(flat[chunk].nbytes)
        if len(data) < flat[chunk].nbytes:
            raise EOFError(f"it is truncated, since shape {shape} needs {array.nbytes:,} bytes")
        flat[chunk] = np.frombuffer(data, dtype)
    stream.read(1)  # zipfile and gzip verify the checksum only at the end of the stream.
    return array


@contextmanager
def _translate_read_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except DataError:
        raise
    except (OSError, EOFError, ValueError, RuntimeError, zipfile.BadZipFile, zlib.error) as error:
        raise DataError(
            f"Cannot read {path}: {summarize_error(error).rstrip('.')}. Download or save it again."
        ) from error
