"""Ordered collectives on a mesh axis, and a block that is written with them."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from jax.sharding import Mesh
from jax.sharding import PartitionSpec as P

from samesum import InputError, testing
from samesum import jax_reference as reference
from samesum.core.model.tensors import block_shapes
from samesum.families import AttentionSpec, BlockSpec, MlpSpec
from samesum.testing import assert_same_bits
from samesum.torch_backend import nn
from samesum.torch_backend.arrays import to_torch
from samesum.torch_backend.nn.causal_lm import Block
from tests.values import gaussian, telling_terms

TERMS = telling_terms((4, 6, 8), "bfloat16")
EXACT = {"arithmetic": "exact"}


def mesh_of(size):
    return Mesh(np.array(jax.devices()[:size]), ("tp",))


def on_devices(f, **options):
    def on_device(*arrays):
        return jax.tree.map(lambda y: y[None], f(*(x[0] for x in arrays)))

    return jax.jit(jax.shard_map(on_device, mesh=mesh_of(4), in_specs=P("tp"), out_specs=P("tp"), **options))


WAYS = {
    "shard_map": on_devices,
    "unchecked": partial(on_devices, check_vma=False),
    "vmap": lambda f: jax.jit(jax.vmap(f, axis_name="tp")),
}


@pytest.mark.parametrize("way", WAYS)
def test_the_sums_and_their_transposes_are_those_of_the_stacked_forms(way):
    order, run = {"order": "nccl-ring"}, WAYS[way]
    total, rows = reference.all_reduce(TERMS, **order), reference.reduce_scatter(TERMS, **order)
    summed, backward = jax.vjp(run(lambda x: reference.pvary(reference.psum(x, "tp", **order), "tp", **order)), TERMS)
    for results in (summed, *backward(jnp.asarray(TERMS))):
        assert_same_bits(results, np.stack([total] * 4))
    scattered, backward = jax.vjp(run(partial(reference.psum_scatter, axis_name="tp", **order)), TERMS)
    assert_same_bits(scattered, rows)
    assert_same_bits(backward(scattered)[0], np.stack([reference.all_gather(rows, rows=6)] * 4))
    gathered, backward = jax.vjp(run(partial(reference.pgather, axis_name="tp", rows=6, **order)), scattered)
    assert_same_bits(np.asarray(gathered)[3], reference.all_gather(rows, rows=6))
    assert_same_bits(backward(jnp.asarray(TERMS))[0], rows)


def test_the_fused_forms_are_those_of_the_stacked_forms():
    weight, options = gaussian((4, 8, 8), "bfloat16"), {"order": "rank-narrow", **EXACT}

    def fused(x, w):
        normed = reference.psum_norm(x, None, weight[0, 0], "tp", order="rank-narrow")
        return (
            reference.pgather_matmul(x, w, "tp", **options),
            reference.matmul_psum_scatter(x, w, "tp", **options),
            normed,
        )

    gathered, scattered, normed = on_devices(fused)(TERMS, weight)
    assert_same_bits(gathered, reference.all_gather_matmul(TERMS, weight, **options))
    assert_same_bits(scattered, reference.matmul_reduce_scatter(TERMS, weight, **options))
    for actual, expected in zip(normed, reference.all_reduce_norm(TERMS, None, weight[0, 0], **options), strict=True):
        assert_same_bits(np.asarray(actual)[2], expected)


def test_an_axis_that_is_not_there_is_named():
    with pytest.raises(InputError, match="there is no axis 'tp'"):
        reference.psum(TERMS, "tp")


SPEC = BlockSpec(attention=AttentionSpec(heads=16, kv_heads=8, head_size=16), mixer=MlpSpec(width=256))
WEIGHTS = {
    name: gaussian(shape, "bfloat16", seed, 0.2) for seed, (name, shape) in enumerate(block_shapes(SPEC, 32).items())
}
INPUTS = [gaussian((8, 32), "bfloat16", seed) for seed in (20, 21)]


def block(size, sp):
    options = {"head_size": 16, "lengths": (5, 3), "sequence_parallel": sp, **EXACT}
    return partial(reference.tensor_parallel_block, mesh=mesh_of(size), **options)


@pytest.mark.parametrize(("size", "sp"), [(2, True), (4, False)])
def test_the_block_has_the_bits_of_the_pytorch_path(size, sp):
    theirs = Block(32, SPEC, nn.Layout())
    nn.load_weights(theirs, WEIGHTS)
    with torch.no_grad():
        expected = theirs(*map(to_torch, INPUTS), nn.Batch.of(theirs, [5, 3]), None)
    jax.tree.map(assert_same_bits, jax.jit(block(size, sp))(*INPUTS, WEIGHTS), expected)


def test_the_blocks_gradients_have_the_same_bits_on_1_and_8_devices():
    def with_gradients(size, sp):
        results, backward = jax.vjp(block(size, sp), *INPUTS, WEIGHTS)
        return results, backward(tuple(map(jnp.asarray, INPUTS)))

    one, eight = (jax.jit(partial(with_gradients, *layout))() for layout in ((1, False), (8, True)))
    jax.tree.map(assert_same_bits, one, eight)
    assert all(np.isfinite(x).all() and x.any() for x in map(np.float32, jax.tree.leaves(one)))


def test_the_block_and_the_model_trace_on_explicit_axes():
    mesh, model = jax.make_mesh((2,), ("tp",)), reference.Transformer("tiny", layers=1)
    explicit = partial(block(2, True), mesh=mesh)
    x, tokens = jax.device_put((INPUTS[0], np.ones((2, 3), np.int32)), jax.NamedSharding(mesh, P("tp")))
    with jax.set_mesh(mesh):
        gradient = jax.eval_shape(jax.grad(lambda x: explicit(x, x, WEIGHTS)[0].sum()), x)
        assert jax.eval_shape(partial(model.logprobs, **EXACT), tokens)[1].shape == (2,)
    assert gradient.sharding.spec == P("tp", None)


def test_the_kit_takes_a_collective_for_shard_map():
    ring, options = partial(reference.psum, axis_name="tp", order="nccl-ring"), {"axis_name": "tp", "shapes": [64]}
    assert testing.reveal_order(ring, 4, **options).name == "nccl-ring"
    testing.check_all_reduce(ring, 4, "nccl-ring", dtypes=["bfloat16"], **options)
    with pytest.raises(AssertionError, match=r"bfloat16\[64\], probes, under shard_map: on rank 0"):
        testing.check_all_reduce(ring, 4, "rank", dtypes=["bfloat16"], **options)


def test_the_kit_starts_a_process_where_this_one_has_too_few_devices():
    def backwards(x):
        terms = jax.lax.all_gather(x, "i")
        return sum((terms[rank] for rank in reversed(range(8))), terms[8])

    assert testing.reveal_order(backwards, 9, axis_name="i", dtype="float32", shapes=[16]).name == "nccl-chain"
