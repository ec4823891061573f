"""Time each runtime optimization on against off: `python -m benchmarks.tricks`.

It runs on the backend that KERAS_BACKEND names.
"""

import argparse
import sys
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import cache, partial
from typing import Any, NamedTuple
from unittest.mock import patch

import keras

from coshkeras import training, zoo
from coshkeras.data import Split
from coshkeras.runtime import batch_source, multi_step
from coshkeras.zoo import builtin_layers, classifier
from coshkeras.zoo.models.shearlite_family import DEFAULT_MEMBER
from harness.timing import make_random_images, save_record, time_interleaved

GREY, PHOTO = (28, 28, 1), (64, 64, 3)
# The input shape, the batch size and the number of steps in a timed call.
WORKLOADS = {
    "wavpool": (GREY, 64, 128),
    "tiny_coshnet": (GREY, 128, 8),
    "shearnet": (GREY, 128, 8),
    "shearlite": (PHOTO, 32, 8),
    "shearlite_medium": ((96, 96, 3), 32, 16),
}
AUGMENTATION: dict[str, Any] = {"flip": True, "shift": 6, "zoom": 0.3, "gain": 0.12, "blur": 0.4}
MULTI_STEP = "Multi-step execution, against single steps"
KERAS_MULTI_STEP = "Multi-step execution, against `steps_per_execution=32`"
PRODUCTS, PREFETCH = "Convolutions as products", "Prefetched augmentation"

# The object and attribute to patch, and the replacement that turns the optimization off.
PATCHES: dict[str, tuple[Any, str, Callable[..., Any]]] = {
    "Automatic XLA": (classifier, "should_use_xla", lambda *_: False),
    MULTI_STEP: (multi_step, "choose_steps_per_execution", lambda *_: 1),
    KERAS_MULTI_STEP: (multi_step, "choose_steps_per_execution", lambda *_: 1),
    "Array adapter": (batch_source.ArrayBatchSource, "for_backend", lambda self: tuple(self.data)),
    "PyTorch replays": (classifier, "should_trace_torch_steps", lambda *_: False),
    PRODUCTS: (builtin_layers, "should_avoid_builtin", lambda *_: False),
    PREFETCH: (training.Batches, "_prefetch_stack", lambda *_: None),
    "Threefry dropout": (builtin_layers.Dropout, "call", keras.layers.Dropout.call),
}


class Case(NamedTuple):
    """One call of one model, with default settings apart from `dropout`."""

    trick: str
    backends: str
    model: str
    method: str
    dropout: float | None = None

    @property
    def title(self) -> str:
        suffix = f" with dropout {self.dropout}" if self.dropout else ""
        return f"`{self.model}`{suffix}, `{self.method}`"


CASES = [
    Case("Automatic XLA", "tensorflow", "tiny_coshnet", "fit"),
    Case("Automatic XLA", "tensorflow", "wavpool", "fit"),
    Case(MULTI_STEP, "tensorflow jax", "wavpool", "fit"),
    Case(MULTI_STEP, "tensorflow jax", "wavpool", "predict"),
    Case(MULTI_STEP, "tensorflow jax", "tiny_coshnet", "fit"),
    Case(MULTI_STEP, "tensorflow", "shearlite", "training.fit"),
    Case(KERAS_MULTI_STEP, "tensorflow jax torch", "wavpool", "fit"),
    Case(KERAS_MULTI_STEP, "tensorflow jax torch", "wavpool", "predict"),
    Case("Array adapter", "tensorflow", "wavpool", "evaluate"),
    Case("Array adapter", "tensorflow", "shearnet", "predict"),
    Case("PyTorch replays", "torch", "wavpool", "fit"),
    Case("PyTorch replays", "torch", "wavpool", "predict"),
    Case("Threefry dropout", "tensorflow", "wavpool", "fit", dropout=0.3),
    Case("Automatic XLA", "tensorflow", "shearlite_medium", "fit"),
    Case(PRODUCTS, "tensorflow jax", "shearlite_medium", "fit"),
    Case(PREFETCH, "tensorflow", "shearlite_medium", "training.fit"),
]


@cache
def build_model(name: str, dropout: float | None, disabled_trick: str | None) -> keras.Model:
    arguments: dict[str, Any] = {"dropout": dropout} if dropout else {}
    model = zoo.build_model(name, input_shape=WORKLOADS[name][0], **arguments)
    model.compile(
        "adam",
        "sparse_categorical_crossentropy",
        weighted_metrics=["accuracy"],
        steps_per_execution=32 if disabled_trick == KERAS_MULTI_STEP else 1,
    )
    return model


def run_case(case: Case, split: Split, batch_size: int, *, enabled: bool) -> None:
    scope: AbstractContextManager[Any]
    scope = nullcontext() if enabled else patch.object(*PATCHES[case.trick])
    with scope:
        model = build_model(case.model, case.dropout, None if enabled else case.trick)
        if case.method == "training.fit":
            augmentation = AUGMENTATION if case.trick == PREFETCH else {}
            recipe = training.Recipe(epochs=1, batch_size=batch_size, **augmentation)
            training.fit(model, split, recipe, compile=False, update_batch_norms=False)
        else:
            data = [split.images] if case.method == "predict" else [split.images, split.labels]
            getattr(model, case.method)(*data, batch_size=batch_size, verbose=0)


def measure_case(case: Case) -> dict[str, Any]:
    """Return the median seconds of a call with the optimization on and off, once compiled."""
    input_shape, batch_size, step_count = WORKLOADS[case.model]
    split = Split(*make_random_images(batch_size * step_count, input_shape))
    run = partial(run_case, case, split, batch_size)
    calls = {"on_seconds": partial(run, enabled=True), "off_seconds": partial(run, enabled=False)}
    seconds = time_interleaved(calls, timeout=4)
    return {"trick": case.trick, "case": case.title, "default": True, **seconds}


if __name__ == "__main__":
    parser = argparse.ArgumentParser("python -m benchmarks.tricks", description=__doc__)
    parser.add_argument("--shearlite", action="store_true", help="time the default model's cases")
    is_default_model, backend = parser.parse_args().shearlite, keras.backend.backend()
    results = [
        measure_case(case)
        for case in CASES
        if backend in case.backends.split() and (case.model == DEFAULT_MEMBER) == is_default_model
    ]
    command = " ".join([f"KERAS_BACKEND={backend} python -m benchmarks.tricks", *sys.argv[1:]])
    name = "shearlite" if is_default_model else "runtime"
    save_record(f"tricks-{name}-{backend}", command, tricks=results)
