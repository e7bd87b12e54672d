import json
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from samesum import ORDER_NAMES, InputError, Order
from samesum.core.numerics.orders import all_reduce_spans, reduce_scatter_sum
from samesum.experiments.tools.record_hardware import digest, nccl_term
from samesum.jax_reference import all_gather, all_reduce, reduce_scatter
from samesum.testing import assert_same_bits
from tests.values import A, B, probe, telling_terms


@pytest.mark.parametrize(
    ("order", "sum_a", "sum_b"),
    [
        ("rank", 260, 0),
        ("pairwise", 260, 1),
        ("pairwise-narrow", 258, 0),
        ("rank-narrow", 256, 0),
        ("nccl-chain", 260, 0),
        ("nccl-tree", 260, 0),
    ],
)
def test_the_probes_give_the_values_worked_out_by_hand(order, sum_a, sum_b):
    assert [float(all_reduce(probe(values, ()), order=order)) for values in (A, B)] == [sum_a, sum_b]


def test_in_the_other_orders_the_value_follows_the_place():
    assert all_reduce(probe(B, (4, 8)), order="two-stage")[:, 0].tolist() == [0, 2, 2, 2]
    assert reduce_scatter(probe(A, (4,)), order="nccl-ring")[:, 0].tolist() == [260, 260, 256, 256]


def in_numpy(tree, terms):
    return tree.evaluate(list(terms), lambda a, b: a.astype("f") + b.astype("f"), lambda x: x.astype(terms.dtype))


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
@pytest.mark.parametrize("ranks", range(1, 9))
def test_every_order_equals_numpy_following_its_tree(ranks, dtype):
    terms = telling_terms((ranks, ranks, 40), dtype)
    for order in map(Order, ORDER_NAMES):
        flat = terms.reshape(ranks, -1)
        spans = all_reduce_spans(order, ranks, flat.shape[1], terms.itemsize)
        expected = np.concatenate([in_numpy(tree, flat[:, start:stop]) for start, stop, tree in spans])
        assert_same_bits(all_reduce(terms, order=order), expected.reshape(ranks, 40), what=order.name)
        rows = [in_numpy(reduce_scatter_sum(order, ranks, flat[0].nbytes, r), terms[:, r]) for r in range(ranks)]
        assert_same_bits(all_gather(reduce_scatter(terms, order=order)), np.stack(rows), what=order.name)


def test_recordings_of_real_nccl_are_predicted_and_another_order_would_not_do():
    rows = json.loads((Path(__file__).parents[1] / "data/nccl.json").read_text())["rows"]
    assert len(rows) > 50
    for row in rows:
        terms = np.stack([nccl_term(rank, row["elements"], row["dtype"]) for rank in range(row["ranks"])])
        op = {"all_reduce": all_reduce, "reduce_scatter": reduce_scatter}[row["op"]]
        assert digest(np.ravel(op(terms, order=row["order"]))) == row["digest"], row
        if row["elements"] == 4099:
            assert digest(np.ravel(op(terms, order="rank"))) != row["digest"], row


def test_jax_arrays_work_and_the_callers_settings_stay():
    assert all_reduce(jnp.ones((3, 2), jnp.bfloat16)).tolist() == [3, 3]
    assert not jax.config.jax_enable_x64


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda: all_reduce(np.ones((2, 3))), "float64"),
        (lambda: all_reduce(np.ones((0, 3), "f")), r"\[0, 3\]"),
        (lambda: reduce_scatter(np.ones(3, "f")), "ranks, T"),
    ],
)
def test_bad_arrays_are_refused(call, cause):
    with pytest.raises(InputError, match=cause):
        call()
