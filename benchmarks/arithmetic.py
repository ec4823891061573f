"""Count each step's multiply-adds: `KERAS_BACKEND=jax python -m benchmarks.arithmetic`.

Our counts come from the programs that XLA receives, since a layer may use one method in `predict`
and another in `fit`. PyTorch counts the baselines' as they run.
"""

import math
from functools import partial

import jax
import jax.extend
import numpy as np
from torch.utils.flop_counter import FlopCounterMode

from benchmarks.models import CASES, Case
from benchmarks.torch_baselines import Trainer
from coshkeras import zoo
from harness.timing import make_random_images, save_record


def count_multiply_adds(jaxpr: jax.extend.core.Jaxpr) -> int:
    """Count the multiply-adds of products and convolutions in `jaxpr`, loops included."""
    total = 0
    for equation in jaxpr.eqns:
        axes = equation.params.get("dimension_numbers")
        if equation.primitive.name == "dot_general":
            term_count = math.prod(equation.invars[0].aval.shape[axis] for axis in axes[0][0])
            total += equation.outvars[0].aval.size * term_count
        elif equation.primitive.name == "conv_general_dilated":
            kernel = equation.invars[1].aval
            total += equation.outvars[0].aval.size * kernel.size // kernel.shape[axes.rhs_spec[0]]
        nested = sum(map(count_multiply_adds, jax.extend.core.jaxprs_in_params(equation.params)))
        total += nested * equation.params.get("length", 1)
    return total


def count_model_multiply_adds(case: Case, images: np.ndarray) -> dict[str, int]:
    model = zoo.build_model(case.model, **case.arguments)
    weights = [variable.value for variable in model.trainable_variables]
    state = [variable.value for variable in model.non_trainable_variables]

    def sum_outputs(weights: list[jax.Array], images: jax.Array, training: bool) -> jax.Array:
        return model.stateless_call(weights, state, images, training=training)[0].sum()

    steps = {
        "predict": partial(sum_outputs, training=False),
        "fit": jax.grad(partial(sum_outputs, training=True)),
    }
    return {
        method: count_multiply_adds(jax.make_jaxpr(step)(weights, images).jaxpr) // len(images)
        for method, step in steps.items()
    }


def count_baseline_multiply_adds(case: Case, images: np.ndarray) -> dict[str, int]:
    with FlopCounterMode(display=False) as counter:
        Trainer(case.model, **case.arguments).network(images)
    return {"predict": counter.get_total_flops() // 2 // len(images)}


if __name__ == "__main__":
    models = {}
    for name, case in CASES.items():
        images, _ = make_random_images(case.batch, case.arguments["input_shape"])
        models[name] = {
            "ours": count_model_multiply_adds(case, images),
            "baseline": count_baseline_multiply_adds(case, images),
        }
    save_record("arithmetic", "KERAS_BACKEND=jax python -m benchmarks.arithmetic", models=models)
