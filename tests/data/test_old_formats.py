"""Models and runs that releases 0.1.0 and 0.2.0 stored get the same pixels and splits."""

import io

import imagecodecs
import numpy as np
import pytest
import tifffile
from PIL import Image

from coshkeras.data import (
    DataWarning,
    data_format,
    for_fine_tuning,
    load_dataset,
    load_test_split,
    pillow_filter,
    read_images,
)

PIXELS = (np.arange(30 * 16 * 16 * 3) ** 2 % 65521 % 256).astype("uint8").reshape(30, 16, 16, 3)
LABELS = np.arange(30) % 3


def write_images(root, encode=imagecodecs.png_encode):
    for index, (pixels, label) in enumerate(zip(PIXELS, LABELS, strict=True)):
        (root / "abc"[label]).mkdir(exist_ok=True)
        (root / "abc"[label] / f"{index}.png").write_bytes(encode(pixels))
    return root


def write_16_bit_images(root):
    return write_images(root, lambda pixels: imagecodecs.png_encode(pixels.astype("uint16") * 200))


def write_npz(root, images=PIXELS, **extra_arrays):
    np.savez(root / "data.npz", x=images, y=LABELS + 1, **extra_arrays)
    return root / "data.npz"


# A source, a size and channels. Then what 0.1.0 gave with seed 3: the fingerprint of the test
# split, and those of the training and validation splits after `with_validation(5, 3)`.
CASES = {
    "downscaled files": (write_images, 6, 3, "7c878a16044cafde 15e80a706cfc1a41 f0f7e1c5cc33d38b"),
    "enlarged grey files": (
        write_images,
        20,
        1,
        "14607beeda8a85b3 e0ca7c82fb0a6b34 7e4c19302864f7c5",
    ),
    "16-bit colour files": (
        write_16_bit_images,
        16,
        3,
        "5a1bdafc664b7e67 0ca194ae462e12f9 112470d2c80f5c2b",
    ),
    "downscaled arrays": (write_npz, 8, 3, "6931553ded418305 f8119b3f80792986 0534712b178d4073"),
    "booleans": (
        lambda root: write_npz(root, PIXELS > 99),
        16,
        3,
        "37c68a865b80968d ae0807c2414421c8 7ee6c103749d2824",
    ),
    "copies": (
        lambda root: write_npz(root, PIXELS[np.arange(30) % 6], class_names=list("xyz")),
        16,
        3,
        "5296bc9cfb6186a1 29cc20fbcc4256a8 bd29660965241ad1",
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_splits_match_the_release_fingerprints(tmp_path, case):
    write, size, channels, fingerprints = CASES[case]
    source, (test, train, validation) = write(tmp_path), fingerprints.split()
    data = load_dataset(source, image_size=size, channels=channels, seed=3, format=1)
    summary = data.with_validation(5, seed=3).summary()
    assert (summary["test"], summary["train"], summary["validation"]) == (test, train, validation)
    assert data.class_names in (["a", "b", "c"], ["1", "2", "3"])
    assert data.trained_on() == {"seed": 3, "test": test}
    split, description = load_test_split(
        source, data.input_shape, data.class_names, trained_on=data.trained_on()
    )
    assert (split.fingerprint(), description) == (test, "the images held out from training")


def test_large_jpeg_is_decoded_in_draft_mode():
    file = io.BytesIO()
    Image.fromarray(PIXELS.reshape(80, 96, 3)).save(file, "JPEG")
    image = Image.open(file)
    image.draft(None, (24, 24))
    expected = image.resize((6, 6), Image.Resampling.BOX)
    np.testing.assert_array_equal(read_images([file], size=6, format=1)[0], expected)


def test_fine_tuning_keeps_the_split_and_upgrades_the_format(tmp_path):
    old = load_dataset(write_images(tmp_path), image_size=6, seed=3, format=1)
    new = for_fine_tuning(load_dataset(tmp_path, image_size=6), old.trained_on())
    assert set(new.test.names) == set(old.test.names)
    assert data_format(new.trained_on()) == 3


def test_changed_source_warns(tmp_path):
    trained_on = load_dataset(write_images(tmp_path), image_size=6, seed=3, format=1).trained_on()
    (tmp_path / "a/0.png").unlink()
    with pytest.warns(DataWarning, match="does not list the images that trained it"):
        assert (
            load_test_split(tmp_path, (6, 6, 3), "abc", trained_on=trained_on)[1] == "every image"
        )
    with pytest.warns(DataWarning, match="does not list the images that trained it"):
        for_fine_tuning(load_dataset(tmp_path, image_size=6), trained_on)


def test_pillow_filter_depends_on_the_format():
    old = {"seed": 0, "test": "0123456789abcdef"}
    assert pillow_filter(old).name == "BOX"
    assert pillow_filter(old, enlarging=True).name == "BILINEAR"
    assert pillow_filter({**old, "format": 2}, enlarging=True).name == "BICUBIC"
    with pytest.raises(ValueError, match="Upgrade coshkeras"):
        pillow_filter({**old, "format": 99})


def encode_rgba_tiff(pixels, extra_sample):
    stream = io.BytesIO()
    rgba = np.dstack([pixels // 2, pixels[..., 0] // 2 + 128]).astype("uint16") * 257
    tifffile.imwrite(stream, rgba, extrasamples=[extra_sample])
    return stream.getvalue()


def write_frames(root):
    """Write 9 or 12 near-duplicates of each of 8 images, and a class of 3 images."""
    scenes = np.concatenate([np.repeat(np.arange(8), [9, 12] * 4), [8, 9, 10]])
    frames = PIXELS[scenes] // 2 + np.random.default_rng(0).integers(3, size=(87, 16, 16, 3))
    np.savez(root / "data.npz", x=frames, y=np.where(scenes < 8, scenes // 4, 2))
    return root / "data.npz"


# Each function encodes an image file, or is `None` for `write_frames`.
FORMAT_2_ENCODERS = {
    "strips": lambda pixels: imagecodecs.png_encode(pixels.reshape(2, 128, 3)),
    "12-bit": lambda pixels: imagecodecs.jpeg2k_encode(pixels * np.uint16(16), bitspersample=12),
    "extra band": lambda pixels: encode_rgba_tiff(pixels, 0),
    "premultiplied": lambda pixels: encode_rgba_tiff(pixels, 1),
    "frames": None,
}
# What 0.2.0 gave: the fingerprint of each test split.
FORMAT_2_FINGERPRINTS = {
    "strips": "321a4c1953ec694a",
    "12-bit": "79f0094bfca59d87",
    "extra band": "33a7605d0472648e",
    "premultiplied": "d4d4a2692d52724e",
    "frames": "1bbb14e40e00f8eb",
}


@pytest.mark.filterwarnings("ignore:Some classes")
@pytest.mark.parametrize("case", FORMAT_2_ENCODERS)
def test_format_2_matches_the_release_fingerprints(tmp_path, case):
    encode = FORMAT_2_ENCODERS[case]
    data = load_dataset(
        write_images(tmp_path, encode) if encode else write_frames(tmp_path), format=2
    )
    assert data.test.fingerprint() == FORMAT_2_FINGERPRINTS[case]
    assert list(data.trained_on()) == [
        "seed",
        "test",
        "format",
        "shape",
        "groups",
        "seen",
        "held_out",
    ]


def test_format_2_export_warns_that_it_lists_no_images(tmp_path):
    data = load_dataset(write_images(tmp_path), format=2)
    trained_on = {"format": 2, "seed": 0, "test": data.test.fingerprint(), "groups": None}
    with pytest.warns(DataWarning, match="Export the model again"):
        split, _ = load_test_split(tmp_path, data.input_shape, "abc", trained_on=trained_on)
    assert split.fingerprint() == data.test.fingerprint()
