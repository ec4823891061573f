"""Quantization parameters and weight rounding that minimize the output error."""

from collections.abc import Callable

import numpy as np
from scipy import linalg

from coshkeras.export.flatbuffer import Op, Tensor

type Parameters = tuple[float, int]  # The scale and the zero point.

_RANGE_FACTORS = 0.8 ** np.arange(18)
_BLOCK_SIZE = 1024
# Rounding errors average out in the next layer. Clipping errors have one sign, and accumulate.
_CLIPPING_WEIGHT = 16


def compute_parameters(low: float, high: float) -> Parameters:
    """Return the int8 parameters of the smallest scale that covers the range and an exact zero."""
    low, high = min(low, 0), max(high, 0)
    scale = float(np.float32((high - low) / 255)) or 1.0
    return scale, round(-128 - low / scale)


def quantize_values(x: np.ndarray, parameters: Parameters) -> np.ndarray:
    return np.asarray(np.rint(x / parameters[0]) + parameters[1]).clip(-128, 127)


def search_parameters(
    samples: np.ndarray, low: float, high: float, transform: Callable[[np.ndarray], np.ndarray]
) -> Parameters:
    """Return the parameters that minimize the squared error of `transform(samples)`."""
    expected = transform(samples)

    def compute_error(bounds: tuple[float, float]) -> float:
        scale, zero_point = parameters = compute_parameters(*bounds)
        rounded = (quantize_values(samples, parameters) - zero_point) * scale
        weights = np.where(abs(rounded - samples) > 0.51 * scale, _CLIPPING_WEIGHT, 1)
        return float(weights @ np.square(transform(rounded) - expected))

    low, high = min(((low * factor, high * factor) for factor in _RANGE_FACTORS), key=compute_error)
    if low < 0 < high:
        for _ in range(2):
            factors = 1, 0.9, 0.8, 0.6, 1.1, 1.25
            low, high = min(((low * factor, high) for factor in factors), key=compute_error)
            low, high = min(((low, high * factor) for factor in factors), key=compute_error)
    return compute_parameters(low, high)


def quantize_kernel_and_bias(op: Op, patches: np.ndarray, per_tensor: bool) -> list[Tensor]:
    """Quantize `op`'s kernel, and correct its bias for the mean error on `patches`.

    Each output channel has its own scale, unless `per_tensor` is set.
    """
    x, kernel = op.inputs[:2]
    bias = op.inputs[2] if len(op.inputs) > 2 else None
    axis = 3 if op.opcode == "DEPTHWISE_CONV_2D" else 0
    by_output = np.moveaxis(kernel.data, axis, 0)
    weights = by_output.reshape(len(by_output), -1).astype("float64")  # (output, input)
    offsets = np.zeros(len(weights)) if bias is None else bias.data.astype("float64")
    # The scale of an all-zero channel must keep its bias and its output shift within 32 bits.
    min_scales = np.maximum(abs(offsets) / 2**30, op.output.scale / 2**24) / x.scale
    scales = _search_weight_scales(weights) if axis else abs(weights).max(axis=1) / 127
    scales = np.maximum(scales, min_scales).astype("float32")
    scales = scales.max(keepdims=True) if per_tensor else scales
    scaled = weights / scales[:, None]

    if axis == 0 and patches.shape[1] == weights.shape[1]:
        rounded = round_kernel(scaled, patches)
        offsets += scales * ((scaled - rounded) @ patches.mean(axis=0))
    else:  # Each group of outputs reads its own input channels.
        rounded = np.rint(scaled)
        taps, depth = kernel.shape[1] * kernel.shape[2], 1 if axis else kernel.shape[3]
        means = patches.mean(axis=0).reshape(taps, -1, depth).swapaxes(0, 1)  # (group, tap, c)
        errors = (scaled - rounded).reshape(len(means), -1, taps, depth)
        offsets += scales * np.einsum("gotc,gtc->go", errors, means).ravel()

    kernel = Tensor.from_data(
        np.moveaxis(rounded.reshape(by_output.shape), 0, axis), "int8", scales
    )
    kernel.axis, bias_scales = axis, scales * x.scale
    return [kernel, Tensor.from_data(np.rint(offsets / bias_scales), "int32", bias_scales)]


def _search_weight_scales(weights: np.ndarray) -> np.ndarray:
    """Return, for each short row of `weights`, the near-minimal scale of least rounding error."""
    scales = abs(weights).max(axis=1, keepdims=True) / np.arange(127, 95, -0.25)
    scaled = weights[:, None] / np.maximum(scales, 1e-30)[..., None]  # (row, scale, weight)
    errors = scales * np.linalg.norm(scaled - np.rint(scaled), axis=2)
    return np.asarray(scales[np.arange(len(scales)), errors.argmin(axis=1)])


def round_kernel(weights: np.ndarray, patches: np.ndarray) -> np.ndarray:
    """Round (output, input) `weights` one input at a time, feeding each error to later inputs.

    Inputs are correlated, especially adjacent pixels, so later weights can compensate. This is
    GPTQ (Frantar et al., arXiv:2210.17323), on independent blocks of inputs.
    """
    rounded = np.array(weights.T, "float32", order="C")
    for start in range(0, len(rounded), _BLOCK_SIZE):
        block, x = rounded[start : start + _BLOCK_SIZE], patches[:, start : start + _BLOCK_SIZE]
        x = x - x.mean(axis=0)
        covariance = (x.T @ x).astype("float64")
        # With few samples the covariance is rank-deficient. Damping regularizes its null space.
        damping = (0.001 + 0.05 * len(block) / len(x)) * covariance.diagonal().mean() + 1e-20
        covariance[np.diag_indices(len(block))] += damping
        # With covariance = U·Uᵀ for an upper triangular U, column i weights the earlier errors.
        upper = linalg.cholesky(covariance[::-1, ::-1], lower=True)[::-1, ::-1]
        feedback = np.ascontiguousarray((upper / upper.diagonal()).T, "float32")
        errors = np.zeros_like(block)
        for i, exact in enumerate(block.copy()):
            block[i] = np.rint(exact + feedback[i, :i] @ errors[:i]).clip(-127, 127)
            errors[i] = exact - block[i]
    return rounded.T
