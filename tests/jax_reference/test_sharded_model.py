"""The whole model on a mesh has the bits that it has without one."""

from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax.sharding import AxisType

from samesum import InputError
from samesum.core.model.checkpoint import Checkpoint
from samesum.core.numerics.compare import compare_bits
from samesum.families import AttentionSpec, BlockSpec, MlpSpec
from samesum.jax_reference import Transformer, float64_logits
from samesum.testing import assert_same_bits
from tests.specs import DELTA, DENSE, GATED, GROUPED, LATENT, POSITIONAL, SINKS, SPARSE, SPEC, TWO_LATENTS, WINDOWED
from tests.values import gaussian

# Every leaf of the vocabulary has a token, and neither 2, 3, 5 nor 7 divides the 13 rows.
SEQUENCES = [[5, 149, 5, 40, 0, 70], [9], [100, 120, 33, 64, 81, 135], [2, 3, 90, 2]]
EVEN = BlockSpec(attention=AttentionSpec(heads=16, kv_heads=4, head_size=4), mixer=MlpSpec(width=256))


def assert_same_tensors(actual, expected):
    assert actual.keys() == expected.keys()
    differences = {name: compare_bits(np.asarray(actual[name]), np.asarray(expected[name])) for name in expected}
    differing = {name: str(difference) for name, difference in differences.items() if difference.differing}
    assert not differing, differing


def mesh_of(axis_type=AxisType.Explicit, **sizes):
    return jax.make_mesh(tuple(sizes.values()), tuple(sizes), axis_types=(axis_type,) * len(sizes))


def model_of(*blocks, spec=SPEC, dtype="bfloat16", **options):
    return Transformer(Checkpoint("small", replace(spec, blocks=blocks)), dtype=dtype, **options)


@pytest.mark.parametrize("block", [SPARSE, TWO_LATENTS, DELTA], ids=["experts", "latent", "delta"])
def test_a_device_stores_its_share_of_each_matrix_that_has_leaves(block):
    whole = model_of(block).state_dict()
    model = model_of(block, mesh=mesh_of(dp=2, tp=4))
    model.load_weights({"model.embed_tokens.weight": whole["lm_head.weight"]})
    assert_same_tensors(model.state_dict(), whole)
    on_every_device = ("mlp.gate.", "q_a_proj", "kv_a_proj")
    for name, weight in model.state_dict().items():
        if weight.ndim > 1 and not any(part in name for part in on_every_device):
            assert [4 * shard.data.size for shard in weight.addressable_shards] == [weight.size] * 8, name


@pytest.mark.large
def test_masters_are_rounded_by_each_call():
    model = model_of(DENSE, param_dtype="float32")
    masters = {name: gaussian(weight.shape, "float32") for name, weight in model_of(DENSE).state_dict().items()}
    masters["lm_head.weight"] = masters["model.embed_tokens.weight"]
    model.load_weights(masters)
    assert_same_tensors(model.state_dict("masters"), masters)
    for weights in (masters, model.state_dict()):
        rounded = model_of(DENSE)
        rounded.load_weights(weights)
        assert_same_bits(model(SEQUENCES[0], arithmetic="exact"), rounded(SEQUENCES[0], arithmetic="exact"))


def test_bad_options_are_refused():
    refusals = {
        "give a jax.sharding.Mesh": lambda: model_of(DENSE, mesh=4),
        "name them 'tp' or 'dp'": lambda: model_of(DENSE, mesh=mesh_of(model=2)),
        "give mesh=": lambda: model_of(DENSE, sequence_parallel=True),
        "give the mesh one": lambda: model_of(DENSE, mesh=mesh_of(dp=2), sequence_parallel=True),
        "runs in full mode": lambda: model_of(DENSE, mesh=mesh_of(tp=2))([1, 2], invariance="batch"),
        "pack_tokens is 0": lambda: model_of(DENSE).logprobs(SEQUENCES, pack_tokens=0),
        "param_dtype": lambda: model_of(DENSE, param_dtype="float16"),
        "to train in FP8": lambda: model_of(DENSE, spec=replace(SPEC, quantization="fp8-token"), param_dtype="float32"),
        "without param_dtype": lambda: float64_logits(model_of(DENSE, param_dtype="float32"), [1, 2]),
        "part": lambda: model_of(DENSE).state_dict("masters"),
    }
    for message, call in refusals.items():
        with pytest.raises(InputError, match=message):
            call()


