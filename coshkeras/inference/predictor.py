"""One interface to zoo models, users' Keras models and exported files. It does not load Keras."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from coshkeras.data import SAMPLE, Split, load_test_split, read_images
from coshkeras.data.errors import emit_warning, format_items
from coshkeras.data.images.pixel_scale import PixelScale
from coshkeras.data.storage import iterate_chunks
from coshkeras.inference.out_of_distribution import OutOfDistributionDetector
from coshkeras.utils.io import PathLike
from coshkeras.utils.validation import check_not_complex
from coshkeras.zoo.metadata import ANY_SHAPE, ImageShape, ModelMetadata, check_shape, get_metadata

if TYPE_CHECKING:
    import keras

type Model = keras.Model | Predictor
type ArrayFunction = Callable[[np.ndarray], np.ndarray]


class Predictor(ABC):
    """A trained classifier in any runtime. A subclass implements `compute_probabilities`.

    Attributes:
        metadata: What the model records about itself.
        class_names: The name of each class, or its index as text if the model has no names.
        image_shape: The input's height, width and channels. `None` accepts any size.
        detector: The out-of-distribution detector, or `None`.
    """

    def __init__(
        self, metadata: ModelMetadata, class_names: Sequence[str], image_shape: ImageShape
    ) -> None:
        self.metadata, self.class_names, self.image_shape = metadata, list(class_names), image_shape
        config = metadata.detector
        self.detector = OutOfDistributionDetector.from_config(config) if config else None

    @cached_property
    def feature_stages(self) -> tuple[ArrayFunction, ArrayFunction] | None:
        """Functions from images to the last feature maps, and from those to probabilities.

        `None` if the model cannot be split there.
        """
        return None

    @abstractmethod
    def compute_probabilities(self, images: np.ndarray) -> np.ndarray:
        """Return (N, classes) probabilities for validated, non-empty `images`."""

    def probabilities(self, images: Any) -> np.ndarray:
        """Return each class's probability for each image, whatever the last activation."""
        if not self.class_names:
            raise ValueError(
                "`model` outputs features, so it has no probabilities. Received: class_names=[]"
            )
        images = self.prepare_images(images)
        if not len(images) or len(self.class_names) == 1:
            return np.ones((len(images), len(self.class_names)))
        return self.compute_probabilities(images)

    def predict_split(self, split: Split) -> np.ndarray:
        """Return the probabilities for `split`, with columns in the order of its labels."""
        output_names = self.infer_class_names(split, self.class_names)
        order = [output_names.index(name) for name in self.class_names]
        probabilities = self.probabilities(split.images)
        return probabilities if output_names == self.class_names else probabilities[:, order]

    def infer_class_names(self, split: Split, class_names: Sequence[str]) -> list[str]:
        """Return the name of each output, given images whose labels index `class_names`.

        A model that stores no names may have learned numbered classes in numeric order, or in
        the text order of Keras's `image_dataset_from_directory`: 0, 1, 10, 11, 2. The latter is
        chosen if the predictions fit it better by two standard deviations of a sign test.
        """
        if self.metadata.class_names or len(class_names) != len(self.class_names):
            return self.class_names
        if (text_order := sorted(class_names)) == list(class_names):
            return text_order
        predicted = self.probabilities(split.images).argmax(axis=1)
        reordered = np.array([class_names.index(name) for name in text_order])[predicted]
        gains = (reordered == split.labels).astype(int) - (predicted == split.labels)
        if gains.sum() <= 2 * np.sqrt(np.abs(gains).sum()):
            return list(class_names)
        emit_warning(
            "The model stores no class names. Its predictions show that its outputs are in text "
            f"order: {format_items(text_order)}."
        )
        return text_order

    @abstractmethod
    def run_detector(self, images: np.ndarray) -> np.ndarray:
        """Return the scores of a detector that reads the model's layers, for validated `images`."""

    def compute_ood_scores(self, images: Any) -> np.ndarray | None:
        """Return each image's out-of-distribution score, or `None` without a detector."""
        if self.detector is None:
            return None
        images = self.prepare_images(images)
        if self.detector.layers and len(images):
            return self.run_detector(images)
        return self.detector.score_images(images)

    def flag_out_of_distribution(
        self, images: Any, false_positive_rate: float | None = None
    ) -> np.ndarray | None:
        """Return whether each image is out of distribution, or `None` without a detector."""
        if self.detector is None or (scores := self.compute_ood_scores(images)) is None:
            return None
        return scores > self.detector.get_threshold(false_positive_rate)

    def read_images(self, files: Sequence[Any]) -> np.ndarray:
        """Decode image files as the model's training images were decoded."""
        self.infer_value_range()
        height, width, channels = self._get_read_shape()
        size = (height, width) if height and width else None
        return read_images(
            files,
            size=size,
            channels=channels,
            trained_on=self.metadata.provenance,
            value_range=self.metadata.preprocessing.value_range,
        )

    def load_test_split(self, source: PathLike, *, unknown: bool = False) -> tuple[Split, str]:
        """Return the images of `source` to score the model on, and a description of them.

        With `unknown`, classes that the model lacks are labelled after its own. A model from
        `train` always accepts them, except in the sample, which is merely the default source.
        """
        is_trained = bool(self.detector or self.metadata.provenance)
        self.infer_value_range()
        return load_test_split(
            source,
            self._get_read_shape(),
            self.class_names,
            trained_on=self.metadata.provenance,
            value_range=self.metadata.preprocessing.value_range,
            unknown=unknown or (is_trained and source != SAMPLE),
        )

    def map_labels(self, split: Split, class_names: Sequence[str]) -> np.ndarray | None:
        """Convert labels that index `class_names` to the model's class indices.

        Returns:
            The labels, or `None` if these are not the model's classes.
        """
        names = self.infer_class_names(split, class_names)
        if set(class_names) <= set(names):
            return np.array([names.index(name) for name in class_names])[split.labels]
        # Labels without names can only be indices.
        return split.labels if list(class_names) == get_index_names(len(names)) else None

    def prepare_images(self, images: Any) -> np.ndarray:
        """Validate `images`, and map uint8 pixels to the value range of the training images."""
        images = validate_images(images, self.image_shape, may_be_empty=True)
        preprocessing = self.metadata.preprocessing
        preprocessing.check_values(images)
        if images.dtype != "uint8" or not preprocessing.value_range:
            return images
        return PixelScale(preprocessing.value_range).convert_images(images, (0, 255))

    def infer_value_range(self) -> None:  # noqa: B027  An export always records its range.
        """Fill in `metadata.preprocessing.value_range`, if it is missing and can be inferred."""

    def _get_read_shape(self) -> ImageShape:
        """Fill the unknown sizes of `image_shape` with those of the training images."""
        sizes = zip(self.image_shape, self.metadata.preprocessing.shape, strict=True)
        return tuple(required or recorded for required, recorded in sizes)


