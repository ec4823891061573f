"""Compares ShearNet with `small_cnn` and a scattering network, under one recipe."""

from collections.abc import Callable, Iterator
from dataclasses import asdict, replace
from functools import partial
from typing import Any

import keras
import numpy as np

from coshkeras.data import Dataset, Split
from coshkeras.data.storage import build_in_chunks
from coshkeras.layers import ImageScaling, SoftRoot
from coshkeras.training import Batches, Recipe, fit, get_recipe, train
from coshkeras.training.augmentation import Augmentation
from coshkeras.zoo import small_cnn
from harness import Record
from harness.experiments import PEAK_SCALING, Experiment, load_experiment_dataset
from zoo.coshnet_paper import make_record

TASKS = [
    ("fashion_mnist", 60_000),
    ("fashion_mnist", 10_000),
    ("fashion_mnist", 1000),
    ("mnist", 1000),
]
CONTROL_SIZES = (1000, 10_000)
_MAX_SCATTERING_IMAGES = 100_000


def load_task(name: str, image_count: int) -> Iterator[tuple[int, Dataset, Recipe]]:
    """Yield each seed with its data and recipe. Small Fashion-MNIST tasks swap the splits."""
    data = load_experiment_dataset(name)
    if name == "fashion_mnist" and image_count < 60_000:
        # The test split excludes the 10,000 validation images that ShearNet was designed on.
        data = replace(data, train=data.test, test=data.with_validation(10_000, seed=0).train)
    gamma = 2.0 if image_count < 3000 else None  # Brightness does not separate these classes.
    recipe = get_recipe("thorough", images=image_count, flip=name != "mnist", gamma=gamma)
    for seed in range(1 if image_count == 60_000 else 3):
        yield seed, data.with_train_size(image_count, seed=seed), recipe


def train_zoo_model(builder: str, name: str, image_count: int) -> Iterator[Record]:
    for seed, data, recipe in load_task(name, image_count):
        yield train(builder, data, recipe, seed=seed, arguments=PEAK_SCALING).record


def train_square_root_control(image_count: int) -> Iterator[Record]:
    """Train `small_cnn` on the pixels' square roots, to isolate their part in ShearNet's lead."""
    for seed, data, recipe in load_task("fashion_mnist", image_count):
        keras.utils.set_random_seed(seed)
        model = keras.Sequential(
            [keras.Input((28, 28, 1)), ImageScaling("peak"), SoftRoot(), small_cnn(**PEAK_SCALING)]
        )
        fit(model, data.train, recipe.for_model("small_cnn"), seed=seed)
        yield make_record(model, data.test, seed)


def compute_scattering(images: np.ndarray) -> np.ndarray:
    """Return Kymatio's second-order, two-scale scattering: (N, height/4, width/4, 81·channels)."""
    import torch
    from kymatio.scattering2d.frontend.torch_frontend import ScatteringTorch2D

    device = "cuda" if torch.cuda.is_available() else "cpu"
    transform = ScatteringTorch2D(J=2, shape=images.shape[1:3]).to(device)

    def transform_chunk(rows: Any) -> np.ndarray:
        batch = torch.from_numpy(images[rows]).permute(0, 3, 1, 2).to(device).contiguous()
        return transform(batch / 255).flatten(1, 2).permute(0, 2, 3, 1).cpu().numpy()

    return build_in_chunks(len(images), transform_chunk)


def train_scattering_network(name: str, image_count: int) -> Iterator[Record]:
    """Train a linear head on a few precomputed augmented epochs, since the transform is slow."""
    for seed, data, recipe in load_task(name, image_count):
        copy_count = min(recipe.epochs, max(4, _MAX_SCATTERING_IMAGES // image_count))
        epochs = [
            Batches(
                data.train, image_count, seed=1000 * seed + index, augmentation=recipe.augmentation
            )[0]
            for index in range(copy_count)
        ]
        images, labels, _ = map(np.concatenate, zip(*epochs, strict=True))
        features = Split(compute_scattering(images), labels)

        keras.utils.set_random_seed(seed)
        layers = keras.layers
        norm = layers.BatchNormalization(momentum=0.9, epsilon=1e-8)
        head = [norm, layers.Flatten(), layers.Dropout(0.3), layers.Dense(10, "softmax")]
        model = keras.Sequential([keras.Input(features.images.shape[1:]), *head])
        # A linear head on thousands of features needs a lower learning rate than the recipe's.
        changes: dict[str, Any] = asdict(Augmentation()) | {"learning_rate": 0.001}
        head_recipe = replace(recipe, **changes, epochs=round(recipe.epochs / copy_count))
        fit(model, features, head_recipe, seed=seed)
        yield make_record(
            model, Split(compute_scattering(data.test.images), data.test.labels), seed
        )


_TRAINERS: dict[str, Callable[[str, int], Iterator[Record]]] = {
    "shearnet": partial(train_zoo_model, "shearnet"),
    "small_cnn": partial(train_zoo_model, "small_cnn"),
    "scattering": train_scattering_network,
}
EXPERIMENTS: dict[str, Experiment] = {
    f"beyond-{model}-{name}-{image_count // 1000}k": partial(function, name, image_count)
    for model, function in _TRAINERS.items()
    for name, image_count in TASKS
}
EXPERIMENTS |= {
    f"beyond-rooted_cnn-fashion_mnist-{count // 1000}k": partial(train_square_root_control, count)
    for count in CONTROL_SIZES
}
