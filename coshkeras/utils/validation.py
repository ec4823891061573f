"""Argument validation. Every error names the parameter, the requirement and the received value.

This module does not import Keras, so that the command can reject an option before loading it.
"""

import re
from collections.abc import Callable, Collection
from functools import partial
from numbers import Integral, Real
from typing import Any

_MAX_SIZE = 2**16
_PER_AXIS_ARGUMENTS = ("kernel_size", "pool_size", "strides")


class InvalidArgumentError(ValueError):
    """An argument does not meet its requirement. The command reports it under its flag.

    Args:
        parameter: The parameter's name.
        requirement: A predicate, such as "must be positive".
        value: The received value.
    """

    def __init__(self, parameter: str, requirement: str, value: Any) -> None:
        super().__init__(parameter, requirement, value)
        self.parameter, self.requirement, self.value = parameter, requirement, value

    def __str__(self) -> str:
        return f"`{self.parameter}` {self.requirement}. Received: {self.parameter}={self.value!r}"


def check_integer(name: str, value: Any, minimum: int = 1, maximum: int | None = None) -> int:
    """Return `value` as an int, if it is an integer from `minimum` to `maximum`."""
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < minimum:
        raise InvalidArgumentError(name, f"must be an integer of at least {minimum}", value)
    if maximum is not None and int(value) > maximum:
        raise InvalidArgumentError(name, f"must be at most {maximum:,}", value)
    return int(value)


def check_integers(name: str, value: Any, length: int, minimum: int = 1) -> tuple[int, ...]:
    """Return `length` integers, from a sequence of that length or from a single integer."""
    values = tuple(value) if isinstance(value, list | tuple) else (value,) * length
    if len(values) != length:
        raise InvalidArgumentError(name, f"must be an integer or {length} integers", value)
    return tuple(check_integer(name, item, minimum) for item in values)


def check_number(name: str, value: Any, minimum: float, maximum: float) -> float:
    """Return `value` as a float, if it is a number from `minimum` to `maximum`."""
    if not isinstance(value, Real) or not minimum <= float(value) <= maximum:
        raise InvalidArgumentError(name, f"must be a number from {minimum:g} to {maximum:g}", value)
    return float(value)


def check_choice[Choice](name: str, value: Choice, choices: Collection[Any]) -> Choice:
    """Return `value`, if it is one of `choices`."""
    if value not in choices:
        raise InvalidArgumentError(name, f"must be one of {', '.join(map(repr, choices))}", value)
    return value


def check_argument(name: str, value: Any, annotation: Any, default: Any) -> None:
    """Apply `check_hyperparameter`, but accept `None` if `annotation` allows it."""
    if value is not None or "None" not in str(annotation):
        check_hyperparameter(name, value, default)


def check_hyperparameter(name: str, value: Any, default: Any) -> None:
    """Check that a model's hyperparameter has the type of its `default`, and a feasible size."""
    items = value if isinstance(value, list | tuple) else [value]
    if isinstance(default, bool):
        check_choice(name, value, (False, True))
    elif isinstance(default, int):
        for item in items if name.endswith(_PER_AXIS_ARGUMENTS) else [value]:
            check_integer(name, item, maximum=_MAX_SIZE)
    elif isinstance(default, tuple):
        for item in items:
            check_hyperparameter(name, item, default[0])
    elif isinstance(default, str) and not (isinstance(value, str) or callable(value)):
        raise InvalidArgumentError(name, f"must be a name such as {default!r}", value)


def check_not_complex(x: Any) -> None:
    """Raise `TypeError` if `x` has a complex dtype, whose imaginary part Keras would drop."""
    if dtype := re.search(r"complex\d*", str(getattr(x, "dtype", ""))):
        raise TypeError(
            "Complex values are passed as real tensors, real parts first. Convert with "
            f"`coshkeras.ops.from_complex(array)`. Received: dtype={dtype[0]}"
        )


Validator = Callable[[str, Any], Any]


def _allow_none(validator: Validator) -> Validator:
    return lambda name, value: value is None or validator(name, value)


def _require_range(minimum: float, maximum: float) -> Validator:
    return partial(check_number, minimum=minimum, maximum=maximum)


# Constraints that hold for any data and any model.
_SETTING_VALIDATORS: dict[str, Validator] = {
    # Fields of a recipe.
    "epochs": check_integer,
    "batch_size": check_integer,
    "epochs_per_execution": _allow_none(check_integer),
    "repeats": _allow_none(partial(check_integer, maximum=1000)),
    "optimizer": partial(check_choice, choices=("adam", "sgd")),
    "schedule": partial(check_choice, choices=("constant", "cosine")),
    "learning_rate": _allow_none(_require_range(1e-12, 1e12)),
    "weight_decay": _require_range(0, 100),
    "label_smoothing": _require_range(0, 1),
    "shift": partial(check_integer, minimum=0),
    "erase": _require_range(0, 1),
    "stretch": _require_range(0, 0.5),
    "gamma": _require_range(1, 10),
    "zoom": _require_range(0, 1),
    "crop": _require_range(0, 0.9),
    "blur": _require_range(0, 1),
    "gain": _require_range(0, 3),
    # Arguments of a training run.
    "seed": partial(check_integer, minimum=0, maximum=2**31 - 2),
    "train_size": check_integer,
    "validation": check_integer,
    "folds": partial(check_integer, minimum=2, maximum=20),
    "false_positive_rate": _require_range(0.01, 0.5),
    "recall": _require_range(0.01, 1),
    # Arguments of a search.
    "trials": check_integer,
    "workers": partial(check_integer, maximum=64),
}


def check_settings(**settings: Any) -> None:
    """Check the settings of a recipe, a run or a search. Names without a constraint are ignored.

    >>> check_settings(epochs=3, zoom=2)  # doctest: +ELLIPSIS
    Traceback (most recent call last):
    coshkeras...InvalidArgumentError: `zoom` must be a number from 0 to 1. Received: zoom=2
    """
    for name, value in settings.items():
        if name in _SETTING_VALIDATORS:
            _SETTING_VALIDATORS[name](name, value)
