"""Trains on one device, then on several, and fails unless the results are equal.

Run by test_distributed.py, since devices can be set up only when a process starts.
"""

import contextlib
import sys
from functools import partial

import keras
import numpy as np
from support import assert_close, make_stripes

from coshkeras import zoo
from coshkeras.training import Recipe, evaluate, fit


def create_scope(kind):
    if kind == "torch_processes":
        keras.distribution.initialize()
    if kind in ("data_parallel", "torch_processes"):
        return keras.distribution.DataParallel().scope
    import tensorflow as tf

    if kind == "multi_worker":
        return tf.distribute.MultiWorkerMirroredStrategy().scope
    (cpu,) = tf.config.list_physical_devices("CPU")
    tf.config.set_logical_device_configuration(cpu, [tf.config.LogicalDeviceConfiguration()] * 2)
    return tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"]).scope


def train_with_recipe(model, split):
    history = fit(
        model,
        split,
        Recipe(epochs=2, batch_size=8, learning_rate=0.05, optimizer="sgd", shift=1),
        validation=make_stripes(5, seed=1),
    )
    assert int(model.optimizer.iterations.numpy()) == 6  # Three batches in each epoch.
    return np.array([history["loss"][-1], history["val_loss"][-1], evaluate(model, split).loss])


def train_with_model_fit(model, split):
    model.compile(keras.optimizers.SGD(0.05), "sparse_categorical_crossentropy")
    model.fit(
        split.images,
        split.labels,
        batch_size=8,
        epochs=2,
        shuffle=False,
        verbose=0,
        class_weight={"0": 2.0},
        validation_split=0.1,
    )
    loss = model.evaluate(split.images, split.labels, batch_size=8, verbose=0)
    return loss * model.predict(split.images, batch_size=8, verbose=0)


TRAINERS = {
    "tiny_coshnet": train_with_recipe,
    "cnn": train_with_recipe,
    "wavpool": train_with_model_fit,
}

if __name__ == "__main__":
    scope = create_scope(sys.argv[1])
    for name in sys.argv[2:] or TRAINERS:
        keras.utils.set_random_seed(0)
        build_model = partial(zoo.build_model, name, input_shape=(8, 8, 1), classes=3)
        # With no bias, rounding alone would decide the ReLUs over the blank padding.
        initial_weights = [w + 0.01 * (w.ndim == 1) for w in build_model().get_weights()]
        results = []
        for context in (contextlib.nullcontext, scope):
            with context():
                model = build_model()
                model.set_weights(initial_weights)
                results.append([TRAINERS[name](model, make_stripes(19)), *model.get_weights()])
        assert not np.allclose(results[0][-1], initial_weights[-1])
        assert_close(results[1], results[0], 1e-3)
        print(name, "is equal")
