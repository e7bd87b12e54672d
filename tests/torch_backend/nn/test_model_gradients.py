"""A whole model's gradients: JAX predicts them, and they do not depend on the TP size."""

from dataclasses import replace

import jax.numpy as jnp
import numpy as np
import pytest
import torch
from flax import nnx

from samesum import Passes
from samesum.core.model.checkpoint import Checkpoint
from samesum.core.model.tensors import HEAD
from samesum.families import AttentionSpec, BlockSpec, ExpertsSpec, LatentSpec, MlpSpec, ModelSpec
from samesum.jax_reference import Transformer
from samesum.jax_reference.model.parameters import weights_of
from samesum.testing import assert_same_bits
from samesum.torch_backend import PassBackend, nn
from samesum.torch_backend.arrays import to_torch
from samesum.torch_backend.nn.linear import Linear
from samesum.torch_backend.nn.vocabulary import Table
from samesum.torch_backend.nn.weights.shards import projection_names
from tests.specs import BIASED, GATED, GROUPED, POSITIONAL, SINKS, SPEC, WINDOWED
from tests.values import gaussian

# No two leaves share a KV head, and all leaves are alike.
EVEN = BlockSpec(
    attention=AttentionSpec(heads=16, kv_heads=8, head_size=64, qk_norm_eps=1e-6), mixer=MlpSpec(width=512)
)
# Its heads have DeepSeek's sizes, for which Hopper has kernels of its own.
V2_LITE_LATENT = LatentSpec(kv_rank=512, query_rank=None, rope_size=64, value_size=128)
V2_LITE_HEADS = replace(EVEN, attention=AttentionSpec(heads=8, kv_heads=1, head_size=192, latent=V2_LITE_LATENT))
SPECS = {
    "latent": ModelSpec(blocks=(V2_LITE_HEADS,), width=128, vocabulary=512, context=512),
    "dense": replace(SPEC, blocks=SPEC.blocks[:1]),
    "experts": replace(SPEC, blocks=(BIASED,), tied_head=False),
    "gemma": replace(SPEC, blocks=(WINDOWED,), norm_offset=1, logit_cap=0.5),
    "sigmoid": replace(SPEC, blocks=(GROUPED,)),
    "gated": replace(SPEC, blocks=(GATED,)),
    "positions": replace(SPEC, blocks=POSITIONAL),
    "sinks": replace(SPEC, blocks=(SINKS,)),
    "even": ModelSpec(blocks=(EVEN,), width=1024, vocabulary=512, context=512),
}
TEMPERATURE = 0.7


def data(name):
    """Sequences, and a weight for each of their logprobs. Some weights are zero, as a prompt's are."""
    lengths = {"even": [330, 1, 190, 2], "latent": [101, 1, 30]}.get(name, [40, 1, 9])
    random = np.random.default_rng(0)
    weights = gaussian(sum(lengths) - len(lengths), "float32")
    weights[:3] = 0
    return [random.integers(140, size=n).tolist() for n in lengths], weights


def predicted(name, arithmetic):
    (sequences, weights), model = data(name), Transformer(Checkpoint("small", SPECS[name]))

    def loss(model):
        return jnp.concatenate(model.logprobs(sequences, temperature=TEMPERATURE, arithmetic=arithmetic)) @ weights

    return {
        name: np.asarray(x) for name, x in weights_of(nnx.merge(nnx.graphdef(model), nnx.grad(loss)(model))).items()
    }


def own_part(whole, layer, path, kind):
    """What this rank holds of whole tensors."""
    if isinstance(layer, Linear):
        parts = [
            whole[f"{name}.{kind}"][part.rows]
            for name, part in zip(projection_names(layer, path), layer.projections, strict=True)
        ]
        return np.concatenate(parts)[:, layer.columns] if kind == "weight" else np.concatenate(parts)
    found = whole[f"{path}.{kind.removesuffix('_plus_offset')}"]
    return found[layer.rows] if isinstance(layer, Table) else found


def assert_gradients(model, expected):
    for path, layer in model.named_modules():
        for kind, parameter in layer.named_parameters(recurse=False):
            if kind == "e_score_correction_bias":  # it only chooses
                assert parameter.grad is None
            elif f"{path}.{kind}" != HEAD or not model.spec.tied_head:
                wanted = to_torch(own_part(expected, layer, path, kind))
                assert_same_bits(parameter.grad.to(wanted.dtype), wanted, what=f"{path}.{kind}")


