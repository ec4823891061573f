"""The baseline for the benchmark tasks: `python -m zoo.mobilenet TASKS`.

It fine-tunes every layer of timm's MobileNetV3-Small 0.5 in plain PyTorch, at 128x128, with the
augmentation that the automatic default chooses. A run that has a record is skipped. It needs timm.
"""

import argparse
import os
import time
from collections.abc import Iterator
from dataclasses import asdict
from itertools import count, islice, product
from pathlib import Path
from typing import Any

os.environ["KERAS_BACKEND"] = "torch"

import numpy as np
import timm
import torch
from torch.nn import functional

from coshkeras.data import Split, load_dataset
from coshkeras.training import Batches, choose_recipe
from coshkeras.training.augmentation import Augmentation
from harness.experiments import append_record, load_records
from zoo.tasks import BENCHMARK_TASKS, MOBILENET, find_task

LEARNING_RATES = 0.0003, 0.001, 0.003
_STEPS, _IMAGE_SIZE, _BATCH_SIZE = 1500, 128, 32
_DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def generate_batches(split: Split, augmentation: Augmentation, seed: int) -> Iterator[Any]:
    """Yield full batches without end, from shuffled passes over `split`."""
    passes = split.take(np.tile(np.arange(len(split)), _BATCH_SIZE))
    batches = Batches(passes, _BATCH_SIZE, seed=seed, augmentation=augmentation)
    for epoch in count():
        batches.set_epoch(epoch)
        yield from (batches[index][:2] for index in range(len(batches)))


def fine_tune_model(
    source: Path, seed: int, learning_rate: float, weights: str | None = None
) -> dict[str, Any]:
    """Return one run's record. Its seconds exclude start-up and the choice of augmentation."""
    data = load_dataset(source, image_size=_IMAGE_SIZE if source.is_dir() else None)
    augmentation = choose_recipe(data.train).augmentation
    start_time = time.perf_counter()
    torch.manual_seed(seed)
    overlay = {"file": weights} if weights else None
    model: Any = timm.create_model(
        MOBILENET, True, pretrained_cfg_overlay=overlay, num_classes=len(data.class_names)
    )
    # timm draws large weights for a head of few classes, whose gradients would damage the rest.
    torch.nn.init.zeros_(model.get_classifier().weight)
    model.to(_DEVICE, memory_format=torch.channels_last)
    mean, deviation = (torch.tensor(model.pretrained_cfg[k]).to(_DEVICE) for k in ("mean", "std"))

    def compute_logits(images: np.ndarray) -> Any:
        x = (torch.as_tensor(images).to(_DEVICE) / 255 - mean) / deviation
        return model(functional.interpolate(x.permute(0, 3, 1, 2), _IMAGE_SIZE, mode="bilinear"))

    optimizer = torch.optim.AdamW(model.parameters(), learning_rate, weight_decay=0.05, fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, learning_rate, _STEPS, pct_start=0.15)
    for images, labels in islice(generate_batches(data.train, augmentation, seed), _STEPS):
        targets = torch.tensor(labels).long().to(_DEVICE)
        optimizer.zero_grad()
        functional.cross_entropy(compute_logits(images), targets, label_smoothing=0.1).backward()
        optimizer.step()
        schedule.step()
    model.eval()
    with torch.inference_mode():
        chunks = np.array_split(data.test.images, -(-len(data.test) // _BATCH_SIZE))
        predictions = torch.cat([compute_logits(chunk).argmax(1) for chunk in chunks]).cpu()
    return {
        "task": source.stem,
        "seed": seed,
        "learning_rate": learning_rate,
        "steps": _STEPS,
        "source_shape": data.input_shape,
        "augmentation": asdict(augmentation),
        "test_accuracy": float((predictions.numpy() == data.test.labels).mean()),
        "parameters": sum(weight.numel() for weight in model.parameters()),
        "seconds": round(time.perf_counter() - start_time, 1),
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser("python -m zoo.mobilenet", description=__doc__)
    parser.add_argument("directory", type=Path, help="holds each task as NAME/ or NAME.npz")
    parser.add_argument("--tasks", nargs="+", default=BENCHMARK_TASKS, help="the tasks to run")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2], help="a run for each")
    parser.add_argument(
        "--learning-rates", type=float, nargs="+", default=LEARNING_RATES, help="peak rates"
    )
    parser.add_argument("--weights", help="a file to use instead of a download")
    options = parser.parse_args()
    records = load_records("zoo", "tasks-mobilenet")
    finished = {(record["seed"], record["task"], record["learning_rate"]) for record in records}
    for seed, task, rate in product(options.seeds, options.tasks, options.learning_rates):
        if (seed, task, rate) not in finished:
            source = find_task(options.directory, task)
            record = fine_tune_model(source, seed, rate, options.weights)
            append_record("zoo", "tasks-mobilenet", record)
            print(task, seed, rate, f"{record['test_accuracy']:.1%}", record["seconds"], flush=True)
