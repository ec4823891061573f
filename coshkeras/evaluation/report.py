"""A model's predictions on labelled images, their metrics, and the files that show them."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from scipy import special
from sklearn import metrics

from coshkeras.data import Split
from coshkeras.runs.directory import PREDICTION_FILES
from coshkeras.utils.io import write_atomically
from coshkeras.utils.text import encode_csv
from coshkeras.zoo.metadata import Calibration

_CONFIDENCE_BIN_COUNT = 10
_TRADE_OFF_RECALLS = (0.5, 0.8, 0.9, 0.95, 1.0)
_MAX_PLOTTED_ERRORS = 24
_Z_95 = 1.959964
_PRIOR_GROUP_WEIGHT = 0.25  # Keeps the coverage near 95% from four groups up, in simulation.


@dataclass(frozen=True, kw_only=True)
class Report:
    """Metrics from 0 to 1, on the images of the model's classes.

    If there is no such image, the metrics are `None`.

    Attributes:
        images: The number of scored images.
        accuracy: The fraction that is classified correctly.
        accuracy_interval: Its 95% Wilson confidence interval, widened if the images are in groups
            or have duplicates.
        commonest_class_share: The accuracy of always predicting the majority class.
        weakest_class: The name and recall of the class with the lowest recall.
        untested_classes: The model's classes that have no images here. No metric covers them.
        macro_f1: The mean F1 score of the classes that have images.
        auc: The mean one-vs-rest ROC AUC of the classes; `None` with a single class.
        loss: The cross-entropy.
        calibration_error: The expected calibration error, in ten bins of confidence.
        trade_off: With two classes, points of the positive (by default, the minority) class's ROC
            curve: a `threshold` for `set_threshold`, and its `recall` and false positive rate
            (`false_alarms`).
        unfamiliar: The fraction flagged as out of distribution, if the model has a detector.
        unknown: The number of images of other classes and the fraction flagged, if there are any.
            Beside images of the model's classes, it also has the detector's `auc` between the two.
        per_class: Each class's name, precision, recall, F1 score and number of images. The recall
            and F1 score of an untested class are `None`.
        confusion: Counts, with a row for each true class and a column for each predicted one.
    """

    images: int = 0
    accuracy: float | None = None
    accuracy_interval: list[float] | None = None
    commonest_class_share: float | None = None
    weakest_class: dict[str, Any] | None = None
    untested_classes: list[str] | None = None
    macro_f1: float | None = None
    auc: float | None = None
    loss: float | None = None
    calibration_error: float | None = None
    trade_off: list[dict[str, Any]] | None = None
    unfamiliar: float | None = None
    unknown: dict[str, Any] | None = None
    per_class: list[dict[str, Any]] | None = None
    confusion: list[list[int]] | None = None

    @classmethod
    def of(
        cls,
        labels: np.ndarray,
        scores: np.ndarray,
        class_names: Sequence[str],
        *,
        groups: np.ndarray | None = None,
        calibration: Calibration | None = None,
    ) -> Report:
        """Compute the metrics of the (N, classes) probabilities `scores`.

        `groups` holds an ID for each image. Images that share one do not count as independent.
        `calibration` is the model's, if it has a decision threshold.
        """
        if not len(labels):
            return cls()
        predicted, classes = scores.argmax(axis=1), np.arange(len(class_names))
        present, counts = np.unique(labels, return_counts=True)
        aucs = [
            metrics.roc_auc_score(labels == label, scores[:, label])
            for label in present
            if len(present) > 1
        ]
        columns = metrics.precision_recall_fscore_support(
            labels, predicted, labels=classes, average=None, zero_division=0
        )
        keys = "class", "precision", "recall", "f1", "images"
        rows = zip(class_names, *(column.tolist() for column in columns), strict=True)
        per_class = [dict(zip(keys, row, strict=True)) for row in rows]
        for label in np.setdiff1d(classes, present):
            per_class[label] |= {"recall": None, "f1": None}
        tested = [per_class[label] for label in present]
        weakest = min(tested, key=lambda row: (row["recall"], row["images"]))
        is_correct = predicted == labels
        trade_off = None
        if len(class_names) == len(present) == 2:
            trade_off = _compute_roc_points(
                labels, scores, class_names, calibration or Calibration()
            )
        return cls(
            images=len(labels),
            accuracy=float(is_correct.mean()),
            accuracy_interval=compute_confidence_interval(is_correct, groups),
            commonest_class_share=float(counts.max() / len(labels)),
            weakest_class={key: weakest[key] for key in ("class", "recall")},
            untested_classes=[row["class"] for row in per_class if not row["images"]],
            macro_f1=float(np.mean([row["f1"] for row in tested])),
            auc=float(np.mean(aucs)) if aucs else None,
            loss=float(-np.log(scores[np.arange(len(labels)), labels].clip(1e-12)).mean()),
            calibration_error=_compute_calibration_error(scores.max(axis=1), is_correct),
            trade_off=trade_off,
            per_class=per_class,
            confusion=[
                np.bincount(predicted[labels == label], minlength=len(classes)).tolist()
                for label in classes
            ],
        )


def compute_confidence_interval(outcomes: np.ndarray, groups: np.ndarray | None) -> list[float]:
    """Return the 95% Wilson interval of the mean of boolean `outcomes`, correlated within `groups`.

    The sample size is divided by the design effect: the variance between groups, relative to that
    of independent outcomes. A few groups cannot rule out one that fails as a whole, so both
    variances include a prior group that is all true, and one that is all false.
    """
    _, indices, sizes = np.unique(
        np.arange(len(outcomes)) if groups is None else groups,
        return_inverse=True,
        return_counts=True,
    )
    mean, group_size = outcomes.mean(), sizes @ sizes / len(outcomes)
    prior = _PRIOR_GROUP_WEIGHT * group_size * (mean**2 + (1 - mean) ** 2)
    group_variance = (np.bincount(indices, outcomes - mean) ** 2).sum() + prior * group_size
    independent_variance = len(outcomes) * mean * (1 - mean) + prior
    count = len(outcomes) / np.clip(group_variance / independent_variance, 1, group_size)
    centre = count * mean + _Z_95**2 / 2
    radius = _Z_95 * np.sqrt(count * mean * (1 - mean) + _Z_95**2 / 4)
    return np.clip([centre - radius, centre + radius] / (count + _Z_95**2), 0, 1).tolist()


def get_minority_class(labels: np.ndarray) -> int:
    """Return the less frequent of the labels 0 and 1, or 1 for a tie."""
    return int((labels == 1).sum() <= (labels == 0).sum())


def _compute_calibration_error(confidences: np.ndarray, is_correct: np.ndarray) -> float:
    bins = np.minimum(confidences * _CONFIDENCE_BIN_COUNT, _CONFIDENCE_BIN_COUNT - 1).astype(int)
    return float(abs(np.bincount(bins, confidences - is_correct)).sum() / len(is_correct))


def _compute_roc_points(
    labels: np.ndarray,
    probabilities: np.ndarray,
    class_names: Sequence[str],
    calibration: Calibration,
) -> list[dict[str, Any]]:
    """Return points of the ROC curve, with thresholds on the probability before any logit bias."""
    name = calibration.positive_class or class_names[get_minority_class(labels)]
    positive_class = list(class_names).index(name)
    logits = np.log(probabilities.astype("float64").clip(1e-300)) - [0, calibration.logit_bias]
    scores = special.softmax(logits, axis=1)[:, positive_class]
    false_positive_rates, recalls, thresholds = metrics.roc_curve(
        labels == positive_class, scores, drop_intermediate=False
    )
    thresholds = np.append(thresholds, 0)
    return [
        {
            "class": name,
            "threshold": _round_midpoint(thresholds[index + 1], thresholds[index]),
            "recall": float(recalls[index]),
            "false_alarms": float(false_positive_rates[index]),
        }
        for index in np.unique(np.searchsorted(recalls, _TRADE_OFF_RECALLS))
    ]


def _round_midpoint(low: float, high: float) -> float:
    """Return the midpoint, with the fewest digits that keep it in the interval's middle half."""
    midpoint = (low + high) / 2
    candidates = (float(f"{midpoint:.{digits}g}") for digits in range(2, 18))
    return next(value for value in candidates if abs(value - midpoint) <= (high - low) / 4)


