"""`coshkeras threshold`: save a copy of a two-class model with another decision threshold."""

from argparse import Namespace
from pathlib import Path

from coshkeras import zoo
from coshkeras.cli.output import print_line
from coshkeras.runs.directory import find_run_directory, find_run_record
from coshkeras.training import set_threshold
from coshkeras.training.trainer import compile_with_defaults
from coshkeras.utils.io import write_atomically
from coshkeras.utils.validation import InvalidArgumentError
from coshkeras.zoo.metadata import get_metadata


def run_command(options: Namespace) -> None:
    default_path = find_run_directory(options.model) / f"threshold-{options.threshold}.keras"
    path = Path(options.out or default_path)
    if path.suffix != ".keras" or path.exists(follow_symlinks=False):
        raise InvalidArgumentError("out", "must be a new .keras file", str(path))
    model = zoo.load_model(options.model)
    table = find_run_record(options.model, get_metadata(model)).get("test_trade_off")
    positive = options.positive or (table[0]["class"] if table else None)
    set_threshold(model, options.threshold, positive=positive)
    with write_atomically(path) as temporary_path:
        compile_with_defaults(model).save(temporary_path)
    print_line(
        f"Wrote {path}, which predicts {model.metadata.calibration.positive_class} from a "
        f"probability of {options.threshold}."
    )
