"""TensorFlow's SavedModel: a directory with the endpoint `serve`, and the files as its assets."""

from pathlib import Path
from typing import Any

from coshkeras.export.metadata import DESCRIPTION_FILE, EMBEDDED_FILES, Files, Runner

_OWN_PATHS = (
    *("saved_model.pb", "fingerprint.pb", "variables", "variables/variables.*", "assets"),
    *(f"assets/{name}" for name in EMBEDDED_FILES),
)


def write_model(function: Any, path: Path, files: Files, model: Any) -> None:
    """Write `function`, which reads the weights of the Keras `model`."""
    import keras

    archive = keras.export.ExportArchive()
    archive.track(model)
    archive.add_endpoint("serve", function, function.input_signature)
    archive.write_out(str(path), verbose=False)
    (path / "assets").mkdir(exist_ok=True)
    for name, text in files.items():
        (path / "assets" / name).write_bytes(text.encode())


def load_model(path: Path, output_index: int = 0) -> tuple[Runner, Files]:
    import tensorflow as tf

    loaded = tf.saved_model.load(str(path))
    assets = [path / "assets" / name for name in EMBEDDED_FILES]

    def run_batch(inputs: Any) -> Any:
        with tf.device("/CPU:0"):  # A GPU would multiply in TF32.
            return tf.nest.flatten(loaded.serve(inputs))[output_index].numpy()

    return run_batch, {file.name: file.read_bytes().decode() for file in assets if file.is_file()}


def find_foreign_path(directory: Path) -> Path | None:
    """Return a path in `directory` that `write_model` did not create, or `None`."""
    own_paths = _OWN_PATHS if (directory / "assets" / DESCRIPTION_FILE).is_file() else ()
    paths = directory.rglob("*")
    return next(
        (x for x in paths if not any(map(x.relative_to(directory).full_match, own_paths))), None
    )
