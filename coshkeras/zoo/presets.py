"""Trained weights that ship inside the package. Each is a JSON file and a weights file."""

import hashlib
import json
import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from coshkeras.utils.io import PathLike
from coshkeras.utils.validation import InvalidArgumentError

WEIGHTS_DIRECTORY = Path(__file__).parent / "weights"


@dataclass(frozen=True)
class Preset:
    """A trained model, as described by `weights/MODEL.NAME.json`.

    Attributes:
        model: The name of its builder.
        name: The value of `weights` that selects it.
        arguments: The builder arguments that its weights require.
        class_names: The name of each output, or `None` for a backbone, which has no head.
        test_accuracy: Its accuracy on the test split of its data, or `None` for a backbone.
        sha256: The checksum of its weights file.
        command: The command that trained it.
        license: The terms that its training data and any teacher put on the weights.
    """

    model: str
    name: str
    arguments: dict[str, Any]
    class_names: list[str] | None
    test_accuracy: float | None
    sha256: str
    command: str
    license: str

    @property
    def full_name(self) -> str:
        return f"{self.model}:{self.name}"

    def get_weights_path(self) -> Path:
        """Return the weights file, after verifying its checksum."""
        path = WEIGHTS_DIRECTORY / f"{self.model}.{self.name}.weights.h5"
        if hashlib.sha256(path.read_bytes()).hexdigest() != self.sha256:
            raise ValueError(f"{path} does not match its checksum. Reinstall coshkeras.")
        return path

    def resolve_arguments(self, provided: Mapping[str, Any]) -> dict[str, Any]:
        """Return the required builder arguments, after checking that `provided` agrees."""
        required = {key: _normalize_argument(key, value) for key, value in self.arguments.items()}
        if not provided.get("include_top", True):
            required.pop("classes", None)
        for key in required.keys() & provided.keys():
            is_unset = key == "input_shape" and provided[key] is None
            if not is_unset and _normalize_argument(key, provided[key]) != required[key]:
                raise ValueError(
                    f"The preset {self.name!r} needs {key}={required[key]!r}. Received: "
                    f"{key}={provided[key]!r}. For other classes, use `coshkeras.zoo.with_classes`."
                )
        return required


def _normalize_argument(key: str, value: Any) -> Any:
    if key == "value_range" and value is None:
        return "peak"
    return tuple(value) if isinstance(value, list) else value


def list_presets() -> list[Preset]:
    """Return every preset in the package."""
    paths = sorted(WEIGHTS_DIRECTORY.glob("*.json"))
    return [Preset(**json.loads(path.read_bytes())) for path in paths]


def find_preset(model: str, weights: Any) -> Preset | None:
    """Return the preset of `model` that `weights` names, or `None` if it is `None` or a file."""
    if weights is None:
        return None
    presets = {preset.name: preset for preset in list_presets() if preset.model == model}
    if weights not in presets and not os.path.isfile(weights):
        names = ", ".join(presets) or "it has none"
        requirement = f"must be None, a file or a preset of {model} ({names})"
        raise InvalidArgumentError("weights", requirement, weights)
    return presets.get(weights)


def find_model(source: PathLike) -> Preset | Path:
    """Return the preset whose full name is `source`, or else the model file at that path."""
    presets = {preset.full_name: preset for preset in list_presets()}
    if preset := presets.get(str(source)):
        return preset
    path = Path(source) / "model.keras" if Path(source).is_dir() else Path(source)
    if not path.is_file():
        raise ValueError(
            f"There is no model at {path}. Give a .keras file, a run directory or a preset: "
            f"{', '.join(presets)}."
        )
    return path
