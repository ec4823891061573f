"""Helpers that the tests share."""

import ast
import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import keras
import numpy as np
import pytest
from PIL import Image

from coshkeras import zoo
from coshkeras.data import Dataset, Split

ROOT = Path(__file__).parent.parent
REFERENCE = Path(os.environ.get("COSHKERAS_SHARED", ROOT.parent / "shared")) / "reference"
FASHION_MNIST = Path(os.environ.get("COSHKERAS_FASHION_MNIST", "/usr/share/datasets/fashion-mnist"))
# The members of the shearlite family differ only in a table, so the narrowest stands for all.
MODELS = [name for name in zoo.list_models() if name not in ("shearlite_medium", "shearlite_large")]

needs_fashion_mnist = pytest.mark.skipif(
    not FASHION_MNIST.is_dir(), reason="set COSHKERAS_FASHION_MNIST to a directory of its IDX files"
)


def load_reference(name):
    if not (REFERENCE / name).exists():
        pytest.skip("the authors' reference arrays are absent; set COSHKERAS_SHARED")
    return np.load(REFERENCE / name)


def random_normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape).astype("float32")


def to_numpy(x):
    return x if isinstance(x, np.ndarray) else np.asarray(keras.ops.convert_to_numpy(x))


def assert_close(actual, expected, tolerance=2e-5):
    """Assert equality to within `tolerance` of the largest expected value."""
    for pair in zip(keras.tree.flatten(actual), keras.tree.flatten(expected), strict=True):
        actual_array, expected_array = map(to_numpy, pair)
        assert actual_array.shape == expected_array.shape
        assert np.isfinite(actual_array).all()
        scale = max(np.abs(expected_array).max(), 1e-3)
        np.testing.assert_allclose(actual_array, expected_array, rtol=0, atol=tolerance * scale)


def randomize_weights(layer):
    """Assign distinct random values to every trainable weight, including biases."""
    for seed, weight in enumerate(layer.trainable_weights):
        weight.assign(0.3 * random_normal(*weight.shape, seed=seed))
    return layer


def compile_inference(layer):
    """Return the layer's inference function on NumPy arrays, under XLA where the backend has it."""
    model = keras.Sequential([layer])
    model.compile(jit_compile=keras.backend.backend() != "torch")
    return model.predict_on_batch


def compute_gradients(layer, inputs, training=False):
    """Return the input and weight gradients of a fixed random projection of the output."""
    flat_inputs = [keras.ops.convert_to_tensor(x) for x in keras.tree.flatten(inputs)]
    arguments = [
        *flat_inputs,
        *(keras.ops.convert_to_tensor(to_numpy(w)) for w in layer.trainable_variables),
    ]

    def compute_loss(values):
        x = keras.tree.pack_sequence_as(inputs, values[: len(flat_inputs)])
        state = [v.value for v in layer.non_trainable_variables]
        outputs, _ = layer.stateless_call(values[len(flat_inputs) :], state, x, training=training)
        return sum(
            keras.ops.sum(keras.ops.multiply(y, random_normal(*y.shape)))
            for y in keras.tree.flatten(outputs)
        )

    if keras.backend.backend() == "jax":
        import jax

        gradients = jax.jit(jax.grad(compute_loss))(arguments)
    elif keras.backend.backend() == "torch":
        import torch

        arguments = [tensor.requires_grad_() for tensor in arguments]
        gradients = torch.autograd.grad(compute_loss(arguments), arguments, materialize_grads=True)
    else:
        import tensorflow as tf

        with tf.GradientTape() as tape:
            tape.watch(arguments)
            value = compute_loss(arguments)
        gradients = tape.gradient(value, arguments, unconnected_gradients="zero")
    gradients = [to_numpy(keras.ops.convert_to_tensor(gradient)) for gradient in gradients]
    return gradients[: len(flat_inputs)], gradients[len(flat_inputs) :]


def make_stripes(count, classes=3, size=8, seed=0):
    """Return an easy split, in which the position of a bright row determines the class."""
    labels = np.arange(count, dtype="int32") % classes
    images = np.random.default_rng(seed).integers(0, 60, (count, size, size, 1), dtype="uint8")
    images[np.arange(count), 2 * labels] = 255
    return Split(images, labels)


def make_stripes_dataset(count=90):
    return Dataset(make_stripes(count), make_stripes(30, seed=1), ["top", "middle", "low"])


def run_python(*arguments, cwd=None, check=True, **variables):
    """Run a fresh interpreter, with these environment variables, and return the result."""
    result = subprocess.run(
        [sys.executable, *map(str, arguments)],
        env={
            **os.environ,
            "PYTHONPATH": os.pathsep.join(map(str, [ROOT, ROOT / "tests"])),
            **variables,
        },
        cwd=cwd,
        capture_output=True,
        text=True,
        timeout=600,
    )
    assert result.returncode == 0 or not check, result.stdout + result.stderr
    return result


def write_class_directories(root, split, names="abc"):
    for index, (image, label) in enumerate(zip(split.images, split.labels, strict=True)):
        (root / names[label]).mkdir(parents=True, exist_ok=True)
        Image.fromarray(image.squeeze()).save(root / names[label] / f"{index:03}.png")
    return root


def find_examples(page):
    """Return the (language, text) of each runnable example: Python, or `coshkeras` commands."""
    text = re.sub(r"  # .*", "", page.read_text())  # A comment does not make an example differ.
    blocks = re.findall(r"^```(python|console|sh)\n(.*?)^```", text, re.S | re.M)
    return [block for block in blocks if block[0] == "python" or find_commands(block[1])]


def list_example_steps(page):
    """Return each command and each Python example of a page, ignoring the layout of the code."""
    return [
        step
        for language, text in find_examples(page)
        for step in (
            [ast.unparse(ast.parse(text))] if language == "python" else find_commands(text)
        )
    ]


def find_commands(text):
    return re.findall(r"(?:^(?:\$ )?|&& \.venv/bin/)coshkeras (.*)", text, re.M)


def run_examples(page):
    """Run a page's examples in order, in the working directory, training for at most two epochs."""
    from coshkeras.cli import main

    keras.config.set_max_epochs(2)
    namespace = {}
    if "README" in page.name:  # These stand in for the reader's own files.
        write_class_directories(Path("photos"), make_stripes(30, size=32))
        Image.new("RGB", (90, 70), "teal").save("new_photo.jpg")
    for language, text in find_examples(page):
        if language == "python":
            exec(text, namespace)
        for line in find_commands(text) if language != "python" else ():
            arguments = shlex.split(line, comments=True)
            if arguments[0] == "train" and not re.search("--(data|train-size|validation)", line):
                arguments += ["--train-size", "200"]  # A tenth of the sample is enough to run it.
            assert main(arguments) == 0, line
