"""Test and time the package on a GPU: `KERAS_BACKEND=jax python -m benchmarks.gpu`.

The stages are the layer tests, `fit` and `predict` beside the PyTorch baselines, the default
training command, and the WavPool paper's search. All data comes from the bundled sample. The
record is rewritten after each result, and a stage that fails or times out does not stop the others.
"""

import argparse
import itertools
import json
import multiprocessing
import os
import re
import shlex
import signal
import subprocess
import sys
import tempfile
import time
import traceback
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from functools import cache
from multiprocessing.pool import AsyncResult, Pool
from pathlib import Path

import numpy as np
import torch

from benchmarks.models import (
    CASES,
    Calls,
    build_compiled_model,
    configure_baselines,
    get_baseline_calls,
    make_model_calls,
)
from benchmarks.search import time_search
from coshkeras.data import Dataset, Split, load_dataset
from coshkeras.runs.environment import describe_environment
from coshkeras.utils.io import write_json
from harness import ROOT, Record
from harness.timing import RECORD_DIRECTORY, time_interleaved

STAGES = ("tests", "models", "training", "search")
_INTERRUPT_TIMEOUT_SECONDS = 6


def run_command(arguments: list[str], log_path: Path, timeout: float, **variables: str) -> Record:
    """Run `python *arguments` with its output in `log_path`, and interrupt it after `timeout`."""
    start = time.perf_counter()
    with log_path.open("w") as log:
        process = subprocess.Popen(
            [sys.executable, "-u", *arguments],
            stdout=log,
            stderr=log,
            cwd=ROOT,
            env=os.environ | variables,
            process_group=0,
        )
    # SIGINT comes first, so that pytest still prints the failures that it has collected.
    for seconds, stop in ((timeout, signal.SIGINT), (_INTERRUPT_TIMEOUT_SECONDS, signal.SIGKILL)):
        try:
            process.wait(seconds)
        except subprocess.TimeoutExpired:
            os.killpg(process.pid, stop)
    seconds = time.perf_counter() - start
    return {"exit_status": process.wait(), "timed_out": seconds > timeout, "seconds": seconds}


