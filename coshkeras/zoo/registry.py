"""Registering models, and building or loading one by name. Only the last two load Keras."""

import inspect
import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from coshkeras.utils.io import PathLike, summarize_error
from coshkeras.utils.validation import (
    InvalidArgumentError,
    check_argument,
    check_choice,
    check_hyperparameter,
)
from coshkeras.zoo.blocks import ModelIO, apply_global_pooling, create_image_input
from coshkeras.zoo.lazy import Tensor, classifier, keras
from coshkeras.zoo.metadata import ModelMetadata, Preprocessing, StartingWeights
from coshkeras.zoo.presets import Preset, find_model, find_preset

if TYPE_CHECKING:
    from coshkeras.zoo.classifier import Classifier

type Builder = Callable[..., Classifier]
type GraphBuilder = Callable[..., Tensor]
# Takes KerasTuner's `HyperParameters`, and returns the values drawn from them.
type SearchSpace = Callable[[Any], dict[str, Any]]

DEFAULT_LEARNING_RATE = 0.003


@dataclass(frozen=True)
class ModelSpec:
    """One registered model.

    Attributes:
        name: The name of its builder.
        build_graph: The function in its file, which connects the layers.
        parameter_count: The trainable parameters of the default model, for `coshkeras list`.
        learning_rate: The peak learning rate that the named recipes give it.
        input_shape: The default `input_shape` of its builder.
        feature_layer: The name of the layer that outputs its last feature maps, if it has any.
        spaces: The search spaces of the builder's arguments, by name.
        recipe_space: Fields of `Recipe` to search, in addition to those searched for every model.
    """

    name: str
    build_graph: GraphBuilder
    parameter_count: int | None = None
    learning_rate: float = DEFAULT_LEARNING_RATE
    input_shape: tuple[int, int, int] = (28, 28, 1)
    feature_layer: str | None = None
    spaces: Mapping[str, SearchSpace] = field(default_factory=lambda: {"default": lambda hp: {}})
    recipe_space: SearchSpace = lambda hp: {}

    @property
    def summary(self) -> str:
        """The first line of the builder's docstring."""
        return (self.build_graph.__doc__ or "").partition("\n")[0]

    @property
    def hyperparameters(self) -> dict[str, inspect.Parameter]:
        """The builder's own arguments."""
        return dict(list(inspect.signature(self.build_graph).parameters.items())[1:])


MODELS: dict[str, ModelSpec] = {}
BUILDERS: dict[str, Builder] = {}


def _declare_shared_arguments(
    input_shape: tuple[int, ...] | None = None,
    classes: int = 10,
    weights: PathLike | None = None,
    include_top: bool = True,
    classifier_activation: Any = "softmax",
    *,
    input_tensor: Tensor = None,
    pooling: str | None = None,
    name: str | None = None,
    value_range: Any = "auto",
) -> Any:
    """
    Shared args:
        input_shape: The images' height, width and channels. Defaults to the shape of the
            preset or of `input_tensor`, and otherwise to (28, 28, 1), or to
            (64, 64, 3) for every shearlite.
        classes: The number of outputs.
        weights: `None`, the name of a preset, or a `.keras` or `.weights.h5` file.
        include_top: If false, the model outputs a feature vector.
        classifier_activation: The head's activation. `None` gives logits.
        input_tensor: A Keras tensor to build on, instead of a new input.
        pooling: With `include_top=False`, "maps" outputs the last feature maps, and "avg" or
            "max" their global average or maximum. `mlp` and `wavpool` have no feature maps.
        name: The model's name. Defaults to the builder's.
        value_range: How pixels are scaled. See `coshkeras.layers.ImageScaling`.
    """


def zoo_model(**spec_fields: Any) -> Callable[[GraphBuilder], Builder]:
    """Return a decorator that registers a graph function and turns it into a builder.

    The function takes a `ModelIO` and its own keyword arguments, and returns the output tensor.
    The builder takes the shared arguments instead of the `ModelIO`.

    Args:
        **spec_fields: Fields of `ModelSpec`.
    """

    def register_function(build_graph: GraphBuilder) -> Builder:
        spec = ModelSpec(build_graph.__name__, build_graph, **spec_fields)
        parameters = inspect.signature(_declare_shared_arguments).parameters | spec.hyperparameters
        signature = inspect.Signature(list(parameters.values()), return_annotation="Classifier")

        def call_builder(*args: Any, **kwargs: Any) -> Classifier:
            defaults = {name: parameter.default for name, parameter in parameters.items()}
            return _build_classifier(spec, defaults, signature.bind(*args, **kwargs).arguments)

        call_builder.__name__ = call_builder.__qualname__ = spec.name
        call_builder.__module__ = build_graph.__module__
        docstrings = map(inspect.getdoc, (build_graph, _declare_shared_arguments))
        call_builder.__doc__ = "\n\n".join(filter(None, docstrings))
        vars(call_builder)["__signature__"] = signature
        MODELS[spec.name], BUILDERS[spec.name] = spec, call_builder
        return call_builder

    return register_function


