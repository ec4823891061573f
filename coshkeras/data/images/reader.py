"""Conversion of image files and arrays to one array with a common size and channel count."""

import logging
import os
import warnings
import zlib
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, replace
from itertools import batched
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np
from PIL import UnidentifiedImageError

from coshkeras.data import format1, format2
from coshkeras.data.errors import DataArgumentError, DataError
from coshkeras.data.images import decode, resize
from coshkeras.data.images.pixel_scale import COUNTS_PER_LEVEL, PixelScale, PixelType
from coshkeras.data.images.resize import Planes, Size, check_size
from coshkeras.data.splits.provenance import DataProvenance, TrainedOn
from coshkeras.data.storage import MAX_IMAGE_SIDE, allocate_array, build_in_chunks, iterate_chunks
from coshkeras.utils.io import FORMAT_VERSION, summarize_error
from coshkeras.utils.validation import check_choice
from coshkeras.utils.value_range import ValueRange

MAX_DEFAULT_PIXELS = 64 * 64
_FILES_PER_TASK = 16
_MAX_THREADS = 8


def read_images(
    files: Sequence[Any],
    *,
    size: int | Size | None = None,
    channels: int | None = None,
    format: int = FORMAT_VERSION,
    trained_on: TrainedOn = None,
    value_range: ValueRange | None = None,
) -> np.ndarray:
    """Decode image files to an array of shape (N, height, width, channels).

    Args:
        files: Paths or open binary files.
        size: The size to stretch each image to. Defaults to their median size, downscaled to at
            most 4,096 pixels (64x64).
        channels: 1 or 3. Defaults to 1 if every pixel is gray.
        format: The data format, if there is no `trained_on`. See `data_format`.
        trained_on: A model's `trained_on`, to decode in its data format and its pixel scale.
        value_range: The values for black and white, if `trained_on` records no pixel scale.

    Returns:
        By default, values from 0 to 255, as uint8, or as float32 if any file has more than
        8 bits. If every file is floating-point, the values are as stored.

    Raises:
        DataError: If any file cannot be decoded. The message lists all such files.
    """
    reader = ImageReader(check_size(size), channels, format)
    return reader.match_model(trained_on, value_range).read_files(files).images


class DecodedFiles(NamedTuple):
    """Resized images, with their median source size and a size-independent checksum of each."""

    images: np.ndarray
    source_size: Size
    keys: np.ndarray
    pixel_scale: PixelScale | None


