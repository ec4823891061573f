"""`coshkeras export`: convert a model for another runtime, and verify it there."""

from argparse import Namespace
from dataclasses import asdict
from pathlib import Path

from coshkeras import zoo
from coshkeras.cli.output import print_license
from coshkeras.evaluation.rendering import add_export_to_report
from coshkeras.export import ExportReport, export
from coshkeras.export.datasets import load_export_images
from coshkeras.zoo.metadata import get_metadata


def run_command(options: Namespace) -> None:
    model, is_quantized = zoo.load_model(options.model), options.int8 or options.format == "micro"
    images = load_export_images(model, options.model, options.data, is_quantized)._asdict()
    check_split = images.pop("check_split")
    flags = {name: getattr(options, name) for name in ("int8", "target", "unfamiliar", "overwrite")}
    report = export(model, options.out, options.format, **flags, **images)
    _print_report(report, Path(options.out), check_split)
    if len(get_metadata(model).class_names or ()) != 1:
        _print_accuracy(report)
    print_license(get_metadata(model))
    if options.target == "ethos-u":
        print(f"For the NPU, compile {options.out} with Vela, and embed its output instead.")
    entry = {"format": options.format + " int8" * is_quantized, **asdict(report)}
    add_export_to_report(Path(options.model), get_metadata(model), Path(options.out), entry)


def _print_report(report: ExportReport, path: Path, check_split: str) -> None:
    sizes = [f"{report.size_bytes / 1000:,.0f} KB"]
    if report.multiply_adds is not None:
        sizes.append(f"{report.multiply_adds:,} multiply-adds")
    print(
        f"Wrote {path}: {', '.join(sizes)}, {report.latency_ms:.2f} ms an image on this computer."
    )
    if report.chip_arena_bytes and report.m4_instructions:
        chips = (f"{size:,} on an {chip}" for chip, size in report.chip_arena_bytes.items())
        print(
            f"Wrote {path.with_suffix('.c')} and {path.with_suffix('.h')}. TFLite Micro needs "
            f"{report.flash_bytes:,} bytes of flash and an arena of {report.arena_bytes:,} bytes "
            f"({', '.join(chips)})."
        )
        millions = report.m4_instructions / 1e6
        print(f"Estimate for a Cortex-M4 with CMSIS-NN: {millions:,.1f} million instructions.")
    print(
        f"Against Keras on {report.images:,} {check_split} images: largest error "
        f"{report.max_error:.1e}, same class for {report.agreement:.2%}."
    )


def _print_accuracy(report: ExportReport) -> None:
    if report.accuracy is None:
        print("Accuracy was not measured. For that, pass images of the model's classes as --data.")
    else:
        print(f"Accuracy {report.accuracy:.4f}, and {report.keras_accuracy:.4f} in Keras.")