def run_layer_tests(options: argparse.Namespace, timeout: float) -> Iterator[Record]:
    paths = ["tests/layers/test_dense.py"] if options.rehearse else ["tests/layers", "tests/ops"]
    arguments = ["-m", "pytest", *paths, "-m", "every_backend", "-v", "--tb=short"]
    arguments += ["-n", str(max(1, 3 * (os.cpu_count() or 1) // 4)), "--dist", "worksteal"]
    log_path = options.log_directory / "tests.log"
    with tempfile.TemporaryDirectory() as cache_directory:
        result = run_command(
            arguments,
            log_path,
            timeout,
            # Workers share their compiled programs, and skip the search for the fastest kernels.
            JAX_COMPILATION_CACHE_DIR=cache_directory,
            JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS="0",
            XLA_FLAGS="--xla_gpu_autotune_level=0",
        )
    log = log_path.read_text()
    outcomes = re.findall(r"^\[gw\d+\] \[.*?\] ([A-Z]+) (.*?) *$", log, re.M)
    collected = re.search(r"\[(\d+) items?\]", log)
    yield result | {
        "collected": int(collected[1]) if collected else 0,
        "outcomes": Counter(outcome.lower() for outcome, _ in outcomes),
        "failures": sorted(test for outcome, test in outcomes if outcome in ("FAILED", "ERROR")),
    }


@cache
def get_candidates(case_name: str) -> dict[str, Calls]:
    """Return this process's `fit` and `predict` calls for a case, ours and the baseline's."""
    configure_baselines()
    case = CASES[case_name]
    calls = make_model_calls(build_compiled_model(case), case)
    return {
        method: {"ours": call, "baseline": get_baseline_calls(case_name)[method]}
        for method, call in calls.items()
    }


def compile_case(case_name: str, rehearse: bool) -> None:
    if rehearse:
        CASES[case_name] = CASES[case_name]._replace(batch=2, steps=1, baseline_steps=1)
    for candidates in get_candidates(case_name).values():
        for call in candidates.values():
            call()


def time_case(case_name: str, round_count: int) -> Record:
    """Return the images per second of each call, with the case's settings."""
    case = CASES[case_name]
    result = case.to_record()
    for method, candidates in get_candidates(case_name).items():
        durations = time_interleaved(candidates, round_count, timeout=3, warm=True)
        result[method] = case.compute_rates(durations)
    return result


def time_models(
    workers: dict[str, tuple[Pool, AsyncResult[None]]], round_count: int, timeout: float
) -> Iterator[Record]:
    """Time one case at a time, once every worker has compiled its own."""
    deadline = time.monotonic() + timeout
    for pool, compilation in workers.values():
        # A third of the stage is reserved for timing the cases that did compile.
        compilation.wait(max(0, deadline - timeout / 3 - time.monotonic()))
        if not compilation.ready():
            pool.terminate()
    for name, (pool, compilation) in workers.items():
        try:
            compilation.get(0)
            timing = pool.apply_async(time_case, (name, round_count))
            result = timing.get(max(0, deadline - time.monotonic()))
        except Exception:
            result = {"error": traceback.format_exc()}
        pool.terminate()
        yield {name: result}


def time_default_training(options: argparse.Namespace, timeout: float) -> Iterator[Record]:
    arguments = ["train", "--data", "sample"]
    arguments += ["--epochs", "1", "--train-size", "100"] if options.rehearse else []
    with tempfile.TemporaryDirectory() as run_directory:
        command = ["-m", "coshkeras", *arguments, "--out", run_directory]
        result = run_command(command, options.log_directory / "training.log", timeout)
        yield result | {"command": shlex.join(["coshkeras", *arguments])}
        metrics = json.loads(Path(run_directory, "metrics.json").read_text())
    yield {key: metrics[key] for key in ("device", "fit_seconds", "test_accuracy", "recipe")}


def make_search_dataset() -> Dataset:
    """Return the sample with nine translations of each training image: 18,000 in all."""
    sample = load_dataset("sample")
    offsets = list(itertools.product((-1, 0, 1), repeat=2))
    images = np.concatenate([np.roll(sample.train.images, offset, (1, 2)) for offset in offsets])
    return replace(sample, train=Split(images, np.tile(sample.train.labels, len(offsets))))


def run_paper_search(trial_count: int, epochs: int) -> Record:
    data = make_search_dataset()
    return time_search(data, space="paper", trials=trial_count, epochs=epochs, verbose=True)


def time_paper_search(pool: Pool, options: argparse.Namespace, timeout: float) -> Iterator[Record]:
    with pool:
        search = pool.apply_async(run_paper_search, (2, 1) if options.rehearse else (29, 20))
        yield search.get(timeout)


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m benchmarks.gpu", description=__doc__)
    parser.add_argument(
        "--timeouts",
        type=float,
        nargs=len(STAGES),
        default=[600] * len(STAGES),
        metavar=tuple(stage.upper() for stage in STAGES),
        help="each stage's timeout in seconds; 0 skips the stage (default: 600 each)",
    )
    parser.add_argument(
        "--rehearse", action="store_true", help="run every stage at a tiny size, for a CPU"
    )
    parser.add_argument(
        "--record-directory",
        type=Path,
        default=RECORD_DIRECTORY,
        help="where to write the JSON record",
    )
    parser.add_argument(
        "--log-directory", type=Path, default=ROOT / "runs/gpu", help="where to write the logs"
    )
    parser.add_argument("--commit", help="the commit to record, for a copy of the tree without git")
    return parser.parse_args()


def main() -> None:
    options = parse_options()
    # Several processes share the GPU, and JAX would reserve most of its memory in each.
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    options.log_directory.mkdir(parents=True, exist_ok=True)
    timeouts = dict(zip(STAGES, options.timeouts, strict=True))

    # Each case compiles in a process of its own while the tests run. Nothing is timed until then.
    context, workers = multiprocessing.get_context("spawn"), {}
    case_names = (
        ["shearlite_medium-photos", "tiny_coshnet", "wavpool"] if options.rehearse else list(CASES)
    )
    for name in case_names if timeouts["models"] else ():
        pool = context.Pool(1)
        workers[name] = pool, pool.apply_async(compile_case, (name, options.rehearse))
    stages = {
        "tests": run_layer_tests(options, timeouts["tests"]),
        "models": time_models(workers, 1 if options.rehearse else 5, timeouts["models"]),
        "training": time_default_training(options, timeouts["training"]),
        "search": time_paper_search(context.Pool(1), options, timeouts["search"]),
    }

    record = describe_environment()
    record["command"] = f"KERAS_BACKEND={record['backend']} python -m benchmarks.gpu"
    record["commit"] = options.commit or record["commit"]
    record["versions"]["torch"] = str(torch.__version__)
    record["timeouts"] = timeouts
    if record["device"] == "cpu" and not options.rehearse:
        sys.exit(f"The {record['backend']} backend found no GPU. Pass --rehearse to use the CPU.")
    directory = options.log_directory if options.rehearse else options.record_directory
    for stage in filter(timeouts.get, STAGES):
        record[stage] = {}
        for result in catch_errors(stages[stage]):
            record[stage] |= result
            write_json(directory / f"gpu-{record['backend']}.json", record)
            print(stage, {key: result[key] for key in result if key != "trials"}, flush=True)


def catch_errors(results: Iterator[Record]) -> Iterator[Record]:
    """Yield a stage's results, and then its traceback if it raises."""
    try:
        yield from results
    except Exception:
        yield {"error": traceback.format_exc()}


if __name__ == "__main__":
    main()
