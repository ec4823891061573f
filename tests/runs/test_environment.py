"""What a record says about the hardware."""

import keras
import pytest

from coshkeras.runs.environment import get_device_name


@pytest.mark.every_backend
@pytest.mark.skipif(keras.backend.backend() != "torch", reason="only PyTorch has a meta device")
def test_device_name_is_the_device_that_keras_uses():
    with keras.device("meta"):  # Like "mps" on a Mac, this is neither a CPU nor a CUDA device.
        assert get_device_name() == "meta"
