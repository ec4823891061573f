"""The pretraining images, and a public teacher's features of them."""

from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import timm
import torch
from torch import Tensor
from torch.nn import functional

from coshkeras.data import read_images

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
IMAGE_SIZE, GRID_SIZE = 64, 4
_COMPONENT_COUNTS = 96, 256  # Of the maps, and of the summary.
_WHITENING = 0.5  # Components are divided by their standard deviation to this power.
_BATCH_SIZE, _PCA_IMAGE_COUNT = 50, 3000
_GREY_INTERVAL = 8


class Teacher(NamedTuple):
    """A timm model, and the size to which images are enlarged for it."""

    name: str
    image_size: int


class DistillationData(NamedTuple):
    """(image, 64, 64, 3) bytes, with (image, 4, 4, 96) maps and (image, 256) summaries."""

    images: Tensor
    maps: Tensor
    summaries: Tensor


def read_photos(directory: Path) -> np.ndarray:
    """Return every .JPEG file under `directory`, in a seeded random order."""
    images = read_images(sorted(directory.rglob("*.JPEG")), size=IMAGE_SIZE, channels=3)
    return np.random.default_rng(0).permutation(images)


@torch.no_grad()
def compute_targets(images: np.ndarray, teacher: Teacher) -> DistillationData:
    """Convert every eighth image to grey, and compute the principal components of its features."""
    pixels = torch.tensor(images, device=DEVICE)
    pixels[::_GREY_INTERVAL] = pixels[::_GREY_INTERVAL].float().mean(3, keepdim=True).byte()
    options: Any = {"img_size": teacher.image_size} if teacher.name.startswith("vit") else {}
    model: Any = timm.create_model(teacher.name, pretrained=True, **options)
    model.eval().to(DEVICE, memory_format=torch.channels_last)
    mean, deviation = (
        torch.tensor(model.pretrained_cfg[key], device=DEVICE)[:, None, None]
        for key in ("mean", "std")
    )

    def compute_features(batch: Tensor) -> tuple[Tensor, Tensor]:
        x = functional.interpolate(batch.permute(0, 3, 1, 2), teacher.image_size, mode="bicubic")
        features = model.forward_features((x / 255 - mean) / deviation)
        maps = features  # (image, channel, row, column)
        if features.ndim == 3:  # (image, class token and patches, channel)
            maps = features[:, 1:].mT.unflatten(2, model.patch_embed.grid_size)
        maps = functional.adaptive_avg_pool2d(maps, GRID_SIZE).permute(0, 2, 3, 1)
        return maps, model.forward_head(features, pre_logits=True)

    batches = (compute_features(batch.float()) for batch in pixels.split(_BATCH_SIZE))
    sample = [next(batches) for _ in pixels[:_PCA_IMAGE_COUNT].split(_BATCH_SIZE)]
    projections = [
        _fit_projection(torch.cat(parts), count)
        for parts, count in zip(zip(*sample, strict=True), _COMPONENT_COUNTS, strict=True)
    ]
    targets = [
        [((x - centre) @ axes).half() for x, (centre, axes) in zip(batch, projections, strict=True)]
        for source in (sample, batches)
        for batch in source
    ]
    return DistillationData(pixels, *map(torch.cat, zip(*targets, strict=True)))


def _fit_projection(features: Tensor, component_count: int) -> tuple[Tensor, Tensor]:
    """Return the mean and the partly whitened principal axes, scaled to a mean variance of 1."""
    x = features.flatten(0, -2)
    variances, axes = (part[..., -component_count:] for part in torch.linalg.eigh(x.T.cov()))
    gains = variances.clamp(min=1e-8) ** (-_WHITENING / 2)
    return x.mean(dim=0), axes * gains / (gains**2 * variances).mean().sqrt()
