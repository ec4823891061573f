"""The automatic choice of a recipe, from the training images alone."""

import math
from dataclasses import replace
from typing import Any

import numpy as np

from coshkeras.data import Split
from coshkeras.training.linear_probe import LinearProbe, get_linear_probe
from coshkeras.training.recipes import Recipe, drop_unset

_SAMPLES_PER_RUN = 48_000  # Unless that means too few or too many passes.
_MIN_PASSES, _MAX_PASSES = 10, 500
_EXECUTIONS_PER_RUN = 20
_LARGE_DATASET_SIZE = 10_000
_MAX_UNWEIGHTED_CLASS_RATIO = 1.25
_JITTER_STRENGTHS = {"zoom": 0.3, "crop": 0.5, "gain": 0.12, "blur": 0.4}
# Up to this discriminator accuracy, the images count as invariant to a flip or rotation.
_MAX_INVARIANT_ACCURACY = 0.72


def choose_recipe(train: Split, **changes: Any) -> Recipe:
    """Return the recipe "auto", with a length, class weights and augmentation for these images.

    An augmentation is used only if a linear probe shows that it keeps each pair of classes apart.
    The same images always give the same recipe.

    Args:
        train: The training split.
        **changes: Fields of `Recipe` to override. A value of `None` is ignored.

    >>> from coshkeras.data import load_dataset
    >>> choose_recipe(load_dataset("sample").train, epochs=5).flip_vertical
    False
    """
    overrides, is_large = drop_unset(changes), len(train) >= _LARGE_DATASET_SIZE
    counts = np.unique(train.labels, return_counts=True)[1]
    recipe = Recipe(
        epochs=choose_epochs(len(train)),
        batch_size=64 if is_large else 32,
        learning_rate=None,
        schedule="cosine",
        label_smoothing=0.1,
        weight_decay=0.05 if is_large else 0.2,
        class_weights=bool(counts.max() > _MAX_UNWEIGHTED_CLASS_RATIO * counts.min()),
    )
    recipe = replace(recipe, **overrides)  # Validates `overrides` before probing.
    recipe = replace(recipe, epochs_per_execution=_choose_group_size(recipe.epochs, len(train)))
    probe = get_linear_probe(train)
    symmetries = _choose_symmetries(probe, overrides)
    jitters = _choose_jitters(probe, symmetries["flip_vertical"])
    return replace(recipe, **symmetries | jitters | overrides)


def choose_epochs(image_count: int, sample_count: int = _SAMPLES_PER_RUN) -> int:
    """Return a number of epochs that divides into about `_EXECUTIONS_PER_RUN` equal groups."""
    passes = min(max(sample_count / image_count, _MIN_PASSES), _MAX_PASSES)
    group_size = math.ceil(passes / _EXECUTIONS_PER_RUN)
    return group_size * round(passes / group_size)


def _choose_group_size(epochs: int, image_count: int) -> int | None:
    """Return the `epochs_per_execution` that groups short epochs, or `None` for no grouping."""
    if image_count * _EXECUTIONS_PER_RUN >= _SAMPLES_PER_RUN:
        return None
    divisors = [size for size in range(1, min(epochs, _MAX_PASSES) + 1) if epochs % size == 0]
    size = min(divisors, key=lambda size: abs(math.log(epochs / size / _EXECUTIONS_PER_RUN)))
    return size if size > 1 else None


def _choose_symmetries(probe: LinearProbe, overrides: dict[str, Any]) -> dict[str, Any]:
    """Enable each flip or rotation that the probe shows to be harmless."""

    def is_safe(augmented: np.ndarray, max_accuracy: float = 1) -> bool:
        if not probe.separates_all_pairs:  # Orientation may be what distinguishes a pair.
            return False
        gain, is_harmful, accuracy = probe.measure_effect(augmented)
        # If the copies have the distribution of the originals, a small loss is noise.
        min_gain = -2 if accuracy <= _MAX_INVARIANT_ACCURACY else -1
        return not is_harmful and gain > min_gain and accuracy <= max_accuracy

    images = probe.images
    flip = overrides.get("flip", is_safe(images[:, :, ::-1]))
    vertical = overrides.get("flip_vertical", is_safe(images[:, ::-1], _MAX_INVARIANT_ACCURACY))
    # A rotation composed with either flip gives the other, so it needs both to be safe.
    can_rotate = flip and vertical and images.shape[1] == images.shape[2]
    turn = can_rotate and is_safe(np.rot90(images, axes=(1, 2)))
    return {"flip": flip, "flip_vertical": vertical, "turn": turn}


def _choose_jitters(probe: LinearProbe, is_orientation_invariant: bool) -> dict[str, Any]:
    """Enable each harmless jitter. A lower strength would hide harm from the probe, not end it."""
    strengths = {"shift": probe.shift, **_JITTER_STRENGTHS}
    # The probe measures position and brightness directly, so a pair that it cannot separate does
    # not differ in them. Such a pair may still differ in scale or in fine detail.
    if probe.depends_on_sharpness or not probe.separates_all_pairs:
        del strengths["zoom"], strengths["crop"], strengths["blur"]
    # Overhead and aligned images are taken from a fixed distance, so scale is informative.
    elif is_orientation_invariant or probe.prefers_fixed_features or probe.depends_on_position:
        del strengths["zoom"], strengths["crop"]
    return {
        name: value
        for name, value in strengths.items()
        if probe.allows_augmentation(**{name: value})
    }