@dataclass(frozen=True)
class ImageReader:
    """Converts images to a size, channel count and pixel scale. `None` infers one from them."""

    size: Size | None = None
    channels: int | None = None
    format: int = FORMAT_VERSION
    pixel_scale: PixelScale | None = None

    def __post_init__(self) -> None:
        check_choice("format", self.format, range(1, FORMAT_VERSION + 1))

    def match_model(self, trained_on: TrainedOn, value_range: ValueRange | None) -> ImageReader:
        """Return a reader with a model's data format and pixel scale. See `read_images`."""
        provenance = DataProvenance.from_dict(trained_on) or DataProvenance(format=self.format)
        pixel_scale = provenance.pixel_scale
        if not pixel_scale and value_range and provenance.format > 2:
            pixel_scale = PixelScale.from_value_range(value_range)
        return replace(self, format=provenance.format, pixel_scale=pixel_scale)

    def convert_arrays(self, images: np.ndarray) -> np.ndarray:
        if not (scale := self.pixel_scale):
            return self._resize_arrays(images)
        source_range = scale.get_array_range(images)
        if images.dtype == "uint8":  # Resized as uint8, as 8-bit files are.
            return scale.convert_images(self._resize_arrays(images), source_range)
        return self._resize_arrays(scale.convert_images(images, source_range))

    def _resize_arrays(self, images: np.ndarray) -> np.ndarray:
        _, height, width, source_channels = images.shape
        size, channels = self.size or (height, width), self.channels or source_channels
        if (*size, channels) == images.shape[1:]:
            return images
        if channels != source_channels and {channels, source_channels} != {1, 3}:
            requirement = f"cannot be converted from the images' {source_channels} channels"
            raise DataArgumentError("channels", requirement, channels)
        return self._resizer.resize_arrays(images, size, channels)

    def read_files(self, files: Sequence[Any], names: Sequence[Any] | None = None) -> DecodedFiles:
        """Decode `files` in parallel. Errors identify each file by its entry in `names`."""
        check_choice("channels", self.channels, (None, 1, 3))
        if not len(files):
            raise DataArgumentError("files", "must contain at least one image file", files)
        errors: dict[int, str] = {}
        headers: dict[int, tuple[Size, bool, PixelType]] = {}

        def decode_batch(indices: Sequence[int]) -> None:
            for index in indices:
                with _record_error(errors, index), self._open_image(files[index], size) as image:
                    planes = image.decode()
                    keys[index] = _compute_checksum(planes)
                    if image.pixel_type == "uint16" and self._keeps_counts:
                        # Restored before resizing, to match an array of these counts exactly.
                        planes = resize.split_planes(
                            np.rint(resize.merge_planes(planes) * COUNTS_PER_LEVEL)
                        )
                    images[index] = self._resizer.resize_planes(planes, size, self.channels == 1)

        thread_count = min(os.cpu_count() or 1, _MAX_THREADS)
        with _suppress_library_warnings(), ThreadPoolExecutor(thread_count) as pool:
            for index, file in enumerate(files):
                with _record_error(errors, index), self._open_image(file, None) as image:
                    headers[index] = image.size, image.is_high_bit_depth, image.pixel_type
            if headers:  # Decoding continues after an error, to report all bad files at once.
                sizes, needs_floats, pixel_types = zip(*headers.values(), strict=True)
                size = self.size or compute_default_size(sizes, self.format)
                channels = 1 if self.channels == 1 and self.format > 1 else 3
                dtype = "float32" if any(needs_floats) else "uint8"
                images = allocate_array((len(files), *size, channels), dtype)
                keys = np.empty(len(files), "uint64")
                list(pool.map(decode_batch, batched(headers, _FILES_PER_TASK, strict=False)))
        if errors:
            raise DataError(_format_errors(errors, files if names is None else names))
        pixels, scale = self._apply_pixel_scale(self._reduce_channels(images), pixel_types)
        return DecodedFiles(pixels, _compute_median_size(sizes), keys, scale)

    @property
    def _resizer(self) -> ModuleType:
        return format1 if self.format == 1 else resize

    @property
    def _keeps_counts(self) -> bool:
        return bool(self.pixel_scale and self.pixel_scale.keeps_counts)

    def _apply_pixel_scale(
        self, images: np.ndarray, pixel_types: Sequence[PixelType]
    ) -> tuple[np.ndarray, PixelScale | None]:
        """Convert decoded files of any pixel types to one scale, and return that scale too."""
        if self.format < 3:
            return images, None
        if images.dtype == "uint8":
            scale = self.pixel_scale or PixelScale()
            return scale.convert_images(images, scale.get_array_range(images)), scale
        minima, maxima = images.min(axis=(1, 2, 3)), images.max(axis=(1, 2, 3))
        masks = {name: np.array(pixel_types) == name for name in set(pixel_types)}
        extrema = {name: (minima[mask].min(), maxima[mask].max()) for name, mask in masks.items()}
        scale = self.pixel_scale or PixelScale.from_files(extrema)
        for name, mask in masks.items():
            source_range = scale.get_file_range(name, extrema[name])
            if source_range != scale.value_range and not (name == "uint16" and self._keeps_counts):
                for row in np.flatnonzero(mask):
                    images[row] = scale.convert_pixels(images[row], source_range)
        return images, scale

    def _open_image(self, file: Any, size: Size | None) -> AbstractContextManager[decode.LazyImage]:
        if self.format == 1:
            return format1.open_lazy_image(file, size)
        return decode.open_lazy_image(file, self.format)

    def _reduce_channels(self, images: np.ndarray) -> np.ndarray:
        """Keep one channel if `channels` is 1, or if it is `None` and every pixel is gray."""
        has_color = (np.diff(images[chunk]).any() for chunk in iterate_chunks(images))
        if self.channels == images.shape[3] or (self.channels is None and any(has_color)):
            return images
        if self.format == 1:
            return format1.resize_arrays(images, images.shape[1:3], 1)
        return build_in_chunks(len(images), lambda chunk: images[chunk, ..., :1])


def compute_default_size(
    sizes: Sequence[Size], format: int = FORMAT_VERSION, max_pixels: int = MAX_DEFAULT_PIXELS
) -> Size:
    """Return the median of `sizes`, downscaled to at most `max_pixels`."""
    height, width = _compute_median_size(sizes)
    if format < 3:
        return format2.fit_default_size(height, width)
    scale = min(1, (max_pixels / (height * width)) ** 0.5)
    shorter = max(1, round(min(height, width) * scale))
    longer = min(round(max(height, width) * scale), max_pixels // shorter, MAX_IMAGE_SIDE)
    return (shorter, longer) if height <= width else (longer, shorter)


def _compute_median_size(sizes: Sequence[Size]) -> Size:
    return tuple(np.sort(sizes, axis=0)[(len(sizes) - 1) // 2].tolist())


def _compute_checksum(planes: Planes) -> int:
    checksum = 0
    for plane in planes:  # A gray image has the same checksum in modes "L" and "RGB".
        checksum = zlib.crc32(
            (plane.convert("L") if plane.mode == "RGB" else plane).tobytes(), checksum
        )
    return checksum


@contextmanager
def _suppress_library_warnings() -> Iterator[None]:
    """Suppress the decoders' messages about metadata and image size, which name no file."""
    loggers = [logging.getLogger(name) for name in ("tifffile", "imagecodecs")]
    levels = [logger.level for logger in loggers]
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", module="PIL")
        try:
            for logger in loggers:
                logger.setLevel(logging.CRITICAL)
            yield
        finally:
            for logger, level in zip(loggers, levels, strict=True):
                logger.setLevel(level)


@contextmanager
def _record_error(errors: dict[int, str], index: int) -> Iterator[None]:
    try:
        yield
    except UnidentifiedImageError:
        errors[index] = "it is corrupt, or not in a supported format"
    except ImportError:
        raise
    except Exception as error:
        errors[index] = summarize_error(error).rstrip(".")


def _format_errors(errors: dict[int, str], names: Sequence[Any]) -> str:
    lines = [f"{names[index]}: {errors[index]}" for index in sorted(errors)]
    if len(lines) == 1:
        return f"Cannot read the image {lines[0]}. Remove it, or save it again as PNG or JPEG."
    heading = f"Cannot read {len(lines):,} images. Remove them, or save them again as PNG or JPEG."
    return "\n  ".join([heading, *lines])
