"""Other people's clients: lm-eval, and an environment of `verifiers`."""

import json
import os
import string
import subprocess
import sys
from pathlib import Path

import pytest

from tests.servers import NAME, server_in_thread

VERIFIERS = "verifiers==0.4.0"


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:lm-eval runs the base model")
def test_lm_evals_local_completions_equals_our_own_model(server, engine, folder):
    from lm_eval.api.instance import Instance
    from lm_eval.models.openai_completions import LocalCompletionsAPI

    from samesum.integrations.lm_eval import SamesumLM

    url = f"{server.url}/v1/completions"
    remote = LocalCompletionsAPI(
        base_url=url, model=NAME, tokenizer=str(folder), tokenizer_backend="huggingface", batch_size=2, max_length=1024
    )
    local = SamesumLM(engine)
    continued = zip(string.ascii_letters, engine.generate(list(string.ascii_letters), max_tokens=1), strict=True)
    greedy_letter = next((context, new.text) for context, new in continued if new.text.isascii() and new.text.isalnum())
    arguments_by_kind = {
        "loglikelihood": [("the cat", " sat on the mat"), ("", "a"), ("né", "e"), greedy_letter],
        "loglikelihood_rolling": [("the market is loud with gulls",)],
        "generate_until": [(context, {"until": ["\n", "e"], "max_gen_toks": 8}) for context in ("the cat", "by six")],
    }
    for kind, all_arguments in arguments_by_kind.items():
        requests = [Instance(kind, {}, arguments, index) for index, arguments in enumerate(all_arguments)]
        answers = getattr(remote, kind)(requests)
        assert answers == getattr(local, kind)(requests)
        if kind == "loglikelihood":
            assert {is_greedy for _, is_greedy in answers} == {False, True}


@pytest.fixture
def verifiers_bin(tmp_path):
    """Return the `bin` of a venv with `verifiers`, which pins its own `openai`. SAMESUM_VERIFIERS_VENV may name one."""
    if existing := os.environ.get("SAMESUM_VERIFIERS_VENV"):
        return Path(existing, "bin")
    subprocess.run([sys.executable, "-m", "venv", tmp_path / "venv"], check=True)
    subprocess.run([tmp_path / "venv/bin/pip", "install", "-q", VERIFIERS, "uv"], check=True)
    return tmp_path / "venv/bin"


@pytest.mark.large
def test_an_environment_of_verifiers_calls_its_tool_and_gets_its_reward(
    scripted_folder, verifiers_bin, borrowed_ranks, tmp_path
):
    variables = {"PATH": f"{verifiers_bin}:{os.environ['PATH']}", "PYTHONPATH": str(Path(__file__).parent)}
    variables |= {"SERVER_KEY": "secret", "HF_HUB_OFFLINE": "1"}
    program = "import sys, sums_environment; sums_environment.main(*sys.argv[1:])"
    with server_in_thread(scripted_folder, api_keys=("secret",)) as server:
        command = [verifiers_bin / "python", "-c", program, f"{server.url}/v1", NAME]
        output = subprocess.check_output(command, env=os.environ | variables, cwd=tmp_path, timeout=600)
    assert json.loads(output.splitlines()[-1]) == {"errors": [], "turns": 2, "tool_replies": ["5"], "reward": 1.0}
