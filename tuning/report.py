"""Generates the tables of docs/results-wavpool.md. `python -m tuning.report` draws its figures."""

import json
import statistics
from collections.abc import Callable, Sequence
from operator import itemgetter

import numpy as np
from matplotlib.figure import Figure

from coshkeras import plots
from harness import ROOT, Record
from harness.experiments import load_records
from harness.tables import fill_sections, format_mean, format_table
from tuning.reproduce import DATASET_NAMES, MODULE

NETWORK_TITLES = {"wavpool": "WavPool", "mlp": "MLP", "mlp_relu": "MLP with ReLU", "cnn": "CNN"}
DATASET_TITLES = dict(zip(DATASET_NAMES, ("MNIST", "Fashion-MNIST", "CIFAR-10"), strict=True))
# Quoted from the paper's Tables 2 and 3: accuracy and AUC on each data set.
QUOTED_SCORES = {
    "untuned": {
        "wavpool": [(0.916, 0.953), (0.832, 0.907), (0.331, 0.629)],
        "mlp": [(0.895, 0.942), (0.839, 0.910), (0.288, 0.604)],
        "cnn": [(0.910, 0.950), (0.815, 0.898), (0.285, 0.603)],
    },
    "tuned": {
        "wavpool": [(0.960, 0.978), (0.865, 0.925), (0.386, 0.658)],
        "mlp": [(0.905, 0.947), (0.843, 0.913), (0.279, 0.599)],
        "cnn": [(0.959, 0.977), (0.797, 0.887), (0.352, 0.642)],
    },
}
# Quoted from its Table 4: WavPool's relative gain in loss, AUC and accuracy.
QUOTED_GAINS = {
    "mlp": [(-0.478, 0.030, 0.056), (-0.143, 0.011, 0.021), (-0.123, 0.098, 0.416)],
    "cnn": [(-0.452, 0.014, 0.001), (-0.333, 0.039, 0.085), (-0.001, 0.017, 0.097)],
}


def load_runs(variant: str, network: str, dataset_name: str) -> list[Record]:
    """Return the runs that did not diverge. `variant` is "tuned", "untuned" or "default"."""
    records = load_records(MODULE, f"{variant}-{network}-{dataset_name}*")
    return [record for record in records if not record.get("diverged")]


def compute_hard_auc(record: Record) -> float:
    """Return the paper's AUC, from predicted classes: the mean of sensitivity and specificity."""
    counts = np.array(record["confusion"])
    correct, actual, predicted = counts.diagonal(), counts.sum(axis=1), counts.sum(axis=0)
    return float(
        np.mean(correct / actual + 1 - (predicted - correct) / (counts.sum() - actual)) / 2
    )


def compute_mean(runs: Sequence[Record], get_score: Callable[[Record], float]) -> float:
    return statistics.mean(map(get_score, runs))


def format_accuracy(runs: Sequence[Record]) -> str:
    return format_mean((run["test_accuracy"] for run in runs), scale=1, digits=3)


def render_score_table(variant: str) -> str:
    rows = []
    for network, title in NETWORK_TITLES.items():
        for index, name in enumerate(DATASET_NAMES):
            if runs := load_runs(variant, network, name):
                quoted = QUOTED_SCORES[variant].get(network)
                paper_accuracy, paper_auc = (
                    (f"{x:.3f}" for x in quoted[index]) if quoted else ("", "")
                )
                validation = compute_mean(runs, lambda run: run["history"]["val_accuracy"][-1])
                rows.append(
                    [
                        *(title, DATASET_TITLES[name], f"{runs[0]['parameters']:,}"),
                        *(format_accuracy(runs), f"{validation:.3f}", paper_accuracy),
                        f"{compute_mean(runs, itemgetter('test_auc')):.3f}",
                        *(f"{compute_mean(runs, compute_hard_auc):.3f}", paper_auc),
                    ]
                )
    header = "Network", "Data", "Parameters", "Test accuracy", "Validation", "Paper"
    return format_table([*header, "AUC", "Hard AUC", "Paper"], rows)


def render_cnn_search_table() -> str:
    rows = []
    for run in load_runs("tuned", "cnn", "cifar10"):
        values = run["search"]["winner"]["values"]
        optimizer = f"`{values['optimizer']}` at {values['learning_rate']:.3f}"
        rows.append([run["seed"], optimizer, f"{run['parameters']:,}", format_accuracy([run])])
    return format_table(["Seed", "Best trial's optimizer", "Parameters", "Test accuracy"], rows)


