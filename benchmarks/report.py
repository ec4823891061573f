"""Generates the tables of docs/performance.md from the records."""

from collections.abc import Callable, Iterator, Mapping, Sequence

from benchmarks.tricks_table import format_tricks_table
from harness import Record
from harness.tables import fill_sections, format_table
from harness.timing import RECORD_DIRECTORY, format_speedup, load_record

BACKEND_TITLES = {"tensorflow": "TensorFlow", "jax": "JAX", "torch": "PyTorch"}
NO_RESULT = "no result"
PAPER_CASE = "wavpool-published"
# The images that each epoch of a trial trains on and scores, in the WavPool paper's protocol.
PAPER_IMAGE_COUNTS = {"fit": 4000, "predict": 2000}


def load_model_records(prefix: str = "models") -> list[Record]:
    records = [load_record(path.stem) for path in RECORD_DIRECTORY.glob(f"{prefix}-*.json")]
    backends = list(BACKEND_TITLES)
    return sorted(records, key=lambda run: (run["device"] != "cpu", backends.index(run["backend"])))


def estimate_search_seconds(trials: Sequence[Record], rates: Mapping[str, float]) -> float:
    """Return how long the paper's `trials` take at these `rates`, in images per second."""
    epoch_seconds = sum(count / rates[method] for method, count in PAPER_IMAGE_COUNTS.items())
    return epoch_seconds * sum(trial["epochs"] for trial in trials)


def format_backend(record: Record) -> str:
    device = "" if record["device"] == "cpu" else f" on {record['device']}"
    return BACKEND_TITLES[record["backend"]] + device


def format_case(case_name: str) -> str:
    model, _, variant = case_name.partition("-")
    return (
        f"`{model}`"
        + {"": "", "published": ", published", "photos": " at 64x64x3", "large": " at 96x96x3"}[
            variant
        ]
    )


def format_rate(rates: Mapping[str, float]) -> str:
    return f"{rates['ours']:,.0f} ({format_speedup(rates)})"


def render_hardware_table() -> str:
    rows = [
        [
            format_backend(run),
            f"{run['processor']}, {run['cores']} cores",
            f"Keras {run['versions']['keras']}, {run['backend']} {run['versions'][run['backend']]}",
            f"{run['matrix_rate'] / 1e9:,.0f}",
        ]
        for run in load_model_records()
    ]
    header = "Backend", "Processor", "Versions", "Matrix product (G multiply-adds/s)"
    return format_table(header, rows)


def render_case_table(records: Sequence[Record], format_cell: Callable[[Record], str]) -> str:
    """Return a table with a row for each case and a column for each record."""
    rows = []
    for name in dict.fromkeys(name for record in records for name in record["models"]):
        results = (record["models"].get(name) for record in records)
        rows.append([format_case(name), *(format_cell(x) if x else "" for x in results)])
    return format_table(["Model", *map(format_backend, records)], rows)


def render_rate_table(method: str) -> str:
    return render_case_table(load_model_records(), lambda result: format_rate(result[method]))


def render_shearlite_table() -> str:
    def format_cell(result: Record) -> str:
        return " / ".join(format_rate(result[method]) for method in ("fit", "predict"))

    return render_case_table(load_model_records("shearlite"), format_cell)


def render_latency_table() -> str:
    def format_cell(result: Record) -> str:
        return f"{result['fit_compile_seconds']:.1f} s, {1000 * result['one_image_seconds']:.1f} ms"

    records = [record for record in load_model_records() if record["device"] == "cpu"]
    return render_case_table(records, format_cell)


def render_search_table() -> str:
    titles = {"paper": "`--space paper`, on Fashion-MNIST", "default": "The default, on the sample"}
    rows = []
    for space, title in titles.items():
        for path in sorted(RECORD_DIRECTORY.glob(f"search-{space}-*.json")):
            record = load_record(path.stem)
            seconds, baseline = record["seconds"], record.get("baseline_seconds")
            comparison = f"{baseline:.0f} ({baseline / seconds:.1f}x)" if baseline else ""
            trial_count = len(record["trials"])
            rows.append([title, format_backend(record), trial_count, f"{seconds:.0f}", comparison])
    return format_table(["Space", "Backend", "Trials", "Seconds", "The baseline's"], rows)


def render_arithmetic_table() -> str:
    timing, methods, rows = load_record("models-cpu-jax"), ("predict", "fit"), []
    for name, counts in load_record("arithmetic")["models"].items():
        fractions = (
            counts["ours"][method] * timing["models"][name][method]["ours"] / timing["matrix_rate"]
            for method in methods
        )
        multiply_adds = counts["baseline"]["predict"], *map(counts["ours"].get, methods)
        millions = (f"{count / 1e6:.2f}" for count in multiply_adds)
        rows.append([format_case(name), *millions, *(f"{fraction:.0%}" for fraction in fractions)])
    header = "Model", "Baseline's `predict`", "`predict`", "`fit`"
    return format_table([*header, "Share in `predict`", "Share in `fit`"], rows)


def render_command_table() -> str:
    rows = [
        [f"`{name}`", f"{result['seconds']:.2f}", f"{result['gigabytes']:.2f}"]
        for name, result in load_record("command-everyday")["figures"].items()
    ]
    return format_table(["Command", "Seconds", "Peak memory (GB)"], rows)


def render_gpu_section() -> str:
    records = [load_record(path.stem) for path in sorted(RECORD_DIRECTORY.glob("gpu-*.json"))]
    tables = [format_table(["Stage", format_backend(x)], list_gpu_results(x)) for x in records]
    return "\n\n".join(tables) or "It has been run only on a CPU, so no GPU speed is on record."


def list_gpu_results(record: Record) -> Iterator[tuple[str, str]]:
    """Yield a title and a result for each stage of `benchmarks.gpu`, which may have failed."""
    tests, models, training, search = (
        record.get(stage, {}) for stage in ("tests", "models", "training", "search")
    )
    outcomes = [f"{count} {outcome}" for outcome, count in tests.get("outcomes", {}).items()]
    yield "Layer tests", f"{', '.join(outcomes)} of {tests['collected']}" if outcomes else NO_RESULT
    for name, result in models.items():
        rates = [format_rate(result[method]) for method in ("fit", "predict") if method in result]
        yield f"{format_case(name)}, `fit` / `predict`", " / ".join(rates) or NO_RESULT
    training_result = search_result = NO_RESULT
    if "fit_seconds" in training:
        training_result = (
            f"{training['seconds']:.0f} s, {training['fit_seconds']:.0f} s of it in `fit`"
        )
    yield "The default training, on the sample", training_result
    if "trials" in search:
        search_result = f"{search['seconds']:.0f} s"
        if "fit" in models.get(PAPER_CASE, {}):
            baseline = {key: models[PAPER_CASE][key]["baseline"] for key in PAPER_IMAGE_COUNTS}
            speedup = estimate_search_seconds(search["trials"], baseline) / search["seconds"]
            search_result += f" ({speedup:.1f}x)"
    yield "The paper's search", search_result


def render_pages() -> dict[str, str]:
    sections = {
        "fit": render_rate_table("fit"),
        "predict": render_rate_table("predict"),
        "shearlite": render_shearlite_table(),
        "waits": render_latency_table(),
        "searches": render_search_table(),
        "commands": render_command_table(),
        "tricks": format_tricks_table(),
        "gpu": render_gpu_section(),
        "arithmetic": render_arithmetic_table(),
        "hardware": render_hardware_table(),
    }
    return {"docs/performance.md": fill_sections("docs/performance.md", sections)}
