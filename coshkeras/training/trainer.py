"""A complete run: cross-validate, fit, calibrate, evaluate and save."""

import math
import tempfile
import time
from collections.abc import Callable
from contextlib import nullcontext, suppress
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import keras
import numpy as np

from coshkeras import zoo
from coshkeras.data import Dataset, Split, load_dataset
from coshkeras.data.readers.tf_data import is_tf_dataset
from coshkeras.evaluation.evaluate import collect_predictions
from coshkeras.evaluation.rendering import get_run_scores, write_html_report
from coshkeras.evaluation.report import Predictions, Report
from coshkeras.inference.predictor import predict
from coshkeras.runs.directory import METRICS_FILE, MODEL_FILE, lock_run_directory
from coshkeras.runs.environment import describe_environment
from coshkeras.runtime.keras_patches import list_nested_layers
from coshkeras.training import post_training
from coshkeras.training.calibration import can_calibrate
from coshkeras.training.checkpoints import CheckpointCallback, History
from coshkeras.training.config import TrainingConfig, resolve_training_config
from coshkeras.training.cross_validation import select_calibration_holdout
from coshkeras.training.fitting import fit, has_diverged
from coshkeras.training.recipes import Recipe
from coshkeras.utils.budget import Budget
from coshkeras.utils.io import PathLike, write_json
from coshkeras.zoo.heads import get_head
from coshkeras.zoo.transfer import find_last_dense

_TABLE_FIELDS = ("per_class", "confusion")
_CERTAIN_LOGIT = 20.0


class DivergedError(ValueError):
    """Training diverged, so no model is saved."""


@dataclass(frozen=True)
class Run:
    """The result of `train`.

    Attributes:
        model: The trained model, as reloaded from its file if it was saved.
        record: The contents of metrics.json.
        folder: The output directory, if there is one.
        report: The model's scores on the test split.
        data: The dataset at the model's input size, which "auto" may have changed.
    """

    model: zoo.Classifier
    record: dict[str, Any]
    folder: Path | None
    report: Report
    data: Dataset


def train(
    model: str | keras.Model,
    data: Dataset,
    recipe: str | Recipe | None = None,
    *,
    flash: int | str | None = None,
    ram: int | str | None = None,
    folds: int | None = None,
    recall: float | None = None,
    positive: str | None = None,
    seed: int = 0,
    out: PathLike | None = None,
    overwrite: bool = False,
    verbose: int = 0,
    arguments: dict[str, Any] | None = None,
    notes: dict[str, Any] | None = None,
) -> Run:
    """Train a model and score its last epoch on the test split.

    Args:
        model: The name of a builder, or any Keras classifier to train a copy of. See
            `coshkeras.zoo.with_classes` for what the copy keeps. "auto" is a pretrained member
            of the shearlite family, whose width and image size are chosen as by the command.
        data: From `coshkeras.data.load_dataset`, or a finite `tf.data.Dataset` to pass to it.
            With a single class, the result is a detector of other images: see `unfamiliar`.
        recipe: "auto" (see `choose_recipe`), "fast", "thorough", "paper" or a `Recipe`. Defaults
            to "auto" for every shearlite, and to "fast" for other models.
        flash: The most bytes for the model array of a `micro` export, as a number or as text such
            as "56KB". A KB is 1,000 bytes and a KiB 1,024. The runtime's own code is not counted.
        ram: The most bytes for that export's arena.
        folds: Cross-validate in this many folds, and then train on every image, apart from a test
            split that came with the source.
        recall: With two classes, the target recall for the `positive` class. It sets the decision
            threshold, on validation images or else by cross-validation in three folds.
        positive: The name of that class. Defaults to the minority class.
        seed: Determines the initial weights, the order of the images and the augmentation.
        out: The output directory for the model, its record and its plots. An interrupted run
            there resumes from its last checkpoint. With `None`, nothing is written.
        overwrite: Whether to replace another run in `out`, once this one has finished.
        verbose: As for `keras.Model.fit`.
        arguments: Hyperparameters for the builder.
        notes: Additional entries for the record.

    Raises:
        FileExistsError: If `out` holds another run or search, and `overwrite` is false.
        ValueError: If an argument is invalid, no model fits the budget, or training diverges.
    """
    data = load_dataset(data, seed=seed) if is_tf_dataset(data) else data
    with nullcontext() if out is None else lock_run_directory(out, overwrite) as directory:
        config = resolve_training_config(
            model,
            data,
            recipe,
            directory=directory,
            arguments=arguments,
            budget=Budget.parse_limits(flash, ram),
            folds=folds,
            recall=recall,
            positive=positive,
            seed=seed,
        )
        for line in config.describe_footprint() if verbose else ():
            print(line)
        return Trainer(config, verbose, notes).execute_run()


