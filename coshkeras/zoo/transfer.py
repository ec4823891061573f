"""Transfer learning from any Keras model: its feature maps, and a copy with new classes."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import keras

from coshkeras.layers import ImageScaling
from coshkeras.ops.tensors import Tensor
from coshkeras.runtime.keras_patches import list_nested_layers
from coshkeras.zoo.blocks import HEAD_PREFIX
from coshkeras.zoo.classifier import Classifier
from coshkeras.zoo.heads import get_head, list_operations
from coshkeras.zoo.metadata import ANY_SHAPE, ImageShape, ModelMetadata, get_metadata
from coshkeras.zoo.registry import MODELS, build_model


def _get_symbolic_inputs(model: keras.Model) -> list[Tensor]:
    """Return the inputs of a functional or built `Sequential` model. A subclass has none."""
    try:
        return list(model.inputs)
    except AttributeError:
        return []


def get_image_shape(model: keras.Model) -> ImageShape:
    """Return the height, width and channels that `model` takes. `None` accepts any size."""
    shapes = [tensor.shape[1:] for tensor in _get_symbolic_inputs(model)] or [ANY_SHAPE]
    if len(shapes) > 1 or len(shapes[0]) not in (2, 3):
        raise ValueError(
            "`model` must have one input, of shape (height, width, channels) or (height, "
            f"width). Received: input shapes {shapes}"
        )
    return (*shapes[0], 1)[:3]


def to_functional(model: keras.Model, input_shape: Sequence[int] | None = None) -> keras.Model:
    """Return `model` if it has symbolic inputs, or else a wrapper with inputs of `input_shape`."""
    if _get_symbolic_inputs(model):
        return model
    if input_shape is None:
        raise ValueError(
            f"`input_shape` is required, since the model {model.name!r} has no symbolic inputs."
        )
    images = keras.Input(tuple(input_shape), name="images")
    return keras.Model(images, model(images))


def feature_maps(model: keras.Model) -> Tensor:
    """Return the symbolic tensor of a model's last feature maps, (batch, rows, columns, channels).

    >>> from coshkeras.zoo import small_cnn
    >>> model = small_cnn()
    >>> keras.Model(model.input, [feature_maps(model), model.output]).output_shape
    [(None, 7, 7, 64), (None, 10)]
    """
    if spec := MODELS.get(get_metadata(model).builder or ""):
        outputs = [model.get_layer(spec.feature_layer).output] if spec.feature_layer else []
    else:
        outputs = [layer.output for layer in model.layers]
    maps = [x for x in outputs if keras.backend.is_keras_tensor(x) and x.ndim == 4]
    if not maps:
        raise ValueError(f"The model {model.name!r} has no feature maps.")
    return maps[-1]


def with_classes(
    model: keras.Model, class_names: Sequence[str], *, input_shape: Sequence[int] | None = None
) -> Classifier:
    """Copy a trained model for fine-tuning, with a new head if the classes differ.

    Frozen layers stay frozen, and the head keeps its activation. The same classes in another
    order keep their head, reordered. The copy's metadata keeps the builder, the preprocessing and
    the starting weights.

    Args:
        model: A zoo model, or any Keras model of images. To get a new head, one that is not
            from the zoo must end in a `Dense` layer, with at most an activation after it.
        class_names: The copy's classes. A model that has no names keeps a head of the right size.
        input_shape: The shape of the images, for a model that has no symbolic inputs.
    """
    original, class_names = get_metadata(model), list(class_names)
    model = to_functional(model, input_shape)
    head = get_head(model) if original.include_top else None
    known_names = original.class_names or class_names
    has_same_classes = (
        head and head.classes == len(class_names) and set(known_names) == set(class_names)
    )
    if has_same_classes and known_names == class_names:
        copy = _clone_model(model)
    elif has_same_classes and can_reorder_classes(model):
        dense = find_last_dense(copy := _clone_model(model))
        order = [known_names.index(name) for name in class_names]
        dense.set_weights([weight[..., order] for weight in dense.get_weights()])
    else:
        units = 1 if head and head.units == 1 and len(class_names) == 2 else len(class_names)
        activation = head.activation if head else "softmax"
        if head and head.units == 1 and units > 1:
            activation = activation and "softmax"
        replace_head = _rebuild_model if _can_rebuild(model) else _replace_last_dense
        copy = replace_head(model, units, activation)
    copy.metadata = replace(
        copy.metadata,
        class_names=class_names,
        preprocessing=original.preprocessing,
        starting_weights=original.starting_weights,
    )
    return copy


def can_reorder_classes(model: keras.Model) -> bool:
    """Return whether permuting the weights of a last `Dense` layer permutes the classes."""
    dense = find_last_dense(model)
    return bool(dense and dense.units > 1 and len(dense.weights) == 1 + dense.use_bias)


def _can_rebuild(model: keras.Model) -> bool:
    """Return whether a builder made `model`, without `pooling` or layers in front."""
    metadata = get_metadata(model)
    if metadata.builder not in MODELS or metadata.arguments.get("pooling"):
        return False
    return bool(model.operations[1].name == "scaling")


def _rebuild_model(model: Classifier, units: int, activation: str | None) -> Classifier:
    changes = {"classes": units, "include_top": True, "classifier_activation": activation}
    copy = build_model(model.builder, **model.arguments | changes, name=model.name)
    for layer in copy.layers[1:]:
        if not layer.name.startswith(HEAD_PREFIX):
            _copy_state(model.get_layer(layer.name), layer)
    return copy


def _clone_model(model: keras.Model) -> Classifier:
    clones = {}

    def clone_layer(layer: keras.Layer) -> keras.Layer:
        # A `Lambda` has no state, and Keras refuses to deserialize one.
        is_lambda = isinstance(layer, keras.layers.Lambda)
        clones[layer] = layer if is_lambda else type(layer).from_config(layer.get_config())
        return clones[layer]

    graph = keras.Model(model.inputs[0], model.outputs[0])
    clone = keras.models.clone_model(graph, clone_function=clone_layer, recursive=True)
    for source, target in clones.items():
        _copy_state(source, target)
    original = get_metadata(model)
    metadata = ModelMetadata(builder=original.builder, arguments=original.arguments)
    return Classifier(clone.inputs[0], clone.outputs[0], model.name, metadata=metadata)


def _copy_state(source: keras.Layer, target: keras.Layer) -> None:
    target.trainable = source.trainable
    for source_weight, target_weight in zip(source.weights, target.weights, strict=True):
        target_weight.assign(source_weight)
        target_weight.trainable = source_weight.trainable
    if isinstance(source, ImageScaling):  # Its state is not in weights.
        store: dict[str, Any] = {}
        source.save_own_variables(store)
        target.load_own_variables(store)
    for layer in list_nested_layers(target):
        if isinstance(layer, keras.layers.Normalization) and layer.built:
            layer.finalize_state()  # It computes with copies of its weights.


def find_last_dense(model: keras.Model) -> Any:
    """Return the `Dense` layer that ends a functional model, ignoring activations, or `None`."""
    activations = keras.layers.Activation, keras.layers.Softmax
    last = next(
        layer for layer in reversed(list_operations(model)) if not isinstance(layer, activations)
    )
    return last if isinstance(last, keras.layers.Dense) else None


def _replace_last_dense(model: keras.Model, units: int, activation: str | None) -> Classifier:
    clone = _clone_model(model)
    features, name = clone.output, HEAD_PREFIX
    if clone.metadata.include_top:
        if not (dense := find_last_dense(clone)):
            raise ValueError(
                f"The model {model.name!r} has other classes than the data, and does not end in a "
                f"Dense layer that could be replaced. Give it {units} outputs."
            )
        features, name = dense.input, dense.name
    elif features.ndim == 4:
        features = keras.layers.GlobalAveragePooling2D(name=f"{HEAD_PREFIX}_pool")(features)
    outputs = keras.layers.Dense(units, activation, name=name)(features)
    return Classifier(clone.input, outputs, model.name)
