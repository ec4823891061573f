"""Dense layers: complex, and factorized as a tensor train."""

import math
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import keras
import numpy as np
from keras import ops

from coshkeras import activations
from coshkeras.filters.tensor_train import compute_balanced_modes, compute_norm, tt_svd
from coshkeras.layers.base import (
    AFFINE_ARGUMENTS,
    AffineLayer,
    compute_activation_width,
    make_constant_initializer,
    register,
    select_arguments,
    warn_if_inexact,
)
from coshkeras.ops.complex import from_complex, multiply_complex, to_complex
from coshkeras.ops.tensor_train import expand_tensor_train, multiply_tensor_train
from coshkeras.ops.tensors import Shape, Tensor
from coshkeras.utils.validation import check_integer, check_integers

_MAX_DEFAULT_MODE = 64


class _Dense(AffineLayer):
    def __init__(self, units: int, complex_valued: bool, **kwargs: Any) -> None:
        super().__init__(complex_valued, **kwargs)
        self.units = check_integer("units", units)
        self.supports_masking = True

    def multiply_kernel(self, rows: Tensor) -> Tensor:
        raise NotImplementedError

    def call(self, inputs: Tensor) -> Tensor:
        *leading, width = ops.shape(inputs)
        if len(leading) == 1:
            # TensorFlow's graph optimizer can miscompile a no-op reshape between two transposes.
            return self.apply_bias_and_activation(self.multiply_kernel(inputs))
        outputs = self.multiply_kernel(ops.reshape(inputs, (-1, width)))
        return self.apply_bias_and_activation(
            ops.reshape(outputs, (*leading, self.parts * self.units))
        )

    def compute_output_shape(self, input_shape: Shape) -> Shape:
        return (
            *input_shape[:-1],
            compute_activation_width(self.activation, self.parts * self.units),
        )


