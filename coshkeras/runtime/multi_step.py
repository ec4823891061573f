"""Multi-step execution: many steps in each call to the backend, if no callback observes them.

These models' steps are so short that calling the backend can take as long as the step itself.
JAX uses Keras's own `steps_per_execution`, TensorFlow a `StepLoop`, and PyTorch a `TracedStep`.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import cache, partial
from typing import Any, NamedTuple

import keras
import numpy as np

from coshkeras.runtime.batch_source import BatchSource, disable_autotuning, get_data_arguments
from coshkeras.runtime.distribution import has_tf_strategy, is_tensorflow_backend, is_torch_backend
from coshkeras.runtime.jit import has_jax_cpu_convolution, is_step_tracing_enabled
from coshkeras.runtime.traced_step import TracedStep, get_cache_key

Arguments = dict[str, Any]
Method = Callable[..., Any]

_MAX_STEPS, _MIN_STEPS = 32, 8
# The size of one call's images. TensorFlow pads a short call, which must stay cheap.
_MAX_BYTES = {"tensorflow": 2**22, "jax": 2**26, "torch": 2**26}
# JAX may have to compile the loop as well as the single step. This many steps amortize that.
_STEPS_TO_AMORTIZE_COMPILATION = 300
_EPOCH_HOOKS = {"on_train_begin", "on_epoch_begin", "on_epoch_end", "on_train_end"}
_OTHER_HOOKS = {name for name in dir(keras.callbacks.Callback) if name[:3] == "on_"} - _EPOCH_HOOKS


def fit_multi_step(
    model: keras.Model,
    keras_fit: Method,
    train: BatchSource,
    validation: BatchSource | None,
    arguments: Arguments,
) -> Any:
    """Call `keras_fit(**arguments)` with `train` and `validation` as its data."""
    sources = [train, validation] if validation else [train]
    epochs = arguments["epochs"] - arguments["initial_epoch"]
    steps = choose_steps_per_execution(model, sources, epochs, arguments["callbacks"])
    if steps > 1 and has_jax_cpu_convolution(model, train.batch_size):
        steps = 1
    if steps > 1 and is_tensorflow_backend():
        data = {"x": _create_start_indices(train, steps), "y": None, "sample_weight": None}
        data["validation_data"] = validation and _create_start_indices(validation, steps)
    else:
        data = get_data_arguments(train)
        data["validation_data"] = validation and validation.for_backend()
    # Keras shuffles only arrays. A dataset shuffles itself.
    arguments = arguments | data | {"shuffle": arguments["shuffle"] and data["y"] is not None}
    if steps == 1:
        return keras_fit(**arguments)
    model.stop_training = False  # Keras resets it too, but only after the scope has read it.
    with _MultiStepScope(model, steps, train=train, test=validation) as scope:
        # A user's callback may call the model, so it must see the single-step functions.
        first = keras.callbacks.LambdaCallback(
            on_train_begin=scope.disable, on_epoch_end=scope.disable
        )
        last = keras.callbacks.LambdaCallback(on_epoch_begin=scope.enable)
        callbacks = [first, *(arguments["callbacks"] or ()), last, *_create_loggers(arguments)]
        return keras_fit(**arguments | {"callbacks": callbacks})


def predict_multi_step(
    model: keras.Model, keras_predict: Method, source: BatchSource, arguments: Arguments
) -> Any:
    """Call `keras_predict(**arguments)` with `source` as its data."""
    steps = 1 if arguments["callbacks"] else choose_steps_per_execution(model, [source], 1, None)
    if steps > 1 and is_tensorflow_backend() and model.jit_compile:
        loop = _get_functions(model, "predict", steps).multi_step
        return loop.predict(source, arguments["verbose"])
    arguments = arguments | {"x": get_data_arguments(source)["x"]}
    if steps == 1 or is_tensorflow_backend():
        return keras_predict(**arguments)
    with _MultiStepScope(model, steps, predict=source):
        return keras_predict(**arguments | {"callbacks": _create_loggers(arguments)})


def choose_steps_per_execution(
    model: keras.Model, sources: Sequence[BatchSource], epochs: int, callbacks: Any
) -> int:
    """Return the number of steps per call: 1 if more would be observable, or no faster.

    The first of `sources` runs for `epochs`. Any other uses the same number of steps per call.
    """
    is_list = callbacks is None or isinstance(callbacks, Sequence)
    is_observed = not is_list or not all(map(_is_epoch_callback, callbacks or ()))
    if is_observed or model.run_eagerly or model.steps_per_execution != 1:
        return 1
    source, batch_bytes = sources[0], max(source.image_bytes for source in sources)
    maximum = max(1, min(_MAX_STEPS, _MAX_BYTES[keras.backend.backend()] // batch_bytes))
    if is_torch_backend():
        return maximum if is_step_tracing_enabled(model) else 1
    if is_tensorflow_backend():
        is_short = len(source) * epochs < _MIN_STEPS or keras.config.max_steps_per_epoch()
        return 1 if is_short or has_tf_strategy(model) else maximum
    full_batch_count = len(source) if source.fixed_size else len(source) - 1
    return _choose_jax_steps(full_batch_count, epochs, maximum)


def _choose_jax_steps(batch_count: int, epochs: int, maximum: int) -> int:
    """Prefer a divisor of `batch_count`, with which the single step is never compiled."""
    maximum = max(1, min(maximum, batch_count))
    divisor = max(steps for steps in range(1, maximum + 1) if batch_count % steps == 0)
    if batch_count * epochs >= _MIN_STEPS and divisor >= min(_MIN_STEPS, maximum):
        return divisor
    return maximum if batch_count * epochs >= _STEPS_TO_AMORTIZE_COMPILATION else 1


def _is_epoch_callback(callback: Any) -> bool:
    """Return whether `callback` runs only between epochs."""
    if type(callback) in (keras.callbacks.ModelCheckpoint, keras.callbacks.BackupAndRestore):
        return bool(callback.save_freq == "epoch")
    return isinstance(callback, keras.callbacks.Callback) and all(
        getattr(getattr(callback, hook), "__func__", None)
        is getattr(keras.callbacks.Callback, hook)
        for hook in _OTHER_HOOKS
    )


class _Functions(NamedTuple):
    """A cached multi-step function, which is valid until either of the other fields changes."""

    single_step: Any
    cache_key: Any
    multi_step: Any


def _get_functions(model: keras.Model, mode: str, steps: int) -> _Functions:
    """Return the functions for `mode`, which is "train", "test" or "predict"."""
    getattr(model, f"make_{mode}_function")()  # Nothing is compiled until it is called.
    current = getattr(model, f"{mode}_function"), is_torch_backend() and get_cache_key(model)
    functions = vars(model).setdefault("multi_step_functions", {})  # Bypasses Keras's tracking.
    if functions.get((mode, steps), ())[:2] != current:
        functions[mode, steps] = _Functions(*current, _create_multi_step(model, mode, steps))
    return functions[mode, steps]


def _create_multi_step(model: keras.Model, mode: str, steps: int) -> Any:
    """Return a `StepLoop`, or the function that Keras makes for `steps_per_execution=steps`."""
    if is_tensorflow_backend():
        return StepLoop(model, mode, steps)
    single_step, model.steps_per_execution = getattr(model, f"{mode}_function"), steps
    if is_torch_backend():
        vars(model)[f"{mode}_step"] = TracedStep(model, mode)
    getattr(model, f"make_{mode}_function")(force=True)
    if is_torch_backend():
        del vars(model)[f"{mode}_step"]
    multi_step, model.steps_per_execution = getattr(model, f"{mode}_function"), 1
    setattr(model, f"{mode}_function", single_step)
    return multi_step


class _MultiStepScope:
    """Swaps in a model's multi-step functions. Methods such as `test_on_batch` need its own."""

    def __init__(self, model: keras.Model, steps: int, **sources: BatchSource | None) -> None:
        self.model, self.steps = model, steps
        self.sources = {mode: source for mode, source in sources.items() if source}
        self.swapped: dict[str, _Functions] = {}

    def enable(self, *_: Any) -> None:
        self.swapped = {mode: _get_functions(self.model, mode, self.steps) for mode in self.sources}
        for mode, functions in self.swapped.items():
            # Keras checks `stop_training` after each step, so it runs one step if that is set now.
            is_stopping = mode == "train" and self.model.stop_training
            function = functions.multi_step
            if is_tensorflow_backend():
                steps = 1 if is_stopping else self.steps
                function = partial(function.run_next, self.sources[mode], steps)
            elif is_stopping:
                function = partial(_run_first_step, functions.single_step)
            setattr(self.model, f"{mode}_function", function)
        self.model.steps_per_execution = self.steps

    def disable(self, *_: Any) -> None:
        for mode, functions in self.swapped.items():
            setattr(self.model, f"{mode}_function", functions.single_step)
        self.swapped, self.model.steps_per_execution = {}, 1

    def __enter__(self) -> _MultiStepScope:
        self.enable()
        return self

    __exit__ = disable


