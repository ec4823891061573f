"""Everything that the command prints: tables, summaries, warnings and errors."""

import json
import logging
import os
import sys
import warnings
from argparse import Namespace
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from tabulate import tabulate

from coshkeras.data import DataWarning
from coshkeras.data.errors import format_items
from coshkeras.utils.text import Rows, encode_csv, escape_control_characters
from coshkeras.utils.validation import InvalidArgumentError

_MIN_CLASS_IMAGES = 10  # With fewer, even a recall of 1 has a 95% interval that reaches below 0.72.
# Library parameters whose option has another name.
_OPTION_NAMES = {"shift": "augment", "calibration_images": "data", "source": "data"}
# The backends raise no common exception type for a failed allocation.
_OUT_OF_MEMORY_MESSAGES = (
    "RESOURCE_EXHAUSTED",
    "OOM when allocating",
    "can't allocate memory",
    "out of memory",
)


def print_table(rows: Rows) -> None:
    cells = [[_format_cell(value) for value in row.values()] for row in rows]
    alignments = ["left" if isinstance(value, str) else "right" for value in rows[0].values()]
    print(tabulate(cells, list(rows[0]), disable_numparse=True, colalign=alignments))


def print_json(value: Any) -> None:
    print(json.dumps(value, indent=1))


def print_csv(rows: Rows) -> None:
    sys.stdout.flush()
    sys.stdout.buffer.write(encode_csv(rows))


def print_line(text: str) -> None:
    """Print a line that contains a class name or a path."""
    print(escape_control_characters(text))


def print_summary(title: str, report: Mapping[str, Any]) -> None:
    """Print the fields of a `coshkeras.training.Report`, with `title` naming its accuracy."""
    if report["images"]:
        _print_metrics(title, report)
    if report["unfamiliar"] is not None:
        print(f"Flagged as out of distribution: {report['unfamiliar']:.1%} of these images.")
    if unknown := report["unknown"]:
        rate = unknown["unfamiliar"]
        outcome = (
            "none is scored" if rate is None else f"{rate:.1%} are flagged as out of distribution"
        )
        print(f"Of {unknown['images']:,} images of classes that the model lacks, {outcome}.")
    if points := report["trade_off"]:
        print()
        print_line(f"Other thresholds for {points[0]['class']}:")
        print_table(
            [
                {"recall": point["recall"], "false positive rate": point["false_alarms"]}
                for point in points
            ]
        )


def _print_metrics(title: str, report: Mapping[str, Any]) -> None:
    (low, high), weakest = report["accuracy_interval"], report["weakest_class"]
    counts = {row["class"]: row["images"] for row in report["per_class"]}
    untested = report["untested_classes"]
    scope = f" of only {len(counts) - len(untested)} of {len(counts)} classes" if untested else ""
    auc = "undefined" if report["auc"] is None else f"{report['auc']:.4f}"
    print(
        f"{title} {report['accuracy']:.4f} on {report['images']:,} images{scope}, with a 95% "
        f"interval of {low:.3f} to {high:.3f}."
    )
    if untested:
        print_line(f"Not tested, with no images here: {format_items(untested)}.")
    if rare := [f"{name} ({n})" for name, n in counts.items() if 0 < n < _MIN_CLASS_IMAGES]:
        print_line(f"Too few images for a reliable recall: {format_items(rare)}.")
    print(f"Always predicting the majority class scores {report['commonest_class_share']:.4f}.")
    print_line(f"The lowest recall is {weakest['recall']:.4f}, for {weakest['class']}.")
    print(
        f"The macro F1 is {report['macro_f1']:.4f}, the AUC {auc} and the calibration error "
        f"{report['calibration_error']:.3f}."
    )


def format_error(error: Exception, options: Namespace) -> str | None:
    """Return the message for an error in the user's input, or `None` for an internal error."""
    message = str(error)
    if isinstance(error, MemoryError) or any(text in message for text in _OUT_OF_MEMORY_MESSAGES):
        return "There is not enough memory for a model, image or batch of this size."
    if isinstance(error, InvalidArgumentError) and (flag := _find_flag(error.parameter, options)):
        message = f"{flag} {error.requirement}. Received: {error.value!r}"
    is_input_error = isinstance(error, ValueError | OSError | ImportError)
    return _escape_message(message) if is_input_error else None


@contextmanager
def report_data_warnings() -> Iterator[None]:
    """Print each `DataWarning` without Python's file name and line number."""
    show_default = warnings.showwarning

    def show_warning(message: Any, category: type[Warning], *args: Any, **kwargs: Any) -> None:
        if category is DataWarning:
            print(f"Warning: {_escape_message(str(message))}", file=sys.stderr)
        else:
            show_default(message, category, *args, **kwargs)

    with warnings.catch_warnings(action="default", category=DataWarning):
        warnings.showwarning = show_warning
        yield


@contextmanager
def suppress_startup_logs() -> Iterator[None]:
    """Discard what TensorFlow's C++ code writes to stderr on import, whatever its log level."""
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    with open(os.devnull, "w") as null_device, open(os.dup(2), "w") as original_stderr:
        os.dup2(null_device.fileno(), 2)
        try:
            yield
        finally:
            os.dup2(original_stderr.fileno(), 2)
    logging.getLogger("tensorflow").setLevel(logging.ERROR)  # It logs each trial as a retrace.


def _find_flag(parameter: str, options: Namespace) -> str | None:
    """Return the flag that sets a library parameter, if the command has one."""
    if any(item.startswith(f"{parameter}=") for item in vars(options).get("set", ())):
        return f"--set {parameter}"
    name = _OPTION_NAMES.get(parameter, parameter)
    return f"--{name.replace('_', '-')}" if name in options else None


def _format_cell(value: Any) -> str:
    if isinstance(value, float):
        return f"{value:.4f}" if value == 0 or abs(value) >= 0.001 else f"{value:.1e}"
    return "-" if value is None else escape_control_characters(value)


def _escape_message(message: str) -> str:
    """Escape control characters, except the line breaks of an indented list."""
    return "\n  ".join(map(escape_control_characters, message.split("\n  ")))
