"""Tiny image classifiers built on fixed transforms, for Keras 3."""

import importlib
from types import ModuleType

from coshkeras.utils.imports import register_with_keras

__version__ = "0.2.0"
__all__ = [
    "activations",
    "data",
    "export",
    "filters",
    "initializers",
    "layers",
    "losses",
    "metrics",
    "ops",
    "plots",
    "training",
    "tuning",
    "zoo",
]


def __getattr__(name: str) -> ModuleType:
    """Import a subpackage on first access, since Keras takes seconds to load."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return importlib.import_module(f"{__name__}.{name}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})


register_with_keras()