@register
class ComplexDense(_Dense):
    """Computes activation(z·W + b), with complex weights.

    Args:
        units: Complex outputs.
        activation: One of Keras's, which then acts on each part separately, or of
            `coshkeras.activations`.
        kernel_initializer: Defaults to "complex_glorot". The other arguments are as for
            `keras.layers.Dense`.

    Shapes: (..., 2·inputs) -> (..., 2·units). `kernel` is (inputs, 2·units).

    >>> tuple(ComplexDense(3)(np.ones((1, 8))).shape)
    (1, 6)
    """

    config_attributes = ("units",)

    def __init__(
        self,
        units: int,
        activation: Any = None,
        *,
        use_bias: bool = True,
        kernel_initializer: Any = None,
        bias_initializer: Any = "zeros",
        kernel_regularizer: Any = None,
        bias_regularizer: Any = None,
        kernel_constraint: Any = None,
        bias_constraint: Any = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(units, True, **select_arguments(locals(), *AFFINE_ARGUMENTS))

    def build(self, input_shape: Shape) -> None:
        self.kernel = self.add_kernel(
            "kernel", (self.check_input_width(input_shape), 2 * self.units)
        )
        self.bias = self.add_bias(2 * self.units)

    def multiply_kernel(self, rows: Tensor) -> Tensor:
        return multiply_complex(rows, ops.convert_to_tensor(self.kernel))


@register
class TTDense(_Dense):
    """Applies a dense layer whose kernel is stored as a tensor train (Novikov et al., 2015).

    W[(i1..id), (j1..jd)] = G1[:, i1, j1, :] ··· Gd[:, id, jd, :]. The cores start from the
    TT-SVD of a dense matrix sampled by `kernel_initializer`, rescaled to that matrix's norm.
    Regularizers and constraints act on each core.

    Args:
        units: Outputs, real or complex.
        rank: The maximum rank between two cores.
        input_modes: Factors of the input width, one for each core. Chosen if omitted.
        output_modes: Factors of `units`, likewise.
        complex_valued: Whether inputs, weights and outputs are complex.
        kernel_initializer: Defaults to "complex_glorot" if complex, else "glorot_uniform". The
            other arguments are as for `ComplexDense`.

    >>> layer = TTDense(500, input_modes=(50, 25), output_modes=(20, 25))
    >>> tuple(layer(np.ones((1, 1250))).shape), layer.count_params()
    ((1, 500), 13500)
    """

    config_attributes = ("units", "rank", "input_modes", "output_modes", "complex_valued")

    def __init__(
        self,
        units: int,
        rank: int = 8,
        input_modes: Sequence[int] | None = None,
        output_modes: Sequence[int] | None = None,
        complex_valued: bool = False,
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
        super().__init__(units, complex_valued, **select_arguments(locals(), *AFFINE_ARGUMENTS))
        self.rank = check_integer("rank", rank)
        self.input_modes = _check_modes("input_modes", input_modes)
        self.output_modes = _check_modes("output_modes", output_modes)
        _check_product("output_modes", self.output_modes, "`units`", self.units)
        if (
            self.input_modes
            and self.output_modes
            and len(self.input_modes) != len(self.output_modes)
        ):
            raise ValueError(
                "`input_modes` and `output_modes` must have the same length, one entry per core. "
                f"Received: input_modes={input_modes}, output_modes={output_modes}"
            )

    def build(self, input_shape: Shape) -> None:
        width = self.check_input_width(input_shape)
        _check_product("input_modes", self.input_modes, "the input width", width)
        default_core_count = max(2, math.ceil(math.log(max(width, self.units), _MAX_DEFAULT_MODE)))
        core_count = len(self.input_modes or self.output_modes) or default_core_count
        # Descending input modes and ascending output modes minimize the intermediate tensors.
        self.input_modes = self.input_modes or compute_balanced_modes(width, core_count)
        self.output_modes = (
            self.output_modes or compute_balanced_modes(self.units, core_count)[::-1]
        )

        def sample_cores() -> list[np.ndarray]:
            dense = self.kernel_initializer((width, self.parts * self.units), self.variable_dtype)
            return self._factorize_kernel(dense, keep_norm=True)

        # Keras may build under a trace, where a sample is symbolic. A new thread runs eagerly.
        with ThreadPoolExecutor(1) as executor:
            initial_cores = executor.submit(sample_cores).result()
        self.cores = [
            self.add_kernel(f"core_{index}", core.shape, make_constant_initializer(core))
            for index, core in enumerate(initial_cores)
        ]
        self.bias = self.add_bias(self.parts * self.units)

    def _factorize_kernel(self, kernel: Tensor, keep_norm: bool) -> list[np.ndarray]:
        matrix = to_complex(kernel) if self.complex_valued else ops.convert_to_numpy(kernel)
        cores = tt_svd(matrix, self.input_modes, self.output_modes, self.rank, keep_norm=keep_norm)
        return [np.array(from_complex(core) if self.complex_valued else core) for core in cores]

    def multiply_kernel(self, rows: Tensor) -> Tensor:
        return multiply_tensor_train(rows, self.cores, self.complex_valued)

    @property
    def kernel(self) -> Tensor:
        """The full matrix, shaped as that of `Dense` or `ComplexDense`."""
        return expand_tensor_train(self.cores, self.complex_valued)

    @classmethod
    def from_dense(
        cls, dense: Any, rank: int = 8, *, tolerance: float | None = 0.1, **kwargs: Any
    ) -> TTDense:
        """Return the TT-SVD of a trained dense layer.

        Args:
            dense: A built `keras.layers.Dense` or `ComplexDense`. The new layer takes its
                activation, bias and dtype policy.
            rank: The maximum rank between two cores.
            tolerance: A larger relative error of the kernel gives a warning. `None` gives none.
            **kwargs: Further arguments of the new layer, such as `input_modes`.
        """
        if not isinstance(dense, keras.layers.Dense | ComplexDense) or not dense.built:
            raise ValueError(f"`dense` must be a built Dense or ComplexDense. Received: {dense=}")
        inherited = {
            "complex_valued": isinstance(dense, ComplexDense),
            "activation": activations.get(dense.activation),
            "use_bias": dense.use_bias,
            "dtype": dense.dtype_policy,
        }
        layer = cls(dense.units, rank, **{**inherited, **kwargs})
        layer.build((None, layer.parts * dense.kernel.shape[0]))
        biases = [ops.convert_to_numpy(dense.bias)] if dense.use_bias else []
        cores = layer._factorize_kernel(dense.kernel, keep_norm=False)
        layer.set_weights([*cores, *biases])
        # The TT-SVD is an orthogonal projection, so the error follows from the two norms.
        norm = float(np.linalg.norm(ops.convert_to_numpy(dense.kernel).astype("float64")))
        new_norm = compute_norm([*map(to_complex, cores)] if layer.complex_valued else cores)
        error_norm = math.sqrt(max(norm**2 - new_norm**2, 0))
        warn_if_inexact(dense.name, error_norm, norm, tolerance, f"{rank=}")
        return layer


def _check_modes(name: str, modes: Sequence[int] | None) -> tuple[int, ...]:
    return () if modes is None else check_integers(name, modes, np.size(modes))


def _check_product(name: str, modes: tuple[int, ...], description: str, expected: int) -> None:
    if modes and math.prod(modes) != expected:
        raise ValueError(
            f"`{name}` must multiply to {description}, {expected}. "
            f"Received: {name}={tuple(modes)}, product {math.prod(modes)}."
        )
