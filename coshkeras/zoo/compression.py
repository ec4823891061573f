"""Compression of a trained model, by CoShNet's two factorizations of its kernels."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import keras
import numpy as np

from coshkeras.filters import fourier_bessel_bases
from coshkeras.filters.tensor_train import compute_balanced_modes
from coshkeras.layers import ComplexConv2D, ComplexDense, DCFConv, TTDense
from coshkeras.ops import to_complex
from coshkeras.utils.validation import InvalidArgumentError, check_number
from coshkeras.zoo.classifier import Classifier
from coshkeras.zoo.transfer import clone_with_state, get_symbolic_inputs

# Past this, sampled bases are nearly dependent, and their coefficients are too large to train.
_MAX_CONDITION_NUMBER = 10


class LayerCompression(NamedTuple):
    """Reports what `compress_model` did to one layer.

    Attributes:
        name: The layer's name, which its replacement keeps.
        method: The replacement and its rank or number of bases, or "unchanged".
        original_size: The layer's parameter count before compression.
        size: Its parameter count after compression.
        relative_error: The norm of the change in its kernel, over the norm of the original.
    """

    name: str
    method: str
    original_size: int
    size: int
    relative_error: float


class _Option(NamedTuple):
    """One way to store a kernel. `energy` is the fraction of its squared norm that remains."""

    method: str
    saving: int
    energy: float
    convert: Callable[..., keras.Layer] | None = None


def compress_model(
    model: keras.Model, size: float, *, verbose: bool = True
) -> tuple[keras.Model, list[LayerCompression]]:
    """Copy a trained model, with factorized kernels that bring it within a parameter budget.

    `Dense` and `ComplexDense` layers may become `TTDense`. `Conv2D` and `ComplexConv2D` layers with
    odd, square kernels may become `DCFConv`. Ranks and numbers of bases are chosen greedily, to
    maximize the product over the layers of the fraction of each kernel's squared norm that remains.

    Compression loses accuracy. Compile the copy and fine-tune it. A replaced layer keeps its name,
    bias, activation and `trainable`, but not its regularizers or constraints.

    Args:
        model: A built functional or `Sequential` model, which may nest others. It is not modified.
        size: The budget: a fraction of `model.count_params()`, or, if above 1, a parameter count.
        verbose: Whether to print the report.

    Returns:
        The copy, and the report: a `LayerCompression` for each layer that could be factorized.

    Raises:
        ValueError: If `size` is below the smallest reachable size, which the message gives.

    >>> model = keras.Sequential([keras.Input((100,)), keras.layers.Dense(100)])
    >>> compress_model(model, 0.25, verbose=False)[0].count_params()
    2500
    """
    if not isinstance(model, keras.Model) or not get_symbolic_inputs(model):
        raise InvalidArgumentError("model", "must be a built functional or Sequential model", model)
    original_size = model.count_params()
    budget = check_number("size", size, 0, math.inf) * (original_size if size <= 1 else 1)
    options = {layer: _list_options(layer) for layer in _iterate_layers(model)}
    options = {layer: choices for layer, choices in options.items() if len(choices) > 1}
    min_size = original_size - sum(choices[0].saving for choices in options.values())
    if budget < min_size:
        requirement = f"must allow at least {min_size:,} of the {original_size:,} parameters"
        raise InvalidArgumentError("size", requirement, size)

    replacements, report = {}, []
    selected = _select_options([*options.values()], budget - min_size)
    for layer, (method, saving, energy, convert) in zip(options, selected, strict=True):
        if convert:
            replacements[layer] = convert(layer, tolerance=None, name=layer.name)
            replacements[layer].trainable = layer.trainable
        layer_size, error = layer.count_params(), math.sqrt(max(1 - energy, 0))
        report.append(LayerCompression(layer.name, method, layer_size, layer_size - saving, error))
    copy = clone_with_state(model, replacements)
    if isinstance(model, Classifier):
        # The builder no longer gives this architecture, and the calibration no longer holds.
        metadata = replace(model.metadata, builder=None, calibration=None)
        copy = Classifier(copy.input, copy.output, model.name, metadata=metadata)
    if verbose:
        print(_format_report(report, original_size, copy.count_params()))
    return copy, report


def _iterate_layers(model: keras.Model) -> Iterator[keras.Layer]:
    """Yield the layers that `keras.models.clone_model` can replace, those of nested models too."""
    for layer in model.layers:
        is_graph = isinstance(layer, keras.Sequential | keras.Function)
        yield from _iterate_layers(layer) if is_graph else [layer]


def _list_options(layer: Any) -> list[_Option]:
    """Return the ways to store the kernel of `layer`, smallest first. The last changes nothing."""
    # Exact types, since a subclass may compute something else with its kernel.
    is_dense = type(layer) in (keras.layers.Dense, ComplexDense)
    is_convolution = type(layer) in (keras.layers.Conv2D, ComplexConv2D)
    options: list[_Option] = []
    if (is_dense or is_convolution) and not layer.quantization_mode:
        kernel = keras.ops.convert_to_numpy(layer.kernel).astype("float64")
        if is_dense:
            matrix = to_complex(kernel) if isinstance(layer, ComplexDense) else kernel
            options += _iterate_tensor_trains(matrix)
        elif layer.get_config()["data_format"] == "channels_last":
            options += _iterate_decompositions(kernel)
    smaller = sorted((option for option in options if option.saving > 0), key=lambda o: -o.saving)
    return [*smaller, _Option("unchanged", 0, 1.0)]


def _iterate_tensor_trains(matrix: np.ndarray) -> Iterator[_Option]:
    """Yield two-core tensor trains of each rank, whose errors all follow from one SVD.

    The modes are balanced, or (inputs, 1) and (1, units), which is a low-rank factorization.
    """
    (input_count, unit_count), parts = matrix.shape, 2 if np.iscomplexobj(matrix) else 1
    balanced = compute_balanced_modes(input_count, 2), compute_balanced_modes(unit_count, 2)[::-1]
    for input_modes, output_modes in balanced, ((input_count, 1), (1, unit_count)):
        paired = matrix.reshape(*input_modes, *output_modes).swapaxes(1, 2)
        paired = paired.reshape(input_modes[0] * output_modes[0], -1)
        energies = np.cumsum(np.linalg.svdvals(paired) ** 2)
        modes: dict[str, Any] = {"input_modes": input_modes, "output_modes": output_modes}
        for rank, energy in enumerate(energies, start=1):
            yield _Option(
                f"TTDense, rank {rank}, modes {input_modes} to {output_modes}",
                parts * (matrix.size - rank * sum(paired.shape)),
                energy / energies[-1] if energies[-1] else 1.0,
                partial(TTDense.from_dense, rank=rank, **modes),
            )


def _iterate_decompositions(kernel: np.ndarray) -> Iterator[_Option]:
    """Yield a Fourier-Bessel decomposition for each usable number of bases."""
    height, width, *channels = kernel.shape
    taps = kernel.reshape(height * width, -1)
    for basis_count in range(1, len(taps) if height == width else 0):
        try:
            bases = fourier_bessel_bases(height, basis_count).reshape(len(taps), -1)
        except ValueError:  # The size is even, or has no more bases.
            return
        if np.linalg.cond(bases) > _MAX_CONDITION_NUMBER:
            return
        projection = np.linalg.qr(bases).Q.T @ taps
        yield _Option(
            f"DCFConv, {basis_count} bases",
            (len(taps) - basis_count) * math.prod(channels),
            np.sum(projection**2) / np.sum(taps**2) if taps.any() else 1.0,
            partial(DCFConv.from_conv, num_bases=basis_count),
        )


def _select_options(options: Sequence[list[_Option]], spare_size: float) -> list[_Option]:
    """Start from each layer's smallest option, and spend `spare_size` parameters on upgrades.

    Each step takes the affordable upgrade that gains the most log-energy per parameter.
    """
    savings = [np.array([option.saving for option in choices]) for choices in options]
    scores = [np.log([max(option.energy, 1e-12) for option in choices]) for choices in options]
    selected = [0] * len(options)
    while True:
        upgrades = []
        for layer_index, current in enumerate(selected):
            costs = savings[layer_index][current] - savings[layer_index]
            gains = scores[layer_index] - scores[layer_index][current]
            rates = np.where(costs <= spare_size, gains / np.maximum(costs, 1), 0)
            upgrades.append((rates.max(), layer_index, rates.argmax(), costs[rates.argmax()]))
        rate, layer_index, option_index, cost = max(upgrades, default=(0, 0, 0, 0))
        if rate <= 0:
            return [choices[index] for choices, index in zip(options, selected, strict=True)]
        selected[layer_index] = int(option_index)
        spare_size -= cost


def _format_report(report: Sequence[LayerCompression], original_size: int, size: int) -> str:
    lines = [
        f"{layer.name}: {layer.method}. {layer.original_size:,} to {layer.size:,} parameters "
        f"({1 - layer.size / layer.original_size:.0%} saved), "
        f"relative error {layer.relative_error:.2f}."
        for layer in report
    ]
    total = f"Total: {original_size:,} to {size:,} parameters. Fine-tune to recover accuracy."
    return "\n".join([*lines, total])
