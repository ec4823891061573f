"""The model class that every builder returns."""

from collections.abc import Sequence
from dataclasses import replace
from operator import attrgetter
from typing import Any

import keras
import numpy as np

from coshkeras.data.format1 import SmoothedCrossentropy, migrate_arguments
from coshkeras.layers import ImageScaling
from coshkeras.ops.dispatch import Target, use_target
from coshkeras.runtime import array_adapter, distribution
from coshkeras.runtime.jit import is_step_tracing_enabled, should_trace_torch_steps, should_use_xla
from coshkeras.runtime.keras_patches import patch_model_class, synchronize_batch_norms
from coshkeras.utils.validation import check_not_complex
from coshkeras.utils.value_range import infer_value_range
from coshkeras.zoo.metadata import ModelMetadata, get_metadata
from coshkeras.zoo.scaling import (
    adapt_input_scaling,
    discard_compiled_functions,
    find_input_scaling,
    sample_images,
)

keras.saving.register_keras_serializable("coshkeras")(SmoothedCrossentropy)


def _create_metadata_property(field: str) -> Any:
    """Return a property that gets and sets one field of `Classifier.metadata`."""

    def set_field(model: Classifier, value: Any) -> None:
        model.metadata = replace(model.metadata, **{field: value})

    return property(attrgetter(f"metadata.{field}"), set_field)


