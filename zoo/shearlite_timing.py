"""Time whole training commands: `python -m zoo.shearlite_timing TASKS RELEASE`.

RELEASE is a checkout of 0.2.0, whose default is timed between the others.
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from coshkeras.runs.environment import describe_environment
from coshkeras.utils.io import write_json
from harness import ROOT, Record
from zoo.fields import VARIANTS
from zoo.tasks import find_task

CASES = (
    ("satellite", "default"),
    ("satellite", "0.2.0"),
    ("flowers", "default"),
    ("flowers", "large"),
)


def time_command(source: Path, options: str, checkout: Path) -> Record:
    """Return the seconds of `coshkeras train` from start to exit, and its rate while fitting."""
    with tempfile.TemporaryDirectory() as run_directory:
        start = time.perf_counter()
        arguments = ["train", "--data", str(source.resolve()), "--out", run_directory]
        command = [sys.executable, "-m", "coshkeras", *arguments, *options.split()]
        subprocess.run(command, cwd=checkout, check=True, capture_output=True)
        seconds = time.perf_counter() - start
        run = json.loads(Path(run_directory, "metrics.json").read_text())
    pass_count = run["recipe"]["epochs"] * (run["recipe"]["repeats"] or 1)
    return {
        "model": run["model"],
        "input_shape": run["arguments"]["input_shape"],
        "seconds": round(seconds, 1),
        "images_per_second": round(pass_count * run["data"]["train_images"] / run["fit_seconds"]),
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser("python -m zoo.shearlite_timing", description=__doc__)
    parser.add_argument("directory", type=Path, help="holds each task as NAME/ or NAME.npz")
    parser.add_argument("release", type=Path, help="a checkout of 0.2.0")
    options, record = parser.parse_args(), describe_environment()
    record["runs"] = [
        {"task": task, "variant": variant}
        | time_command(
            find_task(options.directory, task),
            VARIANTS.get(variant, ""),
            ROOT if variant in VARIANTS else options.release,
        )
        for task, variant in CASES
    ]
    write_json(ROOT / "zoo/records/timing-shearlite.json", record)
