"""Comparing an export's outputs with Keras's, and rejecting an export that differs too much."""

import statistics
import timeit
from dataclasses import dataclass
from typing import Any

import numpy as np

from coshkeras.export.loading import Exported

_FLOAT_TOLERANCE = 1e-4
_OOD_SCORE_TOLERANCE = 0.01  # Whitening amplifies rounding errors, and the threshold is 1.
_INT8_OOD_SCORE_TOLERANCE = 0.1
_MAX_ACCURACY_LOSS = 0.02
_MAX_FEATURE_ERROR = 0.2
_Z_SCORE = 1.645  # One-sided, at a significance level of 5%.
_QUANTIZATION_ERROR = (
    "The export was discarded: in int8 {}. Pass `calibration_images` (--data) that are "
    "representative of the model's inputs, or export it in float."
)


@dataclass(frozen=True)
class ExportReport:
    """Measurements of the exported file in its own runtime.

    Attributes:
        size_bytes: The size on disk, including the embedded metadata.
        latency_ms: The median time for one image.
        images: The number of images that were compared with Keras.
        max_error: The largest absolute difference in any output.
        agreement: The fraction of images with the same predicted class.
        accuracy: The export's accuracy on those images, if they have labels.
        keras_accuracy: The Keras model's accuracy on the same images.
        multiply_adds: For one image, in the convolutions and matrix products of a `.tflite` file.
        flash_bytes: The size of the C array for TFLite Micro.
        arena_bytes: TFLite Micro's arena, including the scratch buffers of optimized kernels.
        chip_arena_bytes: The arenas for "ESP32S3" and "ESP32P4", whose kernels need more.
        m4_instructions: An estimate for one image on a Cortex-M4 with CMSIS-NN.
    """

    size_bytes: int
    latency_ms: float
    images: int
    max_error: float
    agreement: float
    accuracy: float | None = None
    keras_accuracy: float | None = None
    multiply_adds: int | None = None
    flash_bytes: int | None = None
    arena_bytes: int | None = None
    chip_arena_bytes: dict[str, int] | None = None
    m4_instructions: int | None = None


def verify_outputs(
    exported: Exported,
    images: np.ndarray,
    labels: np.ndarray | None,
    expected: np.ndarray,
    **measurements: Any,
) -> ExportReport:
    """Run `exported` on `images`, and return a report that includes `measurements`.

    Raises:
        ValueError: If the outputs differ too much from Keras's `expected`.
    """
    if invalid_count := np.sum(~np.isfinite(expected)):
        raise ValueError(
            f"`model` must have finite outputs. Received: {invalid_count:,} that are not"
        )
    actual, description = exported(images), exported.description
    max_error = float(np.abs(actual - expected).max())
    actual_classes, expected_classes = actual.argmax(axis=-1), expected.argmax(axis=-1)
    if not description.is_quantized:
        if not max_error <= (tolerance := _FLOAT_TOLERANCE * max(1, np.abs(expected).max())):
            raise ValueError(
                f"The export was discarded: it differs from Keras by {max_error:.1e}, and the "
                f"tolerance is {tolerance:.1e}."
            )
    elif len(description.class_names) > 1:
        _verify_accuracy(description.to_probabilities(expected), actual_classes, labels)
    elif (
        error := np.linalg.norm(actual - expected) / np.linalg.norm(expected)
    ) > _MAX_FEATURE_ERROR:
        raise ValueError(_QUANTIZATION_ERROR.format(f"its relative error is {error:.0%}"))

    one_input = description.preprocess_images(images[:1])
    seconds = timeit.repeat(lambda: exported.run(one_input), number=1, repeat=21)
    return ExportReport(
        latency_ms=1000 * statistics.median(seconds),
        images=len(images),
        max_error=max_error,
        agreement=float(np.mean(actual_classes == expected_classes)),
        accuracy=None if labels is None else float(np.mean(actual_classes == labels)),
        keras_accuracy=None if labels is None else float(np.mean(expected_classes == labels)),
        **measurements,
    )


def verify_ood_scores(actual: np.ndarray, expected: np.ndarray, is_quantized: bool) -> None:
    """Reject a float file with any large error, or an integer file with a large median error."""
    errors = abs(actual.ravel() - expected) / (1 + expected)
    if not (
        np.median(errors) <= _INT8_OOD_SCORE_TOLERANCE
        if is_quantized
        else errors.max() <= _OOD_SCORE_TOLERANCE
    ):
        raise ValueError(
            "The export was discarded: its output `novelty` differs from the model's by "
            f"{np.abs(actual.ravel() - expected).max():.1e}."
        )


def _verify_accuracy(probabilities: np.ndarray, classes: np.ndarray, labels: Any) -> None:
    """Reject an accuracy loss that exceeds the limit and is statistically significant.

    The Keras model's `probabilities` give a second estimate, in which a changed near tie costs
    little. It replaces missing `labels`, and has less variance when there are few images.
    """
    keras_classes, rows = probabilities.argmax(axis=1), np.arange(len(classes))
    estimated = probabilities[rows, keras_classes] - probabilities[rows, classes]
    losses = estimated if labels is None else (keras_classes == labels) * 1.0 - (classes == labels)
    if losses.mean() > _MAX_ACCURACY_LOSS and any(map(_is_significant, (losses, estimated))):
        verb = "would lose about" if labels is None else "loses"
        loss = f"{100 * losses.mean():.1f} points of accuracy on {len(losses):,} images"
        raise ValueError(_QUANTIZATION_ERROR.format(f"it {verb} {loss}"))


def _is_significant(losses: np.ndarray) -> bool:
    margin = _Z_SCORE * losses.std() / len(losses) ** 0.5
    return bool(losses.mean() > max(_MAX_ACCURACY_LOSS, margin))
