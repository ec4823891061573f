"""Loading an exported file as a `Predictor` that runs in the file's own runtime."""

from pathlib import Path
from typing import Any

import numpy as np

from coshkeras.export.formats import FORMATS, detect_format, is_exported, load_runner
from coshkeras.export.metadata import ExportMetadata, Runner, decode_files
from coshkeras.inference.predictor import Predictor, as_predictor, validate_images
from coshkeras.utils.io import PathLike, summarize_error
from coshkeras.utils.validation import InvalidArgumentError, check_choice
from coshkeras.zoo import ModelMetadata, load_model

_BATCH_SIZE = 7  # Odd, so that verification catches a file that confuses the batch with an axis.


class Exported(Predictor):
    """An exported model. Call it on (N, height, width, channels) images to get float outputs.

    An integer file takes raw pixels: uint8 images are passed unchanged, and others are converted.

    Attributes:
        class_names: The name of each output.
        image_shape: The input's height, width and channels.
        metadata: The `ModelMetadata` of the model that was exported.
        trained_on: The provenance, with which `coshkeras.data.load_test_split` finds the
            held-out images.
        familiarity: The out-of-distribution detector, if it was exported with `unfamiliar=True`.
    """

    def __init__(
        self, run: Runner, description: ExportMetadata, metadata: ModelMetadata | None = None
    ) -> None:
        super().__init__(metadata or ModelMetadata(), description.class_names, description.shape)
        self.run, self.description, self.familiarity = run, description, self.detector
        self.trained_on = self.metadata.provenance and self.metadata.provenance.to_dict()

    def __call__(self, images: Any) -> np.ndarray:
        images = validate_images(images, self.image_shape)
        batches = np.split(images, range(_BATCH_SIZE, len(images), _BATCH_SIZE))
        return np.concatenate([self.run(self.description.preprocess_images(x)) for x in batches])

    def compute_probabilities(self, images: np.ndarray) -> np.ndarray:
        return self.description.to_probabilities(self(images))


def load_exported(path: PathLike, format: str | None = None) -> Exported:
    """Load a file that `export` wrote. A TFLite Micro file runs in LiteRT.

    Args:
        path: The file, or the directory of a SavedModel.
        format: One of `FORMATS`. By default it is detected.

    Raises:
        ValueError: If `path` is missing or damaged, or `export` did not write it.
    """
    path = Path(path)
    format = detect_format(path) if format is None else check_choice("format", format, FORMATS)
    if format is None or not path.exists():
        raise InvalidArgumentError(
            "path", "must be a LiteRT file, ONNX file or SavedModel", str(path)
        )
    try:
        run, files = load_runner(path, format)
        return Exported(run, *decode_files(files))
    except ImportError:
        raise
    except Exception as error:  # Each runtime has its own exception classes.
        raise ValueError(f"Cannot load {path}: {summarize_error(error).rstrip('.')}.") from error


def load_predictor(source: PathLike) -> Predictor:
    """Load an exported file without importing Keras, or anything that `zoo.load_model` accepts."""
    return load_exported(source) if is_exported(source) else as_predictor(load_model(source))
