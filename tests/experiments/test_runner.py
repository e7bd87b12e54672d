import csv
import json
import runpy
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest

from samesum import InputError
from samesum.experiments import Context, Experiment, run
from samesum.experiments.harness import tables


def squares(row):
    return Experiment(name="squares", question="?", cases=lambda _: [{"n": (n,)} for n in range(4)], row=row)


def test_an_interrupted_run_resumes_unless_it_has_changed(tmp_path):
    def interrupted(_, case):
        if case["n"] == [2]:
            raise KeyboardInterrupt
        return {"run": 1}

    with pytest.raises(KeyboardInterrupt):
        run(squares(interrupted), tmp_path)
    again = squares(lambda *_: {"run": 2})
    with pytest.raises(InputError, match="differs in seed"):
        run(again, tmp_path, Context(seed=1))
    assert [row["run"] for row in run(again, tmp_path)] == [1, 1, 2, 2]
    assert [row["run"] for row in run(again, tmp_path)] == [2] * 4


@pytest.mark.parametrize(
    ("text", "cause"),
    [('{"format": 1, "rows": [', "not valid JSON"), ('{"format": 2}', "format 2"), ('{"format": 1}', "damaged")],
)
def test_a_record_that_cannot_be_read_is_left_alone(samesum, text, cause):
    Path("orders.json").write_text(text)
    for command in (("run", "orders", "--quick", "--out", "."), ("tables", "orders.json")):
        status, _, err = samesum(*command)
        assert status == 2 and cause in err
    assert [path.read_text() for path in Path().iterdir()] == [text]


def test_a_users_file_runs_and_an_unknown_name_runs_nothing(samesum):
    Path("mine.py").write_text(
        "from samesum.experiments import Experiment\n"
        "EXPERIMENT = Experiment(name='mine', question='?', cases=lambda c: [{'n': c.seed}], row=lambda c, case: {})"
    )
    status, _, err = samesum("run", "mine.py", "nothing", "--quick")
    assert status == 2 and "no experiment 'nothing'" in err and not Path("results").exists()
    assert samesum("run", "mine.py", "--quick", "--seed", 3).status == 0
    assert json.loads(Path("results/mine.json").read_text())["rows"] == [{"n": 3}]


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (("orders", "--model", "tiny"), "orders takes no --model"),
        (("orders", "cost_model", "--name", "both"), "--name names one record"),
        (("orders", "--name", "../orders"), "cannot name a file"),
    ],
)
def test_a_model_or_a_name_that_cannot_apply_runs_nothing(samesum, arguments, cause):
    status, _, err = samesum("run", *arguments, "--quick")
    assert status == 2 and cause in err and not list(Path().iterdir())


def test_text_stays_text_in_every_table():
    rows = [{"label": "=a|b_c\n50% <i>", "value": -0.123456789, "samples": [1, 2]}]
    assert tables.markdown(rows).splitlines()[2] == r"| =a\|b\_c 50% \<i\> | -0.1235 |"
    assert r"=a\textbar{}b\_c 50\% \textless{}i\textgreater{} & -0.1235 \\" in tables.latex(rows)
    assert list(csv.reader(tables.comma_separated(rows).splitlines(True)))[1] == ["'=a|b_c\n50% <i>", "-0.123456789"]


@pytest.mark.parametrize("edited", ["mine.py", "my_rows.py", None])
def test_a_run_resumes_only_as_the_same_program(samesum, edited):
    Path("my_rows.py").write_text("import os\ndef row(n):\n    assert n == 0 or os.path.exists('go')\n    return {}\n")
    Path("mine.py").write_text(
        "from samesum.experiments import Experiment\n"
        "def row(context, case):\n    import my_rows\n    return my_rows.row(case['n'])\n"
        "EXPERIMENT = Experiment(name='mine', question='?', cases=lambda c: [{'n': 0}, {'n': 1}], row=row)\n"
    )
    with pytest.raises(AssertionError):
        samesum("run", "mine.py", "--quick")
    del sys.modules["my_rows"]
    Path("go").touch()
    if edited:
        Path(edited).write_text(Path(edited).read_text() + "SCALE = 2\n")
    status, _, err = samesum("run", "mine.py", "--quick")
    sys.modules.pop("my_rows", None)
    assert status == 2 and f"its code ({edited})" in err if edited else status == 0


TOOLS = ["stress", "fp8_perplexity", "slice_checkpoint", "record_hardware", "fit_links"]


@pytest.mark.parametrize("name", TOOLS)
def test_each_documented_module_is_a_command(name, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", [name, "--help"])
    with pytest.raises(SystemExit) as ended:
        runpy.run_path(find_spec(f"samesum.experiments.{name}").origin, run_name="__main__")
    assert ended.value.code == 0 and "Usage" in capsys.readouterr().out


def test_a_part_has_a_record_of_its_own(samesum):
    Path("mine.py").write_text(
        "from samesum.experiments import Experiment\n"
        "EXPERIMENT = Experiment(name='mine', question='?', cases=lambda c: [{'p': c.part}], "
        "row=lambda *_: {}, parts='ab')"
    )
    assert samesum("run", "mine.py", "--quick", "--part", "b").status == 0
    assert json.loads(Path("results/mine_b.json").read_text())["rows"] == [{"p": "b"}]
    assert "use one of kernels, fused, decode, fp8" in samesum("run", "speed", "--quick", "--part", "b").err
    assert "orders has no parts" in samesum("run", "orders", "--quick", "--part", "b").err
