"""Running a chain of ops on a few examples at a time, so that its intermediates stay in the cache.

XLA allocates each op's output for the whole batch, on every call. On a CPU, a chain of cheap ops
then spends as long on page faults and memory traffic as on arithmetic.
"""

import os
from collections.abc import Callable

import keras
from keras import ops

from coshkeras.ops.dispatch import Target, apply_rule, is_cpu_device, is_xla_on_cpu
from coshkeras.ops.tensors import Tensor, estimate_batch_size, is_compiled_by_xla

_VALUES_PER_CORE = 2**19
_SIZE_FACTOR_WITHOUT_XLA = 6  # A larger chunk amortizes the overhead of unfused ops.
# Only 1 is sure to divide a dynamic batch size. It is used if the ideal size is at most this.
_MAX_UNIT_CHUNK_LIMIT = 4


def _can_loop(x: Tensor, target: Target) -> bool:
    """Return false in an export, and eagerly on JAX or TensorFlow, where a loop starts slowly."""
    if target is not Target.KERAS or not is_cpu_device():
        return False
    if keras.backend.backend() == "tensorflow":
        import tensorflow as tf

        return bool(tf.is_symbolic_tensor(x))
    return keras.backend.backend() == "torch" or is_compiled_by_xla(x)


def map_in_chunks(
    function: Callable[[Tensor], Tensor], x: Tensor, example_size: int, *, without_xla: bool = False
) -> Tensor:
    """Return `function(x)`, computed in chunks of the batch where that is faster.

    Args:
        function: Must treat the examples independently. It should hold no built-in convolution,
            whose gradient XLA runs several times as slowly inside a loop.
        x: The batch.
        example_size: The number of intermediate values that `function` computes per example.
        without_xla: Whether `function` is long enough to gain from chunks without XLA too.
    """
    is_enabled = apply_rule(_can_loop, x) if without_xla else is_xla_on_cpu(x)
    capacity = _VALUES_PER_CORE * (os.cpu_count() or 1)
    capacity *= 1 if is_compiled_by_xla(x) else _SIZE_FACTOR_WITHOUT_XLA
    max_chunk_size = max(1, capacity // example_size)
    batch_size, *shape = x.shape
    if estimate_batch_size(x.shape) <= max_chunk_size or None in shape or not is_enabled:
        return function(x)
    if isinstance(batch_size, int):
        chunk_size = max(size for size in range(1, max_chunk_size + 1) if batch_size % size == 0)
    elif max_chunk_size <= _MAX_UNIT_CHUNK_LIMIT:
        chunk_size = 1
    else:
        return function(x)
    chunks = ops.map(function, ops.reshape(x, (-1, chunk_size, *shape)))
    return ops.reshape(chunks, (-1, *chunks.shape[2:]))
