"""Resolving the arguments of the command, `train` and `tune` into one training configuration."""

import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from functools import partial
from typing import Any

import keras
import numpy as np

from coshkeras import zoo
from coshkeras.data import Dataset, Split, for_fine_tuning
from coshkeras.data.reloading import resize_dataset
from coshkeras.inference.keras_predictor import KerasPredictor
from coshkeras.runs.directory import RunDirectory
from coshkeras.training.auto_config import choose_recipe
from coshkeras.training.calibration import can_calibrate
from coshkeras.training.checkpoints import migrate_checkpoint
from coshkeras.training.cross_validation import assign_folds, merge_splits
from coshkeras.training.model_selection import AUTO, choose_detector_model, choose_model
from coshkeras.training.post_training import RecallTarget, resolve_recall_target
from coshkeras.training.recipes import (
    RECIPE_NAMES,
    Recipe,
    drop_unset,
    get_recipe,
    resolve_learning_rate,
)
from coshkeras.utils.budget import Budget
from coshkeras.utils.io import FORMAT_VERSION
from coshkeras.utils.validation import InvalidArgumentError, check_choice, check_settings
from coshkeras.zoo.memory import estimate_memory_use
from coshkeras.zoo.metadata import check_shape, get_metadata
from coshkeras.zoo.models.shearlite_family import FAMILY
from coshkeras.zoo.presets import find_preset
from coshkeras.zoo.transfer import can_reorder_classes, get_image_shape

_DATA_DEPENDENT_ARGUMENTS = {"input_shape", "input_tensor", "classes"}
_THRESHOLD_FOLD_COUNT = 3
AUTO_RECIPE_MODELS = ("shearlite", *FAMILY)


@dataclass(frozen=True)
class TrainingConfig:
    """A run in which every default is resolved.

    Attributes:
        model: The untrained final model.
        create_model: Builds another copy of it, for a fold.
        data: The dataset at the final image size, with its splits merged for cross-validation.
        recipe: The recipe, with its learning rate.
        seed: The seed of the initial weights, the image order and the augmentation.
        fold_ids: The fold of each training image, if `folds` or `recall_target` needs them.
        recall_target: The recall that sets the decision threshold.
        settings: Everything that determines the result, as stored in checkpoints and records.
        directory: The locked output directory.
        format: The format version in which the run began.
        hint: Advice on a larger budget, if the model "auto" would probably gain from one.
    """

    model: zoo.Classifier
    create_model: Callable[[], zoo.Classifier]
    data: Dataset
    recipe: Recipe
    seed: int
    fold_ids: np.ndarray | None
    recall_target: RecallTarget | None
    settings: dict[str, Any]
    directory: RunDirectory | None
    format: int
    hint: str | None

    @property
    def is_detector(self) -> bool:
        """Whether the data has one class, so that only a detector of other images is fitted."""
        return len(self.data.class_names) == 1

    def describe_footprint(self) -> list[str]:
        """Return sentences on the memory that a member of the shearlite family will need."""
        if self.model.builder not in FAMILY or self.is_detector:
            return []
        flash, ram = estimate_memory_use(self.model.builder, self.model.arguments)
        footprint = (
            f"As a micro export, the model needs at most {flash:,} bytes of flash and an arena of "
            f"{ram:,} bytes. TFLite Micro's own code adds about 100 to 130 KB of flash."
        )
        return [footprint, *filter(None, [self.hint])]


