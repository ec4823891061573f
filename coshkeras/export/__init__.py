"""Converting a model for another runtime, verifying it there, and loading the exported file.

Loading and running an export needs no Keras, and needs TensorFlow only for a SavedModel.
"""

from coshkeras.export.api import export
from coshkeras.export.formats import FORMATS, is_exported
from coshkeras.export.loading import Exported, load_exported
from coshkeras.export.verification import ExportReport

__all__ = ["FORMATS", "ExportReport", "Exported", "export", "is_exported", "load_exported"]