@pytest.mark.parametrize(
    ("name", "sizes"),
    [
        ("dense", (1, 3, 8)),
        ("experts", (1, 5)),
        pytest.param("gemma", (1, 2), marks=pytest.mark.slow),
        pytest.param("sigmoid", (1, 4), marks=pytest.mark.slow),
        pytest.param("gated", (1, 3, 8), marks=pytest.mark.large),
        pytest.param("positions", (1, 8), marks=pytest.mark.large),
        pytest.param("sinks", (1, 8), marks=pytest.mark.large),
        pytest.param("latent", (1, 2), marks=pytest.mark.large),
        pytest.param("even", (1, 2), marks=pytest.mark.slow),
    ],
)
def test_gradients_have_jaxs_bits_at_any_tp_size(name, sizes, ranks, arithmetic):
    (sequences, weights), expected, spec = data(name), predicted(name, arithmetic), SPECS[name]
    assert all(x.any() for name, x in expected.items() if ".experts." not in name and "e_score" not in name)

    def job(group):
        nn.load_weights(model := nn.CausalLM(spec, layout=nn.Layout(group)), Checkpoint("small", spec))
        with group.channel.patiently():
            logprobs = torch.cat(model.logprobs(sequences, temperature=TEMPERATURE))
            logprobs.backward(to_torch(weights, group.device))
            with torch.no_grad():
                assert_same_bits(logprobs, torch.cat(model.logprobs(sequences, temperature=TEMPERATURE)))
        assert_gradients(model, expected)

    for size in sizes:
        ranks.run(job, world_size=size)


def gradients_of(group, spec, wrap=lambda model: model, **options):
    """Of a loss on the logits."""
    nn.load_weights(model := nn.CausalLM(spec, layout=nn.Layout(group, **options)), Checkpoint("small", spec))
    logits = model.lm_head(wrap(model)(torch.arange(5, 45), nn.Batch.of(model, [31, 9])))
    logits.backward(to_torch(gaussian((40, spec.vocabulary), "float32"))[:, model.lm_head.rows])
    return {name: x.grad for name, x in model.named_parameters()}


@pytest.mark.parametrize("backend", ["aot_eager", PassBackend(Passes(sp_min_token_num=1))], ids=["aot", "passes"])
def test_a_compiled_model_has_the_eager_gradients(backend, cpu_ranks):
    spec = SPECS["experts"]

    def job(group):
        torch._dynamo.reset()
        found = gradients_of(group, spec, lambda model: torch.compile(model, backend=backend, fullgraph=True))
        for name, x in gradients_of(group, spec).items():
            assert_same_bits(found[name], x, what=name)
        assert backend == "aot_eager" or backend.compiled[0].sites["sp"] == 3

    cpu_ranks.run(job, world_size=2)


@pytest.mark.parametrize("invariance", ["batch", "off"])
def test_the_other_modes_have_nearly_the_same_gradients(invariance, cpu_ranks):
    spec = SPECS["dense"]
    expected = gradients_of(None, spec, dtype="float32")
    found = cpu_ranks.run(lambda group: gradients_of(group, spec, dtype="float32", invariance=invariance), world_size=3)
    for name in (name for name in expected if "norm" in name):
        torch.testing.assert_close(found[2][name], expected[name], rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(
    ("model", "options", "part"),
    [
        ("tiny", {"quantization": "fp8-tensor"}, "scaled_linear in fp8-tensor"),
        ("tiny-moe", {"quantization": "fp8-tensor"}, "Experts in fp8-tensor"),
    ],
)
def test_what_has_no_backward_pass_is_named(model, options, part):
    with pytest.raises(NotImplementedError, match=f"samesum's {part} has no backward pass"):
        nn.CausalLM.from_pretrained(model, layers=1, **options).logprobs([[1, 2, 3]])[0].sum().backward()


def test_a_routers_computed_weight_gets_its_gradient_where_nothing_else_needs_one():
    experts = nn.Experts(64, ExpertsSpec(count=8, chosen=3, width=32))
    generator = torch.Generator().manual_seed(0)
    for parameter in experts.parameters():
        parameter.data.normal_(std=0.2, generator=generator)
    x = torch.randn(7, 64, generator=generator).bfloat16()
    experts(x).sum().backward()

    weight = experts.gate.weight
    source = weight.detach().requires_grad_()
    del experts.gate.weight
    experts.gate.weight = source.clone()
    experts(x).sum().backward()
    assert weight.grad.any()
    assert_same_bits(source.grad, weight.grad)


def test_expert_parallelism_is_refused_too(cpu_ranks):
    def job(group, spec=SPECS["experts"]):
        with pytest.raises(NotImplementedError, match="Experts with expert parallelism"):
            gradients_of(group, spec, enable_expert_parallel=True)

    cpu_ranks.run(job, world_size=2, replicas=2)


def test_the_passes_refuse_a_gradient_that_would_draw_its_dropout_again(cpu_ranks):
    def job(group):
        torch._dynamo.reset()
        noisy = torch.compile(lambda x: torch.nn.functional.dropout(group.all_reduce(x)), backend=PassBackend())
        with pytest.raises(NotImplementedError, match="dropout"):
            noisy(torch.ones(4, 8, requires_grad=True)).sum().backward()

    cpu_ranks.run(job, world_size=2)
