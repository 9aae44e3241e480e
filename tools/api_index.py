"""Writes the API index, docs/operators/README.md, from the case table, `__all__` and the docstrings."""

import inspect
import re
from pathlib import Path

import torch

import tritonops
from bench.pages import rewrite
from tritonops._cases import FAMILIES, TABLE
from tritonops._cases.entry import Entry
from tritonops.diagnostics.rendering import as_markdown

PAGE = Path(__file__).parents[1] / "docs/operators/README.md"
TITLES = {
    "boxes": "Boxes",
    "nms": "NMS and proposals",
    "roi": "RoI pooling",
    "deformable": "Deformable layers",
    "assignment": "Assignment",
    "losses": "Losses",
    "masks": "Masks",
    "points": "Point clouds",
    "meshes": "Meshes",
}


def public_names() -> dict[str, object]:
    """What the `__all__`s list, by name within the package. What `compat` shares with `tritonops` is there once."""
    names = {name: getattr(tritonops, name) for name in tritonops.__all__}
    for library in tritonops.compat.__all__:
        module = getattr(tritonops.compat, library)
        own = (name for name in module.__all__ if getattr(module, name) is not names.get(name))
        names |= {f"compat.{library}.{name}": getattr(module, name) for name in own}
    return names


def summary(value: object) -> str:
    """The docstring's first sentence, less the name of the original that an operator of the same name opens with."""
    paragraph = " ".join((inspect.getdoc(value) or "").partition("\n\n")[0].split())
    sentence = re.sub(r"^`(mmcv|tf)\.[\w.]+`: ", "", paragraph).partition(". ")[0].removesuffix(".")
    return sentence if sentence.startswith("torchvision") else sentence[:1].upper() + sentence[1:]


def function_row(entry: Entry, domain: str, names: dict[str, object]) -> list[str]:
    links = ", ".join(f"[`{name}`]({domain}.md)" for name, value in names.items() if value is entry.function)
    shared = getattr(tritonops.compat.mmcv, entry.name, None) is entry.function
    marks = "†" * shared + "‡" * (not entry.has_kernel)
    return [links + marks, summary(entry.function), "yes" if entry.differentiable else "no", str(entry.syncs)]


def is_layer(value: object) -> bool:
    """MMCV's autograd function counts: it is a class that is used through `apply`."""
    return isinstance(value, type) and (issubclass(value, torch.nn.Module) or hasattr(value, "apply"))


def text() -> str:
    """The page as it should be."""
    names = public_names()
    domains: dict[str, list[Entry]] = {domain: [] for domain in TITLES}
    for family, entries in FAMILIES.items():
        domains[family.partition(".")[0]] += entries
    parts = []
    for domain, title in TITLES.items():
        ordered = sorted(domains[domain], key=lambda entry: ("." in entry.name, entry.name))
        rows = (function_row(entry, domain, names) for entry in ordered)
        parts += [f"## {title}", as_markdown([["Function", "Summary", "Gradient", "Syncs"], *rows])]

    functions = [entry.function for entry in TABLE]
    rest = {name: names[name] for name in sorted(names) if names[name] not in functions}
    modules = ", ".join(f"`{name}`" for name, value in rest.items() if is_layer(value))
    tools = [[f"`{name}`", summary(value)] for name, value in rest.items() if not is_layer(value)]
    parts += ["## Modules", f"These classes wrap the functions above: {modules}."]
    parts += ["## Tools", as_markdown([["Name", "Summary"], *sorted(tools, key=lambda row: row[0].strip("`").lower())])]
    return rewrite(PAGE, "make api", parts)


if __name__ == "__main__":
    PAGE.write_text(text(), encoding="utf-8")
