"""`coshkeras evaluate`: score a model on labelled images."""

from argparse import Namespace
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

from coshkeras.cli.output import print_json, print_summary, print_table, suppress_startup_logs
from coshkeras.data.readers.columns import ColumnOptions
from coshkeras.data.readers.source import select_columns
from coshkeras.evaluation.evaluate import evaluate, get_accuracy_title
from coshkeras.export.footprint import estimate_footprint
from coshkeras.export.formats import litert
from coshkeras.export.loading import Exported, load_predictor
from coshkeras.runs.directory import find_run_record


def run_command(options: Namespace) -> None:
    with suppress_startup_logs():
        predictor = load_predictor(options.model)
    columns = ColumnOptions(options.label_column, options.group_column, options.split_column)
    split, description = predictor.load_test_split(select_columns(options.data, columns))
    record = find_run_record(options.model, predictor.metadata)
    if options.out and isinstance(predictor, Exported):
        record["exports"] = {options.model: _measure_export(Path(options.model), predictor)}
    report = evaluate(predictor, split, out=options.out, record=record)
    if options.format == "json":
        print_json({"scored": description, **asdict(report)})
        return
    print(f"Scored {description}.")
    print_summary(get_accuracy_title(predictor.metadata, split), asdict(report))
    if report.per_class and len(report.per_class) > 1:
        print()
        print_table(report.per_class)


def _measure_export(path: Path, exported: Exported) -> dict[str, Any]:
    """Return the file's size, with its flash and arena if it is for TFLite Micro."""
    size = sum(file.stat().st_size for file in (path, *path.rglob("*")) if file.is_file())
    entry = {"format": f"{exported.description.dtype} input", "size_bytes": size}
    if exported.description.dtype == "int8":
        with suppress(ImportError):  # TFLite Micro's runtime is optional.
            entry |= estimate_footprint(litert.read_flatbuffer(path))._asdict()
    return entry
