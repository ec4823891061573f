"""`coshkeras predict`: classify image files."""

from argparse import Namespace
from pathlib import Path
from typing import Any

import numpy as np

from coshkeras.cli.output import print_csv, print_json, print_table, suppress_startup_logs
from coshkeras.data import find_images
from coshkeras.export.loading import load_predictor
from coshkeras.inference.attribution import explain
from coshkeras.inference.predictor import Predictor
from coshkeras.utils.outputs import record_outputs
from coshkeras.utils.validation import InvalidArgumentError


def run_command(options: Namespace) -> None:
    files = [file for path in options.paths for file in find_images(path)]
    if not files:
        raise ValueError(f"There are no images in {', '.join(options.paths)}.")
    with suppress_startup_logs():
        predictor = load_predictor(options.model)
    images = predictor.read_images(files)
    rows = [
        {"file": str(file), **_rank_classes(probabilities, predictor.class_names, options.top)}
        for file, probabilities in zip(files, predictor.probabilities(images), strict=True)
    ]
    if len(predictor.class_names) == 1:  # Only the detector's columns are informative.
        rows = [{"file": str(file)} for file in files]
    if predictor.detector and (scores := predictor.compute_ood_scores(images)) is not None:
        threshold = predictor.detector.get_threshold(options.false_positive_rate)
        for row, score in zip(rows, scores.tolist(), strict=True):
            row |= {"unfamiliar": score > threshold, "novelty": round(score, 4)}
    elif (rate := options.false_positive_rate) is not None:
        requirement = "needs a model with an out-of-distribution detector"
        raise InvalidArgumentError("false_positive_rate", requirement, rate)
    if options.explain:
        _plot_attributions(predictor, images, rows, Path(options.explain))
    {"table": print_table, "csv": print_csv, "json": print_json}[options.format](rows)


def _rank_classes(probabilities: np.ndarray, class_names: list[str], top: int) -> dict[str, Any]:
    """Return the columns class, confidence, class_2, confidence_2... of the `top` classes."""
    columns: dict[str, Any] = {}
    for rank, label in enumerate(np.argsort(-probabilities, kind="stable")[:top], start=1):
        suffix = "" if rank == 1 else f"_{rank}"
        columns[f"class{suffix}"] = class_names[label]
        columns[f"confidence{suffix}"] = round(float(probabilities[label]), 4)
    return columns


def _plot_attributions(
    predictor: Predictor, images: np.ndarray, rows: list[dict[str, Any]], directory: Path
) -> None:
    with suppress_startup_logs():
        from coshkeras import plots
    # The number keeps apart files of the same name from different directories.
    names = [
        f"{number:0{len(str(len(rows)))}}-{Path(row['file']).stem[:50]}-evidence.png"
        for number, row in enumerate(rows, start=1)
    ]
    with record_outputs(directory, names):
        for name, image, row in zip(names, images, rows, strict=True):
            title = f"{Path(row['file']).name}: {row['class']} ({row['confidence']:.2f})"
            plots.save(plots.evidence(image, explain(predictor, image), title), directory / name)
