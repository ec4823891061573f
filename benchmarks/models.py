"""Time `fit` and `predict` beside the PyTorch baselines: `python -m benchmarks.models [CASE ...]`.

Our models are called as a user would call them, on the backend that KERAS_BACKEND names. Every
timed call returns values to the host, so a GPU has finished when the timer stops.
"""

import argparse
import multiprocessing
import os
import sys
from collections.abc import Callable
from concurrent.futures import Executor, ProcessPoolExecutor
from functools import cache, partial
from typing import Any, NamedTuple

import keras
import numpy as np
import torch

from benchmarks.torch_baselines import DEVICE, Trainer
from coshkeras import zoo
from harness import Record
from harness.timing import make_random_images, save_record, time_call, time_interleaved

Calls = dict[str, Callable[[], object]]

GREY: dict[str, Any] = {"input_shape": (28, 28, 1)}
PHOTO: dict[str, Any] = {"input_shape": (64, 64, 3)}
GPU_STEP_COUNT = 100


class Case(NamedTuple):
    """A network and the steps in each timed call. The baseline's loop needs fewer to be stable."""

    model: str
    arguments: dict[str, Any]
    batch: int
    steps: int
    baseline_steps: int

    def count_images(self, candidate: str) -> int:
        steps = {"ours": self.steps, "baseline": self.baseline_steps}[candidate]
        return self.batch * (steps if DEVICE == "cpu" else GPU_STEP_COUNT)

    def make_data(self, candidate: str) -> tuple[np.ndarray, np.ndarray]:
        return make_random_images(self.count_images(candidate), self.arguments["input_shape"])

    def compute_rates(self, durations: dict[str, float]) -> dict[str, float]:
        """Convert each candidate's seconds per call to images per second."""
        return {name: self.count_images(name) / seconds for name, seconds in durations.items()}

    def to_record(self) -> Record:
        return self._asdict() | {"steps": self.count_images("ours") // self.batch}


CASES = {
    "shearlite_medium-photos": Case("shearlite_medium", PHOTO, 32, 32, 32),
    "shearlite_medium-large": Case("shearlite_medium", {"input_shape": (96, 96, 3)}, 32, 32, 32),
    "tiny_coshnet": Case("tiny_coshnet", GREY, 128, 32, 8),
    "coshnet": Case("coshnet", GREY, 128, 24, 4),
    "shearnet": Case("shearnet", GREY, 128, 24, 16),
    "wavpool": Case("wavpool", GREY, 64, 200, 200),
    "wavpool-published": Case("wavpool", GREY | {"pool_strides": 2}, 64, 200, 200),
    "tiny_coshnet-photos": Case("tiny_coshnet", PHOTO, 32, 12, 3),
    "shearnet-photos": Case("shearnet", PHOTO, 32, 12, 8),
}


def start_baseline_process() -> Executor:
    """Start a process for the baselines, which run up to 1.5x as fast with a tuned malloc."""
    thresholds = {"MMAP_THRESHOLD": 2**29, "TRIM_THRESHOLD": 2**29, "TOP_PAD": 2**26}
    os.environ |= {f"MALLOC_{name}_": str(size) for name, size in thresholds.items()}
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), configure_baselines)


def configure_baselines() -> None:
    if DEVICE == "cuda":
        torch.backends.cudnn.benchmark = True
        torch.set_float32_matmul_precision("high")  # TF32, which JAX uses by default.


@cache
def get_baseline_calls(case_name: str) -> Calls:
    case = CASES[case_name]
    (images, labels), trainer = case.make_data("baseline"), Trainer(case.model, **case.arguments)
    return {
        "fit": partial(trainer.fit, images, labels, case.batch),
        "predict": partial(trainer.predict, images, case.batch),
    }


def run_baseline(case_name: str, method: str) -> None:
    get_baseline_calls(case_name)[method]()


def make_baseline_call(executor: Executor, case_name: str, method: str) -> Callable[[], None]:
    return lambda: executor.submit(run_baseline, case_name, method).result()


def measure_matrix_rate() -> float:
    """Return the multiply-adds per second of a large product, in PyTorch or NumPy if faster."""
    tensor = torch.randn(2048, 2048, device=DEVICE)
    array = tensor.cpu().numpy()
    candidates = {"torch": lambda: (tensor @ tensor)[0, 0].item(), "numpy": lambda: array @ array}
    return 2048**3 / min(time_interleaved(candidates).values())


def build_compiled_model(case: Case) -> keras.Model:
    model = zoo.build_model(case.model, **case.arguments)
    model.compile("adam", "sparse_categorical_crossentropy", metrics=["accuracy"])
    return model


def make_model_calls(model: keras.Model, case: Case) -> Calls:
    images, labels = case.make_data("ours")
    return {
        "fit": partial(model.fit, images, labels, case.batch, verbose=0),
        "predict": partial(model.predict, images, case.batch, verbose=0),
    }


def measure_case(case_name: str, executor: Executor) -> Record:
    """Return the images per second of each method, its compilation time, and the latency."""
    case = CASES[case_name]
    model, record = build_compiled_model(case), case.to_record()
    for method, call in make_model_calls(model, case).items():
        candidates = {"ours": call, "baseline": make_baseline_call(executor, case_name, method)}
        first_durations = {name: time_call(function) for name, function in candidates.items()}
        durations = time_interleaved(candidates, warm=True)
        record[method] = case.compute_rates(durations)
        record[f"{method}_compile_seconds"] = max(0, first_durations["ours"] - durations["ours"])
    if DEVICE == "cpu":
        predict_one_image = partial(model.predict_on_batch, case.make_data("ours")[0][:1])
        record |= time_interleaved({"one_image_seconds": predict_one_image}, rounds=51)
    return record


if __name__ == "__main__":
    parser = argparse.ArgumentParser("python -m benchmarks.models", description=__doc__)
    parser.add_argument("cases", nargs="*", default=list(CASES), help=", ".join(CASES))
    parser.add_argument("--record", default="models", help="the prefix of the record's name")
    options, backend = parser.parse_args(), keras.backend.backend()
    command = " ".join([f"KERAS_BACKEND={backend} python -m benchmarks.models", *sys.argv[1:]])
    with start_baseline_process() as executor:
        matrix_rate, models = executor.submit(measure_matrix_rate).result(), {}
        for name in options.cases:
            models[name] = measure_case(name, executor)
            print(name, models[name], flush=True)
            save_record(
                f"{options.record}-{DEVICE}-{backend}",
                command,
                models=models,
                matrix_rate=matrix_rate,
            )
