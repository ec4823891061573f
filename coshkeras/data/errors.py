"""The error and the warning for problems in a user's data."""

import warnings
from collections.abc import Sequence

from coshkeras.utils.validation import InvalidArgumentError

_MAX_LISTED_ITEMS = 10


class DataError(ValueError):
    """The data cannot be used. The message names the file or the cause."""


class DataArgumentError(InvalidArgumentError, DataError):
    """An argument is invalid for this data."""


class DataWarning(UserWarning):
    """The data can be used, but has a property that affects the result."""


def emit_warning(message: str) -> None:
    warnings.warn(message, DataWarning, stacklevel=2)


def format_items(items: Sequence[object], separator: str = ", ") -> str:
    """Join the first ten items, followed by the count of the remaining ones."""
    remaining_count = len(items) - _MAX_LISTED_ITEMS
    suffix = [f"and {remaining_count:,} more"] if remaining_count > 0 else []
    return separator.join([*map(str, items[:_MAX_LISTED_ITEMS]), *suffix])
