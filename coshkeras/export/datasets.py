"""Choosing the images on which an export is calibrated and verified."""

from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import keras
import numpy as np

from coshkeras.data import SAMPLE, DataError, load_dataset, load_dataset_for
from coshkeras.data.splits.provenance import DataProvenance
from coshkeras.export.tracing import has_class_outputs
from coshkeras.inference.predictor import as_predictor
from coshkeras.runs.directory import METRICS_FILE
from coshkeras.utils.outputs import read_json_object
from coshkeras.zoo.metadata import get_metadata
from coshkeras.zoo.transfer import get_image_shape, to_functional

_PRESETS_IN_TFDS = "mnist", "cifar10"


class ExportImages(NamedTuple):
    """The image arguments of `export`, and which images are checked: test, training or random."""

    calibration_images: np.ndarray | None = None
    check_images: np.ndarray | None = None
    check_labels: np.ndarray | None = None
    check_split: str = "random"


def load_export_images(
    model: keras.Model, model_source: str, data_source: str | None, is_quantized: bool
) -> ExportImages:
    """Load `data_source`, or else the data that trained `model`, if that can be found.

    Args:
        model: The model to export.
        model_source: The preset name, file or run directory that it was loaded from.
        data_source: A source for `load_dataset`, or `None`.
        is_quantized: Whether the export needs calibration images.
    """
    source = data_source or _find_training_source(model, model_source, may_download=is_quantized)
    try:
        return _load_images(model, source) if source else ExportImages()
    except DataError as error:
        if data_source:
            raise
        if not is_quantized:  # A float file can be verified on random images.
            return ExportImages()
        raise DataError(f"{error} Pass the model's training images with --data.") from error


def _find_training_source(model: keras.Model, model_source: str, may_download: bool) -> str | None:
    path, metadata = Path(model_source), get_metadata(model)
    if metadata.provenance and path.exists():
        record = read_json_object((path if path.is_dir() else path.parent) / METRICS_FILE)
        if record.get("source") and record["data"]["test"] == metadata.provenance.test:
            return str(record["source"])
    if metadata.class_names == load_dataset(SAMPLE).class_names:
        return SAMPLE
    preset_name = model_source.partition(":")[2]
    return preset_name if may_download and preset_name in _PRESETS_IN_TFDS else None


def _load_images(model: keras.Model, source: str) -> ExportImages:
    """Calibrate on the training split, and check on the images that `evaluate` scores."""
    metadata = get_metadata(model)
    provenance, value_range = metadata.provenance, metadata.preprocessing.value_range
    # Without the lists of images, loading also succeeds if every image trained the model.
    unlisted = provenance and replace(provenance, seen="", held_out="")
    data = load_dataset_for(
        source, get_image_shape(model), trained_on=unlisted, value_range=value_range
    )
    provenance = provenance or DataProvenance()
    train = data.test if data.train.fingerprint() == provenance.test else data.train  # If swapped.
    is_held_out = provenance.was_held_out(train.digests)
    calibration_images = train.images if is_held_out.all() else train.images[~is_held_out]

    model = to_functional(model, data.input_shape)
    if not has_class_outputs(model):
        return ExportImages(calibration_images, data.test.images, None, "test")
    predictor = as_predictor(model)
    if metadata.class_names is None:
        predictor.infer_value_range()
        return ExportImages(
            predictor.prepare_images(calibration_images),
            predictor.prepare_images(data.test.images),
            predictor.map_labels(data.test, data.class_names),
            "test",
        )
    test, _ = predictor.load_test_split(source, unknown=True)
    is_seen = provenance.was_seen(test.digests) & ~provenance.was_held_out(test.digests)
    split_name = "training" if is_seen.all() else "test"
    is_known = test.labels < len(predictor.class_names)
    if not is_known.any():
        return ExportImages(calibration_images, test.images, None, split_name)
    return ExportImages(
        calibration_images, test.images[is_known], test.labels[is_known], split_name
    )
