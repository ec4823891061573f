"""Resizing gives the same pixels for files, for arrays and with Pillow alone."""

import io
import tracemalloc
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageOps
from support import write_class_directories

from coshkeras.data import Split, dataset_from_arrays, load_dataset, pillow_filter, read_images
from coshkeras.data.images.reader import compute_default_size
from coshkeras.data.reloading import resize_dataset, resize_split

sizes = st.tuples(st.integers(5, 70), st.integers(5, 70))


def make_noise(*shape):
    return np.random.default_rng(shape).integers(256, size=shape, dtype="uint8")


def encode_image(pixels, format="PNG"):
    stream = io.BytesIO()
    Image.fromarray(pixels).save(stream, format)
    return stream


def resize_as_array(pixels, size, channels=None):
    images = np.stack([pixels, pixels[::-1]])
    test = {"test_images": images[:, :, ::-1], "test_labels": [0, 1]}
    data = dataset_from_arrays(images, [0, 1], **test, image_size=size, channels=channels)
    return data.train.images[0]


def resize_with_pillow(file, size, channels):
    image = ImageOps.exif_transpose(Image.open(file)).convert("RGB" if channels == 3 else "L")
    return np.atleast_3d(np.asarray(image.resize(size[::-1], pillow_filter(None))))


@pytest.mark.parametrize("channels", [1, 3])
@pytest.mark.parametrize("channel_axis", [(), (3,)])
@given(source_size=sizes, target_size=sizes)
def test_files_arrays_and_pillow_agree(channel_axis, channels, source_size, target_size):
    pixels = make_noise(*source_size, *channel_axis)
    expected = resize_with_pillow(encode_image(pixels), target_size, channels)
    np.testing.assert_array_equal(
        read_images([encode_image(pixels)], size=target_size, channels=channels)[0], expected
    )
    np.testing.assert_array_equal(resize_as_array(pixels, target_size, channels), expected)


def test_large_jpeg_matches_pillow():
    file = encode_image(make_noise(400, 600, 3), "JPEG")
    np.testing.assert_array_equal(
        read_images([file], size=8)[0], resize_with_pillow(file, (8, 8), 3)
    )


@pytest.mark.parametrize("channels", [1, 3])
@pytest.mark.parametrize("max_value", [1, 255, 65535])
@given(source_size=sizes, target_size=sizes)
def test_resizing_is_scale_invariant_and_stays_in_range(
    max_value, channels, source_size, target_size
):
    edges = resize_as_array(
        float(max_value) * (make_noise(*source_size, 3) // 128), target_size, channels
    )
    assert 0 <= edges.min() <= edges.max() <= max_value
    pixels = 64 + make_noise(*source_size, 3) // 2
    actual = resize_as_array(pixels * (max_value / 255), target_size, channels)
    np.testing.assert_allclose(
        actual * (255 / max_value), resize_as_array(pixels, target_size, channels), atol=2
    )


def test_channels_are_resized_independently():
    pixels = make_noise(20, 20, 5)
    planes = [resize_as_array(pixels[..., channel], 7) for channel in range(5)]
    np.testing.assert_array_equal(resize_as_array(pixels, 7), np.dstack(planes))


def test_downscaling_allocates_less_than_the_input():
    images = make_noise(100, 200, 200, 3)
    tracemalloc.start()
    dataset_from_arrays(images, [0, 1] * 50, image_size=8)
    _, peak_bytes = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak_bytes < images.nbytes / 4


@pytest.mark.parametrize(
    ("size", "expected"),
    [((12, 400), (11, 370)), ((10, 300), (10, 300)), ((640, 480), (74, 55)), ((99, 99), (64, 64))],
)
def test_default_size_limits_the_pixel_count(size, expected):
    assert read_images([encode_image(make_noise(*size))]).shape[1:3] == expected


@given(st.tuples(st.integers(1, 9000), st.integers(1, 9000)))
def test_default_size_is_idempotent(size):
    default_size = compute_default_size([size])
    assert np.prod(default_size) <= 4096
    assert compute_default_size([default_size]) == default_size


@pytest.mark.parametrize("size", [(5, 6), (24, 20)])
@pytest.mark.parametrize("source", ["files", "data.npz"])
def test_resized_dataset_matches_one_loaded_at_that_size(tmp_path, source, size):
    split = Split(make_noise(20, 30, 20, 3), np.arange(20) % 2)
    write_class_directories(tmp_path / "files", split)
    np.savez(tmp_path / "data.npz", x=split.images, y=split.labels)
    data = load_dataset(tmp_path / source, image_size=8)
    assert (data.source_size, data.aspect_ratio) == ((30, 20), 20 / 30)
    expected = load_dataset(tmp_path / source, image_size=size)
    assert resize_dataset(data, size).summary() == expected.summary()
    edited = replace(data.train, images=data.train.images // 8)
    assert resize_split(edited, data, size).images.max() < 64
