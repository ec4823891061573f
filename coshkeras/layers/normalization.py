"""Normalization of complex tensors, by whitening their two parts."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from keras import ops

from coshkeras.layers.base import Layer, make_constant_initializer, register
from coshkeras.ops.complex import count_complex_channels, join_parts, split_parts
from coshkeras.ops.tensors import Shape, Tensor, promote_to_float32
from coshkeras.utils.validation import check_integer, check_number


class _Whitening(Layer):
    """Computes Γ · V^(-1/2) · (z - mean) + β. Symmetric 2x2 matrices are stored as (rr, ri, ii)."""

    def __init__(self, epsilon: float, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.epsilon = check_number("epsilon", epsilon, 1e-12, 1)

    def add_initialized_weight(self, name: str, value: np.ndarray, trainable: bool) -> Any:
        initializer = make_constant_initializer(value)
        return self.add_weight(
            value.shape, initializer, name=name, trainable=trainable, autocast=False
        )

    def build(self, input_shape: Shape) -> None:
        channels = count_complex_channels(input_shape[-1])
        self.gamma = self.add_initialized_weight(
            "gamma", _build_identity(channels) / math.sqrt(2), True
        )
        self.beta = self.add_initialized_weight("beta", np.zeros(2 * channels), True)

    def whiten_parts(self, real: Tensor, imag: Tensor, covariance: Sequence[Tensor]) -> Tensor:
        """Return the layer's output for the zero-mean parts `real` and `imag`."""
        rr, ri, ii = covariance
        # Rounding can make the determinant of perfectly correlated parts negative.
        root = ops.sqrt(ops.relu(rr * ii - ri * ri) + self.epsilon * (rr + ii + self.epsilon))
        rr, ii = rr + self.epsilon, ii + self.epsilon
        scale = 1 / (root * ops.sqrt(rr + ii + 2 * root))
        inverse_root = (ii + root) * scale, -ri * scale, (rr + root) * scale
        for rr, ri, ii in (inverse_root, _unstack_entries(self.gamma)):
            real, imag = rr * real + ri * imag, ri * real + ii * imag
        return ops.cast(join_parts(real, imag) + self.beta, self.compute_dtype)

    def compute_output_shape(self, input_shape: Shape) -> Shape:
        return input_shape


def _build_identity(channels: int) -> np.ndarray:
    return np.outer([1, 0, 1], np.ones(channels))


def _unstack_entries(matrices: Tensor) -> list[Tensor]:
    return ops.unstack(ops.convert_to_tensor(matrices), 3)


def _compute_covariance(
    real: Tensor, imag: Tensor, axes: Sequence[int], keepdims: bool
) -> list[Tensor]:
    return [ops.mean(term, axes, keepdims) for term in (real * real, real * imag, imag * imag)]


@register
class ComplexBatchNormalization(_Whitening):
    """Whitens each complex channel, then scales and shifts it (Trabelsi et al., 2018).

    Γ · V^(-1/2) · (z - mean) + β, with V the 2x2 covariance of the two parts. `gamma` and
    `moving_covariance` hold symmetric matrices as (3, channels): real-real, real-imaginary
    and imaginary-imaginary. Γ starts at I/√2, so that the mean of |z|² starts at 1.

    Args:
        momentum: Of the moving mean and covariance.
        epsilon: Added to the diagonal of V.
    """

    config_attributes = ("momentum", "epsilon")

    def __init__(self, momentum: float = 0.9, epsilon: float = 1e-4, **kwargs: Any) -> None:
        super().__init__(epsilon, **kwargs)
        self.momentum = check_number("momentum", momentum, 0, 1)

    def build(self, input_shape: Shape) -> None:
        super().build(input_shape)
        channels = count_complex_channels(input_shape[-1])
        self.moving_mean = self.add_initialized_weight("moving_mean", np.zeros(2 * channels), False)
        self.moving_covariance = self.add_initialized_weight(
            "moving_covariance", _build_identity(channels) / 2, False
        )

    def call(self, inputs: Tensor, training: bool = False) -> Tensor:
        z = promote_to_float32(inputs)
        axes = tuple(range(len(z.shape) - 1))
        is_training = training and self.trainable
        mean = ops.mean(z, axes) if is_training else self.moving_mean
        real, imag = split_parts(z - mean)
        covariance = self.moving_covariance
        if is_training:
            covariance = ops.stack(_compute_covariance(real, imag, axes, keepdims=False))
            for moving, value in ((self.moving_mean, mean), (self.moving_covariance, covariance)):
                moving.assign(self.momentum * moving + (1 - self.momentum) * value)
        return self.whiten_parts(real, imag, _unstack_entries(covariance))


@register
class ComplexLayerNormalization(_Whitening):
    """Whitens as `ComplexBatchNormalization` does, but always with per-example statistics.

    Γ and β belong to the complex channels, whatever `axis` is.

    Args:
        axis: The axis or axes that the mean and V are taken over. On images, (1, 2, 3) takes all
            of an example together, and (1, 2) each channel separately.
        epsilon: Added to the diagonal of V.

    >>> z = ops.convert_to_numpy(ComplexLayerNormalization()(np.random.rand(1, 200)))
    >>> round(float((z**2).sum()) / 100, 2)
    1.0
    """

    config_attributes = ("axis", "epsilon")

    def __init__(
        self, axis: int | Sequence[int] = -1, epsilon: float = 1e-4, **kwargs: Any
    ) -> None:
        super().__init__(epsilon, **kwargs)
        axes = axis if isinstance(axis, list | tuple) else [axis]
        self.axis = tuple(check_integer("axis", index, minimum=-32) for index in axes)

    def build(self, input_shape: Shape) -> None:
        super().build(input_shape)
        rank = len(input_shape)
        distinct = {index % rank for index in self.axis if 0 < abs(index) < rank}
        if not distinct or len(distinct) != len(self.axis):
            raise ValueError(
                "`axis` must name distinct axes of the input, other than the batch. "
                f"Received: axis={self.axis}, {input_shape=}"
            )
        sizes = (*input_shape[:-1], count_complex_channels(input_shape[-1]))
        if all(sizes[index] == 1 for index in distinct):
            raise ValueError(
                "`axis` must cover more than one complex number, since the output would otherwise "
                f"be the constant β. Received: axis={self.axis}, {input_shape=}"
            )

    def call(self, inputs: Tensor) -> Tensor:
        axes = tuple(self.axis)
        parts = split_parts(promote_to_float32(inputs))
        real, imag = (part - ops.mean(part, axes, keepdims=True) for part in parts)
        return self.whiten_parts(real, imag, _compute_covariance(real, imag, axes, keepdims=True))
