"""Conversion, activation, concatenation, flattening, pooling and dropout for complex tensors."""

import math
from collections.abc import Sequence
from typing import Any

import keras
from keras import ops

from coshkeras import activations, initializers
from coshkeras.layers.base import Layer, Size, SpatialLayer, compute_activation_width, register
from coshkeras.ops.complex import count_complex_channels, join_parts, split_parts
from coshkeras.ops.convolution import Window
from coshkeras.ops.tensors import Shape, Tensor, promote_to_float32
from coshkeras.utils.validation import check_choice, check_integers, check_number


@register
class RealToComplex(Layer):
    """Converts a real tensor to a complex one, whose imaginary parts are zero.

    Put it between a real layer and a complex one. Without it, the complex layer reads the second
    half of its input's channels as imaginary parts.

    Shapes: (..., C) -> (..., 2·C).

    >>> from coshkeras.ops import to_complex
    >>> to_complex(RealToComplex()(np.array([[1.0, 2.0, 3.0]]))).tolist()
    [[(1+0j), (2+0j), (3+0j)]]
    """

    def call(self, inputs: Tensor) -> Tensor:
        return join_parts(inputs, ops.zeros_like(inputs))

    def compute_output_shape(self, input_shape: Shape) -> Shape:
        return (*input_shape[:-1], input_shape[-1] and 2 * input_shape[-1])


class _ComplexLayer(Layer):
    def build(self, input_shape: Shape) -> None:
        count_complex_channels(input_shape[-1])

    def compute_output_shape(self, input_shape: Shape) -> Shape:
        return input_shape