def render_gain_table() -> str:
    metrics: list[Callable[[Record], float]] = [
        itemgetter("test_loss"),
        compute_hard_auc,
        itemgetter("test_accuracy"),
    ]
    rows = []
    for index, name in enumerate(DATASET_NAMES):
        wavpool_runs = load_runs("tuned", "wavpool", name)
        for network in ("mlp", "mlp_relu", "cnn"):
            if wavpool_runs and (baseline_runs := load_runs("tuned", network, name)):
                ratios = (
                    compute_mean(wavpool_runs, metric) / compute_mean(baseline_runs, metric)
                    for metric in metrics
                )
                cells = [f"{ratio - 1:+.3f}" for ratio in ratios]
                if network in QUOTED_GAINS:
                    pairs = zip(cells, QUOTED_GAINS[network][index], strict=True)
                    cells = [f"{cell} ({quoted:+.3f})" for cell, quoted in pairs]
                rows.append([DATASET_TITLES[name], NETWORK_TITLES[network], *cells])
    return format_table(["Data", "Against", "Loss", "Hard AUC", "Accuracy"], rows)


def render_default_search_table() -> str:
    rows = [
        [
            DATASET_TITLES[name],
            format_accuracy(runs),
            format_accuracy(load_runs("tuned", "wavpool", name)),
            f"{QUOTED_SCORES['tuned']['wavpool'][index][0]:.3f}",
        ]
        for index, name in enumerate(DATASET_NAMES)
        if (runs := load_runs("default", "wavpool", name))
    ]
    return format_table(["Data", "`--space default`", "`--space paper`", "Paper"], rows)


def render_timing_table() -> str:
    rows = [
        [
            NETWORK_TITLES[result["network"]],
            DATASET_TITLES[result["data"]],
            f"{result['epoch_seconds']:.2f}",
            f"{1000 * result['one_image_seconds']:.2f}",
        ]
        for result in json.loads((ROOT / "tuning/records/timing.json").read_text())["networks"]
        if load_runs("tuned", result["network"], result["data"])
    ]
    header = "Tuned network", "Data", "Epoch of 10,000 images (s)", "One image (ms)"
    return format_table(header, rows)


def render_pages() -> dict[str, str]:
    sections = {
        "default": render_default_search_table(),
        "untuned": render_score_table("untuned"),
        "tuned": render_score_table("tuned"),
        "searches": render_cnn_search_table(),
        "gains": render_gain_table(),
        "timing": render_timing_table(),
    }
    return {"docs/results-wavpool.md": fill_sections("docs/results-wavpool.md", sections)}


def draw_figures() -> None:
    curves = Figure((11, 5.5), layout="constrained")
    confusions = Figure((12, 9), layout="constrained")
    curve_axes, confusion_axes = curves.subplots(2, 3).T, confusions.subplots(3, 4)
    for name, (loss_axes, accuracy_axes), confusion_row in zip(
        DATASET_NAMES, curve_axes, confusion_axes, strict=True
    ):
        for index, (network, title) in enumerate(NETWORK_TITLES.items()):
            if not (runs := load_runs("tuned", network, name)):
                confusion_row[index].remove()
                continue
            for seed, run in enumerate(runs):
                for axes, key in ((loss_axes, "val_loss"), (accuracy_axes, "val_accuracy")):
                    axes.plot(run["history"][key], f"C{index}", lw=1, label=None if seed else title)
            counts = np.sum([run["confusion"] for run in runs], axis=0)
            confusion_row[index].imshow(counts, cmap="Blues", norm="symlog")
            confusion_row[index].set(
                title=f"{title}, {DATASET_TITLES[name]}", xlabel="predicted", ylabel="true"
            )
        best = min(min(line.get_ydata()) for line in loss_axes.lines)
        loss_axes.set(
            title=DATASET_TITLES[name], ylabel="validation loss", ylim=(0.9 * best, best + 0.8)
        )
        best = max(max(line.get_ydata()) for line in accuracy_axes.lines)
        accuracy_axes.set(
            xlabel="epoch", ylabel="validation accuracy", ylim=(best - 0.2, best + 0.01)
        )
    curve_axes[0, 0].legend()
    plots.save(curves, ROOT / "docs/images/wavpool-curves.png")
    plots.save(confusions, ROOT / "docs/images/wavpool-confusion.png")
    trials = json.loads((ROOT / "tuning/records/gpu/search.json").read_text())["trials"]
    plots.save(plots.search_trials(trials), ROOT / "docs/images/trials.png")


if __name__ == "__main__":
    draw_figures()
