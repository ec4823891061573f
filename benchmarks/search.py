"""Time whole searches of `wavpool`: `python -m benchmarks.search SOURCE [paper] [default]`.

SOURCE is the complete Fashion-MNIST, for the paper's space. The default space searches the bundled
sample, as a bare `coshkeras tune` does, but for fewer trials.
"""

import sys
import tempfile
from typing import Any

import keras

from benchmarks.models import CASES, make_baseline_call, start_baseline_process
from benchmarks.report import PAPER_CASE, estimate_search_seconds
from coshkeras.data import Dataset, load_dataset
from coshkeras.tuning import tune
from harness import Record
from harness.timing import save_record, time_interleaved


def time_search(data: Dataset, **tune_arguments: Any) -> Record:
    """Time the trials, with building, compiling and proposing them, but not the final run."""
    with tempfile.TemporaryDirectory() as output_directory:
        result = tune("wavpool", data, output_directory, **tune_arguments)
    assert result is not None  # Only a KerasTuner worker process gets None.
    return {
        "seconds": result.run.record["search"]["seconds"],
        "test_accuracy": result.run.record["test_accuracy"],
        "trials": sorted(result.trials, key=lambda trial: trial["trial"]),
    }


def time_paper_search(source: str) -> Record:
    """Time the search, and estimate the PyTorch baseline's duration for the same images."""
    with start_baseline_process() as executor:
        calls = {
            method: make_baseline_call(executor, PAPER_CASE, method)
            for method in ("fit", "predict")
        }
        before = time_interleaved(calls)
        record = time_search(load_dataset(source), space="paper", trials=29)
        after = time_interleaved(calls)
    image_count = CASES[PAPER_CASE].count_images("baseline")
    rates = {method: image_count / min(before[method], after[method]) for method in calls}
    seconds = estimate_search_seconds(record["trials"], rates)
    return record | {"baseline_rates": rates, "baseline_seconds": seconds}


if __name__ == "__main__":
    source, *spaces = sys.argv[1:]
    backend = keras.backend.backend()
    searches = {
        "paper": lambda: time_paper_search(source),
        "default": lambda: time_search(load_dataset("sample"), space="default", trials=12),
    }
    for space in spaces or searches:
        command = f"KERAS_BACKEND={backend} python -m benchmarks.search fashion_mnist {space}"
        save_record(f"search-{space}-{backend}", command, **searches[space]())
