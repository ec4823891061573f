"""Image files as cameras, phones and laboratories save them."""

import io
import struct

import imagecodecs
import numpy as np
import pillow_heif
import pytest
import tifffile
from PIL import Image
from support import REFERENCE, run_python

from coshkeras.data import DataError, find_images, read_images

GRAY = np.random.default_rng(0).integers(256, size=(6, 9), dtype="uint8")
COLOR = np.random.default_rng(1).integers(256, size=(6, 9, 3), dtype="uint8")
RAMP = np.arange(256, dtype="uint8").reshape(8, 32)
RGB = np.dstack([RAMP, RAMP[::-1], RAMP[:, ::-1]])
RAMP16, RGB16 = RAMP.astype("uint16"), RGB.astype("uint16")
WHITE = np.full_like(RAMP, 255)


def rotate_with_exif(image):
    exif = Image.Exif()
    exif[274] = 6
    return image.transpose(Image.Transpose.ROTATE_90), {"exif": exif}


def convert_to_palette(image):
    """Convert with an exact palette, which Pillow's `quantize` does not promise."""
    pixels = np.asarray(image.convert("RGB")).reshape(-1, 3)
    colors, indices = np.unique(pixels, axis=0, return_inverse=True)
    indexed = Image.frombytes("P", image.size, indices.astype("uint8").tobytes())
    indexed.putpalette(colors.tobytes())
    return indexed, {}


ENCODINGS = {
    "rgb.png": lambda image: (image.convert("RGB"), {}),
    "rgba.PNG": lambda image: (image.convert("RGBA"), {}),
    "rgba.tif": lambda image: (image.convert("RGBA"), {"compression": "tiff_lzw"}),
    "palette.gif": convert_to_palette,
    "palette.tif": convert_to_palette,
    "cmyk.TIF": lambda image: (image.convert("CMYK"), {}),
    "an image.bmp": lambda image: (image, {}),
    "plain.ppm": lambda image: (image, {}),
    "lossless.jp2": lambda image: (image, {}),
    "lossless.webp": lambda image: (image, {"lossless": True}),
    "rotated.png": rotate_with_exif,
    "rotated.tiff": rotate_with_exif,
}


@pytest.mark.parametrize("name", ENCODINGS)
@pytest.mark.parametrize("pixels", [GRAY, COLOR], ids=["grey", "colour"])
def test_lossless_encodings_decode_to_the_same_pixels(tmp_path, name, pixels):
    image, options = ENCODINGS[name](Image.fromarray(pixels))
    image.save(tmp_path / name, **options)
    np.testing.assert_array_equal(read_images([tmp_path / name])[0], np.atleast_3d(pixels))


def encode_tiff(*pages, **options):
    stream = io.BytesIO()
    with tifffile.TiffWriter(stream, imagej=options.pop("imagej", False)) as writer:
        for page in pages:
            writer.write(page, **options)
    return stream.getvalue()


def encode_with_pillow(pixels, format, **options):
    stream = io.BytesIO()
    Image.fromarray(pixels).save(stream, format, **options)
    return stream.getvalue()


def move_channels_first(pixels):
    return np.moveaxis(pixels, 2, 0)


def encode_12_bit_jpeg2000(pixels):
    return imagecodecs.jpeg2k_encode(pixels, bitspersample=12)


