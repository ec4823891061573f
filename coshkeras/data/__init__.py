"""Labelled images from class directories, tables, arrays, IDX files and TFDS, without Keras."""

from coshkeras.data.dataset import Dataset, Split
from coshkeras.data.errors import DataError, DataWarning
from coshkeras.data.format1 import data_format, pillow_filter
from coshkeras.data.images.reader import read_images
from coshkeras.data.loading import dataset_from_arrays, load_dataset
from coshkeras.data.readers.directory import find_images
from coshkeras.data.readers.source import SAMPLE
from coshkeras.data.splits.holdout import for_fine_tuning, load_dataset_for, load_test_split

__all__ = [
    "SAMPLE",
    "DataError",
    "DataWarning",
    "Dataset",
    "Split",
    "data_format",
    "dataset_from_arrays",
    "find_images",
    "for_fine_tuning",
    "load_dataset",
    "load_dataset_for",
    "load_test_split",
    "pillow_filter",
    "read_images",
]
