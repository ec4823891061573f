"""Escaping file and class names for a terminal and for a spreadsheet."""

import csv
import io
import re
import unicodedata
from collections.abc import Mapping, Sequence
from typing import Any

Rows = Sequence[Mapping[str, Any]]

# Strings that a spreadsheet would parse as a formula, a number, a date or a boolean.
_MONTH = r"(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*"
_PARSED_BY_SPREADSHEETS = re.compile(
    rf"\s*[=+\-@'].*|[\t\r].*|(?=.*\d)([\d\s.,:/%$€£()+\-e]|{_MONTH}|am|pm)+|true|false",
    re.IGNORECASE | re.DOTALL,
)


def escape_control_characters(value: Any) -> str:
    """Return `str(value)` with control characters escaped, so that no terminal executes them."""
    return "".join(
        ascii(char)[1:-1] if _is_control_character(char) else char for char in str(value)
    )


def _is_control_character(character: str) -> bool:
    # Zero-width joiners occur in ordinary words in several scripts.
    is_text = character in "\u200c\u200d" or unicodedata.category(character) == "Zs"
    return not (character.isprintable() or is_text)


def encode_csv(rows: Rows) -> bytes:
    """Encode `rows` as CSV in UTF-8, with the byte-order mark that Excel needs to detect it."""
    buffer = io.StringIO()
    writer = csv.writer(buffer)
    writer.writerow(rows[0])
    writer.writerows([map(_escape_cell, row.values()) for row in rows])
    return buffer.getvalue().encode("utf-8-sig")


def _escape_cell(value: Any) -> Any:
    if not isinstance(value, str):
        return value
    return "'" * bool(_PARSED_BY_SPREADSHEETS.fullmatch(value)) + escape_control_characters(value)
