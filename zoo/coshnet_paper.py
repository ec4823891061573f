"""The CoShNet paper's experiments. Every score is that of the last epoch."""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import keras
import numpy as np
from scipy import ndimage

from coshkeras import layers, zoo
from coshkeras.data import Dataset, Split
from coshkeras.runs.environment import describe_environment
from coshkeras.training import Recipe, evaluate, fit, get_recipe, train
from harness import Record
from harness.experiments import PEAK_SCALING, Experiment, load_experiment_dataset

BUILDERS = {"base": "coshnet", "tiny": "tiny_coshnet"}


def load_paper_split(name: str, image_count: int, seed: int = 0) -> Dataset:
    """Return the official split for 60,000 images, and otherwise a subset of the swapped one."""
    data = load_experiment_dataset(name)
    return data if image_count == 60_000 else data.swapped().with_train_size(image_count, seed=seed)


def train_zoo_model(
    builder: str,
    dataset_name: str = "fashion_mnist",
    image_count: int = 10_000,
    seed_count: int = 3,
    arguments: dict[str, Any] | None = None,
    **recipe_changes: Any,
) -> Iterator[Record]:
    recipe = get_recipe("paper", images=image_count, **recipe_changes)
    arguments = PEAK_SCALING | (arguments or {})
    for seed in range(seed_count):
        data = load_paper_split(dataset_name, image_count, seed)
        yield train(builder, data, recipe, seed=seed, arguments=arguments).record


def make_record(model: keras.Model, test: Split, seed: int, **entries: Any) -> Record:
    """Return the record of a model that was trained by `fit` instead of `train`."""
    return {
        "test_accuracy": evaluate(model, test).accuracy,
        "parameters": sum(math.prod(weight.shape) for weight in model.trainable_weights),
        "seed": seed,
        **entries,
        **describe_environment(),
    }


def train_custom_model(
    build_model: Callable[[], keras.Model], recipe: Recipe | None = None, seed_count: int = 3
) -> Iterator[Record]:
    data = load_paper_split("fashion_mnist", 10_000)
    for seed in range(seed_count):
        keras.utils.set_random_seed(seed)
        model = build_model()
        history = fit(model, data.train, recipe or Recipe(), seed=seed)
        yield make_record(model, data.test, seed, history=history)


class StepDecayRecipe(Recipe):
    """Table 3's schedule: five epochs at a learning rate of 0.01, then 0.002."""

    def make_optimizer(self, steps_per_epoch: int) -> keras.Optimizer:
        schedule = keras.optimizers.schedules.PiecewiseConstantDecay(
            [5 * steps_per_epoch], [0.01, 0.002]
        )
        return keras.optimizers.Adam(schedule)


class WarmupRecipe(Recipe):
    """A constant learning rate, after a linear warm-up of two epochs."""

    def make_optimizer(self, steps_per_epoch: int) -> keras.Optimizer:
        assert self.learning_rate is not None
        schedule = keras.optimizers.schedules.PolynomialDecay(
            self.learning_rate / 100, 2 * steps_per_epoch, self.learning_rate
        )
        return keras.optimizers.Adam(schedule)


def measure_dead_units(recipe: Recipe) -> Iterator[Record]:
    """Train `coshnet`, and record the fraction of dense ReLUs that are 0 on all training images."""
    data = load_paper_split("fashion_mnist", 10_000)
    run = train("coshnet", data, recipe, arguments=PEAK_SCALING)
    outputs = {name: run.model.get_layer(name).output for name in ("dense", "top_complex")}
    activations = keras.Model(run.model.input, outputs).predict(data.train.images, 128, verbose=0)
    fractions = {name: float(np.mean(~x.any(axis=0))) for name, x in activations.items()}
    yield {**run.record, "dead": fractions}


def build_with_random_cores() -> keras.Model:
    """Build `tiny_coshnet` with each core drawn as a Glorot matrix, instead of from the TT-SVD."""
    model = zoo.tiny_coshnet(**PEAK_SCALING)
    dense = model.get_layer("dense")
    for core in dense.cores:
        rank, input_size, output_size, next_rank = core.shape
        matrix = dense.kernel_initializer((rank * input_size, output_size * next_rank))
        core.assign(keras.ops.reshape(matrix, core.shape))
    return model


