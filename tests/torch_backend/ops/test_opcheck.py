"""`torch.library.opcheck` passes for the ops, on the arguments that the layers and the public functions give them."""

from dataclasses import replace

import pytest
import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

from samesum import torch_backend
from samesum.families import AttentionSpec, LatentSpec
from samesum.testing import assert_same_bits
from samesum.torch_backend import nn, ops
from samesum.torch_backend.nn.batch import Batch
from samesum.torch_backend.nn.lora import Lora, with_adapters
from samesum.torch_backend.nn.weights.adapters import adaptable_layers
from samesum.torch_backend.ops.gradients import wants_gradient
from tests import delta_layers
from tests.specs import BIASED, DELTA, DENSE, GATED, GROUPED, SPEC, WINDOWED

ROWS = 64  # a whole page, so that no result has rows that were never written
LORA_SHAPES = ((ROWS, 32), (32, 32), (1, 16, 32), (1, 32, 16))  # of x, a weight, A and B
LATENT = AttentionSpec(
    heads=2, kv_heads=1, head_size=32, latent=LatentSpec(kv_rank=16, query_rank=16, rope_size=16, value_size=16)
)
WITH_BACKWARD = {
    *("add_norm", "all_gather", "all_gather_matmul", "all_reduce", "all_reduce_norm", "attention", "copy_kv_heads"),
    *("embed", "glu", "grouped_linear", "head_logprobs", "joined_linear", "library_all_reduce", "library_linear"),
    *("library_logits", "linear", "logits", "matmul_reduce_scatter", "norm", "plus", "reduce_scatter", "rope"),
    *("route_weights", "sharded_norm", "soft_cap", "spread", "sum_experts", "swiglu", "times", "vary", "wide_logits"),
    *("gate_heads", "attend_to_latents", "gated_plus", "split_gates", "fp8_linear"),
}
WITHOUT_BACKWARD = {
    *("absorb", "compress", "head_values", "in_range", "latent_attention", "lay_out_sequences", "paged_attention"),
    *("library_paged_attention", "quantize", "rope_to_cache", "route", "scaled_linear", "sort_pairs"),
}


class FirstCalls(TorchFunctionMode):
    """Keeps a copy of the arguments of each op's first call that `is_wanted`."""

    def __init__(self, is_wanted=lambda op, kwargs: True):
        super().__init__()
        self.is_wanted = is_wanted
        self.by_name = {}

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if getattr(function, "namespace", None) == "samesum" and self.is_wanted(function, kwargs or {}):
            copies = tree_map_only(torch.Tensor, copy_of, (args, kwargs or {}))
            self.by_name.setdefault(function.__name__.partition(".")[0], copies)
        return function(*args, **kwargs or {})


def has_adapter(op, kwargs):
    return op is ops.lora_shrink or "lora_h" in kwargs or (op is ops.copy_kv_heads and kwargs["dim"] == 1)


def copy_of(tensor):
    return tensor.detach().clone().requires_grad_(tensor.requires_grad and torch.is_grad_enabled())


def with_one_adapter(model):
    slots = {adaptable.layer: adaptable.new_lora(1, 16) for adaptable in adaptable_layers(model)}
    loras = {layer: Lora(lora.a, lora.b, lora.scales, by_row=False) for layer, lora in slots.items()}
    for lora in loras.values():
        lora.requires_grad_()
    return with_adapters(model, loras)


def run_model(spec, layout, *, adapted=False):
    model = nn.CausalLM(spec, layout=layout)
    if adapted:
        model = with_one_adapter(model)
    for tensor in (*model.parameters(), *model.buffers()):
        tensor.data.copy_(torch.rand(tensor.shape) - 0.25)
    tokens = torch.arange(ROWS)
    hidden = model(tokens, Batch.of(model, [ROWS]))
    model.lm_head(hidden)
    model.lm_head.logprobs(hidden, tokens, top_k=5, repetition_penalty=1.5, inputs=tokens, entropy=True)


def run_everything(group):
    torch.manual_seed(0)
    latent = replace(DENSE, attention=LATENT)
    trainable = replace(SPEC, blocks=(DENSE, BIASED, GROUPED, WINDOWED, GATED, latent), logit_cap=0.5)
    for invariance in ("full", "off"):
        run_model(trainable, nn.Layout(group, invariance=invariance))
    run_model(replace(SPEC, blocks=(DENSE,)), nn.Layout(group, quantization="fp8-block"))
    x, weight = (torch.randn(rows, 32).bfloat16().requires_grad_() for rows in (ROWS, 32))
    gain = weight[0]
    heads = x.view(ROWS, 2, 16)
    torch_backend.attention(torch_backend.rope(heads, range(ROWS)), heads, heads)
    ops.joined_linear(x, [weight, weight.float()], bias=None, borders=[0, 32])
    group.all_gather(group.reduce_scatter(group.vary(x)))
    group.matmul_reduce_scatter(group.all_gather_matmul(x, weight), weight)
    group.all_reduce_norm(x, x, gain)
    group.reduce_scatter_norm(x, None, gain, gather=True)
    with torch.no_grad():
        run_model(replace(SPEC, blocks=(DENSE, latent)), nn.Layout(group))
        run_model(replace(SPEC, blocks=(DENSE,)), nn.Layout(group, invariance="off"))
        run_model(replace(SPEC, blocks=(DENSE,)), nn.Layout(group, quantization="fp8-token"))


