"""The experiment `rl_step` gives both trainers the same work. `test_built_in.py` runs it as a whole."""

import numpy as np
import pytest

from samesum import Engine
from samesum.experiments.benchmarks.whole_jobs import grpo, models
from samesum.experiments.benchmarks.whole_jobs.catalog import RL_JOBS

H100_BYTES = 81559 << 20
H200_BYTES = 143771 << 20


def test_a_step_with_other_counts_of_tokens_is_refused():
    clock = grpo.StepClock(grpo.Sizes(prompts=1, length=3, group=2, new_tokens=2))
    clock.end_rollouts([[1, 2], [3, 4]])
    clock.end_step(10)
    with pytest.raises(RuntimeError, match=r"2 answers of \[1, 2\] tokens"):
        clock.end_rollouts([[1, 2], [3]])
    with pytest.raises(RuntimeError, match="trained on 9 tokens"):
        clock.end_step(9)


@pytest.mark.slow
def test_the_prompts_have_their_length_and_the_models_samples_are_spread(tmp_path):
    folder = models.write_config(tmp_path, models.TINY)
    models.write_weights(folder, seed=0)
    models.write_tokenizer(folder)
    prompts = grpo.prompt_texts(folder, grpo.Sizes(prompts=2, length=5, group=2, new_tokens=1), seed=0)[0]
    with Engine(folder, device="cpu") as engine:
        scores = engine.score(prompts, entropy=True)
    assert [len(score.token_ids) for score in scores] == [5, 5]
    assert np.mean([score.entropies for score in scores]) > np.log(256) - 1  # Logits of deviation 1 take off about 1/2.


@pytest.mark.slow
@pytest.mark.parametrize("job", RL_JOBS)
@pytest.mark.parametrize("card_bytes", [H100_BYTES, H200_BYTES])
def test_on_a_gpu_trl_takes_one_update_for_all_rollouts_and_vllm_holds_their_keys(job, card_bytes, tmp_path):
    trl = pytest.importorskip("trl")
    from samesum.experiments.benchmarks.whole_jobs import grpo_trl

    sizes = grpo.Sizes.of(job, small=False)
    settings = grpo_trl.settings_of(models.spec_of("qwen3-1.7b"), sizes, card_bytes)
    config = trl.GRPOConfig(output_dir=str(tmp_path), use_cpu=True, **settings)
    assert config.use_vllm and not config.activation_checkpointing
    assert config.generation_batch_size == sizes.samples
    assert config.steps_per_generation == config.gradient_accumulation_steps
    key_bytes = (sizes.prompts * sizes.length + sizes.samples * sizes.new_tokens) * 28 * 2 * 8 * 128 * 2
    assert key_bytes + 8e9 < config.vllm_gpu_memory_utilization * card_bytes <= 0.3 * card_bytes
