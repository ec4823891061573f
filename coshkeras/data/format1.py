"""Everything that only the files of release 0.1.0 (format 1) need.

A model keeps the data format that it was trained in. Its fingerprints then still match its data,
so it is scored on its held-out images, and an interrupted run can resume.
"""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np
from PIL import Image

from coshkeras.data.errors import DataError
from coshkeras.data.images import decode
from coshkeras.data.images.resize import FILTER, Planes, Size, compute_luminance
from coshkeras.data.splits.provenance import DataProvenance, TrainedOn, encode_digests
from coshkeras.data.splits.sampling import compute_stratified_order
from coshkeras.data.storage import build_in_chunks
from coshkeras.utils.io import FORMAT_VERSION

if TYPE_CHECKING:
    from coshkeras.data.dataset import Split


def data_format(trained_on: TrainedOn) -> int:
    """Return the `format` in which to read images for a model, given its `trained_on`.

    Formats 1 and 2 decode, resize and split as releases 0.1.0 and 0.2.0 did.

    >>> data_format({"seed": 0, "test": "8c1f0e2b9a7d4c35"})
    1
    """
    provenance = DataProvenance.from_dict(trained_on)
    return provenance.format if provenance else FORMAT_VERSION


def pillow_filter(trained_on: TrainedOn, *, enlarging: bool = False) -> Image.Resampling:
    """Return the filter that resizes image files for a model, given its `trained_on`.

    It is bicubic, except in format 1, where it depends on whether either axis is `enlarging`.

    >>> pillow_filter(None).name
    'BICUBIC'
    """
    return _get_filter(enlarging) if data_format(trained_on) == 1 else FILTER


def _get_filter(enlarging: bool) -> Image.Resampling:
    return Image.Resampling.BILINEAR if enlarging else Image.Resampling.BOX


@contextmanager
def open_lazy_image(file: Any, size: Size | None) -> Iterator[decode.LazyImage]:
    """Open `file` with Pillow alone. A JPEG is decoded at the lowest resolution for `size`."""
    with decode.open_stream(file) as stream, decode.open_image(stream) as image:

        def decode_planes() -> Planes:
            if size:
                image.draft(None, (4 * max(size),) * 2)
            image.load()
            if decode.is_high_bit_depth(image):
                values = np.asarray(image, "float32") / (1 if image.mode == "F" else 257)
                plane = Image.fromarray(decode.check_finite(values))
            elif image.has_transparency_data:
                plane = decode.composite_on_background(image, "white")
            else:
                plane = image.convert("RGB")
            return [plane]

        yield decode.wrap_pillow_image(image, decode.is_high_bit_depth(image), decode_planes)


def resize_planes(planes: Planes, size: Size, grayscale: bool) -> np.ndarray:
    """Resize in colour. Conversion to `grayscale` follows, in `resize_arrays`."""
    (image,) = planes
    method = _get_filter(enlarging=image.height < size[0] or image.width < size[1])
    return np.atleast_3d(np.asarray(image.resize((size[1], size[0]), method)))


def resize_arrays(images: np.ndarray, size: Size, channels: int) -> np.ndarray:
    """Resize by area weights. The chunk size must not change, since it affects the rounding."""
    from coshkeras.filters.matrices import compute_area_weights  # Its package is slow to import.

    _, height, width, source_channels = images.shape

    def resize_chunk(chunk: slice) -> np.ndarray:
        x = images[chunk].astype("float32")
        if channels != source_channels:
            x = compute_luminance(x) if channels == 1 else x.repeat(3, axis=-1)
        if size != (height, width):
            weights = compute_area_weights(height, size[0]), compute_area_weights(width, size[1])
            x = np.einsum("yh,xw,nhwc->nyxc", *weights, x, optimize=True)
        return x.round().astype("uint8") if images.dtype == "uint8" else x.astype("float32")

    return build_in_chunks(len(images), resize_chunk)


def select_holdout(labels: np.ndarray, count: int, seed: int) -> np.ndarray:
    """Return a mask of exactly `count` images, regardless of duplicates and groups."""
    order = compute_stratified_order(labels, seed, random_ties=False)
    return np.isin(np.arange(len(labels)), order[-count:])


class SmoothedCrossentropy:
    """Deserializes the loss that format-1 files store under this name, as Keras's own loss."""

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Any:
        import keras

        return keras.losses.SparseCategoricalCrossentropy(**config)

    def get_config(self) -> None:
        """Do nothing. Keras registers only classes that have this method."""


def migrate_arguments(arguments: Mapping[str, Any]) -> dict[str, Any]:
    """Return a builder's arguments, which may come from a format-1 file, in their current form."""
    return {"pooling": None, **arguments, "value_range": arguments["value_range"] or "peak"}


def recover_provenance(
    provenance: DataProvenance, source: Any, pool: Split
) -> DataProvenance | None:
    """Add the hashes of `pool` to a format-1 record, or return `None` if `source` has changed.

    Format 1 stores only the test split's fingerprint, so the split is recomputed and compared.
    """
    from coshkeras.data.loading import load_dataset  # That module imports this one.

    if source is None or pool.names is None:
        return None
    _, height, width, channels = pool.images.shape
    try:
        test = load_dataset(
            source, image_size=(height, width), channels=channels, seed=provenance.seed, format=1
        ).test
    except DataError:
        return None
    if test.fingerprint() != provenance.test:
        return None
    test_names = {test.name(row) for row in range(len(test))}
    is_test = np.array([name in test_names for name in pool.names])
    seen, held_out = (encode_digests(pool.digests[mask]) for mask in (~is_test, is_test))
    return replace(provenance, seen=seen, held_out=held_out)
