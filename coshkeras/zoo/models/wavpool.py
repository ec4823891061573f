"""WavPool (arXiv:2306.08734): dense layers on wavelet details, pooled in three dimensions."""

from typing import Any

from coshkeras.zoo.blocks import ModelIO, sample_dropout
from coshkeras.zoo.lazy import Tensor, keras, layers
from coshkeras.zoo.registry import zoo_model


def _sample_sizes(hp: Any, *hidden_size_range: int) -> dict[str, Any]:
    return {
        "hidden_size": hp.Int("hidden_size", *hidden_size_range),
        "pool_size": hp.Int("pool_size", 2, 4),
        "hidden_scaling": hp.Boolean("hidden_scaling", default=True),
    }


def _sample_default_space(hp: Any) -> dict[str, Any]:
    return _sample_sizes(hp, 128, 768, 64) | {
        "pool_strides": hp.Int("pool_strides", 1, 2),
        "wavelet": hp.Choice("wavelet", ["haar", "db2", "bior1.3"]),
        "dropout": sample_dropout(hp),
    }


def _sample_paper_space(hp: Any) -> dict[str, Any]:
    sizes = _sample_sizes(hp, 200, 300)
    return sizes | {"pool_strides": sizes["pool_size"]}


@zoo_model(
    parameter_count=200_062,
    learning_rate=0.003,
    spaces={"default": _sample_default_space, "paper": _sample_paper_space},
)
def wavpool(
    io: ModelIO,
    *,
    hidden_size: int = 268,
    pool_size: int = 2,
    hidden_scaling: bool = True,
    pool_strides: int = 1,
    wavelet: str = "haar",
    dropout: float = 0.0,
) -> Tensor:
    """WavPool: dense layers on each level of a wavelet pyramid, max-pooled across levels.

    Args:
        hidden_size: Units for each orientation of the finest level.
        pool_size: The size of the cubic pooling window.
        hidden_scaling: Whether level ℓ has `hidden_size // ℓ` units.
        pool_strides: 1 follows the paper's text, and lets every level and orientation learn.
            `pool_size` gives the published networks, which drop some of them.
        wavelet: Any discrete wavelet that PyWavelets names.
        dropout: The fraction of pooled features dropped in training.

    >>> wavpool(pool_strides=2).count_params()
    186722
    """
    x = io.scale_images()
    _approximation, *details = layers.WaveletMRD(wavelet, name="pyramid")(x)
    levels = []
    for level, x in zip(range(len(details), 0, -1), details, strict=True):
        units = max(hidden_size // level, 1) if hidden_scaling else hidden_size
        levels.append(layers.MicroWav(units, name=f"level{level}")(x))
    x = layers.WavPool3D(pool_size, pool_strides, name="pool")(levels)
    x = keras.layers.Flatten(name="flatten")(x)
    return io.apply_head(x, dropout)
