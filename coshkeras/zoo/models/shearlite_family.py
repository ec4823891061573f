"""The shearlite family: three widths of one pretrained network, on a stem of one fixed convolution.

On a microcontroller an output costs as much as 30 multiply-adds. So the stem has a stride of 4,
and the learned layers are few and wide, on small maps.
"""

import math
from collections.abc import Iterator, Sequence
from functools import partial
from typing import NamedTuple

from coshkeras.utils.validation import check_integer
from coshkeras.zoo.blocks import (
    ModelIO,
    apply_dropout,
    create_batch_norm,
    pad_to_size,
    sample_dropout,
    sample_weight_decay,
)
from coshkeras.zoo.lazy import Tensor, builtin_layers, keras, layers
from coshkeras.zoo.registry import zoo_model

BASE_SIZE, MAX_STRIDES = 64, 4
# An export folds the stem's batch norm into the next kernel. This epsilon limits the gain of a
# constant map, such as a colour of grey images, which would take that kernel's whole int8 range.
STEM_EPSILON = 0.01
_BRIGHTNESS_MAP, _THUMBNAIL_SIZE = 26, 7
# The learned features memorize a few images before a linear function of the thumbnail converges.
# So they are hidden for this fraction of the training images.
_THUMBNAIL_ONLY_FRACTION = 0.9

# The (filters, strides) of each member's blocks. The first is an unpadded 3x3 convolution, so that
# the stem's batch norm can fold into it. The others are separable, or pointwise without strides.
FAMILY = {
    "shearlite_small": ((32, 2), (48, 1), (96, 2), (128, 1)),
    "shearlite_medium": ((48, 2), (64, 1), (96, 2), (128, 1), (192, None)),
    "shearlite_large": ((64, 2), (96, 1), (160, 2), (160, 1), (192, 1), (384, None)),
}
DEFAULT_MEMBER = "shearlite_medium"


class Convolution(NamedTuple):
    """A learned convolution, which batch norm and ReLU follow. Depthwise if `filters` is `None`."""

    name: str
    filters: int | None
    kernel_size: int = 1
    strides: int = 1
    padding: str = "valid"


def iterate_convolutions(model: str) -> Iterator[Convolution]:
    """Yield the convolutions of a member's backbone, in order."""
    (filters, first_strides), *blocks = FAMILY[model]
    yield Convolution("block1", filters, 3, first_strides or 1)
    for number, (filters, strides) in enumerate(blocks, start=2):
        name = "last" if number == len(FAMILY[model]) else f"block{number}"
        if strides:
            yield Convolution(f"{name}_depthwise", None, 3, strides, "same")
        yield Convolution(name, filters)


def compute_stem_strides(image_size: Sequence[int], working_size: int = BASE_SIZE) -> int:
    """Return the stride at which the stem enlarges an image to at most about `working_size`."""
    side = math.sqrt(image_size[0] * image_size[1])
    return min(math.ceil(MAX_STRIDES * side / working_size - 0.1), MAX_STRIDES) or 1


def compute_min_side(strides: int) -> int:
    """Return the image side that gives the first block one output pixel."""
    return 3 * strides + 2


def compute_thumbnail_pool_size(map_size: Sequence[int]) -> list[int]:
    """Return the window that reduces the stem's maps to about 7x7."""
    return [max(side // _THUMBNAIL_SIZE, 1) for side in map_size]


_register_member = partial(
    zoo_model,
    learning_rate=0.004,
    input_shape=(BASE_SIZE, BASE_SIZE, 3),
    feature_layer="last_relu",
    spaces={"default": lambda hp: {"dropout": sample_dropout(hp)}},
    recipe_space=sample_weight_decay,
)


@_register_member(parameter_count=31482)
def shearlite_small(
    io: ModelIO, *, stem_strides: int | None = None, thumbnail: bool = False, dropout: float = 0.3
) -> Tensor:
    """The narrowest of the shearlite family, for 56 KB of flash.

    See `shearlite_medium`.
    """
    return _build_member(io, "shearlite_small", stem_strides, thumbnail, dropout)


@_register_member(parameter_count=65178)
def shearlite_medium(
    io: ModelIO, *, stem_strides: int | None = None, thumbnail: bool = False, dropout: float = 0.3
) -> Tensor:
    """Fixed shearlets into a few convolutions: the default for few images and small devices.

    It takes grey or colour images of any size with the same weights. `weights="photos"` and
    `weights="synthetic"` are pretrained backbones, under a new head of any number of `classes`.

    Args:
        stem_strides: The `strides` of `coshkeras.layers.ShearletStem`, from 1 to 4. A lower value
            gives larger maps. By default it is 4, or lower for images under about 50x50.
        thumbnail: Whether the head also sees the local brightness on a grid of about 7x7, and
            mostly learns from that. It is for classes that differ in exact position.
        dropout: The fraction of features dropped in training.
    """
    return _build_member(io, "shearlite_medium", stem_strides, thumbnail, dropout)


@_register_member(parameter_count=181226)
def shearlite_large(
    io: ModelIO, *, stem_strides: int | None = None, thumbnail: bool = False, dropout: float = 0.3
) -> Tensor:
    """The widest of the shearlite family, for 256 KB of flash or more.

    See `shearlite_medium`.
    """
    return _build_member(io, "shearlite_large", stem_strides, thumbnail, dropout)


def _build_member(
    io: ModelIO, model: str, strides: int | None, has_thumbnail: bool, dropout: float
) -> Tensor:
    strides = compute_stem_strides(io.images.shape[1:3]) if strides is None else strides
    check_integer("stem_strides", strides, maximum=MAX_STRIDES)
    images = pad_to_size(io.scale_images(), compute_min_side(strides))
    stem_maps = layers.ShearletStem(strides, name="features")(images)
    # This batch norm has no trainable weights, so that no gradient reaches the stem.
    x = create_batch_norm("norm", STEM_EPSILON, center=False, scale=False)(stem_maps)
    for convolution in iterate_convolutions(model):
        x = _apply_convolution(x, convolution)
    features = keras.layers.GlobalAveragePooling2D(name="means")(x)
    if not has_thumbnail:
        return io.apply_head(features, dropout)
    pool_size = compute_thumbnail_pool_size(stem_maps.shape[1:3])
    brightness = stem_maps[..., _BRIGHTNESS_MAP : _BRIGHTNESS_MAP + 1]
    thumbnail = keras.layers.AveragePooling2D(pool_size, name="thumbnail_pool")(brightness)
    features = apply_dropout(features, dropout, "means_dropout")
    features = apply_dropout(features, _THUMBNAIL_ONLY_FRACTION, "means_mask", (None, 1))
    parts = [features, keras.layers.Flatten(name="thumbnail")(thumbnail)]
    return io.apply_head(keras.layers.Concatenate(name="summary")(parts))


def _apply_convolution(x: Tensor, convolution: Convolution) -> Tensor:
    name, filters, *window = convolution
    if filters is None:
        x = builtin_layers.DepthwiseConv2D(*window, use_bias=False, name=name)(x)
    else:
        x = builtin_layers.Conv2D(filters, *window, use_bias=False, name=name)(x)
    return keras.layers.ReLU(name=f"{name}_relu")(create_batch_norm(f"{name}_norm")(x))
