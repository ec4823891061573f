"""The choice of a member of the shearlite family, and of its image size, within a budget."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from coshkeras.data import Dataset
from coshkeras.data.images.reader import ImageReader, compute_default_size
from coshkeras.data.images.resize import Size
from coshkeras.data.reloading import resize_dataset, resize_split
from coshkeras.training import linear_probe
from coshkeras.training.auto_config import choose_epochs
from coshkeras.utils.budget import Budget, MemoryUse
from coshkeras.utils.validation import InvalidArgumentError
from coshkeras.zoo.memory import estimate_memory_use
from coshkeras.zoo.models.shearlite_family import (
    DEFAULT_MEMBER,
    FAMILY,
    MAX_STRIDES,
    compute_stem_strides,
)

AUTO = "auto"
DEFAULT_PRESET = "synthetic"
_MIN_FAMILY_SIDE = 48  # On smaller images, the model `shearlite` is about 3 points more accurate.
_WORKING_SIZES = 64, 80, 96, 128
_MAX_DEFAULT_WORKING_SIZE = 96  # It fits 64 KB of RAM and 13 million instructions.
# The gains of the probe's margin, in standard errors, for which a larger size is used or suggested.
_MIN_GAIN, _MIN_SUGGESTED_GAIN = 0.5, 2
_NEGLIGIBLE_MARGIN = 0.005  # A perfect classifier has a margin of 1.
_COARSE_SAMPLES_PER_RUN, _COARSE_LEARNING_RATE = 96_000, 0.008


class Scale(NamedTuple):
    """An input size, and the stem's stride on it. A stride below 4 acts as an enlargement."""

    image_size: Size
    stem_strides: int


class ModelChoice(NamedTuple):
    """A builder, its arguments, and the data at its input size.

    Attributes:
        hint: Advice on a larger budget, if that would probably be more accurate.
        recipe_changes: Fields of the recipe "auto" that suit this choice.
    """

    model: str
    arguments: dict[str, Any]
    data: Dataset
    hint: str | None = None
    recipe_changes: Mapping[str, Any] = {}


def choose_model(
    data: Dataset,
    arguments: Mapping[str, Any],
    *,
    budget: Budget | None = None,
    model: str = AUTO,
    keep_image_size: bool = False,
) -> ModelChoice:
    """Choose the scale that a linear probe prefers, and the widest member that fits at that scale.

    Args:
        data: The dataset. Only its training split affects the choice.
        arguments: Builder arguments, which override the chosen ones.
        budget: The limits. Without any, the model is `shearlite_medium`, or `shearlite` if the
            images are small.
        model: The only member to consider, or "auto".
        keep_image_size: Whether the caller has fixed the image size.

    Raises:
        ValueError: If nothing fits `budget`. The message gives the smallest budget.
    """
    if model not in (AUTO, *FAMILY):
        raise InvalidArgumentError("model", "must be of the shearlite family for a budget", model)
    members = [model] if model != AUTO else [*FAMILY] if budget else [DEFAULT_MEMBER]
    channels, arguments = data.input_shape[2], dict(arguments)

    def get_scale(working_size: int) -> Scale:
        size = data.input_shape[:2]
        if not keep_image_size:
            size = compute_default_size([data.source_size], max_pixels=working_size**2)
        strides = arguments.get("stem_strides") or compute_stem_strides(size, working_size)
        return Scale((size[0], size[1]), strides)

    def estimate_use(member: str, scale: Scale) -> MemoryUse:
        shape = {"input_shape": (*scale.image_size, channels), "classes": len(data.class_names)}
        return estimate_memory_use(member, arguments | shape | {"stem_strides": scale.stem_strides})

    def list_fitting_members(scale: Scale) -> list[str]:
        return [
            name for name in members if not budget or budget.allows_use(estimate_use(name, scale))
        ]

    def check_budget() -> None:
        if not list_fitting_members(scales[0]):
            raise ValueError(
                f"No model fits the budget. For these images and {len(data.class_names)} classes, "
                f"the smallest is {estimate_use(members[0], scales[0]).format_options()}. "
                f"Received: {budget}"
            )

    scales = list(dict.fromkeys(map(get_scale, _WORKING_SIZES)))
    check_budget()  # Before the probe, which takes seconds.
    needs_family = budget or model != AUTO or arguments.get("weights") == DEFAULT_PRESET
    needs_family = needs_family or {"stem_strides", "thumbnail"} & arguments.keys()
    if "thumbnail" not in arguments:
        probe = linear_probe.get_linear_probe(data.train)
        is_small = max(scales[0].image_size) < _MIN_FAMILY_SIDE
        if is_small and not (needs_family or probe.depends_on_position):
            use_preset = channels in (1, 3) and not probe.prefers_fixed_features
            arguments.setdefault("weights", "photos" if use_preset else None)
            return ModelChoice("shearlite", arguments, resize_dataset(data, scales[0].image_size))
        arguments["thumbnail"] = probe.depends_on_position
        check_budget()
    if budget:
        scales = allowed = [scale for scale in scales if list_fitting_members(scale)]
    else:
        allowed = scales[: scales.index(get_scale(_MAX_DEFAULT_WORKING_SIZE)) + 1]
    margins = _measure_margins(data, scales) if len(scales) > 1 else {scales[0]: np.zeros(1)}
    scale = _select_scale(margins, allowed, _MIN_GAIN)
    larger = _select_scale(margins, [scale, *scales[len(allowed) :]], _MIN_SUGGESTED_GAIN)

    recipe_changes: dict[str, Any] = {}
    may_halve = scale.image_size == larger.image_size == scales[0].image_size and not (
        keep_image_size or "stem_strides" in arguments
    )
    coarse = _find_coarse_scale(data, scales[0]) if may_halve else None
    if coarse and list_fitting_members(coarse):
        # Steps are cheap at this size, and such images need other features than photos do.
        epochs = choose_epochs(len(data.train), _COARSE_SAMPLES_PER_RUN)
        recipe_changes = {"epochs": epochs, "learning_rate": _COARSE_LEARNING_RATE}
        scale = larger = coarse

    member, hint = list_fitting_members(scale)[-1], None
    if larger != scale and not arguments["thumbnail"]:
        options = estimate_use(member, larger).format_options()
        hint = f"A larger image size would probably be more accurate: try {options}."
    arguments.setdefault("weights", DEFAULT_PRESET if channels in (1, 3) else None)
    arguments["stem_strides"] = scale.stem_strides
    data = resize_dataset(data, scale.image_size)
    return ModelChoice(member, arguments, data, hint, recipe_changes)


