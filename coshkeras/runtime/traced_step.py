"""Tracing a PyTorch step once, and then running its tensor operations without Keras.

Keras's Python code around each layer and each op takes longer than a small model's arithmetic.
"""

from collections import Counter
from collections.abc import Callable
from types import FunctionType
from typing import Any

import keras

from coshkeras.runtime.keras_patches import has_torch_hooks

# Tracing takes about as long as the trace saves in this many steps.
_STEPS_BEFORE_TRACING = 64
_SETTING_TYPES = int | float | str | tuple | FunctionType


def get_cache_key(model: keras.Model) -> Any:
    """Return the state that affects an eager step, and that can change without a `compile`."""
    owners = [*model.layers, *filter(None, [model.compiled and model.optimizer])]
    variables = [(id(v.value), v.trainable) for owner in owners for v in owner.variables]
    penalties = [item for v in model.variables for item in (v.regularizer, v.constraint)]
    penalties += [layer.activity_regularizer for layer in model.layers]
    settings = [
        (name, value)
        for owner in (*owners, *filter(None, penalties))
        for name, value in vars(owner).items()
        if isinstance(value, _SETTING_TYPES) and name[0] != "_" and name != "training"
    ]
    return variables, penalties, settings, has_torch_hooks(model), _is_learning_rate_variable(model)


def _is_learning_rate_variable(model: keras.Model) -> bool:
    """Return false for a schedule or a callable, whose current value a trace would freeze."""
    optimizer = model.compiled and model.optimizer
    return not optimizer or isinstance(optimizer.learning_rate, keras.Variable)


class TracedStep:
    """A model's `train_step`, `test_step` or `predict_step`, traced for each frequent shape."""

    def __init__(self, model: keras.Model, mode: str) -> None:
        self.step = getattr(model, f"{mode}_step")
        self.model, self.is_training = model, mode == "train"
        self.call_counts: Counter[Any] = Counter()
        self.traces: dict[Any, Callable[[list[Any]], Any] | None] = {}

    def __call__(self, data: Any) -> Any:
        tensors = [tensor for tensor in keras.tree.flatten(data) if tensor is not None]
        signature = tuple((tensor.shape, tensor.dtype) for tensor in tensors)
        self.call_counts[signature] += 1
        if self.call_counts[signature] == _STEPS_BEFORE_TRACING and self._can_trace():
            self.traces[signature] = self._trace_step(data, tensors)
        trace = self.traces.get(signature)
        return trace(tensors) if trace else self.step(data)

    def _can_trace(self) -> bool:
        has_traceable_rate = not self.is_training or _is_learning_rate_variable(self.model)
        return has_traceable_rate and not has_torch_hooks(self.model)

    def _trace_step(self, data: Any, tensors: list[Any]) -> Callable[[list[Any]], Any] | None:
        """Return the step's graph, or `None` if it depends on a value. No variable is changed."""
        import torch
        from torch.fx.experimental.proxy_tensor import make_fx

        variables = [*self.model.variables, *self.model.metrics_variables]
        variables += self.model.optimizer.variables if self.is_training else []
        state = [variable.value for variable in variables]
        saved_values = [tensor.detach().clone() for tensor in state]
        try:
            # The step reads these tensors directly. As arguments, they do not become constants.
            graph = make_fx(lambda tensors, state: self.step(data))(tensors, state)
        except RuntimeError:  # The step reads a value in Python, as dropout does.
            return None
        finally:
            for variable, value in zip(variables, saved_values, strict=True):
                variable.assign(value)
        self.model.zero_grad()  # The graph stores no gradients, so these would become stale.
        graph.graph.eliminate_dead_code()
        graph.recompile()
        return torch.inference_mode(lambda tensors: graph(tensors, state))
