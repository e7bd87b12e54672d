"""The launches of the gated delta layer, on CPU tensors, for the tests that only compile them."""

import torch

from samesum.torch_backend.delta import Level, Saved, heads_of, runs_of
from samesum.torch_backend.kernels import launcher
from samesum.torch_backend.kernels.backward.matmul import gather_columns
from samesum.torch_backend.kernels.delta import backward, convolution, gated_norm, rule
from tests import delta_layers

REAL = ((0, 32), 2, 128, 128)  # the heads of Qwen3.5-9B


def launch_delta(head_arguments, dtype, rows):
    """Launch a step over a cache, and a tree's forward and backward pass, with both shapes of each scan."""
    layer = delta_layers.random_layer(*head_arguments, dtype)
    heads = heads_of(*layer.head_arguments)
    sizes = heads.sizes
    taps, a_log, dt_bias, norm_weight = layer.parameters
    runs = runs_of(delta_layers.PrefixTree.unshared([rows]), torch.device("cpu"))
    projected = torch.empty((rows, sizes.width), dtype=dtype)
    out = torch.empty((rows, sizes.heads * sizes.value_size), dtype=dtype)
    deltas = torch.empty((rows, sizes.heads, sizes.padded_values))
    cache = delta_layers.new_cache(layer, 1, dtype, "cpu")
    tables = (runs.extents, runs.state_slots, Level(0, 1, 1), heads)
    with launcher.loading_only():
        for count, gates in ((1, projected[:1, : 2 * sizes.heads]), (rows, None)):
            convolution.convolve(projected[:count], gates, taps, a_log, dt_bias, cache, runs.histories, sizes)
            gated_norm.gated_norm(out[:count], projected[:count], sizes.channels, norm_weight, 1e-6)
        inputs = convolution.convolve(projected, None, taps, a_log, dt_bias, None, runs.histories, sizes)
        rule.scan(out, None, inputs, projected, cache, *tables)
        rule.scan(out, deltas, inputs, None, cache[:0, : sizes.matrices], *tables)
        for with_parameters in (True, False):
            saved = Saved(projected, out, deltas)
            backward.backward(out, saved, inputs, layer.parameters, 1e-6, runs, heads, with_parameters)
        gather_columns(projected, torch.zeros(128, dtype=torch.int32))
    return projected
