"""The complex shearlet transform, alone and fused with a convolution."""

import math
from dataclasses import asdict, fields
from typing import Any

from keras import ops

from coshkeras import activations
from coshkeras.filters.shearlets import ShearletBank, TwoSidedBank
from coshkeras.layers.base import (
    AFFINE_ARGUMENTS,
    ImageLayer,
    Size,
    compute_activation_width,
    register,
    select_arguments,
)
from coshkeras.layers.convolutional import (
    LAYOUT_INDEPENDENT_ACTIVATIONS,
    Convolution,
    activate_and_pool,
    get_fused_pool_width,
)
from coshkeras.ops.chunks import map_in_chunks
from coshkeras.ops.complex import count_complex_channels, to_block_matrix
from coshkeras.ops.layout import FeatureMaps
from coshkeras.ops.shearlets import convolve_shearlets, join_planes, transform_planes
from coshkeras.ops.tensors import Shape, Tensor
from coshkeras.utils.validation import check_integers

# The arguments of `BankLayer`.
BANK_ARGUMENTS = tuple(field.name for field in fields(ShearletBank))


class BankLayer(ImageLayer):
    """Takes and serializes the arguments of a `ShearletBank`."""

    def __init__(self, **kwargs: Any) -> None:
        bank = ShearletBank(*map(kwargs.pop, BANK_ARGUMENTS))
        super().__init__(**kwargs)
        self.bank = bank

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), **asdict(self.bank)}


