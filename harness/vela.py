"""Estimates for an Ethos-U55, from Arm's Vela compiler."""

import re
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

_OPTIONS = (
    "--accelerator-config ethos-u55-128 --config Arm/vela.ini --memory-mode Shared_Sram "
    "--system-config Ethos_U55_High_End_Embedded --verbose-cycle-estimate"
)


class VelaEstimate(NamedTuple):
    """The cycles for one image. They exclude the operators that are left on the CPU."""

    cycle_count: int
    cpu_operator_count: int


def estimate_with_vela(path: Path) -> VelaEstimate:
    """Compile the int8 file at `path`. Vela writes its output beside it."""
    command = [sys.executable, "-m", "ethosu.vela", path.name, *_OPTIONS.split()]
    summary = subprocess.check_output(command, cwd=path.parent, text=True)
    patterns = r"Total cycles +(\d+)", r"CPU operators = (\d+)"
    return VelaEstimate(*(int(re.findall(pattern, summary)[0]) for pattern in patterns))