def resolve_training_config(
    model: str | keras.Model,
    data: Dataset,
    recipe: str | Recipe | None = None,
    *,
    directory: RunDirectory | None = None,
    arguments: Mapping[str, Any] | None = None,
    recipe_changes: Mapping[str, Any] | None = None,
    keep_image_size: bool = False,
    budget: Budget | None = None,
    folds: int | None = None,
    recall: float | None = None,
    positive: str | None = None,
    seed: int = 0,
    is_search: bool = False,
) -> TrainingConfig:
    """Make every automatic choice, on the images that will train the final model.

    An interrupted run of an earlier release keeps the choices that its checkpoint stores, since
    this release might choose differently. `train` documents the arguments that are not listed.

    Args:
        directory: The locked output directory, if any.
        recipe_changes: Fields to override in a named recipe. A value of `None` is ignored.
        keep_image_size: Whether the model "auto" must keep the size of `data`.
        budget: The limits within which to choose a member of the shearlite family.
        is_search: Whether the run retrains the best trial of the search in `directory`.

    Raises:
        DirectoryInUseError: If `directory` holds other work, and may not be overwritten.
    """
    check_settings(seed=seed)
    checkpoint = migrate_checkpoint(directory.find_checkpoint()) if directory else None
    if directory and not (checkpoint or is_search):
        directory.check_run_settings({}, None)  # Fails on a finished run before any probing.
    format, stored = FORMAT_VERSION, None
    if directory and checkpoint and checkpoint.format < format and not directory.overwrite:
        format, stored = checkpoint.format, checkpoint.settings

    data = for_fine_tuning(data, get_metadata(model).provenance)
    recall_target = resolve_recall_target(data, recall, positive)
    data = data if folds is None else merge_splits(data)
    hint, arguments = None, dict(arguments or {})
    auto_changes: Mapping[str, Any] = {}
    _check_model_arguments(model, arguments, data)
    name = model if isinstance(model, str) else "a built model"
    if len(data.class_names) == 1:
        unused = {"recipe": recipe, "budget": budget, "folds": folds, **(recipe_changes or {})}
        for key, value in drop_unset(unused).items():
            raise InvalidArgumentError(key, "needs at least 2 classes, not a single class", value)
        model, arguments, data, *_ = choose_detector_model(data, name, arguments, keep_image_size)
        recipe = Recipe()  # Never used, since a detector's backbone stays frozen.
    elif budget or (model == AUTO and not stored):
        model, arguments, data, hint, auto_changes = choose_model(
            data, arguments, budget=budget, model=name, keep_image_size=keep_image_size
        )
    elif stored and isinstance(model, str):
        model, arguments, data = _restore_choice(model, arguments, data, stored)
    create_model = partial(_create_model, model, arguments, data, seed)
    network = create_model()
    network.metadata = replace(network.metadata, budget=budget)
    if not isinstance(recipe, Recipe):
        changes = {
            **(auto_changes if recipe in (None, AUTO) else {}),
            **drop_unset(recipe_changes or {}),
        }
        recipe = _resolve_recipe(recipe, network.builder, data.train, changes, stored)
    recipe = resolve_learning_rate(recipe, network)

    is_pretrained = not isinstance(model, str) or bool(arguments.get("weights"))
    settings = _describe_settings(network, data, recipe, seed, is_pretrained)
    settings |= drop_unset({"folds": folds, "goal": recall_target and asdict(recall_target)})
    if recall_target and not can_calibrate(network):
        requirement = "needs a model that ends in a trainable Dense layer with a bias"
        raise InvalidArgumentError("recall", requirement, recall)
    if folds is None and recall_target and recall_target.needs_folds(data):
        folds = _THRESHOLD_FOLD_COUNT
    fold_ids = None if folds is None else assign_folds(data, folds, seed)
    if directory and not is_search:
        directory.check_run_settings(settings, checkpoint)
    return TrainingConfig(
        network,
        create_model,
        data,
        recipe,
        seed,
        fold_ids,
        recall_target,
        settings,
        directory,
        format,
        hint,
    )


def _check_model_arguments(
    model: str | keras.Model, arguments: dict[str, Any], data: Dataset
) -> None:
    if not isinstance(model, str):
        if arguments:
            raise InvalidArgumentError("arguments", "cannot change a built model", arguments)
        check_shape(data.input_shape, get_image_shape(model))
    elif names := sorted(_DATA_DEPENDENT_ARGUMENTS & arguments.keys()):
        requirement = f"cannot set `{names[0]}`, which the data determines"
        raise InvalidArgumentError("arguments", requirement, arguments)