def gradients_and_logprobs(model, **options):
    @jax.jit
    def run(model, sequences):
        logprobs, pull_back = jax.vjp(lambda model: jnp.concatenate(model.logprobs(sequences, **options)), model)
        return pull_back(jnp.asarray(gaussian(len(logprobs), "float32"))), logprobs

    results = run(model, [np.array(tokens) for tokens in SEQUENCES])
    return {jax.tree_util.keystr(path): np.asarray(x) for path, x in jax.tree.leaves_with_path(results)}


MASTERS = {"param_dtype": "float32"}
EXACT = {"arithmetic": "exact"}
# For each case: the blocks, the model's options, the mesh's axes, whether it has SP, and the call's options.
CASES = {
    "even": ([EVEN] * 2, {"spec": replace(SPEC, vocabulary=256, tied_head=False)}, {"tp": 8}, False, {}),
    "delta": ([replace(GATED, attention=DELTA.attention)], MASTERS, {"tp": 3}, True, EXACT),
    "latent": ([replace(GROUPED, attention=LATENT.attention)], MASTERS, {"tp": 5}, True, EXACT),
    "two-latents": ([TWO_LATENTS], MASTERS, {"tp": 2}, True, {}),
    "sinks": ([SINKS], MASTERS, {"tp": 7}, False, {}),
    "gated": ([replace(WINDOWED, attention=GATED.attention)], {"dtype": "float16"}, {"tp": 6}, True, EXACT),
    "packs": (POSITIONAL[:1], MASTERS, {"dp": 2, "tp": 4}, True, {"pack_tokens": 7, **EXACT}),
    "replicas": ([EVEN], {}, {"dp": 8}, False, {"pack_tokens": 7, **EXACT}),
}


@pytest.mark.large
@pytest.mark.parametrize("case", CASES)
def test_logprobs_and_gradients_do_not_depend_on_the_mesh(case):
    blocks, options, axes, sequence_parallel, call = CASES[case]
    mesh = mesh_of(AxisType.Auto if axes.get("tp", 1) % 2 else AxisType.Explicit, **axes)
    sharded = model_of(*blocks, mesh=mesh, sequence_parallel=sequence_parallel, **options)
    ours = gradients_and_logprobs(sharded, **call)
    assert_same_tensors(ours, gradients_and_logprobs(model_of(*blocks, **options), **call))
    assert all(np.isfinite(x).all() for x in ours.values())
    assert sum(x.any() for x in ours.values()) > len(ours) / 2


@pytest.mark.large
@pytest.mark.parametrize(("quantization", "ranks"), [("fp8-block", 4), ("fp8-token", 3)])
def test_fp8_logits_do_not_depend_on_the_mesh(quantization, ranks):
    attention = replace(DENSE.attention, heads=18, kv_heads=6, head_size=64)
    block = replace(DENSE, attention=attention, mixer=replace(SPARSE.mixer, shared=MlpSpec(width=1104)))
    spec = replace(SPEC, quantization=quantization)
    sharded = model_of(block, spec=spec, mesh=mesh_of(tp=ranks), sequence_parallel=True)
    assert_same_bits(sharded(SEQUENCES[0]), model_of(block, spec=spec)(SEQUENCES[0]))


@pytest.mark.large
def test_a_sharded_model_runs_under_vmap_and_a_set_mesh():
    mesh = mesh_of(dp=2, tp=2)
    tokens = np.array([SEQUENCES[0], SEQUENCES[2], [1, 2, 150, 3, 4, 5]])
    with jax.set_mesh(mesh):
        model = model_of(DENSE, mesh=mesh)
        batched = nnx.jit(lambda model, rows: jax.vmap(lambda row: model.logprobs([row], **EXACT)[0])(rows))
        *inside, outside = np.asarray(batched(model, tokens))
    assert_same_bits(np.stack(inside), np.stack(model_of(DENSE).logprobs(tokens[:2], **EXACT)))
    assert np.isnan(outside).all()
