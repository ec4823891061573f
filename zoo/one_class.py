"""Score detectors that were trained on one class: `python -m zoo.one_class TASKS`.

Each normal class trains one, and the task's other classes are the anomalies. The baseline is the
cosine distance to the nearest normal image, in MobileNet's features at 128x128. It needs timm.
"""

import argparse
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import timm
import torch
from sklearn.metrics import pairwise, roc_auc_score

from coshkeras.data import load_dataset
from coshkeras.runs.environment import describe_environment
from coshkeras.training import train
from coshkeras.utils.io import write_json
from harness import ROOT, Record
from zoo.tasks import MOBILENET, find_task

# The classes that serve as normal. `steel` has no class without a defect, so each takes a turn.
NORMAL_LABELS = {"steel": range(6), "malaria": [1]}


@torch.inference_mode()
def compute_baseline_features(images: np.ndarray) -> np.ndarray:
    model: Any = timm.create_model(MOBILENET, pretrained=True, num_classes=0).eval()
    mean, deviation = (torch.tensor(model.pretrained_cfg[key]) for key in ("mean", "std"))
    x = ((torch.tensor(images) / 255 - mean) / deviation).permute(0, 3, 1, 2)
    return torch.cat([model(batch) for batch in x.split(50)]).numpy()


def measure_task(source: Path, normal_labels: Any) -> list[Record]:
    """Return the AUC of the default detector and of the baseline, for each normal class."""
    data, results = load_dataset(source, image_size=128), []
    train_features, test_features = (
        compute_baseline_features(split.images) for split in (data.train, data.test)
    )
    for label in normal_labels:
        is_normal, is_anomaly = data.train.labels == label, data.test.labels != label
        normal = data.train.take(is_normal)
        one_class = replace(
            data,
            train=replace(normal, labels=0 * normal.labels),
            test=replace(data.test, labels=is_anomaly.astype("int32")),
            class_names=[data.class_names[label]],
        )
        distances = pairwise.cosine_distances(test_features, train_features[is_normal]).min(axis=1)
        results.append(
            {
                "task": source.stem,
                "class": data.class_names[label],
                "train_images": len(normal),
                "auc": train("auto", one_class).record["test_unknown"]["auc"],
                "baseline_auc": roc_auc_score(is_anomaly, distances),
            }
        )
    return results


if __name__ == "__main__":
    parser = argparse.ArgumentParser("python -m zoo.one_class", description=__doc__)
    parser.add_argument("directory", type=Path, help="holds each task as NAME/ or NAME.npz")
    directory, record = parser.parse_args().directory, describe_environment()
    record["command"] = f"{parser.prog} TASKS"
    record["runs"] = [
        result
        for task, labels in NORMAL_LABELS.items()
        for result in measure_task(find_task(directory, task), labels)
    ]
    write_json(ROOT / "zoo/records/trust-one_class.json", record)
