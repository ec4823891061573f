"""Training recipes: the optimizer, its schedule, the loss and the augmentation."""

from bisect import bisect
from collections.abc import Mapping
from dataclasses import dataclass, fields, replace
from typing import Any

import keras

from coshkeras.training.augmentation import Augmentation
from coshkeras.utils.validation import check_choice, check_settings
from coshkeras.zoo.metadata import get_metadata
from coshkeras.zoo.registry import get_default_learning_rate
from coshkeras.zoo.transfer import get_image_shape

RECIPE_NAMES = ("fast", "thorough", "paper")
_WARMUP_FRACTION = 0.15
_BUILDERS_WITH_GROWING_FAN_IN = ("mlp", "cnn", "small_cnn", None)  # `None` is a user's model.
_MAX_SIZE_AT_FULL_RATE = 32 * 32
_SMALL_DATASET_AUGMENTATION = {"erase": 0.4, "stretch": 0.1}
_DATASET_SIZE_BOUNDARIES = (3000, 30_000)
_THOROUGH: tuple[dict[str, Any], ...] = (
    {"epochs": 240, "batch_size": 50, "weight_decay": 0.2} | _SMALL_DATASET_AUGMENTATION,
    {"epochs": 60, "batch_size": 100, "weight_decay": 0.1},
    {"epochs": 60, "batch_size": 200, "weight_decay": 0.05},
)


@dataclass(frozen=True, kw_only=True)
class Recipe:
    """The hyperparameters of training, apart from the model, the data and the seed.

    Attributes:
        epochs: The number of passes over the training images.
        batch_size: The number of images in a step.
        learning_rate: The constant rate, or the peak of the schedule. `None` selects the
            default rate of the model being trained.
        optimizer: "adam" or "sgd".
        schedule: "constant", or "cosine": linear warmup for 15% of the steps, then cosine decay.
        label_smoothing: The fraction of each label that is spread over all classes.
        weight_decay: Decoupled weight decay, as in AdamW.
        shift: The maximum random translation along each axis, in pixels.
        flip: Whether to flip half of the images horizontally.
        erase: The side of a patch that is zeroed in half of the images, as a fraction of theirs.
        stretch: The maximum relative change of the width. The height changes half as much.
        gamma: Each image's values are raised to a random power, from 1/`gamma` to `gamma`.
        class_weights: Whether to weight the loss so that every class counts equally.
        patience: Stop after this many epochs without a lower validation loss.
        flip_vertical: Whether to flip half of the images vertically.
        turn: Whether to rotate by random multiples of 90 degrees, or of 180 if not square.
        zoom: Images are scaled up or down about their centre, by a factor of up to 1 + `zoom`.
        gain: Pixel values are scaled up or down, by a factor of up to 1 + `gain`.
        blur: The maximum weight of a 3x3 blur. Sharpening has up to half of that weight.
        crop: Half of the images are cropped at a random position and enlarged again, instead of
            being zoomed. Each side loses up to this fraction.
        repeats: The number of passes in each epoch, if not one.
        epochs_per_execution: The number of epochs that run as one Keras epoch, with one shuffle,
            validation and checkpoint. It saves time if epochs are short. If it does not divide
            `epochs`, their greatest common divisor is used.
    """

    epochs: int = 20
    batch_size: int = 128
    learning_rate: float | None = 0.001
    optimizer: str = "adam"
    schedule: str = "constant"
    label_smoothing: float = 0.0
    weight_decay: float = 0.0
    shift: int = 0
    flip: bool = False
    erase: float = 0.0
    stretch: float = 0.0
    gamma: float = 1.0
    class_weights: bool = False
    patience: int | None = None
    flip_vertical: bool = False
    turn: bool = False
    zoom: float = 0.0
    gain: float = 0.0
    blur: float = 0.0
    crop: float = 0.0
    repeats: int | None = None
    epochs_per_execution: int | None = None

    def __post_init__(self) -> None:
        check_settings(**vars(self))

    @property
    def augmentation(self) -> Augmentation:
        return Augmentation(
            **{field.name: getattr(self, field.name) for field in fields(Augmentation)}
        )

    def for_model(self, builder: str | None) -> Recipe:
        """Return this recipe, with the default learning rate of `builder` if it has none."""
        return replace(self, learning_rate=self.learning_rate or get_default_learning_rate(builder))

    def make_optimizer(self, steps_per_epoch: int) -> keras.Optimizer:
        rate: Any = float(self.learning_rate or get_default_learning_rate(None))
        if self.schedule == "cosine":
            steps = self.epochs * steps_per_epoch
            warmup = max(1, round(_WARMUP_FRACTION * steps))
            rate = keras.optimizers.schedules.CosineDecay(
                rate / warmup, max(1, steps - warmup), warmup_target=rate, warmup_steps=warmup
            )
        optimizer_class = (
            keras.optimizers.Adam if self.optimizer == "adam" else keras.optimizers.SGD
        )
        return optimizer_class(rate, weight_decay=self.weight_decay or None)


def resolve_learning_rate(recipe: Recipe, model: keras.Model) -> Recipe:
    """Return `recipe` with the default rate for `model` and its input size, if it has none.

    One Adam step changes a dense layer's outputs in proportion to its fan-in. So the rate falls
    with the image size for a model that flattens maps whose size follows the image's.
    """
    builder, (height, width, channels) = get_metadata(model).builder, get_image_shape(model)
    rate = get_default_learning_rate(builder)
    flattens = [layer for layer in model.layers if isinstance(layer, keras.layers.Flatten)]
    if builder in _BUILDERS_WITH_GROWING_FAN_IN and flattens and height and width:
        size = height * width * ((channels or 1) if builder == "mlp" else 1)
        fan_in = max(layer.output.shape[-1] for layer in flattens)
        rate = float(f"{rate * min(1, _MAX_SIZE_AT_FULL_RATE / min(size, fan_in)):.2g}")
    return replace(recipe, learning_rate=recipe.learning_rate or rate)


def get_recipe(name: str, *, model: str | None = None, images: int = 0, **changes: Any) -> Recipe:
    """Return a named recipe, adapted to a model and to the size of the training split.

    Args:
        name: "paper" is CoShNet's: Adam at 0.001 and nothing else. "fast" adds a schedule,
            label smoothing and small batches, and converges in fewer epochs.
            "thorough" adds augmentation, weight decay and more epochs, for the best accuracy.
        model: The name of the builder, which sets the peak rate. Without it, the recipe takes
            the rate of whichever model it is used on, adapted to the image size.
        images: The size of the training split, which sets the batch size.
        **changes: Fields of `Recipe` to override. A value of `None` is ignored.
    """
    size = bisect(_DATASET_SIZE_BOUNDARIES, images)  # Small, medium or large.
    recipe = Recipe(batch_size=(128, 128, 256)[size])
    if check_choice("recipe", name, RECIPE_NAMES) != "paper":
        recipe = Recipe(
            batch_size=(32, 64, 64)[size],
            learning_rate=get_default_learning_rate(model) if model else None,
            schedule="cosine",
            label_smoothing=0.1,
        )
    if name == "thorough":
        recipe = replace(recipe, shift=1, **_THOROUGH[size])
    return replace(recipe, **drop_unset(changes))


def drop_unset(changes: Mapping[str, Any]) -> dict[str, Any]:
    """Return the items of `changes` whose value is not `None`."""
    return {name: value for name, value in changes.items() if value is not None}
