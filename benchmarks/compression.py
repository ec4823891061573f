"""Compress a Fashion-MNIST CNN tenfold in three ways, and fine-tune each.

Usage: `KERAS_BACKEND=torch python -m benchmarks.compression [SOURCE]`. The two baselines get the
parameter count that `compress_model` chose for each layer, and all three train in the same loop.
"""

import argparse
from collections.abc import Callable
from typing import Any

import keras
import numpy as np
import tltorch
import torch

from coshkeras import zoo
from coshkeras.data import Dataset, load_dataset
from coshkeras.zoo.transfer import clone_with_state
from harness import Record
from harness.timing import save_record

SIZE, BATCH_SIZE, LEARNING_RATE = 0.1, 128, 0.003
EPOCHS, FINE_TUNING_EPOCHS = 5, 2


def build_cnn() -> keras.Model:
    return keras.Sequential(
        [
            keras.Input((28, 28, 1)),
            keras.layers.Rescaling(1 / 255),
            keras.layers.Conv2D(16, 5, padding="same", activation="relu", name="conv1"),
            keras.layers.MaxPooling2D(),
            keras.layers.Conv2D(32, 5, padding="same", activation="relu", name="conv2"),
            keras.layers.MaxPooling2D(),
            keras.layers.Flatten(),
            keras.layers.Dense(128, "relu", name="dense"),
            keras.layers.Dense(10, "softmax", name="head"),
        ]
    )


def train_model(model: keras.Model, data: Dataset, epochs: int) -> None:
    keras.utils.set_random_seed(0)
    step_count = epochs * -(-len(data.train) // BATCH_SIZE)
    schedule = keras.optimizers.schedules.CosineDecay(LEARNING_RATE, step_count)
    model.compile(keras.optimizers.Adam(schedule), "sparse_categorical_crossentropy")
    model.fit(data.train.images, data.train.labels, BATCH_SIZE, epochs, verbose=0)


def compute_accuracy(model: keras.Model, data: Dataset) -> float:
    predictions = model.predict(data.test.images, 500, verbose=0).argmax(axis=1)
    return float(np.mean(predictions == data.test.labels))


def factorize_low_rank(layer: Any, kernel_size: int) -> keras.Layer:
    """Return two layers from the truncated SVD of the kernel, with about `kernel_size` weights."""
    kernel, bias = layer.get_weights()
    matrix = kernel.reshape(-1, len(bias))
    rank = max(1, round(kernel_size / sum(matrix.shape)))
    left, values, right = np.linalg.svd(matrix, full_matrices=False)
    left, right = (left * values**0.5)[:, :rank], (values[:, None] ** 0.5 * right)[:rank]
    if isinstance(layer, keras.layers.Dense):
        first = keras.layers.Dense(rank, use_bias=False)
    else:
        first = keras.layers.Conv2D(rank, layer.kernel_size, padding=layer.padding, use_bias=False)
    second = keras.layers.Dense(len(bias), layer.activation)
    pair = keras.Sequential([keras.Input(layer.input.shape[1:]), first, second])
    pair.set_weights([left.reshape(*kernel.shape[:-1], rank), right, bias])
    return pair


def factorize_with_tltorch(layer: Any, kernel_size: int) -> keras.Layer:
    """Return a block tensor train for a dense layer, or a Tucker form for a convolution."""
    kernel, bias = map(torch.from_numpy, layer.get_weights())
    fraction, is_dense = kernel_size / kernel.numel(), kernel.ndim == 2
    if is_dense:
        module: Any = torch.nn.Linear(*kernel.shape)
        module.load_state_dict({"weight": kernel.T, "bias": bias})
        module = tltorch.FactorizedLinear.from_linear(module, fraction, factorization="blocktt")
    else:
        side, _, input_channels, filters = kernel.shape
        module = torch.nn.Conv2d(input_channels, filters, side, padding=side // 2)
        module.load_state_dict({"weight": kernel.permute(3, 2, 0, 1), "bias": bias})
        module = tltorch.FactorizedConv.from_conv(module, fraction, factorization="tucker")
    shape = (layer.output.shape[-1], *layer.output.shape[1:-1])
    steps = [keras.layers.TorchModuleWrapper(module, output_shape=(None, *shape))]
    if not is_dense:
        steps = [keras.layers.Permute((3, 1, 2)), *steps, keras.layers.Permute((2, 3, 1))]
    activation = keras.layers.Activation(layer.activation)
    return keras.Sequential([keras.Input(layer.input.shape[1:]), *steps, activation])


def compare_methods(data: Dataset) -> Record:
    keras.utils.set_random_seed(0)
    original = build_cnn()
    train_model(original, data, EPOCHS)
    compressed, report = zoo.compress_model(original, SIZE)

    def replace_layers(factorize: Callable[[Any, int], keras.Layer]) -> keras.Model:
        sizes = {original.get_layer(row.name): row.size for row in report if row.relative_error}
        replacements = {
            layer: factorize(layer, size - layer.bias.shape[0]) for layer, size in sizes.items()
        }
        return clone_with_state(original, replacements)

    models = {
        "`compress_model`": compressed,
        "tensorly-torch": replace_layers(factorize_with_tltorch),
        "Truncated SVD": replace_layers(factorize_low_rank),
        "Uncompressed": original,
    }
    results = {}
    for name, model in models.items():
        result = {"parameters": model.count_params(), "before": compute_accuracy(model, data)}
        if model is not original:
            train_model(model, data, FINE_TUNING_EPOCHS)
            result["after"] = compute_accuracy(model, data)
        results[name] = result
        print(name, result, flush=True)
    return {"seed": 0, "layers": [row._asdict() for row in report], "models": results}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source", nargs="?", default="fashion_mnist", help="Fashion-MNIST's files")
    figures = compare_methods(load_dataset(parser.parse_args().source))
    save_record("compression", "KERAS_BACKEND=torch python -m benchmarks.compression", **figures)
