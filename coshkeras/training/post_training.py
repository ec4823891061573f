"""The steps between fitting a model and scoring it. None of them reads the test split."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from scipy import special

from coshkeras import zoo
from coshkeras.data import Dataset, Split
from coshkeras.evaluation.report import Predictions, compute_confidence_interval, get_minority_class
from coshkeras.inference.out_of_distribution import OutOfDistributionDetector
from coshkeras.inference.predictor import predict
from coshkeras.training import calibration
from coshkeras.training.calibration import LogitCalibration
from coshkeras.utils.validation import InvalidArgumentError, check_choice, check_settings
from coshkeras.zoo.metadata import Calibration

_MIN_THRESHOLD_IMAGES = 10


@dataclass(frozen=True)
class RecallTarget:
    """The target `recall` for the class `label`, of two classes."""

    label: int
    recall: float

    def needs_folds(self, data: Dataset) -> bool:
        """Return whether the validation split has too few positive images to set a threshold."""
        count = (data.validation.labels == self.label).sum() if data.validation else 0
        return bool(count < _MIN_THRESHOLD_IMAGES)


def resolve_recall_target(
    data: Dataset, recall: float | None, positive: str | None
) -> RecallTarget | None:
    """Validate the `recall` and `positive` arguments of `train`, and return their target."""
    if recall is None:
        if positive is not None:
            raise InvalidArgumentError("positive", "needs a target recall", positive)
        return None
    if len(names := data.class_names) != 2:
        raise InvalidArgumentError("recall", f"needs two classes, not {len(names)}", recall)
    label = get_minority_class(data.train.labels)
    if positive is not None:
        label = names.index(check_choice("positive", positive, names))
    check_settings(recall=recall)
    return RecallTarget(label, float(recall))


def fit_detector(model: zoo.Classifier, data: Dataset) -> None:
    """Fit the model's out-of-distribution detector to the training split."""
    detector = OutOfDistributionDetector.fit(data.train)
    model.metadata = replace(model.metadata, detector=detector.get_config() if detector else None)


def needs_holdout(model: zoo.Classifier, data: Dataset, out_of_fold: Predictions | None) -> bool:
    """Return whether calibrating `model` needs a holdout from the training split."""
    has_validation = len(data.validation or ()) >= calibration.MIN_VALIDATION_IMAGES
    return calibration.can_calibrate(model) and not (out_of_fold or has_validation)


def calibrate_model(
    model: zoo.Classifier,
    data: Dataset,
    target: RecallTarget | None,
    out_of_fold: Predictions | None,
    holdout: Predictions | None,
) -> dict[str, Any]:
    """Fold a temperature and a threshold into `model`, and return their entries for the record.

    Args:
        model: The trained model.
        data: Its dataset.
        target: The recall that sets the threshold.
        out_of_fold: The predictions of cross-validation, if there was any.
        holdout: Predictions for training images, from before they joined training.
    """
    if not calibration.can_calibrate(model):
        return {}
    source, unseen = "folds", out_of_fold
    if not unseen and data.validation and (target or not needs_holdout(model, data, None)):
        probabilities = predict(model, data.validation.images)
        source, unseen = "validation", Predictions(data.validation, probabilities, data.class_names)
    if unseen:
        fitted = _fit_calibration(unseen.probabilities, unseen.split.labels, target)
    else:
        source = "holdout" if holdout else "training"
        fitted = LogitCalibration(_estimate_temperature(model, data.train, holdout))
    fitted.fold_into(model)
    summary = Calibration(fitted.temperature, fitted.logit_bias, source)
    entries: dict[str, Any] = {"calibration": {"temperature": fitted.temperature, "on": source}}
    if target and unseen:
        entries["threshold"] = _describe_threshold(fitted, target, unseen)
        name = data.class_names[target.label]
        summary = replace(summary, positive_class=name, target_recall=target.recall)
    model.metadata = replace(model.metadata, calibration=summary)
    return entries


def _estimate_temperature(
    model: zoo.Classifier, train: Split, holdout: Predictions | None
) -> float:
    overlap = (model.metadata.detector or {}).get("overlap", 0.0)
    estimate = calibration.estimate_temperature_in_sample(model, train, overlap)
    if holdout is None:
        return estimate
    final, labels = predict(model, holdout.split.images), holdout.split.labels
    return calibration.update_temperature(estimate, holdout.probabilities, final, labels)


def _describe_threshold(
    fitted: LogitCalibration, target: RecallTarget, unseen: Predictions
) -> dict[str, Any]:
    is_positive = unseen.split.labels == target.label
    calibrated = fitted.transform_probabilities(unseen.probabilities[is_positive])
    is_recalled, group_ids = calibrated.argmax(axis=1) == target.label, unseen.split.units()
    return {
        "class": unseen.class_names[target.label],
        "recall": target.recall,
        "probability": float(special.expit(fitted.logit_bias * (-1 if target.label else 1))),
        "images": int(is_positive.sum()),
        "recall_interval": compute_confidence_interval(is_recalled, group_ids[is_positive]),
    }


def calibrate_fold_predictions(
    out_of_fold: Predictions, fold_ids: np.ndarray, target: RecallTarget | None
) -> Predictions:
    """Calibrate each fold's predictions with a calibration fitted to the other folds alone."""
    raw, labels = out_of_fold.probabilities, out_of_fold.split.labels
    calibrated = raw.copy()
    for mask in (fold_ids == fold for fold in np.unique(fold_ids)):
        fitted = _fit_calibration(raw[~mask], labels[~mask], target)
        calibrated[mask] = fitted.transform_probabilities(raw[mask])
    return replace(out_of_fold, probabilities=calibrated)


def _fit_calibration(
    probabilities: np.ndarray, labels: np.ndarray, target: RecallTarget | None
) -> LogitCalibration:
    fitted = LogitCalibration(calibration.fit_temperature(probabilities, labels))
    if target is None:
        return fitted
    scaled = fitted.transform_probabilities(probabilities)
    bias = calibration.compute_logit_bias(scaled, labels, target.label, target.recall)
    return replace(fitted, logit_bias=bias)
