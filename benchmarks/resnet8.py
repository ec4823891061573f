"""Compare the preset `shearlite:cifar10` with MLPerf Tiny's ResNet-8, in int8 on one thread.

python -m benchmarks.resnet8 CIFAR10 RESNET8.tflite
"""

import argparse
import tempfile
from functools import partial
from pathlib import Path

import numpy as np

from coshkeras import zoo
from coshkeras.data import Split, load_dataset
from coshkeras.export import export, flatbuffer
from coshkeras.export.formats import litert, micro
from harness import Record
from harness.timing import save_record, time_interleaved

_ROUND_COUNT = 500


def measure_files(paths: dict[str, Path], test: Split) -> dict[str, Record]:
    """Return the size, latency and accuracy of each file. Both take pixel values minus 128."""
    inputs = (test.images - np.int16(128)).astype("int8")
    results: dict[str, Record] = {}
    runners = {}
    for name, path in paths.items():
        content = path.read_bytes()
        arena_size = micro.find_minimum_arena(content)
        runners[name, "litert"] = litert.load_model(path)[0]
        runners[name, "micro"] = micro.build_runner(content, arena_size)
        results[name] = {
            "bytes": len(content),
            "arena_bytes": arena_size,
            "multiply_adds": flatbuffer.count_multiply_adds(content),
        }
    durations: dict[tuple[str, str], float] = {}
    for runtime in "litert", "micro":
        calls = {(name, runtime): partial(runners[name, runtime], inputs[:1]) for name in paths}
        durations |= time_interleaved(calls, _ROUND_COUNT)
    print(f"Timing finished. Scoring {len(inputs)} images.", flush=True)
    for (name, runtime), runner in runners.items():
        results[name][f"{runtime}_ms"] = 1000 * durations[name, runtime]
        accuracy = np.mean([runner(image[None]).argmax() for image in inputs] == test.labels)
        results[name][f"{runtime}_accuracy"] = float(accuracy)
    return results


if __name__ == "__main__":
    parser = argparse.ArgumentParser("python -m benchmarks.resnet8", description=__doc__)
    parser.add_argument("cifar10", help="a source of the lossless CIFAR-10 images")
    parser.add_argument("resnet8", type=Path, help="MLPerf Tiny's int8 file")
    options = parser.parse_args()
    data, model = load_dataset(options.cifar10), zoo.shearlite(weights="cifar10")
    with tempfile.TemporaryDirectory() as directory:
        export_path = Path(directory, "shearlite.tflite")
        export(model, export_path, "micro", calibration_images=data.train.images)
        results = measure_files({"shearlite": export_path, "resnet8": options.resnet8}, data.test)
    print(results)
    save_record("resnet8", "python -m benchmarks.resnet8 CIFAR10 RESNET8.tflite", **results)
