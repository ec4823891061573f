"""shearlite: compact shearlets on a pyramid, into a network that fits a microcontroller."""

from collections.abc import Sequence

from coshkeras.utils.validation import check_integers
from coshkeras.zoo.blocks import (
    ModelIO,
    create_batch_norm,
    pad_to_size,
    sample_dropout,
    sample_weight_decay,
)
from coshkeras.zoo.lazy import Tensor, keras, layers
from coshkeras.zoo.registry import register_model

_MIN_SIZE = 16  # The smallest image that the coarsest filters accept.
_NATIVE_SIZE, _UPSCALE_THRESHOLD = 64, 48
_GRID_SIZE, _GRID_FILTERS = 4, 16


@register_model(
    parameter_count=91_530,
    learning_rate=0.004,
    input_shape=(_NATIVE_SIZE, _NATIVE_SIZE, 3),
    feature_layer="conv5_relu",
    spaces={"default": lambda hp: {"dropout": sample_dropout(hp)}},
    recipe_space=sample_weight_decay,
)
def shearlite(
    io: ModelIO,
    *,
    filters: Sequence[int] = (32, 48, 80, 160),
    separable: bool = False,
    dropout: float = 0.3,
) -> Tensor:
    """Compact shearlets into five small convolutions: the model for few images and small devices.

    It takes grey or colour images of any size with the same weights.
    `weights="photos"` is pretrained for fine-tuning.

    Args:
        filters: Channels at three resolutions, each half the last, and of the final maps.
        separable: Whether to build the network of the preset `cifar10` instead: one scale of
            shearlets, into six inverted residual blocks. It is for many images of about 32x32.
        dropout: The fraction of features dropped in training.

    >>> shearlite().count_params()
    92430
    """
    images, filters = io.scale_images(), check_integers("filters", filters, 4)
    if separable:
        features = apply_single_scale_stem(_crop_to_multiple(images, 2))
        maps = apply_separable_backbone(features, filters)
        return io.apply_head(_apply_global_average(maps), dropout)
    features = apply_stem(_crop_to_multiple(upscale_small_images(images), 4))
    maps = apply_backbone(normalize_features(features), filters)
    return io.apply_head(pool_features(maps), dropout)


def compute_upscaled_size(size: Sequence[int]) -> list[int]:
    """Return `size`, enlarged if the strides would otherwise reduce it to a few pixels."""
    if max(size) >= _UPSCALE_THRESHOLD:
        return list(size)
    return [round(side * _NATIVE_SIZE / max(size)) for side in size]


def upscale_small_images(images: Tensor) -> Tensor:
    size = compute_upscaled_size(images.shape[1:3])
    is_unchanged = size == list(images.shape[1:3])
    return images if is_unchanged else keras.layers.Resizing(*size, name="enlarge")(images)


