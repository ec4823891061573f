"""ShearNet: a small real network on the modulus of shearlet coefficients."""

from collections.abc import Sequence
from typing import Any

from coshkeras.utils.validation import check_integers
from coshkeras.zoo.blocks import (
    ModelIO,
    apply_conv_block,
    create_batch_norm,
    downscale_to_fit,
    pad_to_size,
    sample_dropout,
    sample_weight_decay,
)
from coshkeras.zoo.lazy import Tensor, keras, layers
from coshkeras.zoo.registry import zoo_model


def _sample_space(hp: Any) -> dict[str, Any]:
    filters = tuple(hp.Int(f"filters_{layer}", 16, 64, 16) for layer in (1, 2, 3))
    return {"filters": filters, "grid": hp.Int("grid", 1, 5, 2), "dropout": sample_dropout(hp)}


@zoo_model(
    parameter_count=49_754,
    learning_rate=0.01,
    feature_layer="conv3_relu",
    spaces={"default": _sample_space},
    recipe_space=sample_weight_decay,
)
def shearnet(
    io: ModelIO,
    *,
    filters: Sequence[int] = (48, 32, 64),
    grid: int = 5,
    dropout: float = 0.3,
    max_size: int | None = 64,
) -> Tensor:
    """Shearlet energies and Haar bands, at half size, into three small convolutions.

    CoShNet's transform is linear, so its first convolution could have learned it. Here a
    modulus comes between the two, and gives local energies that a convolution cannot.

    Args:
        filters: Channels of the 1x1 convolution, then of the 3x3 ones before and after the pool.
        grid: The last maps are average-pooled to at most this size, which bounds the head's size.
        dropout: The fraction of features dropped in training.
        max_size: A larger height or width is first downscaled to this. `None` disables that.

    >>> shearnet((64, 64, 3), classes=5).count_params()
    44581
    """
    filters = check_integers("filters", filters, 3)
    x = io.scale_images()
    x = pad_to_size(downscale_to_fit(x, max_size, "shrink"), 12)
    if any(remainders := [size % 2 for size in x.shape[1:3]]):
        x = keras.layers.Cropping2D([(0, margin) for margin in remainders], name="even")(x)
    bank_options: dict[str, Any] = {
        "scales_per_octave": 1,
        "octaves": 2,
        "wavelet_support": 8,
        "gaussian_support": 9,
    }
    energies = layers.CoShRem(**bank_options, activation="modulus", pool_size=2, name="energies")(x)
    # Haar's bands keep the brightness and the signs, which the modulus discards. The roots
    # amplify faint texture and dark shapes, which strong edges would otherwise dominate.
    bands = layers.HaarMRD(1, name="bands")(layers.SoftRoot(name="pixel_roots")(x))
    energies = layers.SoftRoot(name="energy_roots")(energies)
    x = create_batch_norm("norm")(keras.layers.Concatenate(name="features")([energies, *bands]))

    x = apply_conv_block(x, filters[0], 1, "same", "conv1")
    x = apply_conv_block(x, filters[1], 3, "same", "conv2", pool=True)
    x = apply_conv_block(x, filters[2], 3, "valid", "conv3")
    x = keras.layers.Flatten(name="flatten")(downscale_to_fit(x, grid, "grid"))
    return io.apply_head(x, dropout)