def test_every_op_of_the_layers_passes_opcheck(cpu_ranks):
    def job(group):
        with group.channel.patiently():
            with FirstCalls() as calls:
                run_everything(group)
            for name, (args, kwargs) in calls.by_name.items():
                if name in WITH_BACKWARD:
                    assert wants_gradient(*args, *kwargs.values()), name
                else:  # opcheck would ask for the gradient that the op refuses
                    args, kwargs = tree_map_only(torch.Tensor, torch.Tensor.detach, (args, kwargs))
                # Its check of the schema cannot compare FP8 tensors.
                checks = {"test_utils": ["test_faketensor"]} if name in ("scaled_linear", "fp8_linear") else {}
                torch.library.opcheck(getattr(ops, name), args, kwargs, **checks)
        return set(calls.by_name)

    assert cpu_ranks.run(job, world_size=2)[0] == WITH_BACKWARD | WITHOUT_BACKWARD


@pytest.mark.slow
def test_every_op_that_takes_an_adapter_passes_opcheck(cpu_ranks):
    dense = ("lora_shrink", "linear", "joined_linear", "logits", "wide_logits", "grouped_linear", "copy_kv_heads")

    def job(group):
        x, weight, a, b = (torch.randn(shape).bfloat16().requires_grad_() for shape in LORA_SHAPES)
        lora = Lora(a, b, torch.ones(1, 1), by_row=False)
        factors = {"weight": weight, "bias": None, "borders": [0, 32], "scales": None, "dtype": None}
        split = {"order": "pairwise-narrow", "group": group.channel.name, "dim": 0}
        with group.channel.patiently():
            with FirstCalls(has_adapter) as calls:
                layout = nn.Layout(group)
                run_model(replace(SPEC, blocks=(BIASED, GROUPED)), layout, adapted=True)
                term = lora.keywords(x, None, borders=[0, 32], cuts=[0, 32])
                ops.joined_linear(x, list(weight.split(16)), None, [0, 32], **term)
                ops.matmul_reduce_scatter(x, **factors, **split, **term)
                ops.all_gather_matmul(
                    x[: ROWS // 2], **factors, **split, rows=None, keep=False, output_cuts=[0, 32], **term
                )
                with torch.no_grad():
                    run_model(replace(SPEC, blocks=(DENSE,)), nn.Layout(group, quantization="fp8-token"), adapted=True)
            for name, (args, kwargs) in calls.by_name.items():
                checks = {"test_utils": ["test_faketensor"]} if name == "scaled_linear" else {}
                torch.library.opcheck(getattr(ops, name), args, kwargs, **checks)
        return set(calls.by_name)

    assert cpu_ranks.run(job, world_size=2)[0] == {
        *dense,
        "scaled_linear",
        "all_gather_matmul",
        "matmul_reduce_scatter",
    }


@pytest.mark.large
def test_every_op_of_the_gated_delta_layer_passes_opcheck():
    spec = replace(SPEC, blocks=(replace(DELTA, attention=replace(DELTA.attention, heads=3, key_heads=1)),))
    layer = delta_layers.random_layer((0, 2), 2, 8, 8, torch.bfloat16)
    rows = delta_layers.normal((3, layer.sizes.width), torch.bfloat16, seed=0)
    cache = delta_layers.new_cache(layer, 2, torch.bfloat16, "cpu").zero_()
    with FirstCalls() as calls:
        delta_layers.step(layer, [rows], [delta_layers.chunk(0, 3, source=0, target=1)], cache)
        delta_layers.on_tree(layer, rows, delta_layers.PrefixTree.unshared([2, 1]))
        run_model(spec, nn.Layout(), adapted=True)
    over_cache = ("delta_convolution", "delta_rule", "gated_norm")
    for name in (*over_cache, "delta_attention", "repeat_projections", "copy_kv_heads", "linear"):
        torch.library.opcheck(getattr(ops, name), *calls.by_name[name])


def test_the_shortcut_past_the_dispatcher_has_the_gradients_of_the_registered_way():
    class Watching(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            return op(*args, **kwargs or {})

    def gradients():
        torch.manual_seed(0)
        model = nn.CausalLM(replace(SPEC, blocks=(DENSE, GROUPED)))
        for weight in model.parameters():
            weight.data.copy_(torch.rand(weight.shape) - 0.25)
        [logprobs] = model.logprobs([range(9)])
        return logprobs.grad_fn.next_functions[0][0].name(), torch.autograd.grad(
            logprobs.sum(), list(model.parameters()), materialize_grads=True
        )

    short_name, by_shortcut = gradients()
    with Watching():
        registered_name, by_registration = gradients()
    assert "Shortcut" in short_name and "GeneratedBackward" in registered_name
    for actual, expected in zip(by_shortcut, by_registration, strict=True):
        assert_same_bits(actual, expected)
