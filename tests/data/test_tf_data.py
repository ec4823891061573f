"""`tf.data.Dataset` objects as sources."""

import keras
import numpy as np
import pytest
from support import make_stripes, write_class_directories

from coshkeras.data import DataError, dataset_from_arrays, load_dataset

tf = pytest.importorskip("tensorflow")
POOL = make_stripes(24)


def get_examples(split):
    return {
        (image.tobytes(), label) for image, label in zip(split.images, split.labels, strict=True)
    }


@pytest.mark.parametrize("batch_size", [None, 8, 7])
@pytest.mark.parametrize("labels", [POOL.labels, np.eye(3)[POOL.labels], POOL.labels.astype("S")])
@pytest.mark.parametrize("images", [POOL.images, POOL.images[..., 0]], ids=["3 axes", "2 axes"])
def test_dataset_matches_its_arrays(images, labels, batch_size):
    dataset = tf.data.Dataset.from_tensor_slices((images, labels))
    data = load_dataset(dataset.batch(batch_size) if batch_size else dataset)
    expected = dataset_from_arrays(POOL.images, POOL.labels)
    for name, split in expected.splits.items():
        assert get_examples(data.splits[name]) == get_examples(split)


def test_shuffled_directory_dataset_is_reproducible_and_keeps_its_class_names(tmp_path):
    write_class_directories(tmp_path, POOL)
    dataset = keras.utils.image_dataset_from_directory(tmp_path, image_size=(8, 8), batch_size=5)
    data = load_dataset(dataset)
    assert data.class_names == ["a", "b", "c"]
    assert load_dataset(dataset).summary() == data.summary()


def test_dictionary_of_splits_with_images_of_several_sizes():
    dataset = tf.data.Dataset.from_tensor_slices({"image": POOL.images, "label": POOL.labels})
    cropped = dataset.map(lambda row: (row["image"][: 6 + row["label"]], row["label"]))
    data = load_dataset({"train": cropped.take(18), "test": dataset.skip(18)}, image_size=4)
    assert (len(data.train), len(data.test), data.input_shape) == (18, 6, (4, 4, 1))


def test_invalid_datasets_raise():
    dataset = tf.data.Dataset.from_tensor_slices((POOL.images, POOL.labels))
    for source, message in (
        (dataset.repeat(), "must be finite"),
        (dataset.take(0), "no elements"),
        (tf.data.Dataset.from_tensor_slices(POOL.images), r"must yield \(image, label\)"),
        ({"holdout": dataset}, "only the keys"),
    ):
        with pytest.raises(DataError, match=message):
            load_dataset(source)
