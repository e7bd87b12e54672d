"""The gated delta layer's ops give the same bits for any cut of a sequence, and a GPU gives those of a CPU."""

import pytest
import torch

from samesum.core.training.prefix_tree import PrefixTree
from samesum.testing import assert_same_bits
from samesum.torch_backend import ops
from samesum.torch_backend.ops.delta.steps import quick_fma
from samesum.torch_backend.ops.matmuls.gradients import input_gradient
from tests import delta_layers
from tests.delta_layers import NESTED, chunk, normal, on_tree, random_layer

REAL = (range(0, 33, 4), 2, 128, 128)  # Qwen3.5's heads, in 8 leaves
AWKWARD = ((1, 2, 2, 4), 3, 40, 24)  # It starts inside a group, has an empty leaf, and copies a key head.


def rows_for(layer, count, dtype, seed=5):
    return normal((count, layer.sizes.width), dtype, seed)


def assert_same_results(actual, expected):
    assert actual.keys() == expected.keys()
    for name, values in expected.items():
        assert values.isfinite().all() and values.any(), name
        assert_same_bits(actual[name], values, what=name)


def test_the_quick_fma_does_not_round_twice_on_a_tie():
    a = torch.tensor([1 + 2.0**-12, 2.0**-75 * (1 + 2.0**-23)])
    b = torch.tensor([1 + 2.0**-12, 2.0**-75 * (1 - 2.0**-23)])
    c = torch.tensor([2.0**-80, 2.0**-127 + 2.0**-149])
    expected = torch.tensor([1 + 2.0**-11 + 2.0**-23, 2.0**-127 + 2.0**-149])
    assert ((a.double() * b + c).float() != expected).all()
    for case in range(2):
        assert quick_fma(a[[case]], b[[case]], c[[case]]) == expected[case]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_no_cut_snapshot_or_padding_changes_a_bit(dtype, device):
    layer = random_layer(*AWKWARD, dtype)
    first, second = (rows_for(layer, count, dtype, seed=count) for count in (11, 9))
    actual = delta_layers.in_steps(layer.to(device), first.to(device), second.to(device))
    assert_same_bits(actual, delta_layers.expected_in_steps(layer, first, second))


def test_a_state_that_gets_no_new_values_decays_through_the_subnormals(device):
    layer = random_layer((0, 1), 1, 8, 8, torch.float32)
    layer.parameters.a_log.fill_(0.0)
    projected = rows_for(layer, 40, torch.float32)
    projected[:, -1] = 3 - layer.parameters.dt_bias  # The decay is near 1/21.
    projected[4:, -2] = -200  # beta is then near 2^-127.
    projected[4:, layer.sizes.values_column : layer.sizes.channels] = 0

    def results(device):
        extents = torch.tensor([[0, 40, 40]], dtype=torch.int32)
        parameters = layer.to(device).parameters
        return ops.delta_attention(projected.to(device), *parameters, 1e-6, extents, *layer.head_arguments)[1]

    expected = results("cpu")
    is_subnormal = (expected != 0) & (expected.abs() < 2.0**-126)
    assert is_subnormal.all(dim=1).any()
    assert_same_bits(results(device), expected)


@pytest.mark.gpu
@pytest.mark.parametrize(("heads", "dtype"), [(AWKWARD, torch.float16), (((0, 1, 2), 2, 128, 128), torch.bfloat16)])
def test_a_trees_results_and_gradients_on_a_gpu_are_those_on_a_cpu(heads, dtype):
    layer = random_layer(*heads, dtype)
    projected = rows_for(layer, sum(NESTED.lengths), dtype)
    assert_same_results(on_tree(layer.to("cuda"), projected.cuda(), NESTED), on_tree(layer, projected, NESTED))


@pytest.mark.gpu
def test_one_layer_at_its_real_sizes():
    """A CPU predicts a few rows. Many rows take the kernels' other shapes, and must agree with each sequence alone."""
    layer = random_layer(*REAL, torch.bfloat16)
    on_gpu = layer.to("cuda")
    tree = PrefixTree.unshared([9, 3])
    short = rows_for(layer, 12, torch.bfloat16)
    assert_same_results(on_tree(on_gpu, short.cuda(), tree), on_tree(layer, short, tree))

    lengths = [301, 300, 299, 300, 300, 300]
    projected = rows_for(layer, sum(lengths), torch.bfloat16).cuda()
    together = on_tree(on_gpu, projected, PrefixTree.unshared(lengths))
    alone = on_tree(on_gpu, projected[:301], PrefixTree.unshared([301]), with_parameters=False)
    assert_same_results({name: together[name][:301] for name in alone}, alone)

    # All sequences take a prefill, and then decode together. The first also decodes alone, from a snapshot.
    sequences = projected.split(lengths)
    cache = delta_layers.new_cache(on_gpu, 7, torch.bfloat16, "cuda")
    prefills = [chunk(0, 290, -1, slot) for slot in range(6)]
    prefills[0] = chunk(0, 290, -1, 0, snapshot=6, snapshot_at=256)
    steps = [delta_layers.step(on_gpu, sequences, prefills, cache)]
    for position in range(290, 294):
        decodes = [chunk(position, position + 1, slot, slot) for slot in range(6)]
        steps.append(delta_layers.step(on_gpu, sequences, decodes, cache, padding=2))
    for parts, expected in zip(zip(*steps, strict=True), together["heads"].split(lengths), strict=True):
        assert_same_bits(torch.cat(parts), expected[:294])
    for position in (256, 257):
        [decoded] = delta_layers.step(on_gpu, sequences[:1], [chunk(position, position + 1, 6, 6)], cache)
        assert_same_bits(decoded, together["heads"][position : position + 1])


@pytest.mark.gpu
def test_the_gradient_of_the_layers_input_at_its_real_sizes_has_the_bits_of_leaves_that_are_padded_by_hand():
    widths = [width for width in (256, 256, 512, 512, 4, 4) for _ in range(8)]
    cuts = torch.tensor([0, *widths]).cumsum(0).tolist()
    grad = normal((300, cuts[-1]), torch.bfloat16, seed=0).cuda()
    weight = normal((cuts[-1], 2048), torch.bfloat16, seed=1).cuda()

    def by_leaf(x):
        pieces = [torch.nn.functional.pad(piece, (0, -piece.shape[1] % 16)) for piece in x.split(widths, dim=1)]
        return torch.cat([piece for leaf in range(8) for piece in pieces[leaf::8]], dim=1)

    expected = ops.linear(by_leaf(grad), by_leaf(weight.T), None, list(range(0, 9 * 1568, 1568)))
    assert_same_bits(input_gradient(grad, [weight], cuts, 8), expected)
