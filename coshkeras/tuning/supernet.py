"""Training the trials of the paper's space inside a few supernets that are compiled once.

Compiling a trial takes three times as long as training it. Trials differ mostly in the learning
rate, which is a variable, and in width. A narrow network equals a wide one whose other weights are
zero, so weight trial trains inside the widest network, with the gradients of zero weights masked.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import lru_cache
from typing import Any

import keras
import numpy as np

from coshkeras import zoo
from coshkeras.layers import MicroWav
from coshkeras.training import Recipe
from coshkeras.training.fitting import compile_model

# For weight builder, the arguments of the supernet that contains every trial of its "paper" space.
SUPERNET_ARGUMENTS: dict[str, dict[str, Any]] = {
    "wavpool": {"hidden_size": 300, "hidden_scaling": False},
    "mlp": {"hidden_size": 300},
}
FIXABLE_ARGUMENTS = {"value_range", "pool_size", "pool_strides", "hidden_scaling", "wavelet"}
# Replaces a trial's own zero weights, such as biases, whose gradients must not be masked.
_EPSILON = 1e-20


@contextmanager
def embed_in_supernet(model: zoo.Classifier, recipe: Recipe) -> Iterator[zoo.Classifier]:
    """Yield a compiled supernet that trains as `model` would, then copy its weights to `model`."""
    arguments = model.arguments | SUPERNET_ARGUMENTS[str(model.builder)]
    cache_key = tuple((k, tuple(v) if isinstance(v, list) else v) for k, v in arguments.items())
    supernet = get_supernet(model.builder, cache_key, replace(recipe, learning_rate=None))
    slices = list(_get_weight_slices(model))

    weights = [np.zeros(weight.shape, weight.dtype) for weight in supernet.weights]
    for target, source, index in zip(weights, model.get_weights(), slices, strict=True):
        target[index] = np.where(source == 0, _EPSILON, source)
    supernet.set_weights(weights)
    supernet.optimizer.set_weights(
        [np.zeros(x.shape, x.dtype) for x in supernet.optimizer.variables]
    )
    supernet.optimizer.learning_rate = recipe.learning_rate
    yield supernet
    model.set_weights([x[index] for x, index in zip(supernet.get_weights(), slices, strict=True)])


@lru_cache(maxsize=8)
def get_supernet(
    builder: str, arguments: tuple[tuple[str, Any], ...], recipe: Recipe
) -> zoo.Classifier:
    model = zoo.build_model(builder, **dict(arguments))
    compile_model(model, recipe, 1)
    weights, apply = model.trainable_weights, model.optimizer.apply
    model.optimizer.build(weights)

    def apply_masked_gradients(gradients: Any, *args: Any) -> None:
        pairs = zip(gradients, weights, strict=True)
        apply([g if g is None else keras.ops.where(w.value == 0, 0.0, g) for g, w in pairs], *args)

    model.optimizer.apply = apply_masked_gradients
    return model


def _get_weight_slices(model: zoo.Classifier) -> Iterator[tuple[slice, ...]]:
    """Yield the slices at which weight weight of `model` lies in the supernet's weight."""
    units = model.arguments["hidden_size"]
    for layer in model.layers:
        for weight in layer.weights:
            *leading, last = map(slice, weight.shape)
            # The pool pads a narrower level at the front.
            last = slice(units - layer.units, units) if isinstance(layer, MicroWav) else last
            yield *leading, last
