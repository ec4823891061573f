"""The zoo's networks as a careful PyTorch user would write them, with their training loop.

Each takes NumPy images of (batch, height, width, channels), from 0 to 255.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import pywt
import torch
from cplxmodule import Cplx
from cplxmodule.nn import CplxConv2d, CplxLinear
from torch import Tensor, nn
from torch.nn import functional

from coshkeras.filters import ShearletBank, fourier_bessel_bases
from coshkeras.zoo.models.shearlite_family import DEFAULT_MEMBER
from harness.torch_backbone import Backbone

Shape = tuple[int, int, int]

CHANNELS_LAST = torch.channels_last
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def to_device(array: np.ndarray) -> Tensor:
    return torch.from_numpy(array).to(DEVICE)


def to_scaled_tensor(images: np.ndarray) -> Tensor:
    return to_device(images).permute(0, 3, 1, 2) / 255


def pool_to_5x5(maps: Tensor) -> Tensor:
    return functional.adaptive_avg_pool2d(maps, 5) if maps.shape[2] > 5 else maps


class TorchCoShRem(nn.Module):
    def __init__(self, height: int, width: int, **bank_settings: Any) -> None:
        super().__init__()
        spectra = ShearletBank(**bank_settings).spectra(height, width).conj().transpose(2, 0, 1)
        self.register_buffer("spectra", torch.tensor(spectra.copy(), dtype=torch.complex64))

    def forward(self, images: Tensor) -> Tensor:  # (batch, channels, height, width)
        return torch.fft.ifft2(torch.fft.fft2(images)[:, :, None] * self.spectra).flatten(1, 2)


class RealDCF(nn.Module):
    """One convolution with the expanded kernel, which oneDNN runs faster than two steps."""

    def __init__(self, input_count: int, output_count: int) -> None:
        super().__init__()
        self.register_buffer("bases", torch.tensor(fourier_bessel_bases(5, 3), dtype=torch.float32))
        self.weight = nn.Parameter(
            torch.randn(output_count, input_count, 3) / (3 * input_count) ** 0.5
        )
        self.bias = nn.Parameter(torch.zeros(output_count))

    def forward(self, x: Tensor) -> Tensor:
        kernel = torch.einsum("oib,hwb->oihw", self.weight, self.bases)
        return functional.conv2d(x, kernel.contiguous(memory_format=CHANNELS_LAST), self.bias)


class RealTensorTrain(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.first = nn.Parameter(torch.randn(50, 20, 8) / 50**0.5)
        self.second = nn.Parameter(torch.randn(8, 25, 25) / 200**0.5)
        self.bias = nn.Parameter(torch.zeros(500))

    def forward(self, x: Tensor) -> Tensor:
        x = torch.einsum("nij,iar->narj", x.reshape(-1, 50, 25), self.first)
        return torch.einsum("narj,rjb->nab", x, self.second).flatten(1) + self.bias


class SplitComplex(nn.Module):
    """Two real layers with no cross terms: half the arithmetic of a complex one."""

    def __init__(self, layer_class: type[nn.Module], *arguments: int) -> None:
        super().__init__()
        self.real, self.imag = layer_class(*arguments), layer_class(*arguments)

    def forward(self, z: Cplx) -> Cplx:
        return Cplx(self.real(z.real), self.imag(z.imag))


class TorchCoShNet(nn.Module):
    def __init__(self, input_shape: Shape, tiny: bool) -> None:
        super().__init__()
        size, channels = max(input_shape[0], 32), 20 * input_shape[2]
        self.margin = (size - input_shape[0]) // 2
        self.transform = TorchCoShRem(size, size)
        self.conv1 = SplitComplex(RealDCF, channels, 30) if tiny else CplxConv2d(channels, 30, 5)
        self.conv2 = SplitComplex(RealDCF, 30, 50) if tiny else CplxConv2d(30, 50, 5)
        self.dense1 = SplitComplex(RealTensorTrain) if tiny else CplxLinear(1250, 500)
        self.dense2 = CplxLinear(500, 10)
        self.head = nn.Linear(20, 10)
        self.to(memory_format=CHANNELS_LAST)

    def forward(self, images: np.ndarray) -> Tensor:
        x = (to_scaled_tensor(images) - 0.5043) / 1.1458
        z = self.transform(functional.pad(x, [self.margin] * 4))
        z = Cplx(
            z.real.contiguous(memory_format=CHANNELS_LAST),
            z.imag.contiguous(memory_format=CHANNELS_LAST),
        )
        for conv in (self.conv1, self.conv2):
            z = conv(z).apply(lambda part: functional.avg_pool2d(torch.relu_(part), 2))
        z = z.apply(lambda part: pool_to_5x5(part).flatten(1))
        z = self.dense2(self.dense1(z).apply(torch.relu)).apply(torch.relu)
        return self.head(torch.cat([z.real, z.imag], dim=1))


def soft_root(x: Tensor) -> Tensor:
    return x * torch.rsqrt(x.abs() + 0.001)


class TorchShearNet(nn.Module):
    def __init__(self, input_shape: Shape) -> None:
        super().__init__()
        height, width, channels = input_shape
        supports = {"wavelet_support": 8, "gaussian_support": 9}
        self.transform = TorchCoShRem(height, width, scales_per_octave=1, octaves=2, **supports)
        signs = torch.tensor([[1, 1, 1, 1], [1, 1, -1, -1], [1, -1, 1, -1], [1, -1, -1, 1]])
        self.register_buffer("haar", signs.view(4, 1, 2, 2).repeat(channels, 1, 1, 1) / 2)

        def make_block(
            input_count: int, output_count: int, size: int, padding: int, *pool: nn.Module
        ) -> tuple[nn.Module, ...]:
            convolution = nn.Conv2d(input_count, output_count, size, padding=padding, bias=False)
            return convolution, *pool, nn.BatchNorm2d(output_count), nn.ReLU(inplace=True)

        self.backbone = nn.Sequential(
            nn.BatchNorm2d(24 * channels),
            *make_block(24 * channels, 48, 1, 0),
            *make_block(48, 32, 3, 1, nn.MaxPool2d(2)),
            *make_block(32, 64, 3, 0),
        ).to(memory_format=CHANNELS_LAST)
        self.head = nn.Sequential(nn.Flatten(), nn.Dropout(0.3), nn.Linear(1600, 10))

    def forward(self, images: np.ndarray) -> Tensor:
        x = to_scaled_tensor(images).contiguous()
        z = self.transform(x)
        # On a CPU, `z.abs()` takes several times as long.
        moduli = z.real.square().addcmul_(z.imag, z.imag).sqrt_()
        bands = functional.conv2d(soft_root(x), self.haar, stride=2, groups=x.shape[1])
        x = torch.cat([soft_root(functional.avg_pool2d(moduli, 2)), bands], dim=1)
        return self.head(pool_to_5x5(self.backbone(x.contiguous(memory_format=CHANNELS_LAST))))


class TorchWavPool(nn.Module):
    """For 28x28 grey images: 268 units, pooled by 2."""

    def __init__(self, input_shape: Shape, pool_strides: int = 1) -> None:
        super().__init__()
        assert input_shape == (28, 28, 1), input_shape
        self.strides = pool_strides
        self.levels = nn.ModuleList(
            nn.ModuleList(nn.Linear(size * size, 268 // level) for _ in range(3))
            for level, size in ((4, 2), (3, 4), (2, 7), (1, 14))
        )
        self.head = nn.Linear({1: 267 * 2 * 3, 2: 134 * 1 * 2}[pool_strides], 10)

    def forward(self, images: np.ndarray) -> Tensor:
        pyramid = pywt.wavedec2(images[..., 0].astype(np.float32) / 255, "haar")[1:]
        levels = []
        for details, layers in zip(pyramid, self.levels, strict=True):
            pairs = zip(layers, details, strict=True)
            units = torch.stack([dense(to_device(band).flatten(1)) for dense, band in pairs], 2)
            levels.append(functional.pad(units, (0, 0, 268 - units.shape[1], 0)))
        block = torch.stack(levels, 3)[:, None]
        return self.head(functional.max_pool3d(block, 2, self.strides).flatten(1))


class TorchShearlite(nn.Module):
    """`shearlite_medium`, for colour images."""

    def __init__(self, input_shape: Shape) -> None:
        super().__init__()
        self.backbone = Backbone(DEFAULT_MEMBER)
        self.head = nn.Sequential(nn.Dropout(0.3), nn.Linear(self.backbone.channels, 10))

    def forward(self, images: np.ndarray) -> Tensor:
        return self.head(self.backbone(to_device(images)).mean((2, 3)))


BASELINES: dict[str, Callable[..., nn.Module]] = {
    "shearlite_medium": TorchShearlite,
    "tiny_coshnet": partial(TorchCoShNet, tiny=True),
    "coshnet": partial(TorchCoShNet, tiny=False),
    "shearnet": TorchShearNet,
    "wavpool": TorchWavPool,
}


class Trainer:
    """A minimal training loop, with no data loader, metrics or callbacks."""

    def __init__(self, model: str, input_shape: Shape, **arguments: Any) -> None:
        self.network = BASELINES[model](input_shape, **arguments).to(DEVICE)
        self.optimizer = torch.optim.Adam(self.network.parameters(), fused=True)

    def fit(self, images: np.ndarray, labels: np.ndarray, batch_size: int, epochs: int = 1) -> None:
        self.network.train()
        for _ in range(epochs):
            order = np.random.permutation(len(images))
            for start in range(0, len(order), batch_size):
                batch = order[start : start + batch_size]
                logits = self.network(images[batch])
                self.optimizer.zero_grad()
                functional.cross_entropy(logits, to_device(labels[batch]).long()).backward()
                self.optimizer.step()
        if DEVICE == "cuda":
            torch.cuda.synchronize()

    @torch.inference_mode()
    def predict(self, images: np.ndarray, batch_size: int) -> np.ndarray:
        self.network.eval()
        batches = (images[i : i + batch_size] for i in range(0, len(images), batch_size))
        return torch.cat([self.network(batch).softmax(1) for batch in batches]).cpu().numpy()
