"""Every kind of tile continues its chains as the reference does, at sizes that fill none of them.

JAX predicts some rows of each product. On a GPU, all rows are also compared between kernels.
"""

from itertools import pairwise
from typing import NamedTuple

import numpy as np
import pytest
import torch

from samesum import jax_reference
from samesum.testing import assert_same_bits
from samesum.torch_backend import ops
from samesum.torch_backend.arrays import to_numpy, to_torch
from samesum.torch_backend.ops import chained
from samesum.torch_backend.ops.matmuls.quantize import quantize_weight

pytestmark = pytest.mark.slow
SAMPLED_ROWS = 6


class Case(NamedTuple):
    """The sizes of a matmul with adapters. Without `slots`, every row has the only adapter, as in training."""

    rows: int
    borders: range | list[int]
    cuts: list[int]
    slots: int | None = 2
    rank: int = 16
    has_bias: bool = False
    dtype: torch.dtype = torch.bfloat16
    experts: int = 1


class Layer:
    """Holds a case's random tensors."""

    def __init__(self, case, device):
        generator = torch.Generator().manual_seed(case.rows)

        def normal(*shape, scale=0.1):
            return (scale * torch.randn(shape, generator=generator)).to(device, case.dtype)

        self.cuts = case.cuts
        self.borders = list(case.borders)
        slot_count = case.slots or 1
        projections = case.experts * (len(case.cuts) - 1)
        outputs = case.experts * case.cuts[-1]
        self.x = normal(case.rows, case.borders[-1], scale=1.0)
        self.weight = normal(outputs, case.borders[-1])
        self.bias = normal(outputs) if case.has_bias else None
        self.a = normal(slot_count, projections * case.rank, case.borders[-1])
        self.b = normal(slot_count, outputs, case.rank)
        self.grad = normal(case.rows, case.cuts[-1])
        self.scales = (0.3 + torch.rand(slot_count, projections, generator=generator)).to(device)
        self.slots = None
        if case.slots:
            slots = -torch.arange(case.rows, dtype=torch.int32) % (case.slots + 1)
            slots[128:256] = 0  # whole tiles with no adapter
            self.slots = slots.to(device)

    def term(self, bounds=None):
        """Return the `lora_` keywords of the layer's matmul."""
        h = ops.lora_shrink(self.x, self.a, self.scales, self.slots, self.borders, bounds)
        return {"lora_h": h, "lora_b": self.b, "lora_slots": self.slots, "lora_cuts": self.cuts}

    def product(self):
        return ops.linear(self.x, self.weight, self.bias, self.borders, **self.term())


def chain(x, weight, arithmetic, start=None):
    start = None if start is None else to_numpy(start)
    product = jax_reference.matmul(to_numpy(x), to_numpy(weight).T, arithmetic=arithmetic, acc=start)
    return to_torch(np.array(product), x.device)


def pairwise_sum(terms):
    while len(terms) > 1:
        terms = [left + right for left, right in zip(terms[::2], terms[1::2], strict=True)]
    return terms[0]


def sampled(row_count):
    """Return the first rows and the last, which between them have several slots."""
    return [0, 1, 2, *range(row_count - SAMPLED_ROWS + 3, row_count)]


def continued(base, layer, rows, columns, arithmetic):
    """Continue the fp32 chains `base` of some rows over the h of a leaf, which has these columns of K."""
    x = layer.x[rows, columns]
    slots = torch.ones(len(rows), device=x.device).int() if layer.slots is None else layer.slots[rows]
    result = base.clone()
    for slot in set(slots.tolist()) - {0}:
        chains = chain(x, layer.a[slot - 1, :, columns], arithmetic).unflatten(1, (len(layer.cuts) - 1, -1))
        h = (chains * layer.scales[slot - 1, :, None]).to(x.dtype)
        for projection, (start, stop) in enumerate(pairwise(layer.cuts)):
            adapted = chain(h[:, projection], layer.b[slot - 1], arithmetic, base)
            result[slots == slot, start:stop] = adapted[slots == slot, start:stop]
    return result


CASES = {
    "decode in leaves": Case(7, range(0, 2049, 256), [0, 200], slots=16, rank=32),
    "ragged fp16": Case(70, [0, 75], [0, 40, 57, 137], rank=48, has_bias=True, dtype=torch.float16),
    "ragged fp32": Case(70, [0, 32, 75], [0, 137], has_bias=True, dtype=torch.float32),
    "64 rows in leaves": Case(50, range(0, 1025, 256), [0, 200]),
    "large with a bias": Case(1100, [0, 200], [0, 1000, 1500, 2008], has_bias=True),
    "large in leaves with a bias": Case(1100, range(0, 1025, 128), [0, 2008], has_bias=True),
    "large": Case(1100, [0, 1000], [0, 1000, 1500, 2008]),
    "large in leaves": Case(1100, range(0, 2049, 256), [0, 2008], slots=None),
    "middling": Case(200, [0, 512, 1024], [0, 1304], slots=3, rank=32),
}


