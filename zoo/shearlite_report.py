"""Generates the tables of docs/shearlite.md and the cards of its presets from the records."""

import json
from statistics import mean

from coshkeras.zoo.presets import find_preset
from harness import ROOT, Record
from harness.experiments import load_records
from harness.tables import fill_sections, format_mean, format_table
from harness.timing import load_record
from zoo.tasks import BENCHMARK_TASKS

# The records named fields-* are of release 0.2.0, whose default was the network `shearlite`.
BUDGET_TITLES = {
    "tasks-small": "`--flash 56KB --ram 44KB --weights photos`",
    "tasks-default": "None",
    "tasks-large": "`--flash 512KB --ram 200KB --weights photos`",
}
ABLATION_TITLES = {
    "fields-fixed_stem": "A learned stem, random weights, one recipe",
    "fields-fixed_scratch": "Fixed filters in place of the stem",
    "fields-fixed": "and the weights `photos`",
    "fields-default": "and the automatic choices: the default of 0.2.0",
}
UNSEEN_TASK_TITLES = {
    "mirrored": "Digits against horizontally flipped ones",
    "upside_down": "Photos against vertically flipped ones",
    "position": "Digits at three positions, a pixel apart",
    "recoloured": "Photos with one of three tints",
    "lit_or_dim": "Photos against ones 15% dimmer",
    "digits": "200 images of MNIST",
    "objects": "200 images of CIFAR-10",
    "sample": "The sample: 2,000 images of Fashion-MNIST",
}
CIFAR_TITLES = {"shearlite": "`shearlite:cifar10`", "resnet8": "MLPerf Tiny's ResNet-8"}
_DEVICE_HEADER = "Cortex-M4 instructions (estimate)", "Ethos-U55 cycles (estimate)"
_AUGMENTATIONS = "flip", "flip_vertical", "turn", "shift", "zoom", "crop", "gain", "blur"


def load_runs(name: str, task: str) -> list[Record]:
    return [run for run in load_records("zoo", name) if run["task"] == task]


def load_accuracies(name: str, task: str, int8: bool = False) -> list[float]:
    return [(run["micro"] if int8 else run)["test_accuracy"] for run in load_runs(name, task)]


def compute_mean_accuracy(name: str, int8: bool = False) -> float:
    return mean(mean(load_accuracies(name, task, int8)) for task in BENCHMARK_TASKS)


def get_max_cost(name: str, key: str) -> int:
    """Return the largest value of `key` among the `micro` exports of a record."""
    return max(run["micro"][key] for run in load_records("zoo", name))


def format_task_row(title: str, name: str, int8: bool = False) -> list[str]:
    """Return the cells of a record: its accuracy on each benchmark task, and their mean."""
    cells = (format_mean(load_accuracies(name, task, int8)) for task in BENCHMARK_TASKS)
    return [title, *cells, f"**{100 * compute_mean_accuracy(name, int8):.1f}**"]


def format_device_costs(file: Record) -> list[str]:
    cycle_count = file["ethos_u55"]["cycle_count"]
    return [f"{file['m4_instructions'] / 1e6:.1f}M", f"{cycle_count / 1000:.0f}K"]


def render_task_table() -> str:
    titles = BUDGET_TITLES | {"tasks-photos": "`--weights photos`"}
    rows = [format_task_row(title, name, int8=True) for name, title in titles.items()]
    rows.append(format_task_row("MobileNetV3-Small 0.5, in float", "fields-mobilenet"))
    return format_table(["Options", *BENCHMARK_TASKS, "Mean"], rows)


def render_budget_table() -> str:
    rows = [
        [
            title,
            f"`{load_runs(name, 'flowers')[-1]['model']}`",
            *(f"{get_max_cost(name, key) / 1000:.0f} KB" for key in ("flash_bytes", "arena_bytes")),
            f"{get_max_cost(name, 'm4_instructions') / 1e6:.1f}M",
            f"{compute_mean_accuracy(name, int8=True):.1%}",
        ]
        for name, title in BUDGET_TITLES.items()
    ]
    header = "Options", "Model", "Flash", "Arena", _DEVICE_HEADER[0], "Six tasks, int8"
    return format_table(header, rows)


