"""Temperature scaling, and the decision threshold between two classes.

Both are folded into the model's last layer, so every export gives the same predictions.
"""

import math
from dataclasses import dataclass

import keras
import numpy as np
from scipy import optimize, special, stats

from coshkeras.data import Split
from coshkeras.inference.predictor import predict
from coshkeras.zoo.heads import get_head
from coshkeras.zoo.transfer import find_last_dense

MIN_VALIDATION_IMAGES = 50
_TEMPERATURE_BOUNDS = (0.2, 1000.0)
_MAX_RECALL = 0.999  # A recall of 1 has no finite prediction bound.
_MAX_TRAINING_IMAGES = 512
# These three were chosen on the benchmark tasks.
_MIN_SMOOTHING, _SMOOTHING_PER_OVERLAP, _PRIOR_SCALE = 0.005, 0.1, 0.1


@dataclass(frozen=True)
class LogitCalibration:
    """Divides the logits by `temperature`, then adds `logit_bias` to that of the second class."""

    temperature: float = 1.0
    logit_bias: float = 0.0

    def transform_probabilities(self, probabilities: np.ndarray) -> np.ndarray:
        """Return the probabilities that a model gives after `fold_into`."""
        logits = _to_logits(probabilities) / self.temperature
        logits[:, 1] += self.logit_bias
        return np.asarray(special.softmax(logits, axis=1))

    def fold_into(self, model: keras.Model) -> None:
        """Apply the calibration to the weights of the model's last dense layer."""
        dense = find_last_dense(model)
        kernel, bias = (weight / self.temperature for weight in dense.get_weights())
        bias[min(1, dense.units - 1)] += self.logit_bias
        dense.set_weights([kernel, bias])


def can_calibrate(model: keras.Model) -> bool:
    """Return whether the model's logits come from a trainable dense layer with a bias."""
    head, dense = get_head(model), find_last_dense(model)
    are_exclusive = head.units == 1 or head.activation != "sigmoid"
    if not (dense and dense.trainable and are_exclusive) or len(dense.trainable_weights) != 2:
        return False
    # Scaling the weights scales the logits only if no other activation follows.
    layers = model.operations[model.operations.index(dense) :]
    activations = {layer.activation.__name__ for layer in layers if hasattr(layer, "activation")}
    return activations <= {"linear", "softmax", "log_softmax", "sigmoid"}


def fit_temperature(
    probabilities: np.ndarray,
    labels: np.ndarray,
    label_smoothing: float | None = None,
    prior_weight: float = 1.0,
) -> float:
    """Return the temperature that maximizes the posterior probability of `labels`.

    The probabilities must come from a model that did not train on these images. A standard normal
    prior on the log-temperature keeps the result finite if they say nothing about the labels.
    `label_smoothing` keeps a model without errors from becoming certain. It defaults to Laplace's
    1 / (image count + 2).
    """
    logits, smoothing = _to_logits(probabilities), label_smoothing or 1 / (len(labels) + 2)
    targets = np.full(logits.shape, smoothing / (logits.shape[1] - 1))
    targets[np.arange(len(labels)), labels] = 1 - smoothing

    def compute_loss(log_temperature: float) -> float:
        log_probabilities = special.log_softmax(logits / math.exp(log_temperature), axis=1)
        return prior_weight * log_temperature**2 / 2 - float((targets * log_probabilities).sum())

    return math.exp(optimize.minimize_scalar(compute_loss, bounds=np.log(_TEMPERATURE_BOUNDS)).x)


def estimate_temperature_in_sample(model: keras.Model, train: Split, overlap: float) -> float:
    """Fit a temperature to training images, with label smoothing that grows with `overlap`."""
    sample = train.take(np.random.default_rng(0).permutation(len(train))[:_MAX_TRAINING_IMAGES])
    smoothing = max(_MIN_SMOOTHING + _SMOOTHING_PER_OVERLAP * overlap, 1 / (len(train) + 2))
    probabilities = predict(model, sample.images)
    return min(fit_temperature(probabilities, sample.labels, smoothing, prior_weight=0), 5.0)


def update_temperature(
    estimate: float, earlier: np.ndarray, final: np.ndarray, labels: np.ndarray
) -> float:
    """Return the most probable temperature, given predictions for images that were not yet fitted.

    A small holdout gives a noisy temperature, so the log-temperature has a Cauchy prior around
    `estimate`. Its heavy tails let the holdout overrule a model that has memorized its labels.

    Args:
        estimate: From `estimate_temperature_in_sample`.
        earlier: The probabilities for the holdout, from before it joined training.
        final: The final model's probabilities for it. Only the scale of their logits is used.
        labels: The holdout's labels.
    """
    logits = _to_logits(earlier)
    logits *= _to_logits(final).std(axis=1).mean() / (logits.std(axis=1).mean() + 1e-12)

    def compute_loss(temperature: float) -> float:
        log_probabilities = special.log_softmax(logits / temperature, axis=1)
        prior_loss = math.log1p((math.log(temperature / estimate) / _PRIOR_SCALE) ** 2)
        return prior_loss - float(log_probabilities[np.arange(len(labels)), labels].sum())

    # The loss can have two minima, so this is a grid search.
    return float(min(np.geomspace(*_TEMPERATURE_BOUNDS, 400), key=compute_loss))


def compute_logit_bias(
    probabilities: np.ndarray, labels: np.ndarray, positive_class: int, target_recall: float
) -> float:
    """Return the logit bias that gives `positive_class` an expected recall of `target_recall`.

    A new image's margin is below the k-th smallest of n others with probability k / (n + 1). For
    a target above n / (n + 1), the threshold moves further, to the prediction bound of a normal
    distribution fitted to the margins.
    """
    logits = _to_logits(probabilities)
    all_margins = logits[:, positive_class] - logits[:, 1 - positive_class]
    margins = np.sort(all_margins[labels == positive_class])
    count = len(margins)
    rank = math.floor((1 - target_recall) * (count + 1) + 1e-9)
    threshold = margins[max(rank, 1) - 1]
    if rank == 0:
        quantile = stats.t.ppf(min(target_recall, _MAX_RECALL), max(count - 1, 1))
        deviation = (margins if count > 1 else all_margins).std(ddof=1)
        threshold = min(threshold, margins.mean() - quantile * deviation * math.sqrt(1 + 1 / count))
    return float((1e-3 - threshold) * (1 if positive_class else -1))


def _to_logits(probabilities: np.ndarray) -> np.ndarray:
    return np.asarray(np.log(probabilities.clip(1e-30)))
