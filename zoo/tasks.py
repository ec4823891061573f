"""The benchmark tasks: small sets of real images, on which the default was designed."""

from pathlib import Path

BENCHMARK_TASKS = "steel", "textures", "satellite", "malaria", "radar", "flowers"
MOBILENET = "mobilenetv3_small_050.lamb_in1k"  # The baseline, by its name in timm.


def find_task(directory: Path, name: str) -> Path:
    """Return the task's class directories, NAME/, if they exist, and otherwise NAME.npz."""
    return directory / name if (directory / name).is_dir() else directory / f"{name}.npz"
