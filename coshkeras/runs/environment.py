"""The software and hardware that a run's record describes."""

import os
import platform
import subprocess
import sys
from pathlib import Path
from typing import Any

import keras

import coshkeras
from coshkeras.utils.io import FORMAT_VERSION


def get_device_name() -> str:
    """Return the name of the GPU that the backend computes on, or "cpu"."""
    backend = keras.backend.backend()
    library = sys.modules[backend]
    if backend == "jax":
        return str(library.devices()[0].device_kind)
    if backend == "torch":
        device = keras.ops.zeros(()).device  # On a Mac, Keras selects "mps".
        return str(library.cuda.get_device_name(device) if device.type == "cuda" else device.type)
    gpus = library.config.list_physical_devices("GPU")
    get_details = library.config.experimental.get_device_details
    return str(get_details(gpus[0]).get("device_name", "gpu")) if gpus else "cpu"


def describe_environment() -> dict[str, Any]:
    """Return the format version, commit, library versions and hardware of this process."""
    backend = keras.backend.backend()
    return {
        "format": FORMAT_VERSION,
        "commit": _get_commit(),
        "versions": {
            "coshkeras": coshkeras.__version__,
            "python": platform.python_version(),
            "keras": keras.__version__,
            backend: str(sys.modules[backend].__version__),
        },
        "backend": backend,
        "device": get_device_name(),
        "processor": _get_processor_name(),
        "cores": os.cpu_count(),
    }


def _get_processor_name() -> str:
    cpu_info = Path("/proc/cpuinfo")
    lines = cpu_info.read_text().splitlines() if cpu_info.exists() else []
    names = (line.split(":")[1].strip() for line in lines if line.startswith("model name"))
    return next(names, platform.processor() or platform.machine())


def _get_commit() -> str | None:
    """Return the commit of the package's Git checkout or, outside one, `$COSHKERAS_COMMIT`."""
    root = Path(coshkeras.__file__).parent.parent
    if not (root / ".git").exists():
        return os.environ.get("COSHKERAS_COMMIT")
    command = ["git", "-C", str(root), "describe", "--always", "--dirty"]
    return subprocess.run(command, capture_output=True, text=True).stdout.strip() or None
