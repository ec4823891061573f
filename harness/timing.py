"""Interleaved timing on a noisy machine, and the benchmarks' records."""

import json
import math
import statistics
import time
import timeit
from collections.abc import Callable, Mapping, Sequence
from functools import cache, partial
from typing import Any

import numpy as np

from coshkeras.runs.environment import describe_environment
from coshkeras.utils.io import write_json
from harness import ROOT, Record

RECORD_DIRECTORY = ROOT / "benchmarks/records"
_MAX_RELATIVE_ERROR = 0.02
# For normal noise, the median's standard error is this multiple of MAD / sqrt(sample count).
_MEDIAN_ERROR_PER_MAD = 1.858


def time_interleaved[Key](
    candidates: Mapping[Key, Callable[[], object]],
    rounds: int = 5,
    timeout: float = 20,
    warm: bool = False,
) -> dict[Key, float]:
    """Return each candidate's median seconds. Each round calls all, so that they share the noise.

    Args:
        candidates: The functions to time.
        rounds: The minimum number of rounds. More follow until the standard error of every median
            is at most 2% of it.
        timeout: The seconds after which no round beyond `rounds` starts.
        warm: Whether the candidates have already run. If not, each first runs once untimed.
    """
    for function in () if warm else candidates.values():
        function()
    durations: dict[Key, list[float]] = {name: [] for name in candidates}
    deadline, round_count = time.perf_counter() + timeout, 0
    while round_count < rounds or not (
        all(map(_is_median_stable, durations.values())) or time.perf_counter() > deadline
    ):
        for name, function in candidates.items():
            durations[name].append(time_call(function))
        round_count += 1
    return {name: statistics.median(seconds) for name, seconds in durations.items()}


def _is_median_stable(samples: Sequence[float]) -> bool:
    median = statistics.median(samples)
    deviation = statistics.median(abs(sample - median) for sample in samples)
    error = _MEDIAN_ERROR_PER_MAD * deviation / math.sqrt(len(samples))
    return error <= _MAX_RELATIVE_ERROR * median


def time_short_calls[Key](
    candidates: Mapping[Key, Callable[[], object]], window_seconds: float = 0.05
) -> dict[Key, float]:
    """Return each candidate's seconds per call, timed in windows of at least `window_seconds`.

    A library's threads spin after its call returns, which would slow another's single short call.
    """
    estimates = time_interleaved(candidates, rounds=1)
    counts = {name: math.ceil(window_seconds / seconds) for name, seconds in estimates.items()}
    windows = {
        name: partial(timeit.timeit, candidates[name], number=n) for name, n in counts.items()
    }
    durations = time_interleaved(windows, timeout=1, warm=True)
    return {name: durations[name] / count for name, count in counts.items()}


def time_call(function: Callable[[], object]) -> float:
    start = time.perf_counter()
    function()
    return time.perf_counter() - start


def make_random_images(
    count: int, shape: Sequence[int] = (28, 28)
) -> tuple[np.ndarray, np.ndarray]:
    """Return `count` seeded random uint8 images of `shape`, and labels of ten classes."""
    generator = np.random.default_rng(0)
    images = generator.integers(256, size=(count, *shape), dtype="uint8")
    return images, generator.integers(10, size=count)


def format_speedup(rates: Mapping[str, float]) -> str:
    return f"{rates['ours'] / rates['baseline']:.1f}x"


def load_record(name: str) -> Record:
    return json.loads((RECORD_DIRECTORY / f"{name}.json").read_text())


# Read once, because saving the first record makes the working tree dirty.
_get_initial_environment = cache(describe_environment)


def save_record(name: str, command: str, **results: Any) -> None:
    record = {"command": command, **_get_initial_environment(), **results}
    write_json(RECORD_DIRECTORY / f"{name}.json", record)
