"""Deferred imports: optional dependencies, and the classes that Keras must know to load a file."""

import importlib
import sys
from pathlib import Path
from types import ModuleType
from typing import Any

import wrapt

# These modules and their imports register every class that a saved model can name.
_SERIALIZABLE_MODULES = "layers", "losses", "metrics", "zoo.classifier", "zoo.builtin_layers"


def import_optional(module: str, extra: str, subject: str = "This format") -> Any:
    """Import `module`, or raise an `ImportError` that names the `extra` that installs it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise ImportError(
            f'{subject} needs the module {module!r}. Install its extra: pip install ".[{extra}]"'
        ) from error


def register_with_keras() -> None:
    """Register the package's classes as soon as Keras has been imported, without importing it.

    `keras.models.load_model` then works whichever package was imported first. If one of this
    package's modules imports Keras, registration waits for it, to avoid a circular import.
    """
    root = Path(__file__).parents[2]
    paths = (path.relative_to(root).with_suffix("") for path in root.glob("coshkeras/**/*.py"))
    pending = {"keras", *(".".join(path.parts).removesuffix(".__init__") for path in paths)}

    def on_import(module: ModuleType) -> None:
        pending.discard(module.__name__)
        # A pending module that is in `sys.modules` is still being imported.
        if "keras" not in pending and pending.isdisjoint(sys.modules):
            for name in _SERIALIZABLE_MODULES:
                importlib.import_module(f"coshkeras.{name}")

    for name in [*pending]:
        wrapt.when_imported(name)(on_import)
