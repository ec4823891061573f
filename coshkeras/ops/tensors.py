"""Tensor helpers for all ops: constants, dtypes, batch sizes and the tracing state."""

import math
from typing import Any

import keras
import numpy as np
from keras import ops

from coshkeras.runtime.keras_patches import is_tracing_for_xla

Tensor = Any
Shape = tuple[Any, ...]


def make_constant(array: Tensor, like: Tensor) -> Tensor:
    """Return `array` as a tensor of the dtype of `like`, so that filters follow the policy."""
    dtype = get_dtype(like)
    if not isinstance(array, np.ndarray):
        return ops.cast(array, dtype)
    host_array = np.ascontiguousarray(array, "float64" if dtype == "float64" else "float32")
    return ops.cast(ops.convert_to_tensor(host_array, host_array.dtype.name), dtype)


def broadcast_matmul(matrix: Tensor, stack: Tensor) -> Tensor:
    """Multiply each matrix of `stack` by `matrix`, from the left.

    XLA broadcasts implicitly by transposing `stack`. Copying `matrix` is cheaper if it is smaller.
    """
    if len(stack.shape) == 3 and matrix.shape[0] <= (stack.shape[2] or math.inf):
        matrix = ops.broadcast_to(matrix, (stack.shape[0], *matrix.shape))
    return ops.matmul(matrix, stack)


def estimate_batch_size(shape: Shape) -> int:
    """Return the batch size, or Keras's default if it is dynamic. Use it only to select methods."""
    return shape[0] if isinstance(shape[0], int) else 32


def get_dtype(x: Tensor) -> str:
    return str(keras.backend.standardize_dtype(x.dtype))


def promote_to_float32(x: Tensor) -> Tensor:
    """Cast `x` to at least float32, for squares, sums and FFTs that overflow half precision."""
    x = ops.convert_to_tensor(x)
    return x if get_dtype(x) == "float64" else ops.cast(x, "float32")


def is_compiled_by_xla(x: Tensor) -> bool:
    """Return whether `x` is being traced for XLA."""
    if keras.backend.backend() == "jax":
        import jax

        return isinstance(x, jax.core.Tracer)
    if keras.backend.backend() == "tensorflow":
        return is_tracing_for_xla()
    return False
