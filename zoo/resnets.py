"""The CoShNet paper's ResNet baselines, from torchvision, under its recipe. They need a GPU."""

import time
from collections.abc import Iterator
from functools import partial

from coshkeras.data import Split
from harness import Record
from harness.experiments import Experiment
from zoo.coshnet_paper import load_paper_split


def train_resnet(name: str, image_count: int, epochs: int) -> Iterator[Record]:
    import torch
    import torchvision
    from torch.utils.flop_counter import FlopCounterMode

    torch.manual_seed(0)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    model = torchvision.models.get_model(name, num_classes=10).eval()
    with FlopCounterMode(display=False) as counter:
        model(torch.zeros(1, 3, 32, 32))
    model.to(device, memory_format=torch.channels_last).train()

    def to_tensors(split: Split) -> tuple[torch.Tensor, torch.Tensor]:
        pixels = torch.from_numpy(split.images).to(device).permute(0, 3, 1, 2)
        labels = torch.from_numpy(split.labels).to(device).long()
        return torch.nn.functional.pad(pixels, (2, 2, 2, 2)), labels

    def compute_logits(pixels: torch.Tensor) -> torch.Tensor:
        with torch.autocast(device, torch.bfloat16):
            return model(
                (pixels / 255).expand(-1, 3, -1, -1).contiguous(memory_format=torch.channels_last)
            )

    data, start = load_paper_split("fashion_mnist", image_count), time.perf_counter()
    (x, y), (test_x, test_y) = to_tensors(data.train), to_tensors(data.test)
    optimizer = torch.optim.Adam(model.parameters(), fused=True)
    batch_size = 256 if image_count == 60_000 else 128
    for _ in range(epochs):
        for rows in torch.randperm(len(x), device=device).split(batch_size):
            optimizer.zero_grad()
            torch.nn.functional.cross_entropy(compute_logits(x[rows]), y[rows]).backward()
            optimizer.step()
    with torch.no_grad():
        model.eval()
        predicted = torch.cat([compute_logits(batch).argmax(1) for batch in test_x.split(2000)])
    yield {
        "model": name,
        "test_accuracy": (predicted == test_y).double().mean().item(),
        "parameters": sum(weight.numel() for weight in model.parameters()),
        "multiply_adds": counter.get_total_flops() // 2,
        "recipe": {"epochs": epochs},
        "seed": 0,
        "fit_seconds": round(time.perf_counter() - start, 1),
        "versions": {"torch": torch.__version__, "torchvision": torchvision.__version__},
        "device": torch.cuda.get_device_name() if device == "cuda" else "cpu",
    }


# The paper trains for 100 epochs. On 60k images, 30 take nearly as many steps as that on 10k.
EXPERIMENTS: dict[str, Experiment] = {
    f"table4-{name}-{count // 1000}k": partial(train_resnet, name, count, epochs)
    for count, epochs in ((10_000, 100), (60_000, 30))
    for name in ("resnet18", "resnet50")
}
