"""The record that a model and its exports carry beside the weights. It does not need Keras."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from functools import singledispatch
from typing import Any

import numpy as np

from coshkeras.data import Dataset, pillow_filter
from coshkeras.data.errors import emit_warning
from coshkeras.data.splits.provenance import DataProvenance, TrainedOn
from coshkeras.utils.budget import Budget
from coshkeras.utils.value_range import ValueRange

_CHECKED_IMAGE_COUNT = 256

ImageShape = tuple[int | None, ...]
ANY_SHAPE: ImageShape = (None, None, None)


@dataclass(frozen=True)
class Preprocessing:
    """How the model's training images were prepared, and so how its inputs must be.

    Attributes:
        shape: Height, width and channels. `None` is a size that was not recorded.
        resize: The Pillow filter that downscales image files, in lower case.
        aspect_ratio: Median width/height of the training images before they were resized.
        value_range: The input values of black and white. `Predictor` maps uint8 images to it.
    """

    shape: ImageShape = ANY_SHAPE
    resize: str = "bicubic"
    aspect_ratio: float | None = None
    value_range: ValueRange | None = None

    def check_values(self, images: Any) -> None:
        """Warn if an array's first images seem to be on another scale than `value_range`."""
        if not (self.value_range and isinstance(images, np.ndarray) and images.size):
            return
        sample, high = images[:_CHECKED_IMAGE_COUNT], max(map(abs, self.value_range))
        if sample.dtype == "uint8" or sample.dtype.kind not in "iuf":
            return
        maximum = sample.max()
        if maximum > 32 * high or (0 < maximum < high / 64 and (sample % 1).any()):
            emit_warning(
                f"The model was trained on values from {self.value_range[0]:g} to "
                f"{self.value_range[1]:g}, but the images' maximum is {maximum:g}. If they are on "
                "another scale, convert them to the model's or to uint8."
            )


@dataclass(frozen=True)
class StartingWeights:
    """The pretrained weights that a model derives from, such as "shearlite:photos"."""

    name: str
    license: str | None = None


@dataclass(frozen=True)
class Calibration:
    """The adjustment that is already folded into the model's last layer.

    Attributes:
        temperature: The divisor of the logits.
        logit_bias: What was then added to the second class's logit.
        source: The predictions that it was fitted on, such as "validation" or "folds".
        positive_class: The class whose recall `logit_bias` sets.
        target_recall: That recall.
    """

    temperature: float = 1.0
    logit_bias: float = 0.0
    source: str | None = None
    positive_class: str | None = None
    target_recall: float | None = None


@dataclass(frozen=True)
class ModelMetadata:
    """What is known about a model's inputs, outputs and training. `None` means not recorded.

    Attributes:
        class_names: The name of each class.
        builder: The name of the function in `coshkeras.zoo` that built the model.
        arguments: The arguments of that function.
        preprocessing: The input's size, channels, resize filter, aspect ratio and value range.
        provenance: Which images trained the model, and which were held out.
        starting_weights: The preset that training started from, with its licence terms.
        calibration: The temperature and the decision threshold.
        detector: The config of the out-of-distribution detector.
        budget: The flash and RAM that a `micro` export may not exceed.
    """

    class_names: list[str] | None = None
    builder: str | None = None
    arguments: dict[str, Any] = field(default_factory=dict)
    preprocessing: Preprocessing = Preprocessing()
    provenance: DataProvenance | None = field(default=None, repr=False)
    starting_weights: StartingWeights | None = None
    calibration: Calibration | None = None
    detector: dict[str, Any] | None = field(default=None, repr=False)
    budget: Budget | None = None

    def __post_init__(self) -> None:
        # Keras wraps a list or dictionary that is assigned to a model's attribute.
        class_names = None if self.class_names is None else list(self.class_names)
        vars(self).update(class_names=class_names, arguments=dict(self.arguments))

    @property
    def include_top(self) -> bool:
        """Whether the outputs are classes, as opposed to features."""
        return bool(self.arguments.get("include_top", True))

    def record_dataset(self, data: Dataset, *, holds_out: bool = True) -> ModelMetadata:
        """Return a copy for a model trained on `data`. See `Dataset.trained_on` for `holds_out`."""
        preprocessing = replace(
            self.preprocessing,
            value_range=data.pixel_scale.value_range,
            shape=data.input_shape,
            aspect_ratio=data.aspect_ratio,
        )
        metadata = replace(self, class_names=list(data.class_names), preprocessing=preprocessing)
        return metadata.record_provenance(data.get_provenance(holds_out=holds_out))

    def record_provenance(self, trained_on: TrainedOn) -> ModelMetadata:
        """Return a copy with this provenance, and the shape and resize filter that it implies."""
        if (provenance := DataProvenance.from_dict(trained_on)) is None:
            return replace(self, provenance=None)
        preprocessing = replace(
            self.preprocessing,
            shape=tuple(provenance.shape or self.preprocessing.shape),
            resize=pillow_filter(provenance).name.lower(),
        )
        return replace(self, provenance=provenance, preprocessing=preprocessing)

    def record_scaling(self, scaling: Any) -> ModelMetadata:
        """Return a copy that agrees with `scaling`, an `ImageScaling` with loaded weights."""
        arguments = self.arguments and self.arguments | {"value_range": scaling.value_range}
        preprocessing = replace(self.preprocessing, value_range=scaling.get_input_range())
        return replace(self, arguments=arguments, preprocessing=preprocessing)

    def to_dict(self) -> dict[str, Any]:
        """Return the fields as plain lists and dictionaries."""
        return {
            **vars(self),
            "preprocessing": asdict(self.preprocessing),
            "provenance": self.provenance and self.provenance.to_dict(),
            "starting_weights": self.starting_weights and asdict(self.starting_weights),
            "calibration": self.calibration and asdict(self.calibration),
            "budget": self.budget and asdict(self.budget),
        }

    @classmethod
    def from_dict(cls, config: Mapping[str, Any]) -> ModelMetadata:
        """Invert `to_dict`, also after a round trip through JSON."""
        weights, calibration = config["starting_weights"], config["calibration"]
        preprocessing: dict[str, Any] = {
            key: tuple(value) if isinstance(value, list) else value
            for key, value in config["preprocessing"].items()
        }
        parsed: dict[str, Any] = {
            "preprocessing": Preprocessing(**preprocessing),
            "provenance": DataProvenance.from_dict(config["provenance"]),
            "starting_weights": weights and StartingWeights(**weights),
            "calibration": calibration and Calibration(**calibration),
            "budget": (budget := config.get("budget")) and Budget(**budget),
        }
        return cls(**{**config, **parsed})


@singledispatch
def get_metadata(model: Any) -> ModelMetadata:
    """Return the metadata of a `Classifier` or `Predictor`, or an empty one for any other model."""
    return ModelMetadata()


def check_shape(actual: Sequence[int], expected: ImageShape) -> None:
    """Check one image's height, width and channels against a model's. `None` accepts any size."""
    if len(actual) != 3:
        raise ValueError(
            "`images` must have shape (N, height, width, channels), or (N, height, width) if they "
            f"are grey. Received: images of shape {tuple(actual)}"
        )
    if any(required not in (None, size) for required, size in zip(expected, actual, strict=True)):
        raise ValueError(
            f"The model takes images of shape {tuple(expected)}. Load them with that `image_size` "
            f"and `channels`. Received: images of shape {tuple(actual)}"
        )
