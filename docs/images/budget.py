"""Draw the README's figure from the records: `python -m docs.images.budget`."""

from pathlib import Path

from matplotlib.figure import Figure

from coshkeras import plots
from zoo.shearlite_report import BUDGET_TITLES, compute_mean_accuracy, get_max_cost, load_runs

if __name__ == "__main__":
    figure = Figure((7, 3.4), layout="constrained")
    axes = figure.subplots()
    family = [
        (get_max_cost(name, "flash_bytes") / 1000, 100 * compute_mean_accuracy(name, int8=True))
        for name in BUDGET_TITLES
    ]
    axes.plot(*zip(*family, strict=True), "o-", label="coshkeras, in int8")
    # An int8 file has at least one byte for each parameter.
    mobilenet_bytes = load_runs("fields-mobilenet", "satellite")[-1]["parameters"]
    mobilenet = mobilenet_bytes / 1000, 100 * compute_mean_accuracy("fields-mobilenet")
    axes.plot(*mobilenet, "s", color="grey", label="MobileNetV3-Small 0.5, fine-tuned, in float")
    labels = "small, photos", "medium (default)", "large, photos", "MobileNet"
    for label, point in zip(labels, [*family, mobilenet], strict=True):
        axes.annotate(label, point, (7, -12), textcoords="offset points")
    axes.set(xlabel="Flash for the model (KB)", ylabel="Mean accuracy on six tasks (%)")
    axes.set(xlim=(0, 680), ylim=(89, 94))
    axes.grid(alpha=0.3)
    axes.legend(loc="lower right")
    plots.save(figure, Path(__file__).with_name("budget.png"))