@keras.saving.register_keras_serializable("coshkeras")
class Classifier(keras.Model):
    """A functional Keras model that is saved with its `ModelMetadata`.

    Every method takes Keras's arguments and gives Keras's results. Some calls on NumPy arrays
    run faster, and complex images raise an error, where Keras would drop their imaginary part.

    Attributes:
        metadata: The record that the other attributes read and write.
        class_names: The name of each class, or `None`.
        builder: The name of the function in `coshkeras.zoo` that built the model, or `None`.
        arguments: That function's arguments.
        trained_on: The training provenance, as `Dataset.trained_on()` returns it, or `None`.
        familiarity: The detector config that `coshkeras.training.unfamiliar` uses, or `None`.
    """

    class_names = _create_metadata_property("class_names")
    builder = _create_metadata_property("builder")
    arguments = _create_metadata_property("arguments")
    familiarity = _create_metadata_property("detector")

    def __init__(
        self,
        inputs: Any,
        outputs: Any,
        name: str | None = None,
        *,
        builder: str | None = None,
        arguments: dict[str, Any] | None = None,
        class_names: Sequence[str] | None = None,
        trained_on: dict[str, Any] | None = None,
        familiarity: dict[str, Any] | None = None,
        metadata: ModelMetadata | dict[str, Any] | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(inputs=inputs, outputs=outputs, name=name, **kwargs)
        if metadata is None:  # Files of formats 1 and 2 store these keywords instead.
            metadata = ModelMetadata(
                list(class_names) if class_names else None,
                builder,
                migrate_arguments(arguments) if arguments else {},
                detector=familiarity,
            ).record_provenance(trained_on)
        self.metadata: ModelMetadata = (
            metadata if isinstance(metadata, ModelMetadata) else ModelMetadata.from_dict(metadata)
        )
        self._jit_setting: Any = "auto"
        if should_use_xla(self):  # For `predict` on a model that is never compiled.
            self.jit_compile = True
        self.traces_steps = should_trace_torch_steps(self)

    @property
    def trained_on(self) -> dict[str, Any] | None:
        return self.metadata.provenance.to_dict() if self.metadata.provenance else None

    @trained_on.setter
    def trained_on(self, value: dict[str, Any] | None) -> None:
        self.metadata = self.metadata.record_provenance(value)

    def call(self, inputs: Any, training: bool | None = None, mask: Any = None) -> Any:
        for tensor in inputs if isinstance(inputs, list | tuple) else [inputs]:
            check_not_complex(tensor)
        # In another architecture, the input may also feed layers that expect it unconverted.
        if self.metadata.builder and (scaling := find_input_scaling(self)):
            inputs = keras.tree.map_structure(scaling.convert_uint8, inputs)
        return super().call(inputs, training=training, mask=mask)

    def adapt(self, images: np.ndarray, *, is_sample: bool = False) -> None:
        """Fix the pixel scaling from the training images, and record their value range.

        `fit` calls this. Call it before a custom training loop. See `ImageScaling.adapt`.
        """
        adapt_input_scaling(self, images, is_sample=is_sample)
        scaling = find_input_scaling(self)
        preprocessing = self.metadata.preprocessing
        value_range = (scaling and scaling.get_input_range()) or infer_value_range(
            images, preprocessing.value_range
        )
        preprocessing = replace(preprocessing, value_range=value_range)
        self.metadata = replace(self.metadata, preprocessing=preprocessing)

    def compile(
        self,
        optimizer: Any = "rmsprop",
        loss: Any = None,
        loss_weights: Any = None,
        metrics: Any = None,
        weighted_metrics: Any = None,
        run_eagerly: bool = False,
        steps_per_execution: int = 1,
        jit_compile: Any = "auto",
        auto_scale_loss: bool = True,
    ) -> None:
        call = _get_call_arguments(locals())
        self._jit_setting = jit_compile
        is_jit_automatic = jit_compile == "auto" and not run_eagerly
        if is_jit_automatic and should_use_xla(self, optimizer, loss, metrics, weighted_metrics):
            call["jit_compile"] = True
        self.traces_steps = is_jit_automatic and should_trace_torch_steps(
            self, optimizer, loss, metrics, weighted_metrics
        )
        super().compile(**call)

    def fit(
        self,
        x: Any = None,
        y: Any = None,
        batch_size: int | None = None,
        epochs: int = 1,
        verbose: Any = "auto",
        callbacks: Any = None,
        validation_split: float | None = 0.0,
        validation_data: Any = None,
        shuffle: Any = True,
        class_weight: Any = None,
        sample_weight: Any = None,
        initial_epoch: int = 0,
        steps_per_epoch: int | None = None,
        validation_steps: int | None = None,
        validation_batch_size: int | None = None,
        validation_freq: Any = 1,
    ) -> Any:
        call = _get_call_arguments(locals())
        check_not_complex(x)  # Here, since on JAX an error inside a step deletes the weights.
        if isinstance(x, np.ndarray) or find_input_scaling(self):
            images, call["x"] = sample_images(x)
            if images is not None and images.dtype.kind in "biuf":
                self.adapt(images, is_sample=not isinstance(x, np.ndarray))
        return array_adapter.fit(self, super().fit, call) if self.compiled else super().fit(**call)

    def evaluate(
        self,
        x: Any = None,
        y: Any = None,
        batch_size: int | None = None,
        verbose: Any = "auto",
        sample_weight: Any = None,
        steps: int | None = None,
        callbacks: Any = None,
        return_dict: bool = False,
        **kwargs: Any,
    ) -> Any:
        call = _get_call_arguments(locals())
        check_not_complex(x)
        self.metadata.preprocessing.check_values(x)
        if kwargs:
            return super().evaluate(**call, **kwargs)
        return array_adapter.evaluate(self, super().evaluate, call)

    def predict(
        self,
        x: Any,
        batch_size: int | None = None,
        verbose: Any = "auto",
        steps: int | None = None,
        callbacks: Any = None,
    ) -> Any:
        check_not_complex(x)
        self.metadata.preprocessing.check_values(x)
        return array_adapter.predict(self, super().predict, _get_call_arguments(locals()))

    def train_step(self, *args: Any) -> Any:
        with synchronize_batch_norms(self):
            return distribution.make_logs_reducible(self, super().train_step(*args))

    def test_step(self, *args: Any) -> Any:
        return distribution.make_logs_reducible(self, super().test_step(*args))

    def export(
        self,
        filepath: Any,
        format: str = "tf_saved_model",
        verbose: bool | None = None,
        input_signature: Any = None,
        **kwargs: Any,
    ) -> None:
        """Export as Keras does, but tracing the layers in forms that LiteRT's converter accepts."""
        with use_target(Target.FLOAT):
            super().export(filepath, format, verbose, input_signature, **kwargs)

    def load_weights(self, filepath: Any, skip_mismatch: bool = False, **kwargs: Any) -> None:
        """Load weights as Keras does, together with the pixel scaling that the file records."""
        scalings = [layer for layer in self.layers if isinstance(layer, ImageScaling)]
        previous_configs = [layer.get_config() for layer in scalings]
        super().load_weights(filepath, skip_mismatch=skip_mismatch, **kwargs)
        if previous_configs != [layer.get_config() for layer in scalings]:
            discard_compiled_functions(self)
            self.metadata = self.metadata.record_scaling(scalings[-1])

    def get_compile_config(self) -> dict[str, Any] | None:
        # What "auto" means depends on the backend and machine that load the model.
        config = super().get_compile_config()
        return config and {**config, "jit_compile": self._jit_setting}

    def compile_from_config(self, config: dict[str, Any]) -> None:
        # Keras does this on loading only for classes that do not override `compile`.
        self.compile(**keras.saving.deserialize_keras_object(config))
        if self.optimizer:
            self.optimizer.build(self.trainable_variables)

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "metadata": self.metadata.to_dict()}


get_metadata.register(Classifier, attrgetter("metadata"))
is_step_tracing_enabled.register(Classifier, attrgetter("traces_steps"))
patch_model_class(Classifier)
# An .h5 file holds the class's bare name, and Keras looks that up among the registered ones.
Classifier.__name__ = keras.saving.get_registered_name(Classifier)


def _get_call_arguments(variables: dict[str, Any]) -> dict[str, Any]:
    """Return a method's named arguments, given its `locals()`."""
    return {k: v for k, v in variables.items() if k not in ("self", "kwargs", "__class__")}
