"""The sharded references against plain tensor parallelism."""

import subprocess
import sys
import textwrap
from functools import partial

import numpy as np
import pytest

from samesum import InputError
from samesum import jax_reference as ref
from samesum.core.numerics.compare import compare_bits
from samesum.testing import assert_same_bits
from tests.commands import ENVIRONMENT
from tests.values import B, gaussian

X, WEIGHT = gaussian((8, 48), "bfloat16"), gaussian(48, "bfloat16", 1)
GATE, UP, DOWN = (gaussian(shape, "bfloat16", i, 0.2) for i, shape in enumerate([(48, 256), (48, 256), (256, 48)]))


def shards(ranks):
    gate_up = np.concatenate([np.stack(np.split(w, ranks, axis=1)) for w in (GATE, UP)], axis=2)
    return gate_up, DOWN.reshape(ranks, -1, 48)


def plain(ranks, order, leaves=1, arithmetic="hopper"):
    normed, linear = ref.norm(X, WEIGHT), partial(ref.linear, arithmetic=arithmetic)
    partials = [
        linear(ref.swiglu(linear(normed, gate_up.T)), down.T, leaves=leaves)
        for gate_up, down in zip(*shards(ranks), strict=True)
    ]
    return ref.add_norm(ref.all_reduce(np.stack(partials), order=order), X, WEIGHT)[1]


def split(ranks, **options):
    return np.concatenate(ref.sequence_parallel_block(X.reshape(ranks, -1, 48), WEIGHT, *shards(ranks), **options))


def test_sp_has_the_bits_of_plain_tp_in_rank_order_and_of_one_rank_in_full_mode():
    assert_same_bits(split(4), plain(4, "rank"))
    whole = plain(1, "rank", leaves=8, arithmetic="exact")
    for ranks in (2, 8):
        assert_same_bits(split(ranks, order="pairwise-narrow", leaves=8 // ranks, arithmetic="exact"), whole)


def test_the_variants_of_other_systems_change_the_bits():
    ring, accumulated = (split(4, order="nccl-ring", accumulate=flag) for flag in (False, True))
    assert compare_bits(ring, np.asarray(plain(4, "rank"))).differing
    assert compare_bits(ring, accumulated).differing


def test_accumulating_round_a_ring_rounds_once_a_hop():
    """Owner 1 gets 1 from rank 0 and has 257 itself. Rounded first that is 256, and 256 + 1 rounds to 256 again."""
    a, b = np.ones((2, 2, 2), "bfloat16"), np.array([[[1], [0]], [[256], [1]]], "bfloat16")
    assert ref.matmul_reduce_scatter(a, b, order="nccl-ring").ravel().tolist() == [256, 256]
    assert ref.matmul_reduce_scatter(a, b, order="nccl-ring", accumulate=True).ravel().tolist() == [256, 258]


def test_gathering_along_k_starts_at_the_ranks_own_shard():
    a, b = np.array([256, 1, 1, 1], "bfloat16").reshape(4, 1, 1), np.ones((4, 4, 1), "bfloat16")
    assert ref.all_gather_matmul(a, b, order="two-stage-narrow", dim=-1).ravel().tolist() == [256, 260, 260, 256]


def test_the_rows_owner_shows_only_in_an_order_that_follows_it():
    terms, ones = np.broadcast_to(np.array(B, "bfloat16")[:, None, None], (4, 8, 1)), np.ones(1, "bfloat16")
    assert ref.all_reduce_norm(terms, None, ones)[1].ravel().tolist() == [0] * 8
    assert ref.all_reduce_norm(terms, None, ones, order="two-stage")[1].ravel().tolist() == [0, 0] + [2] * 6


def test_the_layouts_are_those_of_shard_map_on_simulated_devices():
    """With small whole numbers, so that no order matters."""
    program = """
        import jax, numpy as np
        from jax import lax
        from samesum import jax_reference as ref
        jax.config.update("jax_num_cpu_devices", 4)
        mesh, spec = jax.sharding.Mesh(np.array(jax.devices()), "r"), jax.sharding.PartitionSpec("r")
        def on_devices(fn, *arrays):
            on_each = lambda *x: fn(*(y[0] for y in x))[None]
            return jax.shard_map(on_each, mesh=mesh, in_specs=spec, out_specs=spec)(*arrays)
        a, b = (np.random.default_rng(0).integers(-3, 4, shape).astype("f") for shape in [(4, 8, 12, 5), (4, 5, 6)])
        for dim in (0, 1):
            gathered = on_devices(lambda x, w: lax.all_gather(x, "r", axis=dim, tiled=True) @ w, a, b)
            np.testing.assert_array_equal(ref.all_gather_matmul(a, b, dim=dim), gathered)
            scattered = on_devices(lambda x, w: lax.psum_scatter(x @ w, "r", scatter_dimension=dim, tiled=True), a, b)
            np.testing.assert_array_equal(ref.matmul_reduce_scatter(a, b, dim=dim), scattered)
        total = on_devices(lambda x: lax.psum(x, "r"), a)
        np.testing.assert_array_equal(ref.all_reduce_norm(a, a[0], b[0, :, 0])[1], np.asarray(total)[3] + a[0])
    """
    subprocess.run([sys.executable, "-c", textwrap.dedent(program)], env=ENVIRONMENT, check=True)


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda a: ref.all_gather_matmul(a, a[:1]), "give b as"),
        (lambda a: ref.all_gather_matmul(a, a[:, :2]), "the weight is"),
        (lambda a: ref.all_gather_matmul(a, a, rows=7), "7 rows"),
        (lambda a: ref.matmul_reduce_scatter(a, a, dim=1), "dimension 1"),
        (lambda a: ref.matmul_reduce_scatter(a, a, leaves=3), "leaves is 3"),
        (lambda a: ref.all_reduce_norm(a, a[0, :1], a[0, 0]), "the residual"),
    ],
)
def test_bad_arguments_are_refused(call, cause):
    with pytest.raises(InputError, match=cause):
        call(np.ones((2, 3, 3), "f"))
