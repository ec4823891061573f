"""TFLite Micro: running an int8 file with batch size 1 in its interpreter."""

import inspect
import subprocess
import sys
from typing import Any

import numpy as np

from coshkeras.export.formats.litert import dequantize_outputs
from coshkeras.export.metadata import Runner
from coshkeras.utils.imports import import_optional


def import_runtime() -> Any:
    if sys.platform != "linux":
        raise ImportError(
            "The format micro is verified in `tflite-micro`, which requires Linux. "
            f"Received: sys.platform={sys.platform!r}"
        )
    return import_optional("tflite_micro.python.tflite_micro.runtime", "micro")


def find_minimum_arena(content: bytes) -> int:
    """Return the smallest arena, in bytes, in which the reference kernels run the file.

    The search runs in a subprocess, because the interpreter logs every failure.
    """
    program = f"{inspect.getsource(_search_arena)}_search_arena()"
    result = subprocess.run(
        [sys.executable, "-P", "-c", program], input=content, capture_output=True
    )
    if not result.stdout.split():
        log = [line for line in result.stderr.decode(errors="replace").splitlines() if line]
        causes = [line for line in log if not line.startswith("Failed to resize")] or ["it crashed"]
        raise ValueError(f"TFLite Micro cannot run `model`: {causes[0]}")
    return int(result.stdout.split()[-1])


def _search_arena() -> None:
    """Bisect the arena size of the file on standard input, and print each size that works."""
    import os
    import sys

    from tflite_micro.python.tflite_micro.runtime import Interpreter

    content, alignment = sys.stdin.buffer.read(), 16

    def try_size(size: int) -> bool:
        if os.fork() == 0:  # The interpreter can crash if the arena is too small.
            try:
                Interpreter.from_bytes(content, arena_size=size).invoke()
            except RuntimeError:
                os._exit(1)
            os._exit(0)
        if os.wait()[1]:
            return False
        print(size, flush=True)
        return True

    low, high = 2**10, 2**16
    while not try_size(high):
        low, high = high, 4 * high
        if high > 2**30:
            return
    while high - low > alignment:
        middle = (low + high) // (2 * alignment) * alignment
        low, high = (low, middle) if try_size(middle) else (middle, high)


def build_runner(content: bytes, arena_size: int) -> Runner:
    interpreter = import_runtime().Interpreter.from_bytes(content, arena_size=arena_size)

    def run_image(image: np.ndarray) -> np.ndarray:
        interpreter.set_input(image[None], 0)
        interpreter.invoke()
        return dequantize_outputs(interpreter.get_output(0), interpreter.get_output_details(0))

    return lambda inputs: np.concatenate([run_image(image) for image in inputs])
