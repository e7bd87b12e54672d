"""A rank's KV cache, and the RoPE tables for its longest sequence."""

import torch
from torch import Tensor

from samesum.core.numerics.constants import KEY_BLOCK
from samesum.core.numerics.formats import next_power_of_two
from samesum.core.serving.demand import CACHE_TOKENS
from samesum.core.serving.memory import cache_bytes, room_for_cache
from samesum.core.serving.settings import Settings
from samesum.core.serving.steps import CacheSize, pages_for
from samesum.torch_backend.nn import CausalLM
from samesum.torch_backend.nn.attention import new_cache
from samesum.torch_backend.nn.batch import Tables, tables_for
from samesum.torch_backend.ranks.group import Group

SHORT_CONTEXT = 2048  # up to here, one graph and one RoPE table serve all lengths


class Cache:
    def __init__(self, model: CausalLM, settings: Settings, group: Group) -> None:
        self._model, self._settings, self._group = model, settings, group
        self.layers: list[Tensor] = [new_cache(block.self_attn, 0) for block in model.blocks]
        self.tables: Tables = {}
        self.size, self._asked = CacheSize(0, 0), 0

    def _affordable(self, pages: int) -> int:
        """Of these, by the rank with the least room."""
        group, spec, settings = self._group, self._model.spec, self._settings
        if group.device.type == "cpu" or settings.kv_cache_tokens:
            return pages
        torch.cuda.empty_cache()
        (free, total), held = torch.cuda.mem_get_info(), torch.cuda.memory_reserved()
        room = room_for_cache(
            spec, settings, total=total, free=free, held=held, sharing=group.channel.placement.sharing
        )
        page = max(KEY_BLOCK * cache_bytes(spec, settings.dtype, self._model.layout.shard), 1)
        with group.channel.patiently():
            by_rank = group.channel.peers.share("the size of the cache", [self.size.pages + room // page])
        return min(pages, *(most for [most] in by_rank))

    def grow(self, wanted: CacheSize) -> bool:
        """Keeps what it holds. Says whether a tensor has moved. All ranks call it together."""
        old, spec = self.size, self._model.spec
        longest = min(next_power_of_two(max(wanted.longest, old.longest, SHORT_CONTEXT)), spec.context)
        pages = max(old.pages, min(pages_for(wanted.longest), wanted.pages), 1)
        if wanted.pages > self._asked:
            self._asked = max(wanted.pages, old.pages + min(old.pages, pages_for(CACHE_TOKENS)))
            pages = max(pages, self._affordable(self._asked))
        if longest > old.longest:
            self.tables = tables_for((block.attention for block in spec.block_counts), longest, self._group.device)
        if pages > old.pages:
            for index, block in enumerate(self._model.blocks):
                (grown := new_cache(block.self_attn, pages))[: old.pages] = self.layers[index]
                self.layers[index] = grown
        self.size = CacheSize(pages, longest)
        return self.size != old
