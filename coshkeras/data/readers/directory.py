"""Discovery of image files, and the reader of class directories with optional split levels."""

import os
import re
from collections import defaultdict
from collections.abc import Collection, Iterator
from pathlib import Path

from coshkeras.data.errors import DataError, emit_warning, format_items
from coshkeras.data.images.reader import ImageReader
from coshkeras.data.readers.raw import (
    SPLIT_NAMES,
    LabeledFile,
    RawDataset,
    normalize_name,
    read_labeled_files,
)
from coshkeras.utils.io import PathLike
from coshkeras.utils.outputs import MANIFEST_FILE, list_output_files

WORKBOOK_SUFFIXES = (".xlsx", ".xlsm", ".xls", ".ods")
TABLE_SUFFIXES = (".csv", ".tsv", *WORKBOOK_SUFFIXES)
_IMAGE_SUFFIXES = {
    *(".jpg", ".jpeg", ".jpe", ".jfif", ".png", ".bmp", ".gif", ".tif", ".tiff", ".webp"),
    *(".ppm", ".pgm", ".pbm", ".avif", ".jp2", ".heic", ".heif"),
}
_SYSTEM_FILES = {"__macosx", "__pycache__", "$recycle.bin", "system volume information", "@eadir"}
_MODEL_SUFFIXES = (".keras", ".tflite", ".onnx", ".pb")
_WORD_PATTERN = re.compile(r"t10k|[A-Z]+(?![a-z])|[A-Z]?[a-z]+|\d+")
_UNLABELED_WORDS = {"pred", "predict", "prediction", "predictions", "unlabeled", "unlabelled"}


def find_images(path: PathLike) -> list[Path]:
    """Return the image files at any depth in the directory `path`, or `path` itself if a file."""
    path = Path(path)
    if not path.exists():
        raise DataError(f"{path} does not exist.")
    return list(walk_images(path)) if path.is_dir() else [path]


def has_image_suffix(name: str) -> bool:
    return os.path.splitext(name)[1].lower() in _IMAGE_SUFFIXES


def walk_images(directory: Path) -> Iterator[Path]:
    return (file for file in _walk_files(directory) if has_image_suffix(file.name))


def list_files(directory: Path) -> list[Path]:
    return [directory / entry.name for entry in _scan_directory(directory) if not entry.is_dir()]


def _list_images(directory: Path) -> list[Path]:
    return [file for file in list_files(directory) if has_image_suffix(file.name)]


def _list_subdirectories(directory: Path) -> list[Path]:
    """List the subdirectories, excluding those that contain only the output of coshkeras."""
    paths = (directory / entry.name for entry in _scan_directory(directory) if entry.is_dir())
    return [path for path in paths if not _contains_only_output(path)]


def _scan_directory(directory: Path) -> list[os.DirEntry[str]]:
    """List the entries in sorted order, without hidden files, system files and our own output."""
    with os.scandir(directory) as scan:
        entries = {entry.name: entry for entry in scan}
    names = entries.keys() - list_output_files(directory)
    return [
        entries[name]
        for name in sorted(names)
        if name[0] != "." and name.lower() not in _SYSTEM_FILES
    ]


def _contains_only_output(directory: Path) -> bool:
    if any(walk_images(directory)):
        return False
    return directory.name == "runs" or any(
        MANIFEST_FILE in names
        or list_output_files(path)
        or any(name.endswith(_MODEL_SUFFIXES) for name in names)
        for path, _, names in directory.walk()
    )


def _walk_files(directory: Path, ancestors: tuple[Path, ...] = ()) -> Iterator[Path]:
    if (real_path := directory.resolve()) in ancestors:  # A symbolic link cycle.
        return
    for entry in _scan_directory(directory):
        if entry.is_dir():
            yield from _walk_files(directory / entry.name, (*ancestors, real_path))
        else:
            yield directory / entry.name


def read_class_directories(root: Path, reader: ImageReader) -> RawDataset:
    root = _skip_wrapper_directories(root, stop_at_splits=True)
    if split_directories := _find_split_directories(root):
        train = split_directories.get("train")
        class_directories = _list_subdirectories(_skip_wrapper_directories(train)) if train else []
        class_names = {directory.name for directory in class_directories}
        entries = {
            name: _list_labeled_files(
                _skip_wrapper_directories(directory, class_names), allow_empty=name != "train"
            )
            for name, directory in split_directories.items()
        }
    elif reader.format > 1 and _has_splits_inside_classes(root):
        entries = defaultdict(list)
        for entry in _list_labeled_files(root):
            entries[SPLIT_NAMES[entry.file.relative_to(root).parts[1].lower()]].append(entry)
    else:
        entries = {"train": _list_labeled_files(root)}
    return read_labeled_files(entries, reader)


