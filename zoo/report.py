"""Generates the CoShNet and ShearNet tables and the model cards from the records."""

import json

from coshkeras.zoo.presets import Preset, list_presets
from harness import Record
from harness.experiments import load_records
from harness.tables import fill_sections, format_mean, format_table
from harness.timing import format_speedup, load_record
from zoo import shearlite_report
from zoo.reproduce import MODULE
from zoo.shearnet import CONTROL_SIZES, TASKS

DATASET_TITLES = {"fashion_mnist": "Fashion-MNIST", "mnist": "MNIST"}
CREDITS = {
    "fashion_mnist": "Zalando Research, MIT licence",
    "mnist": "Yann LeCun, Corinna Cortes and Christopher Burges",
}
# Experiment, description, and the figure quoted from the CoShNet paper.
PAPER_RESULTS = [
    ("table2-base-fashion_mnist-10k", "Table 2: base, Fashion-MNIST, 10k", "89.2"),
    ("table2-tiny-fashion_mnist-10k", "tiny, Fashion-MNIST, 10k", "88.2"),
    ("table2-base-fashion_mnist-60k", "base, Fashion-MNIST, 60k", "92.2"),
    ("table2-tiny-fashion_mnist-60k", "tiny, Fashion-MNIST, 60k", "91.4"),
    ("table2-base-mnist-10k", "base, MNIST, 10k", "98.2"),
    ("table2-tiny-mnist-10k", "tiny, MNIST, 10k", "98.1"),
    ("table2-base-mnist-60k", "base, MNIST, 60k", "99.1"),
    ("table2-tiny-mnist-60k", "tiny, MNIST, 60k", "99.2"),
    ("table3-tiny-20", "Table 3: tiny, 5 epochs at 0.01 and 15 at 0.002", "89.1"),
    ("table3-tiny-80", "the same for 80 epochs", "89.0"),
    ("table3-base-80", "base, 80 epochs", "89.9"),
    ("table2-base-fashion_mnist-10k", "Table 6: base, over seeds", "89.1 to 89.7"),
    ("table6-batch-32", "batch 32", "89.2"),
    ("table6-batch-256", "batch 256", "89.4"),
    ("table6-batch-1024", "batch 1024", "87.2"),
    ("table6-rate-0.003", "rate 0.003", "88.8"),
    ("table6-rate-0.01", "rate 0.01", "88.5"),
    ("table7-1k", "Table 7: base, 1k images", "81.7 to 82.2"),
    ("table7-2k", "2k", "84.6 to 85.0"),
    ("table7-3k", "3k", "85.3 to 85.9"),
    ("table7-5k", "5k", "87.0 to 87.7"),
]
SHORTFALLS = {
    "table7-1k": "1k images, the paper's recipe",
    "why-1k-batch-32": "batch 32",
    "why-1k-epochs-80": "80 epochs",
    "why-rate-0.001": "10k images, rate 0.001",
    "why-rate-0.01": "rate 0.01",
    "why-rate-0.01-warm": "rate 0.01, reached over two epochs",
}
ABLATIONS = {
    "table2-base-fashion_mnist-10k": "base",
    "ablation-dcf": "DCF alone",
    "ablation-tt": "Tensor train alone",
    "table2-tiny-fashion_mnist-10k": "Both (tiny)",
    "ablation-random_cores": "tiny, random cores in place of the TT-SVD",
    "ablation-no_shearlets-base": "base, no shearlets",
    "ablation-no_shearlets-tiny": "tiny, no shearlets",
}


def load_first_record(experiment: str) -> Record:
    return load_records(MODULE, experiment)[0]


def format_accuracy(experiment: str, key: str = "test_accuracy") -> str:
    return format_mean(run[key] for run in load_records(MODULE, experiment))


def format_parameter_count(experiment: str) -> str:
    return f"{load_first_record(experiment)['parameters']:,}"


def render_paper_table() -> str:
    rows = [[title, format_accuracy(name), quoted] for name, title, quoted in PAPER_RESULTS]
    return format_table(["Experiment", "Ours", "Paper"], rows)


def render_shortfall_table() -> str:
    rows = []
    for name, title in SHORTFALLS.items():
        runs = load_records(MODULE, name)
        training_accuracy = format_mean(run["history"]["accuracy"][-1] for run in runs)
        dead_units = " and ".join(
            f"{fraction:.0%}" for fraction in runs[0].get("dead", {}).values()
        )
        rows.append([title, training_accuracy, format_accuracy(name), dead_units])
    return format_table(["Base", "Training", "Test", "Dead ReLUs in the two dense layers"], rows)


def render_robustness_table() -> str:
    keys = "test_accuracy", "perturbed_accuracy"
    rows = [
        [size, condition, *(format_accuracy(f"figure11-{size}-{condition}", key) for key in keys)]
        for size in ("base", "tiny")
        for condition in ("clean", "perturbed")
    ]
    return format_table(["Model", "Training images", "Clean test", "Perturbed test"], rows)


def render_ablation_table() -> str:
    rows = [
        [title, format_parameter_count(name), format_accuracy(name)]
        for name, title in ABLATIONS.items()
    ]
    return format_table(["Model", "Parameters", "Accuracy"], rows)


