import json
import subprocess
import sys

import pytest

from tests.commands import ENVIRONMENT

LINE = '{"token_ids": [1, 2], "logprobs": [-1.0]}\n'


def shell(script, folder):
    program = f'samesum() {{ {sys.executable} -m samesum "$@"; }}; set -o pipefail; {script}'
    return subprocess.run(["bash", "-c", program], cwd=folder, env=ENVIRONMENT, capture_output=True, text=True)


def test_diff_reads_pipes(tmp_path):
    (tmp_path / "a").write_text(LINE)
    (tmp_path / "b").write_text(LINE.replace("1.0", "1.5"))
    ended = shell("samesum diff <(cat a) <(cat b)", tmp_path)
    assert ended.returncode == 1 and "largest gap: 0.5" in ended.stdout


def test_prompts_from_a_pipe_are_added_to_a_log(tmp_path):
    (tmp_path / "log").write_text("earlier\n")
    flags = "--layers 1 --device cpu --prompts - --out /dev/stdout"
    assert shell(f"""echo '[{{"text": "ab"}}]' | samesum score {flags} >> log""", tmp_path).returncode == 0
    earlier, line = (tmp_path / "log").read_text().splitlines()
    assert (earlier, json.loads(line)["token_ids"]) == ("earlier", list(b"ab"))


@pytest.mark.parametrize(
    "command", ["diff a a >", "plan >", "score --prompt ab --layers 1 --device cpu --out"], ids=lambda text: text[:5]
)
def test_a_full_disk_is_a_short_error_and_no_mismatch(tmp_path, command):
    (tmp_path / "a").write_text(LINE)
    ended = shell(f"samesum {command} /dev/full", tmp_path)
    assert (ended.returncode, ended.stderr.count("\n")) == (2, 1) and "No space left" in ended.stderr


def test_a_reader_that_has_gone_is_no_mismatch(tmp_path):
    ended = shell("samesum plan | true", tmp_path)
    assert (ended.returncode, ended.stderr) == (141, "")
