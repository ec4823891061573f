"""Time each optional method of `coshkeras.ops`, on against off.

Usage: `python -m benchmarks.ops_tricks GROUP ...`. Models are compiled with Keras's defaults, on
the backend that KERAS_BACKEND names. A method is turned off by replacing it with the method that
would run without it. If there are several such methods, the fastest counts.
"""

import argparse
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple
from unittest import mock

import keras
import numpy as np

from coshkeras import layers, zoo
from coshkeras.ops import circular, convolution, decomposed, layout, tensor_train, wavelets
from coshkeras.ops import complex as complex_ops
from harness.timing import save_record, time_short_calls

BACKEND = keras.backend.backend()
CALLS = "fit", "predict"
JAX, TORCH, XLA = ("jax",), ("torch",), ("jax", "tensorflow")
ALL = "jax", "tensorflow", "torch"


def multiply_dense(matrix: np.ndarray, x: Any) -> Any:
    return keras.ops.matmul(matrix.astype("float32"), x)


def convolve_spectra(*arguments: Any) -> Any:
    is_xla = circular.is_compiled_by_xla(arguments[0])
    return (circular._convolve_by_dft_matrices if is_xla else circular._convolve_by_fft)(*arguments)


# Name: the function in `coshkeras.ops` to replace, then its possible replacements.
TRICKS: dict[str, tuple[Any, ...]] = {
    "Volumes as images": ("convolution._convolve_as_images", convolution.convolve_builtin),
    "Merged groups": (
        "convolution._convolve_merged_groups",
        convolution._convolve_each_group,
        convolution._convolve_all_groups,
    ),
    # At this length the DFT is never the cheaper method.
    "Convolution by DFT": ("convolution._compute_dft_length", lambda *arguments: 2**20),
    "Bases as a matrix": (
        "decomposed._convolve_bases_by_matrix",
        decomposed._convolve_expanded_bases,
    ),
    "Circulant, batch last": (
        "circular._convolve_by_circulants",
        convolve_spectra,
    ),
    "Native FFT": ("circular._convolve_by_fft", circular._convolve_by_dft_matrices),
    "Chunks": ("chunks.estimate_batch_size", lambda shape: 1),
    "Complex product by stacked parts": (
        "complex._multiply_stacked_parts",
        complex_ops._multiply_block_matrix,
    ),
    "Tensor train, batch last": (
        "tensor_train._contract_batch_last",
        tensor_train._contract_batch_first,
    ),
    "Separable transform, batch last": (
        "layout._transform_batch_last",
        layout._transform_batch_first,
    ),
    "Banded product": ("layout._multiply_banded", multiply_dense),
    "Haar by slices": ("wavelets._decompose_by_slices", wavelets._decompose_by_convolution),
    "Built-in 3D pool": ("wavelets._pool_builtin", wavelets._pool_each_axis),
}


class Comparison(NamedTuple):
    """A trick, and the backends and calls that use it in a workload."""

    trick: str
    backends: tuple[str, ...]
    calls: tuple[str, ...] = CALLS


class Workload(NamedTuple):
    """A zoo model's name or a layer's constructor, and the inputs of one timed call."""

    network: str | Callable[[], keras.Layer]
    shape: tuple[int, ...]
    comparisons: list[Comparison]
    batch_size: int = 32
    steps: int = 1


