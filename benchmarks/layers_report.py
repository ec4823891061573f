"""Generates the tables of docs/layer-speed.md and docs/layers.md from the records."""

import operator
import statistics

from harness.tables import fill_sections, format_table
from harness.timing import RECORD_DIRECTORY, load_record

BATCH_TITLES = "Batch 1", "Batch 32", "Batch 512"


def render_timing_table(with_peers: bool) -> str:
    rows = []
    for name in sorted(path.stem for path in RECORD_DIRECTORY.glob("layer-*.json")):
        cases = load_record(name)["cases"]
        _, *peer_names = cases[0]["seconds"]
        if bool(peer_names) != with_peers:
            continue
        cells_by_shape: dict[str, list[str]] = {}
        for case in cases:
            seconds, *peer_seconds = case["seconds"].values()
            speedups = ", ".join(f"{peer / seconds:.1f}x" for peer in peer_seconds)
            cell = f"{1000 * seconds:,.2f}" + (f" ({speedups})" if with_peers else "")
            cells_by_shape.setdefault("x".join(map(str, case["shape"])), []).append(cell)
        _, class_name, *variant = name.split("-")
        labels = [" ".join([f"`{class_name}`", *variant]), *[", ".join(peer_names)] * with_peers]
        for shape, cells in cells_by_shape.items():
            rows.append([*labels, shape, *cells, *[""] * (len(BATCH_TITLES) - len(cells))])
            labels = [""] * len(labels)
    return format_table(["Layer", *["Peers"] * with_peers, "Input", *BATCH_TITLES], rows)


def render_denoising_table() -> str:
    rows = []
    for case in load_record("denoising")["cases"]:
        image_count, *shape = case["shape"]
        *wavelets, shearlets = (case[name] for name in ("wavelet", "stationary", "shearlets"))
        cells = [
            f"{statistics.mean(result['decibels']):.2f} ({result['settings']['filters']})"
            for result in (*wavelets, shearlets)
        ]
        win_counts = (
            sum(map(operator.gt, shearlets["decibels"], result["decibels"], strict=True))
            for result in wavelets
        )
        title = f"{case['images']}, {'x'.join(map(str, shape))}"
        wins = "{} and {} of {}".format(*win_counts, image_count)
        rows.append([title, case["deviation"], *cells, wins])
    transforms = "Best wavelet", "Best stationary wavelet", "`ShearletMRD` (orientations)"
    return format_table(["Images", "Noise", *transforms, "Images where it beats each"], rows)


def render_feature_table() -> str:
    rows = [
        [
            case["feature"],
            case["condition"],
            *(f"{case[name]['f1']:.3f}" for name in ("ours", "pycoshrem")),
            *(f"{case[name]['degrees']:.1f}°" for name in ("ours", "pycoshrem")),
        ]
        for case in load_record("features")["cases"]
    ]
    scores = "F1, ours", "F1, pycoshrem", "Angle error, ours", "Angle error, pycoshrem"
    return format_table(["Feature", "Drawing", *scores], rows)


def render_pages() -> dict[str, str]:
    speed_sections = {"peers": render_timing_table(True), "others": render_timing_table(False)}
    quality_sections = {"denoising": render_denoising_table(), "features": render_feature_table()}
    return {
        "docs/layer-speed.md": fill_sections("docs/layer-speed.md", speed_sections),
        "docs/layers.md": fill_sections("docs/layers.md", quality_sections),
    }
