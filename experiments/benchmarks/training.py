"""Times our backward pass against PyTorch's, on the host's clock, because a training loop has no CUDA graph."""

import copy
import warnings
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from importlib.util import find_spec
from typing import Any
from unittest import SkipTest

import torch
from torch import Tensor
from torch.nn.attention import sdpa_kernel
from torch.nn.functional import cross_entropy, scaled_dot_product_attention

from samesum.core.numerics.constants import KEY_BLOCK, score_scale
from samesum.core.numerics.orders import MIB
from samesum.core.numerics.versions import chosen_version
from samesum.experiments.benchmarks.attention import BACK_ENDS, places_of, unpaged
from samesum.experiments.benchmarks.suite import Row, gaussian
from samesum.experiments.harness.ranks import kept
from samesum.experiments.harness.timing import Candidates, comparison, time_on_host
from samesum.torch_backend import Group
from samesum.torch_backend.ops.softmax_attention import paged
from samesum.torch_backend.ops.softmax_attention.backward import attention_backward

QWEN3_1_7B = {
    "num_hidden_layers": 28,
    "hidden_size": 2048,
    "intermediate_size": 6144,
    "num_attention_heads": 16,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "vocab_size": 151936,
    "tie_word_embeddings": True,
}
TINY = QWEN3_1_7B | {
    "num_hidden_layers": 1,
    "hidden_size": 64,
    "intermediate_size": 64,
    "head_dim": 16,
    "vocab_size": 99,
}
CALLS = 10  # of attention's backward pass, in one sample
TURNS = 7


def require_alike(ours: Tensor, theirs: Tensor, share: float) -> None:
    """Assert that the norm of the difference is less than this share of the norm of `theirs`."""
    error = (ours.float() - theirs.float()).norm() / theirs.float().norm()
    assert error < share, f"they differ by {error}"


def attention_candidates(group: Group, config: dict[str, Any], sequences: int, tokens: int) -> Candidates:
    """Return our backward pass of attention, and that of each SDPA back end that takes these inputs."""
    heads, kv_heads, head_size = (config[name] for name in ("num_attention_heads", "num_key_value_heads", "head_dim"))
    q, grad = (gaussian(sequences * tokens, heads, head_size, seed=seed, device=group.device) for seed in (0, 1))
    cache = gaussian(sequences * tokens // KEY_BLOCK, 2, kv_heads, KEY_BLOCK, head_size, seed=2, device=group.device)
    places = places_of(sequences, tokens, tokens, group.device)
    options = (score_scale(head_size), chosen_version(), None)  # The last is the window.
    sums = q.new_empty((len(q), heads, 2), dtype=torch.float32)
    attend = paged.on_gpu if q.is_cuda else paged.on_cpu
    results = attend(q, cache, *places, heads // kv_heads, 0, *options, sums=sums)
    arguments = (grad, q, cache, results.view(q.shape), sums, places[1], [0, heads], heads // kv_heads, *options)
    candidates: dict[str, Any] = {"ours": lambda _: attention_backward(*arguments)}

    queries, grad_out = (x.unflatten(0, (sequences, tokens)).transpose(1, 2) for x in (q, grad))
    inputs = [x.detach().requires_grad_() for x in (queries, *unpaged(cache, sequences))]
    for name, back_end in BACK_ENDS.items():
        # A back end may refuse these inputs.
        with warnings.catch_warnings(action="ignore"), suppress(RuntimeError), sdpa_kernel(back_end):
            out = scaled_dot_product_attention(inputs[0], inputs[1], inputs[2], is_causal=True, enable_gqa=True)
            candidates[name] = lambda _, out=out: torch.autograd.grad(out, inputs, grad_out, retain_graph=True)
            require_alike(candidates["ours"](0), torch.cat(candidates[name](0), 1).transpose(1, 2).flatten(0, 1), 0.02)
    return candidates


def attention(group: Group, config: dict[str, Any], sequences: int, tokens: int) -> Row:
    """Time attention's backward pass against the fastest SDPA back end."""

    def repeated(call: Callable[[int], Any]) -> Callable[[int], None]:
        def all_calls(_: int) -> None:
            for number in range(CALLS):
                call(number)

        return all_calls

    candidates = attention_candidates(group, config, sequences, tokens)
    samples = time_on_host(group, {name: repeated(call) for name, call in candidates.items()}, TURNS)
    per_call = {name: [round(time / CALLS, 2) for time in times] for name, times in samples.items()}
    return comparison(group, per_call)


def _models(config: dict[str, Any], device: torch.device) -> tuple[Any, Any]:
    """Return two transformers models on the same random weights: one patched, and one with each layer compiled.

    The compiled layers share one graph.
    """
    import transformers

    from samesum.integrations.transformers import patch

    torch.manual_seed(0)
    with device:
        options = {"dtype": torch.bfloat16, "attn_implementation": "sdpa"}
        theirs = transformers.AutoModelForCausalLM.from_config(transformers.Qwen3Config(**config), **options)
    shared_parameters = {id(parameter): parameter for parameter in theirs.parameters()}
    ours = patch(copy.deepcopy(theirs, shared_parameters))
    for module in (*theirs.model.layers, theirs.model.norm):
        module.compile(dynamic=False, disable=device.type == "cpu")
    return ours.train(), theirs.train()


def head_loss(hidden: Tensor, head: Tensor, ids: Tensor) -> Tensor:
    """Return the mean cross-entropy of each next token, as transformers computes it."""
    targets = torch.nn.functional.pad(ids[:, 1:], (0, 1), value=-100)
    return cross_entropy((hidden @ head.T).float().flatten(0, 1), targets.flatten())


def step_candidates(group: Group, config: dict[str, Any], sequences: int, tokens: int) -> Candidates:
    """Return a forward and backward pass of the patched model and of compiled transformers.

    Each gives the loss's gradient for every parameter.
    """
    if not find_spec("transformers"):
        raise SkipTest("the baseline needs transformers")
    from samesum.integrations.transformers import logprobs

    ours, theirs = kept("training", partial(_models, config, group.device))
    generator = torch.Generator(group.device).manual_seed(0)
    ids = torch.randint(config["vocab_size"], (sequences, tokens), generator=generator, device=group.device)
    loss_of_head = torch.compile(head_loss, dynamic=False, disable=not ids.is_cuda)
    losses = {
        "ours": lambda: -logprobs(ours, ids).mean(),
        "compiled transformers": lambda: loss_of_head(
            theirs.model(ids, use_cache=False)[0], theirs.lm_head.weight, ids
        ),
    }
    return {
        name: lambda _, loss=loss: torch.autograd.grad(loss(), list(ours.parameters())) for name, loss in losses.items()
    }


def step(group: Group, config: dict[str, Any], sequences: int, tokens: int) -> Row:
    """Time a forward and a backward pass. The peak memory counts the weights and their gradients too."""
    candidates = step_candidates(group, config, sequences, tokens)
    for ours, theirs in zip(*(call(0) for call in candidates.values()), strict=True):
        require_alike(ours, theirs, 0.2)
    del ours, theirs  # These gradients must not count in the peaks.
    peaks = {}
    for side, call in zip(("ours", "peer"), candidates.values(), strict=True):
        if group.device.type == "cuda":
            torch.cuda.reset_peak_memory_stats()
            call(0)
            peaks[f"{side}_peak_mib"] = round(torch.cuda.max_memory_allocated() / MIB)
    return comparison(group, time_on_host(group, candidates, TURNS)) | peaks