PREDICT, FIT = ("predict",), ("fit",)
MAPS = 28, 28, 32
MODELS = {
    "`tiny_coshnet`": Workload(
        "tiny_coshnet",
        (28, 28, 1),
        [
            Comparison("Circulant, batch last", JAX),
            Comparison("Convolution by DFT", JAX, FIT),
            Comparison("Tensor train, batch last", JAX),
        ],
        batch_size=128,
        steps=2,
    ),
    "`coshnet`": Workload(
        "coshnet",
        (28, 28, 1),
        [
            Comparison("Convolution by DFT", JAX),
            Comparison("Complex product by stacked parts", JAX),
        ],
        batch_size=128,
        steps=2,
    ),
    "`shearnet` at 64x64x3": Workload(
        "shearnet",
        (64, 64, 3),
        [
            Comparison("Native FFT", TORCH, PREDICT),
            Comparison("Chunks", ("jax", "torch"), PREDICT),
        ],
    ),
    "`wavpool`": Workload(
        "wavpool",
        (28, 28, 1),
        [
            Comparison("Haar by slices", JAX),
            Comparison("Built-in 3D pool", TORCH),
        ],
        batch_size=64,
        steps=32,
    ),
}
LAYERS = {
    "`ComplexConv3D`, 3x3x3": Workload(
        partial(layers.ComplexConv3D, 24, 3),
        (12, 12, 12, 32),
        [Comparison("Volumes as images", JAX)],
        batch_size=8,
    ),
    "`ComplexConv2D`, 4 groups": Workload(
        partial(layers.ComplexConv2D, 24, 3, groups=4), MAPS, [Comparison("Merged groups", JAX)]
    ),
    "`ComplexConv2D`, depthwise": Workload(
        partial(layers.ComplexConv2D, 16, 3, groups=16),
        MAPS,
        [Comparison("Merged groups", XLA)],
    ),
    "`DCFConv` at 14x14": Workload(
        partial(layers.DCFConv, 128, 5),
        (14, 14, 32),
        [Comparison("Bases as a matrix", JAX, FIT)],
    ),
    "`PhaseCongruency`": Workload(
        layers.PhaseCongruency, (64, 64, 1), [Comparison("Chunks", JAX, PREDICT)]
    ),
    "`ShearletMRD`": Workload(
        layers.ShearletMRD, (64, 64, 3), [Comparison("Chunks", JAX, PREDICT)]
    ),
    "`WaveletMRD` at 512x512x3": Workload(
        partial(layers.WaveletMRD, "db3", 2),
        (512, 512, 3),
        [
            Comparison("Separable transform, batch last", JAX, PREDICT),
            Comparison("Banded product", JAX, PREDICT),
        ],
        batch_size=4,
    ),
}
PHOTOS = {
    "`CoShRem` at 224x224x3": Workload(
        partial(layers.CoShRem, activation="modulus", pool_size=2),
        (224, 224, 3),
        [Comparison("Native FFT", TORCH, PREDICT)],
        batch_size=2,
    ),
}
GROUPS = {"models": MODELS, "layers": LAYERS, "photos": PHOTOS}


def build_call(workload: Workload, call: str) -> Callable[[], Any]:
    """Build and compile a new model, and return a function that runs `call` on it."""
    count = workload.batch_size * workload.steps
    images = np.random.default_rng(0).random((count, *workload.shape), "float32")
    if isinstance(workload.network, str):
        model = zoo.build_model(workload.network, input_shape=workload.shape)
        model.compile("adam", "sparse_categorical_crossentropy")
        arrays = [images, np.arange(count) % 10] if call == "fit" else [images]
        return partial(getattr(model, call), *arrays, batch_size=workload.batch_size, verbose=0)
    inputs = keras.Input(workload.shape)
    if call == "predict":
        return partial(keras.Model(inputs, workload.network()(inputs)).predict_on_batch, images)
    # The trainable slopes make the step compute the gradient of the layer's input too.
    slopes = keras.layers.PReLU(shared_axes=list(range(1, len(workload.shape))))
    model = keras.Model(inputs, workload.network()(slopes(inputs)))
    model.compile("adam", "mse")
    return partial(model.train_on_batch, images, np.zeros((count, *model.output_shape[1:]), "f"))


def build_patched_call(
    workload: Workload, call: str, target: str, replacement: Callable[..., Any]
) -> Callable[[], Any]:
    """Return `build_call`'s function, with `replacement` in place of `target` while it runs."""
    function = build_call(workload, call)
    with mock.patch(f"coshkeras.ops.{target}", side_effect=replacement) as spy:
        function()
    assert spy.called, f"{call} does not use {target}"
    return mock.patch(f"coshkeras.ops.{target}", replacement)(lambda: function())


def measure_workload(name: str, workload: Workload) -> Iterator[dict[str, Any]]:
    """Yield a row of the record for each trick and call that this backend uses."""
    for call in CALLS:
        tricks = [
            comparison.trick
            for comparison in workload.comparisons
            if BACKEND in comparison.backends and call in comparison.calls
        ]
        if not tricks:
            continue
        candidates = {("on", 0): build_call(workload, call)}
        for trick in tricks:
            target, *replacements = TRICKS[trick]
            for index, replacement in enumerate(replacements):
                candidates[trick, index] = build_patched_call(workload, call, target, replacement)
        passes = [time_short_calls(candidates) for _ in range(2)]
        seconds = {key: min(timings[key] for timings in passes) for key in candidates}
        for trick in tricks:
            off_seconds = min(value for key, value in seconds.items() if key[0] == trick)
            print(f"{trick}: {name} {call}: {off_seconds / seconds['on', 0]:.2f}x", flush=True)
            yield {
                "trick": trick,
                "case": f"{name}, `{call}`",
                "on_seconds": seconds["on", 0],
                "off_seconds": off_seconds,
                "default": True,
            }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("groups", nargs="+", choices=GROUPS, help="the workloads to time")
    for group in parser.parse_args().groups:
        rows = [row for item in GROUPS[group].items() for row in measure_workload(*item)]
        command = f"KERAS_BACKEND={BACKEND} python -m benchmarks.ops_tricks {group}"
        save_record(f"tricks-ops-{group}-{BACKEND}", command, tricks=rows)
