"""`coshkeras tune`: search hyperparameters, then train and score the best trial."""

from argparse import Namespace
from functools import cache
from pathlib import Path

from coshkeras.cli.commands import common
from coshkeras.cli.options import parse_builder_arguments
from coshkeras.cli.output import print_table
from coshkeras.tuning import SearchResult, tune
from coshkeras.tuning.trial_log import tabulate_trials

_FORWARDED_OPTIONS = (
    "trials",
    "epochs",
    "space",
    "protocol",
    "flash",
    "ram",
    "class_weights",
    "seed",
    "workers",
    "overwrite",
)
_LEADERBOARD_ROWS = 10


def run_command(options: Namespace) -> None:
    """Search in --out or in a new directory, and print the leaderboard and the scores."""
    settings = {name: getattr(options, name) for name in _FORWARDED_OPTIONS}
    settings["arguments"] = parse_builder_arguments(options.model, options.set)
    settings["keep_image_size"] = bool(options.image_size)
    load_data = cache(lambda format: common.load_training_data(options, format=format))

    def run_search(out: Path, format: int) -> SearchResult | None:
        notes = common.get_invocation(options)
        return tune(options.model, load_data(format), out, verbose=True, notes=notes, **settings)

    if result := common.run_in_directory(options, f"tune-{options.model}", run_search):
        print()
        print_table(tabulate_trials(result.trials[:_LEADERBOARD_ROWS]))
        common.print_run(result.run)
