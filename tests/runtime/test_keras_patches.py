"""The private names of other libraries that `keras_patches` uses still behave as it assumes.

test_distributed.py covers `patch_model_class`, on two processes.
"""

import keras
import pytest

from coshkeras import zoo
from coshkeras.runtime import keras_patches

BACKEND = keras.backend.backend()


@pytest.mark.skipif(BACKEND != "tensorflow", reason="specific to TensorFlow")
@pytest.mark.parametrize("jit_compile", [False, True])
def test_xla_trace_is_detected_also_in_a_nested_function(jit_compile):
    import tensorflow as tf

    inner = tf.function(lambda: keras_patches.is_tracing_for_xla())
    outer = tf.function(
        lambda: (keras_patches.is_tracing_for_xla(), inner()), jit_compile=jit_compile
    )
    assert [*map(bool, outer())] == [jit_compile, jit_compile]
    assert not keras_patches.is_tracing_for_xla()


@pytest.mark.every_backend
@pytest.mark.skipif(BACKEND != "torch", reason="specific to PyTorch")
def test_every_kind_of_torch_hook_is_detected():
    from torch.nn.modules import module

    model = zoo.mlp((2, 2, 1))
    layer, tensor = model.layers[-1], model.weights[0].value
    registrations = [tensor.register_hook, tensor.register_post_accumulate_grad_hook]
    for kind in ("forward", "forward_pre", "full_backward", "full_backward_pre"):
        registrations.append(getattr(layer, f"register_{kind}_hook"))
        registrations.append(getattr(module, f"register_module_{kind}_hook"))
    for register_hook in registrations:
        assert not keras_patches.has_torch_hooks(model)
        with register_hook(print):
            assert keras_patches.has_torch_hooks(model), register_hook
