"""The built-in Keras layers that zoo models save under this package's name."""

from typing import Any

import keras
from keras import ops

from coshkeras.ops.convolution import (
    Window,
    convolve_depthwise_by_slices,
    convolve_patches,
    should_avoid_builtin,
)
from coshkeras.ops.dispatch import apply_rule, is_xla_on_cpu
from coshkeras.ops.tensors import Tensor, is_compiled_by_xla
from coshkeras.runtime.distribution import is_tensorflow_backend


@keras.saving.register_keras_serializable("coshkeras")
class Dropout(keras.layers.Dropout):
    """Keras's dropout, using Threefry under XLA, where TensorFlow's default generator is slow."""

    def call(self, inputs: Tensor, training: bool = False) -> Tensor:
        if not (training and self.rate and is_tensorflow_backend() and is_compiled_by_xla(inputs)):
            return super().call(inputs, training=training)
        import tensorflow as tf

        seed = ops.cast(self.seed_generator.next(), "int32")
        return tf.nn.experimental.stateless_dropout(
            inputs, self.rate, seed, rng_alg="threefry", noise_shape=self.noise_shape
        )


def _get_window(layer: Any, inputs: Tensor) -> Window | None:
    """Return a convolution layer's window, or `None` if it should run as Keras runs it."""
    is_supported = layer.data_format == "channels_last" and None not in tuple(inputs.shape)[1:]
    if not (is_supported and apply_rule(should_avoid_builtin, is_xla_on_cpu(inputs))):
        return None
    return Window(layer.kernel_size, layer.strides, layer.dilation_rate, layer.padding)


@keras.saving.register_keras_serializable("coshkeras")
class Conv2D(keras.layers.Conv2D):
    """Keras's convolution, as a matrix product where XLA compiles it for a CPU."""

    def convolution_op(self, inputs: Tensor, kernel: Tensor) -> Tensor:
        if self.groups == 1 and (window := _get_window(self, inputs)):
            return convolve_patches(inputs, kernel, window)
        return super().convolution_op(inputs, kernel)


@keras.saving.register_keras_serializable("coshkeras")
class DepthwiseConv2D(keras.layers.DepthwiseConv2D):
    """Keras's depthwise convolution, as a sum of slices where XLA compiles it for a CPU."""

    def call(self, inputs: Tensor) -> Tensor:
        if (
            self.depth_multiplier == 1
            and not self.use_bias
            and (window := _get_window(self, inputs))
        ):
            return self.activation(convolve_depthwise_by_slices(inputs, self.kernel, window))
        return super().call(inputs)


# Files of format 2 store Keras's batch normalization under this name.
keras.saving.get_custom_objects()["coshkeras>BatchNormalization"] = keras.layers.BatchNormalization
