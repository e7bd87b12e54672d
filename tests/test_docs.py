"""The manual's examples and tutorials run, and its links lead somewhere."""

import os
import re
import runpy
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from tests.commands import ROOT
from tests.public_api import MODULES

README = ROOT / "README.md"
PAGES = [README, ROOT / "CHANGELOG.md", ROOT / "CONTRIBUTING.md", *sorted(ROOT.glob("docs/*.md"))]
TUTORIALS = sorted(ROOT.glob("docs/tutorials/*.md"))
EXAMPLES = {page.name: re.findall(r"^```python\n(.*?)^```", page.read_text(), re.M | re.S) for page in PAGES}
CODE_BLOCK = re.compile(r'^```(\w*)(?: title="(.+?)")?\n(.*?)^```', re.M | re.S)


@pytest.mark.slow
@pytest.mark.usefixtures("borrowed_ranks")
@pytest.mark.parametrize("page", [page for page, examples in EXAMPLES.items() if examples])
def test_a_pages_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "example.py").write_text("\n".join(EXAMPLES[page]))
    runpy.run_path("example.py", run_name="__main__")


@pytest.fixture
def shell(samesum, monkeypatch, capsys):
    """Return a function that runs a command line in an empty folder, and returns what it prints.

    `samesum` and `python` run in this process, which has done its imports and has ranks.
    """

    def run(line):
        if assignment := re.fullmatch(r"(\w+)=(\S+)", line):
            monkeypatch.setenv(*assignment.groups())
            return ""
        program, *arguments = shlex.split(os.path.expandvars(line))
        if program == "samesum":
            status, out, err = samesum(*arguments)
            assert not status or (arguments[0] == "diff" and status == 1 and out), err
            return out
        if program == "python":
            monkeypatch.setattr(sys, "argv", arguments)
            runpy.run_path(arguments[0], run_name="__main__")
            return capsys.readouterr().out
        return subprocess.check_output(line, shell=True, text=True)

    return run


@pytest.mark.slow
@pytest.mark.usefixtures("borrowed_ranks")
@pytest.mark.parametrize("page", TUTORIALS, ids=lambda page: page.stem)
def test_a_tutorial_prints_what_it_shows(page, shell, request):
    import torch

    text = page.read_text()
    if "SmolLM2" in text:
        request.getfixturevalue("smollm2")
    shown, printed = [], []
    for language, file_name, body in CODE_BLOCK.findall(text):
        if file_name:
            Path(file_name).write_text(body)
            continue
        assert language == "console", "a block in a tutorial is a file with a title, or commands that run"
        for command_and_output in re.split(r"^\$ ", body, flags=re.M)[1:]:
            command, _, output = command_and_output.partition("\n")
            shown.append((command, output.strip()))
            printed.append((command, shell(command).strip()))
    assert shown
    if not torch.cuda.is_available():  # the pages show a CPU's bits
        assert printed == shown


def test_links_lead_to_files_and_the_readme_lists_every_page():
    pages = PAGES + TUTORIALS
    links = {page: re.findall(r"\]\((?!https:)([^)#]+)", page.read_text()) for page in pages}
    assert [link for page in pages for link in links[page] if not (page.parent / link).exists()] == []
    assert {ROOT / link for link in links[README]} >= set(pages) - {README}


def test_the_api_reference_lists_every_public_module():
    listed = re.findall(r"^\| `samesum\.?([\w.]*)` \|", (ROOT / "docs/api.md").read_text(), re.M)
    assert set(listed) == {*MODULES, "integrations.lm_eval", "integrations.transformers", "integrations.trl"}
