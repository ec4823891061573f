"""The table of optimizations in docs/performance.md, from the records."""

from collections import defaultdict

from harness.tables import format_table
from harness.timing import RECORD_DIRECTORY, load_record

BACKENDS = {"tensorflow": "TensorFlow", "jax": "JAX", "torch": "PyTorch"}
# These gained less than 1.3x. Their records name a commit that still has them. A pair names an
# optimization that was deleted for one case only.
DELETED = {
    "Allocator",
    "Process-wide allocator, as in the command",
    "Fused batch normalization",
    "Untracked JAX state",
    "Bases as stencils",
    "Batched bands",
    "Circulant, channels last",
    "Depthwise by slices",
    "Separable transform, width last",
    "Two-stage DFT",
    "Winograd",
    ("Chunks", "`ComplexConv2D`, 3x3, `predict`"),
    ("Chunks", "`ComplexConv2DTranspose`, `predict`"),
}


def format_tricks_table() -> str:
    """Return a row for each optimization and case, with its speedup on each backend."""
    speedups: dict[tuple[str, str], dict[str, str]] = defaultdict(dict)
    for path in sorted(RECORD_DIRECTORY.glob("tricks-*.json")):
        record = load_record(path.stem)
        for result in record["tricks"]:
            case = result["case"] + ("" if result["default"] else " (not a default)")
            speedup = result["off_seconds"] / result["on_seconds"]
            speedups[result["trick"], case][record["backend"]] = f"{speedup:.2f}x"
    rows = [
        [
            trick,
            case,
            *(speedups[trick, case].get(backend, "") for backend in BACKENDS),
            "rejected" if {trick, (trick, case)} & DELETED else "in use",
        ]
        for trick, case in sorted(speedups, key=lambda key: (key[0] in DELETED, key))
    ]
    return format_table(["Optimization", "Case", *BACKENDS.values(), "Status"], rows)
