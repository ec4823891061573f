"""Complex tensors: real tensors whose last axis holds all real parts, then all imaginary."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from keras import ops

from coshkeras.ops.dispatch import Target, apply_rule
from coshkeras.ops.tensors import Shape, Tensor, promote_to_float32
from coshkeras.utils.validation import check_not_complex

_MAX_INT8_BLOCK_KERNEL_SIZE = 2**14
# Below this a squared modulus counts as zero, which keeps its reciprocal within float32.
MIN_SQUARED_MODULUS = 2.0**-100


def from_complex(array: Any) -> np.ndarray:
    """Convert a NumPy complex array (..., n) to the layers' layout, (..., 2n).

    >>> from_complex([1 + 2j, 3 + 4j])
    array([1., 3., 2., 4.])
    """
    array = np.asarray(array)
    return np.concatenate([array.real, array.imag], axis=-1)


def to_complex(z: Tensor) -> np.ndarray:
    """Convert a tensor in the layers' layout, (..., 2n), to a NumPy complex array (..., n).

    >>> to_complex(np.array([1.0, 3.0, 2.0, 4.0]))
    array([1.+2.j, 3.+4.j])
    """
    array = z if isinstance(z, np.ndarray) else ops.convert_to_numpy(z)
    check_not_complex(array)
    half = count_complex_channels(array.shape[-1])
    return array[..., :half] + 1j * array[..., half:]


def count_complex_channels(width: int | None) -> int:
    """Return the number of complex channels in a last axis of size `width`."""
    if width is None or width % 2:
        raise ValueError(
            "A complex tensor's last axis holds all real parts, then all imaginary parts, so "
            f"its size must be static and even. Received: {width} channels. To convert a NumPy "
            "array, use `coshkeras.ops.from_complex`. To convert a real tensor, use the layer "
            "`RealToComplex`."
        )
    return width // 2


def split_parts(z: Tensor, *, axis: int = -1) -> tuple[Tensor, Tensor]:
    """Return the real and imaginary parts of `z`, the two halves of `axis`."""
    check_not_complex(z)
    count_complex_channels(z.shape[axis])
    real, imag = ops.split(z, 2, axis=axis)
    return real, imag


def join_parts(real: Tensor, imag: Tensor) -> Tensor:
    """Return the complex tensor with these real and imaginary parts."""
    return ops.concatenate([real, imag], axis=-1)


def to_block_matrix(kernel: Tensor) -> Tensor:
    """Return the real (..., 2·in, 2·out) form of a complex (..., in, 2·out) `kernel`."""
    real, imag = split_parts(kernel)
    return ops.concatenate([kernel, join_parts(-imag, real)], axis=-2)


def multiply_complex(z: Tensor, kernel: Tensor) -> Tensor:
    """Multiply (rows, 2·in) `z` by an (in, 2·out) `kernel`."""
    return apply_rule(select_matmul_method, z.shape[0], kernel.shape)(z, kernel)


def select_matmul_method(
    rows: int | None, kernel_shape: Shape, target: Target
) -> Callable[[Tensor, Tensor], Tensor]:
    """Rearrange the smaller operand. A block matrix rounds once, but doubles a file's kernel."""
    if target is Target.INT8:
        use_blocks = math.prod(kernel_shape) <= _MAX_INT8_BLOCK_KERNEL_SIZE
    else:
        use_blocks = isinstance(rows, int) and rows > kernel_shape[0]
    return _multiply_block_matrix if use_blocks else _multiply_stacked_parts


def _multiply_block_matrix(z: Tensor, kernel: Tensor) -> Tensor:
    return ops.matmul(z, to_block_matrix(kernel))


def _multiply_stacked_parts(z: Tensor, kernel: Tensor) -> Tensor:
    inputs, outputs = kernel.shape[0], kernel.shape[1] // 2
    products = ops.matmul(ops.reshape(z, (-1, inputs)), kernel)  # (row·part, part·out)
    rr, ri, ir, ii = ops.split(ops.reshape(products, (-1, 4 * outputs)), 4, axis=-1)
    return join_parts(rr - ii, ri + ir)


def compute_modulus(z: Tensor, axis: int) -> Tensor:
    """Return |z|. The two parts of `z` lie along `axis`."""
    return apply_rule(select_modulus_method)(z, axis)


def select_modulus_method(target: Target) -> Callable[[Tensor, int], Tensor]:
    return _approximate_modulus if target is Target.INT8 else _compute_exact_modulus


def _compute_exact_modulus(z: Tensor, axis: int) -> Tensor:
    real, imag = map(promote_to_float32, split_parts(z, axis=axis))
    # The offset keeps the gradient finite at zero, in fewer passes than a mask would take.
    return ops.sqrt(real * real + imag * imag + MIN_SQUARED_MODULUS) - MIN_SQUARED_MODULUS**0.5


def _approximate_modulus(z: Tensor, axis: int) -> Tensor:
    """Approximate |z| within 1% by a maximum of linear terms. Squares would underflow in int8."""
    real, imag = split_parts(ops.abs(z), axis=axis)
    large, small = ops.maximum(real, imag), ops.minimum(real, imag)
    return ops.maximum(0.99 * large + 0.197 * small, 0.84 * large + 0.561 * small)
