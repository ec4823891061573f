"""Writes a trained model into the package as a preset."""

import hashlib
from collections.abc import Iterable
from dataclasses import asdict
from typing import Any

import keras

from coshkeras.data import Split
from coshkeras.training import evaluate
from coshkeras.utils.io import write_atomically, write_json
from coshkeras.zoo import Classifier
from coshkeras.zoo.presets import WEIGHTS_DIRECTORY, Preset


def save_preset(
    model: Classifier,
    name: str,
    test: Split,
    required_arguments: Iterable[str],
    command: str,
    license: str,
) -> float:
    """Save `model` as the preset `name`, and return its accuracy on `test`.

    Args:
        model: A zoo model with class names and no optimizer state.
        name: The value of `weights` that will select the preset.
        test: The split to score.
        required_arguments: The names of the builder arguments that the weights depend on.
        command: The command that trained the model.
        license: The terms that the training data puts on the weights.
    """
    accuracy = evaluate(model, test).accuracy
    assert model.builder is not None and model.class_names is not None and accuracy is not None
    write_preset(
        model,
        model.builder,
        name,
        arguments={key: model.arguments[key] for key in required_arguments},
        class_names=model.class_names,
        test_accuracy=accuracy,
        command=command,
        license=license,
    )
    return accuracy


def write_preset(network: keras.Model, model: str, name: str, **fields: Any) -> None:
    """Write the weights of `network`, and their `Preset`. The defaults describe a backbone."""
    weights_path = WEIGHTS_DIRECTORY / f"{model}.{name}.weights.h5"
    with write_atomically(weights_path) as temporary_path:
        network.save_weights(temporary_path)
    checksum = hashlib.sha256(weights_path.read_bytes()).hexdigest()
    fields = {"arguments": {}, "class_names": None, "test_accuracy": None} | fields
    preset = Preset(model, name, sha256=checksum, **fields)
    write_json(WEIGHTS_DIRECTORY / f"{model}.{name}.json", asdict(preset))