def _find_coarse_scale(data: Dataset, scale: Scale) -> Scale | None:
    """Return `scale` at half the resolution, if the images are aligned and the probe loses nothing.

    The fine detail of such images is noise, which a network would otherwise learn.
    """
    probe = linear_probe.get_linear_probe(data.train)
    if scale.stem_strides < MAX_STRIDES or not probe.prefers_fixed_features:
        return None
    height, width = (max(side // 2, 1) for side in scale.image_size)
    halved = ImageReader((height, width), data.input_shape[2]).convert_arrays(probe.images)
    return Scale((height, width), MAX_STRIDES // 2) if probe.is_as_good_on(halved) else None


def _measure_margins(data: Dataset, scales: Sequence[Scale]) -> dict[Scale, np.ndarray]:
    """Return the probe's margins at each scale, on one sample that is read once at the largest."""
    sample = resize_split(linear_probe.sample_balanced(data.train), data, scales[-1].image_size)
    return {
        scale: linear_probe.measure_margins(
            ImageReader(scale.image_size, data.input_shape[2]).convert_arrays(sample.images),
            sample.labels,
            scale.stem_strides,
        )
        for scale in scales
    }


def _select_scale(
    margins: Mapping[Scale, np.ndarray], scales: Sequence[Scale], min_gain: float
) -> Scale:
    """Return the last of `scales` to beat the first by `min_gain` standard errors, or the first."""
    for scale in reversed(scales):
        gains = margins[scale] - margins[scales[0]]
        if gains.mean() > _NEGLIGIBLE_MARGIN and linear_probe.compute_z_score(gains) > min_gain:
            return scale
    return scales[0]


def choose_detector_model(
    data: Dataset, model: str, arguments: Mapping[str, Any], keep_image_size: bool
) -> ModelChoice:
    """Choose the pretrained backbone whose features describe the single class of `data`."""
    arguments = {"weights": DEFAULT_PRESET, **arguments, "classifier_activation": "sigmoid"}
    if model not in (AUTO, *FAMILY) or not arguments["weights"]:
        raise ValueError(
            f"Training a classifier needs at least 2 classes, but the data has the single class "
            f"{data.class_names[0]!r}. A detector of other images needs a pretrained member of the "
            f"shearlite family. Received: model={model!r}, weights={arguments['weights']!r}"
        )
    if not keep_image_size:
        size = compute_default_size([data.source_size], max_pixels=_MAX_DEFAULT_WORKING_SIZE**2)
        data = resize_dataset(data, size)
    strides = compute_stem_strides(data.input_shape[:2], _MAX_DEFAULT_WORKING_SIZE)
    model = DEFAULT_MEMBER if model == AUTO else model
    return ModelChoice(model, {"stem_strides": strides, **arguments}, data)
