"""Train the preset `shearlite:cifar10`, and write it into the package.

    python -m zoo.cifar10 CIFAR10 CHECKPOINT

An interrupted run resumes from CHECKPOINT. With `--trial`, it holds out a tenth of the training
images, records the accuracy on those, and saves no preset. The loop is plain PyTorch in bfloat16,
which is dozens of times slower on a processor without instructions for that type.
"""

import argparse
import os
import time
from collections.abc import Callable
from itertools import dropwhile
from pathlib import Path
from typing import Any

os.environ["KERAS_BACKEND"] = "torch"

import keras
import numpy as np
import torch
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn import functional

from coshkeras.data import Split, load_dataset
from coshkeras.runs.environment import describe_environment
from coshkeras.training import evaluate
from coshkeras.training.augmentation import Augmentation
from coshkeras.training.batches import Batches
from coshkeras.utils.io import write_atomically
from coshkeras.zoo import shearlite
from harness import Record
from harness.experiments import append_record, parse_settings
from zoo.shipping import save_preset

Tensors = list[torch.Tensor]

COMMAND = "python -m zoo.cifar10 CIFAR10 CHECKPOINT"
LICENSE = "Trained on CIFAR-10 (Krizhevsky), which states no licence."
ARGUMENTS: dict[str, Any] = {
    "input_shape": (32, 32, 3),
    "classes": 10,
    "filters": (24, 48, 48, 144),
    "separable": True,
}
SETTINGS = {"epochs": 240, "batch": 200, "rate": 0.006, "decay": 0.1, "smoothing": 0.1, "shift": 3}
_WARMUP_FRACTION = 0.03


def make_optimizers(weights: Tensors, rate: float, decay: float) -> list[torch.optim.Optimizer]:
    """Return Muon for the 1x1 kernels, which are stored as matrices, and AdamW for the rest."""
    *backbone, kernel, bias = weights
    matrices, vectors, depthwise = ([w for w in backbone if w.ndim == rank] for rank in (2, 1, 4))
    groups = [{"params": [*depthwise, kernel]}, {"params": [*vectors, bias], "weight_decay": 0}]
    return [
        torch.optim.Muon(matrices, rate, decay, 0.9, ns_steps=4, adjust_lr_fn="match_rms_adamw"),
        torch.optim.AdamW(groups, rate, weight_decay=decay, fused=True),
    ]


def trace_model(
    model: keras.Model, weights: Tensors, statistics: Tensors, images: torch.Tensor
) -> Callable[..., Any]:
    """Trace `model` in training mode and bfloat16, to a graph that runs without Keras."""
    for layer in dropwhile(lambda layer: not layer.weights, model.layers):
        layer.dtype_policy = "mixed_bfloat16"

    def call_model(weights: Tensors, statistics: Tensors, images: torch.Tensor) -> Any:
        reshaped = [
            w.view(v.shape) for w, v in zip(weights, model.trainable_variables, strict=True)
        ]
        return model.stateless_call(reshaped, statistics, images, training=True)

    return make_fx(call_model)(weights, statistics, images)


def train_weights(
    split: Split,
    checkpoint: Path,
    epochs: int,
    batch: int,
    rate: float,
    decay: float,
    smoothing: float,
    shift: int,
) -> tuple[list[np.ndarray], Record]:
    """Return the trained weights, and a record of the last accuracy and the total seconds."""
    model = shearlite(**ARGUMENTS, classifier_activation=None, dropout=0)
    weights = [v.value.detach().clone() for v in model.trainable_variables]
    weights = [(w[0, 0] if w.shape[:2] == (1, 1) else w).clone().requires_grad_() for w in weights]
    statistics = [v.value.detach().clone() for v in model.non_trainable_variables]
    optimizers = make_optimizers(weights, rate, decay)
    batches = Batches(split, batch, seed=0, augmentation=Augmentation(shift=shift, flip=True))
    network = trace_model(model, weights, statistics, torch.tensor(batches[0][0]).float())
    initial_epoch, accuracy, seconds = 0, None, 0.0
    if checkpoint.exists():
        initial_epoch, accuracy, seconds, saved, statistics, states = torch.load(checkpoint)
        for weight, value in zip(weights, saved, strict=True):
            weight.detach().copy_(value)
        for optimizer, state in zip(optimizers, states, strict=True):
            optimizer.load_state_dict(state)

    for epoch in range(initial_epoch, epochs):
        start, correct_count = time.perf_counter(), 0
        batches.set_epoch(epoch)
        for index in range(len(batches)):
            images, labels, _ = map(torch.tensor, batches[index])
            logits, statistics = network(weights, statistics, images.float())
            statistics = [statistic.detach() for statistic in statistics]
            functional.cross_entropy(
                logits.float(), labels.long(), label_smoothing=smoothing
            ).backward()
            correct_count += int((logits.argmax(1) == labels).sum())
            progress = (epoch + (index + 0.5) / len(batches)) / epochs
            rate_factor = min(progress / _WARMUP_FRACTION, (1 - progress) / (1 - _WARMUP_FRACTION))
            for optimizer in optimizers:
                for group in optimizer.param_groups:
                    group["lr"] = rate * rate_factor
                optimizer.step()
                optimizer.zero_grad()
        accuracy, seconds = correct_count / len(split), seconds + time.perf_counter() - start
        states = [optimizer.state_dict() for optimizer in optimizers]
        with write_atomically(checkpoint) as temporary_path:
            torch.save((epoch + 1, accuracy, seconds, weights, statistics, states), temporary_path)
        print(f"Epoch {epoch + 1}: {accuracy:.2%}, {seconds:.0f} s", flush=True)

    variables = model.trainable_variables + model.non_trainable_variables
    for variable, value in zip(variables, weights + statistics, strict=True):
        variable.assign(value.detach().view(variable.shape))
    return model.get_weights(), {"train_accuracy": accuracy, "seconds": round(seconds)}


if __name__ == "__main__":
    parser = argparse.ArgumentParser("python -m zoo.cifar10", description=__doc__)
    parser.add_argument("cifar10", help="a source of the lossless CIFAR-10 images")
    parser.add_argument("checkpoint", type=Path, help="the file that each epoch is saved to")
    parser.add_argument("--trial", help="changes to the settings, such as epochs=20,shift=2")
    options, record = parser.parse_args(), describe_environment()
    keras.utils.set_random_seed(0)
    data, model = load_dataset(options.cifar10), shearlite(**ARGUMENTS)
    data = data.with_validation(len(data.train) // 10, seed=0) if options.trial else data
    record["settings"] = SETTINGS | parse_settings(options.trial or "")
    weights, summary = train_weights(data.train, options.checkpoint, **record["settings"])
    model.set_weights(weights)
    record |= summary
    if options.trial:
        assert data.validation is not None
        record["validation_accuracy"] = evaluate(model, data.validation).accuracy
    else:
        model.class_names = data.class_names
        record["test_accuracy"] = save_preset(
            model, "cifar10", data.test, ARGUMENTS, COMMAND, LICENSE
        )
    append_record("zoo", "sweep-cifar10" if options.trial else "preset-shearlite-cifar10", record)
    print(record)
