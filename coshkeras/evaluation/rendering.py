"""Scores and settings as text, for the terminal and for report.html. It imports nothing slow."""

import base64
import json
from collections.abc import Iterable, Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any

from coshkeras.data.errors import emit_warning, format_items
from coshkeras.runs.directory import (
    METRICS_FILE,
    MODEL_FILE,
    REPORT_FILE,
    find_run_directory,
    find_run_record,
    hold_lock,
)
from coshkeras.utils.io import write_atomically, write_json
from coshkeras.utils.outputs import list_output_files, read_json_object, record_outputs
from coshkeras.utils.text import escape_control_characters
from coshkeras.zoo.metadata import ModelMetadata

type Record = Mapping[str, Any]

_MIN_CLASS_IMAGES = 10  # With fewer, even a recall of 1 has a 95% interval that reaches below 0.72.
_FIGURE_TITLES = {
    "curves.png": "Learning curves",
    "confusion.png": "Confusion matrix",
    "mistakes.png": "Most confident errors",
}


def describe_scores(title: str, scores: Record) -> list[str]:
    """Return sentences about the fields of a `Report`, with `title` naming its accuracy."""
    lines = []
    if scores["images"] and len(scores["per_class"]) == 1:  # A detector has no accuracy.
        lines = [f"Scored {scores['images']:,} images of the model's class."]
    elif scores["images"]:
        lines = _describe_metrics(title, scores)
    if scores["unfamiliar"] is not None:
        lines += [f"Flagged as out of distribution: {scores['unfamiliar']:.1%} of these images."]
    if unknown := scores["unknown"]:
        rate = unknown["unfamiliar"]
        outcome = (
            "none is scored" if rate is None else f"{rate:.1%} are flagged as out of distribution"
        )
        lines += [f"Of {unknown['images']:,} images of classes that the model lacks, {outcome}."]
        if "auc" in unknown:
            lines += [f"The detector separates them with an AUC of {unknown['auc']:.4f}."]
    return lines


def _describe_metrics(title: str, scores: Record) -> list[str]:
    (low, high), weakest = scores["accuracy_interval"], scores["weakest_class"]
    counts = {row["class"]: row["images"] for row in scores["per_class"]}
    untested = scores["untested_classes"]
    rare = [f"{name} ({count})" for name, count in counts.items() if 0 < count < _MIN_CLASS_IMAGES]
    scope = f" of only {len(counts) - len(untested)} of {len(counts)} classes" if untested else ""
    auc = "undefined" if scores["auc"] is None else f"{scores['auc']:.4f}"
    return [
        f"{title} {scores['accuracy']:.4f} on {scores['images']:,} images{scope}, with a 95% "
        f"interval of {low:.3f} to {high:.3f}.",
        *([f"Not tested, with no images here: {format_items(untested)}."] if untested else []),
        *([f"Too few images for a reliable recall: {format_items(rare)}."] if rare else []),
        f"Always predicting the majority class scores {scores['commonest_class_share']:.4f}.",
        f"The lowest recall is {weakest['recall']:.4f}, for {weakest['class']}.",
        f"The macro F1 is {scores['macro_f1']:.4f}, the AUC {auc} and the calibration error "
        f"{scores['calibration_error']:.3f}.",
    ]


def describe_threshold(threshold: Record) -> list[str]:
    """Return sentences about the `threshold` entry of a run's record."""
    low, high = threshold["recall_interval"]
    return [
        f"For a target recall of {threshold['recall']:g}, the model predicts {threshold['class']} "
        f"from a probability of {threshold['probability']:.3g}.",
        f"The {threshold['images']:,} images of that class that set this threshold support a "
        f"recall of {low:.3f} to {high:.3f} (95% interval).",
    ]


def tabulate_thresholds(points: Iterable[Record]) -> list[dict[str, Any]]:
    """Return a report's `trade_off` as table rows. Thresholds are text, which keeps every digit."""
    return [
        {
            "threshold": str(point["threshold"]),
            "recall": point["recall"],
            "false positive rate": point["false_alarms"],
        }
        for point in points
    ]


