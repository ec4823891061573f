"""TFDS names, on small data sets that are built here."""

import numpy as np
import pytest
from support import make_stripes

from coshkeras.data import DataError, DataWarning, load_dataset

tfds = pytest.importorskip("tensorflow_datasets")
TRAIN, TEST = make_stripes(12), make_stripes(6, seed=1)
CLASSES = tfds.features.ClassLabel(names=["z", "y", "x"])
SHAPES = [(8, 8, 1), (None, None, 1)]


@pytest.fixture(autouse=True)
def _use_offline_cache(tmp_path, monkeypatch):
    """Use an empty data directory, and disable the online bucket."""
    monkeypatch.setenv("TFDS_DATA_DIR", str(tmp_path))
    monkeypatch.setattr(tfds.core.constants, "DATA_DIR", str(tmp_path))
    monkeypatch.setattr(tfds.core.utils.gcs_utils, "_is_gcs_disabled", True)


def store_dataset(directory, shape, dtype="uint8", test_labels=TEST.labels, **options):
    def build_examples(images, labels):
        pairs = zip(images.astype(dtype), labels, strict=True)
        return [(index, {"image": x, "label": y}) for index, (x, y) in enumerate(pairs)]

    features = {"image": tfds.features.Image(shape=shape, dtype=np.dtype(dtype)), "label": CLASSES}
    splits = {"train": build_examples(TRAIN.images, TRAIN.labels)}
    splits["test"] = build_examples(TEST.images, test_labels)
    tfds.dataset_builders.store_as_tfds_dataset(
        "stripes",
        "1.0.0",
        tfds.features.FeaturesDict(features),
        splits,
        data_dir=directory,
        disable_shuffling=True,
        **options,
    )


def assert_matches_expected_data(data):
    for actual, expected in ((data.train, TRAIN), (data.test, TEST)):
        np.testing.assert_array_equal(actual.images, expected.images)
        np.testing.assert_array_equal(actual.labels, expected.labels)
    assert data.class_names == ["z", "y", "x"]


@pytest.mark.parametrize("dtype", ["uint8", "float32"])
@pytest.mark.parametrize("shape", SHAPES)
def test_prepared_dataset_is_read(tmp_path, shape, dtype):
    store_dataset(tmp_path, shape, dtype)
    assert_matches_expected_data(load_dataset("stripes"))


@pytest.mark.parametrize("shape", SHAPES)
def test_array_record_cache_is_read(tmp_path, shape):
    store_dataset(tmp_path, shape, file_format="array_record")
    assert_matches_expected_data(load_dataset("stripes"))


@pytest.mark.parametrize("name", ["stripes/8px-v2+x", "stripes/v1.b:1.*.*"])
def test_names_may_contain_punctuation(tmp_path, name):
    store_dataset(tmp_path, SHAPES[0], config=name.split("/")[1].split(":")[0])
    assert_matches_expected_data(load_dataset(name))


@pytest.mark.parametrize("shape", SHAPES)
def test_only_unlabeled_images_are_skipped(tmp_path, shape):
    store_dataset(tmp_path, shape, test_labels=[0, -1, 2, 0, 1, 2])
    with pytest.warns(DataWarning, match="test split.*without a label: 1"):
        data = load_dataset("stripes")
    np.testing.assert_array_equal(data.test.images, TEST.images[[0, 2, 3, 4, 5]])
    assert data.test.name(1) == "test[2]"


def test_withheld_test_labels_cause_an_automatic_split(tmp_path):
    store_dataset(tmp_path, SHAPES[0], test_labels=[-1] * 6)
    data = load_dataset("stripes")
    assert len(data.train) + len(data.test) == len(TRAIN)


class Unfetchable(tfds.core.GeneratorBasedBuilder):
    """Has the features that a test sets, and raises its error in place of downloading."""

    VERSION = tfds.core.Version("1.0.0")
    label, keys, error = CLASSES, None, None

    def _info(self):
        features = {"photo": tfds.features.Image(), "kind": self.label, "weight": np.float32}
        features = tfds.features.FeaturesDict(features)
        return tfds.core.DatasetInfo(builder=self, features=features, supervised_keys=self.keys)

    def _split_generators(self, manager):
        raise self.error

    def _generate_examples(self):
        yield from ()


@pytest.mark.parametrize(
    ("label", "error", "message"),
    [
        (CLASSES, ConnectionError("Unknown host"), r"Unknown host\. Check the network"),
        (CLASSES, OSError("No space left"), "cannot prepare 'unfetchable': No space left$"),
        (CLASSES, AssertionError("No files.\nFetch them by hand."), "Fetch them by hand.$"),
        (tfds.features.Text(), ConnectionError("Too late"), "needs an Image and a ClassLabel"),
    ],
)
def test_errors_name_their_cause(monkeypatch, label, error, message):
    for name, value in {
        "label": label,
        "error": error,
        "keys": ("photo", "kind", "weight"),
    }.items():
        monkeypatch.setattr(Unfetchable, name, value)
    with pytest.raises(DataError, match=message):
        load_dataset("unfetchable")


def test_unknown_name_raises():
    with pytest.raises(DataError, match="Check the spelling"):
        load_dataset("strypes")
