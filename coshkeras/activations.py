"""Activations for complex tensors. All are finite, with finite gradients, at zero."""

from collections.abc import Callable
from typing import Any

import keras
from keras import ops

from coshkeras.ops.complex import MIN_SQUARED_MODULUS, compute_modulus, join_parts, split_parts
from coshkeras.ops.tensors import Tensor, get_dtype, promote_to_float32
from coshkeras.utils.validation import check_not_complex

__all__ = ["cardioid", "modrelu", "modulus", "phase", "split_elu", "split_relu", "zrelu"]

Activation = Callable[[Tensor], Tensor]
register = keras.saving.register_keras_serializable("coshkeras")


@register
def split_relu(z: Tensor) -> Tensor:
    """Apply ReLU to the real and imaginary parts separately."""
    check_not_complex(z)
    return ops.relu(z)


@register
def split_elu(z: Tensor) -> Tensor:
    """Apply ELU to the real and imaginary parts separately."""
    check_not_complex(z)
    return ops.elu(z)


@register
def modrelu(z: Tensor, bias: Tensor = -0.5) -> Tensor:
    """Return relu(|z| + bias) · z/|z|, which preserves the phase (Arjovsky et al.).

    >>> ops.convert_to_numpy(modrelu(ops.array([1.0, 0.0]))).tolist()
    [0.5, 0.0]
    """
    real, imag, magnitude, nonzero = _split_with_modulus(z)
    gain = ops.relu(magnitude + ops.cast(bias, get_dtype(magnitude))) / magnitude * nonzero
    return _restore_dtype(join_parts(real * gain, imag * gain), z)


@register
def zrelu(z: Tensor) -> Tensor:
    """Return z where its phase lies in [0, π/2], and 0 elsewhere (Guberman)."""
    real, imag = split_parts(z)
    in_quadrant = ops.cast(ops.minimum(real, imag) >= 0, get_dtype(real))
    return join_parts(real * in_quadrant, imag * in_quadrant)


@register
def cardioid(z: Tensor) -> Tensor:
    """Return z · (1 + cos arg z)/2, which is ReLU on the real line (Virtue et al.)."""
    real, imag, magnitude, _ = _split_with_modulus(z)
    gain = 0.5 + 0.5 * real / magnitude
    return _restore_dtype(join_parts(real * gain, imag * gain), z)


@register
def modulus(z: Tensor, axis: int = -1) -> Tensor:
    """Return |z|: a real tensor of half the width."""
    return _restore_dtype(compute_modulus(z, axis), z)


@register
def phase(z: Tensor) -> Tensor:
    """Return arg z in [-π, π], and 0 at zero: a real tensor of half the width."""
    real, imag, _, nonzero = _split_with_modulus(z)
    return _restore_dtype(ops.arctan2(imag * nonzero, real * nonzero + (1 - nonzero)), z)


def _split_with_modulus(z: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Return the two parts, the modulus with 0 replaced by 1, and a mask of the nonzero values."""
    real, imag = map(promote_to_float32, split_parts(z))
    square = real * real + imag * imag
    is_zero = square <= MIN_SQUARED_MODULUS
    return (
        real,
        imag,
        ops.sqrt(ops.where(is_zero, 1.0, square)),
        1 - ops.cast(is_zero, get_dtype(real)),
    )


def _restore_dtype(result: Tensor, z: Tensor) -> Tensor:
    return ops.cast(result, get_dtype(z)) if "float" in get_dtype(z) else result


BY_NAME: dict[str, Activation] = {
    activation.__name__: activation
    for activation in (split_relu, split_elu, modrelu, zrelu, cardioid, modulus, phase)
}
REAL_VALUED = (modulus, phase)
# These do not depend on the axis order, so they can run before the transpose to channels-last.
ELEMENTWISE = (
    split_relu,
    split_elu,
    *map(keras.activations.get, ("linear", "relu", "elu", "gelu", "silu", "tanh", "sigmoid")),
)


def get(identifier: Any) -> Activation:
    """Return the activation for a name in `BY_NAME`, or for any identifier that Keras accepts."""
    if isinstance(identifier, str) and identifier in BY_NAME:
        return BY_NAME[identifier]
    try:
        return keras.activations.get(identifier)
    except ValueError as error:
        raise ValueError(
            f"`activation` must be one of Keras's or one of {', '.join(BY_NAME)}. "
            f"Received: activation={identifier!r}"
        ) from error


def serialize(activation: Activation) -> Any:
    if activation in BY_NAME.values():
        return activation.__name__
    return keras.activations.serialize(activation)
