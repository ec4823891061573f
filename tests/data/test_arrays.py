""".npz files, IDX directories and arrays in memory."""

import gzip
import io
import zipfile

import numpy as np
import pytest
from support import FASHION_MNIST, make_stripes, needs_fashion_mnist

from coshkeras.data import (
    DataError,
    DataWarning,
    dataset_from_arrays,
    load_dataset,
    load_test_split,
    storage,
)

TRAIN, TEST = make_stripes(12), make_stripes(6, seed=1)
ARRAYS = {
    "x_train": TRAIN.images,
    "y_train": TRAIN.labels,
    "x_test": TEST.images,
    "y_test": TEST.labels,
}


def write_npz(directory, **changes):
    np.savez(
        directory / "data.npz", **{k: v for k, v in {**ARRAYS, **changes}.items() if v is not None}
    )
    return directory / "data.npz"


def assert_matches_expected_data(data):
    for actual, expected in ((data.train, TRAIN), (data.test, TEST)):
        np.testing.assert_array_equal(actual.images, expected.images)
        np.testing.assert_array_equal(actual.labels, expected.labels)


@pytest.mark.parametrize(
    ("encode", "names"),
    [
        (lambda y: y, ["0", "1", "2"]),
        (lambda y: np.array([-1, 2, 10])[y], ["-1", "2", "10"]),
        (lambda y: y[:, None] + 1.0, ["1", "2", "3"]),
        (lambda y: np.eye(3)[y], ["0", "1", "2"]),
        (lambda y: np.array(["ant", "bee", "猫"])[y], ["ant", "bee", "猫"]),
        (lambda y: np.array([b"a", b"b", "é".encode()])[y][:, None], ["a", "b", "é"]),
    ],
)
def test_label_encodings_give_the_same_dataset(tmp_path, encode, names):
    data = load_dataset(
        write_npz(tmp_path, y_train=encode(TRAIN.labels), y_test=encode(TEST.labels))
    )
    assert_matches_expected_data(data)
    assert data.class_names == names


@pytest.mark.parametrize("change", [np.asfortranarray, np.squeeze, lambda x: x.astype(">f8")])
def test_array_layouts_give_the_same_dataset(tmp_path, change):
    assert_matches_expected_data(load_dataset(write_npz(tmp_path, x_train=change(TRAIN.images))))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"y_train": None}, "no array y_train"),
        ({"y_train": TRAIN.labels[1:]}, "12 images.*11 labels"),
        ({"y_train": TRAIN.labels / 2}, "integers or strings. Received: 0.5"),
        ({"y_train": np.ones((12, 3))}, "not one-hot"),
        ({"y_test": TEST.labels + 1}, "class '3'"),
        (
            {"x_train": np.where(np.arange(12)[:, None, None, None] == 5, np.nan, TRAIN.images)},
            "NaN.*image 5",
        ),
        ({"x_train": TRAIN.images.reshape(12, 64)}, r"shape \(12, 64\)"),
        ({"x_train": TRAIN.images.reshape(12, 1, 8, 8)}, "channels first"),
        ({"x_train": np.zeros((12, 13, 32, 32))}, r"channels first.*transpose\(0, 2, 3, 1\)"),
        ({"x_train": TRAIN.images * 1e300}, "infinite"),
        ({"x_val": TEST.images, "y_val": TEST.labels, "val_images": TEST.images}, "both"),
        ({"groups": [1, 2]}, "12 images.*2 groups"),
        ({"class_names": ["a", "b", "a"]}, "a duplicate name"),
        ({"x_train": TRAIN.images * 1j}, "real numbers.*magnitude"),
        ({"x_test": TEST.images[:, 1:]}, "different shapes"),
        ({"x_test": TEST.images[:0]}, "at least one image"),
    ],
)
def test_invalid_arrays_raise_with_the_cause(tmp_path, changes, message):
    with pytest.raises(DataError, match=message):
        load_dataset(write_npz(tmp_path, **changes))


def test_medmnist_keys_are_read(tmp_path):
    splits = {"train": TRAIN, "val": make_stripes(3, seed=2), "test": TEST}
    images = {f"{name}_images": split.images[..., 0] for name, split in splits.items()}
    labels = {f"{name}_labels": split.labels[:, None] for name, split in splits.items()}
    np.savez(tmp_path / "data.npz", **images, **labels)
    data = load_dataset(tmp_path / "data.npz")
    assert_matches_expected_data(data)
    assert data.validation.name(2) == "val_images[2]"


