"""`coshkeras train`: train a model and score it on held-out images."""

import sys
from argparse import Namespace
from dataclasses import fields
from functools import cache
from pathlib import Path
from typing import Any

import keras

from coshkeras import zoo
from coshkeras.cli.commands import common
from coshkeras.cli.options import NO_WEIGHTS, parse_builder_arguments
from coshkeras.cli.output import print_line
from coshkeras.data import Dataset
from coshkeras.runs.directory import lock_run_directory
from coshkeras.training import Recipe, Run
from coshkeras.training.config import AUTO_RECIPE_MODELS, TrainingConfig, resolve_training_config
from coshkeras.training.model_selection import AUTO
from coshkeras.training.trainer import Trainer
from coshkeras.utils.budget import Budget
from coshkeras.utils.validation import InvalidArgumentError
from coshkeras.zoo.metadata import ANY_SHAPE, get_metadata
from coshkeras.zoo.models.shearlite_family import DEFAULT_MEMBER
from coshkeras.zoo.transfer import get_image_shape

_OPTION_NAMES = {"shift": "augment"}  # Recipe fields whose option has another name.


def run_command(options: Namespace) -> None:
    """Train in --out or in a new directory, and print the scores."""
    model, arguments = _parse_model_options(options)
    if isinstance(model, str):
        name, shape = options.model or "shearlite", ANY_SHAPE
    else:
        name, shape = get_metadata(model).builder or "model", get_image_shape(model)
    recipe_changes = {
        field.name: vars(options).get(_OPTION_NAMES.get(field.name, field.name))
        for field in fields(Recipe)
    }

    @cache
    def load_data(format: int) -> Dataset:
        provenance, count = get_metadata(model).provenance, options.validation
        data = common.load_training_data(options, shape, format=format, trained_on=provenance)
        return data if count is None else data.with_validation(count, seed=options.seed)

    def train_model(out: Path, format: int) -> Run:
        data = load_data(format)
        with lock_run_directory(out, options.overwrite) as directory:
            config = resolve_training_config(
                model,
                data,
                options.recipe,
                directory=directory,
                arguments=arguments,
                recipe_changes=recipe_changes,
                keep_image_size=bool(options.image_size),
                budget=Budget.parse_limits(options.flash, options.ram),
                folds=options.folds,
                recall=options.recall,
                positive=options.positive,
                seed=options.seed,
            )
            if config.is_detector:
                print("With a single class, the model is a detector: it flags any other image.")
            elif config.model.builder in AUTO_RECIPE_MODELS or options.recipe == AUTO:
                _print_choices(config, options)
            verbose = 1 if sys.stdout.isatty() else 2
            return Trainer(config, verbose, common.get_invocation(options)).execute_run()

    common.print_run(common.run_in_directory(options, name, train_model))


def _parse_model_options(options: Namespace) -> tuple[str | keras.Model, dict[str, Any]]:
    """Return the `model` and `arguments` of `train` that --model, --weights and --set select."""
    options.model = None if options.model == AUTO else options.model
    is_file = (options.model or "").endswith(".keras")
    source, builder = (options.model, None) if is_file else (options.weights, options.model)
    matches = [preset for preset in zoo.list_presets() if source in (preset.name, preset.full_name)]
    # Without --model, a preset's name may be the default's, and otherwise selects its own model.
    names = [builder] if builder else [DEFAULT_MEMBER, "shearlite"]
    is_full_name = ":" in (source or "") and not builder
    preset = next((p for name in names for p in matches if p.model == name or is_full_name), None)
    if preset and (is_full_name or preset.model != DEFAULT_MEMBER):
        builder = preset.model
    # A preset that accepts any image size is built for the data instead of loaded.
    if source in (None, NO_WEIGHTS) or (preset and "input_shape" not in preset.arguments):
        arguments = parse_builder_arguments(builder or AUTO, options.set)
        if source or builder:
            arguments["weights"] = preset and preset.name
        return builder or AUTO, arguments
    if options.set or (is_file and options.weights):
        raise ValueError(f"--set and --weights cannot change the model loaded from {source}.")
    if matches and not preset and ":" not in source:
        full_names = ", ".join(preset.full_name for preset in matches)
        raise InvalidArgumentError("weights", f"must name its model: one of {full_names}", source)
    model = zoo.load_model(preset.full_name if preset else source)
    if builder not in (None, get_metadata(model).builder):
        raise InvalidArgumentError("weights", f"is not a {builder} model", source)
    return model, {}


def _print_choices(config: TrainingConfig, options: Namespace) -> None:
    """Print the resolved settings as the options that would set them."""
    recipe, metadata = config.recipe, config.model.metadata

    def format_options(*names: str) -> str:
        values = {_OPTION_NAMES.get(n, n).replace("_", "-"): getattr(recipe, n) for n in names}
        return " ".join(
            f"--{'' if value else 'no-'}{flag}" if isinstance(value, bool) else f"--{flag} {value}"
            for flag, value in values.items()
        )

    preset = metadata.starting_weights and metadata.starting_weights.name.partition(":")[2]
    weights, (height, width, _) = options.weights or preset or NO_WEIGHTS, config.data.input_shape
    model = options.model or metadata.builder or "model"
    chosen = [key for key in ("stem_strides", "thumbnail") if metadata.arguments.get(key)]
    lines = {
        "Model": f"--model {model} --weights {weights} --image-size {height} {width}",
        "Architecture": " ".join(f"--set {key}={metadata.arguments[key]}" for key in chosen),
        "Symmetries": format_options("flip", "flip_vertical", "turn"),
        "Augmentation": format_options("shift", "zoom", "crop", "gain", "blur"),
        "Optimizer": format_options("batch_size", "learning_rate", "weight_decay", "class_weights"),
        "Length": f"--epochs {recipe.epochs * (recipe.repeats or 1)}",
    }
    print("Training with these settings. Pass any of them as an option to change it.")
    for title, line in lines.items():
        if line:
            print_line(f"  {title:14}{line}")
    print()
    for line in config.describe_footprint():
        print_line(line)