def render_resnet_table() -> str:
    rows = []
    for name, title, quoted in (
        ("resnet18", "ResNet-18", "88.3 and 91.8"),
        ("resnet50", "ResNet-50", "87.8 and 90.7"),
    ):
        run = load_first_record(f"table4-{name}-10k")
        costs = f"{run['parameters']:,}", f"{run['multiply_adds'] / 1e6:.0f}"
        scores = (format_accuracy(f"table4-{name}-{size}") for size in ("10k", "60k"))
        rows.append([title, *costs, *scores, quoted])
    header = "Model", "Parameters", "Million multiply-adds", "10k", "60k", "Paper"
    return format_table(header, rows)


def render_shearnet_table() -> str:
    models = "shearnet", "small_cnn", "scattering"
    rows = [
        [
            f"{DATASET_TITLES[name]}, {count // 1000}k",
            *(format_accuracy(f"beyond-{model}-{name}-{count // 1000}k") for model in models),
        ]
        for name, count in sorted(TASKS)
    ]
    counts = (format_parameter_count(f"beyond-{model}-fashion_mnist-1k") for model in models)
    rows.append(["Parameters", *counts])
    return format_table(["Task", "`shearnet`", "`small_cnn`", "Scattering"], rows)


def render_control_table() -> str:
    sizes = (f"{count // 1000}k" for count in CONTROL_SIZES)
    rows = [[size, format_accuracy(f"beyond-rooted_cnn-fashion_mnist-{size}")] for size in sizes]
    return format_table(["Fashion-MNIST", "`small_cnn` on the square roots of the pixels"], rows)


def render_headline_table() -> str:
    rates, rows = load_record("models-cpu-tensorflow")["models"], []
    for model in ("tiny_coshnet", "shearnet", "wavpool"):
        runs = [load_first_record(f"preset-{model}-{name}") for name in CREDITS]
        exports = load_first_record(f"card-{model}-fashion_mnist")["exports"]
        rows.append(
            [
                f"`{model}`",
                f"{runs[0]['parameters']:,}",
                *(f"{run['test_accuracy']:.1%}" for run in runs),
                f"{exports['LiteRT int8']['size_bytes'] / 1000:.0f} KB",
                " / ".join(format_speedup(rates[model][method]) for method in ("fit", "predict")),
            ]
        )
    header = "Model", "Parameters", "Fashion-MNIST", "MNIST", "int8 file"
    return format_table([*header, "Speed against PyTorch, `fit` / `predict`"], rows)


def render_model_card(preset: Preset) -> str:
    name = f"{preset.model}-{preset.name}"
    run, measured = load_first_record(f"preset-{name}"), load_first_record(f"card-{name}")
    recipe = ", ".join(
        f"`{key}={value}`"
        for key, value in run["recipe"].items()
        if value and (key, value) != ("gamma", 1)
    )
    machine = run["processor" if run["device"] == "cpu" else "device"]
    exports = [
        [
            title,
            f"{report['size_bytes'] / 1000:.0f}",
            f"{report['latency_ms']:.2f}",
            f"{report['max_error']:.0e}",
        ]
        for title, report in measured["exports"].items()
    ]
    micro = measured["exports"]["TFLite Micro"]
    return f"""# {preset.model}:{preset.name}

`coshkeras.zoo.{preset.model}(weights="{preset.name}")`, with
{run["parameters"]:,} trainable parameters.

- **Data.** The 60,000 training images of {DATASET_TITLES[preset.name]} ({CREDITS[preset.name]}).
- **Classes.** {json.dumps(preset.class_names)}
- **Recipe.** {recipe}. Seed {run["seed"]}, last epoch, on an {machine}.
- **Made by** `{preset.command}`.
- **Accuracy** on the 10,000 test images, on a CPU: {measured["test_accuracy"]:.2%},
  and {measured["int8_accuracy"]:.2%} in int8.
- **Limits.** It expects one centred, light object on black, in a 28x28 grey image. It still
  assigns a class to photos, dark-on-light images and other objects, often a wrong one with
  high confidence.

{format_table(["Export", "KB", "One image (ms)", "Maximum error"], exports)}

In TFLite Micro it takes {micro["multiply_adds"] / 1e6:.1f}M multiply-adds.
[The export page](../../docs/export.md#footprint) gives this network's arena.
Timed on an {measured["processor"]} with {measured["cores"]} cores by `{measured["command"]}`.
"""


def render_pages() -> dict[str, str]:
    result_sections = {
        "paper": render_paper_table(),
        "shortfalls": render_shortfall_table(),
        "robustness": render_robustness_table(),
        "ablations": render_ablation_table(),
        "resnets": render_resnet_table(),
        "shearnet": render_shearnet_table(),
        "control": render_control_table(),
    }
    readme_sections = {
        "comparison": shearlite_report.render_budget_table(),
        "headline": render_headline_table(),
    }
    return {
        "docs/results.md": fill_sections("docs/results.md", result_sections),
        "README.md": fill_sections("README.md", readme_sections),
        **{
            f"zoo/cards/{preset.model}-{preset.name}.md": render_model_card(preset)
            for preset in list_presets()
            if preset.name in DATASET_TITLES
        },
    }
