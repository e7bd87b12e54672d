"""What only the kernels on symmetric memory can get wrong: epochs, graphs, streams and offsets."""

import pytest
import torch

from samesum import jax_reference
from samesum.testing import assert_same_bits
from samesum.torch_backend.arrays import to_torch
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
        group, inputs = group.fork(), [torch.zeros(size, device=group.device) for size in SIZES]
        graph, outputs = captured(lambda: [group.all_reduce(x) for x in inputs])
        group.synchronize()
        space = group.channel.transport.workspace
        with group.agreed("the counters are idle"):
            for counters in (space.push_epochs, space.grid_epochs, *space.link(space.barrier_epochs)[:2]):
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
