import hashlib

import numpy as np
import pytest

from samesum import InputError, LoRA
from samesum.core.adapters.initial import initial_matrix
from samesum.core.model.checkpoint import open_checkpoint
from samesum.core.model.presets import preset
from samesum.core.model.tensors import EMBEDDING
from samesum.core.numerics.constants import fp32
from samesum.core.training.learner import first_values
from samesum.core.training.trainable import Trainable

DENSE = preset("tiny", 2)
SPARSE = preset("tiny-moe", 1)
LATENT = preset("deepseek-r1", 1)
Q = "model.layers.0.self_attn.q_proj"


def kinds(adapted):
    return {name.rpartition(".")[2] for name in adapted}


def test_all_linear_takes_every_matrix_of_the_blocks_but_the_absorbed_one():
    attention_and_mlp = {"q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"}
    assert kinds(LoRA().resolve(DENSE)) == attention_and_mlp
    assert kinds(LoRA().resolve(SPARSE)) == attention_and_mlp | {"gate"}
    assert len(LoRA().resolve(SPARSE)) == 4 + 1 + 3 * 19
    assert "kv_b_proj" not in kinds(LoRA().resolve(LATENT))


def test_a_list_matches_the_ends_of_names_and_a_string_whole_names():
    assert kinds(LoRA(target_modules=["gate", "self_attn.v_proj"]).resolve(SPARSE)) == {"gate", "v_proj"}
    assert list(LoRA(target_modules=r".*\.0\..*q_proj").resolve(DENSE)) == [Q]


def test_the_first_pattern_that_matches_gives_the_rank_and_the_alpha():
    lora = LoRA(r=6, alpha=7, rank_pattern={"0.self_attn.q_proj": 3, "q_proj": 5}, alpha_pattern={"[kq]_proj": 2})
    adapted = lora.resolve(DENSE)
    assert adapted[Q] == (3, fp32(2 / 3))
    assert adapted["model.layers.1.self_attn.q_proj"] == (5, fp32(2 / 5))
    assert adapted["model.layers.1.mlp.up_proj"] == (6, fp32(7 / 6))
    assert LoRA(r=6, alpha=7, use_rslora=True).resolve(DENSE)[Q].scale == fp32(7 / 6**0.5)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"r": 0}, "rank r is 0"),
        ({"alpha": float("nan")}, "alpha is nan"),
        ({"alpha": 1e300}, "float32 cannot hold"),
        ({"target_modules": []}, "target_modules is"),
        ({"target_modules": "q_proj"}, "give a list of some of q_a_proj"),
        ({"target_modules": "("}, "no regular expression"),
        ({"target_modules": ["o_proj", "qproj"]}, "'qproj' matches nothing"),
        ({"target_modules": ["kv_b_proj"]}, "adapter on kv_b_proj"),
        ({"target_modules": ["lm_head"]}, "embedding or the head"),
        ({"rank_pattern": {"experts": 2}}, "'experts' matches the end of no target"),
        ({"rank_pattern": {"o_proj": 1.5}}, "whole number"),
    ],
)
def test_bad_settings_are_refused(fields, message):
    with pytest.raises(InputError, match=message):
        LoRA(**fields).resolve(LATENT)


def test_a_is_uniform_as_in_peft_and_its_bits_are_pinned():
    a = initial_matrix(0, f"{Q}.lora_A.weight", (16, 400))
    assert 0.0499 < np.abs(a).max() <= 0.05
    assert a.std() == pytest.approx(0.05 / 3**0.5, rel=0.03)
    assert hashlib.sha256(a.tobytes()).hexdigest()[:16] == "1b76d05c1727e26f"
    assert not np.array_equal(a, initial_matrix(1, f"{Q}.lora_A.weight", (16, 400)))


def test_a_learner_reads_any_slice_of_a_new_adapter_from_its_masters():
    checkpoint = open_checkpoint("tiny", layers=1)
    trainable = Trainable.of(checkpoint.spec, lora=LoRA(r=3, target_modules=["q_proj"]))
    masters = trainable.with_new_adapter(checkpoint, seed=5)
    a, b, _ = trainable.read_adapter(masters)[Q]
    assert list(trainable.shapes(checkpoint.spec).values()) == [a.shape, b.shape]
    assert a.all() and not b.any()
    columns = first_values(masters, f"{Q}.lora_A.weight", "bfloat16", slice(None), slice(5, 9))
    assert np.array_equal(columns, a[:, 5:9])
    assert trainable.trains(f"{Q}.lora_B.weight") and not trainable.trains(f"{Q}.weight")


def test_frozen_patterns_select_tensors_and_must_leave_some():
    trainable = Trainable.of(DENSE, frozen=["*embed_tokens*", "*.0.self_attn.q_proj.*"])
    assert trainable.frozen == {EMBEDDING, f"{Q}.weight"}
    assert EMBEDDING not in trainable.shapes(DENSE)
    for fields, message in [
        ({"frozen": ["embed_tokens"]}, "matches no tensor"),
        ({"frozen": ["*"]}, "nothing is left"),
        ({"frozen": ["*norm*"], "lora": LoRA()}, "already freezes"),
    ]:
        with pytest.raises(InputError, match=message):
            Trainable.of(DENSE, **fields)
