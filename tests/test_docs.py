"""The manual's examples run, and its links lead somewhere."""

import re
import runpy

import pytest

from tests.commands import ROOT

pytestmark = pytest.mark.usefixtures("borrowed_ranks")
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/*.md"))]
EXAMPLES = {page.name: re.findall(r"^```python\n(.*?)^```", page.read_text(), re.M | re.S) for page in PAGES}


@pytest.mark.slow
@pytest.mark.parametrize("page", [page for page, examples in EXAMPLES.items() if examples])
def test_a_pages_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "example.py").write_text("\n".join(EXAMPLES[page]))
    runpy.run_path("example.py", run_name="__main__")


def test_links_lead_to_files_and_the_readme_lists_every_page():
    links = {page: re.findall(r"\]\((?!https:)([^)#]+)", page.read_text()) for page in PAGES}
    assert [link for page in PAGES for link in links[page] if not (page.parent / link).exists()] == []
    assert {ROOT / link for link in links[PAGES[0]]} >= set(PAGES[1:])