def render_ablation_table() -> str:
    rows = [format_task_row(title, variant) for variant, title in ABLATION_TITLES.items()]
    return format_table(["", *BENCHMARK_TASKS, "Mean"], rows)


def render_augmentation_table() -> str:
    rows = []
    for task, title in UNSEEN_TASK_TITLES.items():
        if runs := load_runs("checks-default", task):
            scores = (
                load_accuracies(variant, task)
                for variant in ("checks-default", "fields-tiny_coshnet")
            )
            enabled = ", ".join(f"`{name}`" for name in _AUGMENTATIONS if runs[0]["recipe"][name])
            rows.append([title, *map(format_mean, scores), enabled])
    return format_table(["Task", "The default", "`tiny_coshnet`", "Augmentation chosen"], rows)


def render_eurosat_table() -> str:
    rows = [
        [f"`shearlite`, {title}", format_mean(load_accuracies(variant, "eurosat"))]
        for variant, title in (
            ("fields-default", "from `photos`"),
            ("fields-scratch", "from random weights"),
        )
    ]
    return format_table(["Model", "Accuracy"], [*rows, ["ResNet-50, quoted from DEIC", "82.4"]])


def render_timing_table() -> str:
    titles = {
        "default": "None",
        "large": BUDGET_TITLES["tasks-large"],
        "0.2.0": "Release 0.2.0",
    }
    rows = [
        [
            run["task"],
            titles[run["variant"]],
            "x".join(map(str, run["input_shape"])),
            f"{run['seconds']:.0f}",
            f"{run['images_per_second']:,}",
        ]
        for run in json.loads((ROOT / "zoo/records/timing-shearlite.json").read_text())["runs"]
    ]
    return format_table(["Task", "Options", "Input", "Seconds", "Images a second"], rows)


def render_resnet8_table() -> str:
    rows = []
    for name, title in CIFAR_TITLES.items():
        file = load_record("resnet8")[name]
        sizes = (f"{file[key]:,}" for key in ("multiply_adds", "bytes", "arena_bytes"))
        latencies = f"{file['micro_ms']:.1f}", f"{file['litert_ms']:.3f}"
        rows.append(
            [
                title,
                f"{100 * file['micro_accuracy']:.2f}",
                *sizes,
                *format_device_costs(file),
                *latencies,
            ]
        )
    header = "Model", "Accuracy", "Multiply-adds", "File (bytes)", "Arena (bytes)"
    return format_table(
        [*header, *_DEVICE_HEADER, "x86, TFLite Micro (ms)", "x86, LiteRT (ms)"], rows
    )


def render_design_table() -> str:
    runs, rows = load_records("zoo", "sweep"), []
    for run in runs:
        task_means = {task: mean(scores) for task, scores in run["accuracies"].items()}
        overall = mean(task_means[task] for task in BENCHMARK_TASKS)
        cells = [f"{100 * accuracy:.1f}" for accuracy in (*task_means.values(), overall)]
        rows.append([f"`{run['design']}`", f"`{run['recipe']}`", *cells])
    return format_table(["Design", "Recipe", *runs[-1]["accuracies"], "Six tasks"], rows)


def render_pretraining_table() -> str:
    runs = sorted(load_records("zoo", "preset-shearlite-family"), key=lambda run: run["preset"])
    rows = [
        [
            f"`{run['model']}:{run['preset']}`",
            f"`{run['teacher']['name']}` at {run['teacher']['image_size']} pixels",
            *(f"{run[key]:,}" for key in ("image_count", "steps")),
            run["commit"],
        ]
        for run in runs
    ]
    return format_table(["Preset", "Teacher", "Images", "Steps", "Commit"], rows)


