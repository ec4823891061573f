"""Fixing a model's pixel scaling from the images that it is about to train on."""

import itertools
from collections.abc import Iterator
from typing import Any

import keras
import numpy as np

from coshkeras.layers import ImageScaling
from coshkeras.zoo.heads import list_operations

_SAMPLE_BATCH_COUNT = 16


def find_input_scaling(model: keras.Model) -> ImageScaling | None:
    """Return the `ImageScaling` that is the first layer of `model` or of its first submodel."""
    first = next(
        (op for op in list_operations(model) if not isinstance(op, keras.layers.InputLayer)), None
    )
    if isinstance(first, keras.Function | keras.Sequential):
        return find_input_scaling(first)
    return first if isinstance(first, ImageScaling) else None


def adapt_input_scaling(model: keras.Model, images: np.ndarray, **options: Any) -> None:
    """Call `ImageScaling.adapt` on the first layer of `model`, if it is such a layer."""
    if scaling := find_input_scaling(model):
        previous_config = scaling.get_config()
        scaling.adapt(images, **options)
        if scaling.get_config() != previous_config:
            discard_compiled_functions(model)


def discard_compiled_functions(model: keras.Model) -> None:
    """Make Keras trace `model` again, since a trace holds the scaling as a constant."""
    model.train_function = model.test_function = model.predict_function = None


def sample_images(x: Any) -> tuple[np.ndarray | None, Any]:
    """Read the images of the `x` argument of `fit`: all of an array, or a stream's first batches.

    Returns:
        The pixels, or `None` if there are none, and `x` with nothing consumed.
    """
    if isinstance(x, np.ndarray):
        return x if x.size else None, x
    if isinstance(x, keras.utils.PyDataset):
        batch_count = min(x.num_batches or _SAMPLE_BATCH_COUNT, _SAMPLE_BATCH_COUNT)
        batches = [x[index] for index in range(batch_count)]
    elif keras.ops.is_tensor(x) or not np.iterable(x) or isinstance(x, list | tuple | dict):
        batches = [] if x is None else [x]
    else:
        batches = list(itertools.islice(x, _SAMPLE_BATCH_COUNT))
        if isinstance(x, Iterator):  # Keras accepts a generator, but no other iterator.
            x = (batch for batch in itertools.chain(batches, x))
    pixels = [np.ravel(keras.ops.convert_to_numpy(keras.tree.flatten(b)[0])) for b in batches]
    return np.concatenate(pixels) if pixels else None, x
