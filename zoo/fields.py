"""Run `coshkeras train` on the benchmark tasks, and record each run: `python -m zoo.fields TASKS`.

TASKS is a directory that holds each task as NAME/ or NAME.npz. A run that has a record is skipped.
"""

import argparse
import io
import json
import shlex
import sys
from contextlib import chdir, redirect_stdout
from itertools import product
from pathlib import Path
from tempfile import TemporaryDirectory

import keras

from coshkeras import cli, zoo
from coshkeras.data import load_dataset
from coshkeras.export import export, load_exported
from coshkeras.training import evaluate
from coshkeras.zoo.blocks import ModelIO
from coshkeras.zoo.models.shearlite import apply_backbone, apply_convolution, pool_features
from harness import Record
from harness.experiments import append_record, load_records
from zoo.tasks import BENCHMARK_TASKS, find_task

_FIXED_RECIPE = (
    "--recipe auto --learning-rate 0.004 --flip --no-flip-vertical --no-turn --augment 4 "
    "--zoom 0.3 --gain 0.12 --blur 0.4"
)
_LEARNED_STEM_FILE = "learned_stem.keras"
VARIANTS = {
    "default": "",
    "small": "--flash 56KB --ram 44KB --weights photos",
    "large": "--flash 512KB --ram 200KB --weights photos",
    "photos": "--weights photos",
    "tiny_coshnet": "--model tiny_coshnet",
    # The ablation is of the network `shearlite`, and uses one recipe for every task.
    "scratch": "--model shearlite",
    "fixed": f"--weights shearlite:photos {_FIXED_RECIPE}",
    "fixed_scratch": f"--model shearlite {_FIXED_RECIPE}",
    "fixed_stem": f"--model {_LEARNED_STEM_FILE} {_FIXED_RECIPE}",
}
_RECORDED_KEYS = (
    *("test_accuracy", "test_macro_f1", "fit_seconds", "parameters", "model", "recipe", "seed"),
    *("data", "test_calibration_error", "test_unfamiliar", "calibration", "arguments"),
)


def build_learned_stem_model(input_shape: tuple[int, ...]) -> keras.Model:
    """Build `shearlite` with two trainable convolutions instead of its fixed stem."""
    model_io = ModelIO(keras.Input(input_shape), 200, True, "softmax", "auto")
    x = keras.layers.Rescaling(4, -2, name="centred")(model_io.scale_images())
    x = apply_convolution(x, 24, 3, "stem1", strides=2)
    x = apply_convolution(x, 32, 3, "stem2", strides=2)
    features = pool_features(apply_backbone(x, filters=(32, 48, 80, 160)))
    return keras.Model(model_io.images, model_io.apply_head(features, 0.3))


def train_on_task(source: Path, variant: str, seed: int, run_directory: Path) -> Record:
    """Run the training command of `variant` on `source`, and return its record."""
    arguments = ["--seed", str(seed), *VARIANTS[variant].split()]
    paths = ["--data", str(source.resolve()), "--out", str(run_directory.resolve())]
    with TemporaryDirectory() as directory, redirect_stdout(io.StringIO()):
        if _LEARNED_STEM_FILE in arguments:
            keras.utils.set_random_seed(seed)
            model = build_learned_stem_model(load_dataset(source).input_shape)
            model.save(Path(directory, _LEARNED_STEM_FILE))
        with chdir(directory):
            if status := cli.main(["train", *paths, "--overwrite", *arguments]):
                sys.exit(status)
    metrics = json.loads((run_directory / "metrics.json").read_text())
    return {
        "task": source.stem,
        **{key: metrics.get(key) for key in _RECORDED_KEYS},
        "command": shlex.join(["coshkeras", "train", "--data", source.name, *arguments]),
    }


def measure_micro_export(run_directory: Path, source: Path) -> Record:
    """Export the run for TFLite Micro, and return the file's accuracy and sizes."""
    model, path = zoo.load_model(run_directory), run_directory / "model.tflite"
    data = load_dataset(source, image_size=model.input_shape[1:3])
    images = data.train.images
    report = export(
        model, path, "micro", calibration_images=images, check_images=images[::10], overwrite=True
    )
    keys = "flash_bytes", "arena_bytes", "multiply_adds", "m4_instructions"
    sizes = {key: getattr(report, key) for key in keys}
    return {"test_accuracy": evaluate(load_exported(path), data.test).accuracy, **sizes}


if __name__ == "__main__":
    parser = argparse.ArgumentParser("python -m zoo.fields", description=__doc__)
    parser.add_argument("directory", type=Path, help="holds each task as NAME/ or NAME.npz")
    parser.add_argument("--variant", choices=VARIANTS, default="default", help="what to train")
    parser.add_argument("--tasks", nargs="+", default=BENCHMARK_TASKS, help="the tasks to run")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2], help="a run for each")
    parser.add_argument("--micro", action="store_true", help="also export, and score the file")
    parser.add_argument("--runs", type=Path, default="runs", help="where to keep the models")
    parser.add_argument("--record", help="the record's name (default: tasks-VARIANT)")
    options = parser.parse_args()
    name = options.record or f"tasks-{options.variant}"
    finished = {(record["seed"], record["task"]) for record in load_records("zoo", name)}
    for seed, task in product(options.seeds, options.tasks):
        if (seed, task) not in finished:
            source = find_task(options.directory, task)
            run_directory = options.runs / name / f"{task}-{seed}"
            record = train_on_task(source, options.variant, seed, run_directory)
            if options.micro:
                record["micro"] = measure_micro_export(run_directory, source)
            keras.backend.clear_session()
            append_record("zoo", name, record)
            print(name, task, seed, f"{record['test_accuracy']:.1%}", flush=True)