def _run_first_step(single_step: Method, *arguments: Any) -> Any:
    """Run `single_step` on the first of the batches that Keras passes to a multi-step function."""
    if is_torch_backend():
        return single_step(arguments[0][:1])
    state, stacks = arguments
    return single_step(state, iter([keras.tree.map_structure(lambda x: x[0], next(stacks))]))


def _create_loggers(arguments: Arguments) -> list[keras.callbacks.Callback]:
    return [] if arguments["verbose"] == 0 else [_ClampedProgbarLogger()]


class _ClampedProgbarLogger(keras.callbacks.ProgbarLogger):
    """Keras's progress bar, which would count a short last call as a full one."""

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        super().on_train_batch_end(min(batch, self.target - 1), logs)

    def on_predict_batch_end(self, batch: int, logs: Any = None) -> None:
        super().on_predict_batch_end(min(batch, self.target - 1), logs)


class StepLoop:
    """Runs a TensorFlow model's step for `mode` on up to `steps` batches in one call.

    Keras's own loop fetches each batch from tf.data and launches XLA for it. Here the batches
    arrive together, and XLA runs the loop. A shorter stack is padded and the loop exits early, so
    that one compilation serves every call.
    """

    def __init__(self, model: keras.Model, mode: str, steps: int) -> None:
        self.steps = steps
        step = getattr(model, f"{mode}_step")
        self._get_loop = cache(partial(_trace_loop, step, model.jit_compile, steps))

    def run_batches(self, source: BatchSource, start: int, stop: int) -> Iterator[Any]:
        """Run the batches from `start` to `stop`, and yield the stacked outputs of each stack."""
        import tensorflow as tf

        for stack in source.get_stacks(start, min(stop, len(source))):
            count = len(stack[0])
            specs = (tf.TensorSpec((source.fixed_size, *x.shape[2:]), x.dtype) for x in stack)
            outputs = self._get_loop(*specs)(count, *map(self._pad_stack, stack))
            yield keras.tree.map_structure(lambda x, count=count: x.numpy()[:count], outputs)

    def _pad_stack(self, array: np.ndarray) -> np.ndarray:
        padding = [(0, self.steps - len(array))] + [(0, 0)] * (array.ndim - 1)
        return np.pad(array, padding) if len(array) < self.steps else array

    def run_next(self, source: BatchSource, steps: int, start_indices: Any) -> Any:
        """Act as a `train_function` or `test_function`, and return the last step's logs."""
        start = int(next(start_indices))
        *_, logs = self.run_batches(source, start, start + steps)
        return keras.tree.map_structure(lambda values: values[-1], logs)

    def predict(self, source: BatchSource, verbose: Any) -> Any:
        """Return the outputs for all of `source`, with Keras's progress bar."""
        verbose = 1 if verbose == "auto" else verbose
        progress_bar = keras.utils.Progbar(len(source), verbose=verbose, unit_name="step")
        outputs: list[Any] = []
        for start in range(0, len(source), self.steps):
            outputs += self.run_batches(source, start, start + self.steps)
            progress_bar.update(min(start + self.steps, len(source)))
        return keras.tree.map_structure(
            lambda *stacks: np.concatenate([batch for stack in stacks for batch in stack]), *outputs
        )


