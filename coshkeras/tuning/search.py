"""A complete search: the trials, then the best one retrained and scored once on test data."""

import copy
import json
import shutil
import sys
import time
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from keras_tuner import HyperParameters

from coshkeras import plots
from coshkeras.data import DataError, Dataset, load_dataset
from coshkeras.data.readers.tf_data import is_tf_dataset
from coshkeras.runs.directory import METRICS_FILE, TRIAL_LOG_FILE, RunDirectory, lock_run_directory
from coshkeras.training import Recipe, Run
from coshkeras.training.auto_config import choose_recipe
from coshkeras.training.config import resolve_training_config
from coshkeras.training.model_selection import AUTO, choose_model
from coshkeras.training.recipes import drop_unset
from coshkeras.training.trainer import DivergedError, Trainer
from coshkeras.tuning.hypermodels import AutoHyperModel, ZooHyperModel
from coshkeras.tuning.oracle import SearchJob, is_worker
from coshkeras.tuning.trial_log import Trial, TrialLog, write_trials_csv
from coshkeras.tuning.workers import run_remaining_trials
from coshkeras.utils.budget import Budget
from coshkeras.utils.io import PathLike
from coshkeras.utils.validation import InvalidArgumentError, check_choice, check_settings

_MAX_VALIDATION_IMAGES = 5000
_DEFAULT_TRIAL_EPOCHS, _FINAL_EPOCHS_PER_TRIAL_EPOCH = 20, 3


@dataclass(frozen=True)
class SearchResult:
    """Every trial, best first, and the final run of the best one."""

    trials: list[Trial]
    run: Run


def tune(
    model: str | ZooHyperModel,
    data: Dataset,
    out: PathLike,
    *,
    trials: int = 29,
    epochs: int | None = None,
    space: str = "default",
    protocol: str | None = None,
    arguments: dict[str, Any] | None = None,
    flash: int | str | None = None,
    ram: int | str | None = None,
    class_weights: bool = False,
    seed: int = 0,
    workers: int = 1,
    overwrite: bool = False,
    keep_image_size: bool = False,
    verbose: bool = False,
    notes: dict[str, Any] | None = None,
) -> SearchResult | None:
    """Search on validation data, retrain the best trial, and score it once on the test split.

    Args:
        model: The name of any builder, or one of the hypermodels. "auto" searches the learning
            rate, weight decay and dropout around the choices of `train("auto", ...)`.
        data: From `coshkeras.data.load_dataset`, or a finite `tf.data.Dataset` to pass to it.
        out: The output directory of the search and the final run. A search there resumes with its
            finished trials. Only `trials` may differ, to extend it.
        trials: The total number of trials. A space with fewer points is searched exhaustively.
        epochs: The number of epochs in a trial. Defaults to 20, or for "auto" to those of its
            recipe. The final run of "auto" is as long as a trial.
        space: "default", or "paper" for the WavPool paper's. A hypermodel has its own.
        protocol: Defaults to the space's name. "default" searches with a fifth of the training
            split held out, and retrains on all of it for three times as long. "paper" searches
            on 4,000 and 2,000 images, and retrains as the WavPool paper does.
        arguments: Builder arguments with a fixed value, which are not searched.
        flash: As for `train`. It needs the model "auto".
        ram: As for `train`.
        class_weights: Whether to weight the loss so that every class counts equally.
        seed: Determines the proposals, the subsets and the training.
        workers: The number of processes that run trials in parallel.
        overwrite: Whether to replace what `out` holds, once this search has finished.
        keep_image_size: Whether "auto" must keep the size of `data`.
        verbose: Whether to print a line for each trial.
        notes: Additional entries for the final run's record.

    Returns:
        The result, or `None` in a process that KerasTuner's environment variables make a worker.
    """
    data = load_dataset(data, seed=seed) if is_tf_dataset(data) else data
    if len(data.class_names) == 1:
        raise DataError(
            f"A search needs at least 2 classes. Received: the single class {data.class_names[0]!r}"
        )
    if (budget := Budget.parse_limits(flash, ram)) and model != AUTO:
        raise InvalidArgumentError("model", "must be auto for a budget", model)
    if model == AUTO:
        builder, arguments, data, _, changes = choose_model(
            data, arguments or {}, budget=budget, keep_image_size=keep_image_size
        )
        recipe = choose_recipe(data.train, **{**changes, **drop_unset({"epochs": epochs})})
        epochs, class_count = recipe.epochs, len(data.class_names)
        model = AutoHyperModel(recipe, data.input_shape, class_count, model=builder, space=space)
    elif isinstance(model, str):
        model = ZooHyperModel(data.input_shape, len(data.class_names), model=model, space=space)
    epochs = _DEFAULT_TRIAL_EPOCHS if epochs is None else epochs
    model = copy.deepcopy(model)  # A shallow copy's `build` would stay bound to the original.
    model.fixed = model.fixed | (arguments or {})
    model.class_weights |= class_weights
    protocol = check_choice("protocol", protocol or model.space, ("default", "paper"))
    check_settings(trials=trials, epochs=epochs, workers=workers, seed=seed)
    search_data = _select_search_data(data, protocol, seed)
    if model.fixed:
        model.build(HyperParameters())  # A wrong argument is an error now, not in every trial.
    settings = {"protocol": protocol, "epochs": epochs, "seed": seed, "data": data.summary()}
    settings = json.loads(json.dumps(_describe_space(model) | settings))

    def create_job(path: Path) -> SearchJob:
        trial_log = TrialLog(path, settings)
        if trial_log.read_contents()["format"] == 1:
            model.fixed = {"value_range": "peak"} | model.fixed
        splits = search_data.train, search_data.splits["validation"]
        counts = trials, 5 if protocol == "paper" else 8  # All trials, and the random ones.
        return SearchJob(model, *splits, trial_log, *counts, epochs, seed, verbose)

    if is_worker():
        create_job(Path(out, TRIAL_LOG_FILE)).run_trials()
        return None
    with lock_run_directory(out, overwrite) as directory:
        job = create_job(directory.select_trial_log(settings))
        start_time, resumed_count = time.perf_counter(), len(job.trial_log.read_trials())
        run_remaining_trials(job, workers)
        summary = {
            "space": model.space,
            "protocol": protocol,
            "trials": len(job.trial_log.read_trials()),
            "resumed": resumed_count,
            "seconds": round(time.perf_counter() - start_time, 1),
        }
        return _retrain_best_trial(job, data, directory, summary, notes or {}, budget)


