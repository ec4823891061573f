"""Generates docs/api.md from the docstring of every public name."""

import importlib
import inspect
import re
import textwrap
from annotationlib import Format
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any

import coshkeras

_LEADING_MODULES = "zoo", "data", "training", "tuning", "export", "layers"
_SECTION_PATTERN = re.compile(r"^(\w[\w ]*):\n((?:    .*\n)+)", re.M)
_INTRODUCTION = """# API

Every public name, generated from the docstrings by `python -m harness`. Arguments after `*` are
given by keyword. The arguments that all builders share are explained in [Models](models.md).
"""


def get_public_names() -> Iterator[tuple[ModuleType, dict[str, Any]]]:
    """Yield each public module, with the objects that it exports by name."""
    for module_name in dict.fromkeys([*_LEADING_MODULES, *coshkeras.__all__]):
        module = importlib.import_module(f"coshkeras.{module_name}")
        names = sorted(module.__all__, key=str.lower)
        yield module, {name: getattr(module, name) for name in names}


def format_signature(name: str, function: Callable[..., Any]) -> str:
    """Return the signature of `function`, without `self` or annotations."""
    signature = inspect.signature(function, annotation_format=Format.STRING)
    parameters = [
        parameter.replace(annotation=parameter.empty)
        for parameter in signature.parameters.values()
        if parameter.name not in ("self", "cls")
    ]
    text = f"{name}{signature.replace(parameters=parameters, return_annotation=signature.empty)}"
    return textwrap.fill(text, 100, subsequent_indent="    ")


def format_section(section: re.Match[str]) -> str:
    """Convert a docstring section, such as `Args:`, to a Markdown list."""
    title, content = section.groups()
    if title == "Shared args":
        return ""
    entries = re.split(r"\n(?=\S)", textwrap.dedent(content).strip())
    items = [re.sub(r"^(\*{0,2}\w+):", r"`\1`:", " ".join(entry.split())) for entry in entries]
    return ("" if title == "Args" else f"{title}:\n\n") + "".join(f"- {item}\n" for item in items)


def format_docstring(owner: object) -> str:
    """Convert the docstring of `owner` to Markdown, with its doctests as code blocks."""
    if not owner.__doc__:
        raise ValueError(f"Every public object needs a docstring. Received: owner={owner!r}")
    text = _SECTION_PATTERN.sub(format_section, inspect.cleandoc(owner.__doc__) + "\n")
    return re.sub(r"^>>> .*\n(?:.+\n)*", r"```pycon\n\g<0>```\n", text, flags=re.M).strip()


def format_members(cls: type) -> Iterator[str]:
    """Yield a list item for each documented method and property that `cls` itself defines."""
    for name, member in vars(cls).items():
        member = getattr(member, "__func__", member)
        is_function = inspect.isfunction(member)
        if (is_function or isinstance(member, property)) and member.__doc__ and name[0] != "_":
            label = " ".join(format_signature(name, member).split()) if is_function else name
            summary = " ".join(inspect.cleandoc(member.__doc__).split("\n\n")[0].split())
            yield f"- `{label}`: {summary}"


def format_entry(name: str, value: Any) -> str:
    value = inspect.unwrap(value)
    is_class = isinstance(value, type)
    if not (is_class or inspect.isfunction(value)):
        return f"### {name}\n\n`{value}`"
    paragraphs = [f"### {name}"]
    if not (is_class and issubclass(value, Exception)):
        signature = format_signature(name, value.__init__ if is_class else value)
        paragraphs.append(f"```text\n{signature}\n```")
    paragraphs.append(format_docstring(value))
    if is_class and (members := "\n".join(format_members(value))):
        paragraphs.append(f"Members:\n\n{members}")
    return "\n\n".join(paragraphs)


def render_pages() -> dict[str, str]:
    index, sections = [], []
    for module, exports in get_public_names():
        links = ", ".join(f"[{name}](#{name.lower()})" for name in exports)
        index.append(f"- **{module.__name__}**: {links}")
        sections += [f"## {module.__name__}", format_docstring(module)]
        sections += [format_entry(name, value) for name, value in exports.items()]
    return {"docs/api.md": "\n\n".join([_INTRODUCTION.strip(), "\n".join(index), *sections]) + "\n"}