def build_without_shearlets(builder: str) -> keras.Model:
    """Build a CoShNet whose first convolution takes the image, with an imaginary part of 0."""
    model = zoo.build_model(builder, **PEAK_SCALING)
    x = model.get_layer("padding").output
    x = keras.ops.concatenate([x, 0 * x], axis=-1)
    if builder == "coshnet":
        x = layers.ComplexConv2D(30, 5, activation="relu", pool_size=2)(x)
    else:
        x = layers.DCFConv(30, 5, complex_valued=True, activation="relu", pool_size=2)(x)
    for layer in model.layers[model.layers.index(model.get_layer("conv2")) :]:
        x = layer(x)
    return keras.Model(model.input, x)


def perturb_images(split: Split, seed: int) -> Split:
    """Apply Figure 11's Gaussian blur of σ up to 0.75, then noise of variance 10."""
    generator = np.random.default_rng(seed)
    images = split.images.astype("float32")
    for image, sigma in zip(images, generator.uniform(0, 0.75, len(images)), strict=True):
        image[:] = ndimage.gaussian_filter(image, (sigma, sigma, 0))
    images += 10**0.5 * generator.standard_normal(images.shape, np.float32)
    return Split(images.round().clip(0, 255).astype("uint8"), split.labels)


def measure_robustness(builder: str, training_condition: str) -> Iterator[Record]:
    data = load_paper_split("fashion_mnist", 10_000)
    perturbed_test = perturb_images(data.test, seed=1)
    if training_condition == "perturbed":
        data = replace(data, train=perturb_images(data.train, seed=0))
    for seed in range(3):
        run = train(builder, data, "paper", seed=seed, arguments=PEAK_SCALING)
        yield {**run.record, "perturbed_accuracy": evaluate(run.model, perturbed_test).accuracy}


_train_base = partial(train_zoo_model, "coshnet")
_build_tiny = partial(zoo.tiny_coshnet, **PEAK_SCALING)
EXPERIMENTS: dict[str, Experiment] = {
    **{
        f"table2-{size}-{name}-{count // 1000}k": partial(train_zoo_model, builder, name, count)
        for count in (10_000, 60_000)
        for name in ("fashion_mnist", "mnist")
        for size, builder in BUILDERS.items()
    },
    "table2-base-fashion_mnist-10k": partial(_train_base, seed_count=5),
    "table3-tiny-20": partial(train_custom_model, _build_tiny, StepDecayRecipe(epochs=20)),
    "table3-tiny-80": partial(
        train_custom_model, _build_tiny, StepDecayRecipe(epochs=80), seed_count=1
    ),
    "table3-base-80": partial(_train_base, epochs=80, seed_count=1),
    **{
        f"table6-batch-{size}": partial(_train_base, seed_count=1, batch_size=size)
        for size in (32, 256, 1024)
    },
    **{
        f"table6-rate-{rate}": partial(_train_base, seed_count=1, learning_rate=rate)
        for rate in (0.003, 0.01)
    },
    **{
        f"table7-{count // 1000}k": partial(_train_base, image_count=count)
        for count in (1000, 2000, 3000, 5000)
    },
    "why-1k-batch-32": partial(_train_base, image_count=1000, batch_size=32),
    "why-1k-epochs-80": partial(_train_base, image_count=1000, epochs=80),
    "why-rate-0.001": partial(measure_dead_units, Recipe()),
    "why-rate-0.01": partial(measure_dead_units, Recipe(learning_rate=0.01)),
    "why-rate-0.01-warm": partial(measure_dead_units, WarmupRecipe(learning_rate=0.01)),
    **{
        f"figure11-{size}-{condition}": partial(measure_robustness, builder, condition)
        for size, builder in BUILDERS.items()
        for condition in ("clean", "perturbed")
    },
    "ablation-dcf": partial(_train_base, arguments={"dcf": True}),
    "ablation-tt": partial(_train_base, arguments={"tensor_train": True}),
    "ablation-random_cores": partial(train_custom_model, build_with_random_cores),
    **{
        f"ablation-no_shearlets-{size}": partial(
            train_custom_model, partial(build_without_shearlets, builder)
        )
        for size, builder in BUILDERS.items()
    },
}
