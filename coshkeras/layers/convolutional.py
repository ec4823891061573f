"""Convolutions: complex, transposed, and decomposed into Fourier-Bessel bases."""

import operator
from typing import Any

import keras
import numpy as np
from keras import ops

from coshkeras import activations
from coshkeras.layers.base import (
    AFFINE_ARGUMENTS,
    AffineLayer,
    Size,
    SpatialLayer,
    compute_activation_width,
    register,
    select_arguments,
    warn_if_inexact,
)
from coshkeras.ops.convolution import (
    Window,
    compute_transposed_margins,
    convolve_complex,
    convolve_grouped,
    convolve_transposed,
)
from coshkeras.ops.decomposed import convolve_decomposed, expand_bases, get_bases
from coshkeras.ops.layout import FeatureMaps
from coshkeras.ops.tensors import Shape, Tensor
from coshkeras.utils.validation import check_choice, check_integer, check_integers

GEOMETRY_ARGUMENTS = "filters", "kernel_size", "strides", "padding", "dilation_rate", "groups"
# Activations that accept the channels on any axis.
LAYOUT_INDEPENDENT_ACTIVATIONS = (*activations.ELEMENTWISE, activations.modulus)


class Convolution(AffineLayer, SpatialLayer):
    """Holds a convolution's geometry and weights: a full kernel, or `num_bases` coefficients."""

    config_attributes: tuple[str, ...] = (*GEOMETRY_ARGUMENTS, "pool_size")
    paddings: tuple[str, ...] = ("valid", "same")

    def __init__(
        self,
        complex_valued: bool,
        num_bases: int | None,
        filters: int,
        kernel_size: Size,
        strides: Size,
        padding: str,
        dilation_rate: Size,
        groups: int,
        pool_size: Size = 1,
        **kwargs: Any,
    ) -> None:
        super().__init__(complex_valued, **kwargs)
        self.filters = check_integer("filters", filters)
        self.kernel_size = check_integers("kernel_size", kernel_size, self.rank)
        self.strides = check_integers("strides", strides, self.rank)
        self.padding = check_choice("padding", str(padding).lower(), self.paddings)
        self.dilation_rate = check_integers("dilation_rate", dilation_rate, self.rank)
        self.groups = check_integer("groups", groups)
        self._check_groups_divide("`filters`", self.filters)
        self.pool_size = check_integers("pool_size", pool_size, self.rank)
        self.num_bases = None if num_bases is None else check_integer("num_bases", num_bases)
        if self.num_bases:
            if self.kernel_size[0] != self.kernel_size[1]:
                raise ValueError(
                    f"`kernel_size` must be square with `num_bases`. Received: {kernel_size=}"
                )
            get_bases(self.kernel_size[0], self.num_bases)

    def _check_groups_divide(self, description: str, count: int) -> None:
        if count % self.groups:
            raise ValueError(
                f"`groups` must divide {description}, {count}. Received: groups={self.groups}"
            )

    @property
    def window(self) -> Window:
        geometry = self.kernel_size, self.strides, self.dilation_rate
        size, strides, dilation = (tuple(sizes) for sizes in geometry)
        return Window(size, strides, dilation, self.padding)

    def build(self, input_shape: Shape) -> None:
        self.compute_output_shape(input_shape)
        name, kernel_axes = (
            ("coefficients", (self.num_bases,)) if self.num_bases else ("kernel", self.kernel_size)
        )
        input_channels = self.check_input_width(input_shape)
        self._check_groups_divide(
            f"the {'complex ' * self.complex_valued}input channels", input_channels
        )
        shape = (*kernel_axes, input_channels // self.groups, self.parts * self.filters)
        self.stored_kernel = self.add_kernel(name, shape)
        self.bias = self.add_bias(self.parts * self.filters)

    @property
    def kernel(self) -> Tensor:
        """The full kernel: (*kernel_size, inputs / groups, filters), or 2·filters if complex."""
        if self.num_bases:
            return expand_bases(self.stored_kernel, self.kernel_size[0])
        return self.stored_kernel

    def convolve_inputs(self, x: Tensor) -> FeatureMaps:
        if self.num_bases and self.groups == 1 and None not in tuple(x.shape)[1:]:
            maps = convolve_decomposed(x, self.stored_kernel, self.window, self.complex_valued)
        elif self.complex_valued:
            maps = convolve_complex(x, ops.convert_to_tensor(self.kernel), self.window)
        else:
            maps = convolve_grouped(x, self.kernel, self.window, self.parts)
        return maps.add_bias(self.bias)

    def call(self, inputs: Tensor) -> Tensor:
        maps = self.convolve_inputs(inputs)
        return activate_and_pool(maps, self.activation, self.pool_size).to_tensor()

    def compute_output_size(self, size: Shape) -> Shape:
        pairs = zip(self.window.compute_output_size(*size), self.pool_size, strict=True)
        return tuple(length and length // pool for length, pool in pairs)

    def compute_output_shape(self, input_shape: Shape) -> Shape:
        size = self.compute_output_size(self.get_spatial_size(input_shape))
        if 0 in size:
            raise ValueError(
                f"The input is too small for kernel_size={self.kernel_size}, dilation_rate="
                f"{self.dilation_rate} and pool_size={self.pool_size}. Received: {input_shape=}"
            )
        channels = compute_activation_width(self.activation, self.parts * self.filters)
        return (input_shape[0], *size, channels)


def get_fused_pool_width(activation: activations.Activation, pool_size: tuple[int, ...]) -> int:
    """Return the pool's width if `activate_and_pool` pools before it transposes, else 1."""
    return pool_size[1] if activation in LAYOUT_INDEPENDENT_ACTIVATIONS else 1


def activate_and_pool(
    maps: FeatureMaps, activation: activations.Activation, pool_size: tuple[int, ...]
) -> FeatureMaps:
    """Apply `activation` and average pooling, in the axis order of `maps` if possible."""
    if activation == activations.modulus:
        maps = FeatureMaps(activations.modulus(maps.values, maps.axes.index("c")), maps.axes)
    elif activation in activations.ELEMENTWISE:
        maps = FeatureMaps(activation(maps.values), maps.axes)
    else:
        maps = FeatureMaps.from_tensor(activation(maps.to_tensor()))
    return maps.apply_average_pool(tuple(pool_size))


class _ComplexConvolution(Convolution):
    def __init__(
        self,
        filters: int,
        kernel_size: Size,
        strides: Size = 1,
        padding: str = "valid",
        *,
        dilation_rate: Size = 1,
        groups: int = 1,
        pool_size: Size = 1,
        activation: Any = None,
        use_bias: bool = True,
        kernel_initializer: Any = None,
        bias_initializer: Any = "zeros",
        kernel_regularizer: Any = None,
        bias_regularizer: Any = None,
        kernel_constraint: Any = None,
        bias_constraint: Any = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(
            True,
            None,
            **select_arguments(locals(), *GEOMETRY_ARGUMENTS, "pool_size", *AFFINE_ARGUMENTS),
        )


@register
class ComplexConv1D(_ComplexConvolution):
    """Applies `ComplexConv2D`'s convolution to signals, such as I/Q samples.

    Args:
        padding: "valid", "same", or "causal", with which no output depends on a later input.

    Shapes: (batch, steps, 2·inputs) -> (batch, new steps, 2·filters).

    >>> tuple(ComplexConv1D(4, 3, padding="causal", dilation_rate=2)(np.ones((1, 9, 2))).shape)
    (1, 9, 8)
    """

    rank = 1
    paddings = (*Convolution.paddings, "causal")


@register
class ComplexConv2D(_ComplexConvolution):
    """Convolves images with complex weights. The kernel is neither flipped nor conjugated.

    Args:
        filters: Complex output channels.
        kernel_size: The kernel's rows and columns.
        dilation_rate: May be combined with strides.
        groups: Splits the complex inputs and the filters into this many separate groups.
        pool_size: Average pooling after the activation. The result equals that of a separate
            `AveragePooling2D`, and is faster.
        kernel_initializer: Defaults to "complex_glorot". The other arguments are as for
            `keras.layers.Conv2D`.

    Shapes: (batch, height, width, 2·inputs) -> (batch, rows, columns, 2·filters). `kernel` is
    (*kernel_size, inputs / groups, 2·filters).

    >>> tuple(ComplexConv2D(4, 3, activation="cardioid")(np.ones((1, 8, 8, 2))).shape)
    (1, 6, 6, 8)
    """


@register
class ComplexConv3D(_ComplexConvolution):
    """Applies `ComplexConv2D`'s convolution to volumes.

    Shapes: (batch, depth, height, width, 2·inputs) -> (batch, slices, rows, columns, 2·filters).

    >>> tuple(ComplexConv3D(4, 3)(np.ones((1, 5, 6, 7, 2))).shape)
    (1, 3, 4, 5, 8)
    """

    rank = 3


@register
class ComplexConv2DTranspose(Convolution):
    """Upsamples images by `strides`, with a transposed convolution that has complex weights.

    Each pixel adds the kernel, times itself and not conjugated, to the output. Sizes and
    alignment are those of `keras.layers.Conv2DTranspose`.

    Args:
        output_padding: Rows and columns to add at the end, each less than its stride. The other
            arguments are as for `ComplexConv2D`.

    Shapes: (batch, height, width, 2·inputs) -> (batch, rows, columns, 2·filters). `kernel` is
    (*kernel_size, inputs / groups, 2·filters) as in `ComplexConv2D`; Keras's has the inputs last.

    >>> tuple(ComplexConv2DTranspose(4, 3, 2, "same")(np.ones((1, 8, 8, 2))).shape)
    (1, 16, 16, 8)
    """

    config_attributes = (*GEOMETRY_ARGUMENTS, "output_padding")

    def __init__(
        self,
        filters: int,
        kernel_size: Size,
        strides: Size = 1,
        padding: str = "valid",
        *,
        output_padding: Size | None = None,
        dilation_rate: Size = 1,
        groups: int = 1,
        activation: Any = None,
        use_bias: bool = True,
        kernel_initializer: Any = None,
        bias_initializer: Any = "zeros",
        kernel_regularizer: Any = None,
        bias_regularizer: Any = None,
        kernel_constraint: Any = None,
        bias_constraint: Any = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(
            True, None, **select_arguments(locals(), *GEOMETRY_ARGUMENTS, *AFFINE_ARGUMENTS)
        )
        self.output_padding = None
        if output_padding is not None:
            self.output_padding = check_integers("output_padding", output_padding, self.rank, 0)
            if any(map(operator.ge, self.output_padding, self.strides, strict=True)):
                raise ValueError(
                    f"`output_padding` must be less than the strides, {self.strides}. "
                    f"Received: {output_padding=}"
                )

    def convolve_inputs(self, x: Tensor) -> FeatureMaps:
        kernel = ops.convert_to_tensor(self.kernel)
        return convolve_transposed(x, kernel, self.window, self.output_padding).add_bias(self.bias)

    def compute_output_size(self, size: Shape) -> Shape:
        margins = compute_transposed_margins(self.window, self.output_padding)
        return tuple(
            length and length * stride + excess
            for length, stride, (_, excess) in zip(size, self.strides, margins, strict=True)
        )


@register
class DCFConv(Convolution):
    """Convolves with kernels that are sums of a few Fourier-Bessel bases (Qiu et al., 2018).

    kernel[:, :, i, o] = Σ_b bases[:, :, b] · coefficients[b, i, o], and only the coefficients
    are stored and learned.

    Args:
        filters: Output channels, real or complex.
        kernel_size: The kernel's side, which must be odd.
        num_bases: The number of bases, lowest frequency first (the paper's K).
        complex_valued: Whether inputs, coefficients and outputs are complex.
        kernel_initializer: Defaults to "complex_glorot" if complex, else "glorot_uniform". The
            other arguments are as for `ComplexConv2D`.

    >>> layer = DCFConv(4, 5)
    >>> tuple(layer(np.ones((1, 8, 8, 2))).shape), layer.count_params()
    ((1, 4, 4, 4), 28)
    """

    config_attributes = (*Convolution.config_attributes, "num_bases", "complex_valued")

    def __init__(
        self,
        filters: int,
        kernel_size: Size,
        num_bases: int = 3,
        complex_valued: bool = False,
        *,
        strides: Size = 1,
        padding: str = "valid",
        dilation_rate: Size = 1,
        groups: int = 1,
        pool_size: Size = 1,
        activation: Any = None,
        use_bias: bool = True,
        kernel_initializer: Any = None,
        bias_initializer: Any = "zeros",
        kernel_regularizer: Any = None,
        bias_regularizer: Any = None,
        kernel_constraint: Any = None,
        bias_constraint: Any = None,
        **kwargs: Any,
    ) -> None:
        shared = select_arguments(locals(), *GEOMETRY_ARGUMENTS, "pool_size", *AFFINE_ARGUMENTS)
        super().__init__(complex_valued, check_integer("num_bases", num_bases), **shared)

    @classmethod
    def from_conv(
        cls, conv: Any, num_bases: int = 3, *, tolerance: float | None = 0.1, **kwargs: Any
    ) -> DCFConv:
        """Return the least-squares approximation of a trained convolution by `num_bases` bases.

        Args:
            conv: A built `keras.layers.Conv2D` or `ComplexConv2D`, with an odd, square kernel.
                The new layer takes its geometry, activation, bias and dtype policy.
            num_bases: The number of bases. The part of the kernel outside their span is lost.
            tolerance: A larger relative error of the kernel gives a warning. `None` gives none.
            **kwargs: Further arguments of the new layer, such as `name`.
        """
        if not isinstance(conv, keras.layers.Conv2D | ComplexConv2D) or not conv.built:
            raise ValueError(f"`conv` must be a built Conv2D or ComplexConv2D. Received: {conv=}")
        config = conv.get_config()
        names = *Convolution.config_attributes, "use_bias", "data_format", "dtype"
        inherited = {name: config[name] for name in names if name in config}
        inherited |= {"activation": conv.activation, "num_bases": num_bases}
        layer = cls(complex_valued=isinstance(conv, ComplexConv2D), **inherited | kwargs)
        kernel = ops.convert_to_numpy(conv.kernel)
        size, _, *channels = kernel.shape
        layer.build((None, None, None, layer.parts * layer.groups * channels[0]))
        # The bases are real, so the real and imaginary parts are fitted independently.
        bases = get_bases(size, num_bases).reshape(-1, num_bases)
        taps = kernel.reshape(len(bases), -1).astype("float64")
        coefficients = np.linalg.lstsq(bases, taps)[0]
        error_norm, norm = (float(np.linalg.norm(x)) for x in (bases @ coefficients - taps, taps))
        warn_if_inexact(conv.name, error_norm, norm, tolerance, f"{num_bases=}")
        biases = [ops.convert_to_numpy(conv.bias)] if conv.use_bias else []
        layer.set_weights([coefficients.reshape(num_bases, *channels), *biases])
        return layer
