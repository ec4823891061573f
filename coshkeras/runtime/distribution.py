"""Support for running a model on several devices or processes, where Keras lacks it."""

import math
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from types import SimpleNamespace
from typing import Any

import keras


def is_tensorflow_backend() -> bool:
    return bool(keras.backend.backend() == "tensorflow")


def is_torch_backend() -> bool:
    return bool(keras.backend.backend() == "torch")


def count_tf_replicas(model: keras.Model) -> int:
    return int(model.distribute_strategy.num_replicas_in_sync) if is_tensorflow_backend() else 1


def has_tf_strategy(model: keras.Model) -> bool:
    import tensorflow as tf

    with model.distribute_strategy.scope():
        return bool(tf.distribute.has_strategy())


def count_devices(model: keras.Model) -> int:
    """Return the number of devices among which each batch is divided."""
    if not (distribution := keras.distribution.distribution()):
        return count_tf_replicas(model)
    # Without automatic sharding, each process has batches of its own.
    batch_count = 1 if distribution.auto_shard_dataset else distribution.num_data_shards
    return int(math.prod(distribution.device_mesh.shape) // batch_count)


def is_multi_worker(model: keras.Model) -> bool:
    """Return whether `model` has a TensorFlow strategy that spans several processes."""
    return count_tf_replicas(model) > 1 and model.distribute_strategy.cluster_resolver is not None


def get_variable_scope(model: keras.Model) -> AbstractContextManager[Any]:
    """Return the scope in which to create `model`'s optimizer and metrics."""
    return model.distribute_strategy.scope() if is_tensorflow_backend() else nullcontext()


def shard_batches(batches: keras.utils.PyDataset) -> keras.utils.PyDataset:
    """Return a dataset from which each process reads its own slice of every batch."""
    distribution = keras.distribution.distribution()
    is_sharded = distribution and distribution.auto_shard_dataset
    shard_count = distribution.num_data_shards if is_sharded else 1
    return _BatchSlices(batches, shard_count) if shard_count > 1 else batches


class _BatchSlices(keras.utils.PyDataset):
    """Each batch as `shard_count` consecutive items. Keras deals items to the processes in turn."""

    def __init__(self, batches: keras.utils.PyDataset, shard_count: int) -> None:
        super().__init__()
        self.batches, self.shard_count = batches, shard_count

    def __len__(self) -> int:
        return len(self.batches) * self.shard_count

    def __getitem__(self, index: int) -> tuple[Any, ...]:
        batch_index, shard = divmod(index, self.shard_count)
        return tuple(array[shard :: self.shard_count] for array in self.batches[batch_index])


@contextmanager
def disable_sharding() -> Iterator[None]:
    """Give every process all the data within this scope, so that each has all the predictions."""
    distribution = keras.distribution.distribution() or SimpleNamespace(auto_shard_dataset=False)
    previous, distribution.auto_shard_dataset = distribution.auto_shard_dataset, False
    try:
        yield
    finally:
        distribution.auto_shard_dataset = previous


def make_logs_reducible(model: keras.Model, logs: Any) -> Any:
    """Give scalar `logs` an axis 0, along which Keras averages them across processes."""
    if is_multi_worker(model):
        return {name: keras.ops.reshape(value, (1,)) for name, value in logs.items()}
    return logs
