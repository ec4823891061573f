"""The registry describes the models correctly, and without loading Keras."""

import math

import pytest
from support import run_python

from coshkeras import zoo
from coshkeras.zoo.registry import get_model_spec


@pytest.mark.parametrize("name", zoo.list_models())
def test_spec_parameter_count_matches_the_default_model(name):
    weights = zoo.build_model(name).trainable_weights
    assert get_model_spec(name).parameter_count == sum(math.prod(w.shape) for w in weights)


def test_specs_are_available_without_keras():
    script = """
import sys
from coshkeras.zoo.registry import get_model_spec
spec = get_model_spec("mlp")
print(spec.summary, spec.hyperparameters["activation"].annotation, "keras" in sys.modules)
"""
    assert run_python("-c", script).stdout == "One hidden dense layer. str | None False\n"
