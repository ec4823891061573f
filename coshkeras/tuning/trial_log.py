"""The log of a search's finished trials, in one atomically written file."""

import csv
import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from coshkeras.utils.io import FORMAT_VERSION, write_atomically, write_json

Trial = dict[str, Any]


@dataclass(frozen=True)
class TrialLog:
    """A search's settings and finished trials.

    A search resumes from this log. KerasTuner's own files are not written atomically and do not
    identify the data, so they are temporary.
    """

    path: Path
    settings: dict[str, Any]

    def read_contents(self) -> dict[str, Any]:
        """Return the stored log, or an empty one. A search keeps the "format" that it began in."""
        empty = {"format": FORMAT_VERSION, "settings": self.settings, "trials": []}
        return dict(json.loads(self.path.read_bytes())) if self.path.exists() else empty

    def read_trials(self) -> list[Trial]:
        return list(self.read_contents()["trials"])

    def append_trial(self, trial: Trial) -> Trial:
        """Number `trial`, add it to the file and return it."""
        contents = self.read_contents()
        contents["trials"].append(entry := {"trial": len(contents["trials"]) + 1, **trial})
        write_json(self.path, contents)
        return entry


def tabulate_trials(trials: list[Trial]) -> list[dict[str, Any]]:
    """Return a row for each trial, in which inactive hyperparameters are blank."""
    blanks = dict.fromkeys(sorted({name for trial in trials for name in trial["values"]}), "")
    columns = "trial", "score", "status", "epochs", "seconds"
    return [{key: trial[key] for key in columns} | blanks | trial["values"] for trial in trials]


def write_trials_csv(trials: list[Trial], path: Path) -> None:
    rows = tabulate_trials(trials)
    with (
        write_atomically(path) as temporary_path,
        temporary_path.open("w", newline="", encoding="utf-8") as file,
    ):
        writer = csv.DictWriter(file, list(rows[0]))
        writer.writeheader()
        writer.writerows(rows)
