"""Reference implementations of the layers, in NumPy and PyWavelets."""

import itertools

import numpy as np
import pywt
from support import assert_close, randomize_weights, to_numpy

from coshkeras.filters import ShearletBank, fourier_bessel_bases
from coshkeras.ops import from_complex, to_complex


def compute_shearlets(images, bank=ShearletBank()):  # noqa: B008
    spectra = np.fft.fft2(images.astype("complex128"), axes=(1, 2))[..., None]
    spectra = spectra * bank.spectra(*images.shape[1:3]).conj()[:, :, None]
    return np.fft.ifft2(spectra, axes=(1, 2)).reshape(*images.shape[:3], -1)


def extract_windows(x, size, strides=None, dilation_rate=None, padding="valid"):
    """Return (batch, *positions, channels, taps), along any number of axes."""
    ones = [1] * len(size)
    for axis, (k, s, d) in enumerate(
        zip(size, strides or ones, dilation_rate or ones, strict=True), 1
    ):
        n, span = x.shape[axis], (k - 1) * d + 1
        total = max((-(-n // s) - 1) * s + span - n, 0)
        margins = {
            "valid": (0, 0),
            "same": (total // 2, total - total // 2),
            "causal": (span - 1, 0),
        }
        x = np.pad(x, [margins[padding] if index == axis else (0, 0) for index in range(x.ndim)])
        x = np.lib.stride_tricks.sliding_window_view(x, span, axis)[..., ::d]
        x = x.take(range(0, x.shape[axis], s), axis)
    return x.reshape(*x.shape[: len(size) + 2], -1)


def expand_groups(kernel, inputs):
    """Return the full kernel, with zeros between the groups."""
    groups = inputs // kernel.shape[-2]
    mask = np.kron(np.eye(groups), np.ones((inputs // groups, kernel.shape[-1] // groups)))
    return np.tile(kernel, (groups, 1)) * mask


def compute_convolution(x, kernel, **geometry):
    windows = extract_windows(x, kernel.shape[:-2], **geometry)
    taps = expand_groups(kernel, x.shape[-1]).reshape(-1, x.shape[-1], kernel.shape[-1])
    return np.tensordot(windows, taps, ([-1, -2], [0, 1]))


def compute_transposed_convolution(x, kernel, strides, dilation_rate, padding):
    """Add a scaled kernel to the output for each pixel. "same" crops the output's center."""
    kernel, size = expand_groups(kernel, x.shape[-1]), np.array(x.shape[1:3])
    excess = np.maximum((np.array(kernel.shape[:2]) - 1) * dilation_rate + 1 - strides, 0)
    output = np.zeros((len(x), *(size * strides + excess), kernel.shape[-1]), complex)
    for pixel, tap in itertools.product(np.ndindex(*size), np.ndindex(kernel.shape[:2])):
        row, column = np.multiply(pixel, strides) + np.multiply(tap, dilation_rate)
        output[:, row, column] += x[:, *pixel] @ kernel[tap]
    (top, left), (rows, columns) = excess // 2, size * strides
    return output[:, top : top + rows, left : left + columns] if padding == "same" else output


def compute_max_pooling(z, size, strides, padding):
    windows = extract_windows(z, size, strides, padding=padding)
    best = (windows * windows.conj()).real.argmax(axis=-1, keepdims=True)
    return np.take_along_axis(windows, best, axis=-1)[..., 0]


def build_randomized(layer, x):
    layer.build(x.shape)
    return randomize_weights(layer)


def compute_layer_output(layer, x, geometry):
    """Return a convolution layer's expected output, computed from its stored weights."""
    to_array = to_complex if layer.complex_valued else to_numpy
    kernel, bias = map(to_array, layer.get_weights())
    if layer.num_bases:
        kernel = np.tensordot(fourier_bessel_bases(layer.kernel_size[0], len(kernel)), kernel, 1)
    assert_close(to_array(layer.kernel), kernel)
    outputs = compute_convolution(x, kernel, **geometry) + bias
    return from_complex(outputs) if layer.complex_valued else outputs


def compute_pyramid(x, wavelet, levels, mode="symmetric"):
    approximation, *details = pywt.wavedec2(x.astype("float64"), wavelet, mode, levels, axes=(1, 2))
    return [approximation, *(np.concatenate(level, axis=-1) for level in details)]


def contract_tensor_train(cores):
    matrix = np.ones((1, 1, 1))
    for core in cores:
        matrix = np.einsum("ijr,rkls->ikjls", matrix, core)
        matrix = matrix.reshape(np.prod(matrix.shape[:2]), -1, core.shape[-1])
    return matrix[..., 0]
