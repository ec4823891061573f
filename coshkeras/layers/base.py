"""Base classes: input validation, serialization, and the arguments of a kernel and a bias."""

import warnings
from collections.abc import Callable, Sequence
from typing import Any

import keras
import numpy as np

from coshkeras import activations, initializers
from coshkeras.ops.complex import count_complex_channels
from coshkeras.ops.tensors import Shape, Tensor
from coshkeras.utils.validation import check_choice, check_not_complex

register = keras.saving.register_keras_serializable("coshkeras")
Size = int | Sequence[int]
# The arguments of `AffineLayer`.
AFFINE_ARGUMENTS = (
    *("activation", "use_bias", "kernel_initializer", "bias_initializer"),
    *("kernel_regularizer", "bias_regularizer", "kernel_constraint", "bias_constraint"),
)


class Layer(keras.layers.Layer):
    """Accepts real inputs of any dtype, and serializes the attributes in `config_attributes`."""

    config_attributes: tuple[str, ...] = ()

    def __call__(self, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        # `inputs` is a tensor or a flat list. On PyTorch, `keras.tree` would cost as much as an op.
        is_list = isinstance(inputs, list | tuple)
        inputs = [*map(self._cast_integers, inputs)] if is_list else self._cast_integers(inputs)
        return super().__call__(inputs, *args, **kwargs)

    def _cast_integers(self, x: Any) -> Any:
        """Cast an integer `x` to `variable_dtype`. Keras autocasts only floating-point inputs."""
        check_not_complex(x)
        if "int" in str(getattr(x, "dtype", "")):
            return keras.ops.cast(x, self.variable_dtype)
        return x

    def serialize_attributes(self, names: Sequence[str]) -> dict[str, Any]:
        """Return the config entries of the attributes in `names`."""
        config = {name: getattr(self, name) for name in names}
        for name, value in config.items():
            if name == "activation":
                config[name] = activations.serialize(value)
            elif name.endswith(("_initializer", "_regularizer", "_constraint")):
                config[name] = keras.saving.serialize_keras_object(value)
        return config

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), **self.serialize_attributes(self.config_attributes)}


class SpatialLayer(Layer):
    """A layer on signals, images or volumes: (batch, *size, channels), with `rank` spatial axes."""

    rank = 2

    def __init__(self, data_format: str | None = None, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        check_choice(
            "data_format", data_format or keras.config.image_data_format(), ["channels_last"]
        )
        self.input_spec = keras.InputSpec(ndim=self.rank + 2)

    def get_spatial_size(self, shape: Shape) -> Shape:
        """Return the spatial dimensions of `shape`. Raise `ValueError` unless there are `rank`."""
        if len(shape) != self.rank + 2:
            axes = ("steps", "height, width", "depth, height, width")[self.rank - 1]
            raise ValueError(
                f"{type(self).__name__} expects inputs of shape (batch, {axes}, channels). "
                f"Received: input_shape={tuple(shape)}"
            )
        return tuple(shape[1:-1])

    def get_config(self) -> dict[str, Any]:
        # The explicit value lets a saved model load under any global `image_data_format`.
        return {**super().get_config(), "data_format": "channels_last"}


class ImageLayer(SpatialLayer):
    """A layer on (batch, height, width, channels) images."""

    def get_image_shape(self, shape: Shape) -> tuple[int, int, int]:
        """Return (height, width, channels). Raise `ValueError` if one of them is unknown."""
        if len(shape) != 4 or None in tuple(shape)[1:]:
            raise ValueError(
                f"{type(self).__name__} expects inputs of shape (batch, height, width, channels). "
                "The last three must be static, because its filters are built for one size. "
                f"Received: input_shape={tuple(shape)}"
            )
        return shape[1], shape[2], shape[3]


def select_arguments(arguments: dict[str, Any], *names: str) -> dict[str, Any]:
    """Return the entries `names` of a constructor's `locals()`, merged with its `**kwargs`."""
    return {**{name: arguments[name] for name in names}, **arguments["kwargs"]}


def compute_activation_width(activation: activations.Activation, width: int) -> int:
    """Return the size of the last axis after `activation`, for an input of `width` channels."""
    return count_complex_channels(width) if activation in activations.REAL_VALUED else width


def make_constant_initializer(value: np.ndarray) -> Callable[..., Tensor]:
    return lambda shape, dtype: keras.ops.convert_to_tensor(value, dtype)


def warn_if_inexact(
    name: str, error_norm: float, norm: float, tolerance: float | None, setting: str
) -> None:
    """Warn if converting the kernel of the layer `name` has a relative error over `tolerance`."""
    if tolerance is not None and error_norm > tolerance * norm:
        warnings.warn(
            f"With {setting}, the kernel of {name!r} has a relative error of "
            f"{error_norm / norm:.2f}, above {tolerance=}, so the model may lose accuracy. "
            "Increase that setting, or fine-tune the model.",
            stacklevel=3,
        )


class AffineLayer(Layer):
    """Computes activation(kernel applied to the input + bias), with the arguments of `Dense`.

    Complex weights have the layout of complex tensors: real parts first on the last axis.
    `kernel_initializer` defaults to "complex_glorot" if they are complex, else "glorot_uniform".
    """

    def __init__(
        self,
        complex_valued: bool,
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
        super().__init__(**kwargs)
        self.complex_valued = bool(complex_valued)
        self.parts = 2 if complex_valued else 1
        self.activation = activations.get(activation)
        self.use_bias = bool(use_bias)
        default_initializer = "complex_glorot" if complex_valued else "glorot_uniform"
        self.kernel_initializer = initializers.get(kernel_initializer or default_initializer)
        self.bias_initializer = initializers.get(bias_initializer)
        self.kernel_regularizer = keras.regularizers.get(kernel_regularizer)
        self.bias_regularizer = keras.regularizers.get(bias_regularizer)
        self.kernel_constraint = keras.constraints.get(kernel_constraint)
        self.bias_constraint = keras.constraints.get(bias_constraint)

    def check_input_width(self, shape: Shape) -> int:
        """Return the number of real or complex input channels, and fix it in `input_spec`."""
        if shape[-1] is None:
            raise ValueError(f"The input's last axis must be static. Received: input_shape={shape}")
        ndim = getattr(self.input_spec, "ndim", None)
        self.input_spec: Any = keras.InputSpec(ndim=ndim, min_ndim=2, axes={-1: shape[-1]})
        return count_complex_channels(shape[-1]) if self.complex_valued else shape[-1]

    def add_kernel(self, name: str, shape: Shape, initializer: Any = None) -> Any:
        return self.add_weight(
            name=name,
            shape=shape,
            initializer=initializer or self.kernel_initializer,
            regularizer=self.kernel_regularizer,
            constraint=self.kernel_constraint,
        )

    def add_bias(self, *shape: int) -> Any:
        if not self.use_bias:
            return None
        return self.add_weight(
            name="bias",
            shape=shape,
            initializer=self.bias_initializer,
            regularizer=self.bias_regularizer,
            constraint=self.bias_constraint,
        )

    def apply_bias_and_activation(self, outputs: Tensor) -> Tensor:
        return self.activation(outputs + self.bias if self.use_bias else outputs)

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), **self.serialize_attributes(AFFINE_ARGUMENTS)}
