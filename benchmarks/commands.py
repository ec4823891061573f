"""Time whole commands from start to exit: `python -m benchmarks.commands`.

Peak memory is the maximum resident set size that Linux reports.
"""

import subprocess
import sys
import tempfile
import time
from contextlib import chdir
from operator import itemgetter
from pathlib import Path

from PIL import Image, ImageOps

from coshkeras.data import load_dataset
from harness.timing import save_record

# A process inherits its parent's peak memory, so a small launcher process runs each command.
_LAUNCHER = (
    "import resource, subprocess, sys; status = subprocess.call(sys.argv[1:]); "
    "print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss); sys.exit(status)"
)
_EXPORT_FILES = {
    "--format litert": "float.tflite",
    "--int8": "int8.tflite",
    "--format micro": "micro.tflite",
    "--format onnx": "float.onnx",
}


def measure_command(line: str, expected_status: int = 0) -> dict[str, float]:
    """Return the seconds and peak gigabytes of `coshkeras` with the arguments in `line`."""
    arguments = [sys.executable, "-c", _LAUNCHER, sys.executable, "-m", "coshkeras", *line.split()]
    start = time.perf_counter()
    result = subprocess.run(arguments, capture_output=True, text=True)
    seconds = time.perf_counter() - start
    assert result.returncode == expected_status, result.stderr
    return {"seconds": seconds, "gigabytes": int(result.stdout.split()[-1]) * 1024 / 1e9}


def measure_short_command(line: str, expected_status: int = 0) -> dict[str, float]:
    """Return the median of five runs, since noise would dominate a single one."""
    runs = (measure_command(line, expected_status) for _ in range(5))
    return sorted(runs, key=itemgetter("seconds"))[2]


def write_photos(count: int) -> Path:
    """Write class directories of 224x224 colour JPEG files, and return the last file's path."""
    split = load_dataset("sample").with_train_size(count).train
    for index, (image, label) in enumerate(zip(split.images, split.labels, strict=True)):
        path = Path("photos", str(label), f"{index}.jpg")
        path.parent.mkdir(parents=True, exist_ok=True)
        grey = Image.fromarray(image[..., 0]).resize((224, 224))
        ImageOps.colorize(grey, "navy", "yellow").save(path)
    return path


def measure_common_commands() -> dict[str, dict[str, float]]:
    """Measure commands on the default model at 64x64x3, after a short, untimed training run."""
    photo = write_photos(512)
    measure_command("train --data photos --epochs 4 --out run")
    results = {
        "--help": measure_short_command("--help"),
        "list": measure_short_command("list"),
        "train --epochs 0, a mistake": measure_short_command("train --epochs 0", expected_status=1),
        "predict, 1 photo": measure_command(f"predict run {photo}"),
        "predict, 512 photos": measure_command("predict run photos"),
        "evaluate, the held-out fifth": measure_command("evaluate run --data photos"),
    }
    for options, file in _EXPORT_FILES.items():
        results[f"export {options}"] = measure_command(f"export run {options} --out {file}")
        results[f"predict {file}, 1 photo"] = measure_short_command(f"predict {file} {photo}")
    return results


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as directory, chdir(directory):
        results = measure_common_commands()
    save_record("command-everyday", "python -m benchmarks.commands", figures=results)
