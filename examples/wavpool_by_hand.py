"""Builds WavPool from its layers, and trains it: `python examples/wavpool_by_hand.py`.

The result is the network of `coshkeras.zoo.wavpool`. Copy `build_wavpool` to change its structure.
"""

import keras
import numpy as np

from coshkeras import layers
from coshkeras.data import load_dataset


def build_wavpool(input_shape: tuple[int, ...], class_count: int, units: int = 268) -> keras.Model:
    """Return WavPool (arXiv:2306.08734), with `units` for each orientation of the finest level."""
    images = keras.Input(input_shape)
    # The approximation comes first, and is unused. The details follow, coarsest level first.
    _, *details = layers.HaarMRD()(keras.layers.Rescaling(1 / 255)(images))
    # Level 1 is the finest. Each output is (batch, 3 orientations, units // level).
    features = [
        layers.MicroWav(units // level)(level_details)
        for level, level_details in zip(range(len(details), 0, -1), details, strict=True)
    ]
    # The maximum over neighboring units, orientations and levels.
    pooled = layers.WavPool3D(2, strides=1)(features)
    probabilities = keras.layers.Dense(class_count, "softmax")(keras.layers.Flatten()(pooled))
    return keras.Model(images, probabilities)


def main(epochs: int = 10) -> float:
    """Train on the bundled sample of Fashion-MNIST, and return the test accuracy."""
    keras.utils.set_random_seed(0)
    data = load_dataset("sample")
    model = build_wavpool(data.train.images.shape[1:], len(data.class_names))
    model.compile("adam", "sparse_categorical_crossentropy")
    model.fit(data.train.images, data.train.labels, epochs=epochs, verbose=0)
    predictions = model.predict_on_batch(data.test.images).argmax(axis=1)
    return float(np.mean(predictions == data.test.labels))


if __name__ == "__main__":
    print(f"Test accuracy: {main():.1%}")
