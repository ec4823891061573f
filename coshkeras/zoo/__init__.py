"""Model builders, with the signature of `keras.applications`, and their presets."""

import pkgutil
from typing import TYPE_CHECKING, Any

from coshkeras.zoo import models  # noqa: F401  Registers every builder.
from coshkeras.zoo.metadata import ModelMetadata, get_metadata
from coshkeras.zoo.presets import list_presets
from coshkeras.zoo.registry import BUILDERS, build_model, list_models, load_model

if TYPE_CHECKING:
    from coshkeras.zoo.classifier import Classifier
    from coshkeras.zoo.compression import LayerCompression, compress_model
    from coshkeras.zoo.transfer import feature_maps, with_classes

__all__ = [
    "Classifier",
    "LayerCompression",
    "ModelMetadata",
    "build_model",
    "compress_model",
    "feature_maps",
    "get_metadata",
    "list_models",
    "list_presets",
    "load_model",
    "with_classes",
]
__all__ += list_models()
globals().update(BUILDERS)

# These modules load Keras, so they are imported on first use.
_LAZY_MODULES = {
    "Classifier": "classifier",
    "LayerCompression": "compression",
    "compress_model": "compression",
    "feature_maps": "transfer",
    "with_classes": "transfer",
}


def __getattr__(name: str) -> Any:
    if name not in _LAZY_MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return pkgutil.resolve_name(f"{__name__}.{_LAZY_MODULES[name]}:{name}")
