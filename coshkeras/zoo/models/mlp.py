"""A multilayer perceptron, as a baseline."""

from typing import Any

from coshkeras.zoo.blocks import ModelIO, sample_dropout
from coshkeras.zoo.lazy import Tensor, keras
from coshkeras.zoo.registry import zoo_model


def _sample_default_space(hp: Any) -> dict[str, Any]:
    hidden_size = hp.Int("hidden_size", 128, 768, 64)
    return {"hidden_size": hidden_size, "activation": "relu", "dropout": sample_dropout(hp)}


def _sample_paper_space(hp: Any) -> dict[str, Any]:
    return {"hidden_size": hp.Int("hidden_size", 200, 300), "activation": None}


@zoo_model(
    parameter_count=209_890,
    learning_rate=0.003,
    spaces={"default": _sample_default_space, "paper": _sample_paper_space},
)
def mlp(
    io: ModelIO, *, hidden_size: int = 264, activation: str | None = "relu", dropout: float = 0.0
) -> Tensor:
    """One hidden dense layer.

    Args:
        hidden_size: The number of hidden units.
        activation: `None` gives the WavPool paper's network, which is linear.
        dropout: The fraction of hidden units dropped in training.

    >>> mlp(hidden_size=100).count_params()
    79510
    """
    x = keras.layers.Flatten(name="flatten")(io.scale_images())
    return io.apply_head(keras.layers.Dense(hidden_size, activation, name="hidden")(x), dropout)
