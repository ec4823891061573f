"""The steps that `train` and `tune` share."""

import itertools
import shlex
from argparse import Namespace
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

from coshkeras.cli.options import parse_image_size
from coshkeras.cli.output import print_line, print_summary, print_table
from coshkeras.data import Dataset, for_fine_tuning, load_dataset
from coshkeras.runs.directory import read_resumable_format
from coshkeras.training import Run
from coshkeras.utils.io import FORMAT_VERSION, DirectoryInUseError
from coshkeras.utils.validation import InvalidArgumentError


def load_training_data(
    options: Namespace,
    shape: Sequence[Any] = (None,) * 3,
    *,
    format: int,
    trained_on: Mapping[str, Any] | None = None,
) -> Dataset:
    """Load --data and print its class counts. The options set what `shape` leaves as `None`."""
    size = None if None in shape[:2] else tuple(shape[:2])
    if size and options.image_size:
        requirement = f"cannot change a loaded model's input size of {size}"
        raise InvalidArgumentError("image_size", requirement, options.image_size)
    data = load_dataset(
        options.data,
        image_size=size or parse_image_size(options),
        channels=shape[2] or (1 if options.grey else None),
        seed=options.seed,
        groups=options.groups,
        format=format,
    )
    if options.swap_splits:
        data = data.swapped()
    data = for_fine_tuning(data, trained_on)
    if options.train_size is not None:
        data = data.with_train_size(options.train_size, seed=options.seed)
    print(
        f"{len(data.train):,} training and {len(data.test):,} test images of "
        f"{'x'.join(map(str, data.input_shape))}, in {len(data.class_names)} classes:\n"
    )
    print_table(data.class_counts())
    print()
    return data


def run_in_directory[Result](
    options: Namespace, name: str, run: Callable[[Path, int], Result]
) -> Result:
    """Call `run` in --out, or else in the first of runs/NAME, runs/NAME-2... that accepts it.

    `run` receives the directory and the format version of the work that it would resume there.
    """

    def start_run(directory: Path) -> Result:
        version = read_resumable_format(directory, searching=options.command == "tune")
        return run(directory, version if version and not options.overwrite else FORMAT_VERSION)

    if options.out:
        return start_run(Path(options.out))
    suffixes = itertools.chain([""], map("-{}".format, itertools.count(2)))
    while True:
        with suppress(DirectoryInUseError):
            return start_run(Path("runs", name + next(suffixes)))


def get_invocation(options: Namespace) -> dict[str, Any]:
    """Return the command line and the absolute data source, for the run's record."""
    source = str(Path(options.data).resolve()) if Path(options.data).exists() else options.data
    return {"command": shlex.join(["coshkeras", *options.argv]), "source": source}


def print_run(run: Run) -> None:
    record = run.record
    print(f"\nTrained in {record['fit_seconds']:.1f} s on {record['device']}.\n")
    fold_report, test_report = record.get("cross_validation"), asdict(run.report)
    if fold_report:
        print_summary("Cross-validated accuracy", fold_report)
        print()
    if fold_report != test_report:
        print_summary("Test accuracy", test_report)
        print()
    if threshold := record.get("threshold"):
        low, high = threshold["recall_interval"]
        print_line(
            f"For a target recall of {threshold['recall']:g}, the model predicts "
            f"{threshold['class']} from a probability of {threshold['probability']:.3g}."
        )
        print(
            f"The {threshold['images']:,} images of that class that set this threshold support a "
            f"recall of {low:.3f} to {high:.3f} (95% interval)."
        )
    print_line(f"The model, its metrics, plots and predictions are in {run.folder}.")
