"""An ordinary small convolutional network, as a baseline."""

from coshkeras.zoo.blocks import (
    ModelIO,
    apply_conv_block,
    pad_to_size,
    sample_dropout,
    sample_weight_decay,
)
from coshkeras.zoo.lazy import Tensor, keras
from coshkeras.zoo.registry import zoo_model


@zoo_model(
    parameter_count=54_778,
    learning_rate=0.01,
    feature_layer="conv3_relu",
    spaces={"default": lambda hp: {"dropout": sample_dropout(hp)}},
    recipe_space=sample_weight_decay,
)
def small_cnn(io: ModelIO, *, dropout: float = 0.3) -> Tensor:
    """Three 3x3 convolutions with batch norm, as a baseline with no fixed transform.

    Args:
        dropout: The fraction of features dropped in training.

    >>> small_cnn().count_params()
    55002
    """
    x = pad_to_size(io.scale_images(), 4)
    for index, filters in enumerate((16, 32), start=1):
        x = apply_conv_block(x, filters, 3, "same", f"conv{index}")
        x = keras.layers.MaxPooling2D(name=f"pool{index}")(x)
    x = apply_conv_block(x, 64, 3, "same", "conv3")
    return io.apply_head(keras.layers.Flatten(name="flatten")(x), dropout)
