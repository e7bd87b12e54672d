import re
from pathlib import Path

import pytest

from samesum.core.records import record_text
from samesum.experiments import read_record
from samesum.experiments.harness import tables
from samesum.experiments.harness.pages import END, refreshed
from tests.commands import ROOT

RESULTS = ROOT / "papers/results"
PAGES = [ROOT / "README.md", *ROOT.glob("docs/*.md"), *ROOT.glob("papers/*.md")]
ROWS = [
    {"kernel": "a", "n": 1, "ours_us": 1.0, "peer_us": 2.0, "samples": {"ours": [1]}},
    {"kernel": "a", "n": 2, "ours_us": 1.0, "peer_us": 8.0},
    {"kernel": "b", "n": 1, "ours_us": 3.0, "peer_us": 1.0},
    {"kernel": "c", "n": 1, "skipped": "no GPU"},
]
SPEED = 'having = ["peer_us"]\nratios = { speed = "peer_us / ours_us" }\n'


@pytest.fixture
def refresh(samesum):
    def run(text):
        Path("speed.json").write_text(record_text("speed", "H100", ROWS))
        Path("page.md").write_text(text)
        return samesum("tables", "page.md", "--results", "."), Path("page.md").read_text()

    return run


@pytest.mark.parametrize(
    ("choice", "lines"),
    [
        ('where = { kernel = ["b", "c"], n = 1 }\ncolumns = ["kernel", "card"]', "kernel card, b H100, c H100"),
        (SPEED + 'columns = ["n", "speed"]\nheadings = { n = "N" }', "N speed, 1 2, 2 8, 1 0.33"),
        (SPEED + 'group = ["kernel"]\nsums = ["n"]', "kernel rows n speed, a 2 3 4, b 1 1 0.33"),
        (SPEED + 'across = "n"\ncolumns = ["kernel", "speed"]', "kernel 1 2, a 2 8, b 0.33"),
    ],
)
def test_a_page_gets_the_rows_and_columns_that_it_chooses(refresh, choice, lines):
    ended, page = refresh(f"Before.\n\n<!-- table: speed\n{choice}\n-->\n| stale |\n{END}\nAfter.\n")
    found = [" ".join(line.replace("|", "").split()) for line in page.splitlines() if line[:1] == "|"]
    assert ended.status == 0 and ", ".join(found[:1] + found[2:]) == lines
    assert page.startswith("Before.") and page.endswith("After.\n") and refresh(page)[1] == page


def test_an_example_stays_and_a_missing_record_is_named(refresh):
    example = f"```md\n<!-- table: speed -->\n{END}\n```\n"
    page = refresh(f"{example}<!-- table: other -->\n{END}")[1]
    assert page.startswith(example) and "Not recorded: `other.json`" in page


@pytest.mark.parametrize(
    ("rest", "cause"),
    [
        (f"-->\nProse.\n<!-- table: speed -->\n{END}", END),
        (f'\ncolumns = ["ours"]\n-->\n{END}', "no column 'ours'"),
        (f"\nwhere = {{ n = 3 }}\n-->\n{END}", "no row"),
        (f"\nwhere = \n-->\n{END}", "Invalid value"),
        (f"\nrows = 1\n-->\n{END}", "'rows'"),
        (f'\nacross = "n"\ncolumns = ["ours_us"]\n-->\n{END}', "share a cell"),
    ],
)
def test_a_bad_choice_is_named_and_the_page_left_alone(refresh, rest, cause):
    (status, _, err), page = refresh(text := f"\n<!-- table: speed {rest}")
    assert status == 2 and "page.md, line 2" in err and cause in err and page == text


def linked_reports():
    """Return the names of the generated tables and plots that some page links to."""
    link = re.compile(r"\]\((?:[./\w]*/)?results/([\w.-]+\.(?:csv|md|pdf|png|tex))[)#]")
    return {name for page in PAGES for name in link.findall(page.read_text())}


def test_git_keeps_exactly_the_tables_and_plots_that_a_page_links_to():
    rules = (RESULTS / ".gitignore").read_text().splitlines()
    exceptions = {rule.removeprefix("!") for rule in rules if rule.startswith("!")}
    assert exceptions == linked_reports(), "edit papers/results/.gitignore, and run make papers"
    assert all((RESULTS / name).exists() for name in exceptions), "run make papers"


def test_every_committed_table_is_up_to_date():
    wanted = {page: refreshed(page, RESULTS) for page in PAGES}
    for name in linked_reports():
        path = RESULTS / name
        if table := tables.FORMATS.get(path.suffix):
            wanted[path] = table(read_record(path.with_suffix(".json"))["rows"])
    stale = [path.name for path, text in wanted.items() if not path.exists() or path.read_bytes().decode() != text]
    assert len(wanted) > len(PAGES) and not stale, "run make papers"


def test_the_cost_models_constants_are_the_recorded_fits():
    copies = list(ROOT.glob("core/cost/*.json"))
    assert len(copies) == 2 and not any(path.is_symlink() for path in copies)
    assert [path.read_bytes() for path in copies] == [(RESULTS / path.name).read_bytes() for path in copies]
