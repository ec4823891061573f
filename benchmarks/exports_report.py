"""Render the tables of docs/export.md from the records."""

import statistics

from harness import Record
from harness.tables import fill_sections, format_table
from harness.timing import load_record

TITLES = {"float": "LiteRT", "int8": "LiteRT int8", "onnx": "ONNX"}


def render_int8_table() -> str:
    rows = []
    for name, tasks in sorted(load_record("exports-int8")["models"].items()):
        results = tasks.values()
        changes = [100 * (result["accuracy"] - result["keras_accuracy"]) for result in results]
        is_format1 = all(result["saved_by_0_1_0"] for result in results)
        rows.append(
            [
                f"`{name}`{', format 1' * is_format1}",
                f"{statistics.mean(result['keras_accuracy'] for result in results):.1%}",
                *(f"{change:+.1f}" for change in changes),
                f"{statistics.mean(changes):+.2f}",
                f"{min(result['agreement'] for result in results):.1%}",
            ]
        )
    return format_table(["Model", "Keras, mean", *tasks, "Mean", "Lowest agreement"], rows)


def render_quantizer_table() -> str:
    rows = []
    for name, result in load_record("exports-quantizer")["presets"].items():
        files = [result.get(quantizer) for quantizer in ("coshkeras", "tensorflow")]
        sizes = (f"{file['bytes'] / 1000:.0f}" if file else "fails" for file in files)
        accuracies = (f"{file['accuracy']:.1%}" if file else "" for file in files)
        rows.append([f"`{name}`", *sizes, f"{result['keras_accuracy']:.1%}", *accuracies])
    header = [
        "Preset",
        "KB, coshkeras",
        "KB, TensorFlow",
        "Accuracy, Keras",
        "coshkeras",
        "TensorFlow",
    ]
    return format_table(header, rows)


def render_footprint_table() -> str:
    rows = []
    for name, result in load_record("exports-quantizer")["presets"].items():
        footprint = result["footprint"]
        sizes = (
            footprint["flash_bytes"],
            footprint["arena_bytes"],
            *footprint["chip_arena_bytes"].values(),
        )
        millions = footprint["m4_instructions"] / 1e6
        rows.append([f"`{name}`", *(f"{size / 1000:.0f}" for size in sizes), f"{millions:.1f}"])
    header = ["Preset", "Array (KB)", "Arena (KB)", "On an ESP32-S3", "On an ESP32-P4"]
    return format_table([*header, "Million Cortex-M4 instructions, estimated"], rows)


def _format_sizes(row: Record) -> list[str]:
    files = [row[variant] for variant in TITLES if variant in row]
    counts = (f"{file['multiply_adds'] / 1e6:,.1f}" for file in files if "multiply_adds" in file)
    return [" / ".join(counts), " / ".join(f"{file['bytes'] / 1e3:,.0f}" for file in files)]


def render_latency_table() -> str:
    record, rows = load_record("exports"), []
    for row in sorted(record["models"], key=lambda row: (row["shape"], row["model"])):
        times = (f"{row[variant]['ms']:.2f}" for variant in ("keras", *TITLES))
        shape = "x".join(map(str, row["shape"]))
        rows.append([shape, f"`{row['model']}`", *times, *_format_sizes(row)])
    row = record["resnet8"]
    resnet8_times = "", "", f"{row['int8']['ms']:.2f}", ""
    rows.append(["32x32x3", "MLPerf Tiny's ResNet-8", *resnet8_times, *_format_sizes(row)])
    header = ["Image", "Model", "Keras", *TITLES.values()]
    header += "Million multiply-adds, float / int8", "KB, float / int8 / ONNX"
    method = f"Measured on an {record['processor']} by `python -m benchmarks.exports`."
    return f"{format_table(header, rows)}\n\n{method}"


def render_pages() -> dict[str, str]:
    sections = {
        "int8": render_int8_table(),
        "quantizer": render_quantizer_table(),
        "footprint": render_footprint_table(),
        "latency": render_latency_table(),
    }
    return {"docs/export.md": fill_sections("docs/export.md", sections)}
