import sys
from typing import NamedTuple

import pytest

from samesum.cli.app import main


class Ended(NamedTuple):
    status: int
    out: str
    err: str


@pytest.fixture
def samesum(capsys, monkeypatch, tmp_path):
    """Runs the command in this process, in an empty folder."""
    monkeypatch.chdir(tmp_path)

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["samesum", *map(str, arguments)])
        with pytest.raises(SystemExit) as ended:
            main()
        return Ended(ended.value.code, *capsys.readouterr())

    return run
