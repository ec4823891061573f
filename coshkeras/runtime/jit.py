"""Deciding what `jit_compile="auto"` means, where Keras would leave compilation off."""

from functools import singledispatch
from typing import Any

import keras

from coshkeras.runtime.distribution import (
    count_tf_replicas,
    is_tensorflow_backend,
    is_torch_backend,
)

# XLA runs the gradients of built-in convolutions slowly on a CPU. The others wrap a user's code.
_EXCLUDED_LAYER_NAMES = ("Conv", "Lambda", "Wrapper", "Functional", "Sequential")


def should_use_xla(model: keras.Model, *compile_arguments: Any) -> bool:
    """Return whether XLA speeds `model` up on TensorFlow, by fusing its many small ops."""
    is_single_device = is_tensorflow_backend() and count_tf_replicas(model) == 1
    return is_single_device and _is_model_traceable(model, compile_arguments)


def should_trace_torch_steps(model: keras.Model, *compile_arguments: Any) -> bool:
    """Return whether `model` may run as a `TracedStep` on PyTorch."""
    if not is_torch_backend():
        return False
    import torch

    return not torch.distributed.is_initialized() and _is_model_traceable(model, compile_arguments)


@singledispatch
def is_step_tracing_enabled(model: keras.Model) -> bool:
    """Return whether `model` has opted in to `TracedStep`. Only a zoo model's class registers."""
    return False


def _is_model_traceable(model: keras.Model, compile_arguments: Any) -> bool:
    """Return whether each layer, optimizer, loss and metric is from Keras or from this package."""
    components = [*model.layers, *keras.tree.flatten(compile_arguments)]
    return all(_is_traceable(item) and getattr(item, "supports_jit", True) for item in components)


def _is_traceable(component: Any) -> bool:
    if component is None or isinstance(component, str):
        return True
    package = getattr(component, "__module__", "").partition(".")[0]
    if package == "coshkeras":
        return not isinstance(component, keras.Model)
    class_name = type(component).__name__
    return package == "keras" and not any(name in class_name for name in _EXCLUDED_LAYER_NAMES)


def has_jax_cpu_convolution(model: keras.Model, batch_size: int) -> bool:
    """Return whether `model` convolves on JAX's CPU, whose gradient is very slow inside a loop."""
    if keras.backend.backend() != "jax":
        return False
    import jax

    results = vars(model).setdefault("has_convolution", {})  # Bypasses Keras's tracking.
    if batch_size not in results:  # The layers choose their method by the batch size.
        (images,) = model.inputs
        shape = batch_size, *(size or 64 for size in images.shape[1:])
        with keras.StatelessScope():
            jaxpr = jax.make_jaxpr(lambda x: model(x, training=True))(
                jax.ShapeDtypeStruct(shape, images.dtype)
            )
        results[batch_size] = "conv_general_dilated" in str(jaxpr)
    return bool(results[batch_size] and jax.default_backend() == "cpu")
