"""LiteRT: a `.tflite` file, with the embedded files in a zip archive appended to it."""

import re
import zipfile
from pathlib import Path
from typing import Any

import numpy as np
from ai_edge_litert.interpreter import Interpreter

from coshkeras.export.flatbuffer import fold_constants
from coshkeras.export.metadata import METADATA_FILE, Files, Runner
from coshkeras.utils.io import summarize_error


def convert_function(function: Any) -> bytes:
    """Convert a `tf.function` to a float flatbuffer that has built-in ops only."""
    import tensorflow as tf

    traces = [function.get_concrete_function()]
    converter = tf.lite.TFLiteConverter.from_concrete_functions(traces, tf.Module())
    try:
        content = bytes(converter.convert())
    except Exception as error:  # The converter's exception class is not public.
        match = re.search(r"TF Select ops: (.*)", str(error))
        cause = (
            f"it has no {match[1]}" if match else summarize_error(error).rpartition("error: ")[2]
        )
        raise ValueError(f"LiteRT cannot run `model`: {cause}") from error
    return fold_constants(content)


def write_model(content: bytes, path: Path, files: Files) -> None:
    path.write_bytes(content)
    with zipfile.ZipFile(path, "a") as archive:
        for name, text in files.items():
            # LiteRT's tools read only uncompressed entries, but do not need the largest one.
            compression = zipfile.ZIP_DEFLATED if name == METADATA_FILE else zipfile.ZIP_STORED
            # A ZipInfo has a fixed date, which makes the file reproducible.
            archive.writestr(zipfile.ZipInfo(name), text, compression)


def read_embedded_files(path: Path) -> Files:
    if not zipfile.is_zipfile(path):
        return {}
    with zipfile.ZipFile(path) as archive:
        return {name: archive.read(name).decode() for name in archive.namelist()}


def load_model(path: Path, output_index: int = 0) -> tuple[Runner, Files]:
    interpreter = Interpreter(model_content=path.read_bytes())
    (input_details,) = interpreter.get_input_details()
    output_details = interpreter.get_output_details()[output_index]
    interpreter.allocate_tensors()
    allocated_shape = tuple(input_details["shape"])

    def run_batch(inputs: np.ndarray) -> np.ndarray:
        nonlocal allocated_shape
        if len(inputs) > 1 and input_details["shape_signature"][0] == 1:
            return np.concatenate([run_batch(image[None]) for image in inputs])
        if allocated_shape != inputs.shape:
            interpreter.resize_tensor_input(input_details["index"], inputs.shape)
            interpreter.allocate_tensors()
            allocated_shape = inputs.shape
        interpreter.set_tensor(input_details["index"], inputs)
        interpreter.invoke()
        return dequantize_outputs(interpreter.get_tensor(output_details["index"]), output_details)

    return run_batch, read_embedded_files(path)


def dequantize_outputs(outputs: np.ndarray, details: dict[str, Any]) -> np.ndarray:
    """Convert a tensor to float, given the interpreter's `details` of it."""
    if outputs.dtype.kind == "f":
        return outputs
    parameters = details["quantization_parameters"]
    zero_point = parameters["zero_points"][0].astype("float32")
    return np.asarray((outputs - zero_point) * parameters["scales"][0])