@pytest.mark.parametrize("case", CASES.values(), ids=CASES)
def test_a_product_has_the_references_bits(device, arithmetic, case):
    layer = Layer(case, device)
    rows = sampled(case.rows)
    leaves = []
    for start, stop in pairwise(case.borders):
        base = chain(layer.x[rows, start:stop], layer.weight[:, start:stop], arithmetic)
        leaves.append(continued(base, layer, rows, slice(start, stop), arithmetic))
    if case.has_bias:
        leaves[0] += layer.bias
    product = layer.product()
    expected = pairwise_sum([leaf.to(case.dtype) for leaf in leaves])
    if (device, case.dtype) == ("cpu", torch.float32):  # float64 does not sum fp32 products exactly
        torch.testing.assert_close(product[rows], expected)
    else:
        assert_same_bits(product[rows], expected)
    if case.slots:
        is_base = (product == ops.linear(layer.x, layer.weight, layer.bias, layer.borders)).all(1)
        assert torch.equal(is_base, layer.slots == 0)


@pytest.mark.parametrize("scheme", ["fp8-token", "fp8-block"])
def test_in_fp8_each_leaf_adds_its_own_chain(device, arithmetic, scheme):
    layer = Layer(Case(70, [0, 256, 512], [0, 128]), device)
    values, scales = quantize_weight(layer.weight, scheme)
    if scheme != "fp8-block":
        scales = scales.flatten()
    rows = sampled(70)
    leaves = []
    for leaf, (start, stop) in enumerate(pairwise(layer.borders)):
        packed = ops.quantize(layer.x[:, start:stop].contiguous(), scheme, [0, 256], None)
        leaf_scales = scales.chunk(2, dim=1)[leaf] if scheme == "fp8-block" else scales
        base = ops.scaled_linear(packed, values[:, start:stop], None, [0, 256], leaf_scales, torch.float32)[rows]
        leaves.append(base + continued(torch.zeros_like(base), layer, rows, slice(start, stop), arithmetic))
    packed = ops.quantize(layer.x, scheme, layer.borders, None)
    product = ops.scaled_linear(packed, values, None, layer.borders, scales, torch.bfloat16, **layer.term())
    assert_same_bits(product[rows], leaves[0].bfloat16() + leaves[1].bfloat16())


@pytest.mark.parametrize("row_borders", [[0, 3, 3, 9], [0, 500, 501, 900]], ids=["few rows", "many rows"])
def test_an_experts_rows_have_the_bits_of_a_dense_layer(device, row_borders):
    end = row_borders[-1]
    layer = Layer(Case(end + 5, [0, 128], [0, 128, 256], experts=3), device)
    layer.x[end:] = torch.nan
    layer.slots[end:] = 1 << 20
    bounds = torch.tensor(row_borders, dtype=torch.int32, device=device)
    term = layer.term(bounds)
    product = ops.grouped_linear(layer.x, bounds, layer.weight, scales=None, dtype=torch.bfloat16, **term)
    assert_same_bits(chained.grouped_swiglu(layer.x, bounds, layer.weight, **term)[:end], ops.swiglu(product[:end]))

    dense = Layer(Case(end, [0, 128], layer.cuts), device)
    dense.x = layer.x[:end]
    dense.slots = layer.slots[:end]
    for expert, (start, stop) in enumerate(pairwise(row_borders)):
        dense.weight = layer.weight.chunk(3)[expert]
        dense.a, dense.b, dense.scales = (tensor.chunk(3, dim=1)[expert] for tensor in (layer.a, layer.b, layer.scales))
        assert_same_bits(product[start:stop], dense.product()[start:stop])


@pytest.mark.parametrize("rows", [7, 1100])
def test_a_fused_swiglu_changes_no_bit(device, rows):
    layer = Layer(Case(rows, [0, 512], [0, 1024, 2048]), device)
    assert_same_bits(chained.linear_swiglu(layer.x, layer.weight, None, **layer.term()), ops.swiglu(layer.product()))


@pytest.mark.parametrize("rows", [7, 1100])
def test_a_fused_rope_changes_no_bit(device, rows):
    layer = Layer(Case(rows, [0, 512], [0, 1536, 1792, 2048]), device)
    positions = torch.arange(rows, device=device)
    angles = positions[:, None] * torch.linspace(0.01, 1, 64, device=device)
    rope = (positions, positions, angles.cos(), angles.sin())
    cache, expected_cache = layer.x.new_zeros((2, 18, 2, 2, 64, 128))
    q = chained.linear_rope(layer.x, layer.weight, None, None, *rope, cache, **layer.term())
    expected_q = ops.rope_to_cache(layer.product(), *rope, q_norm=None, k_norm=None, eps=0.0, cache=expected_cache)
    assert_same_bits(q, expected_q)
    assert_same_bits(cache, expected_cache)


