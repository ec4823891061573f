"""Training a backbone to predict the teacher's features, at several scales."""

import math
import time
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from coshkeras.utils.io import write_atomically
from harness.torch_backbone import Backbone
from zoo.pretraining.teacher import DEVICE, GRID_SIZE, IMAGE_SIZE, DistillationData

# The stem's strides in consecutive steps. 4, 3 and 2 give the maps of 64, 85 and 128 pixels.
STEM_STRIDES = 4, 4, 3, 4, 4, 4, 3, 4, 2
_MAX_SHIFT, _MAX_LOG_GAIN = 2, 0.2
_WARMUP_FRACTION, _CHECKPOINT_INTERVAL = 0.03, 1000
_NEWTON_SCHULZ = 3.4445, -4.775, 2.0315  # Muon's coefficients, from Jordan et al. (2024).
_MOMENTUM, _ADAM_UPDATE_RMS = 0.9, 0.2


class DistillationSettings(NamedTuple):
    """`batch_size` is for a stride of 4. Lower strides take fewer images, at an equal cost."""

    steps: int
    batch_size: int = 128
    learning_rate: float = 0.012
    weight_decay: float = 0.03


class Muon(torch.optim.Optimizer):
    """Muon for convolution kernels. PyTorch's takes only matrices, and computes in bfloat16."""

    @torch.no_grad()
    def step(self, closure: Any = None) -> None:
        (group,) = self.param_groups
        a, b, c = _NEWTON_SCHULZ
        for kernel in group["params"]:
            momentum = self.state[kernel].setdefault("momentum", torch.zeros_like(kernel))
            momentum.lerp_(kernel.grad, 1 - _MOMENTUM)
            update = kernel.grad.lerp(momentum, _MOMENTUM).flatten(1)  # (output, input)
            x = update if update.shape[0] <= update.shape[1] else update.T  # The smaller Gram.
            x /= x.norm() + 1e-12
            for _ in range(5):
                gram = x @ x.T
                x.copy_(torch.addmm(x, torch.addmm(gram, gram, gram, beta=b, alpha=c), x, beta=a))
            rate = group["lr"] * _ADAM_UPDATE_RMS * max(x.shape) ** 0.5
            kernel.mul_(1 - group["lr"] * group["weight_decay"])
            kernel.sub_(update.reshape(kernel.shape), alpha=rate)


def distill_backbone(
    model: str, data: DistillationData, settings: DistillationSettings, checkpoint: Path
) -> tuple[Backbone, float]:
    """Return a trained backbone and its last smoothed loss. A run resumes from `checkpoint`."""
    torch.manual_seed(0)
    backbone = Backbone(model)
    # A linear projection to each target, which is discarded afterwards.
    projections = [nn.Linear(backbone.channels, target.shape[-1]) for target in data[1:]]
    network = nn.ModuleList([backbone, *projections]).to(DEVICE)
    kernels = [x for x in network.parameters() if x.ndim == 4 and x.shape[1] > 1]
    others = [x for x in network.parameters() if all(x is not kernel for kernel in kernels)]
    rates: Any = {"lr": settings.learning_rate, "weight_decay": settings.weight_decay}
    optimizers = Muon(kernels, rates), torch.optim.AdamW(others, **rates, fused=True)
    stateful: list[Any] = [network, *optimizers]
    first_step, smoothed_loss, start_time = 0, torch.zeros(()), time.perf_counter()
    if checkpoint.exists():
        first_step, smoothed_loss, states = torch.load(checkpoint, DEVICE)
        for item, state in zip(stateful, states, strict=True):
            item.load_state_dict(state)

    for step in range(first_step + 1, settings.steps + 1):
        strides = STEM_STRIDES[step % len(STEM_STRIDES)]
        images, *targets = _sample_batch(data, settings.batch_size * strides**2 // 16, step)
        maps = backbone(images, strides)
        grid = functional.adaptive_avg_pool2d(maps, GRID_SIZE).permute(0, 2, 3, 1)
        map_loss, summary_loss = (
            functional.mse_loss(projection(x), target.float())
            for projection, x, target in zip(
                projections, (grid, maps.mean(dim=(2, 3))), targets, strict=True
            )
        )
        (loss := map_loss + summary_loss).backward()
        for optimizer in optimizers:
            rate = settings.learning_rate * _compute_schedule(step / settings.steps)
            optimizer.param_groups[0]["lr"] = rate
            optimizer.step()
            optimizer.zero_grad()
        smoothed_loss = 0.99 * smoothed_loss + 0.01 * loss.detach()
        if step % _CHECKPOINT_INTERVAL == 0 or step == settings.steps:
            with write_atomically(checkpoint) as temporary_path:
                states = [item.state_dict() for item in stateful]
                torch.save((step, smoothed_loss, states), temporary_path)
            seconds = time.perf_counter() - start_time
            print(f"{model}: step {step}, loss {smoothed_loss:.4f}, {seconds:.0f} s", flush=True)
    return backbone, round(float(smoothed_loss), 4)


def _sample_batch(data: DistillationData, count: int, step: int) -> tuple[Tensor, Tensor, Tensor]:
    """Return shifted, rescaled and sometimes flipped images, with their targets."""
    generator = torch.Generator().manual_seed(step)
    rows = torch.randint(len(data.images), (count,), generator=generator).to(DEVICE)
    images, maps, summaries = (array.index_select(0, rows) for array in data)
    # A shift changes which pixels the strided stem samples. Edge pixels are repeated.
    shifts = torch.randint(-_MAX_SHIFT, _MAX_SHIFT + 1, (2, 1), generator=generator)
    y, x = (torch.arange(IMAGE_SIZE) + shifts).clamp(0, IMAGE_SIZE - 1).to(DEVICE)
    if step % 2:
        x, maps = x.flip(0), maps.flip(2)
    log_gains = _MAX_LOG_GAIN * (2 * torch.rand(count, 1, 1, 1, generator=generator) - 1)
    return images[:, y[:, None], x] * log_gains.exp().to(DEVICE), maps, summaries


def _compute_schedule(progress: float) -> float:
    """Return the relative rate: a linear warmup, then a cosine decay."""
    if progress < _WARMUP_FRACTION:
        return progress / _WARMUP_FRACTION
    return (1 + math.cos(math.pi * (progress - _WARMUP_FRACTION) / (1 - _WARMUP_FRACTION))) / 2
