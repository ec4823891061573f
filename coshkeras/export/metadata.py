"""The text files embedded in every export: its labels, its interface and the model's metadata."""

import json
from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass, fields, replace
from typing import Any

import numpy as np

from coshkeras.data import data_format, pillow_filter
from coshkeras.inference.predictor import to_probabilities
from coshkeras.utils.value_range import infer_max_value
from coshkeras.zoo.metadata import ModelMetadata

LABELS_FILE, DESCRIPTION_FILE, METADATA_FILE = "labels.txt", "description.json", "metadata.json"
_DETECTOR_FILE = "familiarity.json"  # Only in format 1, which has no METADATA_FILE.
EMBEDDED_FILES = (LABELS_FILE, DESCRIPTION_FILE, METADATA_FILE, _DETECTOR_FILE)
OUTPUT_NAMES = "scores", "novelty"
_FORMAT_VERSION = 3  # Release 0.2.0 wrote 1 here.

type Runner = Callable[[np.ndarray], np.ndarray]
type Files = Mapping[str, str]  # The text of each file, by name.


@dataclass(frozen=True)
class ExportMetadata:
    """The input and output of an exported file, as stored in `description.json`.

    Attributes:
        class_names: The name of each output. Empty if the model is not a classifier.
        outputs: "probabilities", "sigmoids", "logits" or "features".
        shape: The height, width and channels of an image.
        dtype: The input type: "float32", "uint8" or "int8".
        white: The Keras model's input value for a white pixel, or `None` if it takes any range.
        black: Its input value for a black pixel.
    """

    class_names: list[str]
    outputs: str
    shape: tuple[int, ...]
    dtype: str
    white: float | None
    black: float = 0.0

    @property
    def is_quantized(self) -> bool:
        return self.dtype != "float32"

    @property
    def gain(self) -> float:
        return 1.0 if self.is_quantized else ((self.white or 255) - self.black) / 255

    @property
    def offset(self) -> float:
        return {"int8": -128, "uint8": 0}.get(self.dtype, self.black)

    def preprocess_images(self, images: np.ndarray) -> np.ndarray:
        """Convert uint8 pixels, or values in the Keras model's range, to the file's input."""
        if images.dtype != "uint8" and not self.is_quantized:
            return images.astype("float32")
        return (self.to_pixels(images) * self.gain + self.offset).astype(self.dtype)

    def to_pixels(self, images: np.ndarray) -> np.ndarray:
        """Convert `images` to uint8. If `white` is `None`, it is inferred for each image."""
        if images.dtype == "uint8":
            return images
        max_value = self.white or infer_max_value(images.max(axis=(1, 2, 3), keepdims=True))
        pixels = (images - self.black) * (255 / (max_value - self.black))
        return np.rint(pixels).clip(0, 255).astype("uint8")

    def from_pixels(self, pixels: Any) -> Any:
        """Convert an array or tensor of values from 0 to 255 to the Keras model's range."""
        if self.white is None or (self.black, self.white) == (0, 255):
            return pixels
        scaled = pixels * ((self.white - self.black) / 255)
        return scaled + self.black if self.black else scaled

    def to_probabilities(self, outputs: np.ndarray) -> np.ndarray:
        return to_probabilities(outputs, logits=self.outputs == "logits")


def encode_files(description: ExportMetadata, metadata: ModelMetadata) -> Files:
    """Return the files to embed. `description.json` also gets the steps that prepare an image."""
    mode, provenance = {1: "L", 3: "RGB"}.get(description.shape[2]), metadata.provenance
    is_format1 = data_format(provenance) == 1
    steps = {
        "draft": 4 * max(description.shape[:2]) if is_format1 else None,
        "resize_mode": "RGB" if is_format1 else mode,
        "shrink": pillow_filter(provenance).name,
        "enlarge": pillow_filter(provenance, enlarging=True).name,
        "mode": mode,
        "gain": description.gain,
        "offset": description.offset,
        "how": "Apply the EXIF orientation and resize to shape (height, width, channels) with "
        "Pillow. The input is pixel * gain + offset, for pixels from 0 to 255.",
    }
    # A line break in a name would shift every later label. The JSON keeps the exact names.
    labels = "".join(" ".join(name.splitlines()) + "\n" for name in description.class_names)
    return {
        LABELS_FILE: labels.encode(errors="replace").decode(),
        DESCRIPTION_FILE: json.dumps({"format": _FORMAT_VERSION, **asdict(description), **steps}),
        METADATA_FILE: json.dumps(metadata.to_dict(), default=repr),  # An argument may be callable.
    }


def decode_files(files: Files) -> tuple[ExportMetadata, ModelMetadata]:
    """Invert `encode_files`, also for the files of format 1."""
    if DESCRIPTION_FILE not in files:
        raise ValueError(f"it has no {DESCRIPTION_FILE}, so create it with `coshkeras export`")
    stored = json.loads(files[DESCRIPTION_FILE])
    if stored["format"] > _FORMAT_VERSION:
        raise ValueError(f"its format is {stored['format']}, so upgrade coshkeras")
    names = (field.name for field in fields(ExportMetadata))
    description = ExportMetadata(**{name: stored[name] for name in names if name in stored})
    description = replace(description, shape=tuple(description.shape))
    if stored["format"] > 1:
        return description, ModelMetadata.from_dict(json.loads(files[METADATA_FILE]))
    detector = json.loads(files.get(_DETECTOR_FILE, "null"))
    metadata = ModelMetadata(description.class_names or None, detector=detector)
    return description, metadata.record_provenance(stored["trained_on"])