@pytest.mark.parametrize(("rows", "inputs", "piece"), [(37, 72, 24), (1100, 2008, 128)], ids=["ragged pieces", "large"])
def test_a_column_parallel_layers_gradients_have_the_references_bits(device, arithmetic, rows, inputs, piece):
    leaves = 2
    layer = Layer(Case(rows, [0, inputs], [0, leaves * piece, 2 * leaves * piece], slots=None), device)
    output_cuts = list(range(0, layer.cuts[-1] + 1, piece))
    term = layer.term()
    x, a, b = (tensor.requires_grad_() for tensor in (layer.x.clone(), layer.a.float(), layer.b.float()))
    backward = {"output_cuts": output_cuts, "output_leaves": leaves, "lora_a": a, "lora_scales": layer.scales}
    product = ops.linear(x, layer.weight, None, layer.borders, **term | {"lora_b": b}, **backward)
    grad_x, grad_a, grad_b = torch.autograd.grad(product, [x, a, b], layer.grad)

    def leaf_pieces(matrix, leaf):
        """Return a leaf's columns of each projection, each padded to whole groups."""
        pieces = matrix.split(piece, dim=1)[leaf::leaves]
        return [torch.nn.functional.pad(columns, (0, -piece % 16)) for columns in pieces]

    some_rows = sampled(rows)
    some_inputs = sampled(inputs)
    x_terms = []
    a_terms = []
    for leaf in range(leaves):
        grads = leaf_pieces(layer.grad, leaf)
        factors = zip(grads, leaf_pieces(layer.b[0].T, leaf), layer.scales[0], strict=True)
        grad_h = torch.cat([chain(grad, part, arithmetic) * scale for grad, part, scale in factors], dim=1).bfloat16()
        weight = torch.cat(leaf_pieces(layer.weight.T, leaf), dim=1)
        base = chain(torch.cat(grads, dim=1)[some_rows], weight, arithmetic)
        x_terms.append(chain(grad_h[some_rows], layer.a[0].T, arithmetic, base).bfloat16())
        a_terms.append(chain(grad_h.T, layer.x.T[some_inputs], arithmetic))
    assert_same_bits(grad_x[some_rows], pairwise_sum(x_terms))
    assert_same_bits(grad_a[0][:, some_inputs], pairwise_sum(a_terms))
    by_projection = zip(grad_b[0].chunk(2), layer.grad.chunk(2, dim=1), term["lora_h"].chunk(2, dim=1), strict=True)
    for grad_part, grad, h in by_projection:
        assert_same_bits(grad_part[:SAMPLED_ROWS], chain(grad.T[:SAMPLED_ROWS], h.T, arithmetic))


@pytest.mark.parametrize("rows", [7, 1023])
def test_a_fused_collective_changes_no_bit(ranks, rows):
    def job(group):
        keywords = {"bias": None, "scales": None, "dtype": None, "group": group.channel.name, "dim": 0}
        layer = Layer(Case(rows, [0, 256, 512], [0, 2048]), group.device)
        layer.x *= group.rank + 1
        scattered = ops.matmul_reduce_scatter(
            layer.x, layer.weight, borders=layer.borders, order="rank", **keywords, **layer.term()
        )
        expected = ops.reduce_scatter(layer.product(), order="rank", group=group.channel.name, dim=0)
        assert_same_bits(scattered, expected)

        layer = Layer(Case(rows, [0, 512], [0, 1000, 2048]), group.device)
        shard = ops.own_rows(layer.x, group=group.channel.name, dim=0)
        gathered, _ = ops.all_gather_matmul(
            shard, layer.weight, borders=layer.borders, rows=rows, keep=False, **keywords, **layer.term()
        )
        assert_same_bits(gathered, layer.product())

    ranks.run(job, world_size=2)


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["large", "large in leaves", "middling"])
def test_hoppers_own_matmul_has_the_bits_of_the_portable_one(monkeypatch, name):
    from samesum.torch_backend.kernels import launcher
    from samesum.torch_backend.kernels.hopper import lora_steps

    launched = []
    run = launcher.run

    def noting_launches(kernel, *arguments, **options):
        launched.append(kernel.__name__)
        run(kernel, *arguments, **options)

    monkeypatch.setattr(launcher, "run", noting_launches)
    layer = Layer(CASES[name], "cuda")
    specialised = layer.product()
    monkeypatch.setattr(lora_steps, "MAX_EXTRA_SHARE", 0)
    assert_same_bits(specialised, layer.product())
    assert launched == ["_lora_shrink", "_widen_term", "_specialised_matmul", "_lora_shrink", "_matmul"]


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["decode in leaves", "large"])
def test_a_graph_reads_the_slots_when_it_is_replayed(name):
    layer = Layer(CASES[name], "cuda")
    first = layer.product()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        replayed = layer.product()
    layer.slots.copy_(layer.slots.roll(1))
    graph.replay()
    assert_same_bits(replayed, layer.product())
    assert not torch.equal(replayed, first)
