"""Decoding of image files at their full bit depth, with EXIF orientation applied.

Pillow decodes most files. It truncates 16-bit colour to 8 bits and misreads scientific TIFFs, so
tifffile, imagecodecs and netpbmfile decode those.
"""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from functools import cache, partial
from typing import Any, BinaryIO, NamedTuple

import numpy as np
from PIL import ExifTags, Image, UnidentifiedImageError

from coshkeras.data.images.pixel_scale import PixelType
from coshkeras.data.images.resize import Planes, Size, split_planes
from coshkeras.utils.imports import import_optional

MAX_PIXELS = 178_956_970  # Pillow's own limit.
_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "TIFF", "WEBP", "PPM", "AVIF", "JPEG2000")
_HEIF_SIGNATURE = b"ftyp"
_TIFF_SIGNATURES = (b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
_PNG_DEPTH_OFFSET = 24
_JPEG2000_SIGNATURE = b"\xff\x4f\xff\x51"  # The codestream's SOC and SIZ markers.
_JPEG2000_DEPTH_OFFSET = 42
_ASSOCIATED_ALPHA = 1  # In the TIFF tag ExtraSamples, where 0 is a sample that is not alpha.
_WHITE_THRESHOLD = 0.875 * 255
_EXIF_TRANSPOSES = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


class LazyImage(NamedTuple):
    """An open image file whose header has been read.

    Attributes:
        size: The height and width after EXIF orientation.
        is_high_bit_depth: Whether `decode` returns float32 planes instead of uint8.
        pixel_type: How the decoded values are scaled.
        decode: Decodes the pixels.
    """

    size: Size
    is_high_bit_depth: bool
    pixel_type: PixelType
    decode: Callable[[], Planes]


@contextmanager
def open_lazy_image(file: Any, format: int) -> Iterator[LazyImage]:
    """Read the header of `file`: a path, a binary stream, or an array of decoded pixels."""
    if isinstance(file, np.ndarray):
        is_float = file.dtype != "uint8"
        pixel_type: PixelType = "float" if is_float else "normalized"
        yield LazyImage(
            file.shape[:2], is_float, pixel_type, lambda: split_planes(check_finite(file))
        )
        return
    with open_stream(file) as stream:
        header = stream.read(_PNG_DEPTH_OFFSET + 1)
        stream.seek(0)
        if not header:
            raise ValueError("it is empty")
        if header.startswith(_TIFF_SIGNATURES) and (tiff := _open_scientific_tiff(stream, format)):
            yield tiff
            return
        with open_image(stream) as image:
            if decoder := _get_high_bit_depth_decoder(image, stream, header, format):
                decode_values, max_value = decoder
                pixel_type = (
                    "float" if image.mode == "F" else "normalized" if max_value else "uint16"
                )
                yield wrap_pillow_image(
                    image,
                    True,
                    lambda: _flatten_array(_scale_to_255(decode_values(), max_value)),
                    pixel_type,
                )
            else:
                yield wrap_pillow_image(image, False, lambda: [_flatten_image(image)])


@contextmanager
def open_stream(file: Any) -> Iterator[BinaryIO]:
    # Given a path, Pillow memory-maps a grayscale TIFF and then rotates it incorrectly.
    with nullcontext(file) if hasattr(file, "read") else open(file, "rb") as stream:
        stream.seek(0)
        yield stream


def open_image(stream: BinaryIO) -> Image.Image:
    try:
        return Image.open(stream, formats=_FORMATS)
    except UnidentifiedImageError:
        stream.seek(0)
        if stream.read(8)[4:] != _HEIF_SIGNATURE:
            raise
    _register_heif()
    return Image.open(stream, formats=["HEIF"])


@cache
def _register_heif() -> None:
    """Register pillow-heif, which is optional because its wheels contain a GPL encoder."""
    import_optional("pillow_heif", "heic", "A HEIC photo").register_heif_opener()


def wrap_pillow_image(
    image: Image.Image,
    is_high_bit_depth: bool,
    decode: Callable[[], Planes],
    pixel_type: PixelType = "normalized",
) -> LazyImage:
    """Create a `LazyImage` that applies the EXIF orientation of `image` after `decode`."""
    size = image.size if _get_orientation(image, is_decoded=False) > 4 else image.size[::-1]
    return LazyImage(
        size,
        is_high_bit_depth,
        pixel_type,
        lambda: _apply_orientation(decode(), _get_orientation(image, is_decoded=True)),
    )


def _get_orientation(image: Image.Image, is_decoded: bool) -> int:
    """Return the EXIF orientation, from 1 to 8. Corrupt EXIF data gives 1, the identity."""
    if image.format == "TIFF":  # Pillow applies a TIFF's orientation itself.
        return 1
    try:
        # The base class reads only the header, whereas the PNG override decodes the pixels.
        exif = image.getexif() if is_decoded else Image.Image.getexif(image)
        orientation = exif.get(ExifTags.Base.Orientation, 1)
        return int(orientation) if orientation in _EXIF_TRANSPOSES else 1
    except Exception:
        return 1


def _apply_orientation(planes: Planes, orientation: int) -> Planes:
    if orientation == 1:
        return planes
    return [plane.transpose(_EXIF_TRANSPOSES[orientation]) for plane in planes]


def is_high_bit_depth(image: Image.Image) -> bool:
    return image.mode.startswith(("I", "F"))


def check_finite(values: np.ndarray) -> np.ndarray:
    if not np.isfinite(values).all():
        raise ValueError("it has NaN or infinite pixels")
    return values


def composite_on_background(image: Image.Image, color: str) -> Image.Image:
    background = Image.new("RGBA", image.size, color)
    return Image.alpha_composite(background, image.convert("RGBA")).convert("RGB")


def _flatten_image(image: Image.Image) -> Image.Image:
    """Convert an 8-bit `image` to mode "L" or "RGB", compositing any transparency."""
    image.load()
    if image.has_transparency_data:
        rgba = np.asarray(image.convert("RGBA"))
        is_white = _is_foreground_white(rgba[..., :3], rgba[..., 3])
        return composite_on_background(image, "black" if is_white else "white")
    return image if image.mode in ("L", "RGB") else image.convert("RGB")


def _flatten_array(values: np.ndarray) -> Planes:
    """Convert grayscale or RGB `values` to planes, compositing a trailing alpha channel."""
    values = np.atleast_3d(values)
    if values.shape[2] in (2, 4):
        color, alpha = values[..., :-1], values[..., -1:] / 255
        background = 0 if _is_foreground_white(color, alpha[..., 0]) else 255
        values = background + alpha * (color - background)
    return split_planes(values)


def _is_foreground_white(color: np.ndarray, alpha: np.ndarray) -> bool:
    """Return whether every visible pixel is white, as in an icon for a dark theme."""
    is_visible = alpha > 0
    return bool(is_visible.any() and not (is_visible & (color.min(-1) < _WHITE_THRESHOLD)).any())


def _get_high_bit_depth_decoder(
    image: Image.Image, stream: BinaryIO, header: bytes, format: int
) -> tuple[Callable[[], np.ndarray], int | None] | None:
    """Return a decoder and the maximum value if the file states one, or `None` for 8 bits."""
    stream.seek(0)
    if image.format == "PNG" and header[_PNG_DEPTH_OFFSET] == 16:
        import imagecodecs

        return partial(imagecodecs.png_decode, stream.read()), None
    if image.format == "JPEG2000" and (format > 2 or image.mode in ("RGB", "RGBA", "LA")):
        import imagecodecs

        content = stream.read()  # Pillow does not expose the bit depth.
        depth_field = content[content.index(_JPEG2000_SIGNATURE) + _JPEG2000_DEPTH_OFFSET]
        is_signed, depth = depth_field >> 7, depth_field % 128 + 1
        if depth > 8:
            offset = is_signed << (depth - 1) if format > 2 else 0
            max_value = 2**depth - 1 if format > 2 and depth != 16 else None
            return lambda: imagecodecs.jpeg2k_decode(content).astype("int32") + offset, max_value
    if is_high_bit_depth(image):
        return partial(np.asarray, image), None
    if image.format == "PPM" and image.mode == "RGB":
        import netpbmfile

        if (ppm := netpbmfile.NetpbmFile(stream)).maxval > 255:
            return ppm.asarray, ppm.maxval if ppm.maxval < 65535 else None
    return None


def _scale_to_255(values: np.ndarray, max_value: int | None = None) -> np.ndarray:
    """Convert integers to float32, mapping `max_value` to 255. Floats keep their scale."""
    if values.dtype.kind == "f":
        return check_finite(values.astype("float32"))
    if values.dtype == "int8":
        return values.astype("float32") + 128
    if max_value is None:
        # 32-bit files mostly hold 16-bit counts, which the dtype's full range would make black.
        max_abs = max(int(values.max()), -int(values.min()))
        max_value = 256 ** max(math.ceil(max_abs.bit_length() / 8), min(values.itemsize, 2)) - 1
    return (values / (max_value / 255)).astype("float32")


def _open_scientific_tiff(stream: BinaryIO, format: int) -> LazyImage | None:
    """Open a TIFF with tifffile, or return `None` if Pillow reads it correctly."""
    import tifffile

    photometric = tifffile.PHOTOMETRIC
    tiff = tifffile.TiffFile(stream, name="image.tif", _multifile=False)
    if not tiff.series:
        raise ValueError("it contains no image")
    series = max(tiff.series, key=lambda series: series.keyframe.imagelength)  # Skips thumbnails.
    page: Any = series.keyframe
    size = page.imagelength, page.imagewidth
    axis_lengths = dict(zip(series.axes, series.shape, strict=True))
    paged_channels = axis_lengths.get("C", 1) if page.samplesperpixel == 1 else 1
    sample_count = sum(other.size for other in tiff.series if other.keyframe.shape == page.shape)
    if (image_count := sample_count // (page.size * paged_channels)) > 1:
        raise ValueError(f"it is a stack of {image_count} images, and each needs its own file")

    is_gray = page.photometric in (photometric.MINISBLACK, photometric.MINISWHITE)
    extra_samples = tuple(page.extrasamples)
    has_alpha = any(extra_samples)
    band_count = paged_channels * page.samplesperpixel - has_alpha
    channels = band_count if is_gray else 3
    # Format 2 dropped an RGB image's extra bands, and ignored that alpha may be premultiplied.
    has_extra_bands = format > 2 and page.photometric == photometric.RGB and band_count > 3
    is_premultiplied = format > 2 and _ASSOCIATED_ALPHA in extra_samples
    is_8_bit = page.bitspersample <= 8 and page.dtype.kind in "ub"
    # Pillow reads a fourth sample as alpha if the tag is missing, as some writers intend.
    needs_tifffile = (has_extra_bands and (extra_samples or band_count > 4)) or (
        is_gray and (channels > 1 or is_premultiplied)
    )
    if is_8_bit and page.index == 0 and not needs_tifffile:
        return None
    if not is_gray and page.photometric != photometric.RGB:
        if page.photometric == photometric.SEPARATED:  # CMYK uses its full range: 8 bits suffice.
            return None
        raise ValueError(f"its colour space is {page.bitspersample}-bit {page.photometric.name}")
    if page.dtype.kind == "c":
        raise ValueError(f"it contains {page.dtype} numbers")
    if channels > 3:
        raise ValueError(f"it has {channels} channels, and more than 3 need an .npz file")
    if math.prod(size) > MAX_PIXELS:
        raise ValueError(f"its size, {size}, exceeds the limit of {MAX_PIXELS:,} pixels")
    orientation = page.tags.valueof("Orientation", 1)
    orientation = int(orientation) if orientation in _EXIF_TRANSPOSES else 1
    needs_floats = page.dtype != "uint8" or has_alpha
    is_float = page.dtype.kind == "f"
    is_packed = page.bitspersample < 8 * page.dtype.itemsize
    has_counts = page.dtype.itemsize > 1 and not is_packed

    def decode_planes() -> Planes:
        spatial_axes = series.axes.index("Y"), series.axes.index("X")
        values = np.moveaxis(series.asarray(maxworkers=1), spatial_axes, (0, 1))
        values = values.reshape(*size, -1)
        if has_alpha and format > 2:  # Moves alpha to just after the colour channels.
            alpha_index = values.shape[2] - len(extra_samples) + np.flatnonzero(extra_samples)[0]
            bands = np.delete(values, alpha_index, axis=2)
            values = np.insert(bands, channels, values[..., alpha_index], axis=2)
        values, extra_bands = np.split(values, [channels + has_alpha], axis=2)
        if has_extra_bands and (extra_bands != extra_bands[0, 0]).any():  # Padding is constant.
            raise ValueError(f"it has {band_count} channels, and more than 3 need an .npz file")
        if needs_floats:
            values = _scale_to_255(values, 2**page.bitspersample - 1 if is_packed else None)
        if is_float and has_alpha and values[..., -1].max() <= 1:
            values = values * 255
        if is_premultiplied:
            color, alpha = values[..., :-1], values[..., -1:] / 255
            np.divide(color, alpha, out=color, where=alpha > 0)
        if page.photometric == photometric.MINISWHITE:
            max_value = 1 if is_float and values.max() <= 1 else max(255, values.max())
            values = np.dstack([max_value - values[..., :channels], values[..., channels:]])
        if channels == 2:  # Microscopy software displays two channels as red and green.
            values = np.insert(values, 2, 0, axis=2)
        return _apply_orientation(_flatten_array(values), orientation)

    pixel_type: PixelType = "float" if is_float else "uint16" if has_counts else "normalized"
    return LazyImage(
        size[::-1] if orientation > 4 else size, needs_floats, pixel_type, decode_planes
    )
