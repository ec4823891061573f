"""Time every layer's forward pass beside its peers: `python -m benchmarks.layers [NAME ...]`.

Our layers and Keras's built-in ones run under XLA on TensorFlow. Peers are black boxes.
"""

import math
import sys
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import complexnn
import keras
import numpy as np
import ptwt
import pywt
import tensorflow as tf
import tltorch
import torch
import torchcvnn.nn
from coshrem.shearletsystem import EdgeSystem
from cplxmodule import Cplx, cplx, nn

from benchmarks.torch_baselines import TorchCoShRem
from coshkeras import layers
from harness import Record
from harness.timing import save_record, time_short_calls

vars(np)["complex_"] = np.complex128  # pycoshrem still uses this name, which NumPy 2 removed.

Shapes = Sequence[tuple[int, ...]]
Peers = dict[str, Callable[[], object]]
# A layer's factory, its input shapes, the values held for each input value, and its peers' factory.
Case = tuple[Callable[[], Any], Shapes, int, Callable[[np.ndarray], Peers]]

IMAGE_SHAPES = [(28, 28, 1), (64, 64, 3), (224, 224, 3)]
# Layers inside a network get feature maps of the same three sizes, or their flattened width.
MAP_SHAPES = [(28, 28, 32), (64, 64, 32), (224, 224, 32)]
SIGNAL_SHAPES = [(128, 32), (1024, 32), (8192, 32)]
VOLUME_SHAPES = [(12, 12, 12, 32), (32, 32, 32, 32)]
VECTOR_SHAPES = [(784,), (12_288,), (150_528,)]
BATCH_SIZES = (1, 32, 512)
MEMORY_FORMATS = dict.fromkeys((2, 3), torch.contiguous_format) | {
    4: torch.channels_last,
    5: torch.channels_last_3d,
}
MAX_VALUE_COUNT = 2**28  # Larger cases would need gigabytes for each candidate.


