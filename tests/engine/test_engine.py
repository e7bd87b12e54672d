import numpy as np
import pytest
import torch
from safetensors.numpy import load_file

from samesum import Engine, InputError
from tests.checkpoints import EXPERTS, save_small

pytestmark = pytest.mark.usefixtures("borrowed_ranks")
PROMPTS = [[3, 4, 5, 6, 7], [200], [9] * 11, [1, 2]]
SAMPLED = {"max_tokens": 4, "temperature": 0.8, "top_p": 0.9, "seed": 5}
UP = "model.layers.0.mlp.experts.3.up_proj.weight"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save_small(tmp_path_factory.mktemp("model"), **EXPERTS)


@pytest.fixture(scope="module")
def engine(folder, device):
    """With a cache of two pages, so that requests wait, and steps that cut prompts."""
    splitting = {"enable_dbo": True, "dbo_decode_token_threshold": 2, "dbo_prefill_token_threshold": 4}
    small = {"kv_cache_tokens": 64, "max_num_batched_tokens": 8}
    with Engine(
        folder, device=device, tensor_parallel_size=2, dp=2, enable_expert_parallel=True, **splitting, **small
    ) as engine:
        yield engine


@pytest.fixture(scope="module")
def reference(folder, device):
    return Engine(folder, backend="jax", device=device)


def test_samples_are_those_of_jax_and_their_logprobs_those_of_score(engine, reference):
    generations = engine.generate(PROMPTS, **SAMPLED)
    assert generations == reference.generate(PROMPTS, **SAMPLED) != engine.generate(PROMPTS, max_tokens=4)
    scores = engine.score([each.prompt_token_ids + each.token_ids for each in generations])
    assert [score.logprobs[-4:] for score in scores] == [each.logprobs for each in generations]
    assert scores == reference.score([score.token_ids for score in scores])
    assert 0 < engine.stats.padded_share < 1 and engine.stats.graph_steps and engine.stats.split_steps


def test_a_sample_follows_its_seed_and_prompt_and_copies_differ(engine):
    first, copy, other = engine.generate([PROMPTS[0], PROMPTS[0], PROMPTS[3]], **SAMPLED)
    assert engine.generate([np.array(PROMPTS[3]), torch.tensor(PROMPTS[0])], **SAMPLED) == [other, first]
    assert first != copy
    again, reseeded = engine.generate([PROMPTS[0]] * 2, **SAMPLED | {"seed": [5, 6]})
    assert again == first != reseeded


@pytest.mark.parametrize("extreme", [{"temperature": 1e-300}, {"temperature": 1, "top_p": 1e-9}])
def test_the_limits_of_sampling_are_greedy(engine, extreme):
    [greedy] = engine.generate(PROMPTS[:1], max_tokens=3)
    assert engine.generate(PROMPTS[:1], max_tokens=3, **extreme) == [greedy]
    assert engine.score([PROMPTS[0] + greedy.token_ids])[0].best_token_ids[-3:] == greedy.token_ids


def test_graphs_replay_new_weights(engine, reference, folder):
    original, before = load_file(folder / "model.safetensors"), engine.generate(PROMPTS, max_tokens=2, seed=0)
    doubled = {name: torch.from_numpy(2 * x) for name, x in original.items()}
    engine.generate(PROMPTS, max_tokens=2)
    captures = engine.stats.captures
    for each in (engine, reference):
        each.load_weights(doubled)
    assert before != engine.score(PROMPTS) == reference.score(PROMPTS)
    assert before != engine.generate(PROMPTS, max_tokens=2) == reference.generate(PROMPTS, max_tokens=2)
    for each in (engine, reference):
        each.load_weights(original)
    assert engine.generate(PROMPTS, max_tokens=2) == before
    assert engine.stats.captures - captures <= 2  # scoring has a step of its own size on each replica


def test_a_graph_gives_y_then_2y_then_y(ranks, device, folder, tmp_path):
    from samesum.core.model.checkpoint import open_checkpoint
    from samesum.core.model.updates import updated
    from samesum.core.scheduling.steps import CacheSize, Chunk
    from samesum.core.settings.settings import Settings
    from samesum.torch_backend.runtime.runner import TorchRunner

    checkpoint = open_checkpoint(folder, quantization="fp8-block")

    def job(group):
        runner, outputs = TorchRunner(checkpoint, Settings(device=device), group, CacheSize(1, 64)), []
        for factor in (1, 2, 1):
            weights = {name: checkpoint.read(name, "float32") for name in ("model.norm.weight", UP)}
            weights["model.norm.weight"] *= factor
            runner.load_weights(updated(checkpoint, weights.items(), tmp_path))
            outputs.append(runner.step([Chunk(0, (5,), (6,), (0,))], keep_hidden=True).hidden.astype(np.float32))
        return outputs, runner.counts["captures"], runner.counts["graphs"]

    [((y, doubled, again), *counts)] = ranks.run(job, world_size=1)
    assert (doubled == 2 * y).all() and (again == y).all() and y.any()
    assert counts == [1, 3]


def test_a_state_dict_of_transformers_loads(tmp_path):
    import transformers

    config = transformers.AutoConfig.from_pretrained(save_small(tmp_path / "old", **EXPERTS, tie_word_embeddings=True))
    model = transformers.AutoModelForCausalLM.from_config(config)
    model.save_pretrained(tmp_path / "new")
    old, new = (Engine(tmp_path / name, backend="jax", device="cpu", dtype="bfloat16") for name in ("old", "new"))
    old.load_weights(model.state_dict())
    assert old.score(PROMPTS[:1]) == new.score(PROMPTS[:1])


def test_bad_input_is_refused_by_name_and_changes_nothing(engine):
    before, steps = engine.score(PROMPTS[:1]), engine.stats.steps
    for call, cause in (
        (lambda: engine.score([[1, 2], [1] * 66]), r"prompts\[1\]: it needs 65 tokens of the KV cache"),
        (lambda: engine.generate([[1]], max_tokens=200), "context length"),
        (lambda: engine.score([1, 2]), r"prompts\[0\] is 1; give a list of prompts"),
        (lambda: engine.generate([[1]], temperature=-1), "temperature"),
        (lambda: engine.generate([[1]], top_p=0), "top-p"),
        (lambda: engine.generate([[1]], seed=[1, 2]), "2 seeds for 1 prompts"),
        (lambda: engine.load_weights({"model.norm.weight": np.zeros(72), UP: np.zeros((2, 2))}), f"{UP} has shape"),
        (lambda: engine.load_weights({"norm": np.zeros(72)}), "has no tensor norm"),
        (lambda: Engine(tensor_paralel=2), "no option tensor_paralel"),
        (lambda: Engine(enable_expert_parallel=True), "needs a model with experts"),
        (lambda: Engine("tiny-moe", tp=4, dp=4, enable_expert_parallel=True), "at most 8 ranks"),
        (lambda: Engine(enable_dbo=True), "nothing to overlap"),
        (lambda: Engine(tp=2, dp=2, order="nccl-ring"), "--dp would change the bits"),
    ):
        with pytest.raises(InputError, match=cause):
            call()
    assert engine.stats.steps == steps
    assert engine.score(PROMPTS[:1]) == before and engine.score([]) == []
