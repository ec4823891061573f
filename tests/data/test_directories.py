"""Layouts of class directories."""

import numpy as np
import pytest
from PIL import Image
from support import make_stripes, write_class_directories

from coshkeras.data import DataError, DataWarning, load_dataset, read_images
from coshkeras.utils.outputs import record_outputs


def test_system_files_and_wrapper_directories_are_ignored(tmp_path):
    names = ["a b", "caf\u00e9", "猫"]
    expected = load_dataset(write_class_directories(tmp_path / "clean", make_stripes(15), names))
    cluttered = write_class_directories(
        tmp_path / "messy" / "unpacked", make_stripes(15), ["a b", "cafe\u0301", "猫"]
    )
    for system_file in (
        *(".DS_Store", "a b/._000.png", "a b/Thumbs.db", "猫/desktop.ini", "README.txt"),
        *("猫/.ipynb_checkpoints/002-checkpoint.png", "__MACOSX/a b/._000.png", "../__MACOSX/x"),
    ):
        (cluttered / system_file).parent.mkdir(parents=True, exist_ok=True)
        (cluttered / system_file).write_text("not an image")
    data = load_dataset(cluttered.parent)
    assert data.summary() == expected.summary()
    assert data.class_names == names


@pytest.mark.parametrize(
    ("split_names", "sizes"),
    [
        (["Train", "TEST"], (6, 9, 0)),
        (["train", "val"], (6, 9, 0)),
        (["train", "valid", "test"], (6, 12, 9)),
    ],
)
def test_split_directories_define_the_splits(tmp_path, split_names, sizes):
    for index, split_name in enumerate(split_names):
        write_class_directories(tmp_path / split_name, make_stripes(6 + 3 * index, seed=index))
    data = load_dataset(tmp_path)
    assert (len(data.train), len(data.test), len(data.validation or ())) == sizes


@pytest.mark.parametrize(
    ("train", "test"),
    [
        ("seg_train", "seg_test"),
        ("seg_train/seg_train", "seg_test/seg_test"),
        ("Training Images", "testSet"),
        ("train2017", "val2017"),
        ("train/images", "test/images"),
        ("archive/data/train/images", "archive/data/test"),
    ],
)
def test_split_directories_may_vary_in_name_and_depth(tmp_path, train, test):
    write_class_directories(tmp_path / train, make_stripes(9))
    write_class_directories(tmp_path / test, make_stripes(6, seed=1))
    expected = [{"class": name, "train": 3, "test": 2} for name in "abc"]
    assert load_dataset(tmp_path).class_counts() == expected


def test_split_directories_may_be_inside_classes(tmp_path):
    write_class_directories(tmp_path, make_stripes(9), ["a/train", "b/train", "c/train"])
    write_class_directories(tmp_path, make_stripes(6, seed=1), ["a/test", "b/test", "c/test"])
    expected = [{"class": name, "train": 3, "test": 2} for name in "abc"]
    assert load_dataset(tmp_path).class_counts() == expected


@pytest.mark.parametrize(
    "names",
    [["train", "valid", "test"], ["seg_train", "seg_test", "seg_pred"], ["train", "test", "x"]],
)
def test_splits_without_classes_raise(tmp_path, names):
    (write_class_directories(tmp_path, make_stripes(12), names) / "labels.csv").touch()
    with pytest.raises(DataError, match=r"named as splits.*such as .*labels.csv"):
        load_dataset(tmp_path)


@pytest.mark.parametrize(
    "names",
    [["bus", "car", "train"], ["invalid", "unsure", "valid"], ["car", "test tube", "toy_train"]],
)
def test_classes_may_be_named_like_splits(tmp_path, names):
    assert (
        load_dataset(write_class_directories(tmp_path, make_stripes(12), names)).class_names
        == names
    )


