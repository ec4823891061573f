"""Tracing a Keras model as the TensorFlow function from which every format is converted."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import keras
import numpy as np
from keras import ops

from coshkeras.export.metadata import ExportMetadata
from coshkeras.inference.keras_predictor import KerasPredictor
from coshkeras.inference.out_of_distribution import OutOfDistributionDetector
from coshkeras.layers import ImageScaling
from coshkeras.ops.dispatch import Target, use_target
from coshkeras.ops.tensors import Tensor
from coshkeras.runtime.keras_patches import list_nested_layers, set_input_dtype
from coshkeras.utils.value_range import ValueRange, infer_max_value
from coshkeras.zoo.metadata import get_metadata
from coshkeras.zoo.scaling import find_input_scaling
from coshkeras.zoo.transfer import get_image_shape, to_functional

_OUTPUT_TYPES = {"softmax": "probabilities", "sigmoid": "sigmoids", None: "logits"}
_BATCH_SIZE = 32


def has_class_outputs(model: keras.Model) -> bool:
    """Return whether the functional `model` outputs class scores, as opposed to features."""
    return len(model.outputs[0].shape) == 2 and get_metadata(model).include_top


def prepare_model(
    model: keras.Model, images: np.ndarray | None, dtype: str
) -> tuple[keras.Model, ExportMetadata]:
    """Return `model` with symbolic inputs and outputs, and the interface of its export.

    `images` are example inputs, if there are any, and `dtype` is the export's input type.
    """
    if (backend := keras.backend.backend()) != "tensorflow":
        raise ValueError(
            "`export` needs the TensorFlow backend. Save the model, then use `coshkeras export`. "
            f"Received: backend={backend!r}"
        )
    shape: Any = get_image_shape(model)
    if None in shape:
        if images is None:
            raise ValueError(
                "An export has a fixed image size. Pass `calibration_images` (--data) of that "
                f"size. Received: a model with input shape {shape}"
            )
        shape = images.shape[1:]
    model = to_functional(model, shape)
    if len(model.outputs) != 1:
        raise ValueError(f"`model` must have one output. Received: {len(model.outputs)} outputs")
    class_names, output_type = [], "features"
    if has_class_outputs(model):
        predictor = KerasPredictor(model)
        class_names, head = predictor.class_names, predictor.head
        is_binary = (head.activation, head.units) == ("sigmoid", 1)
        output_type = "probabilities" if is_binary else _OUTPUT_TYPES[head.activation]
    black, white = _get_value_range(model, images) or (0.0, None)
    return model, ExportMetadata(class_names, output_type, shape, dtype, white, black)


def _get_value_range(model: keras.Model, images: np.ndarray | None) -> ValueRange | None:
    """Return `model`'s input values for black and white, or `None` if it accepts any range."""
    preprocessing, scaling = get_metadata(model).preprocessing, find_input_scaling(model)
    if value_range := preprocessing.value_range or (scaling and scaling.get_input_range()):
        return value_range
    if not (fixed_range := scaling.get_fixed_range() if scaling else (0, 255)):
        return None
    if images is not None and images.dtype == "uint8":
        return 0.0, 255.0
    if fixed_range[1] >= 512:  # Such as the 4,095 of a 12-bit camera.
        return 0.0, float(fixed_range[1])
    return 0.0, float(
        infer_max_value(fixed_range[1] if scaling or images is None else images.max())
    )


def _call_model(model: keras.Model, description: ExportMetadata, images: Tensor) -> Tensor:
    (outputs,) = keras.tree.flatten(model(images, training=False))
    return _expand_single_unit(outputs, description)


def _expand_single_unit(outputs: Tensor, description: ExportMetadata) -> Tensor:
    """Turn a single output unit into two, so that the argmax is always the class."""
    if outputs.shape[-1] == 1 and len(description.class_names) > 1:
        is_logit = description.outputs == "logits"
        pair = [-outputs / 2, outputs / 2] if is_logit else [1 - outputs, outputs]
        outputs = ops.concatenate(pair, axis=1)
    return outputs


