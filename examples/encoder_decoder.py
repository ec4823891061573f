"""Train a complex U-Net to denoise interferograms: `python examples/encoder_decoder.py`."""

import keras
import numpy as np
from scipy import ndimage

from coshkeras import layers
from coshkeras.ops import from_complex, to_complex

IMAGE_SIZE = 16


def make_interferograms(
    count: int, generator: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """Return fringes of modulus 1 over smooth terrain, with noise and without."""
    terrain = ndimage.gaussian_filter(
        generator.normal(size=(count, IMAGE_SIZE, IMAGE_SIZE, 1)), 4, axes=(1, 2)
    )
    clean = np.exp(25j * terrain)
    noise = generator.normal(0, 0.5, (*clean.shape, 2)) @ [1, 1j]
    return from_complex(clean + noise), from_complex(clean)


def build_u_net() -> keras.Model:
    inputs = keras.Input((None, None, 2))
    skip = layers.ComplexConv2D(8, 3, padding="same", activation="cardioid")(inputs)
    x = layers.ComplexMaxPooling2D(2)(skip)
    x = layers.ComplexConv2D(8, 3, padding="same", activation="cardioid")(x)
    x = layers.ComplexConv2DTranspose(8, 2, strides=2)(x)
    x = layers.ComplexConcatenate()([x, skip])
    return keras.Model(inputs, layers.ComplexConv2D(1, 3, padding="same")(x))


def compute_phase_error(images: np.ndarray, clean: np.ndarray) -> float:
    return np.mean(abs(np.angle(to_complex(images) / to_complex(clean))))


def main(steps: int = 400) -> tuple[float, float]:
    """Return the mean phase error before and after denoising."""
    keras.utils.set_random_seed(0)
    generator, model = np.random.default_rng(0), build_u_net()
    model.compile(keras.optimizers.Adam(0.01), "mse")
    model.fit(*make_interferograms(8 * steps, generator), batch_size=8, verbose=0)
    noisy, clean = make_interferograms(32, generator)
    denoised = model.predict_on_batch(noisy)
    return compute_phase_error(noisy, clean), compute_phase_error(denoised, clean)


if __name__ == "__main__":
    print("Mean phase error: {:.2f} radians before, {:.2f} after".format(*main()))