@pytest.mark.parametrize("unlabelled", ["seg_pred/seg_pred", "seg_test"])
def test_unlabeled_directory_is_skipped_with_a_warning(tmp_path, unlabelled):
    write_class_directories(tmp_path / "seg_train", make_stripes(9))
    write_class_directories(tmp_path / "seg_val", make_stripes(6, seed=1))
    write_class_directories(tmp_path, make_stripes(3, seed=2), [unlabelled] * 3)
    with pytest.warns(DataWarning, match=f"{unlabelled[:8]} is skipped"):
        assert len(load_dataset(tmp_path).test) == 6


def test_images_outside_classes_are_skipped_with_a_warning(tmp_path):
    Image.new("L", (8, 8)).save(write_class_directories(tmp_path, make_stripes(12)) / "loose.png")
    with pytest.warns(DataWarning, match="outside any class directory.*loose.png"):
        load_dataset(tmp_path)


def test_ambiguous_nesting_warns(tmp_path):
    for seed, day in enumerate(["monday", "tuesday"]):
        write_class_directories(tmp_path / day, make_stripes(12, seed=seed))
    with pytest.warns(
        DataWarning, match="to be monday, tuesday, but each contains the directories a, b"
    ):
        load_dataset(tmp_path)


def test_a_test_split_of_one_class_keeps_that_class(tmp_path):
    write_class_directories(tmp_path / "train", make_stripes(9))
    write_class_directories(tmp_path / "test/b", make_stripes(3, seed=1), ["one", "two", "three"])
    assert load_dataset(tmp_path).test.labels.tolist() == [1, 1, 1]


@pytest.mark.parametrize("photos", [".", "photos"])
def test_output_directories_are_not_classes(tmp_path, photos):
    expected = load_dataset(write_class_directories(tmp_path / photos, make_stripes(15)))
    for name in ("runs/mlp/curves.png", "mine/confusion.png", f"{photos}/a/1-000-evidence.png"):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        with record_outputs(path.parent, [path.name]):
            Image.new("RGB", (8, 8), "red").save(path)
    for name in ("runs/started/x", "folds/checkpoint-fold1.npz", "exported/model.tflite"):
        (tmp_path / name).parent.mkdir()
        (tmp_path / name).touch()
    assert load_dataset(tmp_path).summary() == expected.summary()


def test_a_class_may_be_called_runs(tmp_path):
    names = ["jumps", "runs", "walks"]
    assert (
        load_dataset(write_class_directories(tmp_path, make_stripes(12), names)).class_names
        == names
    )


def test_each_image_is_named_by_its_file(tmp_path):
    data = load_dataset(write_class_directories(tmp_path, make_stripes(30))).with_validation(6)
    for split in data.splits.values():
        np.testing.assert_array_equal(read_images(split.names), split.images)


def truncate_image(directory):
    (directory / "a/000.png").write_bytes((directory / "a/000.png").read_bytes()[:60])


@pytest.mark.parametrize(
    ("corrupt", "message"),
    [
        (truncate_image, "Cannot read the image .*000.png"),
        (lambda directory: (directory / "a/empty.jpg").touch(), "empty.jpg"),
        (lambda directory: (directory / "a/photo.HEIC").write_bytes(b"x"), "photo.HEIC"),
        (lambda directory: (directory / "d").mkdir(), "class directory .*d has no images"),
        (
            lambda directory: write_class_directories(directory / "train", make_stripes(3)),
            "a class or a split",
        ),
        (
            lambda directory: (directory / "a/huge.pgm").write_bytes(b"P5 20000 20000 255 "),
            "huge.pgm.*limit",
        ),
        (
            lambda directory: Image.new("F", (8, 8), np.nan).save(directory / "a/x.tif"),
            "x.tif.*NaN",
        ),
    ],
)
def test_errors_name_the_file(tmp_path, corrupt, message):
    corrupt(write_class_directories(tmp_path, make_stripes(6)))
    with pytest.raises(DataError, match=message):
        load_dataset(tmp_path)


def test_too_few_images_raise(tmp_path):
    with pytest.raises(DataError, match="no class directories"):
        load_dataset(tmp_path)
    with pytest.raises(DataError, match="single image"):
        load_dataset(write_class_directories(tmp_path / "few", make_stripes(3)))