def _retrain_best_trial(
    job: SearchJob,
    data: Dataset,
    directory: RunDirectory,
    summary: dict[str, Any],
    notes: dict[str, Any],
    budget: Budget | None,
) -> SearchResult:
    trials = job.trial_log.read_trials()
    ranked = sorted(trials, key=lambda trial: (trial["status"] != "ok", -trial["score"]))
    factor = 1 if isinstance(job.hypermodel, AutoHyperModel) else _FINAL_EPOCHS_PER_TRIAL_EPOCH
    # The best learning rate is often barely stable, and may diverge in the longer run.
    for trial in (trial for trial in ranked if trial["status"] == "ok"):
        arguments, recipe = resolve_trial_values(job.hypermodel, trial["values"])
        final_setup = data, replace(recipe, epochs=factor * job.epochs)
        if summary["protocol"] == "paper":
            final_setup = configure_paper_final_run(data, recipe, job.seed)
        config = resolve_training_config(
            job.hypermodel.builder,
            *final_setup,
            directory=directory,
            arguments=arguments,
            keep_image_size=True,
            budget=budget,
            seed=job.seed,
            is_search=True,
        )
        trainer = Trainer(
            config,
            notes=notes | {"search": summary | {"winner": trial}},
            write_search_files=partial(_write_search_files, job.trial_log),
        )
        try:
            return SearchResult(ranked, trainer.execute_run())
        except DivergedError:
            print(f"Trial {trial['trial']} diverged when retrained.", file=sys.stderr)
    if not directory.contains_any(METRICS_FILE):
        write_trials_csv(trials, directory.path / "trials.csv")
    raise ValueError(f"All {len(trials)} trials diverged or failed. See {job.trial_log.path}.")


def _write_search_files(trial_log: TrialLog, directory: Path) -> None:
    shutil.copyfile(trial_log.path, directory / TRIAL_LOG_FILE)
    write_trials_csv(trial_log.read_trials(), directory / "trials.csv")
    plots.save(plots.search_trials(trial_log.read_trials()), directory / "trials.png")


def resolve_trial_values(
    hypermodel: ZooHyperModel, values: dict[str, Any]
) -> tuple[dict[str, Any], Recipe]:
    """Return the builder's arguments and the recipe that a trial's `values` select."""
    hp = HyperParameters()
    hypermodel.declare_hyperparameters(hp)
    hp.values.update(values)
    return hypermodel.chosen(hp)


def configure_paper_final_run(data: Dataset, recipe: Recipe, seed: int) -> tuple[Dataset, Recipe]:
    """Apply the WavPool paper's final setup: 10,000 and 4,000 images, batch 640, patience 5."""
    recipe = replace(recipe, epochs=120, batch_size=640, patience=5)
    return _sample_subsets(data, 10_000, 4000, seed), recipe


def _select_search_data(data: Dataset, protocol: str, seed: int) -> Dataset:
    if protocol == "paper":
        if len(data.train) < 14_000:
            raise DataError(
                f"protocol='paper' needs 14,000 training images. Received: {len(data.train):,}. "
                "Use the default protocol."
            )
        return _sample_subsets(data, 4000, 2000, seed)
    validation_size = min(len(data.train) // 5, _MAX_VALIDATION_IMAGES)
    return data if data.validation else data.with_validation(validation_size, seed=seed)


def _sample_subsets(data: Dataset, training: int, validation: int, seed: int) -> Dataset:
    """Sample disjoint training and validation splits of these sizes from the training split."""
    if data.format > 1:  # Holding out keeps duplicates and groups together, so it must come first.
        return data.with_validation(validation, seed=seed).with_train_size(training, seed=seed)
    held_out = data.train.hold_out(validation, seed=seed)[1]
    return replace(data.with_train_size(training, seed=seed), validation=held_out)


def _describe_space(hypermodel: ZooHyperModel) -> dict[str, Any]:
    """Return the hyperparameter ranges and the fixed values, which identify the space."""
    hp = HyperParameters()
    arguments, recipe = hypermodel.chosen(hp)  # Declares every hyperparameter, at its default.
    ranges = [hyperparameter.get_config() for hyperparameter in hp.space]
    # Only enabled fields, so that a later release may add fields to `Recipe`.
    space = {
        "ranges": ranges,
        "arguments": arguments,
        "recipe": {k: v for k, v in vars(recipe).items() if v},
    }
    return {"model": hypermodel.builder, "space": space}