@pytest.mark.parametrize("labels", [[0, 1, 2], [1, 2, 3], [-1, 5, 10]])
def test_class_names_match_labels_with_any_first_value(tmp_path, labels):
    y = {"y_train": np.take(labels, TRAIN.labels), "y_test": np.take(labels, TEST.labels)}
    path = write_npz(tmp_path, **y, class_names=["z", "y", "x"])
    data = load_dataset(path)
    assert_matches_expected_data(data)
    assert data.class_names == ["z", "y", "x"]
    split, _ = load_test_split(path, (8, 8, 1), ["x", "y", "z"])
    np.testing.assert_array_equal(split.labels, 2 - TEST.labels)


@pytest.mark.parametrize(
    ("names", "message"), [("ab", "do not match the labels"), ("abcd", "makes label 1 'b'")]
)
def test_mismatched_class_names_warn(names, message):
    with pytest.warns(DataWarning, match=message):
        dataset_from_arrays(TRAIN.images, TRAIN.labels + 1, class_names=list(names))


def test_booleans_become_0_and_255(tmp_path):
    data = load_dataset(write_npz(tmp_path, x_train=TRAIN.images > 99))
    np.testing.assert_array_equal(data.train.images, np.where(TRAIN.images > 99, 255, 0))
    assert data.train.images.dtype == "uint8"


def test_multispectral_channels_are_kept():
    for shape in ((16, 16, 32), (32, 32, 13), (8, 16, 6)):
        images = np.random.default_rng(0).random((8, *shape))
        assert dataset_from_arrays(images, [0, 1] * 4).input_shape == shape


def test_arrays_in_memory_match_an_npz_file(tmp_path):
    pool, groups = make_stripes(60), np.arange(60) // 4
    np.savez(tmp_path / "data.npz", x=pool.images, y=pool.labels, groups=groups)
    labels = np.array(list("abc"), dtype=object)[pool.labels]  # As pandas holds text.
    data = dataset_from_arrays(list(pool.images), labels, groups=groups, image_size=6, seed=2)
    assert data.summary() == load_dataset(tmp_path / "data.npz", image_size=6, seed=2).summary()
    assert set(data.train.groups).isdisjoint(data.test.groups)
    test = {"test_images": TEST.images, "test_labels": TEST.labels}
    assert_matches_expected_data(dataset_from_arrays(TRAIN.images, TRAIN.labels, **test))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"images": TRAIN.images * np.nan}, "`images` has NaN"),
        ({"images": [np.zeros((4, 4)), np.zeros((5, 5))]}, "`images` must.*one shape"),
        ({"labels": [None] * 12}, "`labels` must contain integers or strings"),
        ({"test_images": TEST.images}, "both `test_images` and `test_labels`"),
    ],
)
def test_invalid_arrays_in_memory_name_the_argument(changes, message):
    with pytest.raises(DataError, match=message):
        dataset_from_arrays(**{"images": TRAIN.images, "labels": TRAIN.labels, **changes})


def test_objects_are_never_unpickled(tmp_path):
    class CreatesDirectory:
        def __reduce__(self):
            return (tmp_path / "ran").mkdir, ()

    with pytest.raises(DataError, match="Python objects"):
        load_dataset(write_npz(tmp_path, y_train=np.array([CreatesDirectory()] * 12)))
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("shape", "message"),
    [((10**10, 28, 28), "256 GiB"), ((2, 5000, 5000), "4096"), ((9, 8, 8), "truncated")],
)
def test_header_is_validated_before_data_is_read(tmp_path, shape, message):
    header = io.BytesIO()
    np.lib.format.write_array_header_1_0(
        header, {"descr": "|u1", "fortran_order": False, "shape": shape}
    )
    with zipfile.ZipFile(tmp_path / "data.npz", "w") as archive:
        archive.writestr("x_train.npy", header.getvalue())
    with pytest.raises(DataError, match=message):
        load_dataset(tmp_path / "data.npz")


def test_unreadable_sources_raise(tmp_path):
    path = write_npz(tmp_path)
    path.write_bytes(path.read_bytes()[:500])
    (tmp_path / "a.zip").touch()
    for source, message in (
        (path, "save it again"),
        (tmp_path / "a.zip", "extract"),
        ("no/such.npz", "not exist"),
    ):
        with pytest.raises(DataError, match=message):
            load_dataset(source)


