import keras
import pytest

from coshkeras import zoo
from coshkeras.runtime import multi_step, traced_step


@pytest.fixture(scope="module")
def low_thresholds():
    """Enable multi-step execution and tracing for calls of only a few steps."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(multi_step, "_STEPS_TO_AMORTIZE_COMPILATION", 1)
        patch.setattr(multi_step, "_MIN_STEPS", 5)
        patch.setattr(traced_step, "_STEPS_BEFORE_TRACING", 2)
        yield


@pytest.fixture(scope="module")
def create_models(low_thresholds):
    """A function that returns a zoo model and a plain Keras model, with equal weights."""

    def create_model_pair():
        # The value range is fixed, because only a zoo model's `fit` adapts it to the data.
        options = {"hidden_size": 4, "value_range": (0, 255)}
        model, clone = (zoo.mlp((8, 8, 1), 2, **options) for _ in range(2))
        reference = keras.Model(clone.input, clone.output)
        reference.set_weights(model.get_weights())
        for candidate in model, reference:
            loss = "sparse_categorical_crossentropy"
            candidate.compile(keras.optimizers.SGD(0.1), loss, metrics=["accuracy"])
        return model, reference

    return create_model_pair