def format_cell(value: Any) -> str:
    if isinstance(value, float):
        return f"{value:.4f}" if value == 0 or abs(value) >= 0.001 else f"{value:.1e}"
    return "-" if value is None else escape_control_characters(value)


def get_run_scores(record: Record) -> dict[str, Record]:
    """Return the cross-validated and test scores in a run's record, by their accuracy's title."""
    test = {key.removeprefix("test_"): record[key] for key in record if key.startswith("test_")}
    test |= {key: record[key] for key in ("per_class", "confusion")}
    folds = record.get("cross_validation")
    scores: dict[str, Record] = {"Cross-validated accuracy": folds} if folds else {}
    return scores if folds == test else scores | {"Test accuracy": test}


def list_settings(metadata: ModelMetadata, record: Record) -> dict[str, Any]:
    """Return a model's settings by name, with its training settings if `record` is its run's."""
    data, weights = record.get("data", {}), metadata.starting_weights
    calibration = asdict(metadata.calibration) if metadata.calibration else {}
    settings = {
        "model": metadata.builder,
        "starting weights": weights and weights.name,
        "input shape": "x".join(str(size or "any") for size in metadata.preprocessing.shape),
        "parameters": record.get("parameters"),
        "data": record.get("source"),
        "training images": data.get("train_images"),
        "validation images": data.get("validation_images"),
        "groups": metadata.provenance and metadata.provenance.groups,
        **{key: record.get(key) for key in ("seed", "folds")},
        **{f"model.{key}": value for key, value in metadata.arguments.items()},
        **{f"recipe.{key}": value for key, value in record.get("recipe", {}).items()},
        **{f"calibration.{key}": value for key, value in calibration.items()},
    }
    provided = {name: value for name, value in settings.items() if value is not None}
    return dict(json.loads(json.dumps(provided, default=repr)))  # As an export stores them.


def write_html_report(
    directory: Path,
    metadata: ModelMetadata,
    scores: Mapping[str, Record],
    record: Record,
    figure_directory: Path,
) -> None:
    """Write a self-contained report.html.

    Args:
        directory: The output directory.
        metadata: The model's.
        scores: The fields of one or more reports, by their accuracy's title.
        record: The contents of the run's metrics.json, or an empty mapping.
        figure_directory: The directory of the plots to embed.
    """
    import jinja2

    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("coshkeras", "evaluation"),
        autoescape=True,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters["cell"] = format_cell
    page = environment.get_template("report.html.jinja").render(
        scores=scores,
        record=record,
        metadata=metadata,
        settings=list_settings(metadata, record),
        figures={
            title: base64.b64encode(path.read_bytes()).decode()
            for name, title in _FIGURE_TITLES.items()
            if (path := figure_directory / name).is_file()
        },
        describe_scores=describe_scores,
        describe_threshold=describe_threshold,
        tabulate_thresholds=tabulate_thresholds,
    )
    with write_atomically(directory / REPORT_FILE) as temporary_path:
        temporary_path.write_text(page, encoding="utf-8")


def add_export_to_report(source: Path, metadata: ModelMetadata, path: Path, entry: Record) -> None:
    """Add an export's measurements to its run's record and report.html, if it has those.

    Args:
        source: The run directory or model file that was exported.
        metadata: The model's.
        path: The export.
        entry: Its `format`, and the fields of its `ExportReport`.
    """
    directory = find_run_directory(source)
    is_run_model = source in (directory, directory / MODEL_FILE)
    if not (
        is_run_model
        and find_run_record(source, metadata)
        and REPORT_FILE in list_output_files(directory)
    ):
        return
    try:
        with hold_lock(directory), record_outputs(directory, (METRICS_FILE, REPORT_FILE)):
            record = read_json_object(directory / METRICS_FILE)
            record.setdefault("exports", {})[str(path.resolve())] = entry
            write_json(directory / METRICS_FILE, record)
            write_html_report(directory, metadata, get_run_scores(record), record, directory)
    except OSError as error:  # The export itself has succeeded.
        emit_warning(f"The export was not added to {directory / REPORT_FILE}. {error}")
