"""What only the kernels on symmetric memory can get wrong: epochs, graphs, streams and offsets."""

import random
from functools import partial

import pytest
import torch
from torch.distributed import PrefixStore

from samesum import jax_reference
from samesum.core.settings.protocols import Tuning
from samesum.testing import assert_same_bits
from samesum.torch_backend import Group, add_norm, linear, ops
from samesum.torch_backend.arrays import to_torch
from samesum.torch_backend.kernels.tiles import count_sms
from tests.values import telling_terms

pytestmark = pytest.mark.gpu
SIZES = (4096, 1 << 16, 1 << 18)  # fp32 elements: on 4 ranks, for one round, two rounds and two stages


def captured(fn):
    fn()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = fn()
    return graph, result


def test_a_graph_replays_all_collectives_on_new_data(gpu_ranks):
    rounds = [telling_terms((4, 600, 256), "bfloat16", seed) for seed in range(3)]

    def job(group):
        group, x = group.fork(workspace_bytes=256 << 10), to_torch(rounds[0][0], group.device)
        graph, outputs = captured(
            lambda: [group.all_reduce(x[:8]), group.all_reduce(x), group.all_gather(group.reduce_scatter(x))]
        )
        results = []
        for terms in rounds:
            x.copy_(to_torch(terms[group.rank]))
            graph.replay()
            results.append([output.clone() for output in outputs] + [group.all_reduce(x)])
        return results

    for results in gpu_ranks.run(job, world_size=4):
        for terms, outputs in zip(rounds, results, strict=True):
            for output in outputs:
                assert_same_bits(output, jax_reference.all_reduce(terms)[: len(output)])


@pytest.mark.parametrize("start", [2**31 - 3, 2**32 - 3])
@pytest.mark.parametrize("replayed", [False, True])
def test_the_epochs_may_wrap(gpu_ranks, start, replayed):
    def job(group):
        group, inputs = group.fork(), [torch.zeros(size, device=group.device) for size in (4096, 1 << 15, 1 << 18)]
        graph, outputs = captured(lambda: [group.all_reduce(x) for x in inputs])
        group.synchronize()
        space = group.channel.transport.workspace
        with group.agreed("the counters are idle"):
            for counters in (space.push_epochs, *space.link(space.barrier_epochs)[:2]):
                counters.fill_(start - 2**32 if start >= 2**31 else start)
            group.synchronize()
        results = []
        with group.agreed("8 calls"):
            for call in range(8):
                for x in inputs:
                    x.fill_(call + group.rank)
                graph.replay() if replayed else None
                results.append([y.unique().tolist() for y in (outputs if replayed else map(group.all_reduce, inputs))])
        return results, int(space.push_epochs[0]) % 2**32

    expected = [[[4 * call + 6]] * 3 for call in range(8)], (start + 8 * (1 + 2)) % 2**32
    assert gpu_ranks.run(job, world_size=4) == [expected] * 4


@pytest.mark.parametrize("size", SIZES[::2])
@pytest.mark.parametrize("forked", [True, False])
def test_two_streams(gpu_ranks, size, forked):
    """Forks may launch in opposite order. One group orders its own calls, whichever streams they are on."""

    def job(group):
        groups = [group, group.fork() if forked else group]
        streams = [torch.cuda.Stream(), torch.cuda.Stream()]
        inputs = [torch.full((size,), float(10 * i + group.rank), device=group.device) for i in (0, 1)]
        for i in (0, 1):  # a first allocation on a stream may wait for the whole GPU
            with torch.cuda.stream(streams[i]):
                torch.cuda.synchronize()
                groups[i].all_reduce(inputs[i])
        torch.cuda.synchronize()
        results = {}
        with groups[0].agreed("first"), groups[1].agreed("second"):
            for i in (1, 0) if forked and group.rank else (0, 1):
                with torch.cuda.stream(streams[i]):
                    if not forked and i == group.rank:
                        torch.cuda._sleep(5_000_000)
                    results[i] = groups[i].all_reduce(inputs[i])
        torch.cuda.synchronize()
        return [results[i].unique().tolist() for i in (0, 1)]

    assert gpu_ranks.run(job, world_size=2) == [[[1], [21]]] * 2


