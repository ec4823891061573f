"""The `Predictor` of a Keras model."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property, partial

import keras
import numpy as np

from coshkeras.data import Split
from coshkeras.data.errors import emit_warning
from coshkeras.inference.out_of_distribution import OutOfDistributionDetector, pool_maps
from coshkeras.inference.predictor import (
    ArrayFunction,
    Predictor,
    get_index_names,
    to_probabilities,
)
from coshkeras.runtime.distribution import count_devices, disable_sharding, get_variable_scope
from coshkeras.zoo.heads import get_head
from coshkeras.zoo.metadata import ImageShape, get_metadata
from coshkeras.zoo.registry import get_model_spec
from coshkeras.zoo.scaling import find_input_scaling
from coshkeras.zoo.transfer import feature_maps, get_image_shape, to_functional

_BATCHES_PER_CALL = 32  # Bounds the memory used, since the images may be mapped from disk.
_MIN_FEATURES, _MAX_FEATURES = 32, 256
# In 17 small trained models, the response was over 0.5 for 0..1, and at most 0.05 for 0..255.
_SATURATED_LOGIT_RANGE, _MIN_LOGIT_RESPONSE = 50, 0.25


class KerasPredictor(Predictor):
    """A Keras image classifier that ends in a softmax, sigmoids or logits."""

    def __init__(self, model: keras.Model, input_shape: Sequence[int] | None = None) -> None:
        self.model, metadata = to_functional(model, input_shape), get_metadata(model)
        self.head = get_head(self.model)
        class_names = metadata.class_names or get_index_names(self.head.classes)
        super().__init__(metadata, class_names, get_image_shape(self.model))

    @cached_property
    def feature_stages(self) -> tuple[ArrayFunction, ArrayFunction] | None:
        try:
            maps = feature_maps(self.model)
            backbone = keras.Model(self.model.inputs[0], maps)
            head = keras.Model(maps, self.model.outputs[0])
        except ValueError:  # There are no maps, or the output also depends on earlier tensors.
            return None
        # Without a trained layer in front, the maps are only the image. One cell has no position.
        if not backbone.weights or 1 in maps.shape[1:3]:
            return None

        def classify_maps(maps: np.ndarray) -> np.ndarray:
            outputs = head.predict_on_batch(maps.astype("float32"))
            return to_probabilities(outputs, logits=self.head.activation is None)

        return lambda images: backbone.predict_on_batch(self._convert_uint8(images)), classify_maps

    def _convert_uint8(self, images: np.ndarray) -> np.ndarray:
        """Do what `Classifier.call` does to `images`, for a submodel that bypasses it."""
        scaling = self.metadata.builder and find_input_scaling(self.model)
        converted = scaling.convert_uint8(images) if scaling else images
        return np.asarray(keras.ops.convert_to_numpy(converted), "float32")

    def compute_probabilities(self, images: np.ndarray) -> np.ndarray:
        outputs = _predict_in_chunks(self.model, images)
        if not np.isfinite(outputs).all():
            raise ValueError(
                f"The outputs of {self.model.name!r} are not finite, so its training has diverged."
            )
        return to_probabilities(outputs, logits=self.head.activation is None)

    def run_detector(self, images: np.ndarray) -> np.ndarray:
        assert self.detector
        features = self.create_feature_function(self.detector.layers)(images)
        return self.detector.score_images(images, features)

    def fit_detector(self, train: Split) -> OutOfDistributionDetector | None:
        """Fit a detector to fixed statistics, and to the model's early layers if it has any.

        A model of one class has not fitted its images, so its detector reads the last maps.
        """
        if len(self.class_names) == 1:
            layers = [get_model_spec(str(self.metadata.builder)).feature_layer or ""]
            compute_features = self.create_feature_function(layers)
            return OutOfDistributionDetector.fit(
                train, layers, compute_features, has_statistics=False
            )
        detector = OutOfDistributionDetector.fit(train)
        if not detector or not (layers := select_detector_layers(self.model)):
            return detector
        fit = partial(
            OutOfDistributionDetector.fit, train, layers, self.create_feature_function(layers)
        )
        learned, maps_only = fit(), fit(has_statistics=False)
        assert learned and maps_only
        # Calibration reads the overlap, which must not depend on how well the model has fitted.
        return replace(learned, overlap=detector.overlap, maps_only=maps_only.get_config())

    def create_feature_function(self, layers: Sequence[str]) -> ArrayFunction:
        """Return a function from images to `pool_maps` of the layers with these names."""
        maps = [keras.ops.cast(self.model.get_layer(name).output, "float32") for name in layers]
        with get_variable_scope(self.model):
            extractor = keras.Model(self.model.inputs[0], pool_maps(maps, keras.ops))
        return lambda images: _predict_in_chunks(extractor, images, self._convert_uint8)

    def infer_value_range(self) -> None:
        """Detect a model without metadata that was trained on values from 0 to 1.

        Such a model responds to synthetic images in that range, and saturates on the same images
        from 0 to 255. The result depends on the model alone, not on the images to classify.
        """
        preprocessing = self.metadata.preprocessing
        if preprocessing.value_range or self.metadata.builder or find_input_scaling(self.model):
            return
        images = _create_probe_images(self._get_read_shape())
        unit_logits, byte_logits = (
            np.log(self.compute_probabilities(images * scale).clip(1e-30)) for scale in (1, 255)
        )
        response = (unit_logits - unit_logits.mean(axis=1, keepdims=True)).std(axis=0).mean()
        is_saturated = np.median(np.ptp(byte_logits, axis=1)) > _SATURATED_LOGIT_RANGE
        if is_saturated and response > _MIN_LOGIT_RESPONSE:
            emit_warning(
                "The model records no value range. Its outputs saturate on values from 0 to 255, "
                "so images are scaled to 0..1."
            )
            preprocessing = replace(preprocessing, value_range=(0.0, 1.0))
            self.metadata = replace(self.metadata, preprocessing=preprocessing)


@disable_sharding()
def _predict_in_chunks(
    model: keras.Model, images: np.ndarray, convert: ArrayFunction = np.asarray
) -> np.ndarray:
    """Predict in padded batches, which compile once and divide evenly among devices."""
    device_count, outputs = count_devices(model), []
    batch_size = min(len(images), get_inference_batch_size(images))
    batch_size = math.ceil(batch_size / device_count) * device_count
    for start in range(0, len(images), step := _BATCHES_PER_CALL * batch_size):
        chunk = images[start : start + step]
        indices = np.arange(math.ceil(len(chunk) / batch_size) * batch_size) % len(chunk)
        padded = np.asarray(chunk[indices], "uint8" if images.dtype == "uint8" else "float32")
        outputs.append(model.predict(convert(padded), batch_size, verbose=0)[: len(chunk)])
    return np.concatenate(outputs)


def select_detector_layers(model: keras.Model) -> list[str]:
    """Return the last layer of each resolution from the first learned layer's input on.

    Batch norms and the resolution of the last maps are left out.

    The list is empty if these layers have too few channels, or are inside a nested model.
    """
    try:
        final_shape = feature_maps(model).shape
    except ValueError:
        return []
    if None in final_shape[1:] or any(isinstance(x, keras.Model) for x in model.layers):
        return []
    first = next((index for index, layer in enumerate(model.layers) if layer.weights), 0)
    layer_by_size = {
        layer.output.shape[1:3]: layer
        for layer in model.layers[max(first - 1, 1) :]
        if not isinstance(layer, keras.layers.BatchNormalization)
        if keras.backend.is_keras_tensor(layer.output) and layer.output.ndim == 4
    }
    min_area = math.prod(final_shape[1:3])
    layers = [layer for size, layer in layer_by_size.items() if math.prod(size) > min_area]
    totals = np.cumsum([layer.output.shape[3] for layer in layers])
    layers = layers[: np.sum(totals <= _MAX_FEATURES)]
    has_enough = layers and totals[len(layers) - 1] >= _MIN_FEATURES
    return [layer.name for layer in layers] if has_enough else []


def _create_probe_images(shape: ImageShape) -> np.ndarray:
    """Return 32 images from 0 to 1, each a 4x4 grid of random blocks with its own brightness."""
    height, width, channels = shape[0] or 64, shape[1] or 64, shape[2] or 3
    generator = np.random.default_rng(0)
    blocks = generator.random((32, 4, 4, channels)) ** generator.uniform(0.5, 4, (32, 1, 1, 1))
    return blocks[:, np.arange(height) * 4 // height][:, :, np.arange(width) * 4 // width]


def get_inference_batch_size(images: np.ndarray) -> int:
    """Return a batch size that is efficient for small images and fits in memory for large ones."""
    return max(1, min(128, 2**18 // math.prod(images.shape[1:3])))
