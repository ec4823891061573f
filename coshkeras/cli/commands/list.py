"""`coshkeras list`: the models and their presets."""

from argparse import Namespace

from coshkeras.cli.output import print_table
from coshkeras.zoo.presets import list_presets
from coshkeras.zoo.registry import MODELS


def run_command(options: Namespace) -> None:
    print_table(
        [
            {"model": name, "parameters": spec.parameter_count or "", "description": spec.summary}
            for name, spec in sorted(MODELS.items())
        ]
    )
    if presets := list_presets():
        print()
        print_table(
            [
                {"preset": preset.full_name, "test accuracy": preset.test_accuracy}
                for preset in presets
            ]
        )
