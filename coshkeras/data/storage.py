"""Allocation and chunked processing of image arrays, which are memory-mapped when large."""

import math
import shutil
import tempfile
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from coshkeras.data.errors import DataError

MAX_ARRAY_BYTES = 2**38
MAX_IMAGE_SIDE = 4096
MAX_IN_MEMORY_BYTES = 2**30
_CHUNK_BYTES = 2**24


def allocate_array(shape: tuple[int, ...], dtype: Any) -> np.ndarray:
    """Return an uninitialized array, backed by a temporary file above `MAX_IN_MEMORY_BYTES`."""
    byte_count = math.prod(shape) * np.dtype(dtype).itemsize
    if byte_count > MAX_ARRAY_BYTES:
        raise DataError(
            f"An array must not exceed {MAX_ARRAY_BYTES >> 30} GiB. Received: shape={shape}"
        )
    if byte_count <= MAX_IN_MEMORY_BYTES:
        return np.empty(shape, dtype)
    directory = tempfile.gettempdir()
    if byte_count > shutil.disk_usage(directory).free:
        raise DataError(
            f"The data needs {byte_count >> 20} MiB in {directory}. Set TMPDIR to a larger disk."
        )
    with tempfile.TemporaryFile() as file:
        return np.memmap(file, dtype, "w+", shape=shape)


def iterate_chunks(array: np.ndarray) -> Iterator[slice]:
    """Yield slices of the first axis that each cover about 16 MiB."""
    row_count = max(1, _CHUNK_BYTES // max(array[:1].nbytes, 1))
    return (slice(start, start + row_count) for start in range(0, len(array), row_count))


def build_in_chunks(row_count: int, compute_rows: Callable[[slice], np.ndarray]) -> np.ndarray:
    """Build an array of `row_count` rows by calling `compute_rows` on each chunk."""
    first_row = compute_rows(slice(1))
    result = allocate_array((row_count, *first_row.shape[1:]), first_row.dtype)
    for chunk in iterate_chunks(result):
        result[chunk] = compute_rows(chunk)
    return result
