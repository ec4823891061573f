"""Metrics for integer labels."""

from typing import Any

import keras
from keras import ops

from coshkeras.ops.tensors import Tensor
from coshkeras.utils.validation import check_integer

__all__ = ["MacroF1"]


@keras.saving.register_keras_serializable("coshkeras")
class MacroF1(keras.metrics.F1Score):
    """Computes the mean of the per-class F1 scores, as scikit-learn's `f1_score(average="macro")`.

    Labels are integers shaped (N,) or (N, 1), and predictions are (N, classes) scores. A class
    that is neither present nor predicted is left out of the mean.

    Args:
        classes: The number of classes.
        boundary: The decision threshold for class 1, if there are two classes and (N, 1) scores.
    """

    def __init__(
        self,
        classes: int,
        *,
        boundary: float = 0.5,
        name: str = "macro_f1",
        dtype: str | None = None,
    ) -> None:
        super().__init__(name=name, dtype=dtype)
        self.classes, self.boundary = check_integer("classes", classes), boundary
        self.true_positive_counts = self.add_variable((classes,), "zeros", name="hits")
        self.occurrence_counts = self.add_variable((classes,), "zeros", name="mentions")

    def update_state(self, y_true: Tensor, y_pred: Tensor, sample_weight: Tensor = None) -> None:
        is_binary = (self.classes, y_pred.shape[-1]) == (2, 1)
        has_valid_width = is_binary or y_pred.shape[-1] == self.classes
        if not has_valid_width or tuple(y_true.shape[1:]) not in ((), (1,)):
            raise ValueError(
                f"MacroF1 expects integer labels (N,) and scores (N, {self.classes}). "
                f"Received: y_true.shape={y_true.shape}, y_pred.shape={y_pred.shape}"
            )
        predicted_labels = y_pred > self.boundary if is_binary else ops.argmax(y_pred, axis=-1)
        actual, predicted = (
            ops.one_hot(
                ops.cast(ops.reshape(labels, (-1,)), "int32"), self.classes, dtype=self.dtype
            )
            for labels in (y_true, predicted_labels)
        )
        weight = 1.0
        if sample_weight is not None:
            weight = ops.reshape(ops.cast(sample_weight, self.dtype), (-1, 1))
        self.true_positive_counts.assign_add(ops.sum(actual * predicted * weight, axis=0))
        self.occurrence_counts.assign_add(ops.sum((actual + predicted) * weight, axis=0))

    def result(self) -> Tensor:
        scores = ops.divide_no_nan(2 * self.true_positive_counts, self.occurrence_counts)
        return ops.divide_no_nan(ops.sum(scores), ops.sum(ops.sign(self.occurrence_counts)))

    def get_config(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in ("classes", "boundary", "name", "dtype")}