def compile_layer(layer: Any, x: Any) -> Callable[[], object]:
    """Return an XLA-compiled call of `layer`, on inputs of its own structure made from `x`."""
    training = isinstance(layer, layers.ComplexDropout)  # It does nothing otherwise.
    if isinstance(layer, layers.WavPool3D):
        x = [x[..., : x.shape[-1] // level] for level in (4, 3, 2, 1)]
    if isinstance(layer, layers.ComplexConcatenate):
        x = [x, -x]
    if isinstance(layer, layers.InverseShearletMRD):
        x = [
            np.tile(x, shape[3] // x.shape[3])
            for shape in layers.ShearletMRD().compute_output_shape(x.shape)
        ]
    if layer is layers.InverseWaveletMRD:
        layer, x = layer(x.shape[1:3], "db3"), layers.WaveletMRD("db3")(x)
    x = keras.tree.map_structure(tf.constant, x)
    layer(keras.tree.map_structure(lambda tensor: tensor[:1], x))
    function = tf.function(partial(layer, training=training), jit_compile=True, autograph=False)
    return partial(function.get_concrete_function(x), x)


def to_channels_first(x: np.ndarray) -> torch.Tensor:
    return torch.from_numpy(x).movedim(-1, 1)


def to_cplx(x: np.ndarray) -> Cplx:
    """Convert `x`, with channels last in memory where PyTorch supports that faster format."""
    return Cplx(
        *(
            part.contiguous(memory_format=MEMORY_FORMATS[x.ndim])
            for part in to_channels_first(x).chunk(2, 1)
        )
    )


def make_coshrem_peers(x: np.ndarray) -> Peers:
    system = EdgeSystem(*x.shape[1:3], alpha=0.5, octaves=1, normalize=False)
    planes = x.transpose(0, 3, 1, 2).reshape(-1, *x.shape[1:3])
    return {
        "pycoshrem": lambda: [system._transform(plane) for plane in planes],
        "torch.fft": partial(
            TorchCoShRem(*x.shape[1:3]).forward, to_channels_first(x).contiguous()
        ),
    }


def make_wavelet_peers(wavelet: str, x: np.ndarray) -> Peers:
    planes = to_channels_first(x).contiguous()
    levels = pywt.dwtn_max_level(x.shape[1:3], wavelet)
    return {
        "PyWavelets": partial(pywt.wavedec2, planes.numpy(), wavelet),
        "ptwt": partial(ptwt.wavedec2, planes, wavelet, mode="symmetric", level=levels),
    }


def make_complex_dense_peers(x: np.ndarray) -> Peers:
    return {
        "cplxmodule": partial(nn.CplxLinear(x.shape[1] // 2, 192), to_cplx(x)),
        "keras-complex": compile_layer(complexnn.dense.ComplexDense(192), x),
    }


def make_convolution_case(
    shapes: Shapes, filters: int, size: int, padding: str = "valid", groups: int = 1
) -> Case:
    """Return the case of a complex convolution on `shapes`, which have 16 complex channels."""
    rank = len(shapes[0]) - 1

    def make_peers(x: np.ndarray) -> Peers:
        # cplxmodule has no causal padding, so its input comes padded, at no cost to it.
        padded = np.pad(x, [(0, 0), (size - 1, 0), (0, 0)]) if padding == "causal" else x
        module = getattr(nn, f"CplxConv{rank}d")(16, filters, size, groups=groups)
        peers: Peers = {
            "cplxmodule": partial(module.to(memory_format=MEMORY_FORMATS[x.ndim]), to_cplx(padded))
        }
        if groups == 1:  # keras-complex has no groups.
            layer_class = getattr(complexnn.conv, f"ComplexConv{rank}D")
            peers["keras-complex"] = compile_layer(layer_class(filters, size, padding=padding), x)
        return peers

    layer_class = getattr(layers, f"ComplexConv{rank}D")
    return (
        partial(layer_class, filters, size, padding=padding, groups=groups),
        shapes,
        5,
        make_peers,
    )


def make_transposed_peers(x: np.ndarray) -> Peers:
    # cplxmodule's own module fails on this PyTorch, so this calls the function behind it.
    peer = nn.CplxConvTranspose2d(16, 24, 3, bias=True).to(memory_format=torch.channels_last)
    keras_peer = complexnn.conv.ComplexConv2D(24, 3, strides=2, transposed=True)
    return {
        "cplxmodule": partial(
            cplx.conv_transpose2d, to_cplx(x), peer.weight, peer.bias, stride=2, groups=1
        ),
        "keras-complex": compile_layer(keras_peer, x),
    }


def make_pooling_peers(x: np.ndarray) -> Peers:
    return {"cplxmodule": partial(nn.CplxMaxPool2d(2), to_cplx(x))}


def make_concatenation_peers(x: np.ndarray) -> Peers:
    return {"cplxmodule": partial(cplx.cat, [to_cplx(x), to_cplx(-x)], dim=1)}


def make_layer_normalization_peers(x: np.ndarray) -> Peers:
    native = torch.complex(*torch.from_numpy(x).chunk(2, dim=-1))
    return {
        "keras-complex": compile_layer(complexnn.norm.ComplexLayerNorm(), x),
        "torchcvnn": partial(torchcvnn.nn.LayerNorm(native.shape[-1]), native),
    }


def make_tensor_train_peers(x: np.ndarray) -> Peers:
    layer = layers.TTDense(384)
    layer.build(x.shape)
    modes = tuple(layer.input_modes), tuple(layer.output_modes)
    ranks = [1, *(core.shape[-1] for core in layer.cores)]
    peer = tltorch.FactorizedLinear(
        *modes, factorization="blocktt", rank=ranks, implementation="factorized"
    )
    return {
        "tensorly-torch": partial(peer, torch.from_numpy(x)),
        "Dense": compile_layer(keras.layers.Dense(384), x),
    }


def make_no_peers(x: np.ndarray) -> Peers:
    return {}


CASES: dict[str, Case] = {
    "CoShRem": (layers.CoShRem, IMAGE_SHAPES, 40, make_coshrem_peers),
    "HaarMRD": (layers.HaarMRD, IMAGE_SHAPES, 1, partial(make_wavelet_peers, "haar")),
    "WaveletMRD": (
        partial(layers.WaveletMRD, "db3"),
        IMAGE_SHAPES,
        1,
        partial(make_wavelet_peers, "db3"),
    ),
    "ComplexDense": (partial(layers.ComplexDense, 192), VECTOR_SHAPES, 1, make_complex_dense_peers),
    "ComplexConv1D": make_convolution_case(SIGNAL_SHAPES, 24, 9),
    "ComplexConv1D-causal": make_convolution_case(SIGNAL_SHAPES, 24, 9, "causal"),
    "ComplexConv2D": make_convolution_case(MAP_SHAPES, 24, 5),
    "ComplexConv2D-3x3": make_convolution_case(MAP_SHAPES[:2], 24, 3),
    "ComplexConv2D-4-groups": make_convolution_case(MAP_SHAPES[:2], 24, 3, groups=4),
    "ComplexConv2D-depthwise": make_convolution_case(MAP_SHAPES[:2], 16, 3, groups=16),
    "ComplexConv3D": make_convolution_case(VOLUME_SHAPES, 24, 3),
    "ComplexConv2DTranspose": (
        partial(layers.ComplexConv2DTranspose, 24, 3, 2),
        MAP_SHAPES[:2],
        20,
        make_transposed_peers,
    ),
    "ComplexMaxPooling2D": (layers.ComplexMaxPooling2D, MAP_SHAPES, 5, make_pooling_peers),
    "ComplexConcatenate": (layers.ComplexConcatenate, MAP_SHAPES[:2], 5, make_concatenation_peers),
    "ComplexLayerNormalization": (
        layers.ComplexLayerNormalization,
        MAP_SHAPES[:2],
        5,
        make_layer_normalization_peers,
    ),
    "ShearletMRD": (layers.ShearletMRD, IMAGE_SHAPES, 150, make_no_peers),
    "InverseShearletMRD": (layers.InverseShearletMRD, IMAGE_SHAPES, 150, make_no_peers),
    "TTDense": (partial(layers.TTDense, 384), VECTOR_SHAPES, 1, make_tensor_train_peers),
    "DCFConv": (
        partial(layers.DCFConv, 48, 5),
        MAP_SHAPES,
        5,
        lambda x: {"Conv2D": compile_layer(keras.layers.Conv2D(48, 5), x)},
    ),
    "ShearletConv2D": (partial(layers.ShearletConv2D, 12, 5, 3), IMAGE_SHAPES, 24, make_no_peers),
    "PhaseCongruency": (layers.PhaseCongruency, IMAGE_SHAPES, 300, make_no_peers),
    "MicroWav": (
        partial(layers.MicroWav, 64),
        [(14, 14, 3), (32, 32, 9), (112, 112, 9)],
        1,
        make_no_peers,
    ),
    "ImageScaling": (layers.ImageScaling, IMAGE_SHAPES, 1, make_no_peers),
    "SoftRoot": (layers.SoftRoot, MAP_SHAPES, 5, make_no_peers),
    "AreaResizing": (partial(layers.AreaResizing, 20, 20), IMAGE_SHAPES, 1, make_no_peers),
    "ComplexBatchNormalization": (layers.ComplexBatchNormalization, MAP_SHAPES, 5, make_no_peers),
    "ComplexActivation": (
        partial(layers.ComplexActivation, "cardioid"),
        MAP_SHAPES,
        5,
        make_no_peers,
    ),
    "ModReLU": (layers.ModReLU, MAP_SHAPES, 5, make_no_peers),
    "ComplexDropout": (partial(layers.ComplexDropout, 0.5), MAP_SHAPES, 5, make_no_peers),
    "WavPool3D": (
        partial(layers.WavPool3D, 2, 1),
        [(3, 268), (3, 1000), (3, 4000)],
        3,
        make_no_peers,
    ),
    "InverseWaveletMRD": (lambda: layers.InverseWaveletMRD, IMAGE_SHAPES, 1, make_no_peers),
    "ComplexFlatten": (layers.ComplexFlatten, MAP_SHAPES, 5, make_no_peers),
}


@torch.no_grad()
def measure_layer(name: str) -> Iterator[Record]:
    make_layer, shapes, memory_factor, make_peers = CASES[name]
    for shape in shapes:
        layer = make_layer()
        for batch_size in BATCH_SIZES:
            if batch_size * math.prod(shape) * memory_factor <= MAX_VALUE_COUNT:
                x = np.random.default_rng(0).standard_normal((batch_size, *shape), np.float32)
                durations = time_short_calls({"ours": compile_layer(layer, x), **make_peers(x)})
                labels = {key: f"{1000 * seconds:.2f} ms" for key, seconds in durations.items()}
                print(name, shape, batch_size, labels, flush=True)
                yield {"shape": shape, "batch": batch_size, "seconds": durations}


if __name__ == "__main__":
    for name in sys.argv[1:] or CASES:
        cases = list(measure_layer(name))
        save_record(f"layer-{name}", f"python -m benchmarks.layers {name}", cases=cases)
