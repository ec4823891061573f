"""Remove white noise by thresholding shearlet coefficients: `python examples/denoising.py`."""

import numpy as np
import pywt
from keras import ops

from coshkeras import layers


def denoise_images(images: np.ndarray, noise_std: float) -> np.ndarray:
    """Zero each detail coefficient below three standard deviations of its band's noise."""
    frame = layers.ShearletMRD()
    approximation, *details = frame(images)
    thresholded = [
        ops.where(ops.abs(level) > 3 * noise_std * ops.convert_to_tensor(gains), level, 0.0)
        for level, gains in zip(details, frame.noise_gains[1:], strict=True)
    ]
    return ops.convert_to_numpy(frame.inverse([approximation, *thresholded]))


def compute_psnr(images: np.ndarray, clean: np.ndarray) -> float:
    return 10 * np.log10(255**2 / np.mean((images - clean) ** 2))


def main(image_size: int = 512, noise_std: float = 25) -> tuple[float, float]:
    """Return the peak signal-to-noise ratio before and after denoising."""
    clean = pywt.data.ascent()[None, :image_size, :image_size, None].astype("float32")
    noisy = clean + np.random.default_rng(0).normal(0, noise_std, clean.shape)
    return compute_psnr(noisy, clean), compute_psnr(denoise_images(noisy, noise_std), clean)


if __name__ == "__main__":
    print("Peak signal-to-noise ratio: {:.1f} dB before, {:.1f} dB after".format(*main()))
