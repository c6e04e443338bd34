"""The manual's snippets run, its links lead somewhere, and its figures are the recorded ones."""

import os
import re

import pytest

import report
from floors import floor_us
from support import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def anchors(page):
    titles = re.findall(r"^#+ (.*)", page.read_text(encoding="utf-8"), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in titles}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_and_snippets(page, capsys):
    text = page.read_text(encoding="utf-8")
    for target, heading in re.findall(r"\]\(([^)#]+)#?([^)]*)", text):
        assert (page.parent / target).exists(), target
        assert not heading or heading in anchors(page.parent / target), f"{target}#{heading}"
    # A snippet that stands alone ends by printing what its comment says.
    for snippet in re.findall(r"```python\n(.*?)```", text, re.DOTALL):
        expected = re.search(r"print\(.*\)  # (.*)\n$", snippet)
        if expected and not ("granite" in snippet and "INLAY_TEST_MODELS" in os.environ):
            exec(snippet, {})
            assert capsys.readouterr().out == expected[1] + "\n"


def test_the_tables_are_made_from_the_results():
    assert report.page() == report.PAGE.read_text(encoding="utf-8")


def test_no_row_is_faster_than_its_floor():
    for name, row in report.read("h100").items():
        assert "peer_us" not in row or floor_us(name, row) < row["ours_us"], name
