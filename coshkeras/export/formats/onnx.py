"""ONNX: the input is `images`, the output is `scores`, and the files are metadata properties."""

from pathlib import Path
from typing import Any

from coshkeras.export.metadata import OUTPUT_NAMES, Files, Runner
from coshkeras.utils.imports import import_optional


def write_model(function: Any, path: Path, files: Files) -> None:
    import tensorflow as tf

    onnx, tf2onnx = import_optional("onnx", "onnx"), import_optional("tf2onnx", "onnx")

    def name_outputs(images: Any) -> dict[str, Any]:
        return dict(zip(OUTPUT_NAMES, tf.nest.flatten(function(images)), strict=False))

    traced = tf.function(name_outputs, autograph=False)
    proto, _ = tf2onnx.convert.from_function(traced, function.input_signature)
    proto.graph.output.sort(key=lambda output: OUTPUT_NAMES.index(output.name))
    for endpoint in (*proto.graph.input, *proto.graph.output):
        endpoint.type.tensor_type.shape.dim[0].dim_param = "batch"
    onnx.helper.set_model_props(proto, dict(files))
    path.write_bytes(proto.SerializeToString())


def load_model(path: Path, output_index: int = 0) -> tuple[Runner, Files]:
    session = import_optional("onnxruntime", "onnx").InferenceSession(str(path))
    input_name = session.get_inputs()[0].name
    files = session.get_modelmeta().custom_metadata_map
    return lambda inputs: session.run(None, {input_name: inputs})[output_index], files
