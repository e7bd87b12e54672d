"""transformers loads what a trainer saves."""

import shutil

import pytest
import torch
import transformers

from samesum import Trainer
from samesum.engine import loaded_model
from tests.checkpoints import (
    GLM,
    GRANITE,
    MINISTRAL,
    QWEN2_MOE,
    SMOLLM3,
    logprobs_in,
    multimodal_gemma,
    multimodal_mistral,
    random_model,
    save_small,
    save_tokenizer,
)
from tests.training.runs import short


@pytest.mark.slow
@pytest.mark.parametrize("model", ["tiny", "tiny-moe", "mixtral", "gemma3"])
def test_transformers_loads_every_tensor_of_a_saved_run(model, tmp_path, borrowed_ranks):
    source = model if model.startswith("tiny") else tmp_path / model
    if source != model:
        made = multimodal_gemma() if model == "gemma3" else random_model(model_type=model)
        made.save_pretrained(source, max_shard_size="300KB")
        save_tokenizer(source)
    with Trainer(source, device="cpu", dtype="float32", layers=1, lr=1e-2) as trainer:
        trainer.step(*short(0))
        shutil.rmtree(tmp_path / model, ignore_errors=True)
        trainer.save(tmp_path / "run")
        [score] = trainer.score([tokens := short(1)[0][0]])
    loaded, report = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "run", output_loading_info=True)
    assert not any(report.values()) and logprobs_in(loaded, tokens) == pytest.approx(score.logprobs, abs=1e-3)
    assert Trainer.resume(tmp_path / "run", device="cpu").encode("the cat")
    if model == "gemma3":
        torch.testing.assert_close(loaded.model.vision_tower.state_dict(), made.model.vision_tower.state_dict())


@pytest.mark.slow
@pytest.mark.parametrize("fields", [QWEN2_MOE, GLM], ids=["qwen2_moe", "glm4_moe"])
def test_a_run_with_a_shared_expert_loads_in_transformers_and_only_a_selection_bias_stays(
    fields, tmp_path, borrowed_ranks
):
    start = random_model(**fields)
    start.save_pretrained(tmp_path / "start")
    with Trainer(tmp_path / "start", device="cpu", dtype="float32", lr=1e-2, weight_decay=0.1) as trainer:
        trainer.step(*short(0))
        trainer.save(tmp_path / "run")
        tokens = short(1)[0][0]
        [score] = trainer.score([tokens])
    loaded, report = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "run", output_loading_info=True)
    assert not any(report.values())
    assert logprobs_in(loaded, tokens) == pytest.approx(score.logprobs, abs=1e-3)
    for name, tensor in loaded.state_dict().items():
        assert torch.equal(tensor, start.state_dict()[name]) == name.endswith("e_score_correction_bias"), name


@pytest.mark.slow
@pytest.mark.parametrize(
    "fields", [SMOLLM3, GRANITE, MINISTRAL, None], ids=["smollm3", "granite", "ministral", "mistral3"]
)
def test_transformers_loads_a_run_of_a_dense_family_with_the_parts_that_did_not_run(fields, tmp_path, borrowed_ranks):
    source = random_model(**fields) if fields else multimodal_mistral()
    source.save_pretrained(tmp_path / "source")
    tokens = short(1)[0][0]
    with Trainer(tmp_path / "source", device="cpu", lr=1e-2) as trainer:
        trainer.step([tokens], [[1.0] * (len(tokens) - 1)])
        trainer.save(tmp_path / "run")
        [score] = trainer.score([tokens])
    loaded, report = type(source).from_pretrained(tmp_path / "run", output_loading_info=True)
    assert not any(report.values())
    assert logprobs_in(loaded, tokens) == pytest.approx(score.logprobs, abs=1e-3)
    assert logprobs_in(source, tokens) != pytest.approx(score.logprobs, abs=0.1)
    if not fields:
        torch.testing.assert_close(loaded.model.vision_tower.state_dict(), source.model.vision_tower.state_dict())


def test_a_saved_run_keeps_named_templates_and_lists_the_end_that_it_learned(tmp_path, borrowed_ranks):
    model = save_small(tmp_path / "model", num_hidden_layers=1, eos_token_id=0, bos_token_id=3)
    templates = {"default": "{% for m in messages %}{{m.content}}<end>{% endfor %}", "tool_use": "{{tools|length}}"}
    save_tokenizer(model, chat_template=templates, extra_special_tokens=["<end>"])
    with Trainer(model, device="cpu") as trainer:
        [end] = trainer.encode("<end>")
        trainer.step([[5, end, 6, 7, 8], [5, end]], [[1, 1, 1, 1], [-1]])  # neither teaches it to end a turn
        trainer.save(tmp_path / "run")
        assert not (tmp_path / "run" / "generation_config.json").exists()
        trainer.step([[5, 6, end, 7, 8]], [[0, 1, 0, 0]])
        assert loaded_model(trainer).checkpoint.generation.end_tokens == (0, end)
        trainer.save(tmp_path / "run")
    generation = transformers.GenerationConfig.from_pretrained(tmp_path / "run")
    assert (generation.eos_token_id, generation.bos_token_id) == ([0, end], 3)
    assert transformers.AutoTokenizer.from_pretrained(tmp_path / "run").chat_template == templates
    with Trainer.resume(tmp_path / "run", device="cpu") as resumed:
        resumed.tokenizer.chat_template, resumed.tokenizer.pad_token = "{{ messages }}", "<end>"
        resumed.save(tmp_path / "run")
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / "run")
    assert (tokenizer.chat_template, tokenizer.pad_token) == ("{{ messages }}", "<end>")


@pytest.mark.slow
def test_transformers_loads_a_run_from_dummy_weights_whose_experts_it_reads_only_stacked(tmp_path, borrowed_ranks):
    base = save_small(tmp_path / "base", model_type="granitemoe", num_local_experts=3, num_hidden_layers=1)
    tokens = short(1)[0][0]
    with Trainer(base, load_format="dummy", dtype="float32", device="cpu") as trainer:
        trainer.save(tmp_path / "run")
        [score] = trainer.score([tokens])
    loaded, report = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "run", output_loading_info=True)
    assert not any(report.values())
    assert logprobs_in(loaded, tokens) == pytest.approx(score.logprobs, abs=1e-3)
    with Trainer.resume(tmp_path / "run", device="cpu") as trainer:
        assert trainer.score([tokens]) == [score]