def _build_classifier(
    spec: ModelSpec, defaults: dict[str, Any], provided: dict[str, Any]
) -> Classifier:
    preset = find_preset(spec.name, provided.get("weights"))
    arguments = defaults | provided | (preset.resolve_arguments(provided) if preset else {})
    weights, input_tensor, name = map(arguments.pop, ("weights", "input_tensor", "name"))
    _check_arguments(spec, arguments)

    inputs, images = create_image_input(arguments["input_shape"], input_tensor, spec.input_shape)
    io_keys = "classes", "include_top", "classifier_activation", "value_range"
    io = ModelIO(images, *(arguments[key] for key in io_keys))
    outputs = spec.build_graph(io, **{key: arguments[key] for key in spec.hyperparameters})
    network = keras.Model(images, outputs)  # Without any layers in front of `input_tensor`.
    metadata = ModelMetadata(builder=spec.name, preprocessing=Preprocessing(images.shape[1:]))
    if preset:
        target = network if preset.class_names else extract_backbone(network, spec)
        target.load_weights(preset.get_weights_path())
        metadata = replace(
            metadata,
            class_names=preset.class_names if io.include_top else None,
            starting_weights=StartingWeights(preset.full_name, preset.license),
        )
    elif weights is not None:
        network.load_weights(os.fspath(weights))
        metadata = replace(metadata, starting_weights=StartingWeights(Path(weights).name))
    if arguments["pooling"]:
        maps = network.get_layer(spec.feature_layer).output
        outputs = apply_global_pooling(maps, arguments["pooling"])
    metadata = replace(metadata, arguments=arguments | {"input_shape": images.shape[1:]})
    metadata = metadata.record_scaling(network.get_layer("scaling"))
    return classifier.Classifier(inputs, outputs, name or spec.name, metadata=metadata)


def extract_backbone(model: keras.Model, spec: ModelSpec) -> keras.Model:
    """Return the layers of `model` from the scaled images to the last feature maps."""
    scaling, features = model.get_layer("scaling"), model.get_layer(spec.feature_layer)
    return keras.Model(scaling.output, features.output)


def _check_arguments(spec: ModelSpec, arguments: dict[str, Any]) -> None:
    check_hyperparameter("classes", arguments["classes"], 10)
    for key, parameter in spec.hyperparameters.items():
        check_argument(key, arguments[key], parameter.annotation, parameter.default)
    pooling = check_choice("pooling", arguments["pooling"], (None, "avg", "max", "maps"))
    if pooling and arguments["include_top"]:
        raise InvalidArgumentError("pooling", "needs include_top=False", pooling)
    if pooling and not spec.feature_layer:
        requirement = f"must be None for {spec.name}, which has no feature maps"
        raise InvalidArgumentError("pooling", requirement, pooling)


def list_models() -> list[str]:
    """Return the names of the builders."""
    return sorted(BUILDERS)


def get_model_spec(name: str) -> ModelSpec:
    """Return the spec of the builder `name`."""
    return MODELS[check_choice("model", name, list_models())]


def get_default_learning_rate(builder: str | None) -> float:
    """Return the peak learning rate of `builder`, or the default for a model from elsewhere."""
    return MODELS[builder].learning_rate if builder in MODELS else DEFAULT_LEARNING_RATE


def build_model(model: str, /, **arguments: Any) -> classifier.Classifier:
    """Call the builder named `model` with `arguments`."""
    return BUILDERS[get_model_spec(model).name](**arguments)


def load_model(source: PathLike) -> keras.Model:
    """Load a `.keras` file, a run directory, or a preset such as "shearnet:fashion_mnist"."""
    location = find_model(source)
    if isinstance(location, Preset):
        return build_model(location.model, weights=location.name)
    try:
        return keras.saving.load_model(location, compile=False)
    except Exception as error:
        message = f"Cannot read {location} as a .keras model: {summarize_error(error)}"
        raise ValueError(message) from error
