"""Selection of the reader for a source, and of the layout of a directory."""

import os
from collections.abc import Iterator
from contextlib import nullcontext, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from coshkeras.data.errors import DataError, emit_warning, format_items
from coshkeras.data.images.reader import ImageReader
from coshkeras.data.readers import directory, tfds
from coshkeras.data.readers.arrays import is_idx, read_idx, read_npz
from coshkeras.data.readers.columns import ColumnOptions
from coshkeras.data.readers.raw import (
    LabeledFile,
    RawDataset,
    parse_split_name,
    read_labeled_files,
    split_words,
)
from coshkeras.data.readers.table import list_table_files, parse_table
from coshkeras.data.readers.table_formats import TABLE_SUFFIXES
from coshkeras.data.readers.tf_data import is_tf_dataset, read_tf_dataset
from coshkeras.utils.io import PathLike

SAMPLE = "sample"
_SAMPLE_FILE = Path(__file__).parent.parent / "sample" / "fashion_mnist.npz"
_MAX_TABLES_PER_DIRECTORY = 20  # More text or JSON files than this are per-image annotations.


@dataclass(frozen=True)
class TableSource(os.PathLike[str]):
    """The path of a table, or of a directory of tables, with the columns to read."""

    path: PathLike
    columns: ColumnOptions

    def __fspath__(self) -> str:
        return os.fspath(self.path)

    __str__ = __fspath__


def select_columns(source: Any, columns: ColumnOptions) -> Any:
    """Attach `columns` to a path that has none. Without any heading, return `source` itself."""
    if not any(columns[:3]) or isinstance(source, TableSource):
        return source
    if has_image_files(source):
        return TableSource(source, columns)
    if columns.is_required:
        raise DataError(
            f"Only a table has columns, and {source} is not one. Received: {columns[:3]}"
        )
    return source


def resolve_source_path(source: PathLike) -> Path:
    is_sample = source == SAMPLE and not Path(source).exists()
    return _SAMPLE_FILE if is_sample else Path(source).expanduser()


def has_image_files(source: PathLike) -> bool:
    """Return whether `source` is a table or a directory of image files."""
    if is_tf_dataset(source):
        return False
    path = resolve_source_path(source)
    return not is_idx(path) if path.is_dir() else path.suffix.lower() in TABLE_SUFFIXES


def check_source(source: PathLike) -> Path:
    """Return the path of `source`, which must exist unless `source` is a valid TFDS name."""
    path = resolve_source_path(source)
    if not path.exists() and not _is_tfds_name(source):
        raise DataError(f"{path} does not exist.")
    return path


def read_source(source: Any, reader: ImageReader) -> RawDataset:
    """Read `source`. Image files are resized by `reader`, and arrays are returned as stored."""
    if is_tf_dataset(source):
        return read_tf_dataset(source, reader)
    path = check_source(source)
    columns = source.columns if isinstance(source, TableSource) else ColumnOptions()
    if not path.exists():
        return tfds.read_tfds(str(source), reader)
    if is_idx(path):
        return read_idx(path, reader.format)
    if path.is_dir():
        return read_labeled_files(_list_directory_files(path, columns, reader.format), reader)
    if path.suffix.lower() == ".npz":
        return read_npz(path, reader.format)
    if path.suffix.lower() not in TABLE_SUFFIXES:
        raise DataError(
            f"{path} is not a directory, a table or an .npz file. If it is an archive, extract it."
        )
    if not (table := parse_table(path)):
        raise DataError(
            f"No row of the table {path} names an image in or below {path.parent.resolve()}."
        )
    return read_labeled_files(list_table_files([(None, table)], columns, reader.format), reader)


def _list_directory_files(
    path: Path, columns: ColumnOptions, format: int
) -> dict[str, list[LabeledFile]]:
    """Label the files in `path` by class directories, else by tables, else by file names.

    Tables take priority if they provide more splits than the class directories do.
    """
    root = directory.skip_wrapper_directories(path, stop_at_splits=True)
    split_count = 0 if columns.is_required and any(columns[:3]) else _count_class_splits(root)
    if split_count and format < 3:
        return directory.list_class_files(root, format)
    tables = []
    for split_name, file, image_root in dict.fromkeys([*_find_tables(path), *_find_tables(root)]):
        # Beside class directories, an unreadable table may be unrelated to the images.
        with suppress(DataError) if split_count else nullcontext():
            tables += [(split_name, table)] if (table := parse_table(file, image_root)) else []
    split_tables = sorted((pair for pair in tables if pair[0]), key=lambda pair: pair[0] != "train")
    if len({split_name for split_name, _ in split_tables}) > split_count:
        return list_table_files(split_tables, columns, format)
    if split_count:
        if unused := [table.path for split_name, table in tables if not split_name]:
            emit_warning(
                f"The classes are the directory names. To read them from {format_items(unused)} "
                "instead, pass that table as the source."
            )
        return directory.list_class_files(root, format)
    if len(tables) > 1:
        names = format_items([table.path for _, table in tables])
        raise DataError(
            f"{path} has several tables of its images. Pass one as the source: {names}."
        )
    if tables:
        return list_table_files(tables, columns, format)
    if columns.is_required and any(columns[:3]):
        raise DataError(
            f"Only a table has columns, and {path} contains none. Received: {columns[:3]}"
        )
    return directory.list_files_by_name(root) or directory.list_class_files(root, format)


def _count_class_splits(root: Path) -> int:
    """Count the splits that have several class directories. Classes without splits count as 1."""
    subdirectories = directory.list_subdirectories(root)
    splits = [path for path in subdirectories if parse_split_name(path.name)]
    class_lists = (
        directory.list_subdirectories(directory.skip_wrapper_directories(path)) for path in splits
    )
    classes = [
        path for path in subdirectories if path not in splits and any(directory.walk_images(path))
    ]
    return sum(len(paths) > 1 for paths in class_lists) or int(len(classes) > 1)


def _find_tables(root: Path) -> Iterator[tuple[str | None, Path, Path]]:
    """Yield the split, path and image root of each table in `root` and its subdirectories."""
    for parent in (root, *directory.list_subdirectories(root)):
        files = [
            file for file in directory.list_files(parent) if file.suffix.lower() in TABLE_SUFFIXES
        ]
        if len(files) > _MAX_TABLES_PER_DIRECTORY:
            files = [file for file in files if file.suffix.lower() == ".parquet"]
        parent_split = parent != root and parse_split_name(parent.name)
        for file in files:
            if "submission" in split_words(file.stem):  # Kaggle's template has placeholder labels.
                continue
            if parent_split:
                yield parent_split[0], file, parent
            elif parsed := parse_split_name(file.stem):
                yield parsed[0], file, root
            elif parent == root:
                yield None, file, root


def _is_tfds_name(source: PathLike) -> bool:
    """Check the syntax of a TFDS name. Only its suffix distinguishes a mistyped relative path."""
    is_file_name = Path(source).suffix.lower() in (*TABLE_SUFFIXES, ".npz", ".zip", ".gz", ".tar")
    return (
        isinstance(source, str) and bool(tfds.NAME_PATTERN.fullmatch(source)) and not is_file_name
    )
