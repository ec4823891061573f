"""Losses for integer labels that Keras lacks."""

import keras
from keras import ops

from coshkeras.ops.tensors import Tensor

__all__ = ["OneAgainstRest"]


@keras.saving.register_keras_serializable("coshkeras")
class OneAgainstRest(keras.losses.BinaryCrossentropy):
    """Computes binary cross-entropy for a head that has an independent sigmoid for each class."""

    def call(self, y_true: Tensor, y_pred: Tensor) -> Tensor:
        labels = ops.one_hot(ops.cast(ops.reshape(y_true, (-1,)), "int32"), y_pred.shape[-1])
        return super().call(labels, y_pred)