@register
class ComplexActivation(_ComplexLayer):
    """Applies an activation, by name or as a function. "modulus" and "phase" halve the width.

    >>> tuple(ComplexActivation("modulus")(np.ones((1, 6))).shape)
    (1, 3)
    """

    config_attributes = ("activation",)

    def __init__(self, activation: Any, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.activation = activations.get(activation)

    def call(self, inputs: Tensor) -> Tensor:
        return self.activation(inputs)

    def compute_output_shape(self, input_shape: Shape) -> Shape:
        return (*input_shape[:-1], compute_activation_width(self.activation, input_shape[-1]))


@register
class ModReLU(_ComplexLayer):
    """Computes relu(|z| + b) · z/|z|, with a learned b for each complex channel."""

    config_attributes = ("bias_initializer",)

    def __init__(self, bias_initializer: Any = "zeros", **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.bias_initializer = initializers.get(bias_initializer)

    def build(self, input_shape: Shape) -> None:
        shape = (count_complex_channels(input_shape[-1]),)
        self.bias = self.add_weight(name="bias", shape=shape, initializer=self.bias_initializer)

    def call(self, inputs: Tensor) -> Tensor:
        return activations.modrelu(inputs, self.bias)


@register
class ComplexFlatten(_ComplexLayer):
    """Flattens the real and imaginary parts separately. Keras's `Flatten` interleaves them.

    Args:
        channel_major: Whether the channel varies more slowly than the position.
    """

    config_attributes = ("channel_major",)

    def __init__(self, channel_major: bool = False, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.channel_major = bool(channel_major)

    def call(self, inputs: Tensor) -> Tensor:
        rank, size = len(inputs.shape), math.prod(inputs.shape[1:])
        if self.channel_major:
            # Via batch-last order, so that the transposes of adjacent layers cancel these.
            batch_last = ops.transpose(inputs, (rank - 1, *range(1, rank - 1), 0))
            return ops.swapaxes(ops.reshape(batch_last, (size, -1)), 0, 1)
        channels = inputs.shape[-1] // 2
        parts = ops.reshape(inputs, (-1, size // (2 * channels), 2, channels))
        return ops.reshape(ops.swapaxes(parts, 1, 2), (-1, size))

    def compute_output_shape(self, input_shape: Shape) -> Shape:
        if None in tuple(input_shape)[1:]:
            raise ValueError(f"All non-batch axes must be static. Received: {input_shape=}")
        return (input_shape[0], math.prod(input_shape[1:]))


@register
class ComplexDropout(_ComplexLayer):
    """Applies dropout with one mask for the real and imaginary parts, which preserves phases."""

    config_attributes = ("rate", "seed")

    def __init__(self, rate: float, seed: int | None = None, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.rate = check_number("rate", rate, 0, 0.999)
        self.seed = seed
        self.seed_generator = keras.random.SeedGenerator(seed)

    def call(self, inputs: Tensor, training: bool = False) -> Tensor:
        if not training or self.rate == 0:
            return inputs
        ones = ops.ones_like(split_parts(inputs)[0])
        mask = keras.random.dropout(ones, self.rate, seed=self.seed_generator)
        return inputs * join_parts(mask, mask)


@register
class ComplexConcatenate(Layer, keras.layers.Concatenate):
    """Concatenates complex tensors. On the last axis, Keras's `Concatenate` mismatches the parts.

    >>> from coshkeras.ops import from_complex, to_complex
    >>> pair = [from_complex([[1 + 2j]]), from_complex([[3 + 4j]])]
    >>> to_complex(ComplexConcatenate()(pair)).tolist()
    [[(1+2j), (3+4j)]]
    """

    def __init__(self, axis: int = -1, **kwargs: Any) -> None:
        super().__init__(axis, **kwargs)

    def build(self, input_shape: Sequence[Shape]) -> None:
        super().build(input_shape)
        for shape in input_shape:
            count_complex_channels(shape[-1])

    def call(self, inputs: Sequence[Tensor]) -> Tensor:
        if self.axis not in (-1, len(inputs[0].shape) - 1):
            return ops.concatenate(inputs, self.axis)
        parts = [ops.reshape(z, (*ops.shape(z)[:-1], 2, z.shape[-1] // 2)) for z in inputs]
        joined = ops.concatenate(parts, axis=-1)
        return ops.reshape(joined, (*ops.shape(joined)[:-2], 2 * joined.shape[-1]))


class _ComplexMaxPooling(SpatialLayer):
    config_attributes = ("pool_size", "strides", "padding")

    def __init__(
        self,
        pool_size: Size = 2,
        strides: Size | None = None,
        padding: str = "valid",
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.pool_size = check_integers("pool_size", pool_size, self.rank)
        self.strides = check_integers(
            "strides", pool_size if strides is None else strides, self.rank
        )
        self.padding = check_choice("padding", str(padding).lower(), ("valid", "same"))

    @property
    def window(self) -> Window:
        return Window(tuple(self.pool_size), tuple(self.strides), (1,) * self.rank, self.padding)

    def build(self, input_shape: Shape) -> None:
        self.compute_output_shape(input_shape)

    def call(self, inputs: Tensor) -> Tensor:
        parts = split_parts(self.window.pad_inputs(inputs))
        real, imag = map(promote_to_float32, parts)
        best: Sequence[Tensor] = [real * real + imag * imag, *parts]
        for axis in reversed(range(self.rank)):  # The maximum is separable by axis.
            taps = (self.window.slice_taps(tensor, axis) for tensor in best)
            best, *candidates = zip(*taps, strict=True)
            for candidate in candidates:
                is_larger = ops.logical_or(candidate[0] > best[0], ops.isnan(candidate[0]))
                best = [ops.where(is_larger, *pair) for pair in zip(candidate, best, strict=True)]
        return join_parts(*best[1:])

    def compute_output_shape(self, input_shape: Shape) -> Shape:
        size = self.window.compute_output_size(*self.get_spatial_size(input_shape))
        if 0 in size:
            raise ValueError(
                f"The input is too small for pool_size={self.pool_size}. Received: {input_shape=}"
            )
        return (input_shape[0], *size, 2 * count_complex_channels(input_shape[-1]))


@register
class ComplexMaxPooling1D(_ComplexMaxPooling):
    """Applies `ComplexMaxPooling2D`'s pooling to inputs of shape (batch, steps, 2·channels)."""

    rank = 1


@register
class ComplexMaxPooling2D(_ComplexMaxPooling):
    """Selects the value of largest modulus in each window, with its phase; the first on a tie.

    Keras's `MaxPooling2D` would take the two parts from different pixels. The arguments are that
    layer's, so `strides` defaults to `pool_size`.

    >>> from coshkeras.ops import from_complex, to_complex
    >>> z = np.array([[1, 2j], [-3j, 2]]).reshape(1, 2, 2, 1)
    >>> to_complex(ComplexMaxPooling2D()(from_complex(z))).item() == -3j
    True
    """


@register
class ComplexMaxPooling3D(_ComplexMaxPooling):
    """Applies `ComplexMaxPooling2D`'s pooling to (batch, depth, height, width, 2·channels)."""

    rank = 3
