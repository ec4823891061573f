"""Regenerate every generated table and page of the docs: `python -m harness`."""

from harness import ROOT
from harness.tables import render_all_pages

if __name__ == "__main__":
    for page, text in render_all_pages().items():
        (ROOT / page).write_text(text)
