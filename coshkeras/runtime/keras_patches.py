"""Every use of a private Keras, TensorFlow or PyTorch name.

tests/runtime/test_keras_patches.py checks the behaviour that each one relies on.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import keras

from coshkeras.runtime.distribution import count_tf_replicas, is_multi_worker, is_torch_backend

_TORCH_HOOKS = "_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks"


def is_tracing_for_xla() -> bool:
    """Return whether TensorFlow is tracing a function that XLA will compile."""
    import tensorflow as tf

    return tf.__internal__.get_enclosing_xla_context() is not None


def has_torch_hooks(model: Any) -> bool:
    """Return whether a PyTorch hook applies to any of `model`'s layers or weights."""
    from torch.nn.modules import module

    layers = [sublayer for layer in (model, *model.layers) for sublayer in layer.modules()]
    layer_hooks = (getattr(layer, name) for layer in layers for name in _TORCH_HOOKS)
    global_hooks = (getattr(module, f"_global{name}") for name in _TORCH_HOOKS)
    tensors = [weight.value for weight in model.weights]
    weight_hooks = (x._backward_hooks or x._post_accumulate_grad_hooks for x in tensors)
    return any(layer_hooks) or any(global_hooks) or any(weight_hooks)


@contextmanager
def synchronize_batch_norms(model: keras.Model) -> Iterator[None]:
    """Compute batch statistics over all devices within this scope, as JAX always does.

    The setting is temporary, because a model saved with `synchronized=True` trains only on
    TensorFlow.
    """
    distribution = keras.distribution.distribution()
    is_data_parallel = isinstance(distribution, keras.distribution.DataParallel)
    spans_processes = is_torch_backend() and is_data_parallel and distribution.num_data_shards > 1
    layers = model.layers if spans_processes or count_tf_replicas(model) > 1 else []
    with ExitStack() as stack:
        for layer in layers:
            if isinstance(layer, keras.layers.BatchNormalization) and not layer.synchronized:
                layer.synchronized = True
                stack.callback(setattr, layer, "synchronized", False)
                if spans_processes:  # Keras has no synchronized moments for PyTorch.
                    vars(layer)["_moments"] = partial(
                        _compute_global_moments, layer._reduction_axes
                    )
                    stack.callback(vars(layer).pop, "_moments")
        yield


def _compute_global_moments(axes: list[int], inputs: Any, mask: Any) -> tuple[Any, Any]:
    """Return the mean and variance of the unmasked `inputs` of all PyTorch processes."""
    from torch.distributed import functional_collectives, group

    def sum_globally(values: Any) -> Any:
        return functional_collectives.all_reduce(values.sum(axes, keepdim=True), "sum", group.WORLD)

    weights = inputs.new_ones(()) if mask is None else mask[..., None].to(inputs.dtype)
    count = sum_globally(weights.expand_as(inputs))
    mean = sum_globally(weights * inputs) / count
    variance = sum_globally(weights * (inputs - mean) ** 2) / count
    return mean.flatten(), variance.flatten()


def patch_model_class(cls: Any) -> None:
    """Let `cls`, a subclass of `keras.Model`, build under `MultiWorkerMirroredStrategy`."""

    def build_symbolically(model: Any, iterator: Any = None, data_batch: Any = None) -> None:
        # Keras averages a sample batch across processes, which raises. One replica's is enough.
        if iterator is not None and is_multi_worker(model):
            *_, batches = next(iter(iterator))
            replica_batches = model.distribute_strategy.experimental_local_results(next(batches))
            iterator, data_batch = None, replica_batches[0]
        super(cls, model)._maybe_symbolic_build(iterator=iterator, data_batch=data_batch)

    cls._maybe_symbolic_build = build_symbolically


def list_nested_layers(layer: Any) -> list[Any]:
    """Return `layer` and its sublayers at any depth. `Model.layers` omits those of a `Layer`."""
    return list(layer._flatten_layers())


def set_input_dtype(input_layer: Any, dtype: str) -> None:
    """Change the type to which the model of `input_layer` casts its input."""
    input_layer._dtype = input_layer.output._dtype = dtype
