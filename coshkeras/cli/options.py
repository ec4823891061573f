"""Parsing and validation of option values, before Keras takes seconds to load."""

import ast
from argparse import Namespace
from pathlib import Path
from typing import Any

from coshkeras.data.images.resize import Size, check_size
from coshkeras.data.readers.raw import compile_group_pattern
from coshkeras.data.readers.source import check_source
from coshkeras.utils.budget import Budget
from coshkeras.utils.validation import (
    InvalidArgumentError,
    check_argument,
    check_choice,
    check_integer,
    check_settings,
)
from coshkeras.zoo.models.shearlite_family import DEFAULT_MEMBER
from coshkeras.zoo.presets import find_model, list_presets
from coshkeras.zoo.registry import get_model_spec

NO_WEIGHTS = "none"
_BOOLEAN_LITERALS = {"true": "True", "false": "False"}
_SHARED_ARGUMENTS = dict.fromkeys(("value_range", "classifier_activation"), ("str", None))


def check_options(options: Namespace) -> None:
    """Apply those of the library's checks that need neither the images nor the weights."""
    provided = {name: value for name, value in vars(options).items() if value is not None}
    check_settings(**provided, shift=provided.get("augment", 0))
    check_integer("top", provided.get("top", 1))
    if options.command in ("train", "tune"):
        _check_run_options(options)
    elif options.command != "list":
        _check_model_and_output(options)
    if "data" in provided:
        check_source(options.data)


def _check_run_options(options: Namespace) -> None:
    parse_image_size(options)
    Budget.parse_limits(options.flash, options.ram)
    if options.groups is not None:
        compile_group_pattern(options.groups)
    if options.command == "train" and (options.model or "").endswith(".keras"):
        find_model(options.model)
    elif options.model:
        parse_builder_arguments(options.model, options.set)
    weights = getattr(options, "weights", None)
    if weights and weights not in (NO_WEIGHTS, *(preset.name for preset in list_presets())):
        find_model(weights)


def _check_model_and_output(options: Namespace) -> None:
    from coshkeras.export import api, is_exported  # Training does not need LiteRT.

    for source in vars(options).get("models") or [options.model]:
        if not is_exported(source):
            find_model(source)
    if options.command == "export":
        api.check_output_path(
            Path(options.out), options.format, options.int8, options.overwrite, options.target
        )


def parse_image_size(options: Namespace) -> Size | None:
    """Return the value of --image-size."""
    sides = options.image_size
    return check_size(sides[0] if sides and len(sides) == 1 else sides)


def parse_builder_arguments(model: str, assignments: list[str]) -> dict[str, Any]:
    """Return the values of --set, checked against the hyperparameters of `model`."""
    builder = DEFAULT_MEMBER if model == "auto" else model
    hyperparameters, arguments = get_model_spec(builder).hyperparameters.values(), {}
    known = {item.name: (item.annotation, item.default) for item in hyperparameters}
    known |= _SHARED_ARGUMENTS
    for key, _, text in (assignment.partition("=") for assignment in assignments):
        if key in arguments:
            raise InvalidArgumentError("set", f"must name {key} only once", assignments)
        annotation, default = known[check_choice("set", key, known)]
        try:
            arguments[key] = ast.literal_eval(_BOOLEAN_LITERALS.get(text, text))
        except (ValueError, SyntaxError) as error:
            if "str" not in str(annotation):
                raise InvalidArgumentError(key, "must be a Python literal", text) from error
            arguments[key] = text
        check_argument(key, arguments[key], annotation, default)
    return arguments
