"""Keras and the modules built on it, each imported when it is first used.

Model files take these names from here. Registering a model then needs no Keras, which takes
seconds to load, so `coshkeras list` and option errors are immediate.
"""

from typing import TYPE_CHECKING, Any

import wrapt

if TYPE_CHECKING:
    import keras

    from coshkeras import layers
    from coshkeras.zoo import builtin_layers, classifier
else:
    keras = wrapt.lazy_import("keras")
    layers = wrapt.lazy_import("coshkeras.layers")
    classifier = wrapt.lazy_import("coshkeras.zoo.classifier")
    builtin_layers = wrapt.lazy_import("coshkeras.zoo.builtin_layers")

Tensor = Any

__all__ = ["Tensor", "builtin_layers", "classifier", "keras", "layers"]
