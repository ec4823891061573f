"""Sources of batches, and the one for NumPy arrays.

It yields the batches that Keras would, and avoids two of Keras's limitations:

- Keras needs every batch to divide among the devices, so the last batch is padded.
- On TensorFlow, Keras's pipeline is autotuned, and an epoch cannot end until the tuner wakes
  from a sleep that doubles each time. That stall can be as long as the epoch.
"""

import math
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple, Protocol

import keras
import numpy as np

from coshkeras.runtime.distribution import count_devices, is_tensorflow_backend

_BYTES_PER_GATHER = 2**20
# Images, and optionally labels and weights, each with the leading axes (batch, sample).
BatchStack = tuple[np.ndarray, ...]


class BatchSource(Protocol):
    """The batches of an epoch.

    Attributes:
        batch_size: The number of images in a full batch.
        fixed_size: The length of every batch, or `None` if the last one is shorter.
        image_bytes: The size of one batch's images.
    """

    batch_size: int
    image_bytes: int

    @property
    def fixed_size(self) -> int | None: ...

    def __len__(self) -> int: ...

    def get_stacks(self, start: int, stop: int) -> Iterable[BatchStack]:
        """Return the batches from `start` to `stop`, in as few stacks as possible."""

    def for_backend(self) -> Any:
        """Return all the batches, in a form that Keras accepts as `validation_data`."""


class Arrays(NamedTuple):
    """Images, labels and weights, under the names of Keras's parameters."""

    x: Any
    y: Any = None
    sample_weight: Any = None

    def has_supported_types(self) -> bool:
        """Return whether these are real NumPy arrays of one length, with one weight per image."""
        arrays = [self.x, *(array for array in self[1:] if array is not None)]
        if not all(type(array) in (np.ndarray, np.memmap) and array.ndim for array in arrays):
            return False
        if self.sample_weight is not None and (self.y is None or self.sample_weight.ndim > 1):
            return False
        return all(
            array.dtype.kind in "biuf" and array.dtype.isnative and array.size for array in arrays
        ) and all(len(array) == len(self.x) for array in arrays)

    def take_rows(self, rows: Any) -> Arrays:
        return Arrays(*(None if array is None else array[rows] for array in self))

    def to_tuple(self) -> tuple[np.ndarray, ...]:
        """Return the arrays that are not `None`, with floats cast as Keras casts them."""
        floatx = keras.config.floatx()
        arrays = (array for array in self if array is not None)
        return tuple(np.asarray(x, floatx if x.dtype.kind == "f" else None) for x in arrays)


class ArrayBatchSource:
    """The `BatchSource` of NumPy arrays."""

    def __init__(
        self,
        model: keras.Model,
        data: Arrays,
        batch_size: int,
        *,
        shuffle: bool = False,
        training: bool = False,
    ) -> None:
        self.data, self.batch_size, self.device_count = data, batch_size, count_devices(model)
        self.shuffle, self.training = shuffle, training
        self.fixed_size = None if len(data.x) % batch_size else batch_size
        self.image_bytes = batch_size * data.x[0].nbytes
        self.order = np.arange(len(data.x))

    def __len__(self) -> int:
        return math.ceil(len(self.order) / self.batch_size)

    def shuffle_order(self) -> np.ndarray:
        """Draw the next epoch's order. A seed gives the same one with single or multiple steps."""
        self.order = np.random.permutation(len(self.order))
        return self.order

    def get_stacks(self, start: int, stop: int) -> Iterator[BatchStack]:
        """Yield the full batches, then a short last one. `start=0` begins a new epoch."""
        if self.shuffle and start == 0:
            self.shuffle_order()
        rows = self.order[start * self.batch_size : stop * self.batch_size]
        full, remainder = np.split(rows, [len(rows) - len(rows) % self.batch_size])
        for stack_rows in full.reshape(-1, self.batch_size), remainder[None]:
            if stack_rows.size:
                yield self.data.take_rows(stack_rows).to_tuple()

    def for_backend(self) -> Any:
        """Return padded arrays on several devices, a dataset on TensorFlow, or else the arrays."""
        if self.device_count > 1:
            return tuple(self._pad_arrays())
        return self._create_dataset() if is_tensorflow_backend() else tuple(self.data)

    def _pad_arrays(self) -> Arrays:
        count = len(self.data.x)
        if count % self.device_count == 0:
            return self.data
        padded_count = get_padded_size(count, self.device_count)
        (rows,), (mask,) = get_padded_indices(count, count, padded_count, range(1))
        x, y, weights = self.data.take_rows(rows)
        weights = (mask * (1 if weights is None else weights)).astype(keras.config.floatx())
        # Keras divides a batch's loss by its padded size, and the weights compensate: those of the
        # last batch for an exact gradient, or else all of them for an exact mean.
        remainder = count % self.batch_size
        start = count - remainder if self.training and not self.shuffle and remainder else 0
        weights[start:] /= mask[start:].mean()
        return Arrays(x, y, weights)

    def _create_dataset(self) -> Any:
        import tensorflow as tf

        count, tensors = len(self.order), tuple(map(tf.convert_to_tensor, self.data.to_tuple()))
        # tf.data has a fixed cost per element, so images move in large chunks until the last step.
        chunks = tf.data.Dataset.from_tensors(tensors)
        if self.shuffle:
            chunk_size = self.batch_size * max(1, _BYTES_PER_GATHER // self.image_bytes)
            orders = tf.data.Dataset.range(1).map(
                lambda _: tf.ensure_shape(
                    tf.numpy_function(self.shuffle_order, [], tf.int64), [count]
                )
            )
            chunks = orders.rebatch(chunk_size).map(
                lambda rows: tuple(tf.gather(tensor, rows) for tensor in tensors)
            )
        batches = chunks.rebatch(self.batch_size, drop_remainder=self.fixed_size is not None)
        return disable_autotuning(batches.apply(tf.data.experimental.assert_cardinality(len(self))))


def get_data_arguments(source: BatchSource) -> dict[str, Any]:
    """Return the `x`, `y` and `sample_weight` that give Keras the batches of `source`."""
    return Arrays(*keras.utils.unpack_x_y_sample_weight(source.for_backend()))._asdict()


def get_padded_size(image_count: int, device_count: int) -> int:
    """Return the smallest multiple of `device_count` that is at least `image_count`."""
    return math.ceil(image_count / device_count) * device_count


def get_padded_indices(
    image_count: int, batch_size: int, padded_size: int, batches: range
) -> tuple[np.ndarray, np.ndarray]:
    """Split `image_count` images into batches, and pad each of `batches` by repeating images.

    Returns:
        The images' indices, and a mask that is false for padding. Both have the shape
        (len(batches), padded_size).

    >>> [array.astype(int).tolist() for array in get_padded_indices(3, 2, 2, range(2))]
    [[[0, 1], [2, 0]], [[1, 1], [1, 0]]]
    """
    offsets = np.arange(padded_size)
    indices = np.array(batches)[:, None] * batch_size + offsets
    return indices % image_count, (offsets < batch_size) & (indices < image_count)


def disable_autotuning(dataset: Any) -> Any:
    """Return `dataset` without tf.data's tuning and rewriting, which dominate a short pipeline."""
    import tensorflow as tf

    options = tf.data.Options()
    options.autotune.enabled = False
    options.experimental_optimization.apply_default_optimizations = False
    options.experimental_distribute.auto_shard_policy = tf.data.experimental.AutoShardPolicy.DATA
    return dataset.with_options(options)
