"""The steps of an export: validate the arguments, trace, write, verify, and only then commit."""

from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from coshkeras.data.errors import emit_warning
from coshkeras.export.flatbuffer import add_metadata, count_multiply_adds
from coshkeras.export.footprint import Footprint, estimate_footprint
from coshkeras.export.formats import (
    FORMATS,
    firmware,
    is_exported,
    litert,
    mediapipe,
    micro,
    onnx,
    saved_model,
)
from coshkeras.export.loading import load_exported
from coshkeras.export.metadata import DESCRIPTION_FILE, ExportMetadata, encode_files
from coshkeras.export.verification import ExportReport, verify_ood_scores, verify_outputs
from coshkeras.inference.out_of_distribution import OutOfDistributionDetector
from coshkeras.inference.predictor import as_predictor, validate_images
from coshkeras.utils.budget import Budget, MemoryUse
from coshkeras.utils.imports import import_optional
from coshkeras.utils.io import PathLike, write_atomically
from coshkeras.utils.validation import InvalidArgumentError, check_choice
from coshkeras.zoo.metadata import get_metadata

if TYPE_CHECKING:
    import keras

TARGETS = ("cpu", "ethos-u")
_MAX_CALIBRATION_IMAGES, _MAX_CHECK_IMAGES, _RANDOM_IMAGE_COUNT = 256, 1000, 15
# TFLite Micro's reference kernels are slow, so a large model is verified on fewer images.
_MAX_MICRO_MULTIPLY_ADDS, _MIN_MICRO_IMAGES = 3 * 10**10, 100


