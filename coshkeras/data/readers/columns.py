"""Selection of a table's class, split and group columns, from their headings and their cells."""

import re
import unicodedata
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from decimal import Decimal
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from coshkeras.data.errors import DataArgumentError, DataError, emit_warning
from coshkeras.data.readers.raw import SPLIT_NAMES, parse_split_name, split_words

# Conventional headings, in tiers of decreasing priority. Any other is judged by its cells.
_HEADINGS = {
    "file": (
        "file",
        "filename filepath path imagepath imagefile imagename image img photo",
        "imageid id name",
    ),
    "label": ("class", "label classname labelname category target"),
    "split": ("split", "set subset partition"),
    "group": ("group", "groupid patient patientid subject subjectid"),
}
_BOOLEANS = {
    **dict.fromkeys(("1", "true", "yes"), True),
    **dict.fromkeys(("0", "false", "no"), False),
}
_BOOLEAN_SPLITS = SPLIT_NAMES | dict.fromkeys(("holdout", "held", "heldout", "eval"), "test")
_INTEGER_PATTERN = re.compile(r"([1-9]\d{0,2}(?:[,. ']\d{3})+|\d+)(?:[.,]00?)?")
_MIN_GROUP_COUNT = 5


class ColumnOptions(NamedTuple):
    """The headings that the caller selected. Those from a model's record are not `is_required`."""

    label: str | None = None
    group: str | None = None
    split: str | None = None
    is_required: bool = True


@dataclass(frozen=True, eq=False)
class Column:
    heading: str
    cells: list[str]

    @cached_property
    def keys(self) -> list[str]:
        """The cells in canonical form."""
        keys = {cell: canonicalize_cell(cell) for cell in set(self.cells)}
        return [keys[cell] for cell in self.cells]

    @cached_property
    def counts(self) -> Counter[str]:
        return Counter(filter(None, self.keys))

    @property
    def is_boolean(self) -> bool:
        return bool(self.counts) and self.counts.keys() <= _BOOLEANS.keys()

    @property
    def has_id_heading(self) -> bool:
        return split_words(self.heading)[-1:] in (["id"], ["uid"], ["uuid"])

    def maps_uniquely_to(self, values: Sequence[str]) -> bool:
        """Return whether rows with the same cell always have the same entry of `values`."""
        pairs = {pair for pair in zip(self.keys, values, strict=True) if pair[0]}
        return len(pairs) == len(self.counts)


def canonicalize_cell(cell: str) -> str:
    """Map equivalent spellings to one form: P1 and p1, or 1,000 and 01000.0."""
    text = " ".join(unicodedata.normalize("NFKC", cell).casefold().split())
    if re.fullmatch(r"\d(\.\d+)?e\+\d\d", text):  # A spreadsheet's display of a long number.
        return f"{Decimal(text).normalize():f}"
    if match := _INTEGER_PATTERN.fullmatch(text):
        return re.sub(r"\D", "", match[1]).lstrip("0") or "0"
    return text


def match_headings(columns: Sequence[Column], role: str) -> list[Column]:
    """Return the columns in the best tier of the conventional headings for `role`."""
    for tier in _HEADINGS[role]:
        if matches := [
            column for column in columns if _normalize_heading(column.heading) in tier.split()
        ]:
            return matches
    return []


def _normalize_heading(heading: str) -> str:
    return re.sub(r"[\W_]", "", heading.lower())


