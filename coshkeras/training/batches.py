"""Fixed-size batches, shuffled and augmented deterministically."""

import math
from collections.abc import Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import keras
import numpy as np

from coshkeras.data import Split
from coshkeras.runtime.batch_source import (
    BatchStack,
    disable_autotuning,
    get_padded_indices,
    get_padded_size,
)
from coshkeras.runtime.distribution import shard_batches
from coshkeras.training.augmentation import Augmentation, select_parameters
from coshkeras.utils.value_range import infer_value_range

_BYTES_PER_FETCH = 2**22
_PREFETCHER = ThreadPoolExecutor(1)


def cast_images(images: np.ndarray) -> np.ndarray:
    """Keep uint8, which is cheapest to copy, and cast any other dtype to float32."""
    return np.asarray(images, "uint8" if images.dtype == "uint8" else "float32")


class Batches(keras.utils.PyDataset):
    """(images, labels, weights) for `fit` and `evaluate`, read from the split on demand.

    The last batch is padded with images of weight zero. A step is then compiled once, and
    every batch divides evenly among devices.

    Args:
        split: The images and labels.
        batch_size: The number of images in a batch.
        seed: With a seed, each epoch has its own order and augmentation. Without one, images
            come in order and unchanged.
        augmentation: Applied only if there is a seed.
        class_weights: See `Recipe`.
        devices: The number of devices. Batches are padded to a multiple of it.
        repeats: The number of passes over the split in an epoch.
        class_weight: As for `keras.Model.fit`. It multiplies the weights of `class_weights`.
    """

    def __init__(
        self,
        split: Split,
        batch_size: int,
        *,
        seed: int | None = None,
        augmentation: Augmentation | None = None,
        class_weights: bool = False,
        devices: int = 1,
        repeats: int = 1,
        class_weight: Mapping[int, float] | None = None,
    ) -> None:
        super().__init__()
        self.split, self.seed = split, seed
        self.augmentation = augmentation or Augmentation()
        self.value_range = infer_value_range(split.images) if augmentation else None
        self.sample_count = repeats * len(split)
        self.batch_size = min(batch_size, self.sample_count)
        self.padded_size = get_padded_size(self.batch_size, devices)
        weights = np.ones(len(split))
        if class_weights:
            weights /= np.bincount(split.labels)[split.labels]
        # Keras divides by the padded size, so this makes an epoch's loss the true mean.
        weights *= len(self) * self.padded_size / (repeats * weights.sum())
        for label, factor in (class_weight or {}).items():
            weights[split.labels == int(label)] *= factor
        self.weights = weights.astype("float32")
        self.set_epoch(0)
        self.image_bytes = self.padded_size * cast_images(split.images[:1]).nbytes

    def __len__(self) -> int:
        return math.ceil(self.sample_count / self.batch_size)

    def set_epoch(self, epoch: int, excluded: np.ndarray | None = None) -> None:
        """Sample the order and the augmentation of `epoch`.

        Each image under the mask `excluded` is replaced by another of its class, so that the
        number of steps and the class balance stay the same.
        """
        self._prefetched: dict[tuple[int, int], Future[BatchStack]] = {}
        self.order, self.image_indices = np.arange(self.sample_count), np.arange(len(self.split))
        if self.seed is None:
            return
        rng, labels = np.random.default_rng([self.seed, epoch]), self.split.labels
        self.order = rng.permutation(self.sample_count)
        self.parameters = self.augmentation.sample_parameters(rng, self.sample_count)
        if excluded is not None:
            for label in np.unique(labels[excluded]):
                replaced = excluded & (labels == label)
                candidates = np.flatnonzero(~excluded & (labels == label))
                self.image_indices[replaced] = rng.choice(candidates, replaced.sum())

    def __getitem__(self, index: int) -> tuple[np.ndarray, ...]:
        return tuple(array[0] for array in self._build_stack(index, index + 1))

    @property
    def fixed_size(self) -> int:
        return self.padded_size

    def get_stacks(self, first: int, stop: int) -> list[BatchStack]:
        """Return these batches, and augment the next ones in a thread while the model trains."""
        future = self._prefetched.pop((first, stop), None)
        stack = future.result() if future else self._build_stack(first, stop)
        self._prefetch_stack(stop, min(2 * stop - first, len(self)))
        return [stack]

    def _prefetch_stack(self, first: int, stop: int) -> None:
        if first < stop and self.augmentation != Augmentation():
            self._prefetched = {(first, stop): _PREFETCHER.submit(self._build_stack, first, stop)}

    def _build_stack(self, first: int, stop: int) -> BatchStack:
        """Return batches `first` to `stop`, as arrays with leading axes (batch, sample)."""
        sizes = self.sample_count, self.batch_size, self.padded_size
        positions, is_sample = get_padded_indices(*sizes, range(first, stop))
        samples = self.order[positions]
        indices = self.image_indices[samples % len(self.split)]
        weights = self.weights[indices] * is_sample
        images = cast_images(self.split.images[indices.ravel()])
        if self.seed is not None:
            parameters = select_parameters(self.parameters, samples.ravel())
            images = self.augmentation.transform_images(images, parameters, self.value_range)
        return (
            images.reshape(*indices.shape, *images.shape[1:]),
            self.split.labels[indices],
            weights,
        )

    def without_filling(self, outputs: np.ndarray) -> np.ndarray:
        """Remove the padding from a model's `outputs` for these batches."""
        _, is_sample = get_padded_indices(
            self.sample_count, self.batch_size, self.padded_size, range(len(self))
        )
        return np.asarray(outputs[is_sample.ravel()])

    def for_backend(self) -> Any:
        """Return these batches in the form that the backend reads fastest.

        TensorFlow takes a millisecond to fetch anything from Python, which is longer than a
        small model's step. So it fetches stacks of batches, and unbatches them itself.
        """
        if keras.backend.backend() != "tensorflow":
            return shard_batches(self)
        import tensorflow as tf

        example = self[0]
        stack_size = max(1, _BYTES_PER_FETCH // self.image_bytes)
        stacks = tf.data.Dataset.from_generator(
            lambda: (
                self._build_stack(i, min(i + stack_size, len(self)))
                for i in range(0, len(self), stack_size)
            ),
            output_signature=tuple(tf.TensorSpec((None, *x.shape), x.dtype) for x in example),
        )
        return disable_autotuning(
            stacks.unbatch().apply(tf.data.experimental.assert_cardinality(len(self)))
        )