def _crop_to_multiple(images: Tensor, stride: int) -> Tensor:
    images = pad_to_size(images, _MIN_SIZE)
    remainders = [size % stride for size in images.shape[1:3]]
    margins = [(total // 2, total - total // 2) for total in remainders]
    return keras.layers.Cropping2D(margins, name="trim")(images) if any(remainders) else images


def apply_stem(images: Tensor) -> Tensor:
    """Return the energies at three scales, the phases of the coarser two, and the colours."""
    luminance, colours = layers.OpponentColours(name="colours")(images)
    half = _apply_average_pool(luminance, "half")
    coarse = layers.CompactShearlets(7, strides=1, ceiling=1, name="coarse")
    phases = {
        "fine": _apply_average_pool(layers.CompactShearlets(name="fine")(luminance), "fine_pool"),
        "middle": layers.CompactShearlets(ceiling=1, name="middle")(half),
        "coarse": coarse(_apply_average_pool(half, "quarter")),
    }
    energies = [layers.RootEnergy(name=f"{scale}_energy")(x) for scale, x in phases.items()]
    colour_maxima = keras.layers.MaxPooling2D(name="colour_extremes")(colours)
    colour_means = _apply_average_pool(colours, "colour_means")
    return keras.layers.Concatenate(name="features")(
        [*energies, phases["middle"], phases["coarse"], colour_means, colour_maxima]
    )


def apply_single_scale_stem(images: Tensor) -> Tensor:
    """Return the finest phases and the colours. Given many images, the backbone learns the rest."""
    luminance, colours = layers.OpponentColours(name="colours")(images)
    phases = layers.CompactShearlets(6, ceiling=1, name="fine")(luminance)
    return keras.layers.Concatenate(name="features")([phases, colours])


def normalize_features(features: Tensor) -> Tensor:
    """Apply a batch norm with no trainable weights, so that no gradient reaches the stem."""
    return create_batch_norm("norm", epsilon=1e-3, center=False, scale=False)(features)


def apply_backbone(x: Tensor, filters: Sequence[int]) -> Tensor:
    """Apply dense convolutions, which match separable ones on few images and train faster."""
    x = apply_convolution(x, filters[0], 1, "conv1")
    x = apply_convolution(x, filters[1], 3, "conv2", strides=2)
    x = keras.layers.Add(name="conv3_sum")([x, apply_convolution(x, filters[1], 3, "conv3")])
    x = apply_convolution(_apply_max_pool(x, "conv3"), filters[2], 3, "conv4")
    return apply_convolution(x, filters[3], 1, "conv5")


def apply_separable_backbone(x: Tensor, filters: Sequence[int]) -> Tensor:
    """Apply six inverted residual blocks, four of them at the middle resolution.

    Larger maps would fill the arena, and smaller ones overfit.
    """
    x = apply_convolution(x, filters[0], 1, "conv1")
    for stage, block_count in enumerate((1, 4, 1)):
        name = f"stage{stage + 1}"
        x = _apply_max_pool(x, name) if stage else x
        x = x if x.shape[-1] == filters[stage] else _apply_projection(x, filters[stage], name)
        for block in range(block_count):
            x = apply_inverted_residual(
                x, 2 * filters[stage], filters[stage], f"{name}_block{block + 1}"
            )
    return apply_convolution(x, filters[3], 1, "conv5")


def apply_inverted_residual(
    x: Tensor, expanded_filters: int, filters: int, name: str, strides: int = 1
) -> Tensor:
    """Apply MobileNetV2's inverted residual block (Sandler et al., 2018)."""
    depthwise = keras.layers.DepthwiseConv2D(
        3, strides, "same", use_bias=False, name=f"{name}_each"
    )
    y = apply_norm_relu(
        depthwise(apply_convolution(x, expanded_filters, 1, f"{name}_in")), depthwise.name
    )
    y = _apply_projection(y, filters, f"{name}_out")
    return keras.layers.Add(name=f"{name}_sum")([x, y]) if x.shape == y.shape else y


def pool_features(maps: Tensor) -> Tensor:
    """Concatenate the maps' global average with a coarse grid that keeps position."""
    grid = apply_convolution(maps, _GRID_FILTERS, 1, "grid")
    if grid.shape[1:3] != (_GRID_SIZE, _GRID_SIZE):
        grid = layers.AreaResizing(_GRID_SIZE, _GRID_SIZE, name="grid_resize")(grid)
    return keras.layers.Concatenate(name="summary")(
        [_apply_global_average(maps), keras.layers.Flatten(name="places")(grid)]
    )


def apply_convolution(
    x: Tensor, filters: int, kernel_size: int, name: str, strides: int = 1, padding: str = "same"
) -> Tensor:
    """Apply a bias-free convolution, batch norm and ReLU."""
    x = keras.layers.Conv2D(filters, kernel_size, strides, padding, use_bias=False, name=name)(x)
    return apply_norm_relu(x, name)


def apply_norm_relu(x: Tensor, name: str) -> Tensor:
    return keras.layers.ReLU(name=f"{name}_relu")(create_batch_norm(f"{name}_norm")(x))


def _apply_projection(x: Tensor, filters: int, name: str) -> Tensor:
    x = keras.layers.Conv2D(filters, 1, use_bias=False, name=name)(x)
    return create_batch_norm(f"{name}_norm")(x)


def _apply_global_average(maps: Tensor) -> Tensor:
    return keras.layers.GlobalAveragePooling2D(name="means")(maps)


def _apply_max_pool(x: Tensor, name: str) -> Tensor:
    return keras.layers.MaxPooling2D(padding="same", name=f"{name}_pool")(x)


def _apply_average_pool(x: Tensor, name: str) -> Tensor:
    return keras.layers.AveragePooling2D(2, name=name)(x)
