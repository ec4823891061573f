"""Parsing of table files into grids of text cells, whatever their columns mean."""

import csv
import io
import json
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from coshkeras.data.errors import DataError, emit_warning
from coshkeras.data.readers.raw import normalize_name
from coshkeras.utils.io import summarize_error

DELIMITERS = ",;\t|"
_WORKBOOK_SUFFIXES = (".xlsx", ".xlsm", ".xls", ".ods")
_JSON_SUFFIXES = (".jsonl", ".ndjson", ".json", ".labels")  # The last is Edge Impulse's.
TABLE_SUFFIXES = (".csv", ".tsv", ".txt", ".parquet", *_WORKBOOK_SUFFIXES, *_JSON_SUFFIXES)
# A line of a `path label` list. A path with a suffix may contain spaces.
_LIST_LINE_PATTERN = re.compile(r"(.*?\.[A-Za-z]\w{1,3}|\S+)\s+(.*)")

type Row = list[str]


class Grid(NamedTuple):
    """One interpretation of a file as rows of cells.

    Attributes:
        rows: The non-empty rows, with their one-based row numbers.
        syntax_error: The row number and the cause, if parsing stopped after `rows`.
        embedded: The encoded images that the file contains, keyed by the text of their cells.
    """

    rows: list[tuple[int, Row]]
    syntax_error: tuple[int, str] | None = None
    embedded: Mapping[str, bytes] = {}


def read_grids(path: Path) -> Iterator[Grid]:
    """Yield a grid for each sheet or each delimiter, or the only grid of a file of records."""
    suffix = path.suffix.lower()
    try:
        if suffix in _WORKBOOK_SUFFIXES:
            yield from _read_sheets(path)
        elif suffix == ".parquet":
            yield _read_parquet(path)
        elif suffix in _JSON_SUFFIXES:
            yield _read_json(path)
        else:
            text = _decode_text(path)
            for delimiter in DELIMITERS:
                lines = io.StringIO(text, newline="")
                yield _build_grid(
                    csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True)
                )
            yield _build_grid(map(_split_list_line, text.splitlines()))
    except (OSError, ValueError) as error:
        raise DataError(
            f"Cannot read the table {path}: {summarize_error(error).rstrip('.')}."
        ) from error


def _decode_text(path: Path) -> str:
    from bs4 import UnicodeDammit

    decoded = UnicodeDammit(path.read_bytes(), user_encodings=["utf-8", "windows-1252"])
    if not (encoding := decoded.original_encoding or "utf-8").startswith("utf"):
        emit_warning(f"{path} is read as {encoding}. If names look wrong, save it as UTF-8.")
    return decoded.unicode_markup or ""


def _split_list_line(line: str) -> Sequence[str]:
    return match.groups() if (match := _LIST_LINE_PATTERN.fullmatch(line.strip())) else [line]


def _build_grid(cell_rows: Iterable[Sequence[Any]], first_number: int = 1) -> Grid:
    rows, number = [], 0
    try:
        for number, cells in enumerate(cell_rows, start=first_number):
            if any(row := [_format_cell(cell) for cell in cells]):
                rows.append((number, row))
    except csv.Error as error:
        return Grid(rows, (number + 1, str(error)))
    return Grid(rows)


def _format_cell(cell: Any) -> str:
    """Return the text that a spreadsheet displays, without escapes such as '007 or ="007"."""
    if cell is None or isinstance(cell, bool):
        return "" if cell is None else str(cell).upper()
    text = str(int(cell) if isinstance(cell, float) and cell.is_integer() else cell)
    text = normalize_name(text.replace("\N{NO-BREAK SPACE}", " ")).strip("\ufeff\u200b\x1a\0")
    return re.sub(r"""^(?:'|="(.*)"$)""", r"\1", text.strip())


def _read_sheets(path: Path) -> Iterator[Grid]:
    """Yield each visible sheet, with a merged cell's value in each of its rows."""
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
            yield _build_grid(
                [cell.value if isinstance(cell, calamine.CellError) else cell for cell in row]
                for row in rows
            )
    except calamine.CalamineError as error:
        raise ValueError(str(error)) from error


def _read_json(path: Path) -> Grid:
    """Read JSON Lines, an array of objects, or the `files` array of an Edge Impulse export."""
    text = _decode_text(path)
    if path.suffix.lower() in (".jsonl", ".ndjson"):
        records = []
        for number, line in enumerate(text.split("\n"), start=1):
            try:
                records.append(json.loads(line.strip() or "{}"))
            except json.JSONDecodeError as error:
                raise ValueError(f"line {number} is not JSON ({error.msg})") from error
    else:
        content = json.loads(text)
        records = content.get("files", []) if isinstance(content, dict) else content
    return _tabulate_records(records if isinstance(records, list) else [])


def _read_parquet(path: Path) -> Grid:
    """Read a Parquet file, with the embedded images and class names of a Hugging Face data set."""
    from pyarrow import parquet

    table = parquet.read_table(path, partitioning=None)
    info = json.loads((table.schema.metadata or {}).get(b"huggingface", "{}")).get("info", {})
    features, records, embedded = info.get("features", {}), table.to_pylist(), {}
    for row, record in enumerate(records):
        for key, value in record.items():
            if isinstance(value, dict) and "bytes" in value:
                value = record[key] = value["bytes"] or value.get("path")
            if isinstance(value, bytes):
                record[key] = name = normalize_name(f"{path.name}:{key}[{row}]")
                embedded[name] = value
            elif isinstance(value, int) and value >= 0 and "names" in features.get(key, ()):
                record[key] = features[key]["names"][value]
    return _tabulate_records(records)._replace(embedded=embedded)


def _tabulate_records(records: Sequence[Any]) -> Grid:
    """Convert objects to a header and one row each. The items of a list share a cell."""
    rows = []
    for record in records:
        values = defaultdict(list)
        for key, value in _flatten_value("", record):
            values[key].append(_format_cell(value))
        rows.append({key: "|".join(dict.fromkeys(cells)) for key, cells in values.items()})
    header = list(dict.fromkeys(key for row in rows for key in row))
    return _build_grid(
        [header, *([row.get(key) for key in header] for row in rows)], first_number=0
    )


def _flatten_value(key: str, value: Any) -> Iterator[tuple[str, Any]]:
    """Yield the scalars in `value` under dotted keys. A wrapper of one value adds no key."""
    if isinstance(value, list):
        for item in value:
            yield from _flatten_value(key, item)
    elif isinstance(value, dict):
        for name, item in value.items():
            is_wrapper = not key or name == key or (len(value) == 1 and name == "choices")
            yield from _flatten_value((key or name) if is_wrapper else f"{key}.{name}", item)
    else:
        yield key, value