def export(
    model: "keras.Model",  # noqa: UP037  `inspect.signature` would look for the unimported name.
    path: PathLike,
    format: str = "litert",
    *,
    int8: bool = False,
    target: str = "cpu",
    calibration_images: np.ndarray | None = None,
    check_images: np.ndarray | None = None,
    check_labels: np.ndarray | None = None,
    unfamiliar: bool = False,
    overwrite: bool = False,
) -> ExportReport:
    """Write `model` for another runtime, run it there, and compare it with Keras.

    Args:
        model: Any Keras model with one image input and one output, on the TensorFlow backend.
        path: The file, or the directory for "saved_model". "micro" adds a .c and a .h beside it.
        format: "litert", "micro", "onnx" or "saved_model".
        int8: Quantize a LiteRT file to integer ops only, which take raw pixels. "micro" always is.
        target: What runs a "micro" file: "cpu", or "ethos-u" for a file that Vela will compile.
        calibration_images: Training images, on which the quantization ranges are calibrated.
        check_images: Held-out images to compare on. Defaults to `calibration_images`, or else to
            random images.
        check_labels: The class indices of `check_images`.
        unfamiliar: Add the out-of-distribution score, as a second output named `novelty`. It is
            above 1 for an image that is unlike the training images. A model of one class always
            has it.
        overwrite: Whether to replace an earlier export at `path`. No other file is ever replaced.

    Returns:
        The file's size, latency and agreement with Keras.

    Raises:
        ValueError: If a float file differs from Keras by more than 1e-4, or an integer file loses
            significantly more than 2 points of accuracy. Nothing is written then.
        FileExistsError: If an output path exists and may not be replaced.
    """
    from coshkeras.export import tracing  # This imports Keras, which running an export must not.

    path = Path(path)
    dtype = "int8" if format == "micro" else "uint8" if int8 else "float32"
    check_output_path(path, format, int8, overwrite, target)
    _check_requirements(format, dtype, calibration_images)
    has_one_class = len(get_metadata(model).class_names or ()) == 1
    detector = _get_detector(model, dtype) if unfamiliar or has_one_class else None
    image_count = 0 if check_images is None else len(check_images)
    if check_labels is not None and np.shape(check_labels) != (image_count,):
        raise ValueError(
            f"`check_labels` must have one class index for each of the {image_count:,} "
            f"`check_images`. Received: shape={np.shape(check_labels)}"
        )
    images = calibration_images if check_images is None else check_images
    samples = images if calibration_images is None else calibration_images
    if samples is not None:
        samples = _sample_evenly(validate_images(samples), _MAX_CALIBRATION_IMAGES)
    metadata = replace(get_metadata(model), detector=detector.get_config() if detector else None)
    model, description = tracing.prepare_model(model, samples, dtype)
    if images is None:
        shape = _RANDOM_IMAGE_COUNT, *description.shape
        images = np.random.default_rng(0).integers(256, size=shape, dtype="uint8")
    images = validate_images(images, description.shape)
    images = description.from_pixels(images) if images.dtype == "uint8" else images
    function = tracing.trace_model(model, description, 1 if format == "micro" else None, detector)
    files, max_images = encode_files(description, metadata), _MAX_CHECK_IMAGES

    with ExitStack() as pending_writes:
        temporary_path = pending_writes.enter_context(write_atomically(path))
        measurements: dict[str, Any] = {}
        if format == "saved_model":
            saved_model.write_model(function, temporary_path, files, model)
        elif format == "onnx":
            onnx.write_model(function, temporary_path, files)
        else:
            content = _convert_to_tflite(function, description, samples, target, model, detector)
            if format == "litert" and description.class_names and description.shape[2] == 3:
                payload = mediapipe.build_metadata(description, 2 if detector else 1)
                content = add_metadata(content, mediapipe.METADATA_NAME, payload)
            litert.write_model(content, temporary_path, files)
            measurements["multiply_adds"] = count_multiply_adds(content)
        exported = load_exported(temporary_path, format)
        if format == "micro":
            footprint = estimate_footprint(content)
            _check_budget(metadata.budget, footprint, has_detector=bool(detector))
            aspect_ratio = metadata.preprocessing.aspect_ratio
            sources = firmware.generate_sources(
                path, content, description, footprint, aspect_ratio, validate_images(samples)
            )
            for file, text in sources.items():
                pending_writes.enter_context(write_atomically(file)).write_text(text, "ascii")
            exported.run = micro.build_runner(content, footprint.arena_bytes)
            measurements |= footprint._asdict()
            image_budget = _MAX_MICRO_MULTIPLY_ADDS // max(measurements["multiply_adds"], 1)
            max_images = min(max_images, max(image_budget, _MIN_MICRO_IMAGES))

        written = filter(Path.is_file, (temporary_path, *temporary_path.rglob("*")))
        measurements["size_bytes"] = sum(file.stat().st_size for file in written)
        images = _sample_evenly(images, max_images)
        labels = (
            None if check_labels is None else _sample_evenly(np.asarray(check_labels), max_images)
        )
        if detector:
            inputs, predictor = _sample_evenly(images, _RANDOM_IMAGE_COUNT), as_predictor(model)
            predictor.detector = detector
            scores: Any = [x.compute_ood_scores(inputs) for x in (exported, predictor)]
            verify_ood_scores(scores[0], scores[1], description.is_quantized)
        expected = tracing.compute_keras_outputs(model, description, images)
        return verify_outputs(exported, images, labels, expected, **measurements)


def _check_budget(budget: Budget | None, footprint: Footprint, has_detector: bool) -> None:
    """Refuse a file that exceeds `budget`. A budget does not cover a detector, so that warns."""
    use = MemoryUse(footprint.flash_bytes, footprint.arena_bytes)
    if budget and not budget.allows_use(use):
        message = (
            f"The export needs {use.format_options()}, which exceeds the budget that the model was "
            f"trained for. Received: {budget}"
        )
        if not has_detector:
            raise ValueError(message)
        emit_warning(f"{message}. Without `unfamiliar` (--unfamiliar), it fits.")


def _check_requirements(format: str, dtype: str, calibration_images: np.ndarray | None) -> None:
    if dtype != "float32" and calibration_images is None:
        raise ValueError(
            "An integer file must be calibrated on images like the model's training images. Pass "
            "them as `calibration_images`, or with --data. Received: calibration_images=None"
        )
    if format == "onnx":
        import_optional("onnxruntime", "onnx")
    if format == "micro":
        micro.import_runtime()


