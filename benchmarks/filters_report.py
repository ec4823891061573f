"""Generates the table in docs/data.md of accuracy under each of Pillow's filters."""

from harness.tables import fill_sections, format_table
from harness.timing import RECORD_DIRECTORY, load_record


def render_pages() -> dict[str, str]:
    rows = []
    for path in sorted(RECORD_DIRECTORY.glob("filters-*.json")):
        record = load_record(path.stem)
        scores = [f"{100 * accuracy:.1f}" for accuracy in record["accuracy"].values()]
        rows.append([path.stem.removeprefix("filters-"), f"`{record['model']}`", *scores])
    header = ["Images", "Model", "Bicubic (%)", "Bilinear (%)", "Lanczos (%)"]
    return {"docs/data.md": fill_sections("docs/data.md", {"filters": format_table(header, rows)})}
