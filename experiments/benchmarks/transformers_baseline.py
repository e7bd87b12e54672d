"""The baseline for whole steps: transformers' layers on our weights, compiled, with a static cache.

Its layers share one compiled graph. The cache has exactly the step's length, so SDPA needs no mask and can take its
fastest kernels.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from samesum.experiments.benchmarks.attention import unpaged
from samesum.torch_backend.nn.linear import Linear
from samesum.torch_backend.nn.weights.shards import projection_names


def _layer(block: Any, layer_class: type, config: Any) -> Any:
    """Make a transformers layer that shares the weights of one of our blocks."""
    weights = {name: weight for name, weight in block.state_dict().items() if "_proj" not in name}
    for path, module in block.named_modules():
        if isinstance(module, Linear):
            parts = module.weight.split([len(part.rows) for part in module.projections])
            weights |= {
                f"{name}.weight": weight for name, weight in zip(projection_names(module, path), parts, strict=True)
            }
    with torch.device("meta"):
        layer = layer_class(config, layer_idx=0)
    layer.load_state_dict(weights, assign=True)
    return layer.eval()


def _static_cache(config: Any, keys: Tensor, values: Tensor) -> Any:
    """Make a full static cache of one layer from its keys and values [S kv L d]."""
    from transformers import StaticCache

    cache = StaticCache(config=config, max_cache_len=keys.shape[2])
    cache.update(keys, values, 0)
    return cache


def _run_layer(layer: Any, x: Tensor, angles: tuple[Tensor, Tensor], cache: Any) -> Tensor:
    cache.layers[0].cumulative_length.sub_(x.shape[1])  # Every call repeats the same step.
    return layer(x, past_key_values=cache, position_embeddings=angles)


def compiled_step(our_model: Any, caches: Sequence[Tensor], tokens: Tensor) -> Callable[[], tuple[Tensor, Tensor]]:
    """Return a function that takes one step, and gives each sequence's best token and last hidden state.

    `tokens` [S T] are the last tokens of the sequences that fill our `caches`.
    """
    from transformers import AutoModel

    from samesum.backends.transformers_model import preset_config

    config = preset_config(replace(our_model.spec, blocks=our_model.spec.blocks[:1]))
    sequences, count = tokens.shape
    embedding = our_model.model.embed_tokens.weight
    with torch.device("meta"):
        template = AutoModel.from_config(config)
    layers = [_layer(block, type(template.layers[0]), config) for block in our_model.blocks]
    static_caches = [_static_cache(config, *unpaged(cache, sequences)) for cache in caches]
    length = static_caches[0].layers[0].max_cache_len
    positions = torch.arange(length - count, length, device=tokens.device)[None]
    angles = type(template.rotary_emb)(config).to(tokens.device)(embedding, positions)
    run_layer = torch.compile(_run_layer, fullgraph=True, dynamic=False, disable=not tokens.is_cuda)

    @torch.no_grad()
    def step() -> tuple[Tensor, Tensor]:
        x = embedding[tokens]
        for layer, cache in zip(layers, static_caches, strict=True):
            x = run_layer(layer, x, angles, cache)
        hidden = torch.nn.functional.rms_norm(x[:, -1], x.shape[-1:], our_model.model.norm.weight, config.rms_norm_eps)
        return (hidden @ our_model.lm_head.weight.T).argmax(1), hidden

    return step
