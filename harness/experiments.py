"""A runner for named experiments, each of which writes its own record file.

An experiment whose record exists is skipped, so an interrupted script can be run again.
"""

import argparse
import json
import multiprocessing
import shlex
import sys
import traceback
from ast import literal_eval
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import ProcessPoolExecutor
from fnmatch import fnmatch
from functools import cache
from pathlib import Path
from typing import Any

import keras

from coshkeras.data import Dataset, load_dataset
from coshkeras.runs.environment import describe_environment
from coshkeras.utils.io import write_atomically
from harness import ROOT, Record

Experiment = Callable[[], Iterable[Record]]

# The recorded experiments used this input scaling, and the subsets of format 1.
PEAK_SCALING: dict[str, Any] = {"value_range": "peak"}
_dataset_sources = {name: name for name in ("fashion_mnist", "mnist", "cifar10")}


@cache
def load_experiment_dataset(name: str, channels: int | None = None) -> Dataset:
    return load_dataset(_dataset_sources[name], channels=channels, format=1)


def run_experiments(module: str, experiments: Mapping[str, Experiment]) -> None:
    """Run the `experiments` that the command line selects, and exit with 1 if any fails."""
    parser = argparse.ArgumentParser(f"python -m {module}")
    parser.add_argument(
        "patterns", nargs="*", default=["*"], help="glob patterns of experiment names"
    )
    parser.add_argument("--jobs", type=int, default=1, help="the number of parallel processes")
    for name in _dataset_sources:
        flag, description = f"--{name.replace('_', '-')}", f"where to load {name} (default: TFDS)"
        parser.add_argument(flag, default=name, metavar="SOURCE", help=description)
    options = parser.parse_args()
    sources = {name: getattr(options, name) for name in _dataset_sources}
    selected_names = dict.fromkeys(
        name for pattern in options.patterns for name in experiments if fnmatch(name, pattern)
    )
    with ProcessPoolExecutor(options.jobs, multiprocessing.get_context("spawn")) as pool:
        futures = [
            pool.submit(_run_experiment, module, name, experiments[name], sources)
            for name in selected_names
            if not _get_record_path(module, name).exists()
        ]
    sys.exit(not all(future.result() for future in futures))


def _get_record_path(module: str, name: str) -> Path:
    return ROOT / module.split(".")[0] / "records" / f"{name}.jsonl"


def _run_experiment(
    module: str, name: str, experiment: Experiment, sources: dict[str, str]
) -> bool:
    """Write the records of `experiment`, and return whether it succeeded."""
    _dataset_sources.update(sources)
    command = shlex.join(["python", "-m", module, name])
    try:
        records = [_compact_record(record) | {"command": command} for record in experiment()]
    except Exception:
        print(f"{name} failed:\n{traceback.format_exc()}", flush=True)
        return False
    with write_atomically(_get_record_path(module, name)) as temporary_path:
        temporary_path.write_text("".join(json.dumps(record) + "\n" for record in records))
    print(name, *(f"{record.get('fit_seconds', 0):.0f} s" for record in records), flush=True)
    keras.backend.clear_session()
    return True


def _compact_record(record: Record) -> Record:
    """Drop the per-class scores, which the confusion matrix implies, and round the history."""
    history = {
        metric: [round(value, 4) for value in values]
        for metric, values in record.get("history", {}).items()
        if "f1" not in metric
    }
    return {key: record[key] for key in record if key != "per_class"} | {"history": history}


def append_record(module: str, name: str, record: Record) -> None:
    """Append `record` to a record file that several processes may be writing."""
    with _get_record_path(module, name).open("a") as file:
        file.write(json.dumps(describe_environment() | record) + "\n")


def parse_settings(text: str) -> dict[str, Any]:
    """Parse `text`, such as `rate=0.1,body=dense`, into a dict of numbers and strings."""
    pairs = (assignment.split("=") for assignment in text.split(",") if assignment)
    return {
        key: value if value[0].isalpha() or "+" in value else literal_eval(value)
        for key, value in pairs
    }


def load_records(module: str, pattern: str) -> list[Record]:
    """Return the records of every experiment whose name matches the glob `pattern`."""
    path = _get_record_path(module, pattern)
    files = sorted(path.parent.glob(path.name))
    return [json.loads(line) for file in files for line in file.read_text().splitlines()]
