"""Compare the quantizer with TensorFlow's: `python -m benchmarks.exports_quantizer CIFAR10`.

Both quantize the same traced function, with batch size 1, on the same calibration images.
"""

import argparse
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf

from coshkeras import zoo
from coshkeras.data import Dataset, load_dataset
from coshkeras.export import Exported, tracing
from coshkeras.export.footprint import estimate_footprint
from coshkeras.export.formats import litert
from coshkeras.export.quantization import quantize_model
from coshkeras.training import evaluate
from harness import Record
from harness.timing import save_record

CALIBRATION_IMAGES, TEST_IMAGES = 256, 1000


def quantize_with_tensorflow(function: Any, images: np.ndarray) -> bytes:
    traces = [function.get_concrete_function()]
    converter = tf.lite.TFLiteConverter.from_concrete_functions(traces, tf.Module())
    converter.optimizations = [tf.lite.Optimize.DEFAULT]
    converter.representative_dataset = lambda: ([x[None].astype("float32")] for x in images)
    converter.target_spec.supported_ops = [tf.lite.OpsSet.TFLITE_BUILTINS_INT8]
    converter.inference_input_type = converter.inference_output_type = tf.int8
    return bytes(converter.convert())


def measure_preset(name: str, data: Dataset) -> Record:
    images, test = data.train.sample(CALIBRATION_IMAGES).images, data.test.sample(TEST_IMAGES)
    model, description = tracing.prepare_model(zoo.load_model(name), images, "int8")
    function = tracing.trace_model(model, description, 1, None)
    contents = {"coshkeras": quantize_model(litert.convert_function(function), images, "int8")}
    try:
        contents["tensorflow"] = quantize_with_tensorflow(function, images)
    except Exception as error:  # The converter's exception classes are not public.
        print(f"TensorFlow cannot quantize {name}: {str(error)[:200]}")
    result: Record = {"keras_accuracy": evaluate(model, test).accuracy, "images": len(test)}
    for quantizer, content in contents.items():
        with tempfile.TemporaryDirectory() as directory:
            (path := Path(directory, "model.tflite")).write_bytes(content)
            exported = Exported(litert.load_model(path)[0], description)
        result[quantizer] = {"bytes": len(content), "accuracy": evaluate(exported, test).accuracy}
    return result | {"footprint": estimate_footprint(contents["coshkeras"])._asdict()}


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.exports_quantizer")
    parser.add_argument("cifar10", help="a CIFAR-10 source with training and test splits")
    sources = {"cifar10": parser.parse_args().cifar10, "fashion_mnist": "sample"}
    results = {}
    for preset in zoo.list_presets():
        if preset.name in sources:
            results[preset.full_name] = measure_preset(
                preset.full_name, load_dataset(sources[preset.name])
            )
            print(preset.full_name, results[preset.full_name], flush=True)
    save_record(
        "exports-quantizer", "python -m benchmarks.exports_quantizer CIFAR10", presets=results
    )


if __name__ == "__main__":
    main()
