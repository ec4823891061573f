"""Real, complex, grouped and transposed convolutions along any number of axes."""

import math
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import keras
import numpy as np
from keras import ops

from coshkeras.filters.matrices import build_complex_dft
from coshkeras.ops.complex import join_parts, to_block_matrix
from coshkeras.ops.dispatch import Target, apply_rule, is_xla_on_cpu
from coshkeras.ops.layout import FeatureMaps
from coshkeras.ops.tensors import (
    Shape,
    Tensor,
    broadcast_matmul,
    estimate_batch_size,
    make_constant,
)

# A built-in convolution reuses its operands better than a chain of small products does, so
# another method must need this many times fewer multiply-adds.
MIN_COST_RATIO = 2
_MAX_SPECTRUM_SIZE = 2**23
_MAX_SEPARATE_GROUPS = 16  # Each group is an op to compile.
_MERGED_GROUP_WIDTH = 16  # XLA is no faster on fewer input channels than this.


class Window(NamedTuple):
    """Describes a sliding window. Axis 0 is the first spatial axis."""

    size: tuple[int, ...]
    strides: tuple[int, ...] = (1, 1)
    dilation: tuple[int, ...] = (1, 1)
    padding: str = "valid"

    @property
    def axes(self) -> range:
        return range(len(self.size))

    def get_tap_offsets(self, axis: int) -> range:
        return range(0, self.size[axis] * self.dilation[axis], self.dilation[axis])

    def compute_padding(self, axis: int, length: Any) -> tuple[Any, Any]:
        """Return the padding before and after `axis`. A dynamic `length` is a tensor."""
        stride, last_offset = self.strides[axis], self.get_tap_offsets(axis)[-1]
        if self.padding != "same":
            return last_offset if self.padding == "causal" else 0, 0
        excess = last_offset - (length - 1) % stride
        total = (excess + abs(excess)) // 2  # max(excess, 0), for tensors too.
        return total // 2, total - total // 2

    def get_start_indices(self, axis: int, length: int) -> range:
        """Return the index of each window's first pixel. It is negative inside the padding."""
        before, after = self.compute_padding(axis, length)
        return range(-before, length + after - self.get_tap_offsets(axis)[-1], self.strides[axis])

    def compute_output_size(self, *lengths: Any) -> tuple[Any, ...]:
        """Return the number of windows along each axis, or `None` for an unknown length."""
        return tuple(n and len(self.get_start_indices(axis, n)) for axis, n in enumerate(lengths))

    def pad_inputs(self, x: Tensor) -> Tensor:
        """Pad `x`, so that a "valid" window on the result equals this window on `x`."""
        lengths = ops.shape(x)[1:-1]
        for axis in self.axes if self.padding != "valid" else ():
            x = _pad_axis(x, axis, *self.compute_padding(axis, lengths[axis]))
        return x

    def slice_taps(self, padded: Tensor, axis: int) -> list[Tensor]:
        """Return, for each tap along `axis`, the slice of `padded` that it is applied to."""
        offsets, stride = self.get_tap_offsets(axis), self.strides[axis]
        return [_slice_axis(padded, axis, i, i - offsets[-1] or None, stride) for i in offsets]


def _slice_axis(x: Tensor, axis: int, start: int, stop: int | None, step: int = 1) -> Tensor:
    return x[(slice(None),) * (axis + 1) + (slice(start, stop, step),)]


def _pad_axis(x: Tensor, axis: int, before: Any, after: Any) -> Tensor:
    """Pad the spatial `axis` of `x` with zeros. A negative count crops instead."""
    if isinstance(before, int) and min(before, after) < 0:
        x = _pad_axis(x, axis, max(before, 0), max(after, 0))
        return _slice_axis(x, axis, max(-before, 0), min(after, 0) or None)
    if isinstance(before, int) and before == after == 0:
        return x
    padding = [(before, after) if index == axis + 1 else (0, 0) for index in range(len(x.shape))]
    # The reshape restores the static sizes, which TensorFlow loses if `padding` holds tensors.
    sizes = [size + sum(pair) for size, pair in zip(ops.shape(x), padding, strict=True)]
    return ops.reshape(ops.pad(x, padding), sizes)


