"""The search spaces, as hypermodels that work in any KerasTuner tuner."""

from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from dataclasses import replace
from typing import Any

import keras
import keras_tuner
import numpy as np
from keras_tuner import HyperParameters

from coshkeras import zoo
from coshkeras.data import Split
from coshkeras.training import Recipe, fit
from coshkeras.training.fitting import compile_model, has_diverged
from coshkeras.tuning.supernet import FIXABLE_ARGUMENTS, SUPERNET_ARGUMENTS, embed_in_supernet
from coshkeras.utils.validation import check_choice
from coshkeras.zoo.registry import get_model_spec

OBJECTIVE = keras_tuner.Objective("val_macro_f1", direction="max")


class ZooHyperModel(keras_tuner.HyperModel):
    """Any zoo model and its recipe, both chosen by hyperparameters.

    Override `arguments` or `recipe` to change the space.

    Args:
        input_shape: The images' height, width and channels.
        classes: The number of classes.
        space: "default", or "paper" for the WavPool paper's.
        model: The name of a builder. Each subclass has its own.
        fixed: Builder arguments with a fixed value, which are not searched.
        class_weights: Whether to weight the loss so that every class counts equally.
    """

    builder: str

    def __init__(
        self,
        input_shape: Sequence[int] = (28, 28, 1),
        classes: int = 10,
        *,
        space: str = "default",
        model: str | None = None,
        fixed: Mapping[str, Any] | None = None,
        class_weights: bool = False,
    ) -> None:
        spec = get_model_spec(model or getattr(self, "builder", ""))
        super().__init__(name=spec.name)
        self.builder, self.input_shape, self.classes = spec.name, tuple(input_shape), classes
        self.space = check_choice("space", space, spec.spaces)
        self.fixed, self.class_weights = dict(fixed or {}), class_weights

    @property
    def uses_supernet(self) -> bool:
        """Whether the trials can share a compiled supernet, as those of the paper's space can."""
        is_built_in = type(self).__module__ == __name__ and self.fixed.keys() <= FIXABLE_ARGUMENTS
        is_compiled = keras.backend.backend() != "torch"
        is_float32 = keras.config.dtype_policy().name == "float32"  # A loss scale would carry over.
        return (
            is_built_in
            and is_compiled
            and is_float32
            and self.space == "paper"
            and self.builder in SUPERNET_ARGUMENTS
        )

    def arguments(self, hp: HyperParameters) -> dict[str, Any]:
        """Return the builder's hyperparameters."""
        return get_model_spec(self.builder).spaces[self.space](hp)

    def recipe(self, hp: HyperParameters) -> Recipe:
        """Return the recipe. A trial sets the epochs and the batch size itself."""
        if self.space == "paper":
            return Recipe(
                batch_size=64,
                learning_rate=hp.Float("learning_rate", 1e-6, 0.8, default=0.1),
                optimizer=hp.Choice("optimizer", ["sgd", "adam"]),
            )
        return Recipe(
            batch_size=64,
            learning_rate=hp.Float("learning_rate", 3e-4, 3e-2, sampling="log", default=3e-3),
            schedule=hp.Choice("schedule", ["cosine", "constant"]),
            label_smoothing=0.1,
            shift=hp.Int("shift", 0, 2),
            **get_model_spec(self.builder).recipe_space(hp),
        )

    def chosen(self, hp: HyperParameters) -> tuple[dict[str, Any], Recipe]:
        """Return the builder's arguments, fixed ones included, and the recipe that `hp` selects."""
        recipe = self.recipe(hp)
        recipe = replace(recipe, class_weights=recipe.class_weights or self.class_weights)
        return self.arguments(_PartlyFixedHyperParameters(hp, self.fixed)) | self.fixed, recipe

    def declare_hyperparameters(self, hp: HyperParameters) -> None:
        self.chosen(hp)

    def build(self, hp: HyperParameters) -> keras.Model:
        shape = {"input_shape": self.input_shape, "classes": self.classes}
        arguments, recipe = self.chosen(hp)
        model = zoo.build_model(self.builder, **shape, **arguments)
        # The schedule's length depends on the data, so `fit` compiles again.
        compile_model(model, replace(recipe, schedule="constant"), 1)
        return model

    def fit(
        self,
        hp: HyperParameters,
        model: keras.Model,
        x: Any,
        y: Any,
        *,
        validation_data: Any = None,
        validation_split: float = 0.2,
        epochs: int = 20,
        initial_epoch: int = 0,
        batch_size: int = 64,
        seed: int = 0,
        verbose: Any = 0,
        callbacks: Sequence[keras.callbacks.Callback] = (),
    ) -> dict[str, float]:
        """Train on arrays of images and integer labels, and score the best epoch.

        A trial that diverges ends with that epoch and scores 0. KerasTuner would count NaN as
        a failure, learn nothing from it, and abort after three.
        """
        train = self._make_split(x, y)
        if validation_data is None:
            train, validation = train.hold_out(round(validation_split * len(train)), seed=seed)
        else:
            validation = self._make_split(*validation_data)
        # Hyperband continues a trial from its weights. The schedule then spans the new epochs.
        recipe = replace(self.chosen(hp)[1], epochs=epochs - initial_epoch, batch_size=batch_size)
        options = {"seed": seed + initial_epoch, "verbose": verbose, "callbacks": callbacks}
        options["update_batch_norms"] = False  # The score comes from the history.
        use_supernet = self.uses_supernet and not callbacks  # Callbacks must get the model itself.
        with embed_in_supernet(model, recipe) if use_supernet else nullcontext(model) as network:
            history = fit(
                network, train, recipe, validation=validation, compile=not use_supernet, **options
            )
        diverged = has_diverged(history, self.classes)
        score = 0.0 if diverged else max(history[OBJECTIVE.name])
        return {OBJECTIVE.name: score, "diverged": float(diverged), "epochs": len(history["loss"])}

    def _make_split(self, images: Any, labels: Any) -> Split:
        images, labels = np.asanyarray(images), np.asarray(labels)
        if labels.size != len(images) or not np.isin(labels, range(self.classes)).all():
            raise keras_tuner.errors.FatalValueError(
                f"Each of the {len(images)} images needs one integer label below {self.classes}. "
                f"Received: labels of shape {labels.shape}, starting {labels[:3].tolist()}"
            )
        return Split(
            images if images.ndim == 4 else images[..., None], labels.ravel().astype("int32")
        )


