import json

import pytest

from samesum.core.model.checkpoint import open_checkpoint
from samesum.core.serving.plan import make_plan
from samesum.core.settings import Settings
from samesum.torch_backend.model.transformer import Transformer
from tests.checkpoints import save_small


def test_the_70b_on_4_ranks(samesum):
    plan = json.loads(samesum("plan", "--model", "llama-3.3-70b", "--tp", 4, "--json").out)
    assert plan["ranks"][1]["heads"] == [16, 32] and plan["ranks"][1]["kv_bytes_per_token"] == 80 * 2 * 2 * 128 * 2
    assert [(row["last"], row["passes"]) for row in plan["token_ranges"]] == [
        (128, ["fusion"]),
        (2047, []),
        (8192, ["sp", "async-tp"]),
    ]
    assert plan["token_ranges"][1]["wire_bytes_at_last"] == 161 * 2047 * 8192 * 2 * 2 * 3 // 4
    assert plan["graphs"][3] == {"size": 8, "first": 5, "most_padded_rows": 3, "split": False}


def test_it_needs_no_weights(samesum, tmp_path):
    (save_small(tmp_path / "[red]") / "model.safetensors").unlink()
    status, out, _ = samesum("plan", "--model", "[red]", "--tp", 3, "--enforce-eager")
    assert status == 0 and out.startswith("[red], 2 layers") and "no graphs" in out


@pytest.mark.parametrize(
    ("model", "scheme", "options"),
    [("tiny", None, {"tp": 3}), ("tiny-moe", "fp8-token", {"tp": 2, "dp": 2, "enable_expert_parallel": True})],
)
def test_the_planned_weights_are_what_the_ranks_hold(cpu_ranks, model, scheme, options):
    checkpoint, settings = open_checkpoint(model, quantization=scheme), Settings(**options)
    held = cpu_ranks.run(
        lambda group: sum(x.nbytes for x in Transformer(checkpoint, settings, group).buffers()),
        world_size=settings.ranks,
        replicas=settings.dp,
    )
    assert [row["weight_bytes"] for row in make_plan(checkpoint.config, settings)["ranks"]] == held