def render_photos_card() -> str:
    (run,) = load_records("zoo", "preset-shearlite-photos")
    return f"""# shearlite:photos

`coshkeras.zoo.shearlite(weights="photos")` is a start for fine-tuning, on grey or colour images of
any size. [The model's page](../../docs/shearlite.md) has its results.

- **Data.** The 100,000 training images of Tiny ImageNet (Stanford's CS231n, from ImageNet): 64x64,
  in 200 classes. Every eighth was made grey. No image of the six benchmark tasks was used.
- **Terms.** ImageNet's terms of access apply to that data, and allow non-commercial research and
  education only. Check that they suit your use. The family's
  [weights `synthetic`](shearlite-family.md) have no such terms.
- **Teacher.** timm's `{run["teacher"]}` (Apache-2.0, trained on ImageNet-1k), on the
  images enlarged to 128x128. Besides the labels, the model learned to predict the teacher's last
  bottleneck maps and 128 principal components of its last layer.
- **Recipe.** {run["epochs"]} epochs in batches of 64, AdamW at a peak rate of 0.006,
  weight decay 0.03, no augmentation. Seed {run["seed"]}, last epoch, in
  {run["cpu_seconds"] / 60:.0f} minutes of one {run["processor"]} core.
- **Made by** `{run["command"]}`,
  with the scripts at commit {run["commit"]}. The same weights were then saved again in format 2.
- **Accuracy** on Tiny ImageNet's 10,000 validation images: {run["test_accuracy"]:.2%}.
  They come from ImageNet, so the teacher may have trained on them.
- **Limits.** As a classifier of those 200 classes it is weak. It is meant to be given new ones.
"""


def render_cifar10_card() -> str:
    preset = find_preset("shearlite", "cifar10")
    assert preset is not None
    (run,) = load_records("zoo", "preset-shearlite-cifar10")
    settings = run["settings"]
    return f"""# shearlite:cifar10

`coshkeras.zoo.shearlite(weights="cifar10")` classifies 32x32 colour images. It has
`separable=True`, and fits MLPerf Tiny's budget.
[The model's page](../../docs/shearlite.md#beside-mlperf-tiny) compares it with their ResNet-8.

- **Data.** The 50,000 training images of CIFAR-10 (Krizhevsky), which states no licence.
  There was no other data and no teacher.
- **Classes.** {json.dumps(preset.class_names)}
- **Recipe.** {settings["epochs"]} epochs in batches of {settings["batch"]}, with horizontal
  flips and shifts of up to {settings["shift"]} pixels. Muon and AdamW at a peak rate of
  {settings["rate"]}, weight decay {settings["decay"]},
  label smoothing {settings["smoothing"]}. Seed 0, last epoch, in
  {run["seconds"] / 60:.0f} minutes of one {run["processor"]} core.
- **Choice.** The network was chosen in runs of 20 epochs, on 5,000 held-out training images.
- **Made by** `{preset.command}`, at commit {run["commit"]}.
- **Accuracy** on the 10,000 test images, in float: {preset.test_accuracy:.2%}.
- **Limits.** Any image gets one of the ten classes, and the confidences are not calibrated.
"""


def render_pages() -> dict[str, str]:
    sections = {
        "fields": render_task_table(),
        "ablation": render_ablation_table(),
        "checks": render_augmentation_table(),
        "eurosat": render_eurosat_table(),
        "timing": render_timing_table(),
        "budgets": render_budget_table(),
        "resnet8": render_resnet8_table(),
    }
    return {
        "docs/shearlite.md": fill_sections("docs/shearlite.md", sections),
        "zoo/sweeps.md": fill_sections("zoo/sweeps.md", {"designs": render_design_table()}),
        "zoo/cards/shearlite-family.md": fill_sections(
            "zoo/cards/shearlite-family.md", {"presets": render_pretraining_table()}
        ),
        "zoo/cards/shearlite-photos.md": render_photos_card(),
        "zoo/cards/shearlite-cifar10.md": render_cifar10_card(),
    }
