import json
import random

import numpy as np
import pytest
import torch

from samesum import ORDER_NAMES, InputError, Order, jax_reference, testing
from samesum.core.numerics import trees
from samesum.core.numerics.orders import all_reduce_spans
from samesum.core.numerics.trees import Sum
from samesum.testing.probes import probes
from samesum.torch_backend.arrays import to_torch
from samesum.torch_backend.comm.distributed import add_in_order
from tests.values import telling_terms


def random_tree(ranks, generator):
    level = list(range(ranks))
    while len(level) > 1:
        generator.shuffle(level)
        level.append((level.pop(), level.pop()))
    return level[0]


def assert_predicts(ranks, fn, order, world_size, elements):
    x = telling_terms((world_size, elements), "bfloat16", seed=7)
    for result in ranks.run(lambda group: fn(to_torch(x[group.rank]).clone(), group), world_size=world_size):
        testing.assert_same_bits(result, jax_reference.all_reduce(x, order=order))


@pytest.mark.parametrize("name", ORDER_NAMES)
def test_every_known_order_is_named(cpu_ranks, name):
    """6 ranks tell all of them apart, and by-size changes its kernel at 256 KiB there."""
    shapes = [1030, 1 << 17] if name == "by-size" else [64, 200]
    order = testing.reveal_order(lambda x, group: group.all_reduce(x, order=name), 6, shapes=shapes, ranks=cpu_ranks)
    assert order.name == str(order) == name
    assert order.depends_on_position == order.depends_on_size == (not Order(name).is_uniform)


def test_where_orders_coincide_the_first_is_named(cpu_ranks):
    fn = lambda x, group: group.all_reduce(x, order="pairwise-narrow")  # noqa: E731
    assert testing.reveal_order(fn, 3, shapes=[9], ranks=cpu_ranks).name == "pairwise-narrow"
    assert testing.reveal_order(fn, 3, shapes=[9], ranks=cpu_ranks, dtype=torch.float32).name == "rank"


@pytest.mark.parametrize("world_size", range(3, 9))
def test_a_random_tree_is_recovered_and_predicts_fresh_data(cpu_ranks, world_size):
    how = Sum(random_tree(world_size, random.Random(world_size)), narrow=world_size % 2 == 0)
    fn = lambda x, group: add_in_order(group.all_gather(x[None]), how)  # noqa: E731
    order = testing.reveal_order(fn, world_size, shapes=[40], dtype="float16", ranks=cpu_ranks)
    assert order.sums == [Sum(trees.canonical(how.tree), how.narrow)] and order.is_uniform
    assert_predicts(cpu_ranks, fn, order, world_size, 333)
    assert_predicts(cpu_ranks, lambda x, group: group.all_reduce(x, order=order), order, world_size, 333)


def test_gloos_order_has_no_name_and_predicts_the_sizes_that_were_seen(cpu_ranks):
    def gloo(x, group):
        torch.distributed.all_reduce(x, group=group.process_group)
        return x

    order = testing.reveal_order(gloo, 4, shapes=[(3, 100), 1000], ranks=cpu_ranks)
    assert order.name is None and order.depends_on_position
    assert_predicts(cpu_ranks, gloo, order, 4, 1000)
    with pytest.raises(InputError, match="not observed on 999 elements"):
        all_reduce_spans(order, 4, 999, 2)


def test_the_probes_tell_any_two_orders_apart():
    generator, columns = random.Random(0), list(probes(6, "bfloat16").astype(np.float32))
    sums = {Sum(trees.canonical(random_tree(6, generator)), narrow) for _ in range(400) for narrow in (False, True)}
    results = {how.evaluate(columns, np.add, lambda x: x.astype("bfloat16").astype("f")).tobytes() for how in sums}
    assert len(results) == len(sums) > 500


def test_the_command_prints_a_users_tree_or_says_that_there_is_none(samesum, tmp_path):
    (tmp_path / "my_sums.py").write_text(
        "def backwards(x, group):\n    return group.all_reduce(x, order='nccl-chain')\n"
        "def exact(x, group):\n    return group.all_gather(x[None]).double().sum(0).to(x.dtype)\n"
    )
    status, out, _ = samesum("reveal", "my_sums:backwards", "--world-size", 3, "--elements", 20, "--json")
    record = json.loads(out)
    assert (status, record["provenance"]["order"]) == (0, "nccl-chain")
    assert record["rows"] == [{"elements": 20, "spans": [[0, 20, "(0 + (1 + 2))", True]]}]
    status, _, err = samesum("reveal", "my_sums:exact", "--world-size", 3, "--elements", 20)
    assert status == 1 and "no tree of two-term additions" in err
    assert samesum("reveal", "my_sums:missing").status == samesum("reveal", "mpi").status == 2
