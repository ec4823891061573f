"""The fast paths of `fit`, `evaluate` and `predict` on NumPy arrays.

Each function takes Keras's own method and the arguments of a call. It rewrites the call only if it
supports every argument. Any other call goes to Keras unchanged, and so raises Keras's errors.
"""

import math
from numbers import Integral
from typing import Any

import keras
import numpy as np

from coshkeras.runtime.batch_source import ArrayBatchSource, Arrays, get_data_arguments
from coshkeras.runtime.multi_step import Arguments, Method, fit_multi_step, predict_multi_step

_DEFAULT_BATCH_SIZE = 32


def fit(model: keras.Model, keras_fit: Method, arguments: Arguments) -> Any:
    """Return the result of `keras_fit(**arguments)`."""
    if not (splits := _parse_splits(arguments)):
        return keras_fit(**arguments)
    train, validation = splits
    batch_size = arguments["batch_size"] or _DEFAULT_BATCH_SIZE
    train_source = ArrayBatchSource(
        model, train, batch_size, shuffle=arguments["shuffle"], training=True
    )
    validation_source = validation and ArrayBatchSource(
        model, validation, arguments["validation_batch_size"] or batch_size
    )
    arguments = arguments | {"class_weight": None, "validation_split": 0.0}
    return fit_multi_step(model, keras_fit, train_source, validation_source, arguments)


def evaluate(model: keras.Model, keras_evaluate: Method, arguments: Arguments) -> Any:
    """Return the result of `keras_evaluate(**arguments)`."""
    data = Arrays(arguments["x"], arguments["y"], arguments["sample_weight"])
    if data.y is None or not _is_supported(data, arguments["batch_size"], arguments["steps"]):
        return keras_evaluate(**arguments)
    source = ArrayBatchSource(model, data, arguments["batch_size"] or _DEFAULT_BATCH_SIZE)
    return keras_evaluate(**arguments | get_data_arguments(source))


def predict(model: keras.Model, keras_predict: Method, arguments: Arguments) -> Any:
    """Return the result of `keras_predict(**arguments)`."""
    data = Arrays(arguments["x"])
    if not _is_supported(data, arguments["batch_size"], arguments["steps"]):
        return keras_predict(**arguments)
    source = ArrayBatchSource(model, data, arguments["batch_size"] or _DEFAULT_BATCH_SIZE)
    outputs = predict_multi_step(model, keras_predict, source, arguments)
    return keras.tree.map_structure(lambda output: output[: len(data.x)], outputs)


def _is_supported(data: Arrays, batch_size: Any, steps: Any) -> bool:
    """Return whether Keras would make one pass over `data`, in batches of a known size."""
    has_valid_size = batch_size is None or (type(batch_size) is int and batch_size > 0)
    has_step_limit = steps is not None or keras.config.max_steps_per_epoch()
    return has_valid_size and not has_step_limit and data.are_supported()


def _parse_splits(arguments: Arguments) -> tuple[Arrays, Arrays | None] | None:
    """Return `fit`'s weighted training arrays and validation arrays, or `None` if unsupported."""
    train = Arrays(arguments["x"], arguments["y"], arguments["sample_weight"])
    validation = arguments["validation_data"]
    if (
        train.y is None
        or not _is_supported(train, arguments["batch_size"], arguments["steps_per_epoch"])
        or not isinstance(arguments["shuffle"], bool)
        or not all(isinstance(arguments[name], Integral) for name in ("epochs", "initial_epoch"))
    ):
        return None
    if validation is None and (fraction := arguments["validation_split"]):
        is_valid = isinstance(fraction, float) and fraction < 1
        boundary = math.floor(len(train.x) * (1 - fraction)) if is_valid else 0
        if not 0 < boundary < len(train.x):
            return None
        train, validation = map(train.take_rows, (slice(boundary), slice(boundary, None)))
    if validation is not None:
        if not isinstance(validation, tuple | list) or len(validation) not in (2, 3):
            return None
        validation = Arrays(*validation)
        batch_size, steps = arguments["validation_batch_size"], arguments["validation_steps"]
        if validation.y is None or not _is_supported(validation, batch_size, steps):
            return None
    if arguments["class_weight"] is not None:
        if (weights := _compute_sample_weights(train, arguments["class_weight"])) is None:
            return None
        train = train._replace(sample_weight=weights)
    return train, validation


def _compute_sample_weights(data: Arrays, class_weight: Any) -> np.ndarray | None:
    """Return each image's weight by Keras's rule, or `None` if `class_weight` is unsupported."""
    if data.sample_weight is not None or data.y.ndim > 2 or not isinstance(class_weight, dict):
        return None
    try:
        weights = {int(label): float(weight) for label, weight in class_weight.items()}
    except TypeError, ValueError:
        return None
    labels = data.y.argmax(axis=1) if data.y[0].size > 1 else data.y.ravel()
    labels = np.round(labels).astype("int32").tolist()
    return np.array([weights.get(label, 1.0) for label in labels], keras.config.floatx())
