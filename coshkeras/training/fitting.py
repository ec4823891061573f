"""Compiling and fitting a model according to a recipe."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import keras
import numpy as np
from threadpoolctl import threadpool_limits

from coshkeras.data import Split
from coshkeras.inference.keras_predictor import get_inference_batch_size
from coshkeras.inference.predictor import predict
from coshkeras.layers import ComplexBatchNormalization
from coshkeras.runtime.distribution import count_devices, get_variable_scope
from coshkeras.runtime.keras_patches import list_nested_layers
from coshkeras.runtime.multi_step import fit_multi_step
from coshkeras.training.batches import Batches, cast_images
from coshkeras.training.checkpoints import CheckpointCallback, History
from coshkeras.training.recipes import Recipe, resolve_learning_rate
from coshkeras.utils.validation import check_integer
from coshkeras.zoo.classifier import Classifier
from coshkeras.zoo.heads import get_head
from coshkeras.zoo.scaling import adapt_input_scaling
from coshkeras.zoo.transfer import to_functional

# Keras clips probabilities, so the loss of a diverged model may never reach NaN. It saturates at
# 8 to 16 instead, far above the loss at chance level.
_DIVERGED_LOSS = 7.0
_MAX_OVERSHOOT_STEPS = 50  # A healthy run's first steps can also reach such a loss.
_HOLDOUT_EPOCH_FRACTION = 0.5
# A moving average has converged after this many time constants of 1 / (1 - momentum) steps.
_BATCH_NORM_TIME_CONSTANTS = 50
_MAX_BATCH_NORM_IMAGES = 512


def fit(
    model: keras.Model,
    train: Split,
    recipe: Recipe,
    *,
    validation: Split | None = None,
    seed: int = 0,
    verbose: int = 0,
    callbacks: Sequence[keras.callbacks.Callback] = (),
    progress: CheckpointCallback | None = None,
    compile: bool = True,
    holdout: np.ndarray | None = None,
    update_batch_norms: bool = True,
    class_weight: Mapping[int, float] | None = None,
    metrics: Sequence[Any] = (),
) -> History:
    """Compile and train `model` in place, and return each metric's value at each epoch.

    Training ends early if it diverges. Epochs that run in one execution share their mean metrics.

    Args:
        model: Any Keras classifier of images. It may end in a softmax, sigmoids or logits.
        train: The training split.
        recipe: From `get_recipe`.
        validation: The split to evaluate after each epoch.
        seed: Determines the order of the images and their augmentation.
        verbose: As for `keras.Model.fit`.
        callbacks: As for `keras.Model.fit`. One with batch hooks slows down each step.
        progress: The callback that records the history, and saves and restores checkpoints.
        compile: If false, the model keeps its optimizer, loss and metrics, and the recipe
            determines only the batches and when to stop.
        holdout: A mask of images that join training only for the second half of the epochs. The
            predictions for them from just before are stored in `progress`, for calibration.
        update_batch_norms: Whether to recompute the statistics of batch normalization at the end,
            if the recipe zooms, or is too short for their moving averages to converge.
        class_weight: As for `keras.Model.fit`.
        metrics: Metrics to report beside the accuracy and the macro F1.
    """
    model = to_functional(model, train.images.shape[1:])
    device_count, class_count = count_devices(model), get_head(model).classes
    if train.labels.max() >= class_count:
        raise ValueError(
            f"The labels of `train` must be below the model's {class_count} classes. "
            f"Received: label={train.labels.max()}"
        )
    if not model.trainable_weights:
        raise ValueError(f"`model` has no trainable weights: {model.name} is frozen.")
    check_integer("shift", recipe.shift, minimum=0, maximum=max(train.images.shape[1:3]) - 1)
    adapt = model.adapt if isinstance(model, Classifier) else partial(adapt_input_scaling, model)
    adapt(train.images)
    # From here on, an epoch is one execution of `group_size` of the caller's epochs.
    group_size = math.gcd(recipe.epochs, recipe.epochs_per_execution or 1)
    patience = recipe.patience and math.ceil(recipe.patience / group_size)
    recipe = replace(recipe, epochs=recipe.epochs // group_size, patience=patience)
    batches = Batches(
        train,
        recipe.batch_size,
        seed=seed,
        augmentation=recipe.augmentation,
        class_weights=recipe.class_weights,
        class_weight=class_weight,
        devices=device_count,
        repeats=group_size * (recipe.repeats or 1),
    )
    if compile:
        compile_model(model, recipe, len(batches), metrics)
    progress = progress or CheckpointCallback()
    progress.restore_state(model)
    holdout_epochs = math.floor(_HOLDOUT_EPOCH_FRACTION * recipe.epochs)
    batches.set_epoch(
        progress.epoch_count, holdout if progress.epoch_count < holdout_epochs else None
    )

    def predict_holdout(epoch: int, logs: Any) -> None:
        is_due = holdout is not None and epoch + 1 == holdout_epochs
        if is_due and not has_diverged({"loss": [logs["loss"]]}, class_count):
            recompute_batch_norms(model, train, holdout_epochs * len(batches))
            progress.holdout_probabilities = predict(model, train.images[holdout])

    def end_epoch(epoch: int, logs: Any) -> None:
        batches.set_epoch(epoch + 1, holdout if epoch + 1 < holdout_epochs else None)
        model.stop_training |= _should_stop(progress.history, recipe, class_count)
        if verbose and group_size > 1:
            metrics = "".join(f" - {name}: {value:.4f}" for name, value in logs.items())
            done, total = (epoch + 1) * group_size, recipe.epochs * group_size
            print(f"Epoch {done}/{total} - {progress.seconds:.0f}s{metrics}", flush=True)

    if not _should_stop(progress.history, recipe, class_count):
        validation_batches = validation and Batches(
            validation, get_inference_batch_size(validation.images), devices=device_count
        )
        before, after = (
            keras.callbacks.LambdaCallback(on_epoch_end=hook)
            for hook in (predict_holdout, end_epoch)
        )
        fit_arguments = {
            "initial_epoch": progress.epoch_count,
            "epochs": recipe.epochs,
            "shuffle": False,
            "verbose": verbose if group_size == 1 else 0,
            "callbacks": [*callbacks, before, progress, after],
        }
        keras_fit = partial(keras.Model.fit, model)  # `Classifier.fit` would adapt again.
        # Augmentation multiplies small matrices, after which idle BLAS threads would spin.
        with threadpool_limits(1, "blas"):
            fit_multi_step(model, keras_fit, batches, validation_batches or None, fit_arguments)
    if update_batch_norms:
        # Zoomed images have other statistics than those that the model will see.
        step_count = 0 if recipe.zoom or recipe.crop else progress.epoch_count * len(batches)
        recompute_batch_norms(model, train, step_count)
    return {
        name: np.repeat(values, group_size).tolist() for name, values in progress.history.items()
    }


def recompute_batch_norms(model: keras.Model, train: Split, step_count: int) -> None:
    """Set the batch norms' statistics to those of `train`, unless `step_count` steps suffice.

    A moving average lags the weights by 1 / (1 - momentum) steps, which is 100 by Keras's default.
    Frozen layers keep their statistics.
    """
    momenta = {
        layer: layer.momentum
        for layer in list_nested_layers(model)
        if isinstance(layer, keras.layers.BatchNormalization | ComplexBatchNormalization)
        and layer.trainable
    }
    if not momenta or step_count * (1 - max(momenta.values())) >= _BATCH_NORM_TIME_CONSTANTS:
        return
    indices = np.random.default_rng(0).permutation(len(train))[:_MAX_BATCH_NORM_IMAGES]
    batch_count = math.ceil(len(indices) / max(get_inference_batch_size(train.images), 16))
    batches = np.resize(indices, (batch_count, math.ceil(len(indices) / batch_count)))
    try:
        for index, batch in enumerate(batches):
            for layer in momenta:
                layer.momentum = index / (index + 1)  # A cumulative mean over the batches.
            model(cast_images(train.images[batch]), training=True)
    finally:
        for layer, momentum in momenta.items():
            layer.momentum = momentum


def compile_model(
    model: keras.Model, recipe: Recipe, steps_per_epoch: int, metrics: Sequence[Any] = ()
) -> None:
    """Compile `model` with the optimizer and loss of `recipe`."""
    head, recipe = get_head(model), resolve_learning_rate(recipe, model)
    with get_variable_scope(model):
        model.compile(
            optimizer=recipe.make_optimizer(steps_per_epoch),
            loss=head.create_loss(recipe.label_smoothing),
            weighted_metrics=[head.create_accuracy(), head.create_macro_f1(), *metrics],
        )


def has_diverged(history: History, class_count: int, step_count: float = math.inf) -> bool:
    """Return whether the last loss is not finite, or stays far above the loss at chance level.

    After a small `step_count`, a high loss counts only if it has stopped changing.
    """
    *previous, loss = history["loss"]
    if not np.isfinite([loss, *history.get("val_loss", ())]).all():
        return True
    is_constant = bool(previous) and math.isclose(loss, previous[-1], rel_tol=1e-3)
    is_high = loss >= max(_DIVERGED_LOSS, 2 * math.log(class_count))
    return is_high and (is_constant or step_count > _MAX_OVERSHOOT_STEPS)


def _should_stop(history: History, recipe: Recipe, class_count: int) -> bool:
    if not history:
        return False
    epoch_count = len(history["loss"])
    best_epoch = np.argmin(history["val_loss"]) + 1 if "val_loss" in history else epoch_count
    if epoch_count >= recipe.epochs or epoch_count - best_epoch >= (recipe.patience or math.inf):
        return True
    return has_diverged(history, class_count, step_count=0)  # A loss that changes may recover.