@dataclass
class Trainer:
    """Fits the models of one run, each from its checkpoint if it has one, and saves the result.

    Attributes:
        config: From `resolve_training_config`.
        verbose: As for `keras.Model.fit`.
        notes: Additional entries for the record.
        write_search_files: For the best trial of a search, adds the search's files to a directory.
        fit_seconds: The time spent fitting so far.
    """

    config: TrainingConfig
    verbose: int = 0
    notes: dict[str, Any] | None = None
    write_search_files: Callable[[Path], None] | None = None
    fit_seconds: float = 0.0

    def execute_run(self) -> Run:
        """Train, evaluate and, if the configuration has a directory, save the final model."""
        predictions: Predictions | None = None
        entries: dict[str, Any] = {}
        history: History = {}
        if self.config.is_detector:
            self._fit_detector()
        else:
            predictions, entries, history = self._fit_classifier()
        model, data, directory = self.config.model, self.config.data, self.config.directory
        with directory.replace_result() if directory else nullcontext() as path:
            model = _save_and_reload(model, path) if path else compile_with_defaults(model)
            predictions = predictions or collect_predictions(model, data.test)
            report = predictions.compute_report()
            record = self._build_record(report, entries, history)
            if path:
                self._write_results(record, predictions, path)
        return Run(model, record, directory.path if directory else None, report, data)

    def _fit_detector(self) -> None:
        """Fit only the detector. The single class gets a constant probability of 1."""
        model, data, start_time = self.config.model, self.config.data, time.perf_counter()
        dense = find_last_dense(model)
        dense.set_weights([0 * dense.get_weights()[0], np.array([_CERTAIN_LOGIT])])
        model.adapt(data.train.images)
        model.metadata = model.metadata.record_dataset(data)
        post_training.fit_detector(model, data)
        if not model.metadata.detector:
            raise ValueError(
                "A detector needs training images from at least 2 groups that are not duplicates. "
                f"Received: {len(data.train):,} images of one"
            )
        self.fit_seconds = time.perf_counter() - start_time

    def _fit_classifier(self) -> tuple[Predictions | None, dict[str, Any], History]:
        """Return any out-of-fold predictions to report, entries for the record, and the history."""
        config, entries = self.config, {}
        model, data = config.model, config.data
        raw_folds, calibrated_folds = self._cross_validate()
        source = post_training.select_calibration_source(
            data, config.recall_target, bool(raw_folds)
        )
        needs_holdout = source == "holdout" and config.format > 2 and can_calibrate(model)
        holdout = select_calibration_holdout(data, config.seed) if needs_holdout else None
        history, holdout_predictions = self._fit_model(model, data.train, data.validation, holdout)
        if config.format > 1:  # A resumed run ends as its release would have ended it.
            post_training.fit_detector(model, data)
            entries = post_training.calibrate_model(
                model, data, config.recall_target, raw_folds, holdout_predictions
            )

        predictions = None
        if calibrated_folds and "folds" in config.settings:
            calibrated_folds = replace(calibrated_folds, calibration=model.metadata.calibration)
            entries["cross_validation"] = asdict(calibrated_folds.compute_report())
            predictions = calibrated_folds if data.origin.is_automatic_split else None
        model.metadata = model.metadata.record_dataset(data, holds_out=predictions is None)
        if predictions and (provenance := model.metadata.provenance):
            accuracy = entries["cross_validation"]["accuracy"]
            provenance = replace(provenance, cross_validated_accuracy=accuracy)
            model.metadata = replace(model.metadata, provenance=provenance)
        return predictions, entries, history

    def _cross_validate(self) -> tuple[Predictions, Predictions] | tuple[None, None]:
        """Return the out-of-fold predictions before and after calibration, if there are folds."""
        config, fold_ids, train = self.config, self.config.fold_ids, self.config.data.train
        if fold_ids is None:
            return None, None
        probabilities = np.zeros((len(train), len(config.data.class_names)))
        has_fold = fold_ids >= 0
        for fold in np.unique(fold_ids[has_fold]).tolist():
            if self.verbose:
                print(f"Fold {fold + 1} of {fold_ids.max() + 1}", flush=True)
            model, is_held_out = config.create_model(), fold_ids == fold
            self._fit_model(model, train.take(~is_held_out), fold=fold)
            if config.directory:  # These scores stand for those of the saved model.
                with tempfile.TemporaryDirectory() as temporary_directory:
                    model = _save_and_reload(model, Path(temporary_directory))
            probabilities[is_held_out] = predict(model, train.take(is_held_out).images)
        raw = Predictions(train.take(has_fold), probabilities[has_fold], config.data.class_names)
        if not can_calibrate(config.model):
            return raw, raw
        target = config.recall_target
        return raw, post_training.calibrate_fold_predictions(raw, fold_ids[has_fold], target)

    def _fit_model(
        self,
        model: zoo.Classifier,
        train: Split,
        validation: Split | None = None,
        holdout: np.ndarray | None = None,
        fold: int | None = None,
    ) -> tuple[History, Predictions | None]:
        """Return the history, and the predictions for `holdout` from before it joined training."""
        config, directory = self.config, self.config.directory
        progress = CheckpointCallback(
            directory.get_checkpoint_path(fold) if directory else None,
            config.settings,
            format=config.format,
            of_search=bool(self.write_search_files),
        )
        history = fit(
            model,
            train,
            config.recipe,
            validation=validation,
            seed=config.seed,
            verbose=self.verbose if fold is None else 0,
            progress=progress,
            holdout=holdout,
            update_batch_norms=config.format > 2,
        )
        self.fit_seconds += progress.seconds
        if has_diverged(history, len(config.data.class_names), int(model.optimizer.iterations)):
            if directory:
                directory.delete_checkpoints()
            raise DivergedError(
                f"Training diverged in epoch {len(history['loss'])}. Pass a `learning_rate` "
                f"(--learning-rate) below {config.recipe.learning_rate:g}."
            )
        if holdout is None or (probabilities := progress.holdout_probabilities) is None:
            return history, None
        return history, Predictions(train.take(holdout), probabilities, config.data.class_names)

    def _build_record(
        self, report: Report, entries: dict[str, Any], history: History
    ) -> dict[str, Any]:
        """Return the contents of metrics.json, with the short and most read entries first."""
        scores, weights = asdict(report), self.config.model.trainable_weights
        return {
            **{f"test_{key}": value for key, value in scores.items() if key not in _TABLE_FIELDS},
            "fit_seconds": round(self.fit_seconds, 2),
            "parameters": sum(math.prod(weight.shape) for weight in weights),
            **entries,
            **(self.notes or {}),
            **self.config.settings,
            **describe_environment(),
            "history": history,
            **{key: scores[key] for key in _TABLE_FIELDS},
        }

    def _write_results(self, record: dict[str, Any], predictions: Predictions, path: Path) -> None:
        from coshkeras import plots  # Matplotlib is slow to import.

        if not self.config.is_detector:
            plots.save(plots.learning_curves(record["history"]), path / "curves.png")
            confusion = plots.confusion_matrix(record["confusion"], record["class_names"])
            plots.save(confusion, path / "confusion.png")
        write_json(path / METRICS_FILE, record)
        predictions.write_files(path)
        write_html_report(path, self.config.model.metadata, get_run_scores(record), record, path)
        if self.write_search_files:
            self.write_search_files(path)


def compile_with_defaults(model: zoo.Classifier) -> zoo.Classifier:
    """Replace the recipe's optimizer and loss by defaults, which have no state to save."""
    head = get_head(model)
    model.compile("adam", head.create_loss(), metrics=[head.create_accuracy()])
    return model


def _save_and_reload(model: zoo.Classifier, directory: Path) -> zoo.Classifier:
    """Save `model` in `directory` and load it again, so that its scores are those of the file."""
    path, layers = directory / MODEL_FILE, list_nested_layers(model)
    compile_with_defaults(model).save(path)
    # A user's `Lambda` or unregistered function cannot be rebuilt here, so only its weights reload.
    if not any(isinstance(layer, keras.layers.Lambda) for layer in layers):
        custom_objects = {type(layer).__name__: type(layer) for layer in layers}
        with suppress(TypeError, ValueError):
            return compile_with_defaults(
                keras.saving.load_model(path, custom_objects, compile=False)
            )
    model.load_weights(path)
    return model
