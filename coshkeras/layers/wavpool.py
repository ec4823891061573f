"""The two learned steps of the WavPool block (arXiv:2306.08734)."""

from collections.abc import Sequence
from typing import Any

import keras
from keras import ops

from coshkeras.layers.base import (
    AFFINE_ARGUMENTS,
    AffineLayer,
    ImageLayer,
    Layer,
    compute_activation_width,
    register,
    select_arguments,
)
from coshkeras.ops.tensors import Shape, Tensor
from coshkeras.ops.wavelets import compute_pooled_length, pool_levels
from coshkeras.utils.validation import check_choice, check_integer, check_integers


@register
class MicroWav(AffineLayer, ImageLayer):
    """Applies three independent dense layers, one to each orientation of a level's details.

    Args:
        units: Outputs for each orientation (the paper's N_ℓ).
        activation: As for `keras.layers.Dense`, like the arguments after it.

    Shapes: (batch, h, w, 3·C) -> (batch, 3, units). `kernel` is (3, h·w·C, units).

    >>> tuple(MicroWav(8)(np.ones((1, 7, 7, 3))).shape)
    (1, 3, 8)
    """

    config_attributes = ("units",)

    def __init__(
        self,
        units: int,
        *,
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
        super().__init__(False, **select_arguments(locals(), *AFFINE_ARGUMENTS))
        self.units = check_integer("units", units)

    def build(self, input_shape: Shape) -> None:
        height, width, channels = self.get_image_shape(input_shape)
        if channels % 3:
            raise ValueError(
                "MicroWav expects one level's details, with 3·C channels (cH, cV, cD). "
                f"Received: {input_shape=}"
            )

        def sample_kernel(shape: Shape, dtype: str) -> Tensor:
            # Sampled as one matrix, so that the fan-in is that of one dense layer.
            matrix = self.kernel_initializer((shape[1], 3 * self.units), dtype)
            return ops.swapaxes(ops.reshape(matrix, (shape[1], 3, self.units)), 0, 1)

        shape = (3, height * width * channels // 3, self.units)
        self.kernel = self.add_kernel("kernel", shape, sample_kernel)
        self.bias = self.add_bias(3, self.units)
        self.input_spec = keras.InputSpec(shape=(None, height, width, channels))

    def call(self, inputs: Tensor) -> Tensor:
        # Three products, since TFLite Micro would copy a batched product's kernel into its arena.
        bands = (ops.reshape(band, (-1, self.kernel.shape[1])) for band in ops.split(inputs, 3, 3))
        kernels = ops.unstack(ops.convert_to_tensor(self.kernel), 3)
        outputs = ops.concatenate([*map(ops.matmul, bands, kernels, strict=True)], axis=1)
        return self.apply_bias_and_activation(ops.reshape(outputs, (-1, 3, self.units)))

    def compute_output_shape(self, input_shape: Shape) -> Shape:
        return (input_shape[0], 3, compute_activation_width(self.activation, self.units))


@register
class WavPool3D(Layer):
    """Pads `MicroWav` outputs to one width, stacks them and applies 3D pooling.

    The block is (units, orientation, level), padded with zeros at the front of the units.
    A window larger than an axis is clamped to it.

    Args:
        pool_size: The window's size: one integer, or one for each axis.
        strides: Defaults to `pool_size`, as in Keras. Entries past the last whole window are
            then dropped: with 2, the third orientation. A stride of 1 drops nothing.
        mode: "max" or "average".

    Shapes: a list of (batch, 3, units_ℓ) -> (batch, units, orientations, levels), each pooled.

    >>> tuple(WavPool3D(2, strides=1)([np.ones((1, 3, 4)), np.ones((1, 3, 8))]).shape)
    (1, 7, 2, 1)
    """

    config_attributes = ("pool_size", "strides", "mode")

    def __init__(
        self, pool_size: Any, strides: Any = None, mode: str = "max", **kwargs: Any
    ) -> None:
        super().__init__(**kwargs)
        self.pool_size = check_integers("pool_size", pool_size, 3)
        self.strides = self.pool_size if strides is None else check_integers("strides", strides, 3)
        self.mode = check_choice("mode", mode, ("max", "average"))

    def build(self, levels_shape: Sequence[Shape]) -> None:
        if not all(
            isinstance(shape, list | tuple) and tuple(shape[1:-1]) == (3,) for shape in levels_shape
        ):
            raise ValueError(
                "WavPool3D expects a list of MicroWav outputs, each (batch, 3, units). "
                f"Received: {levels_shape=}"
            )

    def call(self, levels: Sequence[Tensor]) -> Tensor:
        return pool_levels(levels, self.pool_size, self.strides, self.mode)

    def compute_output_shape(self, levels_shape: Sequence[Shape]) -> Shape:
        block = max(shape[-1] for shape in levels_shape), 3, len(levels_shape)
        pooled = map(compute_pooled_length, block, self.pool_size, self.strides, strict=True)
        return (levels_shape[0][0], *pooled)
