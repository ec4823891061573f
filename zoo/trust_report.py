"""Render the figures of docs/trust.md from the records."""

import json
import re
import statistics
from typing import Any

from harness.experiments import load_records
from harness.tables import ROOT, fill_sections, format_table

_COLUMNS = {
    "error_before": "Calibration error, before",
    "error": "After",
    "own": "Flagged: own test images",
    "worst_class": "Its worst class",
    "others": "Other five tasks",
    "noise": "Noise",
    "blank": "Blank frames",
    "left_out": "Omitted class",
}


def load_trust_record(name: str) -> Any:
    return json.loads((ROOT / f"zoo/records/trust-{name}.json").read_text())


def format_summary(output: str) -> str:
    """Return what a command printed after training, as a code block."""
    summary = re.sub(r"(?s).*Trained in .*?\n|The model, its metrics.*", "", output)
    return f"```text\n{summary.strip()}\n```"


def format_task_table() -> str:
    tasks = load_trust_record("fields")["tasks"]
    means = {key: statistics.mean(task[key] for task in tasks) for key in _COLUMNS}
    rows = [
        [row["task"], *(format(row[key], ".3f" if "error" in key else ".1%") for key in _COLUMNS)]
        for row in [*tasks, {"task": "**Mean**", **means}]
    ]
    return format_table(["Task", *_COLUMNS.values()], rows)


def format_int8_table() -> str:
    plain = {run["task"]: run["micro"] for run in load_records("zoo", "tasks-default")[::-1]}
    keys, rows = ("own", "worst_class", "others", "noise", "blank"), []
    for task in load_trust_record("fields")["tasks"]:
        file, without = task["int8"], plain[task["task"]]
        instructions = f"{file['m4_instructions'] / without['m4_instructions'] - 1:.1%}"
        flash = f"{(file['flash_bytes'] - without['flash_bytes']) / 1000:.0f} KB"
        rows.append([task["task"], *(f"{file[key]:.1%}" for key in keys), instructions, flash])
    return format_table(
        ["Task", *map(_COLUMNS.get, keys), "Added instructions", "Added flash"], rows
    )


def format_one_class_table() -> str:
    rows = [
        [
            run["task"],
            run["class"],
            run["train_images"],
            f"{run['auc']:.3f}",
            f"{run['baseline_auc']:.3f}",
        ]
        for run in load_trust_record("one_class")["runs"]
    ]
    return format_table(["Task", "Normal class", "Training images", "AUC", "MobileNet's AUC"], rows)


def format_recall_table() -> str:
    rows = [
        [
            f"`--recall {run['asked']}`" if run["asked"] else "None",
            f"{run['recall']:.1%}",
            f"{run['false_alarms']:.1%}",
        ]
        for run in load_trust_record("rare")["runs"]
    ]
    return format_table(["Option", "Recall of infected cells", "False positive rate"], rows)


def format_attribution_table() -> str:
    keys = "activation", "occlusion", "chance", "activation_exact", "occlusion_exact"
    rows = [
        [case["task"], case["defect"], str(case["images"]), *(f"{case[key]:.1%}" for key in keys)]
        for case in load_trust_record("attribution")["cases"]
    ]
    columns = "Activation map", "Occlusion", "Chance", "Activation map, exact", "Occlusion, exact"
    return format_table(["Background", "Defect", "Images", *columns], rows)


def render_pages() -> dict[str, str]:
    first, _, second, _, compared, unknown = map(
        format_summary, load_trust_record("example")["outputs"].values()
    )
    sections = {"first": first, "compared": compared, "second": second, "unknown": unknown}
    sections |= {"fields": format_task_table(), "rare": format_recall_table()}
    sections |= {"int8": format_int8_table(), "one_class": format_one_class_table()}
    sections["attribution"] = format_attribution_table()
    return {"docs/trust.md": fill_sections("docs/trust.md", sections)}
