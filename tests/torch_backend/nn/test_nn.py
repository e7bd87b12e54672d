"""The public layers: a model that a user assembles from them has the engine's bits."""

import copy

import numpy as np
import pytest
import torch

from samesum import InputError, Passes, RankError, torch_backend
from samesum.core.model.checkpoint import open_checkpoint
from samesum.core.scheduling.requests import Request
from samesum.families import AttentionSpec, ExpertsSpec, MlpSpec
from samesum.testing import assert_same_bits
from samesum.torch_backend import PassBackend, launch, nn
from tests.checkpoints import EXPERTS, logprobs_in, random_model, save_fp8
from tests.serving import on_jax, on_torch

SEQUENCES = [tuple(range(3, 73)), (9,), (5, 4, 200)]
HEADS = AttentionSpec(heads=18, kv_heads=6, head_size=64)


class MyBlock(torch.nn.Module):
    """Its MLP is made of the parallel projections alone."""

    def __init__(self, layout):
        super().__init__()
        self.input_layernorm, self.post_attention_layernorm = (nn.RMSNorm(160, layout=layout) for _ in range(2))
        self.self_attn = nn.Attention(160, HEADS, layout=layout)
        both = nn.ColumnParallelLinear(160, 1104, joins=["gate_proj", "up_proj"], layout=layout)
        self.mlp = torch.nn.ModuleDict({"both": both, "down_proj": nn.RowParallelLinear(1104, 160, layout=layout)})

    def forward(self, x, residual, batch):
        x, residual = (self.input_layernorm(x), x) if residual is None else self.input_layernorm(x, residual)
        x, residual = self.post_attention_layernorm(self.self_attn(x, batch), residual)
        return self.mlp.down_proj(torch_backend.swiglu(self.mlp.both(x))), residual


class MyTiny(torch.nn.Module):
    def __init__(self, layout):
        super().__init__()
        layers = torch.nn.ModuleList(MyBlock(layout) for _ in range(2))
        ends = {"embed_tokens": nn.Embedding(1003, 160, layout=layout), "norm": nn.RMSNorm(160, layout=layout)}
        self.model, self.lm_head = torch.nn.ModuleDict({"layers": layers, **ends}), nn.Head(1003, 160, layout=layout)

    def forward(self, tokens, targets, batch):
        x, residual = self.model.embed_tokens(tokens), None
        for block in self.model.layers:
            x, residual = block(x, residual, batch)
        return self.lm_head.logprobs(self.model.norm(x, residual)[0], targets)


def scored(model, forward, sequences):
    inputs, targets = (
        torch.tensor([token for own in sequences for token in own[part]]) for part in (slice(-1), slice(1, None))
    )
    return forward(inputs, targets, nn.Batch.of(model, [len(own) - 1 for own in sequences]))


def engines(ranks, model="tiny", **options):
    results = on_torch(ranks, model, list(map(Request, SEQUENCES)), device=ranks.device, **options)
    return np.float32([logprob for result in results for logprob in result.logprobs])


@pytest.mark.parametrize(("tp", "scheme"), [(1, None), (3, None), (8, None), (2, "fp8-block")])
def test_a_users_model_has_the_engines_bits_at_any_tp_size(ranks, tp, scheme):
    def job(group):
        nn.load_weights(model := MyTiny(nn.Layout(group, quantization=scheme)), "tiny")
        return scored(model, model, SEQUENCES)

    expected = engines(ranks, quantization=scheme)
    for logprobs in ranks.run(job, world_size=tp):
        assert_same_bits(logprobs, expected)


@pytest.mark.parametrize("then", ["eager", "a compiler"])
def test_a_users_model_takes_the_passes_through_torch_compile(ranks, device, then):
    then = then if then == "eager" else {"cpu": "aot_eager", "cuda": "inductor"}[device]
    grad = then != "inductor"

    def job(group):
        torch._dynamo.reset()
        nn.load_weights(model := MyTiny(nn.Layout(group)), "tiny")
        backend = PassBackend(Passes(sp_min_token_num=32, fusion_max_token_num=31), then=then)
        compiled = torch.compile(model, backend=backend, fullgraph=True, dynamic=True)
        with torch.set_grad_enabled(grad), group.channel.patiently():
            parts = [scored(model, compiled, part) for part in (SEQUENCES, SEQUENCES[1:])[: 1 + (then == "eager")]]
        return parts, [graph.sites for graph in backend.compiled]

    expected = engines(ranks)
    for parts, sites in ranks.run(job, world_size=2):
        for logprobs in parts:
            assert_same_bits(logprobs, expected[-len(logprobs) :])
        assert sites == [{"sp": 5, "async-tp": 8}, {"fusion": 5}][: len(parts)]