class _PartlyFixedHyperParameters:
    """A proxy for `HyperParameters` that returns fixed arguments, and declares the others.

    "filters_2" stands for the second entry of `filters`.
    """

    def __init__(self, hp: HyperParameters, fixed: Mapping[str, Any]) -> None:
        self.hp, self.fixed = hp, fixed

    def __getattr__(self, attribute: str) -> Any:
        def declare_hyperparameter(name: str, *args: Any, **kwargs: Any) -> Any:
            argument, _, index = name.rpartition("_")
            if index.isdecimal() and argument in self.fixed:
                return None  # The whole argument is replaced.
            return self.fixed[name] if name in self.fixed else method(name, *args, **kwargs)

        method = getattr(self.hp, attribute)
        return (
            declare_hyperparameter if attribute in ("Boolean", "Choice", "Float", "Int") else method
        )

    def __getitem__(self, name: str) -> Any:
        return self.fixed[name] if name in self.fixed else self.hp[name]


class WavPoolHyperModel(ZooHyperModel):
    """Searches `coshkeras.zoo.wavpool`."""

    builder = "wavpool"


class MLPHyperModel(ZooHyperModel):
    """Searches `coshkeras.zoo.mlp`."""

    builder = "mlp"


class CNNHyperModel(ZooHyperModel):
    """Searches `coshkeras.zoo.cnn`."""

    builder = "cnn"


class CoShNetHyperModel(ZooHyperModel):
    """Searches the recipe of `tiny_coshnet`; with model="coshnet", also what to compress."""

    builder = "tiny_coshnet"