def _create_start_indices(source: BatchSource, steps: int) -> Any:
    """Return a dataset of each call's first batch index. Keras takes its length as the epoch's."""
    import tensorflow as tf

    return disable_autotuning(tf.data.Dataset.range(0, len(source) * steps, steps))


def _trace_loop(step: Any, jit_compile: bool, steps: int, *batch_specs: Any) -> Any:
    """Return a function of a count and a stack of `steps` batches, which runs that many steps."""
    import tensorflow as tf

    step = tf.function(step, jit_compile=jit_compile, autograph=False)
    concrete_step = step.get_concrete_function(batch_specs)
    structure = concrete_step.structured_outputs

    def run_in_graph(count: Any, *stack: Any) -> Any:
        def run_step(index: Any, arrays: Any) -> Any:
            outputs = tf.nest.flatten(step(tuple(tf.gather(x, index) for x in stack)))
            pairs = zip(arrays, outputs, strict=True)
            return index + 1, [array.write(index, output) for array, output in pairs]

        arrays = [tf.TensorArray(output.dtype, steps) for output in tf.nest.flatten(structure)]
        _, arrays = tf.while_loop(
            lambda index, _: index < count, run_step, (0, arrays), parallel_iterations=1
        )
        return tf.nest.pack_sequence_as(structure, [array.stack() for array in arrays])

    def run_in_python(count: int, *stack: Any) -> Any:
        batches = (tuple(tf.constant(x[index]) for x in stack) for index in range(count))
        return tf.nest.map_structure(lambda *values: tf.stack(values), *map(concrete_step, batches))

    # Inside a loop, XLA runs the gradient of a convolution dozens of times slower.
    if jit_compile and any("Backprop" in op.type for op in concrete_step.graph.get_operations()):
        return run_in_python
    stack_specs = (tf.TensorSpec((steps, *spec.shape), spec.dtype) for spec in batch_specs)
    function = tf.function(run_in_graph, jit_compile=jit_compile, autograph=False)
    return function.get_concrete_function(tf.TensorSpec((), "int32"), *stack_specs)
