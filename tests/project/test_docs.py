"""What the docs state about the code is true, where a program can tell."""

import re
from collections import Counter

import pytest

import tritonops
from tests.support.fresh_process import ROOT
from tools import api_index
from tritonops._cases import FAMILIES

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/**/*.md"))]
API = api_index.PAGE.read_text(encoding="utf-8")
DOMAINS = sorted({family.partition(".")[0] for family in FAMILIES})


def test_the_api_index_is_in_step_with_the_code():
    assert api_index.text() == API, "run `make api`"


def test_the_api_index_lists_every_public_name_once():
    functions_and_tools = "".join(re.findall(r"^\|([^|]*)\|", API, re.M))
    modules = API.partition("## Modules")[2].partition("##")[0]
    listed = Counter(re.findall(r"`([\w.]+)`", functions_and_tools + modules))
    public = Counter(tritonops.__all__)
    for library in tritonops.compat.__all__:
        module = getattr(tritonops.compat, library)
        own = (name for name in module.__all__ if getattr(module, name) is not getattr(tritonops, name, None))
        public.update(f"compat.{library}.{name}" for name in own)
    assert listed == public


def test_every_summary_says_more_than_a_name():
    summaries = {name: api_index.summary(value) for name, value in api_index.public_names().items()}
    assert [name for name, summary in summaries.items() if len(summary.split()) < 3] == []


def test_there_is_one_operator_page_for_each_domain():
    assert sorted(page.stem for page in api_index.PAGE.parent.iterdir() if page != api_index.PAGE) == DOMAINS


@pytest.mark.parametrize("domain", DOMAINS)
def test_the_examples_of_an_operator_page_run(domain):
    page = api_index.PAGE.with_name(f"{domain}.md")
    blocks = re.findall(r"^```python\n(.*?)^```", page.read_text(encoding="utf-8"), re.M | re.S)
    assert any("assert " in block for block in blocks)
    namespace = {}
    with tritonops.backend("reference"):
        for number, block in enumerate(blocks, 1):
            exec(compile(block, f"{page.name}, block {number}", "exec"), namespace)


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