class ColumnSelector:
    """Assigns roles to the columns of the table at `path`. Each column gets at most one.

    Args:
        path: The table, for messages.
        columns: Every column but the file column.
        options: The caller's choices, which take priority.
        infers_roles: Whether cells can make a column the split or the group. Data formats 1 and 2
            use only headings.
    """

    def __init__(
        self, path: Path, columns: Sequence[Column], options: ColumnOptions, infers_roles: bool
    ) -> None:
        self.path, self.infers_roles = path, infers_roles
        self.requested: dict[str, Column] = {}
        for role in ("label", "group", "split"):
            if (heading := options._asdict()[role]) is None:
                continue
            if matches := [column for column in columns if column.heading == heading] or [
                column
                for column in columns
                if _normalize_heading(column.heading) == _normalize_heading(heading)
            ]:
                self.requested[role] = matches[0]
            elif options.is_required:
                requirement = f"must be a column of {path}: {_format_headings(columns)}"
                raise DataArgumentError(f"{role}_column", requirement, heading)
        self.remaining = [column for column in columns if column not in self.requested.values()]

    def select_split(self) -> Column | None:
        """Return a column whose cells are split names, converted from booleans if necessary."""
        candidates = match_headings(self.remaining, "split")
        if not candidates and self.infers_roles:
            candidates = list(filter(self._is_split, self.remaining))
        column = self._take_column("split", candidates)
        if not column or not column.is_boolean:
            return column
        flags = [_BOOLEANS.get(key) for key in column.keys]
        # If the heading does not name the split of the true rows, the larger one is for training.
        true_split = _parse_boolean_heading(column) or (
            "train" if 2 * flags.count(True) > len(flags) else "test"
        )
        names = {True: true_split, False: "test" if true_split == "train" else "train", None: ""}
        return Column(column.heading, [names[flag] for flag in flags])

    def _is_split(self, column: Column) -> bool:
        if _normalize_heading(column.heading) in ("class", "label"):
            return False
        if column.is_boolean:
            split_name = _parse_boolean_heading(column)
            # "valid" may describe the data, and "train" may be a class of a one-hot block.
            true_count = sum(count for key, count in column.counts.items() if _BOOLEANS[key])
            is_plausible = split_name == "train" or 4 * true_count <= 3 * len(column.cells)
            is_class = len(self.remaining) == 1 or column in self._find_one_hot_block()
            return bool(split_name) and is_plausible and not is_class
        names = {(parse_split_name(cell) or [None])[0] for cell in set(column.cells) if cell}
        return None not in names and "train" in names and len(names) > 1

    def select_group(self) -> Column | None:
        return self._take_column("group", match_headings(self.remaining, "group"))

    def select_label(self, directory_names: Sequence[str]) -> Column | None:
        """Return the class column, given the name of the directory of each row's file."""
        if candidates := match_headings(self.remaining, "label"):
            return self._take_column("label", candidates)
        if "label" in self.requested:
            return self.requested["label"]
        block = self._find_one_hot_block()
        candidates = [column for column in self.remaining if column.counts]
        if len(candidates) > 1 and not block:
            candidates = _narrow_label_candidates(candidates, directory_names)
            if len(candidates) > 1 and all(column.is_boolean for column in candidates):
                block = [column for column in self.remaining if column.is_boolean]
        if not block:
            return self._take_column("label", candidates)
        self.remaining = [column for column in self.remaining if column not in block]
        rows = zip(
            *(
                [column.heading * _BOOLEANS.get(key, False) for key in column.keys]
                for column in block
            ),
            strict=True,
        )
        return Column("", ["|".join(filter(None, row)) for row in rows])

    def _find_one_hot_block(self) -> list[Column]:
        """Return the boolean columns, if nearly every row is true in exactly one of them."""
        block = [column for column in self.remaining if column.is_boolean]
        rows = zip(*(column.keys for column in block), strict=True)
        sums = Counter(sum(_BOOLEANS.get(key, False) for key in row) for row in rows)
        return block if len(block) > 1 and sums[1] >= 0.9 * sums.total() else []

    def infer_group(self, labels: Sequence[str], has_split: bool) -> Column | None:
        """Return a repeated identifier to group by, and warn about columns that may be one."""
        identifiers, suspects = [], []
        for column in self.remaining if self.infers_roles else ():
            counts = column.counts
            if not 1 < len(counts) < counts.total():
                continue
            is_identifier = column.has_id_heading or all(
                re.fullmatch(r"[^\W\d][\w-]*\d", key) for key in counts
            )
            is_within_classes = column.maps_uniquely_to(labels)
            if is_within_classes and len(counts) <= len(set(labels)):  # It restates the class.
                continue
            if (
                is_identifier
                and len(counts) >= _MIN_GROUP_COUNT
                and 2 * max(counts.values()) <= len(labels)
            ):
                identifiers.append(column)
            elif is_identifier or (is_within_classes and len(counts) < 0.9 * counts.total()):
                suspects.append(column)
            elif counts.keys() == {"true", "false"} and not has_split:
                emit_warning(
                    f"The boolean column {column.heading!r} of {self.path} is ignored. If it is "
                    "the split, pass it as `split_column` (--split-column)."
                )
        group = min(identifiers, key=lambda column: len(column.counts), default=None)
        suspects += [
            column for column in identifiers if group and not column.maps_uniquely_to(group.keys)
        ]
        if group and not has_split:
            emit_warning(
                f"Images with the same {group.heading!r} in {self.path} are kept in one split. "
                "`group_column` (--group-column) selects another column."
            )
        if suspects and not has_split:
            emit_warning(
                f"Values of {_format_headings(suspects)} repeat in {self.path}, and may cross "
                "splits. To prevent that, pass one as `group_column` (--group-column)."
            )
        return group

    def _take_column(self, role: str, candidates: Sequence[Column]) -> Column | None:
        if role in self.requested:
            return self.requested[role]
        if len(candidates) > 1:
            raise DataError(
                f"Cannot determine which column of {self.path} is the {role}: "
                f"{_format_headings(candidates)}. Pass one as `{role}_column` (--{role}-column)."
            )
        self.remaining = [column for column in self.remaining if column not in candidates]
        return next(iter(candidates), None)


def _narrow_label_candidates(
    columns: Sequence[Column], directory_names: Sequence[str]
) -> list[Column]:
    """Discard the columns that cannot be the class, or that are less likely to be than another."""
    directory_keys = [canonicalize_cell(name) for name in directory_names]
    candidates = [
        column
        for column in columns
        if 1 < len(column.counts) < column.counts.total()
        and not any(re.fullmatch(r"-?\d*\.\d+", key) for key in column.counts)
    ]
    candidates = (
        [column for column in candidates if column.keys == directory_keys]
        or [
            column for column in candidates if {"class", "label"} & set(split_words(column.heading))
        ]
        or candidates
    )

    def is_superseded(column: Column, other: Column) -> bool:
        """Return whether `column` numbers the names in `other`, or identifies parts of them."""
        if len(column.counts) == len(other.counts):
            is_code = all(map(str.isdecimal, column.counts)) > all(map(str.isdecimal, other.counts))
            return is_code and column.maps_uniquely_to(other.keys)
        return column.has_id_heading and column.maps_uniquely_to(other.keys)

    return [
        column
        for column in candidates
        if not any(is_superseded(column, other) for other in candidates)
    ]


def _parse_boolean_heading(column: Column) -> str | None:
    words = split_words(column.heading)
    return next((_BOOLEAN_SPLITS[word] for word in words if word in _BOOLEAN_SPLITS), None)


def _format_headings(columns: Sequence[Column]) -> str:
    return ", ".join(repr(column.heading) for column in columns)
