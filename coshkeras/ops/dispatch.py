"""Selection of an op's method, by the target that it is traced for and the device.

An op with several methods has a rule, `select_*_method`: a pure function of shapes and the target
that returns one of them. To force a method, a test replaces the rule.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from enum import Enum
from typing import Any

import keras

from coshkeras.ops.tensors import Tensor, is_compiled_by_xla


class Target(Enum):
    """Names the runtime that an op is traced for.

    A converter constant-folds whatever is computed from a weight, so the methods that train
    fastest would make large files. Its runtimes have no FFT, and CMSIS-NN transposes at most four
    axes. All methods give the same results, except that those for `INT8` may approximate.
    """

    KERAS = "training, or predicting in Keras"
    FLOAT = "a float file"
    INT8 = "an integer file"


_target = ContextVar("target", default=Target.KERAS)


@contextmanager
def use_target(target: Target) -> Iterator[None]:
    """Select methods for `target` within the context."""
    token = _target.set(target)
    try:
        yield
    finally:
        _target.reset(token)


def apply_rule[Choice](rule: Callable[..., Choice], *arguments: Any) -> Choice:
    """Return `rule(*arguments, target)` for the current target."""
    return rule(*arguments, _target.get())


def is_cpu_device() -> bool:
    return bool(keras.distribution.list_devices()[0].startswith("cpu"))


def is_xla_on_cpu(x: Tensor) -> bool:
    """Return whether XLA compiles `x` for a CPU. Accelerators always use their built-in kernels."""
    return is_compiled_by_xla(x) and is_cpu_device()
