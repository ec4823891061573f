"""Tables of labels: one row per image file, with its class and an optional split and group."""

import csv
import io
import os
import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from itertools import chain
from pathlib import Path
from typing import Any

from coshkeras.data.errors import DataError, emit_warning, format_items
from coshkeras.data.images.reader import ImageReader
from coshkeras.data.readers.directory import WORKBOOK_SUFFIXES, has_image_suffix, walk_images
from coshkeras.data.readers.raw import (
    SPLIT_NAMES,
    LabeledFile,
    RawDataset,
    normalize_name,
    read_labeled_files,
)
from coshkeras.utils.io import summarize_error

_DELIMITERS = ",;\t|"
_MAX_TITLE_ROWS = 30
_FORMULA_ERROR_PATTERN = re.compile(r"#(N/A|NAME\?|DIV/0!|[A-Z]{3,}!)")
_INTEGER_PATTERN = re.compile(r"([1-9]\d{0,2}(?:[,. ']\d{3})+|\d+)(?:[.,]00?)?")
# Each column's headings, in lower case and without spaces, in tiers of decreasing priority.
_HEADINGS = {
    "file": (
        "file",
        "filename filepath path imagepath imagefile imagename image img photo",
        "imageid id name",
    ),
    "class": ("class", "label classname labelname category target"),
    "split": ("split", "set subset partition"),
    "group": ("group", "groupid patient patientid subject subjectid"),
}

Row = list[str]
Grid = Iterable[Sequence[Any]]


def read_table(path: Path, reader: ImageReader) -> RawDataset:
    header, rows = _find_table(path)
    columns, resolver = _find_columns(header, path), _FileResolver(path.parent)
    entries, errors = defaultdict(list), []
    for row_number, row in rows:
        try:
            if any(row[len(header) :]):
                raise ValueError(
                    f"it has more cells than the header's {len(header)}, so a name may need quotes"
                )
            if cell := next(filter(_contains_other_rows, row), None):
                raise ValueError(f"the cell {cell[:60]!r} spans other rows, due to a stray quote")
            cells = {key: row[index] if index < len(row) else "" for key, index in columns.items()}
            split_name, entry = _parse_row(cells, resolver)
            entries[split_name].append(entry)
        except ValueError as error:
            errors.append(f"Row {row_number}: {error}.")
    if errors:
        raise DataError(f"Cannot use the table {path}.\n  " + format_items(errors, "\n  "))
    if not entries:
        raise DataError(f"The table {path} has no rows below its header.")
    all_entries = list(chain.from_iterable(entries.values()))
    _warn_about_similar_labels(all_entries, path)
    if "group" in columns:
        _check_blank_groups(all_entries, path)
    # Sorted like class directories, so that the row order does not affect the result.
    return read_labeled_files({name: sorted(files) for name, files in entries.items()}, reader)


def _parse_row(cells: dict[str, str], resolver: _FileResolver) -> tuple[str, LabeledFile]:
    """Return a row's split name and its labelled file."""
    for key, cell in cells.items():
        if _FORMULA_ERROR_PATTERN.fullmatch(cell):
            raise ValueError(f"its {key} is {cell}, a formula error")
        if not cell and key != "group":
            raise ValueError(f"its {key} is blank")
    if (split_name := SPLIT_NAMES.get(_canonicalize_cell(cells.get("split", "train")))) is None:
        raise ValueError(f"its split is {cells['split']!r}, and not train, validation or test")
    label, group = " ".join(cells["class"].split()), _canonicalize_cell(cells.get("group", ""))
    return split_name, LabeledFile(label, resolver.find_file(cells["file"]), group)


def _contains_other_rows(cell: str) -> bool:
    later_lines = ",".join(cell.splitlines()[1:])
    return any(map(has_image_suffix, re.split(f"[{_DELIMITERS}]", later_lines)))


def _check_blank_groups(entries: Sequence[LabeledFile], path: Path) -> None:
    """Report blank group cells, which are what merged cells become in CSV and ODS files."""
    if names := [entry.file.name for entry in entries if not entry.group]:
        message = (
            f"{len(names):,} rows of {path} have no group: {format_items(names)}. If their cells "
            "were merged, fill them in, or save the table as .xlsx."
        )
        if path.suffix.lower() == ".ods":
            raise DataError(message)
        emit_warning(message)


def _canonicalize_cell(cell: str) -> str:
    """Map equivalent spellings to one form: P1 and p1, or 1,000 and 01000.0."""
    text = " ".join(unicodedata.normalize("NFKC", cell).casefold().split())
    if match := _INTEGER_PATTERN.fullmatch(text):
        return re.sub(r"\D", "", match[1]).lstrip("0") or "0"
    return text


def _find_table(path: Path) -> tuple[Row, list[tuple[int, Row]]]:
    """Return the header, and the rows below it with their one-based row numbers."""
    first_rows, syntax_errors = [], []
    for grid in (
        _read_sheets(path) if path.suffix.lower() in WORKBOOK_SUFFIXES else _read_text(path)
    ):
        rows, number = [], 0
        try:
            for number, cells in enumerate(grid, start=1):
                if any(row := [_format_cell(cell) for cell in cells]):
                    rows.append((number, row))
        except csv.Error as error:  # Another delimiter may parse.
            syntax_errors.append((number + 1, str(error)))
            continue
        for index, (_, header) in enumerate(rows[:_MAX_TITLE_ROWS]):
            if _match_headings(header, "file") and _match_headings(header, "class"):
                return header, [(number, row) for number, row in rows[index + 1 :] if row != header]
        if rows and all(len(row) == 2 and has_image_suffix(row[0]) for _, row in rows):
            return ["file", "class"], rows
        first_rows += [row for _, row in rows[:1]]
    if syntax_errors:
        number, cause = max(syntax_errors)
        raise DataError(f"Cannot parse the table {path}. Row {number} has a stray quote: {cause}.")
    actual = (
        f"Its first row is: {format_items(max(first_rows, key=len))}"
        if first_rows
        else "It is empty"
    )
    raise DataError(f"The table {path} needs columns headed 'file' and 'class'. {actual}.")


