"""The import order of the packages, and where restricted names may be used."""

import ast
import re
from pathlib import Path

import pytest
from support import ROOT

# Each line imports only from itself and from the lines above it.
ORDER = [
    "__init__ utils",
    "runtime",
    "filters",
    "ops",
    "activations initializers losses metrics",
    "layers",
    "data",
    "zoo",
    "plots",
    "inference",
    "evaluation runs",
    "training",
    "export",
    "tuning",
    "cli",
    "__main__",
]
LEVELS = {name: level for level, line in enumerate(ORDER) for name in line.split()}
MODULES = {
    path.relative_to(ROOT / "coshkeras"): ast.parse(path.read_text())
    for path in (ROOT / "coshkeras").rglob("*.py")
}
PATCHES = Path("runtime/keras_patches.py")


def list_imports(nodes):
    for node in nodes:
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def list_imported_packages(nodes):
    return {name.split(".")[0] for name in list_imports(nodes)}


def list_attributes(tree):
    return {node.attr for node in ast.walk(tree) if isinstance(node, ast.Attribute)}


def test_order_lists_every_top_level_module():
    assert {path.parts[0].removesuffix(".py") for path in MODULES} == set(LEVELS)


def test_packages_import_only_from_those_above():
    violations = [
        f"{path} imports {name}"
        for path, tree in MODULES.items()
        for name in list_imports(ast.walk(tree))
        if name.startswith("coshkeras.") and not name.endswith("__version__")
        if LEVELS[name.split(".")[1]] > LEVELS[path.parts[0].removesuffix(".py")]
    ]
    assert violations == []


def test_backends_are_imported_lazily_and_keras_tuner_only_by_tuning():
    lazy_packages = {"tensorflow", "tensorflow_datasets", "jax", "torch"}
    for path, tree in MODULES.items():
        assert not list_imported_packages(tree.body) & lazy_packages, path
        if path.parts[0] != "tuning":
            assert "keras_tuner" not in list_imported_packages(ast.walk(tree)), path


def test_private_names_of_other_libraries_stay_in_keras_patches():
    modules = {path: tree for path, tree in MODULES.items() if path != PATCHES}
    nodes = [node for tree in modules.values() for node in ast.walk(tree)]
    allowed = {node.name for node in nodes if isinstance(node, ast.FunctionDef)}
    allowed |= {"_asdict", "_replace", "_fields", "_make", "_exit"}  # Public in Python itself.
    allowed |= {
        node.attr
        for node in nodes
        if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store)
    }
    allowed -= list_attributes(MODULES[PATCHES]) | {"_direction"}
    for path, tree in modules.items():
        names = list_attributes(tree) - allowed
        assert not [name for name in names if re.fullmatch(r"_[a-z]\w+|__internal__", name)], path
        imports = list_imports(ast.walk(tree))
        assert not [n for n in imports if re.match(r"keras\w*\.src|tensorflow\.python", n)], path


@pytest.mark.parametrize("directory", ["benchmarks", "harness", "tuning", "zoo"])
def test_scripts_share_only_the_harness(directory):
    other_directories = {"benchmarks", "tuning", "zoo"} - {directory}
    for path in (ROOT / directory).glob("*.py"):
        packages = list_imported_packages(ast.walk(ast.parse(path.read_text())))
        assert not packages & other_directories, path