class _Transform(BankLayer):
    """Applies the shearlet transform to real or complex images."""

    def __init__(self, complex_images: bool, two_sided: bool, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.complex_images, self.two_sided = bool(complex_images), bool(two_sided)
        if two_sided and not complex_images:
            raise ValueError(
                "`two_sided` requires `complex_images=True`, since a real image's spectrum is "
                f"conjugate-symmetric. Received: {two_sided=}, {complex_images=}"
            )
        if two_sided:
            self.bank = TwoSidedBank(**asdict(self.bank))

    def count_image_channels(self, shape: Shape) -> int:
        """Return the number of real or complex channels of the images."""
        channels = self.get_image_shape(shape)[2]
        return count_complex_channels(channels) if self.complex_images else channels

    def transform_planes(self, images: Tensor, pool_width: int = 1) -> FeatureMaps:
        return transform_planes(images, self.bank, 2 if self.complex_images else 1, pool_width)

    def join_planes(self, planes: FeatureMaps, images: Tensor) -> Tensor:
        return join_planes(planes, self.count_image_channels(images.shape), len(self.bank))


@register
class CoShRem(_Transform):
    """Computes the complex shearlet transform: `ifft2(fft2(x) · conj(ψ))` for each filter ψ.

    It is circular and keeps the image's size. It has no weights. The first six
    arguments are those of `coshkeras.filters.ShearletBank`, and give S = 20 filters by default.

    Args:
        activation: Applied to the coefficients; "modulus" gives local energy.
        pool_size: Average pooling after the activation.
        complex_images: Whether the input is a complex tensor. The transform is then linear over
            the complex numbers: T(iz) = i·T(z).
        two_sided: For complex images. Each filter covers one half of the frequency plane, which
            suffices for a real image. This adds, at each scale, the filters of the other half,
            and so doubles S.

    Shapes: (batch, height, width, C), or 2·C if complex -> complex (batch, height, width, 2·C·S),
    the input channel varying more slowly than the filter.

    >>> tuple(CoShRem()(np.ones((1, 32, 32, 1))).shape)
    (1, 32, 32, 40)
    """

    config_attributes = ("activation", "pool_size", "complex_images", "two_sided")

    def __init__(
        self,
        scales_per_octave: int = 2,
        octaves: int = 1,
        shear_level: int = 3,
        alpha: float = 0.5,
        wavelet_support: float | None = None,
        gaussian_support: float | None = None,
        activation: Any = None,
        pool_size: Size = 1,
        *,
        complex_images: bool = False,
        two_sided: bool = False,
        **kwargs: Any,
    ) -> None:
        super().__init__(complex_images, two_sided, **select_arguments(locals(), *BANK_ARGUMENTS))
        self.activation = activations.get(activation)
        self.pool_size = check_integers("pool_size", pool_size, 2)

    def build(self, input_shape: Shape) -> None:
        self.compute_output_shape(input_shape)

    def call(self, inputs: Tensor) -> Tensor:
        if math.prod(self.pool_size) == 1:
            return self._transform_images(inputs)
        # The intermediates are two spectra and the coefficients, all complex.
        intermediate_size = 3 * 2 * math.prod(inputs.shape[1:]) * len(self.bank)
        return map_in_chunks(self._transform_images, inputs, intermediate_size, without_xla=True)

    def _transform_images(self, inputs: Tensor) -> Tensor:
        planes = self.transform_planes(
            inputs, get_fused_pool_width(self.activation, self.pool_size)
        )
        if self.activation in LAYOUT_INDEPENDENT_ACTIVATIONS:  # Pool before transposing.
            return self.join_planes(
                activate_and_pool(planes, self.activation, self.pool_size), inputs
            )
        maps = FeatureMaps(self.join_planes(planes, inputs))
        return activate_and_pool(maps, self.activation, self.pool_size).transpose_axes("nhwc")

    def compute_output_shape(self, input_shape: Shape) -> Shape:
        height, width, _ = self.get_image_shape(input_shape)
        size = height // self.pool_size[0], width // self.pool_size[1]
        if 0 in size:
            raise ValueError(
                f"The input is too small for pool_size={self.pool_size}. Received: {input_shape=}"
            )
        output_channels = 2 * self.count_image_channels(input_shape) * len(self.bank)
        return (input_shape[0], *size, compute_activation_width(self.activation, output_channels))


@register
class ShearletConv2D(Convolution, _Transform):
    """Fuses `CoShRem` and a `ComplexConv2D`, or a complex `DCFConv`, into one equivalent step.

    It has the weights of that convolution and, on small images, about a tenth of its
    arithmetic. Zero padding between the two is not circular, so with `padding="same"` they
    run one after the other, as they do with `groups`.

    Args:
        filters: Complex output channels.
        kernel_size: The kernel's rows and columns.
        num_bases: Fourier-Bessel bases for each kernel, or `None` for a full kernel.
        groups: Splits the C·S coefficients and the filters. The other arguments are as for
            `CoShRem` and `ComplexConv2D`.

    >>> tuple(ShearletConv2D(30, 5, num_bases=3)(np.ones((1, 32, 32, 1))).shape)
    (1, 28, 28, 60)
    """

    config_attributes = (*Convolution.config_attributes, "num_bases", "complex_images", "two_sided")

    def __init__(
        self,
        filters: int,
        kernel_size: Size,
        num_bases: int | None = None,
        *,
        complex_images: bool = False,
        two_sided: bool = False,
        scales_per_octave: int = 2,
        octaves: int = 1,
        shear_level: int = 3,
        alpha: float = 0.5,
        wavelet_support: float | None = None,
        gaussian_support: float | None = None,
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
        super().__init__(
            True,
            **select_arguments(
                locals(), *ShearletConv2D.config_attributes, *BANK_ARGUMENTS, *AFFINE_ARGUMENTS
            ),
        )

    def check_input_width(self, shape: Shape) -> int:
        self.input_spec.axes = {-1: shape[-1]}
        return self.count_image_channels(shape) * len(self.bank)

    def convolve_inputs(self, x: Tensor) -> FeatureMaps:
        if self.padding == "same" or self.groups > 1:
            return super().convolve_inputs(self.join_planes(self.transform_planes(x), x))
        weights = ops.convert_to_tensor(self.stored_kernel)
        if self.complex_images:  # Imaginary parts are further real channels, weighted by i.
            weights = to_block_matrix(weights)
        pool_width = get_fused_pool_width(self.activation, self.pool_size)
        return convolve_shearlets(x, weights, self.bias, self.bank, self.window, pool_width)
