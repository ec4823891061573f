"""The examples in the docs run, the links resolve, and the tables match the records."""

import inspect
import re

import pytest
from support import ROOT, find_examples, run_examples

from coshkeras import zoo
from harness.api_report import get_public_names
from harness.tables import render_all_pages

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md")), ROOT / "zoo/README.md"]
parametrize_pages = pytest.mark.parametrize(
    "page", PAGES, ids=lambda page: str(page.relative_to(ROOT))
)


@pytest.mark.parametrize(
    "page", [page for page in PAGES if find_examples(page)], ids=lambda page: page.name
)
def test_examples_run_in_order(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run_examples(page)


@parametrize_pages
def test_links_resolve_to_files(page):
    targets = re.findall(r"\]\((?!http|#)([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []


def test_tables_match_the_records():
    for page, text in render_all_pages().items():
        assert (ROOT / page).read_text() == text, f"{page}: run `python -m harness`"


def test_options_are_keyword_only():
    """Layers and activations follow Keras. A source, recipe or format may be positional."""
    positional_allowed = {"train", "export", "load_exported", "load_dataset", "modrelu", "modulus"}
    for module, names in get_public_names():
        for name, value in names.items():
            is_keras = module.__name__.rpartition(".")[2] in ("layers", "initializers", "losses")
            is_function = inspect.isfunction(value) and name not in zoo.list_models()
            if is_function and not is_keras and name not in positional_allowed:
                parameters = inspect.signature(value).parameters.values()
                optional = [p for p in parameters if p.default is not p.empty]
                assert all(p.kind is p.KEYWORD_ONLY for p in optional), name
