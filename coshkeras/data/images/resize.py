"""Resizing with Pillow's bicubic filter, shared by image files and arrays."""

import numpy as np
from PIL import Image

from coshkeras.data.errors import DataError
from coshkeras.data.storage import MAX_IMAGE_SIDE, allocate_array
from coshkeras.utils.validation import check_integers
from coshkeras.utils.value_range import infer_max_value

FILTER = Image.Resampling.BICUBIC
LUMA = np.array([0.299, 0.587, 0.114], dtype="float32")

Size = tuple[int, ...]
# One image: a single Pillow image of mode "L" or "RGB", or one of mode "L" or "F" per channel.
Planes = list[Image.Image]


def check_size(size: int | Size | None) -> Size | None:
    lengths = None if size is None else check_integers("image_size", size, 2)
    if lengths and max(lengths) > MAX_IMAGE_SIDE:
        raise DataError(
            f"An image's height and width must be at most {MAX_IMAGE_SIDE}. "
            f"Received: image_size={lengths}"
        )
    return lengths


def split_planes(pixels: np.ndarray) -> Planes:
    """Convert a (height, width, channels) array to planes. Any dtype but uint8 becomes float32."""
    if pixels.dtype != "uint8":
        pixels = pixels.astype("float32", copy=False)
    elif pixels.shape[2] == 3:
        return [Image.fromarray(pixels)]
    return [Image.fromarray(pixels[..., channel]) for channel in range(pixels.shape[2])]


def merge_planes(planes: Planes) -> np.ndarray:
    return np.dstack([np.asarray(plane) for plane in planes])


def resize_planes(planes: Planes, size: Size, grayscale: bool = False) -> np.ndarray:
    """Return a (height, width, channels) array. Conversion to `grayscale` precedes resizing."""
    if planes[0].mode == "F":
        return _resize_floats(merge_planes(planes), size, grayscale)
    if grayscale and planes[0].mode == "RGB":
        planes = [planes[0].convert("L")]
    return merge_planes([plane.resize((size[1], size[0]), FILTER) for plane in planes])


def _resize_floats(pixels: np.ndarray, size: Size, grayscale: bool) -> np.ndarray:
    """Resize, and clip the filter's overshoot to the image's range, as Pillow does for uint8."""
    minimum, maximum = min(pixels.min(), 0), pixels.max()
    maximum = max(float(infer_max_value(maximum)), maximum)
    if grayscale and pixels.shape[2] == 3:
        pixels = compute_luminance(pixels)
    planes = [plane.resize((size[1], size[0]), FILTER) for plane in split_planes(pixels)]
    return merge_planes(planes).clip(minimum, maximum)


def compute_luminance(pixels: np.ndarray) -> np.ndarray:
    # A matrix product would round differently on different machines.
    return (pixels * LUMA).sum(-1, keepdims=True)


def resize_arrays(images: np.ndarray, size: Size, channels: int) -> np.ndarray:
    """Convert (N, height, width, channels) `images` to `size` and `channels`, one at a time."""
    dtype = "uint8" if images.dtype == "uint8" else "float32"
    result = allocate_array((len(images), *size, channels), dtype)
    for index, pixels in enumerate(images):
        result[index] = resize_planes(split_planes(pixels), size, grayscale=channels == 1)
    return result