@pytest.mark.parametrize(
    ("model", "options"), [("tiny-moe", {}), ("tiny", {"quantization": "fp8-token", "dtype": "float16"})]
)
def test_causal_lm_scores_as_the_engine_does(ranks, model, options):
    def job(group):
        return nn.CausalLM.from_pretrained(model, group=group, **options).logprobs(SEQUENCES)

    expected = engines(ranks, model, **options)
    for logprobs in ranks.run(job, world_size=3):
        assert list(map(len, logprobs)) == [69, 0, 2]
        assert_same_bits(torch.cat(logprobs), expected)


def test_causal_lm_needs_no_group_and_has_real_parameters(device):
    model = nn.CausalLM.from_pretrained("tiny", device=device, layers=1)
    assert all(isinstance(x, torch.nn.Parameter) and x.requires_grad for x in model.state_dict(keep_vars=True).values())
    [before] = model.logprobs(np.array(SEQUENCES[2:]))
    model.get_parameter("model.layers.0.self_attn.o_proj.weight").data.mul_(2)
    assert not torch.equal(model.logprobs(SEQUENCES[2:])[0], before)
    assert model.logprobs([]) == [] and model.logprobs([[7]])[0].shape == (0,)


def test_a_temperature_gives_the_same_bits_on_a_split_vocabulary(ranks):
    def job(group):
        model = nn.CausalLM.from_pretrained("tiny", group=group, layers=1)
        hidden = model(torch.tensor(SEQUENCES[2][:-1]), nn.Batch.of(model, [2]))
        return model.logprobs(SEQUENCES[2:], temperature=0.6)[0], hidden, model.lm_head.weight

    by_rank = ranks.run(job, world_size=3)
    hidden, head = by_rank[0][1].to(ranks.device), torch.cat([own for *_, own in by_rank]).to(ranks.device)
    assert_same_bits(by_rank[2][0], torch_backend.logprobs(hidden, head, SEQUENCES[2][1:], temperature=0.6))


def test_a_state_dict_loads_like_the_checkpoint_that_it_saves(cpu_ranks, tmp_path):
    theirs = random_model(**EXPERTS, mlp_only_layers=[1], attention_bias=True, tie_word_embeddings=True)
    theirs.save_pretrained(tmp_path)
    spec, weights = open_checkpoint(tmp_path).spec, dict(theirs.named_parameters())

    def job(group):
        nn.load_weights(model := nn.CausalLM(spec, layout=nn.Layout(group, dtype=torch.float32)), weights)
        return [x.logprobs(SEQUENCES[:1])[0] for x in (model, nn.CausalLM.from_pretrained(tmp_path, group=group))]

    for given, saved in cpu_ranks.run(job, world_size=2):
        assert_same_bits(given, saved)
        np.testing.assert_allclose(given.detach(), logprobs_in(theirs, SEQUENCES[0]), atol=1e-4)


def test_one_layer_loads_under_its_prefix_and_nothing_is_passed_over():
    mlp, prefix = nn.Mlp(160, MlpSpec(width=1104)), "model.layers.1.mlp"
    x = torch.ones(2, 3, 160, dtype=torch.bfloat16)
    assert mlp(x).isnan().all()
    nn.load_weights(mlp, "tiny", prefix=prefix)
    assert_same_bits(mlp(x), nn.CausalLM.from_pretrained("tiny").get_submodule(prefix)(x))
    with pytest.raises(InputError, match=r"tensor gate_proj\.weight is missing"):
        nn.load_weights(mlp, "tiny")
    with pytest.raises(InputError, match=r"has shape \[1104, 160\], but the module takes \[8, 160\]"):
        nn.load_weights(nn.Mlp(160, MlpSpec(width=8)), "tiny", prefix=prefix)
    theirs = torch.nn.Linear(4, 8)
    with pytest.warns(UserWarning, match="no use for these tensors, and they are left out: bias"):
        nn.load_weights(nn.ColumnParallelLinear(4, 8), theirs.state_dict())


def test_other_modules_load_whole_and_a_tie_must_hold():
    model = torch.nn.Sequential(nn.Embedding(9, 4), torch.nn.BatchNorm1d(4), nn.Head(9, 4))
    model[2].weight = model[0].weight
    weights = {name: torch.full_like(x, 3) for name, x in model.state_dict().items()}
    nn.load_weights(model, weights)
    assert all((x == 3).all() for x in model.state_dict().values())
    with pytest.raises(InputError, match=r"tensor 2\.weight differs from 0\.weight"):
        nn.load_weights(model, weights | {"2.weight": torch.zeros(9, 4)})


def test_an_fp8_checkpoint_needs_its_scheme(tmp_path):
    spec = open_checkpoint(save_fp8(tmp_path, "fp8, static")).spec
    with pytest.raises(InputError, match=r"use Layout\(quantization='fp8-tensor'\)"):
        nn.load_weights(nn.CausalLM(spec), tmp_path)
    [expected] = on_jax(tmp_path, [Request(SEQUENCES[2])])
    assert_same_bits(nn.CausalLM.from_pretrained(tmp_path).logprobs(SEQUENCES[2:])[0], np.float32(expected.logprobs))
    with pytest.raises(InputError, match="needs static scales"):
        nn.load_weights(
            nn.ColumnParallelLinear(4, 8, layout=nn.Layout(quantization="fp8-tensor")), torch.nn.Linear(4, 8)
        )


