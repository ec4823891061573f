"""Run the WavPool paper's experiments, and the default search on the same images."""

from collections.abc import Callable, Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

from coshkeras.data import Dataset
from coshkeras.training import Recipe, train
from coshkeras.training.trainer import DivergedError
from coshkeras.tuning import CNNHyperModel, MLPHyperModel, WavPoolHyperModel, ZooHyperModel, tune
from coshkeras.tuning.search import configure_paper_final_run, resolve_trial_values
from harness import Record
from harness.experiments import PEAK_SCALING, Experiment, load_experiment_dataset, run_experiments

MODULE = "tuning.reproduce"
DATASET_NAMES = ("mnist", "fashion_mnist", "cifar10")
SEEDS = (0, 1, 2)
# Each network's hypermodel factory, and the paper's untuned arguments.
NETWORKS: dict[str, tuple[Callable[..., ZooHyperModel], dict[str, Any]]] = {
    "cnn": (CNNHyperModel, {}),
    "wavpool": (WavPoolHyperModel, {"hidden_size": 264, "pool_size": 3, "pool_strides": 3}),
    "mlp": (MLPHyperModel, {"activation": None}),
    "mlp_relu": (partial(MLPHyperModel, fixed={"activation": "relu"}), {"activation": "relu"}),
}


def train_final_models(
    builder: str, arguments: dict[str, Any], recipe: Recipe, data: Dataset, seeds: Iterable[int]
) -> Iterator[Record]:
    for seed in seeds:
        subsets, final_recipe = configure_paper_final_run(data, recipe, seed)
        try:
            run = train(
                builder, subsets, final_recipe, seed=seed, arguments=PEAK_SCALING | arguments
            )
            yield run.record
        except DivergedError:
            yield {"model": builder, "seed": seed, "diverged": True}


def run_search(hypermodel: ZooHyperModel, data: Dataset, name: str, seed: int = 0) -> Record:
    """Search in runs/`name`, and return the best trial's final record with every trial."""
    result = tune(hypermodel, data, Path("runs", name), arguments=PEAK_SCALING, seed=seed)
    assert result is not None  # Only a KerasTuner worker process gets None.
    return {**result.run.record, "trials": result.trials}


def train_untuned_network(network: str, dataset_name: str) -> Iterator[Record]:
    make_hypermodel, arguments = NETWORKS[network]
    data, recipe = (
        load_experiment_dataset(dataset_name, 1),
        Recipe(learning_rate=0.1, optimizer="sgd"),
    )
    return train_final_models(make_hypermodel().builder, arguments, recipe, data, SEEDS)


def run_paper_search(
    network: str, dataset_name: str, seed: int = 0, extra_seeds: Iterable[int] = SEEDS[1:]
) -> Iterator[Record]:
    """Search and retrain the best trial, and then repeat that final run with `extra_seeds`."""
    data = load_experiment_dataset(dataset_name, 1)
    hypermodel = NETWORKS[network][0](data.input_shape, space="paper")
    yield (record := run_search(hypermodel, data, f"tuned-{network}-{dataset_name}-{seed}", seed))
    arguments, recipe = resolve_trial_values(hypermodel, record["search"]["winner"]["values"])
    yield from train_final_models(hypermodel.builder, arguments, recipe, data, extra_seeds)


def run_default_search(dataset_name: str) -> Iterator[Record]:
    """Search and retrain on only the 10,000 training images of the paper's final run."""
    data = load_experiment_dataset(dataset_name, 1)
    hypermodel = WavPoolHyperModel(data.input_shape)
    yield (
        record := run_search(hypermodel, data.with_train_size(10_000), f"default-{dataset_name}")
    )
    arguments, _ = resolve_trial_values(hypermodel, record["search"]["winner"]["values"])
    for seed in SEEDS[1:]:
        subset, recipe = data.with_train_size(10_000, seed=seed), Recipe(**record["recipe"])
        yield train("wavpool", subset, recipe, seed=seed, arguments=PEAK_SCALING | arguments).record


EXPERIMENTS: dict[str, Experiment] = {
    **{f"default-wavpool-{name}": partial(run_default_search, name) for name in DATASET_NAMES},
    **{
        f"{variant}-{network}-{name}": partial(function, network, name)
        for variant, function in (("tuned", run_paper_search), ("untuned", train_untuned_network))
        for network in NETWORKS
        for name in DATASET_NAMES
    },
}
# This search can fail to find any learning rate that converges, so each seed repeats all of it.
del EXPERIMENTS["tuned-cnn-cifar10"]
EXPERIMENTS |= {
    f"tuned-cnn-cifar10-{seed}": partial(run_paper_search, "cnn", "cifar10", seed, extra_seeds=())
    for seed in SEEDS
}

if __name__ == "__main__":
    run_experiments(MODULE, EXPERIMENTS)
