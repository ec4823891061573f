"""Each model's exports beside Keras, on one thread: `python -m benchmarks.exports FILES`.

The exports are kept in the folder FILES, and those that are there already are only timed.
"""

import argparse
import os
import subprocess
import sys
from functools import partial
from pathlib import Path

import numpy as np
import onnxruntime
import tensorflow as tf

from coshkeras import zoo
from coshkeras.export import export
from coshkeras.export import flatbuffer as graph
from coshkeras.export.formats import litert
from harness.timing import make_random_images, save_record, time_short_calls

SHAPES = (28, 28, 1), (64, 64, 3), (95, 127, 3)
FILES = {"float": ("litert", False), "int8": ("litert", True), "onnx": ("onnx", False)}
COMPARED = ("shearnet", "tiny_coshnet"), (64, 64, 3)  # With release 0.1.0.
EARLIER_EXPORT = """
import numpy as np
from coshkeras import export, zoo
images = np.random.default_rng(0).integers(256, size=(2, *{shape}))
model = zoo.build_model({name!r}, input_shape={shape})
export.export(model, {path!r}, {format!r}, {int8}, images)
"""


def one_image(path, format, shape):
    """A call that runs the file."""
    images = make_random_images(1, shape)[0]
    if format == "onnx":
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1
        session = onnxruntime.InferenceSession(path, options)
        return partial(session.run, None, {"images": images.astype("float32")})
    dtype = graph.read_graph(path.read_bytes()).input.dtype
    return partial(litert.load_model(path)[0], images.astype(dtype))


def figures(files, shape, **other_calls):
    """The time, size and arithmetic of each (path, format) in `files`, timed in turns."""
    calls = {kind: one_image(*file, shape) for kind, file in files.items()}
    seconds = time_short_calls({**calls, **other_calls})
    found = {kind: {"ms": 1000 * each} for kind, each in seconds.items()}
    for kind, (path, format) in files.items():
        found[kind]["bytes"] = path.stat().st_size
        if format == "litert":
            found[kind]["multiply_adds"] = graph.count_multiply_adds(path.read_bytes())
    return found


def measure(name, shape, folder, release):
    model, images = zoo.build_model(name, input_shape=shape), make_random_images(8, shape)[0]
    files = {}
    for kind, (format, int8) in FILES.items():
        path = folder / f"{name}-{'x'.join(map(str, shape))}.{kind}"
        if not path.exists():
            export(model, path, format, int8=int8, calibration_images=images)
        files[kind] = path, format
        if name in COMPARED[0] and shape == COMPARED[1]:
            path = path.with_name(f"earlier-{path.name}")
            if not path.exists():
                code = EARLIER_EXPORT.format(
                    name=name, shape=shape, path=str(path), format=format, int8=int8
                )
                variables = {**os.environ, "PYTHONPATH": str(release)}
                subprocess.run([sys.executable, "-P", "-c", code], env=variables, check=True)
            files[f"earlier_{kind}"] = path, format
    predict = partial(model.predict_on_batch, images[:1].astype(np.float32))
    return {"model": name, "shape": shape, **figures(files, shape, keras=predict)}


def main():
    parser = argparse.ArgumentParser("python -m benchmarks.exports")
    parser.add_argument("files", type=Path)
    parser.add_argument("--resnet8", type=Path, required=True, help="MLPerf Tiny's int8 file")
    parser.add_argument("--release", type=Path, required=True, help="a checkout of 0.1.0")
    options = parser.parse_args()
    tf.config.threading.set_intra_op_parallelism_threads(1)
    tf.config.threading.set_inter_op_parallelism_threads(1)
    rows = []
    for shape in SHAPES:
        for name in zoo.list_models():
            rows.append(measure(name, shape, options.files, options.release))
            print(rows[-1], flush=True)
    resnet = figures({"int8": (options.resnet8, "litert")}, (32, 32, 3))
    command = "python -m benchmarks.exports FILES --resnet8 FILE --release CHECKOUT"
    save_record("exports", command, models=rows, resnet8=resnet)


if __name__ == "__main__":
    main()