def test_ranks_with_different_tokens_are_named(cpu_ranks):
    def job(group):
        nn.CausalLM.from_pretrained("tiny", group=group, layers=1).logprobs([[5, 6 + (group.rank == 1), 7]])

    with pytest.raises(RankError, match="rank 1 is at the tokens, 2 with the checksum"):
        launch(job, 3)


@pytest.mark.parametrize("scheme", [None, "fp8-block"])
def test_a_copy_and_a_ranks_own_state_keep_the_bits_and_no_other_state_loads(cpu_ranks, scheme):
    def job(group):
        model = nn.CausalLM.from_pretrained("tiny-moe", group=group, layers=1, quantization=scheme)
        fresh = nn.CausalLM(model.spec, layout=model.layout)
        fresh.load_state_dict(model.state_dict())
        for other in (fresh, copy.deepcopy(model)):
            assert_same_bits(other.logprobs(SEQUENCES[2:])[0], model.logprobs(SEQUENCES[2:])[0])
        with pytest.raises(InputError, match="goes to load_state_dict"):
            nn.load_weights(fresh.blocks[0].self_attn, fresh.blocks[0].self_attn.state_dict())
        layer = nn.RowParallelLinear(256, 8, layout=model.layout)
        with pytest.raises(InputError, match="weight is not this rank's shard"):
            layer.load_state_dict(layer.state_dict() | {"shard": torch.tensor([1 - group.rank, 2])})
        with pytest.raises(InputError, match="weight is float32, not"):
            layer.load_state_dict(layer.state_dict() | {"weight": torch.ones(8, 128)}, assign=not scheme)

    cpu_ranks.run(job, world_size=2)


@pytest.mark.parametrize("scheme", [None, "fp8-token"])
def test_autocast_and_torchs_defaults_change_no_bit(ranks, scheme):
    def job(group):
        def score():
            return nn.CausalLM.from_pretrained("tiny-moe", group=group, layers=1, quantization=scheme).logprobs(
                SEQUENCES
            )[0]

        try:
            torch.set_default_dtype(torch.bfloat16)
            with torch.autocast(group.device.type, torch.float16), torch.device("meta"):
                changed = score()
        finally:
            torch.set_default_dtype(torch.float32)
        assert_same_bits(changed, score())

    ranks.run(job, world_size=2)


def test_a_users_module_inside_a_layer_is_cast():
    mlp = nn.Mlp(8, MlpSpec(width=8), layout=nn.Layout(quantization="fp8-token"))
    mlp.extra = torch.nn.Linear(8, 1)
    assert (mlp.to(torch.bfloat16).extra.weight.dtype, mlp.down_proj.scales.dtype) == (torch.bfloat16, torch.float32)


X = torch.ones(3, 160, dtype=torch.bfloat16)


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda: nn.RowParallelLinear(8, 8)(X), r"got bfloat16\[3, 160\] on cpu; give bfloat16\[..., 8\]"),
        (lambda: nn.RMSNorm(160)(X.float()), "got float32"),
        (lambda: nn.RMSNorm(160)(X, X[:2]), "the residual is"),
        (lambda: nn.Embedding(9, 4)(torch.tensor([9])), "hold 9, which is out of range"),
        (lambda: nn.Head(9, 160).logprobs(X, [0, -1, 2]), "hold -1"),
        (lambda: (layer := nn.Attention(160, HEADS))(X, nn.Batch.of(layer, [2])), "3 rows on cpu, but the batch has 2"),
        (lambda: nn.Attention(160, HEADS)(X, nn.Batch.of(nn.RMSNorm(1), [3])), "without this Attention"),
        (lambda: nn.Experts(160, ExpertsSpec(count=2, chosen=1, width=8))(X[None]), r"give bfloat16\[tokens, 160\]"),
        (lambda: nn.Mlp(160, 1104), r"give a samesum\.families\.MlpSpec"),
        (lambda: AttentionSpec(heads=1, kv_heads=1, head_size=8, rope=5e5), r"give a samesum\.families\.Rope"),
        (lambda: nn.RMSNorm(8).half(), "cannot be moved or cast"),
        (lambda: nn.Layout("tp"), "give a Group"),
        (lambda: nn.Layout(dtype=torch.float64), "dtype 'float64'"),
        (lambda: nn.CausalLM.from_pretrained("tiny", layers=1).logprobs([1, 2]), r"token_ids\[0\]"),
    ],
)
def test_bad_input_is_refused(call, cause):
    with pytest.raises(InputError, match=cause):
        call()
