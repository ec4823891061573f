"""Conversion of a loaded data set to another size or pixel scale.

Converting loaded pixels would round twice, and a model's provenance would then not recognize the
source's images. So the source is read again wherever it still has the same images.
"""

from dataclasses import replace
from typing import Any

import numpy as np

from coshkeras.data.dataset import Dataset, Split
from coshkeras.data.errors import DataError
from coshkeras.data.images.pixel_scale import PixelScale
from coshkeras.data.images.reader import ImageReader
from coshkeras.data.images.resize import Size
from coshkeras.data.readers.source import has_image_files, read_source
from coshkeras.data.storage import build_in_chunks
from coshkeras.utils.io import PathLike

_COMPARED_IMAGE_COUNT = 4


def resize_dataset(data: Dataset, size: Size) -> Dataset:
    """Apply `resize_split` to every split. No image moves to another split."""
    splits: dict[str, Any] = {
        name: resize_split(split, data, size) for name, split in data.splits.items()
    }
    return replace(data, **splits)


def resize_split(split: Split, data: Dataset, size: Size) -> Split:
    """Return `split`, a subset of `data`, with the pixels that loading it at `size` gives."""
    if tuple(size) == split.images.shape[1:3]:
        return split
    reader = ImageReader(tuple(size), data.input_shape[2], data.format)
    source = data.origin.source
    was_resized = data.source_size != data.input_shape[:2] or (source and has_image_files(source))
    if not (was_resized and _matches_source(split, data)):
        return replace(split, images=reader.convert_arrays(split.images))
    images = reload_images(split, source, replace(reader, pixel_scale=data.origin.pixel_scale))
    if split.images.dtype == "float32":  # A subset of mixed files may have only 8-bit ones.
        images = images.astype("float32", copy=False)
    return replace(split, images=images)


def match_pixel_scale(data: Dataset, model_scale: PixelScale | None) -> Dataset:
    """Convert `data` to the units of a model's training images."""
    if not model_scale or data.format < 3:
        return data
    scale, source_range = model_scale.extend_to(data.pixel_scale)
    reader = ImageReader(data.input_shape[:2], data.input_shape[2], data.format, scale)
    splits: dict[str, Any] = {}
    for name, split in data.splits.items() if source_range != scale.value_range else ():
        if _matches_source(split, data):
            splits[name] = replace(split, images=reload_images(split, data.origin.source, reader))
        else:
            splits[name] = replace(split, images=scale.convert_images(split.images, source_range))
    return replace(data, **splits, origin=replace(data.origin, pixel_scale=scale))


def reload_images(split: Split, source: PathLike | None, reader: ImageReader) -> np.ndarray:
    """Read the images of `split` from `source` again, or convert them if it lacks their names."""
    if source is None or (names := split.names) is None:
        return reader.convert_arrays(split.images)
    if has_image_files(source):
        return reader.read_files(list(names)).images
    by_name: dict[str, np.ndarray] = {}
    for raw in read_source(source, reader).splits.values():
        by_name.update(zip(raw.names, raw.convert_images(reader), strict=True))
    if not by_name.keys() >= set(names):
        return reader.convert_arrays(split.images)
    return build_in_chunks(
        len(names), lambda chunk: np.stack([by_name[name] for name in names[chunk]])
    )


def _matches_source(split: Split, data: Dataset) -> bool:
    """Compare a few images with the source, since a caller may have edited either."""
    if data.origin.source is None or split.names is None:
        return False
    sample = split.take(np.linspace(0, len(split) - 1, _COMPARED_IMAGE_COUNT).astype(int))
    _, height, width, channels = split.images.shape
    reader = ImageReader((height, width), channels, data.format, data.origin.pixel_scale)
    try:
        return np.array_equal(reload_images(sample, data.origin.source, reader), sample.images)
    except DataError:  # The source has been moved or deleted.
        return False