def test_large_arrays_are_memory_mapped(tmp_path, monkeypatch):
    monkeypatch.setattr(storage, "MAX_IN_MEMORY_BYTES", 100)
    monkeypatch.setattr(storage, "_CHUNK_BYTES", 200)
    data = load_dataset(write_npz(tmp_path))
    assert_matches_expected_data(data)
    assert isinstance(data.train.images, np.memmap)
    assert isinstance(data.with_train_size(6).train.images, np.memmap)


def write_idx(directory, suffix, prefix="", train=TRAIN):
    for name, split in (("train", train), ("t10k", TEST)):
        for kind, array in (("images-idx3", split.images[..., 0]), ("labels-idx1", split.labels)):
            content = bytes([0, 0, 8, array.ndim]) + np.array(array.shape, ">u4").tobytes()
            content += array.astype("uint8").tobytes()
            (directory / f"{prefix}{name}-{kind}-ubyte{suffix}").write_bytes(
                gzip.compress(content) if suffix else content
            )


@pytest.mark.parametrize("suffix", ["", ".gz"])
def test_idx_directory_is_read_and_validated(tmp_path, suffix):
    write_idx(tmp_path, suffix)
    assert_matches_expected_data(load_dataset(tmp_path))
    images = tmp_path / f"train-images-idx3-ubyte{suffix}"
    images.write_bytes(images.read_bytes()[:-20])
    with pytest.raises(DataError, match=r"Cannot read .*train-images"):
        load_dataset(tmp_path)
    (tmp_path / f"t10k-labels-idx1-ubyte{suffix}").unlink()
    with pytest.raises(DataError, match="test labels"):
        load_dataset(tmp_path)


def test_idx_file_selects_one_of_several_datasets(tmp_path):
    write_idx(tmp_path, "", "qmnist-digits-")
    write_idx(tmp_path, ".gz", "qmnist-digits-")
    assert_matches_expected_data(load_dataset(tmp_path))
    write_idx(tmp_path, "", "qmnist-letters-", make_stripes(12, seed=2))
    with pytest.raises(DataError, match=r"2 sets of IDX files.*qmnist-digits.*qmnist-letters"):
        load_dataset(tmp_path)
    selected = tmp_path / "qmnist-digits-t10k-labels-idx1-ubyte"
    assert_matches_expected_data(load_dataset(selected))
    write_idx(tmp_path, ".gz", "qmnist-digits-", make_stripes(12, seed=2))
    with pytest.raises(DataError, match="from different data sets"):
        load_dataset(selected)


def test_emnist_is_transposed(tmp_path):
    write_idx(tmp_path, "", "emnist-digits-")
    np.testing.assert_array_equal(load_dataset(tmp_path).train.images, TRAIN.images.swapaxes(1, 2))
    assert_matches_expected_data(load_dataset(tmp_path, format=2))


def test_minus_one_is_unlabeled_among_class_indices(tmp_path):
    with pytest.warns(DataWarning, match=r"skipped \(7\): x_train\[0\]"):
        data = load_dataset(write_npz(tmp_path, y_train=[-1, *TRAIN.labels[1:]], y_test=[-1] * 6))
    assert (data.class_names, len(data.train) + len(data.test)) == (["0", "1", "2"], 11)
    assert dataset_from_arrays(TRAIN.images, [-1, 1] * 6).class_names == ["-1", "1"]


@needs_fashion_mnist
def test_sample_is_a_subset_of_fashion_mnist():
    sample, full = load_dataset(), load_dataset(FASHION_MNIST)
    for subset, full_split in ((sample.train, full.train), (sample.test, full.test)):
        labels_by_image = {
            image.tobytes(): label
            for image, label in zip(full_split.images, full_split.labels, strict=True)
        }
        assert [
            labels_by_image[image.tobytes()] for image in subset.images
        ] == subset.labels.tolist()


def test_test_labels_use_the_model_class_indices(tmp_path):
    path = write_npz(tmp_path, class_names=["a", "b", "c"])
    split, _ = load_test_split(path, (8, 8, 1), ["c", "other", "b", "a"])
    np.testing.assert_array_equal(split.labels, np.array([3, 2, 0])[TEST.labels])
    with pytest.raises(DataError, match="not among"):
        load_test_split(path, (8, 8, 1), ["x", "y", "z"])
    split, _ = load_test_split(write_npz(tmp_path), (4, 4, 3), ["x", "y", "z"])
    np.testing.assert_array_equal(split.labels, TEST.labels)
    assert split.images.shape == (6, 4, 4, 3)