def _restore_choice(
    model: str, arguments: dict[str, Any], data: Dataset, stored: Mapping[str, Any]
) -> tuple[str, dict[str, Any], Dataset]:
    """Return what an earlier release chose for the run whose settings are `stored`."""
    if model == AUTO:
        model = str(stored["model"])
        if model == "shearlite" and stored["starting_weights_sum"] is not None:
            arguments.setdefault("weights", "photos")  # Its only automatic preset.
    if model == stored["model"] == "shearlite":  # The only model whose image size it chose.
        data = resize_dataset(data, tuple(stored["arguments"]["input_shape"][:2]))
    preset = find_preset(model, arguments.get("weights"))
    if stored["arguments"] and not (preset and "value_range" in preset.arguments):
        arguments["value_range"] = stored["arguments"]["value_range"]
    return model, arguments, data


def _create_model(
    model: str | keras.Model, arguments: dict[str, Any], data: Dataset, seed: int
) -> zoo.Classifier:
    """Build or copy the starting model, for the images and classes of `data`."""
    keras.utils.set_random_seed(int(seed))
    if not isinstance(model, str):
        model = _name_outputs(model, data)
        return zoo.with_classes(model, data.class_names, input_shape=data.input_shape)
    return build_for_classes(model, arguments | {"input_shape": data.input_shape}, data.class_names)


def build_for_classes(
    builder: str, arguments: Mapping[str, Any], class_names: Sequence[str]
) -> zoo.Classifier:
    """Build a zoo model with an output for each class, even if it starts from a preset."""
    if (preset := find_preset(builder, arguments.get("weights"))) and preset.class_names:
        return zoo.with_classes(zoo.build_model(builder, **arguments), class_names)
    return zoo.build_model(builder, classes=len(class_names), **arguments)


def _name_outputs(model: keras.Model, data: Dataset) -> keras.Model:
    """Return `model`, with class names if it has none and its outputs are not in data order."""
    metadata = get_metadata(model)
    if metadata.class_names or not metadata.include_top:
        return model
    predictor = KerasPredictor(model, data.input_shape)
    names = predictor.infer_class_names(data.train, data.class_names)
    is_reordered = names != data.class_names and sorted(names) == sorted(data.class_names)
    if is_reordered and can_reorder_classes(predictor.model):
        return zoo.with_classes(predictor.model, names)
    return model


def _resolve_recipe(
    name: str | None,
    builder: str | None,
    train: Split,
    changes: dict[str, Any],
    stored: Mapping[str, Any] | None,
) -> Recipe:
    """Return the recipe `name`, or else the default one for `builder`, with `changes` applied."""
    name = name or (AUTO if builder in AUTO_RECIPE_MODELS else "fast")
    if check_choice("recipe", name, (AUTO, *RECIPE_NAMES)) != AUTO:
        # These two are the fields of a named recipe that have changed between releases.
        restored = (
            {key: stored["recipe"][key] for key in ("gamma", "learning_rate")} if stored else {}
        )
        return get_recipe(name, images=len(train), **restored | changes)
    if stored:
        return Recipe(**stored["recipe"] | changes)
    return choose_recipe(train, **changes)


def _describe_settings(
    model: zoo.Classifier, data: Dataset, recipe: Recipe, seed: int, is_pretrained: bool
) -> dict[str, Any]:
    """Return everything that determines the result, as it reads back from JSON."""
    checksum = sum(float(abs(weight).sum()) for weight in model.get_weights())
    settings: dict[str, Any] = {
        "model": model.builder,
        "arguments": dict(model.arguments),
        "starting_weights_sum": checksum if is_pretrained else None,
        "recipe": asdict(recipe),
        "seed": seed,
        "class_names": data.class_names,
        "data": data.summary(),
    }
    if frozen := [
        i for i, layer in enumerate(model.layers) if layer.weights and not layer.trainable
    ]:
        settings["frozen_layers"] = frozen
    return dict(json.loads(json.dumps(settings, default=keras.saving.serialize_keras_object)))
