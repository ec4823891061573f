"""The activation and width of any Keras classifier's output, and the loss that suits them."""

from dataclasses import dataclass
from typing import Any

import keras
import numpy as np

from coshkeras.losses import OneAgainstRest
from coshkeras.metrics import MacroF1
from coshkeras.zoo.metadata import get_metadata

_ACTIVATIONS = {"softmax": "softmax", "sigmoid": "sigmoid", "log_softmax": None, "linear": None}
_RESHAPING_LAYERS = (keras.layers.Flatten, keras.layers.Reshape, keras.layers.Identity)


@dataclass(frozen=True)
class Head:
    """A model's last activation ("softmax", "sigmoid", or `None` for logits) and its width.

    A single unit is the score of the second of two classes.
    """

    activation: str | None
    units: int

    @property
    def classes(self) -> int:
        return max(self.units, 2)

    def create_loss(self, label_smoothing: float = 0.0) -> keras.Loss:
        """Return the cross-entropy for integer labels."""
        options = {"from_logits": self.activation is None, "label_smoothing": label_smoothing}
        if self.units == 1:
            return keras.losses.BinaryCrossentropy(**options)
        if self.activation == "sigmoid":
            return OneAgainstRest(**options)
        return keras.losses.SparseCategoricalCrossentropy(**options)

    def create_accuracy(self) -> keras.Metric:
        if self.units == 1:
            return keras.metrics.BinaryAccuracy("accuracy", threshold=self._threshold)
        return keras.metrics.SparseCategoricalAccuracy("accuracy")

    def create_macro_f1(self) -> keras.Metric:
        return MacroF1(self.classes, boundary=self._threshold)

    @property
    def _threshold(self) -> float:
        return 0.5 if self.activation else 0.0


def get_head(model: keras.Model) -> Head:
    """Return the head of a functional or built `Sequential` model."""
    if not get_metadata(model).include_top:
        raise ValueError(
            f"The model {model.name!r} has no classes. It was built with include_top=False."
        )
    shapes = [output.shape for output in model.outputs]
    if len(shapes) != 1 or len(shapes[0]) != 2 or shapes[0][1] is None:
        raise ValueError(
            f"`model` must have one output, of shape (N, classes). Received: output shapes {shapes}"
        )
    name, units = _find_last_activation(model), shapes[0][1]
    if (name, units) == ("softmax", 1):
        raise ValueError(
            f"The model {model.name!r} ends in a softmax over 1 unit, which is always 1. "
            "Use 2 units or a sigmoid."
        )
    return Head(_ACTIVATIONS[name if name in _ACTIVATIONS else _infer_activation(model)], units)


def list_operations(model: keras.Model) -> list[Any]:
    """Return the layers of `model` in order, with the bare operations of a functional one."""
    return list(model.operations if isinstance(model, keras.Function) else model.layers)


def _find_last_activation(model: keras.Model) -> str | None:
    """Return the name of the last activation, or `None` if the last operation declares none."""
    for operation in reversed(list_operations(model)):
        if isinstance(operation, keras.Model):
            is_graph = isinstance(operation, keras.Function | keras.Sequential)
            return _find_last_activation(operation) if is_graph else None
        if isinstance(operation, keras.layers.Softmax):
            return "softmax"
        name = getattr(getattr(operation, "activation", None), "__name__", None)
        is_identity = isinstance(operation, keras.layers.Activation) and name == "linear"
        if not is_identity and not isinstance(operation, _RESHAPING_LAYERS):
            return name
    return None


def _infer_activation(model: keras.Model) -> str:
    """Infer the activation from the outputs for noise, at amplitudes from 1 to 1e6."""
    shape = [size or 64 for size in model.inputs[0].shape[1:]]
    amplitudes = np.array([1, 255, 1e4, 1e6] * 4).reshape(-1, *[1] * len(shape))
    noise = np.random.default_rng(0).uniform(-1, 1, (len(amplitudes), *shape)) * amplitudes
    outputs: Any = keras.ops.convert_to_numpy(model(noise.astype("float32"), training=False))
    outputs = outputs[np.isfinite(outputs).all(axis=1)]
    if not len(outputs) or outputs.min() < 0 or outputs.max() > 1:
        return "linear"
    sums_to_one = outputs.shape[1] > 1 and np.allclose(outputs.sum(axis=1), 1, atol=0.02)
    return "softmax" if sums_to_one else "sigmoid"
