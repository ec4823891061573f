"""Initializers for complex weights: Rayleigh modulus and uniform phase (Trabelsi et al.)."""

import math
from typing import Any

import keras

from coshkeras.ops.tensors import Shape, Tensor

__all__ = ["ComplexGlorot", "ComplexHe"]

register = keras.saving.register_keras_serializable("coshkeras")


class _Rayleigh(keras.initializers.Initializer):
    """Samples two independent normal(σ) parts: a Rayleigh(σ) modulus with a uniform phase."""

    def __init__(self, seed: int | None = None) -> None:
        self.seed = seed

    def compute_sigma(self, fan_in: float, fan_out: float) -> float:
        raise NotImplementedError

    def __call__(self, shape: Shape, dtype: str | None = None) -> Tensor:
        input_channels = shape[-2] if len(shape) > 1 else shape[-1] / 2
        tap_count = math.prod(shape[:-2])
        sigma = self.compute_sigma(tap_count * input_channels, tap_count * shape[-1] / 2)
        return keras.initializers.RandomNormal(stddev=sigma, seed=self.seed)(shape, dtype)

    def get_config(self) -> dict[str, Any]:
        return {"seed": self.seed}


@register
class ComplexGlorot(_Rayleigh):
    """Samples (..., in, 2·out) weights with σ = 1/√(fan_in + fan_out). Name: "complex_glorot"."""

    def compute_sigma(self, fan_in: float, fan_out: float) -> float:
        return 1 / math.sqrt(fan_in + fan_out)


@register
class ComplexHe(_Rayleigh):
    """Samples (..., in, 2·out) weights with σ = 1/√fan_in. Name: "complex_he"."""

    def compute_sigma(self, fan_in: float, fan_out: float) -> float:
        return 1 / math.sqrt(fan_in)


BY_NAME = {"complex_glorot": ComplexGlorot, "complex_he": ComplexHe}


def get(identifier: Any) -> Any:
    """Return the initializer for a name in `BY_NAME`, or for any identifier that Keras accepts."""
    if isinstance(identifier, str) and identifier in BY_NAME:
        return BY_NAME[identifier]()
    try:
        return keras.initializers.get(identifier)
    except ValueError as error:
        raise ValueError(
            f"An initializer must be one of Keras's or one of {', '.join(BY_NAME)}. "
            f"Received: {identifier=}"
        ) from error
