"""Public names, parameters, defaults and flags are only ever added."""

import inspect
import json
import re
from dataclasses import fields

import pytest

from samesum import Engine
from samesum.cli.help import GROUPS
from samesum.options import Options
from tests.public_api import PINNED, current, lacking

OPTIONS = {option.name: option.default for option in fields(Options) if not option.type.__metadata__[0].hidden}


def test_nothing_that_is_pinned_has_gone_and_nothing_is_public_by_accident():
    pinned, now = json.loads(PINNED.read_text()), current()
    assert lacking(pinned, now) == []
    assert lacking(now, pinned) == [], "if these are meant for users, run python -m tests.public_api"
    assert lacking({"samesum score": ["--tp", "--gone"], "samesum.Gone": []}, now) == [
        "samesum.Gone",
        "samesum score: --gone",
    ]


def test_the_engine_names_every_option_with_a_type():
    keywords = {name: x for name, x in inspect.signature(Engine).parameters.items() if x.kind != x.VAR_KEYWORD}
    assert {name: x.default for name, x in keywords.items()} == OPTIONS
    assert all(x.annotation is not x.empty for x in keywords.values())


@pytest.mark.parametrize(
    "command", ["", "check", "score", "generate", "plan", "diff", "run", "reveal", "bench latency"]
)
def test_help_groups_the_flags_and_cuts_none_off(samesum, monkeypatch, command):
    monkeypatch.setenv("COLUMNS", "60")
    status, out, _ = samesum(*command.split(), "--help")
    words, hidden = (
        set(re.findall(r"--[\w-]+", out)),
        {"--enable-eplb", "--no-enable-eplb", "--pipeline-parallel-size", "--pp"},
    )
    flags = {flag for flag in current(())[f"samesum {command}".strip()] if flag.startswith("--")}
    assert status == 0 and flags - words <= hidden and not re.search(r"…|\w\.\.\.$", out.partition("\n\n")[2], re.M)
    assert (sum(f"\n{title}:\n" in out for title in GROUPS) > 3) == (command not in ("", "run", "reveal"))


def test_every_option_has_a_group():
    assert sorted(name for names in GROUPS.values() for name in names) == sorted(OPTIONS)
