"""The record of which images trained and tested a model.

Images are identified by a hash of their pixels at the model's input size, so an image is
recognized under any file name and in any source.
"""

import base64
import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, fields
from typing import Any

import numpy as np

from coshkeras.data.images.pixel_scale import PixelScale
from coshkeras.utils.io import FORMAT_VERSION

_HASH_BYTES = 5  # A new image collides with one of 100,000 with a probability of 1e-7.

type TrainedOn = DataProvenance | Mapping[str, Any] | None


@dataclass(frozen=True)
class DataProvenance:
    """The data that a model was trained on. Its JSON form is the model's `trained_on`.

    Attributes:
        seed: The seed of the automatic test split.
        test: The fingerprint of the test split.
        format: The data format in which the images were read and split.
        shape: The image shape at which the hashes were computed.
        groups: The regular expression that extracted groups from file paths.
        seen: Encoded hashes of the images that trained the model or any model that it was
            fine-tuned from. `None` if the file does not list them.
        held_out: Encoded hashes of the test images. Empty if every image was trained on.
        pixel_scale: The units of the training images, from format 3 on.
        cross_validated_accuracy: The model's only unbiased score, if it has no held-out images.
    """

    seed: int = 0
    test: str = ""
    format: int = 1
    shape: tuple[int, ...] | None = None
    groups: str | None = None
    seen: str | None = field(default=None, repr=False)
    held_out: str | None = field(default=None, repr=False)
    pixel_scale: PixelScale | None = None
    cross_validated_accuracy: float | None = None

    @classmethod
    def from_dict(cls, trained_on: TrainedOn) -> DataProvenance | None:
        """Parse a model's `trained_on`. An instance or `None` is returned unchanged.

        Raises:
            ValueError: If a later release wrote the record.
        """
        if not isinstance(trained_on, Mapping):
            return trained_on
        values = {key.name: trained_on[key.name] for key in fields(cls) if key.name in trained_on}
        if values.get("format", 1) not in range(1, FORMAT_VERSION + 1):
            raise ValueError(
                f"The model's data format must be at most {FORMAT_VERSION}. Upgrade coshkeras to "
                f"use it. Received: format={values['format']!r}"
            )
        if values.get("shape"):
            values["shape"] = tuple(values["shape"])
        if values.get("pixel_scale"):
            values["pixel_scale"] = PixelScale.from_dict(values["pixel_scale"])
        return cls(**values) if values else None

    def to_dict(self) -> dict[str, Any]:
        """Return the JSON form, without the fields that the record's format lacks."""
        if self.format == 1:
            return {"seed": self.seed, "test": self.test}
        values = json.loads(json.dumps(asdict(self)))  # Converts tuples to lists.
        return {key: value for key, value in values.items() if value is not None or key == "groups"}

    def was_seen(self, digests: np.ndarray) -> np.ndarray:
        """Return a mask of the `digests` whose images trained the model."""
        return np.isin(_truncate_digests(digests), decode_digests(self.seen))

    def was_held_out(self, digests: np.ndarray) -> np.ndarray:
        """Return a mask of the `digests` whose images were in the model's test split."""
        return np.isin(_truncate_digests(digests), decode_digests(self.held_out))


def encode_digests(*digests: np.ndarray) -> str:
    """Encode the union of arrays of 64-bit hashes as Base64, `_HASH_BYTES` bytes per hash."""
    hashes = np.unique(_truncate_digests(np.concatenate(digests)))
    octets = hashes.astype("<u8").view("uint8").reshape(-1, 8)
    return base64.b64encode(octets[:, :_HASH_BYTES].tobytes()).decode()


def decode_digests(text: str | None) -> np.ndarray:
    octets = np.frombuffer(base64.b64decode(text or ""), "uint8").reshape(-1, _HASH_BYTES)
    return np.pad(octets, ((0, 0), (0, 8 - _HASH_BYTES))).view("<u8").ravel()


def _truncate_digests(digests: np.ndarray) -> np.ndarray:
    return digests % np.uint64(256**_HASH_BYTES)
