"""CoShNet (arXiv:2208.06882): shearlets, then a small complex network."""

from typing import Any

from coshkeras.zoo.blocks import (
    HEAD_PREFIX,
    ModelIO,
    downscale_to_fit,
    pad_to_size,
    sample_weight_decay,
)
from coshkeras.zoo.lazy import Tensor, layers
from coshkeras.zoo.registry import zoo_model


def _sample_compression(hp: Any) -> dict[str, Any]:
    return {"dcf": hp.Boolean("dcf"), "tensor_train": hp.Boolean("tensor_train")}


@zoo_model(
    parameter_count=1_366_390,
    learning_rate=0.003,
    feature_layer="conv2",
    spaces={"default": _sample_compression},
    recipe_space=sample_weight_decay,
)
def coshnet(
    io: ModelIO, *, dcf: bool = False, tensor_train: bool = False, max_size: int | None = 64
) -> Tensor:
    """CoShNet: complex shearlets, two complex convolutions and two complex dense layers.

    Args:
        dcf: Whether both convolutions use three Fourier-Bessel bases.
        tensor_train: Whether the first dense layer is a tensor train of rank 8.
        max_size: A larger height or width is first downscaled to this. The shearlets scale with
            the image, so they pass almost no finer detail. `None` disables downscaling.

    >>> coshnet(tensor_train=True).count_params()
    142390
    """
    return _build_network(io, dcf, tensor_train, max_size)


@zoo_model(
    parameter_count=49_990,
    learning_rate=0.01,
    feature_layer="conv2",
    recipe_space=sample_weight_decay,
)
def tiny_coshnet(
    io: ModelIO, *, dcf: bool = True, tensor_train: bool = True, max_size: int | None = 64
) -> Tensor:
    """CoShNet with Fourier-Bessel convolutions and a tensor-train dense layer.

    The arguments are those of `coshnet`. Both compressed layers are complex-valued, as in the
    paper; its authors' code runs two real layers side by side.

    >>> tiny_coshnet((64, 64, 3), classes=5).count_params()
    57085
    """
    return _build_network(io, dcf, tensor_train, max_size)


def _build_network(io: ModelIO, dcf: bool, tensor_train: bool, max_size: int | None) -> Tensor:
    x = io.scale_images(mean=0.5043, deviation=1.1458)
    x = pad_to_size(downscale_to_fit(x, max_size, "shrink"), 32)

    conv_options: dict[str, Any] = {"kernel_size": 5, "activation": "relu", "pool_size": 2}
    x = layers.ShearletConv2D(30, num_bases=3 if dcf else None, name="conv1", **conv_options)(x)
    if dcf:
        x = layers.DCFConv(50, num_bases=3, complex_valued=True, name="conv2", **conv_options)(x)
    else:
        x = layers.ComplexConv2D(50, name="conv2", **conv_options)(x)
    x = layers.ComplexFlatten(channel_major=True, name="flatten")(downscale_to_fit(x, 5, "grid"))

    if tensor_train:
        x = layers.TTDense(500, 8, (50, 25), (20, 25), True, activation="relu", name="dense")(x)
    else:
        x = layers.ComplexDense(500, "relu", name="dense")(x)
    if io.include_top:
        # With fewer than ten units, a few dead ReLUs would block every gradient.
        x = layers.ComplexDense(max(io.classes, 10), "relu", name=f"{HEAD_PREFIX}_complex")(x)
    return io.apply_head(x)
