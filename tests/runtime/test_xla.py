"""XLA's optimizations, which conftest.py turns off for the other tests, change no result."""

import sys

import keras
import numpy as np
from support import assert_close, make_stripes, run_python

from coshkeras import zoo

MODELS = "tiny_coshnet", "wavpool", "shearlite"


def compute_results(name):
    """Return the outputs after eight training steps, or those of shearlite's fixed filters."""
    keras.utils.set_random_seed(0)
    model, split = (
        zoo.build_model(name, input_shape=(28, 28, 1), classes=3),
        make_stripes(32, size=28),
    )
    if name == "shearlite":
        model = keras.Model(model.input, model.get_layer("features").output)
    model.compile(keras.optimizers.SGD(0.01), "sparse_categorical_crossentropy", jit_compile=True)
    if model.trainable_weights:
        model.fit(split.images, split.labels, 4, shuffle=False, verbose=0)
    return model.predict(split.images, 4, verbose=0)


def test_optimized_results_match_unoptimized(tmp_path):
    run_python(__file__, tmp_path / "results.npz", XLA_FLAGS="")  # XLA reads its flags only once.
    optimized_results = np.load(tmp_path / "results.npz")
    for name in MODELS:
        assert_close(optimized_results[name], compute_results(name), 1e-3)


if __name__ == "__main__":
    np.savez(sys.argv[1], **{name: compute_results(name) for name in MODELS})
