"""Classify four modulations from noisy I/Q samples: `python examples/iq_signals.py`."""

import keras
import numpy as np

from coshkeras import layers
from coshkeras.ops import from_complex

LENGTH = 64


def make_signals(count: int, generator: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """Return labelled tones, chirps, BPSK and QPSK, with random phases and carrier offsets."""
    time, labels = np.arange(LENGTH), np.arange(count) % 4
    symbols = generator.integers(4, size=(count, LENGTH // 4)).repeat(4, axis=1)
    cycles = np.choose(
        labels[:, None], [0, (time - LENGTH / 2) ** 2 / 256, symbols / 2, symbols / 4]
    )
    cycles += generator.random((count, 1)) + generator.uniform(-0.02, 0.02, (count, 1)) * time
    noise = generator.normal(0, 0.2, (count, LENGTH, 2)) @ [1, 1j]
    return from_complex((np.exp(2j * np.pi * cycles) + noise)[..., None]), labels


def main(steps: int = 400) -> float:
    """Return the accuracy on new signals."""
    keras.utils.set_random_seed(0)
    generator = np.random.default_rng(0)
    # With no bias, these layers are equivariant to a phase shift, and the modulus removes it.
    model = keras.Sequential(
        [
            keras.Input((LENGTH, 2)),
            layers.ComplexConv1D(16, 8, padding="causal", use_bias=False, activation="modrelu"),
            layers.ComplexMaxPooling1D(2),
            layers.ComplexConv1D(16, 3, use_bias=False, activation="modulus"),
            keras.layers.GlobalAveragePooling1D(),
            keras.layers.Dense(4, "softmax"),
        ]
    )
    model.compile(keras.optimizers.Adam(0.02), "sparse_categorical_crossentropy")
    model.fit(*make_signals(32 * steps, generator), verbose=0)
    x, labels = make_signals(400, generator)
    return np.mean(model.predict_on_batch(x).argmax(axis=1) == labels)


if __name__ == "__main__":
    print(f"Accuracy on new signals: {main():.1%}")