def convolve_builtin(x: Tensor, kernel: Tensor, window: Window) -> Tensor:
    """Apply the backend's convolution, with a real (*size, in, out) `kernel`."""
    if window.padding == "causal":
        x, window = window.pad_inputs(x), window._replace(padding="valid")
    if max(window.strides) > 1 and max(window.dilation) > 1:
        # Not every backend supports both, so dilate the kernel with zeros instead.
        for axis in window.axes:
            offsets = window.get_tap_offsets(axis)
            dilation = make_constant(np.eye(offsets[-1] + 1)[offsets], kernel)
            kernel = ops.moveaxis(ops.tensordot(kernel, dilation, ([axis], [0])), -1, axis)
        window = window._replace(dilation=(1,) * len(window.size))
    return ops.conv(x, kernel, window.strides, window.padding, "channels_last", window.dilation)


def _convolve_real(x: Tensor, kernel: Tensor, window: Window) -> Tensor:
    return apply_rule(select_real_method, x.shape, is_xla_on_cpu(x))(x, kernel, window)


def select_real_method(
    shape: Shape, is_xla: bool, target: Target
) -> Callable[[Tensor, Tensor, Window], Tensor]:
    is_static_volume = len(shape) == 5 and None not in tuple(shape)[1:]
    use_images = is_static_volume and is_xla and target is Target.KERAS
    return _convolve_as_images if use_images else convolve_builtin


def _convolve_as_images(x: Tensor, kernel: Tensor, window: Window) -> Tensor:
    """Convolve volumes by a 2D convolution, which XLA runs faster than a 3D one on a CPU."""
    # The depth axis joins the batch, and the depth taps become further input channels.
    x = ops.concatenate(window.slice_taps(window.pad_inputs(x), 0), axis=-1)
    kernel = ops.concatenate(ops.unstack(kernel, window.size[0]), axis=-2)
    window_2d = Window(window.size[1:], window.strides[1:], window.dilation[1:])
    images = convolve_builtin(ops.reshape(x, (-1, *x.shape[2:])), kernel, window_2d)
    return ops.reshape(images, (-1, x.shape[1], *images.shape[1:]))


def should_avoid_builtin(is_xla: bool, target: Target) -> bool:
    """Return whether to use the next two functions. XLA's CPU convolution gradients are slow."""
    return is_xla and target is Target.KERAS


def convolve_patches(images: Tensor, kernel: Tensor, window: Window) -> Tensor:
    """Convolve images of a static size, by one gather and one matrix product."""
    rows, columns = window.compute_output_size(*images.shape[1:3])
    x = window.pad_inputs(images)
    _, height, width, channels = x.shape
    if (height, width) != (rows, columns):
        y_taps, x_taps = (  # (output, tap) along each axis.
            np.add.outer(np.arange(count) * window.strides[axis], window.get_tap_offsets(axis))
            for axis, count in enumerate((rows, columns))
        )
        pixels = y_taps[:, None, :, None] * width + x_taps[:, None]  # (row, column, y tap, x tap)
        x = ops.take(ops.reshape(x, (-1, height * width, channels)), pixels.ravel(), axis=1)
    matrix = ops.reshape(kernel, (-1, kernel.shape[-1]))  # (tap·in, out)
    outputs = ops.matmul(ops.reshape(x, (-1, matrix.shape[0])), matrix)
    return ops.reshape(outputs, (-1, rows, columns, kernel.shape[-1]))


def convolve_depthwise_by_slices(images: Tensor, kernel: Tensor, window: Window) -> Tensor:
    """Convolve each channel with its own filter of a (height, width, channels, 1) `kernel`."""
    first, *others = (
        pixels * kernel[y, x, :, 0]
        for y, rows in enumerate(window.slice_taps(window.pad_inputs(images), 0))
        for x, pixels in enumerate(window.slice_taps(rows, 1))
    )
    return sum(others, first)


