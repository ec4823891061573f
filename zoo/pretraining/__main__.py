"""Pretrain members of the shearlite family, and write their presets into the package.

    python -m zoo.pretraining photos DIRECTORY --photos tiny-imagenet-200/train
    python -m zoo.pretraining synthetic DIRECTORY

DIRECTORY keeps the teacher's targets and the checkpoints, from which an interrupted run resumes.
"""

import argparse
from pathlib import Path
from typing import Any, NamedTuple

import torch

from coshkeras import zoo
from coshkeras.runs.environment import describe_environment
from coshkeras.utils.io import write_atomically
from coshkeras.zoo.models.shearlite_family import FAMILY
from coshkeras.zoo.registry import extract_backbone, get_model_spec
from harness.experiments import append_record
from zoo.pretraining.distillation import STEM_STRIDES, DistillationSettings, distill_backbone
from zoo.pretraining.teacher import DEVICE, DistillationData, Teacher, compute_targets, read_photos
from zoo.shipping import write_preset


class PresetSource(NamedTuple):
    teacher: Teacher
    license: str


SOURCES = {
    "photos": PresetSource(
        Teacher("mobilenetv3_large_100.ra_in1k", 128),
        "Trained on Tiny ImageNet. ImageNet's terms of access apply to that data, and allow "
        "non-commercial research and education only. The weights `synthetic` have no such terms.",
    ),
    "synthetic": PresetSource(
        Teacher("vit_small_patch14_dinov2.lvd142m", 84),
        "MIT. Trained on procedural images, with the teacher DINOv2-Small (Apache-2.0).",
    ),
}


def load_targets(options: argparse.Namespace) -> DistillationData:
    """Return the preset's images and the teacher's features, which are computed only once."""
    path = options.directory / f"{options.preset}.pt"
    if not path.exists():
        if options.preset == "photos":
            images = read_photos(options.photos)
        else:
            from zoo.pretraining.synthetic import generate_images  # Only this needs JAX.

            images = generate_images(options.image_count)
        with write_atomically(path) as temporary_path:
            data = compute_targets(images, SOURCES[options.preset].teacher)
            torch.save(tuple(data), temporary_path)
    return DistillationData(*torch.load(path, DEVICE))


def pretrain_member(model: str, data: DistillationData, options: argparse.Namespace) -> None:
    """Train one member on one set of images, and write its preset and its record."""
    source, settings = SOURCES[options.preset], DistillationSettings(options.steps)
    environment = describe_environment()  # The commit at the start of the run.
    checkpoint = options.directory / f"{model}.{options.preset}.pt"
    backbone, loss = distill_backbone(model, data, settings, checkpoint)
    network = extract_backbone(zoo.build_model(model), get_model_spec(model))
    backbone.copy_weights_to(network)
    command = f"python -m zoo.pretraining {options.preset} DIRECTORY --models {model}"
    command += f" --steps {options.steps}"
    write_preset(network, model, options.preset, command=command, license=source.license)
    record: dict[str, Any] = {"model": model, "preset": options.preset, **settings._asdict()}
    record |= {"teacher": source.teacher._asdict(), "image_count": len(data.images)}
    record |= {"stem_strides": STEM_STRIDES, "loss": loss}
    append_record("zoo", "preset-shearlite-family", environment | record)


if __name__ == "__main__":
    parser = argparse.ArgumentParser("python -m zoo.pretraining", description=__doc__)
    parser.add_argument("preset", choices=SOURCES, help="the images and the teacher")
    parser.add_argument("directory", type=Path, help="for the targets and the checkpoints")
    parser.add_argument("--photos", type=Path, help="Tiny ImageNet's training images")
    parser.add_argument("--image-count", type=int, default=24_000, help="images to generate")
    parser.add_argument("--models", nargs="+", default=[*FAMILY], help="the members to train")
    parser.add_argument("--steps", type=int, default=20_000, help="steps for each member")
    options = parser.parse_args()
    torch.set_flush_denormal(True)
    targets = load_targets(options)
    for member in options.models:
        pretrain_member(member, targets, options)