get_metadata.register(Predictor, lambda predictor: predictor.metadata)


def as_predictor(model: Model, input_shape: Sequence[int] | None = None) -> Predictor:
    """Wrap a Keras model, or return a `Predictor` as it is.

    `input_shape` is needed only for a model that has no symbolic inputs.
    """
    if isinstance(model, Predictor):
        return model
    from coshkeras.inference.keras_predictor import KerasPredictor

    return KerasPredictor(model, input_shape)


def predict(model: Model, images: np.ndarray) -> np.ndarray:
    """Return each class's probability for each image, (N, classes).

    Args:
        model: An opened export, or any Keras image classifier. It may end in a softmax,
            sigmoids or logits.
        images: (N, height, width, channels), or (N, height, width) if they are grey.
    """
    images = validate_images(images, may_be_empty=True)
    return as_predictor(model, images.shape[1:]).probabilities(images)


def unfamiliar(
    model: Model, images: np.ndarray, *, false_positive_rate: float = 0.05
) -> np.ndarray:
    """Return whether each image is out of distribution for `model`.

    About `false_positive_rate` of in-distribution images are flagged. It may be 0.01 to 0.5.

    Raises:
        ValueError: If the model has no detector. `train` adds one.
    """
    images = validate_images(images, may_be_empty=True)
    flags = as_predictor(model, images.shape[1:]).flag_out_of_distribution(
        images, false_positive_rate
    )
    if flags is None:
        raise ValueError(
            "`model` has no out-of-distribution detector. A model from `train` has one, as does "
            "its export with `unfamiliar=True`."
        )
    return flags


def get_index_names(class_count: int) -> list[str]:
    """Return the names that stand in for those of unnamed classes."""
    return [str(index) for index in range(class_count)]


def validate_images(
    images: Any, shape: ImageShape = ANY_SHAPE, *, may_be_empty: bool = False
) -> np.ndarray:
    """Return `images` with a channel axis, checked to be real, finite and of `shape`."""
    images = np.asanyarray(images)
    check_not_complex(images)
    images = images[..., None] if images.ndim == 3 else images
    check_shape(images.shape[1:], shape)
    if not len(images) and not may_be_empty:
        raise ValueError(f"`images` must hold at least one image. Received: shape={images.shape}")
    for chunk in iterate_chunks(images) if images.dtype.kind == "f" else ():
        if not (is_finite := np.isfinite(images[chunk])).all():
            index = chunk.start + np.argwhere(~is_finite)[0, 0]
            raise ValueError(f"`images` must be finite. Image {index} has NaN or infinite pixels.")
    return images


def to_probabilities(outputs: np.ndarray, *, logits: bool) -> np.ndarray:
    """Convert (N, units) logits, softmax outputs or sigmoid outputs to class probabilities.

    A single unit is the score of the second of two classes.

    >>> to_probabilities(np.array([[0.75]]), logits=False).tolist()
    [[0.25, 0.75]]
    """
    scores = np.asarray(outputs, "float64")
    if scores.shape[1] == 1:
        scores = np.hstack([np.zeros_like(scores) if logits else 1 - scores, scores])
    if logits:
        scores = np.exp(scores - scores.max(axis=1, keepdims=True))
    else:  # Sigmoids and quantized outputs may all be zero.
        scores = scores.clip(np.finfo("float32").tiny)
    return np.asarray(scores / scores.sum(axis=1, keepdims=True))
