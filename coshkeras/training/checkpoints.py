"""Saving and restoring the state of a run after each epoch."""

import json
import time
from dataclasses import asdict
from pathlib import Path
from typing import Any

import keras
import numpy as np

from coshkeras.data.format1 import migrate_arguments
from coshkeras.runs.directory import Checkpoint, read_checkpoint
from coshkeras.training.recipes import Recipe, drop_unset
from coshkeras.utils.io import FORMAT_VERSION, write_atomically

History = dict[str, list[float]]


def migrate_checkpoint(checkpoint: Checkpoint | None) -> Checkpoint | None:
    """Convert a stored checkpoint's settings to the current format."""
    if checkpoint is None:
        return None
    arguments = checkpoint.settings["arguments"] and migrate_arguments(
        checkpoint.settings["arguments"]
    )
    recipe = asdict(Recipe(**checkpoint.settings["recipe"]))  # Later fields are off by default.
    return checkpoint._replace(
        settings=checkpoint.settings | {"arguments": arguments, "recipe": recipe}
    )


class CheckpointCallback(keras.callbacks.Callback):
    """Records the history and the elapsed time and, given a `path`, saves a checkpoint each epoch.

    A checkpoint holds the weights, the optimizer and the random state, so that a resumed run ends
    as an uninterrupted one would. It also holds the `holdout_probabilities` that `fit` sets. The
    other arguments are fields of `Checkpoint`.
    """

    def __init__(
        self,
        path: Path | None = None,
        settings: Any = None,
        *,
        format: int = FORMAT_VERSION,
        of_search: bool = False,
    ) -> None:
        super().__init__()
        self.path, self.settings = path, settings
        self.format, self.of_search = format, of_search
        self.history: History = {}
        self.holdout_probabilities: np.ndarray | None = None
        self._start_time = time.perf_counter()

    @property
    def epoch_count(self) -> int:
        return len(self.history.get("loss", ()))

    @property
    def seconds(self) -> float:
        return time.perf_counter() - self._start_time

    def restore_state(self, model: keras.Model) -> None:
        """Load the checkpoint into a compiled model, if its settings match."""
        checkpoint = self.path and migrate_checkpoint(read_checkpoint(self.path))
        if not self.path or not checkpoint or checkpoint.settings != self.settings:
            return
        model.optimizer.build(model.trainable_variables)
        with np.load(self.path) as stored:
            for index, variable in enumerate(_get_state_variables(model)):
                variable.assign(stored[f"arr_{index}"])
            self.holdout_probabilities = stored.get("holdout_probabilities")
        self.history = checkpoint.history
        self._start_time -= checkpoint.seconds

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        for name, value in logs.items():
            self.history.setdefault(name, []).append(float(value))
        if self.path and np.isfinite(logs["loss"]):
            checkpoint = Checkpoint(
                self.settings, self.history, self.seconds, self.format, self.of_search
            )
            values = [
                keras.ops.convert_to_numpy(variable)
                for variable in _get_state_variables(self.model)
            ]
            extras = drop_unset({"holdout_probabilities": self.holdout_probabilities})
            with write_atomically(self.path) as temporary_path:
                np.savez(
                    temporary_path, *values, progress=json.dumps(checkpoint._asdict()), **extras
                )


def _get_state_variables(model: keras.Model) -> list[Any]:
    return [*model.variables, *model.optimizer.variables]