def check_output_path(
    path: Path, format: str, int8: bool, overwrite: bool, target: str = "cpu"
) -> None:
    """Check the arguments of `export` that do not depend on the model."""
    check_choice("format", format, FORMATS)
    if check_choice("target", target, TARGETS) != "cpu" and format != "micro":
        raise InvalidArgumentError("format", f"must be micro for the target {target}", format)
    if int8 and format not in ("litert", "micro"):
        raise InvalidArgumentError("format", "must be litert or micro for an int8 file", format)
    if format == "micro" and path.suffix != ".tflite":
        raise ValueError(f"The output path of a micro file must end in .tflite. Received: {path}")
    source_paths = map(path.with_suffix, firmware.SOURCE_SUFFIXES if format == "micro" else ())
    existing = [file for file in (path, *source_paths) if file.exists(follow_symlinks=False)]
    if foreign_paths := [*filter(None, (_find_foreign_path(x, format) for x in existing))]:
        raise FileExistsError(
            f"The export cannot replace {', '.join(map(str, foreign_paths))}, even with "
            f"`overwrite=True` (--overwrite): that replaces only an earlier export. Choose another "
            "output path."
        )
    if existing and not overwrite:
        raise FileExistsError(
            f"The export would replace {', '.join(map(str, existing))}. Choose another output "
            "path, or pass `overwrite=True` (--overwrite)."
        )


def _find_foreign_path(target: Path, format: str) -> Path | None:
    """Return `target`, or a path in it, that an export in `format` may not replace, or `None`."""
    if format == "saved_model" or not target.is_file():
        is_replaceable = format == "saved_model" and target.is_dir()
        return saved_model.find_foreign_path(target) if is_replaceable else target
    content = target.read_bytes()
    is_export = is_exported(target) and DESCRIPTION_FILE.encode() in content
    is_source = content.startswith(firmware.SOURCE_BANNER.encode())
    return None if is_export or is_source or not content else target


def _get_detector(model: keras.Model, dtype: str) -> OutOfDistributionDetector:
    if (config := get_metadata(model).detector) is None:
        requirement = "needs a model from `train`, which has an out-of-distribution detector"
        raise InvalidArgumentError("unfamiliar", requirement, True)
    detector = OutOfDistributionDetector.from_config(config)
    if dtype == "float32" or not detector.has_statistics:
        return replace(detector, maps_only=None)
    if not detector.maps_only:
        requirement = (
            "needs a float file, or a model that this release trained and that has feature maps "
            "at two resolutions"
        )
        raise InvalidArgumentError("unfamiliar", requirement, True)
    return OutOfDistributionDetector.from_config(detector.maps_only)


def _sample_evenly(array: np.ndarray, max_count: int) -> np.ndarray:
    """Return up to `max_count` evenly spaced rows, since `array` may be sorted by class."""
    rows = np.linspace(0, len(array) - 1, min(max_count, len(array))).round().astype(int)
    return np.asarray(array[rows])


def _convert_to_tflite(
    function: Any,
    description: ExportMetadata,
    images: Any,
    target: str,
    model: keras.Model,
    detector: OutOfDistributionDetector | None,
) -> bytes:
    if not description.is_quantized:
        return litert.convert_function(function)
    # SciPy and Keras are slow to import.
    from coshkeras.export.quantization import quantize_model
    from coshkeras.export.quantization.novelty import NoveltyTarget
    from coshkeras.inference.keras_predictor import KerasPredictor

    images = validate_images(images, description.shape)
    # Resizing can overshoot slightly below zero.
    if not description.black and images.min() < -0.25 * images.max():
        raise ValueError(
            "An integer file takes raw pixels, so `calibration_images` must not be negative. Move "
            "any standardization into the model, or export it in float. "
            f"Received: min={images.min():.3g}"
        )
    pixels = description.to_pixels(images)
    novelty = None
    if detector:
        compute_features = KerasPredictor(model).create_feature_function(detector.layers)
        novelty = NoveltyTarget(detector, compute_features(description.from_pixels(pixels)))
    return quantize_model(
        litert.convert_function(function),
        pixels,
        description.dtype,
        for_npu=target == "ethos-u",
        novelty=novelty,
    )
