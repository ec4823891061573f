"""A paired comparison of models, on the images that none of them trained on."""

import functools
import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from coshkeras.data import DataError, Split
from coshkeras.evaluation.report import Report
from coshkeras.inference.predictor import Model, Predictor, as_predictor
from coshkeras.utils.io import PathLike
from coshkeras.utils.validation import InvalidArgumentError


def compare_models(models: Mapping[str, Model], source: PathLike) -> list[dict[str, Any]]:
    """Score models on the same images, and test each one's difference from the most accurate.

    The images are those that `evaluate` would score for every model, that trained none of them,
    and whose class they all have. Each model reads them at its own size.

    Args:
        models: Two or more models or opened exports, by name.
        source: As for `coshkeras.data.load_dataset`.

    Returns:
        A row for each model, most accurate first: `model`, `images`, `accuracy`,
        `accuracy_interval`, `macro_f1`, and `difference` and `p_value` against the first row. The
        p-values are multiplied by the number of pairs of models (Bonferroni's correction).

    Raises:
        DataError: If there is no such image.
    """
    if len(models) < 2:
        raise InvalidArgumentError("models", "must name at least two models", list(models))
    predictors = {name: as_predictor(model) for name, model in models.items()}
    splits = {name: _load_unseen_split(predictor, source) for name, predictor in predictors.items()}
    image_names = {name: np.asarray(split.names) for name, split in splits.items()}
    common_names = functools.reduce(np.intersect1d, image_names.values())
    if not len(common_names):
        counts = {name: len(split) for name, split in splits.items()}
        raise DataError(
            f"No image of {source} is held out from every model. Train them with one seed and "
            f"without folds, or compare them on other data. Received: held-out counts={counts}"
        )
    rows, is_correct, group_ids = [], {}, None
    for name, predictor in predictors.items():
        indices = np.intersect1d(image_names[name], common_names, return_indices=True)[1]
        split = splits[name].take(indices)
        # Groups known to any model apply to all, so the coarsest grouping is kept.
        if group_ids is None or len(set(split.units())) < len(set(group_ids)):
            group_ids = split.units()
        probabilities = predictor.predict_split(split)
        is_correct[name] = probabilities.argmax(axis=1) == split.labels
        report = Report.of(split.labels, probabilities, predictor.class_names, groups=split.units())
        fields = "images", "accuracy", "accuracy_interval", "macro_f1"
        rows.append({"model": name, **{field: getattr(report, field) for field in fields}})
    best, *others = sorted(rows, key=lambda row: -row["accuracy"])
    best |= {"difference": None, "p_value": None}
    for row in others:
        p_value = compute_paired_p_value(
            is_correct[best["model"]], is_correct[row["model"]], group_ids
        )
        row["difference"] = row["accuracy"] - best["accuracy"]
        row["p_value"] = min(1.0, p_value * math.comb(len(models), 2))
    return [best, *others]


def compute_paired_p_value(first: np.ndarray, second: np.ndarray, group_ids: Any) -> float:
    """Return the two-sided p-value for equal means of two paired boolean arrays.

    This is an exact permutation test that swaps the two arrays within whole groups. If each group
    is one image, it is McNemar's exact test.
    """
    differences = np.bincount(group_ids, first.astype(int) - second).round().astype(int)
    # Element k is the probability that the groups that favour `first` do so by k images in total.
    distribution = np.ones(1)
    for size in abs(differences[differences != 0]):
        distribution = (np.pad(distribution, (0, size)) + np.pad(distribution, (size, 0))) / 2
    smaller_total = min(differences.clip(0).sum(), (-differences).clip(0).sum())
    return min(1.0, 2 * float(distribution[: smaller_total + 1].sum()))


def _load_unseen_split(predictor: Predictor, source: PathLike) -> Split:
    split, _ = predictor.load_test_split(source, unknown=True)
    mask = split.labels < len(predictor.class_names)
    if provenance := predictor.metadata.provenance:
        mask &= provenance.was_held_out(split.digests) | ~provenance.was_seen(split.digests)
    return split.take(mask)
