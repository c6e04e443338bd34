"""The manual's snippets run, its links lead somewhere, and its figures are the recorded ones."""

import re

import pytest

import report
from floors import floor_us
from tests.mbert.checkpoints import GRANITE, require_hub
from tests.packaging import packages
from tests.support import ROOT

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]


def anchors(page):
    titles = re.findall(r"^#+ (.*)", page.read_text(encoding="utf-8"), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles}


def snippets(page):
    """A snippet that stands alone ends by printing what its comment says."""
    found = re.findall(r"```python\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL)
    return [snippet for snippet in found if re.search(r"print\(.*\)  # .*\n$", snippet)]


def check(snippet, capsys):
    capsys.readouterr()
    exec(snippet, {})
    assert capsys.readouterr().out == snippet.rpartition("  # ")[2]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_and_snippets(page, capsys):
    text = re.sub(r"(?s)```.*?```", "", page.read_text(encoding="utf-8"))
    for target, heading in re.findall(r"\]\(([^)#]+)#?([^)]*)", text):
        assert (page.parent / target).exists(), target
        assert not heading or heading in anchors(page.parent / target), f"{target}#{heading}"
    for snippet in snippets(page):
        if GRANITE not in snippet:
            check(snippet, capsys)


def test_snippets_that_fetch_granite(capsys):
    require_hub(GRANITE)
    found = [snippet for page in PAGES for snippet in snippets(page) if GRANITE in snippet]
    assert found
    for snippet in found:
        check(snippet, capsys)


def test_the_readmes_snippet_with_a_folder(granite, capsys):
    check(packages.snippet("README.md", "python", "Encoder").replace(GRANITE, str(granite)), capsys)


def test_the_tables_are_made_from_the_results():
    for page in report.PAGES:
        assert report.page(page) == page.read_text(encoding="utf-8")


def test_no_row_is_faster_than_its_floor():
    for name, row in report.read("h100").items():
        assert not report.has_floor(name, row) or floor_us(name, row) < row["ours_us"], name
