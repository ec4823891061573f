"""`coshkeras compare`: score models on the same unseen images, and test their differences."""

from argparse import Namespace
from typing import Any

from coshkeras.cli.output import print_json, print_line, print_table, suppress_startup_logs
from coshkeras.evaluation.compare import compare_models
from coshkeras.evaluation.rendering import list_settings
from coshkeras.export.loading import load_predictor
from coshkeras.runs.directory import find_run_record
from coshkeras.utils.validation import InvalidArgumentError

_SIGNIFICANCE_LEVEL = 0.05


def run_command(options: Namespace) -> None:
    with suppress_startup_logs():
        predictors = {name: load_predictor(name) for name in options.models}
    records = {name: find_run_record(name, predictors[name].metadata) for name in predictors}
    sources = {record["source"] for record in records.values() if "source" in record}
    # Training settings can be compared only if every model has its run's record.
    settings = {
        name: list_settings(predictor.metadata, records[name] if all(records.values()) else {})
        for name, predictor in predictors.items()
    }
    if not options.data and len(sources) != 1:
        requirement = f"is required, since the runs record {len(sources)} data sources"
        raise InvalidArgumentError("data", requirement, options.data)
    rows = compare_models(predictors, options.data or sources.pop())
    differences = {
        key: {name: values.get(key) for name, values in settings.items()}
        for key in dict.fromkeys(key for values in settings.values() for key in values)
        if len({str(values.get(key)) for values in settings.values()}) > 1
    }
    if options.format == "json":
        print_json({"scores": rows, "settings": differences})
        return
    _print_scores(rows)
    print("\nSettings that differ:" if differences else "\nNo recorded setting differs.")
    if differences:
        print_table([{"": key, **values} for key, values in differences.items()])


def _print_scores(rows: list[dict[str, Any]]) -> None:
    best, *others = rows
    print(f"Scored {best['images']:,} images that none of the models trained on.\n")
    print_table(
        [
            {
                "model": row["model"],
                "accuracy": row["accuracy"],
                "95% interval": "{:.3f} to {:.3f}".format(*row["accuracy_interval"]),
                "macro F1": row["macro_f1"],
                "difference": row["difference"],
                "p-value": row["p_value"],
            }
            for row in rows
        ]
    )
    print()
    for row in others:
        if row["p_value"] < _SIGNIFICANCE_LEVEL:
            print_line(f"{best['model']} is significantly more accurate than {row['model']}.")
        else:
            print_line(f"The difference between {best['model']} and {row['model']} may be chance.")