@contextmanager
def _use_float32(model: keras.Model) -> Iterator[None]:
    """Disable mixed precision in every layer. The weights of a mixed policy are float32 already."""
    with ExitStack() as stack:
        for layer in list_nested_layers(model):
            if layer.dtype_policy.name.startswith("mixed"):
                stack.callback(setattr, layer, "dtype_policy", layer.dtype_policy)
                layer.dtype_policy = "float32"
            # A nested model casts its input to the type that it was built with.
            if isinstance(layer, keras.layers.InputLayer) and "float16" in layer.dtype:
                stack.callback(set_input_dtype, layer, layer.dtype)
                set_input_dtype(layer, "float32")
        yield


def compute_keras_outputs(
    model: keras.Model, description: ExportMetadata, images: np.ndarray
) -> np.ndarray:
    """Return the expected outputs, from the CPU. A GPU multiplies in TF32, with errors of 5e-4."""
    import tensorflow as tf

    signature = [tf.TensorSpec((None, *description.shape), "float32")]
    call_model = partial(_call_model, model, description)
    predict_batch = tf.function(call_model, input_signature=signature, autograph=False)
    batches = np.split(images.astype("float32"), range(_BATCH_SIZE, len(images), _BATCH_SIZE))
    with tf.device("/CPU:0"), _use_float32(model):
        return np.concatenate([predict_batch(batch).numpy() for batch in batches])


def trace_model(
    model: keras.Model,
    description: ExportMetadata,
    batch_size: int | None,
    detector: OutOfDistributionDetector | None,
) -> Any:
    """Return the `tf.function` to convert. For an integer file, it takes pixels from 0 to 255.

    It returns the scores, followed by the out-of-distribution scores if there is a `detector`.
    For an integer file, the detector's maps follow instead, from which the quantizer scores them.
    """
    import tensorflow as tf

    target = Target.INT8 if description.is_quantized else Target.FLOAT
    calls = _build_scaling_calls(model, description) if description.is_quantized else {}
    symbolic_maps = [model.get_layer(name).output for name in (detector.layers if detector else ())]
    model_with_maps = keras.Model(model.inputs[0], [model.outputs[0], *symbolic_maps])

    def serve_images(images: Tensor) -> Tensor:
        if description.is_quantized:
            images = description.from_pixels(images)
        with use_target(target), _use_float32(model), _override_calls(calls):
            if not detector:
                return _call_model(model, description, images)
            outputs, *maps = keras.tree.flatten(model_with_maps(images, training=False))
            others = (
                maps if description.is_quantized else [detector.compute_scores(images, ops, maps)]
            )
            return [_expand_single_unit(outputs, description), *others]

    signature = [tf.TensorSpec((batch_size, *description.shape), "float32", name="images")]
    return tf.function(serve_images, input_signature=signature, autograph=False)


@contextmanager
def _override_calls(calls: dict[keras.Layer, Any]) -> Iterator[None]:
    """Temporarily replace the `call` of these layers, since not every model can be cloned."""
    with ExitStack() as stack:
        for layer, call in calls.items():
            vars(layer)["call"] = call
            stack.callback(vars(layer).pop, "call")
        yield


def _build_scaling_calls(model: keras.Model, description: ExportMetadata) -> dict[keras.Layer, Any]:
    """Return a `call` for each `ImageScaling` with a constant range, which folds into a kernel."""
    layers = [layer for layer in list_nested_layers(model) if isinstance(layer, ImageScaling)]
    max_values: dict[keras.Layer, float] = {}

    def record_max_value(layer: ImageScaling, x: Tensor) -> Tensor:
        max_values[layer] = float(infer_max_value(np.abs(x).max()))
        return ImageScaling.call(layer, x)

    def scale_pixels(layer: ImageScaling, x: Tensor) -> Tensor:
        low, high = 0.0, 1.0
        if fixed_range := layer.get_fixed_range():
            low, high = fixed_range
        elif layer.value_range == "auto":
            high = max_values[layer]
        else:
            x = x / ops.maximum(ops.max(x, (1, 2, 3), keepdims=True), 1e-30)
        gain = 1 / ((high - low) * layer.deviation)
        offset = -low * gain - layer.mean / layer.deviation
        return x * gain + offset if offset else x * gain

    if any(layer.value_range == "auto" for layer in layers):  # Other layers may precede it.
        with _override_calls({layer: partial(record_max_value, layer) for layer in layers}):
            model(np.full((1, *description.shape), description.white or 255, "float32"))
    return {layer: partial(scale_pixels, layer) for layer in layers}
