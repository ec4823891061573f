import gc
import os

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
# Tests compare float32 results closely, and a GPU would otherwise multiply in TF32.
os.environ.setdefault("NVIDIA_TF32_OVERRIDE", "0")
os.environ.setdefault("JAX_DEFAULT_MATMUL_PRECISION", "highest")
# Tests spend their time tracing and compiling tiny models, with one worker on each core.
# tests/runtime/test_xla.py runs with the optimizations on.
os.environ.setdefault(
    "XLA_FLAGS", "--xla_backend_optimization_level=0 --xla_llvm_disable_expensive_passes=true"
)
os.environ.setdefault("OMP_NUM_THREADS", "1")
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")

import hypothesis
import keras
import numpy as np
import pytest

gc.set_threshold(100_000, 50, 1000)  # Tracing makes millions of objects, and few are garbage.
hypothesis.settings.register_profile(
    "seeded", max_examples=10, deadline=None, derandomize=True, database=None
)
hypothesis.settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def _reset_global_state(doctest_namespace):
    doctest_namespace["np"] = np
    keras.utils.set_random_seed(0)
    yield
    keras.config.set_dtype_policy("float32")
    keras.config.set_max_epochs(None)
    keras.config.set_image_data_format("channels_last")