def exact_checks(group):
    """Calls of every kernel that waits, each with its result. The terms are whole numbers, so sums are exact."""
    generator, ranks = torch.Generator("cuda").manual_seed(0), group.size
    terms = torch.randint(-3, 4, (ranks, 512 * ranks, 1024), generator=generator, device="cuda").bfloat16()
    x, total, weight = terms[group.rank], terms.sum(0), terms[0].repeat(8, 1)[:4096].sign()
    own, routes = total.chunk(ranks)[group.rank], ops.route(x[:, : 2 * ranks].float(), x[:, 0].long() + 9, 1, True, 1.0)
    normed, owners = add_norm(total, total, total[0])[0], (list(range(0, 2 * ranks + 1, 2)), group.channel.name)

    def there_and_back():
        rows, arrived = ops.dispatch(x, routes, len(x), *owners)
        return ops.combine(rows, arrived, routes, *owners)

    def met(product):
        """An early rank's waiting blocks would leave no whole SM for a late rank's matmul."""
        group.channel.call("a barrier", group.channel.symmetric.meet)
        return product

    def with_rounds(rounds, op, *arguments):
        with group.channel.tuned(Tuning.only(rounds)):
            return op(*arguments)

    checks = [
        (lambda: group.reduce_scatter(x), own),
        (lambda: group.all_gather(own), total),
        (lambda: group.reduce_scatter_norm(x, own, total[0], gather=True)[0], normed),
        (lambda: met(group.all_gather_matmul(own, weight.T)), linear(total, weight)),
        (lambda: group.matmul_reduce_scatter(x, weight.T), group.reduce_scatter(met(linear(x, weight)))),
        (there_and_back, x),
    ]
    for n in range(3):
        checks.append((partial(with_rounds, n, group.all_reduce, x), total))
        checks.append(
            (lambda n=n: with_rounds(n, group.all_reduce_norm, x[:200], total[:200], total[0])[0], normed[:200])
        )
    return checks


def assert_right(checks, turns):
    """Back to back, and in another sequence each turn, so that any kernel may follow any other."""
    for turn in range(turns):
        random.Random(turn).shuffle(checks)
        for found, (_, expected) in zip([call() for call, _ in checks], checks, strict=True):
            assert torch.equal(found, expected)


def test_every_kernel_with_the_grid_and_the_defaults_of_a_gpu_of_its_own(gpu_ranks):
    """At this width an SM holds two blocks, one from each rank."""

    def job(shared):
        store, placement = PrefixStore("own", shared.channel.store), shared.channel.placement._replace(sharing=1)
        group = Group(shared.process_group, store, placement, "symmetric")
        assert_right(exact_checks(group), turns=3)
        group.synchronize()
        return group.channel.symmetric.workspace.blocks

    assert gpu_ranks.run(job, world_size=2) == [min(count_sms(), 132)] * 2


@pytest.mark.parametrize("overlaps", [False, True])
def test_every_kernel_under_random_delays_and_a_slow_link(gpu_ranks, overlaps):
    def job(group):
        with group.imitating(gb_per_s=50, delay_us=200), group.tuned(comm_sms=3, overlaps=overlaps):
            assert_right(exact_checks(group), turns=10)

    gpu_ranks.run(job, world_size=3)


def test_two_forks_fused_norms_in_opposite_order(gpu_ranks):
    def job(group):
        groups, streams = [group, group.fork()], [torch.cuda.Stream(), torch.cuda.Stream()]
        x = torch.full((2048, 8192), group.rank + 1.0, dtype=torch.bfloat16, device=group.device)
        for turn in range(20):
            torch.cuda.synchronize()
            sums = []
            with groups[0].agreed("first"), groups[1].agreed("second"):
                for i in (1, 0) if turn and group.rank else (0, 1):
                    with torch.cuda.stream(streams[i]):
                        sums.append(groups[i].all_reduce_norm(x, x, x[0])[1])
                    if not turn:  # loading a kernel, or a first allocation, may wait for the whole GPU
                        torch.cuda.synchronize()
        torch.cuda.synchronize()
        return [each.unique().tolist() for each in sums]

    assert gpu_ranks.run(job, world_size=2) == [[[4]] * 2, [[5]] * 2]


def test_more_than_2_to_the_31_elements(gpu_ranks):
    def job(group):
        x = torch.zeros((2**19 + 2**18 + 3, 4096), dtype=torch.bfloat16, device=group.device)
        x[-1] = group.rank + 1
        part = group.reduce_scatter(x)
        results = [group.all_reduce_(x)[-2:, -1].tolist()]
        del x
        torch.cuda.empty_cache()
        results.append(group.all_gather(part)[-2:, -1].tolist())
        del part
        torch.cuda.empty_cache()
        return results

    assert gpu_ranks.run(job, world_size=3) == [[[0, 6], [0, 6]]] * 3