AS_PAGES = {"imagej": True, "metadata": {"axes": "CYX"}}
SCIENTIFIC_FILES = {
    "16-bit grey PNG": (lambda: encode_with_pillow(RAMP16 * 257, "PNG"), RAMP),
    "16-bit grey TIFF": (lambda: encode_with_pillow(RAMP16 * 257, "TIFF"), RAMP),
    "16-bit PGM": (lambda: encode_with_pillow(RAMP16 * 257, "PPM"), RAMP),
    "8 bits in a 16-bit PNG": (lambda: imagecodecs.png_encode(RGB16), RGB / 257),
    "12 bits in a 16-bit TIFF": (
        lambda: encode_tiff(RGB16 * 16, compression="lzw"),
        RGB16 * 16 / 257,
    ),
    "8 bits in a 16-bit PPM": (
        lambda: b"P6 32 8 65535 " + RGB.astype(">u2").tobytes(),
        RGB / 257,
    ),
    "8 bits in a 16-bit JPEG 2000": (lambda: imagecodecs.jpeg2k_encode(RGB16), RGB / 257),
    "12-bit JPEG 2000": (lambda: encode_12_bit_jpeg2000(RGB16 * 16), RGB16 * 16 / 4095 * 255),
    "12-bit gray JPEG 2000": (
        lambda: encode_12_bit_jpeg2000(RAMP16 * 16),
        RAMP16 * 16 / 4095 * 255,
    ),
    "signed JPEG 2000": (
        lambda: encode_12_bit_jpeg2000(RAMP.astype("int16") * 16 - 2048),
        RAMP16 * 16 / 4095 * 255,
    ),
    "premultiplied 16-bit": (
        lambda: encode_tiff(np.dstack([RGB16 * 51, 51 * WHITE.astype("uint16")]), extrasamples=[1]),
        255 + 51 / 257 * (RGB - 255.0),
    ),
    "premultiplied gray": (
        lambda: encode_tiff(
            np.dstack([~WHITE + 10, ~WHITE + 51]), photometric="minisblack", extrasamples=[1]
        ),
        WHITE - 41,
    ),
    "a padding band": (lambda: encode_tiff(np.dstack([RGB, WHITE]), extrasamples=[0]), RGB),
    "alpha after padding": (
        lambda: encode_tiff(
            np.dstack([RGB, ~WHITE, WHITE]), photometric="rgb", extrasamples=[0, 2]
        ),
        RGB,
    ),
    "planar": (
        lambda: encode_tiff(
            move_channels_first(RGB16 * 257), photometric="rgb", planarconfig="separate"
        ),
        RGB,
    ),
    "big-endian": (lambda: encode_tiff((RAMP16 * 257).astype(">u2")), RAMP),
    "white is zero": (lambda: encode_tiff(~(RAMP16 * 257), photometric="miniswhite"), RAMP),
    "white is zero, in bytes": (lambda: encode_tiff(~RAMP, photometric="miniswhite"), RAMP),
    "int8": (lambda: encode_tiff((RAMP16 - 128).astype("int8")), RAMP),
    "int16": (lambda: encode_tiff(RAMP.astype("int16") - 100), (RAMP - 100.0) / 257),
    "uint32": (lambda: encode_tiff(RAMP.astype("uint32") * 0x01010101), RAMP),
    "16 bits in int32": (lambda: encode_tiff(RAMP.astype("int32") * 257), RAMP),
    "float16": (lambda: encode_tiff(RAMP.astype("float16")), RAMP),
    "float64": (lambda: encode_tiff(RGB / 255, photometric="rgb"), RGB / 255),
    "a page for each channel": (lambda: encode_tiff(move_channels_first(RGB), **AS_PAGES), RGB),
    "two channels": (
        lambda: encode_tiff(move_channels_first(RGB[..., :2]), **AS_PAGES),
        RGB * [1, 1, 0],
    ),
    "a thumbnail first": (lambda: encode_tiff(RAMP[::2, ::2], RAMP), RAMP),
    "16 bits rotated by EXIF": (
        lambda: encode_tiff(np.rot90(RAMP16 * 257), extratags=[(274, "H", 1, 6)]),
        RAMP,
    ),
    "white on transparent": (
        lambda: encode_with_pillow(np.dstack([WHITE] * 3 + [RAMP]), "PNG"),
        RAMP,
    ),
    "black on transparent": (lambda: encode_with_pillow(np.dstack([~WHITE, ~RAMP]), "PNG"), RAMP),
    "16-bit white on transparent": (
        lambda: imagecodecs.png_encode(np.dstack([WHITE, RAMP]).astype("uint16") * 257),
        RAMP,
    ),
    "16-bit black on transparent": (
        lambda: encode_tiff(np.dstack([~WHITE] * 3 + [~RAMP]).astype("uint16") * 257),
        RAMP,
    ),
    "wholly transparent": (lambda: encode_with_pillow(np.zeros((8, 32, 4), "uint8"), "PNG"), WHITE),
}


@pytest.mark.parametrize("case", SCIENTIFIC_FILES)
def test_full_bit_depth_is_preserved(case):
    encode, expected = SCIENTIFIC_FILES[case]
    (actual,) = read_images([io.BytesIO(encode())])
    np.testing.assert_allclose(actual, np.atleast_3d(expected), atol=1e-4)
    assert actual.max() <= 255  # A larger value would imply a 16-bit range.


def test_shared_cases_decode_to_the_ramp():
    directory = REFERENCE.parent / "cases"
    if not directory.is_dir():
        pytest.skip("the shared image files are absent; set COSHKERAS_SHARED")
    files = find_images(directory)
    ramp = np.asarray(Image.open(directory / "ramp.png"))
    assert len(files) > 1
    for file in files:
        (image,) = read_images([file], channels=3)
        channel_mask = [0, 1, 1] if "each_channel" in file.name else [1, 1, 1]
        expected = ramp[..., None] * channel_mask
        np.testing.assert_allclose(image * (255 / image.max()), expected, atol=1e-3, err_msg=file)


