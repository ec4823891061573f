"""Markdown tables generated from records, and the marked sections of the docs that hold them."""

import importlib
import re
import statistics
from collections.abc import Iterable, Mapping, Sequence

from harness import ROOT

NOT_RUN = "not run"
_SCRIPT_DIRECTORIES = "benchmarks", "harness", "tuning", "zoo"


def format_table(header: Sequence[object], rows: Iterable[Iterable[object]]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join("| " + " | ".join(map(str, line)) + " |" for line in lines)


def format_mean(values: Iterable[float], scale: float = 100, digits: int = 1) -> str:
    """Format the mean of `values` times `scale`, with the deviation and count if several."""
    scaled = [scale * value for value in values]
    if not scaled:
        return NOT_RUN
    mean = f"{statistics.mean(scaled):.{digits}f}"
    if len(scaled) == 1:
        return mean
    return f"{mean} ± {statistics.stdev(scaled):.{digits}f} ({len(scaled)})"


def fill_sections(page: str, sections: Mapping[str, str]) -> str:
    """Return the text of `page` with each section between `<!-- NAME -->` and `<!-- end -->`."""
    text = (ROOT / page).read_text()
    for name, content in sections.items():
        matches = list(re.finditer(rf"<!-- {name} -->\n(.*?)<!-- end -->", text, re.S))
        if len(matches) != 1:
            raise ValueError(f"{page} must have 1 section named {name!r}. Received: {len(matches)}")
        start, end = matches[0].span(1)
        text = f"{text[:start]}{content}\n{text[end:]}"
    return text


def render_all_pages() -> dict[str, str]:
    """Return the expected text of each generated page, from every script named *report.py."""
    pages: dict[str, str] = {}
    for directory in _SCRIPT_DIRECTORIES:
        for path in sorted((ROOT / directory).glob("*report.py")):
            pages |= importlib.import_module(f"{directory}.{path.stem}").render_pages()
    return pages
