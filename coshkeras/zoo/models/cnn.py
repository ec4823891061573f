"""The WavPool paper's convolutional network, as a baseline."""

from typing import Any

from coshkeras.utils.validation import check_integers
from coshkeras.zoo.blocks import ModelIO, apply_conv_block, sample_dropout
from coshkeras.zoo.lazy import Tensor, keras
from coshkeras.zoo.registry import zoo_model


def _sample_sizes(hp: Any, minimum: int, maximum: int) -> dict[str, Any]:
    return {
        "kernel_size": hp.Int("kernel_size", 2, 4),
        "filters": (hp.Int("filters_1", minimum, maximum), hp.Int("filters_2", minimum, maximum)),
    }


_SPACES = {
    "default": lambda hp: _sample_sizes(hp, 4, 32) | {"dropout": sample_dropout(hp)},
    "paper": lambda hp: _sample_sizes(hp, 1, 20) | {"dropout": 0.0},
}


@zoo_model(parameter_count=6_806, learning_rate=0.01, feature_layer="conv2_relu", spaces=_SPACES)
def cnn(
    io: ModelIO, *, kernel_size: int = 4, filters: tuple[int, int] = (1, 1), dropout: float = 0.0
) -> Tensor:
    """The WavPool paper's two convolutions.

    Args:
        kernel_size: The size of both kernels.
        filters: The channels of each convolution.
        dropout: The fraction of features dropped in training.
    """
    x = io.scale_images()
    for index, count in enumerate(check_integers("filters", filters, 2), start=1):
        x = keras.layers.ZeroPadding2D(1, name=f"padding{index}")(x)
        x = apply_conv_block(x, count, kernel_size, "valid", f"conv{index}")
    return io.apply_head(keras.layers.Flatten(name="flatten")(x), dropout)