@pytest.mark.parametrize("name", ["photo.JPG", "photo.HEIC"])
def test_rotated_photo_is_oriented_and_downscaled(tmp_path, name):
    pillow_heif.register_heif_opener()
    photo = np.zeros((200, 300, 3), "uint8")
    photo[:100] = 255
    image, options = rotate_with_exif(Image.fromarray(photo))
    image.save(tmp_path / name, exif=options["exif"].tobytes(), quality=90)
    (actual,) = read_images([tmp_path / name], channels=1)
    assert actual.shape == (52, 78, 1)
    assert actual[:23].min() > 250 > 5 > actual[29:].max()


def test_only_heic_requires_its_extra(tmp_path):
    for name in ("photo.png", "photo.avif"):
        Image.new("RGB", (16, 16)).save(tmp_path / name)
    pillow_heif.from_pillow(Image.new("RGB", (16, 16))).save(tmp_path / "heic.jpg")
    script = """
import sys
sys.modules["pillow_heif"] = None
from coshkeras.data import read_images
print(len(read_images(["photo.png", "photo.avif"])))
read_images(["heic.jpg"])
"""
    result = run_python("-c", script, cwd=tmp_path, check=False)
    assert result.stdout == "2\n"
    assert result.stderr.endswith('Install its extra: pip install ".[heic]"\n')


def build_exif(*tags):
    """Return EXIF data with these (tag, type, count, value), valid or not."""
    entries = b"".join(struct.pack("<HHII", *tag) for tag in tags)
    return b"Exif\0\0II*\0" + struct.pack("<IH", 8, len(tags)) + entries + bytes(4)


@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP"])
@pytest.mark.parametrize(
    ("exif", "rotation_count"),
    [
        (b"Exif\0\0not a TIFF header", 0),
        (b"Exif\0\0II*\0\xff\xff", 0),
        (build_exif((274, 3, 1, 99)), 0),
        (build_exif((274, 2, 2, 65)), 0),
        (build_exif((274, 3, 1, 6), (282, 2, 2, 65), (34665, 4, 1, 9999)), -1),
    ],
)
def test_corrupt_exif_is_ignored(format, exif, rotation_count):
    (expected,) = read_images([io.BytesIO(encode_with_pillow(COLOR, format))])
    (actual,) = read_images([io.BytesIO(encode_with_pillow(COLOR, format, exif=exif))])
    np.testing.assert_array_equal(actual, np.rot90(expected, rotation_count))


UNREADABLE_FILES = {
    "empty.jpg": (lambda: b"", "it is empty"),
    "text.png": (lambda: b"<html>Not found</html>", "not in a supported format"),
    "cut.png": (lambda: encode_with_pillow(COLOR, "PNG")[:90], "truncated"),
    "cut.tif": (lambda: encode_tiff(RAMP16)[:-90], "failed to read"),
    "huge.pgm": (lambda: b"P5 20000 20000 255 ", "limit"),
    "nan.tif": (lambda: encode_tiff(np.full((4, 5), np.nan)), "NaN"),
    "complex.tif": (lambda: encode_tiff(RAMP * 1j), "complex"),
    "stack.tif": (lambda: encode_tiff(np.stack([RAMP] * 5)), "stack of 5 images"),
    "pages.tif": (lambda: encode_tiff(RAMP, RAMP, RAMP), "stack of 3 images"),
    "infrared.tif": (lambda: encode_tiff(np.dstack([RGB, RAMP]), extrasamples=[0]), "4 channels"),
    "spectral.tif": (
        lambda: encode_tiff(np.dstack([RGB16, RGB16]), photometric="rgb", extrasamples=[0, 0, 0]),
        "6 channels",
    ),
    "bands.tif": (lambda: encode_tiff(np.stack([RAMP] * 5), **AS_PAGES), "5 channels"),
}


def test_one_error_lists_every_unreadable_file(tmp_path):
    (tmp_path / "good.png").write_bytes(encode_with_pillow(GRAY, "PNG"))
    for name, (encode, _) in UNREADABLE_FILES.items():
        (tmp_path / name).write_bytes(encode())
    with pytest.raises(
        DataError, match=f"Cannot read {len(UNREADABLE_FILES)} images"
    ) as error_info:
        read_images(sorted(tmp_path.iterdir()))
    for name, (_, cause) in UNREADABLE_FILES.items():
        error_info.match(f"{name}: .*{cause}")
