"""Generate api.md from the docstrings: `python docs/api.py`.

Griffe parses the docstrings. Names and signatures come from the imported package, because Griffe's static analysis
resolves a function such as `jaxmle.fit` to the module of the same name, and shows a default as its source expression.
"""

import inspect
import textwrap
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType

import griffe

import jaxmle
import jaxmle.plot
import jaxmle.sklearn

OUTPUT_PATH = Path(__file__).with_suffix(".md")
PUBLIC_MODULES = (jaxmle, jaxmle.optimizers, jaxmle.models, jaxmle.plot, jaxmle.sklearn)
#: The documented methods and properties of each class. Its other members are internal to jaxmle.
PUBLIC_MEMBERS = {
    "Model": ["fix", "vary"],
    "Trial": ["choice", "response", "outcome", "record"],
    "Comparison": ["table", "totals", "excluded", "evidence", "lr_test", "bms"],
    "Recovery": ["summary", "tradeoffs"],
    "ModelRecovery": ["confusion", "inversion"],
    "HierarchicalFit": ["draw_subjects"],
    "MLEstimator": ["fit", "score", "predict", "transform"],
}
#: The classes that only jaxmle instantiates, whose constructor signatures are omitted.
INTERNALLY_CONSTRUCTED_CLASSES = {
    "Annealing",
    "BoxBFGS",
    "Comparison",
    "DataError",
    "Fit",
    "HierarchicalFit",
    "ModelError",
    "ModelRecovery",
    "Recovery",
    "Solution",
    "Trial",
}


def format_signature(name: str, member: object) -> str:
    """Return `name` with the unannotated parameters of `member`, if users call it."""
    if not callable(member) or name in INTERNALLY_CONSTRUCTED_CLASSES:
        return name
    parameters = [
        parameter.replace(annotation=parameter.empty)
        for parameter in inspect.signature(member).parameters.values()
        if parameter.name != "self"
    ]
    # The only `default_factory` of a public dataclass is `dict`.
    return f"{name}{inspect.Signature(parameters)}".replace("<factory>", "{}")


def format_list(title: str, entries: list[tuple[str, str]]) -> str:
    """Return a Markdown list of `(name, description)` pairs under a bold `title`."""
    items = [f"- `{name}`: {textwrap.indent(description, '  ').lstrip()}" for name, description in entries]
    return f"**{title}**\n\n" + "\n".join(items)


def format_example(source: str) -> str:
    return f"```pycon\n{source}\n```"


def format_section(section: griffe.DocstringSection) -> str:
    """Return one section of a parsed docstring as Markdown."""
    match section:
        case griffe.DocstringSectionText():
            return section.value
        case griffe.DocstringSectionParameters() | griffe.DocstringSectionOtherParameters():
            return format_list("Args", [(entry.name, entry.description) for entry in section.value])
        case griffe.DocstringSectionAttributes():
            return format_list("Attributes", [(entry.name, entry.description) for entry in section.value])
        case griffe.DocstringSectionRaises() | griffe.DocstringSectionWarns():
            title = section.kind.value.capitalize()
            return format_list(title, [(str(entry.annotation), entry.description) for entry in section.value])
        case griffe.DocstringSectionReturns():
            (entry,) = section.value
            return "**Returns:** " + (f"`{entry.name}`: " if entry.name else "") + entry.description
        case griffe.DocstringSectionExamples():
            parts = [text if kind.value == "text" else format_example(text) for kind, text in section.value]
            return "\n\n".join(["**Examples**", *parts])
        case griffe.DocstringSectionAdmonition():  # any other heading, such as "Example:" or "References:"
            text = section.value.description
            return f"**{section.title}**\n\n{format_example(text) if text.startswith('>>>') else text}"
    raise ValueError(f"Unsupported docstring section {section.kind.value!r}. Add a case to `format_section`.")


def format_docstring(member: object) -> str:
    """Return the Google-style docstring of `member` as Markdown."""
    docstring = griffe.Docstring(inspect.getdoc(member))
    sections = griffe.parse_google(docstring, returns_multiple_items=False, warn_missing_types=False)
    return "\n\n".join(map(format_section, sections))


def iterate_public_members(module: ModuleType) -> Iterator[tuple[str, object]]:
    """Yield the name and value of each export of `module`. A class is followed by its members, as "Class.member"."""
    for name in module.__all__:
        export = getattr(module, name)
        if not inspect.ismodule(export):
            yield name, export
            for member_name in PUBLIC_MEMBERS.get(name, []):
                yield f"{name}.{member_name}", getattr(export, member_name)


def render_page() -> str:
    blocks = ["# API reference", "`python docs/api.py` generates this page from the docstrings."]
    for module in PUBLIC_MODULES:
        blocks.append(f"## {module.__name__}")
        for name, member in iterate_public_members(module):
            signature = f"`{format_signature(name, member)}`"
            blocks += [f"#### {signature}" if "." in name else f"### {name}\n\n{signature}", format_docstring(member)]
    return "\n\n".join(blocks) + "\n"


if __name__ == "__main__":
    OUTPUT_PATH.write_text(render_page())