def convolve_grouped(x: Tensor, kernel: Tensor, window: Window, parts: int) -> FeatureMaps:
    """Convolve with a (*size, in / groups, parts·out) `kernel`. `parts` is 2 if it is complex."""
    groups = x.shape[-1] // (parts * kernel.shape[-2])
    if groups == 1:
        return FeatureMaps.from_tensor(_convolve_real(x, _to_real_kernel(kernel, parts), window))
    # TensorFlow compiles every grouped convolution with XLA, whose CPU kernel for it is slow.
    is_xla = is_xla_on_cpu(x) or keras.backend.backend() == "tensorflow"
    method = apply_rule(select_groups_method, groups, kernel.shape[-2], is_xla)
    return FeatureMaps.from_tensor(method(x, kernel, window, parts, groups))


def select_groups_method(
    groups: int, group_width: int, is_xla: bool, target: Target
) -> Callable[[Tensor, Tensor, Window, int, int], Tensor]:
    if target is not Target.KERAS:
        return _convolve_each_group
    has_few_groups = groups // _count_merged_groups(groups, group_width) <= _MAX_SEPARATE_GROUPS
    return _convolve_merged_groups if is_xla and has_few_groups else _convolve_all_groups


def _to_real_kernel(kernel: Tensor, parts: int) -> Tensor:
    return to_block_matrix(kernel) if parts == 2 else kernel


