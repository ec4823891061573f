"""A model receives the same pixel values, whichever dtype or file type stores an image."""

import json

import numpy as np
import pytest
import tifffile
from PIL import Image

from coshkeras.data import (
    dataset_from_arrays,
    for_fine_tuning,
    load_dataset,
    load_dataset_for,
    load_test_split,
    read_images,
)

PIXELS = np.random.default_rng(0).integers(256, size=(20, 8, 8), dtype="uint8")
COUNTS = np.rint(PIXELS / 255 * 4095).astype("uint16")
LABELS = np.arange(20) % 2
SHAPE = (6, 6, 1)
FULL_RANGE = {
    "uint8": PIXELS,
    "uint16": PIXELS * np.uint16(257),
    "0..1": (PIXELS / 255).astype("float32"),
    "0..255": PIXELS.astype("float32"),
}
ARRAYS = FULL_RANGE | {"12-bit": COUNTS, "standardized": (PIXELS.astype("float32") - 120) / 70}


def write_files(root, images):
    for index, pixels in enumerate(images):
        (directory := root / str(LABELS[index])).mkdir(parents=True, exist_ok=True)
        if pixels.dtype.kind == "f":
            tifffile.imwrite(directory / f"{index:02}.tif", pixels)
        else:
            Image.fromarray(pixels).save(directory / f"{index:02}.png")
    return root


def write_npz(root, images):
    root.mkdir(exist_ok=True)
    np.savez(root / "data.npz", x=images, y=LABELS)
    return root / "data.npz"


def list_files(root):
    return sorted(root.glob("*/*"), key=lambda file: file.stem)


def serialize_provenance(data):
    return json.loads(json.dumps(data.trained_on()))


@pytest.fixture(scope="module")
def directories(tmp_path_factory):
    root = tmp_path_factory.mktemp("scales")
    return {name: write_files(root / name, images) for name, images in ARRAYS.items()}


@pytest.mark.parametrize("training", ARRAYS)
def test_files_are_read_in_the_units_of_the_training_arrays(directories, training):
    trained_on = serialize_provenance(dataset_from_arrays(ARRAYS[training], LABELS))
    for name in {"uint8", "0..255", training} | ({"0..1"} if training == "uint8" else set()):
        if (training, name) != ("12-bit", "0..255"):  # Those could be dark 12-bit counts.
            actual = read_images(list_files(directories[name]), trained_on=trained_on)[..., 0]
            tolerance = np.ptp(ARRAYS[training]) / 4000
            np.testing.assert_allclose(actual, ARRAYS[training], atol=tolerance, err_msg=name)


@pytest.mark.parametrize("training", FULL_RANGE)
def test_arrays_are_read_in_the_units_of_the_training_files(tmp_path, directories, training):
    trained_on = serialize_provenance(load_dataset(directories[training]))
    expected = read_images(list_files(directories[training]))
    for images in FULL_RANGE.values():
        data = load_dataset_for(write_npz(tmp_path, images), (8, 8, 1), trained_on=trained_on)
        rows = [int(name[2:-1]) for name in data.train.names]
        np.testing.assert_allclose(data.train.images, expected[rows], rtol=1e-5)


@pytest.mark.parametrize("writers", [(write_npz, write_files), (write_files, write_npz)])
def test_12_bit_images_are_recognized_in_another_container(tmp_path, writers):
    first, second = (write(tmp_path / write.__name__, COUNTS) for write in writers)
    data = load_dataset(first, image_size=6)
    split, _ = load_test_split(second, SHAPE, "01", trained_on=serialize_provenance(data))
    assert set(split.digests) == set(data.test.digests)


@pytest.mark.parametrize("other", ["0..1", "0..255", "uint16", "12-bit", "8 in 16"])
def test_mixed_file_types_are_brought_to_one_scale(tmp_path, other):
    arrays = ARRAYS | {"8 in 16": PIXELS.astype("uint16")}
    write_files(tmp_path, [arrays[other if row % 4 < 2 else "uint8"][row] for row in range(20)])
    np.testing.assert_allclose(read_images(list_files(tmp_path))[..., 0], PIXELS, atol=0.04)
    data = load_dataset(tmp_path, image_size=6)
    split, _ = load_test_split(tmp_path, SHAPE, "01", trained_on=serialize_provenance(data))
    assert split.fingerprint() == data.test.fingerprint()


@pytest.mark.parametrize("training", ["uint8", "0..255", "12-bit"])
def test_dark_file_stays_dark(tmp_path, directories, training):
    trained_on = serialize_provenance(load_dataset(directories[training]))
    write_files(tmp_path, np.ones_like(ARRAYS[training][:1]))
    (actual,) = read_images(list_files(tmp_path), trained_on=trained_on)
    np.testing.assert_allclose(actual, 1 / 257 if training == "12-bit" else 1)


def test_value_range_applies_without_provenance(directories):
    actual = read_images(list_files(directories["uint8"]), value_range=(-1, 1))[..., 0]
    np.testing.assert_allclose(actual, PIXELS / 127.5 - 1, atol=1e-6)


def test_test_split_is_converted_to_the_training_units():
    test = {"test_images": 255 - PIXELS, "test_labels": LABELS}
    data = dataset_from_arrays(ARRAYS["0..1"], LABELS, **test)
    np.testing.assert_allclose(data.test.images[..., 0], 1 - ARRAYS["0..1"], atol=1e-6)


@pytest.mark.parametrize(
    ("first", "second"), [("0..1", "uint8"), ("uint8", "12-bit"), ("12-bit", "12-bit")]
)
def test_fine_tuning_converts_to_the_units_of_the_model(tmp_path, first, second):
    start = dataset_from_arrays(ARRAYS[first], LABELS, image_size=6)
    images = ARRAYS[second][:, ::-1]
    for data in (
        dataset_from_arrays(images, LABELS, image_size=6),
        load_dataset(write_files(tmp_path, images), image_size=6),
    ):
        tuned = for_fine_tuning(data, serialize_provenance(start))
        assert tuned.train.images.mean() == pytest.approx(ARRAYS[first].mean(), rel=0.05)
    split, _ = load_test_split(tmp_path, SHAPE, "01", trained_on=serialize_provenance(tuned))
    assert split.fingerprint() == tuned.test.fingerprint()