def _skip_wrapper_directories(
    directory: Path, class_names: Collection[str] = (), stop_at_splits: bool = False
) -> Path:
    """Descend through single subdirectories, such as `images` or the root of an archive."""
    while len(children := _list_subdirectories(directory)) == 1 and _list_subdirectories(
        children[0]
    ):
        (child,) = children
        is_split = stop_at_splits and child.name.lower() in SPLIT_NAMES
        is_cycle = directory.resolve().is_relative_to(child.resolve())
        if is_split or is_cycle or child.name in class_names:
            break
        directory = child
    return directory


def _split_words(directory: Path) -> list[str]:
    return [word.lower() for word in _WORD_PATTERN.findall(directory.name)]


def _parse_split_name(directory: Path) -> tuple[str, list[str]] | None:
    """Return the split and the other words of a name such as `seg_train`, or `None`."""
    words = _split_words(directory)
    split_words = [word for word in words if word in SPLIT_NAMES]
    if len(split_words) != 1 or not directory.name.isascii():
        return None
    return SPLIT_NAMES[split_words[0]], [word for word in words if word not in split_words]


def _find_split_directories(root: Path) -> dict[str, Path]:
    """Return the directory of each split, or nothing if `root` directly contains the classes."""
    directories = [path for path in _list_subdirectories(root) if any(walk_images(path))]
    parsed = {path: name for path in directories if (name := _parse_split_name(path))}
    labeled = [path for path in directories if _UNLABELED_WORDS.isdisjoint(_split_words(path))]

    def is_split(directory: Path) -> bool:
        """Require more evidence than the name, since "train" or "test tube" may be a class."""
        split_name, words = parsed[directory]
        sibling_words = [rest for name, rest in parsed.values() if name != split_name]
        is_exact_name = not words and bool(_list_subdirectories(directory))
        has_only_splits = bool(sibling_words) and parsed.keys() >= set(labeled)
        return is_exact_name or words in sibling_words or has_only_splits

    splits = list(filter(is_split, parsed))
    with_classes = list(filter(_list_subdirectories, splits))
    if splits and not with_classes:
        raise DataError(
            f"The directories {format_items([path.name for path in splits])} in {root} are named "
            f"as splits, but contain no class directories. {_format_layout_hint(root, splits[0])}"
        )
    by_split = {parsed[path][0]: path for path in with_classes}
    if len(by_split) < len(with_classes):
        raise DataError(
            f"{root} has two directories for one split: {[path.name for path in with_classes]}."
        )
    for directory in directories if by_split else ():
        if directory not in splits and directory in labeled:
            raise DataError(
                f"Cannot determine whether {directory} is a class or a split, because its sibling "
                f"{with_classes[0].name} is a split. Move it, or name the splits train, val "
                "and test."
            )
        if directory not in with_classes:
            emit_warning(f"{directory} is skipped, because its images have no classes.")
    return by_split


def _has_splits_inside_classes(root: Path) -> bool:
    """Detect the layout cat/train, cat/test."""
    classes = _list_subdirectories(root)
    names = {
        SPLIT_NAMES.get(child.name.lower())
        for path in classes
        for child in _list_subdirectories(path)
    }
    return "train" in names and None not in names and not any(map(_list_images, classes))


def _list_labeled_files(root: Path, allow_empty: bool = False) -> list[LabeledFile]:
    classes = sorted(_list_subdirectories(root), key=lambda path: normalize_name(path.name))
    entries = []
    for directory in classes:
        files = find_images(directory)
        if not files and not allow_empty:
            raise DataError(
                f"The class directory {directory} has no images. Add some, or remove it."
            )
        entries += [LabeledFile(normalize_name(directory.name), file) for file in files]
    if not entries:
        raise DataError(
            f"{root} has no class directories of images. {_format_layout_hint(root, root)}"
        )
    if unlabeled := _list_images(root):
        emit_warning(f"Images outside any class directory are skipped: {format_items(unlabeled)}.")
    _warn_about_nested_classes(classes)
    return entries


def _warn_about_nested_classes(classes: list[Path]) -> None:
    """Warn about an ambiguous layout: cat/day and dog/day resemble monday/cat and tuesday/cat."""
    names, *other_layouts = {
        tuple(child.name for child in _list_subdirectories(path)) for path in classes
    }
    if (
        not other_layouts
        and len(names) > 1
        and len(classes) > 1
        and names[0].lower() not in SPLIT_NAMES
    ):
        emit_warning(
            f"The classes are assumed to be {format_items([path.name for path in classes])}, but "
            f"each contains the directories {format_items(names)}. If those are the classes, move "
            "them up a level or list the images in a table of labels."
        )


def _format_layout_hint(root: Path, directory: Path) -> str:
    tables = [file for file in list_files(root) if file.suffix.lower() in TABLE_SUFFIXES]
    return (
        f"Put each image in its class's directory, as in {directory / 'cat/1.jpg'}, or pass a "
        f"table of labels as the source{f', such as {tables[0]}' if tables else ''}."
    )
