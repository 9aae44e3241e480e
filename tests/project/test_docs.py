"""What the docs state about the code is true, where a program can tell."""

import re

import pytest
import torch

import tritonops
from tests.support.fresh_process import ROOT
from tritonops._cases import TABLE

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/**/*.md"))]
API = (ROOT / "docs/operators/README.md").read_text(encoding="utf-8")


def test_the_api_table_is_the_case_table():
    rows = re.findall(r"^\| \[`([\w.]+)`\]\S+( \*)? \|.*\| (.*) \| (.*) \| (\d) \|$", API, re.M)
    assert sorted(name for name, *_ in rows) == sorted(entry.name for entry in TABLE)
    assert {name: facts for name, *facts in rows} == {
        entry.name: [
            "" if entry.has_kernel else " *",
            "floats, integers" if torch.int64 in entry.dtypes else "floats",
            ", ".join(f"`{name}`" for name in entry.differentiable) or "none",
            str(entry.syncs),
        ]
        for entry in TABLE
    }


def test_every_public_name_is_on_the_api_page():
    modules = [tritonops, *(getattr(tritonops.compat, name) for name in tritonops.compat.__all__)]
    assert [name for module in modules for name in module.__all__ if not re.search(rf"[`.]{name}\b", API)] == []


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(encoding="utf-8"), re.M)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text(encoding="utf-8")):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors(target), f"{path}#{anchor}"


def test_every_page_is_linked_from_the_readme_or_an_index():
    indexes = [ROOT / "README.md", ROOT / "docs/operators/README.md", ROOT / "docs/development.md"]
    links = ((page, path) for page in indexes for path in re.findall(r"\]\(([^)#]+)", page.read_text(encoding="utf-8")))
    assert set(PAGES[1:]) <= {(page.parent / path).resolve() for page, path in links}