def _swap_channel_factors(x: Tensor, outer: int, inner: int) -> Tensor:
    """Reorder the channels from (outer, inner, rest) to (inner, outer, rest)."""
    if 1 in (outer, inner):
        return x
    factored = ops.reshape(x, (-1, outer, inner, x.shape[-1] // (outer * inner)))
    return ops.reshape(ops.swapaxes(factored, 1, 2), ops.shape(x))


def _convolve_all_groups(
    x: Tensor, kernel: Tensor, window: Window, parts: int, groups: int
) -> Tensor:
    x = _swap_channel_factors(x, parts, groups)
    kernel = _swap_channel_factors(_to_real_kernel(kernel, parts), parts, groups)
    return _swap_channel_factors(convolve_builtin(x, kernel, window), groups, parts)


def _convolve_each_group(
    x: Tensor, kernel: Tensor, window: Window, parts: int, groups: int
) -> Tensor:
    def split_groups(z: Tensor) -> list[Tensor]:
        slices = ops.split(z, parts * groups, axis=-1)
        return [ops.concatenate(slices[group::groups], axis=-1) for group in range(groups)]

    pairs = zip(split_groups(x), split_groups(_to_real_kernel(kernel, parts)), strict=True)
    outputs = [ops.split(_convolve_real(*pair, window), parts, axis=-1) for pair in pairs]
    return ops.concatenate([output[part] for part in range(parts) for output in outputs], axis=-1)


def _count_merged_groups(groups: int, group_width: int) -> int:
    """Return how many groups of `group_width` input channels to merge into one convolution."""
    maximum = max(1, _MERGED_GROUP_WIDTH // group_width)
    return max(count for count in range(1, maximum + 1) if groups % count == 0)


def _convolve_merged_groups(
    x: Tensor, kernel: Tensor, window: Window, parts: int, groups: int
) -> Tensor:
    """Merge narrow groups into wider ones, which have block-diagonal kernels."""
    *_, group_width, output_width = kernel.shape
    count = _count_merged_groups(groups, group_width)
    blocks = np.kron(np.eye(count), np.ones((group_width, output_width // (parts * groups))))
    mask = make_constant(np.tile(blocks, parts * groups // count), kernel)
    kernel = ops.concatenate([kernel] * count, axis=-2) * mask
    return _convolve_each_group(x, kernel, window, parts, groups // count)


def convolve_complex(x: Tensor, kernel: Tensor, window: Window) -> FeatureMaps:
    """Convolve with a complex (*size, in / groups, 2·out) `kernel`."""
    return apply_rule(select_complex_method, x.shape, kernel.shape, window)(x, kernel, window)


def select_complex_method(
    shape: Shape, kernel_shape: Shape, window: Window, target: Target
) -> Callable[[Tensor, Tensor, Window], FeatureMaps]:
    *size, input_width, output_width = kernel_shape
    supports_dft = len(size) == 2 and None not in tuple(shape)[1:] and shape[-1] == 2 * input_width
    use_dft = (
        supports_dft and target is Target.KERAS and is_dft_cheaper(shape, output_width, window)
    )
    return convolve_by_dft if use_dft else _convolve_block_matrix


def _convolve_block_matrix(x: Tensor, kernel: Tensor, window: Window) -> FeatureMaps:
    return convolve_grouped(x, kernel, window, parts=2)


def is_dft_cheaper(shape: Shape, output_width: int, window: Window) -> bool:
    """Return whether `convolve_by_dft` saves `MIN_COST_RATIO` times the multiply-adds."""
    _, height, width, input_width = shape
    tap_count, channel_pairs = math.prod(window.size), input_width * output_width
    direct_cost = math.prod(window.compute_output_size(height, width)) * tap_count * channel_pairs
    lengths = _compute_dft_length(window, 0, height), _compute_dft_length(window, 1, width)
    spectrum_size = math.prod(lengths) * channel_pairs
    transform_cost = 2 * math.prod(lengths) * sum(lengths) * (input_width + output_width)
    # The kernel is transformed once per call, so that cost is amortized over the batch.
    kernel_cost = 2 * spectrum_size * tap_count / estimate_batch_size(shape)
    dft_cost = spectrum_size + transform_cost + kernel_cost
    return spectrum_size <= _MAX_SPECTRUM_SIZE and dft_cost * MIN_COST_RATIO <= direct_cost


def _compute_dft_length(window: Window, axis: int, length: int) -> int:
    """Return the shortest DFT length at which no window wraps around onto a pixel."""
    starts = window.get_start_indices(axis, length)
    return max(length - starts[0], starts[-1] + window.get_tap_offsets(axis)[-1] + 1)


def convolve_by_dft(images: Tensor, kernel: Tensor, window: Window) -> FeatureMaps:
    """Convolve in the domain of a complex 2D DFT, by one matrix product per frequency."""
    _, height, width, inputs = images.shape
    outputs = kernel.shape[-1]
    lengths = _compute_dft_length(window, 0, height), _compute_dft_length(window, 1, width)
    row_dft, column_dft, kernel_dft, column_inverse, row_inverse = (
        make_constant(matrix, images)
        for matrix in _build_dft_matrices(window, height, width, lengths)
    )
    # (tap·part, out·in) -> (fh·fw, part·out, part·in)
    taps = ops.reshape(kernel, (-1, inputs // 2, 2, outputs // 2))
    taps = ops.reshape(ops.transpose(taps, (0, 2, 3, 1)), (-1, inputs * outputs // 4))
    spectrum = ops.reshape(ops.matmul(kernel_dft, taps), (-1, 2, outputs // 2, inputs // 2))
    real, imag = ops.unstack(spectrum, 2, axis=1)
    blocks = ops.concatenate([join_parts(real, -imag), join_parts(imag, real)], axis=1)

    # Each product contracts the part axis together with the adjacent spatial axis.
    x = ops.matmul(
        row_dft, ops.reshape(FeatureMaps(images).transpose_axes("hcwn"), (2 * height, -1))
    )
    x = ops.swapaxes(ops.reshape(x, (2 * lengths[0], inputs // 2, width, -1)), 1, 2)
    x = ops.reshape(x, (lengths[0], 2 * width, -1))
    x = broadcast_matmul(column_dft, x)  # (fh, fw·part, c·n)
    x = ops.matmul(blocks, ops.reshape(x, (math.prod(lengths), inputs, -1)))
    x = broadcast_matmul(column_inverse, ops.reshape(x, (lengths[0], 2 * lengths[1], -1)))
    x = ops.matmul(row_inverse, ops.reshape(x, (2 * lengths[0], -1)))  # (h·part, w·out·n)

    rows, columns = window.compute_output_size(height, width)
    x = ops.swapaxes(ops.reshape(x, (rows, 2, columns, outputs // 2, -1)), 1, 2)
    return FeatureMaps(ops.reshape(x, (rows, columns, outputs, -1)), "hwcn")


@lru_cache(maxsize=32)
def _build_dft_matrices(
    window: Window, height: int, width: int, lengths: tuple[int, int]
) -> list[np.ndarray]:
    """Build the five constant matrices of `convolve_by_dft`, in the order of their use."""
    rows, columns = lengths
    # Keras's convolution is a correlation, so the kernel's transform has the opposite sign.
    row_taps, column_taps = (
        build_complex_dft(lengths[axis], tuple(window.get_tap_offsets(axis)), 1) for axis in (0, 1)
    )
    row_inverse, column_inverse = (
        build_complex_dft(lengths[axis], tuple(window.get_start_indices(axis, size)), 1)
        for axis, size in enumerate((height, width))
    )
    return [
        build_complex_dft(rows, tuple(range(height)), -1).swapaxes(2, 3).reshape(2 * rows, -1),
        build_complex_dft(columns, tuple(range(width)), -1).reshape(2 * columns, -1),
        np.einsum("yabi,xbcj->yxaijc", row_taps, column_taps).reshape(2 * rows * columns, -1),
        column_inverse.transpose(1, 3, 0, 2).reshape(-1, 2 * columns) / columns,
        row_inverse.transpose(3, 1, 0, 2).reshape(-1, 2 * rows) / rows,
    ]


def compute_transposed_margins(
    window: Window, output_padding: Sequence[int] | None
) -> list[tuple[int, int]]:
    """Return for each axis the leading outputs that Keras crops, and outputs - inputs·stride."""
    margins, is_same = [], window.padding == "same"
    for axis, stride in enumerate(window.strides):
        span = window.get_tap_offsets(axis)[-1] + 1
        if output_padding is None:
            excess = 0 if is_same else max(span - stride, 0)
        else:
            excess = (span % 2 if is_same else span) - stride + output_padding[axis]
        margins.append((max(span - stride - excess, 0) // 2, excess))
    return margins


def convolve_transposed(
    x: Tensor, kernel: Tensor, window: Window, output_padding: Sequence[int] | None
) -> FeatureMaps:
    """Compute out[stride·i + dilation·t - cropped] += x[i] · kernel[t], in complex numbers.

    Each phase of the stride is one ordinary convolution. No inserted zero is multiplied, and
    groups and dilation work on every backend.
    """
    margins = compute_transposed_margins(window, output_padding)
    # The taps of one phase are this far apart on the input.
    spacing = [d // math.gcd(d, s) for d, s in zip(window.dilation, window.strides, strict=True)]

    def convolve_phases(axis: int, x: Tensor, kernel: Tensor) -> Tensor:
        """Return the output along `axis` and later axes, for one phase of each earlier axis."""
        if axis not in window.axes:
            phase_window = Window(tuple(kernel.shape[:-2]), (1,) * axis, tuple(spacing))
            return convolve_complex(x, kernel, phase_window).to_tensor()
        stride, (cropped, excess) = window.strides[axis], margins[axis]
        extra_steps = math.ceil(excess / stride)
        phases = {}
        for phase in range(stride):
            # Output stride·i + phase reads input i + offset through the tap at that offset.
            steps = [divmod(phase + cropped - tap, stride) for tap in window.get_tap_offsets(axis)]
            taps = {offset: tap for tap, (offset, remainder) in enumerate(steps) if not remainder}
            if taps:
                shifted = _pad_axis(x, axis, -min(taps), max(taps) + extra_steps)
                reversed_taps = ops.take(kernel, [taps[offset] for offset in sorted(taps)], axis)
                phases[phase] = convolve_phases(axis + 1, shifted, reversed_taps)
        zeros = ops.zeros_like(phases[min(phases)])
        shape = list(ops.shape(zeros))
        shape[axis + 1] *= stride
        interleaved = ops.stack([phases.get(phase, zeros) for phase in range(stride)], axis + 2)
        return _pad_axis(ops.reshape(interleaved, shape), axis, 0, excess - extra_steps * stride)

    return FeatureMaps.from_tensor(convolve_phases(0, x, kernel))
