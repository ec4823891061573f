"""Scoring any model on labelled images."""

import shutil
import tempfile
from dataclasses import asdict
from pathlib import Path

from coshkeras.data import Split
from coshkeras.evaluation.rendering import Record, write_html_report
from coshkeras.evaluation.report import Predictions, Report
from coshkeras.inference.predictor import Model, as_predictor, validate_images
from coshkeras.runs.directory import METRICS_FILE, PREDICTION_FILES, REPORT_FILE, RunDirectory
from coshkeras.utils.io import DirectoryInUseError, PathLike
from coshkeras.utils.outputs import check_replaceable, record_outputs
from coshkeras.utils.validation import InvalidArgumentError
from coshkeras.zoo.metadata import ModelMetadata, get_metadata

_OUTPUT_FILES = (*PREDICTION_FILES, REPORT_FILE)


def collect_predictions(model: Model, split: Split) -> Predictions:
    """Run `model` and its out-of-distribution detector, if it has one, on `split`."""
    images = validate_images(split.images)
    predictor = as_predictor(model, images.shape[1:])
    names, scores = predictor.class_names, predictor.compute_ood_scores(images)
    if split.labels.max() >= len(names) and scores is None and not predictor.metadata.provenance:
        requirement = f"must be below the model's class count of {len(names)}"
        raise InvalidArgumentError("split.labels", requirement, int(split.labels.max()))
    return Predictions(
        split, predictor.predict_split(split), names, scores, predictor.metadata.calibration
    )


def evaluate(
    model: Model, split: Split, *, out: PathLike | None = None, record: Record | None = None
) -> Report:
    """Score a model on labelled images.

    Args:
        model: As for `predict`.
        split: Images whose labels index the model's classes. For a model from `train`, a higher
            label is a class that the model lacks, and should flag as out of distribution.
        out: An output directory for predictions.csv, mistakes.png and report.html.
        record: The record of the model's run, which adds its settings and curves to the report.

    Raises:
        FileExistsError: If `out` holds a run, or a user's file with one of those names.
    """
    if out is None:
        return collect_predictions(model, split).compute_report()
    directory = Path(out)
    if RunDirectory(directory).contains_any(METRICS_FILE):
        raise DirectoryInUseError(
            f"{out} holds a run, with its own predictions. Choose another directory."
        )
    check_replaceable(directory, _OUTPUT_FILES)
    predictions, metadata = collect_predictions(model, split), get_metadata(model)
    report, record = predictions.compute_report(), record or {}
    from coshkeras import plots  # Matplotlib is slow to import.

    with record_outputs(directory, _OUTPUT_FILES), tempfile.TemporaryDirectory() as name:
        figure_directory = Path(name)
        predictions.write_files(directory)
        shutil.copy(directory / "mistakes.png", figure_directory)
        if record.get("history"):
            plots.save(plots.learning_curves(record["history"]), figure_directory / "curves.png")
        if len(report.confusion or ()) > 1:
            figure = plots.confusion_matrix(report.confusion, predictions.class_names)
            plots.save(figure, figure_directory / "confusion.png")
        scores = {get_accuracy_title(metadata, split): asdict(report)}
        # The model's own threshold is among its settings, and may differ from the run's.
        record = {**record, "threshold": None}
        write_html_report(directory, metadata, scores, record, figure_directory)
    return report


def get_accuracy_title(metadata: ModelMetadata, split: Split) -> str:
    """Return "Training accuracy" if every image of `split` trained the model, else "Accuracy"."""
    is_seen = metadata.provenance and metadata.provenance.was_seen(split.digests).all()
    return "Training accuracy" if is_seen else "Accuracy"
