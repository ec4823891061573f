"""The export formats: detecting a file's format, and opening it in its runtime."""

from pathlib import Path

from coshkeras.export.formats import litert, onnx, saved_model
from coshkeras.export.metadata import Files, Runner
from coshkeras.utils.io import PathLike

_MODULES = {"litert": litert, "micro": litert, "onnx": onnx, "saved_model": saved_model}
FORMATS = tuple(_MODULES)


def detect_format(path: Path) -> str | None:
    """Return the format of `path`, or `None`. A TFLite Micro file is detected as "litert"."""
    if not path.is_file():
        return "saved_model" if (path / "saved_model.pb").is_file() else None
    with path.open("rb") as file:
        header = file.read(8)
    if header[4:] == b"TFL3" or path.suffix == ".tflite":
        return "litert"
    return "onnx" if header[:1] == b"\x08" or path.suffix == ".onnx" else None


def is_exported(path: PathLike) -> bool:
    """Return whether `path` is a LiteRT file, an ONNX file or a SavedModel."""
    return detect_format(Path(path)) is not None


def load_runner(path: Path, format: str, output_index: int = 0) -> tuple[Runner, Files]:
    """Return a function from the file's input to one of its outputs, and its embedded files."""
    run, files = _MODULES[format].load_model(path, output_index)
    return run, files