@dataclass(frozen=True, eq=False)
class Predictions:
    """A model's predictions for a split.

    Attributes:
        split: The images. A label of `len(class_names)` or more is a class that the model lacks.
        probabilities: (N, classes).
        class_names: The model's classes.
        ood_scores: Each image's out-of-distribution score, if the model has a detector.
        calibration: The model's, which `probabilities` already include.
    """

    split: Split
    probabilities: np.ndarray
    class_names: Sequence[str]
    ood_scores: np.ndarray | None = None
    calibration: Calibration | None = None

    @property
    def is_known(self) -> np.ndarray:
        """Whether each image belongs to one of the model's classes."""
        return self.split.labels < len(self.class_names)

    @property
    def ood_flags(self) -> np.ndarray | None:
        return None if self.ood_scores is None else self.ood_scores > 1

    def compute_report(self) -> Report:
        known = self.is_known
        labels, groups = self.split.labels[known], self.split.units()[known]
        report = Report.of(
            labels,
            self.probabilities[known],
            self.class_names,
            groups=groups,
            calibration=self.calibration,
        )
        unknown = {"images": int((~known).sum()), "unfamiliar": self._compute_flag_rate(~known)}
        if self.ood_scores is not None and 0 < known.sum() < len(known):
            unknown["auc"] = float(metrics.roc_auc_score(~known, self.ood_scores))
        return replace(
            report,
            unfamiliar=self._compute_flag_rate(known),
            unknown=None if known.all() else unknown,
        )

    def write_files(self, directory: Path) -> None:
        """Write predictions.csv and mistakes.png to `directory`."""
        from coshkeras import plots

        table_path, plot_path = (directory / name for name in PREDICTION_FILES)
        rows = self._build_rows()
        with write_atomically(table_path) as temporary_path:
            temporary_path.write_bytes(encode_csv(rows))
        is_error = self.probabilities.argmax(axis=1) != self.split.labels
        if self.ood_flags is not None:  # Flagging an image of an unknown class is correct.
            is_error &= self.is_known | ~self.ood_flags
        errors = np.flatnonzero(is_error)
        order = np.argsort(-self.probabilities[errors].max(axis=1), kind="stable")
        plotted = errors[order[:_MAX_PLOTTED_ERRORS]]
        plotted_rows = [rows[index] for index in plotted]
        figure = plots.mistakes(self.split.images[plotted], plotted_rows, len(errors))
        plots.save(figure, plot_path)

    def _compute_flag_rate(self, mask: np.ndarray) -> float | None:
        if self.ood_flags is None or not mask.any():
            return None
        return float(self.ood_flags[mask].mean())

    def _build_rows(self) -> list[dict[str, Any]]:
        names = [*self.class_names, "(unknown)"]
        return [
            {
                "file": self.split.name(index),
                "true_class": names[min(self.split.labels[index], len(self.class_names))],
                "predicted_class": names[probabilities.argmax()],
                "confidence": round(float(probabilities.max()), 4),
                **({} if self.ood_flags is None else {"unfamiliar": bool(self.ood_flags[index])}),
            }
            for index, probabilities in enumerate(self.probabilities)
        ]