def _read_text(path: Path) -> Iterator[Grid]:
    """Yield the rows of a text file once for each delimiter."""
    from bs4 import UnicodeDammit

    decoded = UnicodeDammit(path.read_bytes(), user_encodings=["utf-8", "windows-1252"])
    if not (encoding := decoded.original_encoding or "utf-8").startswith("utf"):
        emit_warning(f"{path} is read as {encoding}. If names look wrong, save it as CSV UTF-8.")
    for delimiter in _DELIMITERS:
        lines = io.StringIO(decoded.unicode_markup, newline="")
        yield csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True)


def _read_sheets(path: Path) -> Iterator[Grid]:
    """Yield the rows of each visible sheet, with a merged cell's value in each of its rows."""
    import python_calamine as calamine

    has_merged_ranges = path.suffix.lower() != ".ods"  # Calamine cannot read them from ODS.
    try:
        workbook = calamine.load_workbook(io.BytesIO(path.read_bytes()))
        for metadata in workbook.sheets_metadata:
            if metadata.visible != calamine.SheetVisibleEnum.Visible:
                continue
            sheet = workbook.get_sheet_by_name(metadata.name, load_merged_cells=has_merged_ranges)
            rows: list[list[Any]] = sheet.to_python(skip_empty_area=False, preserve_errors=True)
            for (top, left), (bottom, _) in sheet.merged_cell_ranges if has_merged_ranges else ():
                for row in rows[top + 1 : bottom + 1]:
                    row[left : left + 1] = rows[top][left : left + 1]
            yield (
                [cell.value if isinstance(cell, calamine.CellError) else cell for cell in row]
                for row in rows
            )
    except calamine.CalamineError as error:
        cause = summarize_error(error).rstrip(".")
        raise DataError(f"Cannot read the table {path}: {cause}. Save it as CSV UTF-8.") from error


def _format_cell(cell: Any) -> str:
    """Return the text that a spreadsheet displays, without escapes such as '007 or ="007"."""
    if isinstance(cell, bool):
        return str(cell).upper()
    text = str(int(cell) if isinstance(cell, float) and cell.is_integer() else cell)
    text = (
        normalize_name(text.replace("\N{NO-BREAK SPACE}", " ")).strip("\ufeff\u200b\x1a\0").strip()
    )
    return re.sub(r"""^(?:'|="(.*)"$)""", r"\1", text)


def _match_headings(header: Row, key: str) -> list[int]:
    """Return the indices of the cells in `header` that match the best tier of `_HEADINGS[key]`."""
    words = [re.sub(r"[\W_]", "", cell.lower()) for cell in header]
    for tier in _HEADINGS[key]:
        if indices := [index for index, word in enumerate(words) if word in tier.split()]:
            return indices
    return []


def _find_columns(header: Row, path: Path) -> dict[str, int]:
    matches = {key: _match_headings(header, key) for key in _HEADINGS}
    for key, indices in matches.items():
        if len(indices) > 1:
            raise DataError(
                f"Cannot determine which column of {path} is the {key}: "
                f"{' or '.join(repr(header[index]) for index in indices)}. Rename one to {key!r}."
            )
    return {key: indices[0] for key, indices in matches.items() if indices}


def _warn_about_similar_labels(entries: Iterable[LabeledFile], path: Path) -> None:
    spellings = defaultdict(list)
    for label in sorted({entry.label for entry in entries}):
        spellings[_canonicalize_cell(label)].append(repr(label))
    if similar := [" and ".join(labels) for labels in spellings.values() if len(labels) > 1]:
        emit_warning(f"{path} may spell one class in two ways: {format_items(similar, '; ')}.")


class _FileResolver:
    """Resolves the file names in a table, at any depth in the table's directory."""

    def __init__(self, directory: Path) -> None:
        self.directory = directory

    def find_file(self, name: str) -> Path:
        name = name.replace("\\", "/")
        if os.path.isfile(self.directory / name):
            return self.directory / name
        matches = self._files_by_tail.get(name.removeprefix("./").casefold(), [])
        if not matches:
            raise ValueError(f"there is no image {name} in or below {self.directory.resolve()}")
        if len(matches) > 1:
            raise ValueError(f"{name} could be any of {format_items(matches)}")
        return matches[0]

    @cached_property
    def _files_by_tail(self) -> dict[str, list[Path]]:
        """The files under each case-folded trailing subpath, with and without its suffix."""
        index = defaultdict(list)
        for file in walk_images(self.directory):
            parts = (
                normalize_name(file.relative_to(self.directory).as_posix()).casefold().split("/")
            )
            for tail in ("/".join(parts[start:]) for start in range(len(parts))):
                index[tail].append(file)
                index[os.path.splitext(tail)[0]].append(file)
        return index
