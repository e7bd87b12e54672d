"""A rank's KV cache, and the RoPE tables for its longest sequence."""

import torch
from torch import Tensor

from samesum.core.numerics.constants import KEY_BLOCK
from samesum.core.numerics.formats import next_power_of_two
from samesum.core.numerics.rope import rope_tables
from samesum.core.serving.demand import CACHE_TOKENS
from samesum.core.serving.memory import cache_bytes, room_for_cache
from samesum.core.serving.settings import Settings
from samesum.core.serving.steps import CacheSize, pages_for
from samesum.torch_backend.arrays import to_torch
from samesum.torch_backend.nn import CausalLM
from samesum.torch_backend.nn.attention import new_cache
from samesum.torch_backend.nn.batch import Tables, table_key
from samesum.torch_backend.ranks.group import Group
from samesum.torch_backend.runtime.gpu_memory import Growing

SHORT_CONTEXT = 2048  # up to here, one graph and one RoPE table serve all lengths


class Cache:
    """`layers` has the pages that exist. A step takes `whole_layers` and `tables`, which on a GPU never move."""

    def __init__(self, model: CausalLM, settings: Settings, group: Group) -> None:
        self._spec, self._settings, self._group = model.spec, settings, group
        self._page_bytes = max(KEY_BLOCK * cache_bytes(model.spec, settings.dtype, model.layout.shard), 1)
        memory = torch.cuda.get_device_properties(group.device).total_memory if group.device.type == "cuda" else 0
        self._layers = [Growing(new_cache(block.self_attn, 0), memory // self._page_bytes) for block in model.blocks]
        self._attentions = {table_key(block.attention): block.attention for block in model.spec.block_counts}
        self._tables = {
            key: [Growing(like, model.spec.context) for _ in ("cos", "sin")]
            for key, own in self._attentions.items()
            for like in [torch.empty((0, own.rope_size // 2), dtype=torch.float32, device=group.device)]
        }
        self.size, self._asked = CacheSize(0, 0), 0

    @property
    def layers(self) -> list[Tensor]:
        return [layer.held for layer in self._layers]

    @property
    def whole_layers(self) -> list[Tensor]:
        return [layer.whole for layer in self._layers]

    @property
    def tables(self) -> Tables:
        return {key: (cos.whole, sin.whole) for key, (cos, sin) in self._tables.items()}

    def _affordable(self, pages: int) -> int:
        """Of these, by the rank with the least room."""
        group, settings = self._group, self._settings
        if group.device.type == "cpu":
            return pages
        torch.cuda.empty_cache()
        if settings.kv_cache_tokens:
            return pages
        free, total = torch.cuda.mem_get_info()
        held = torch.cuda.memory_reserved() + sum(layer.mapped_bytes for layer in self._layers)
        room = room_for_cache(
            self._spec, settings, total=total, free=free, held=held, sharing=group.channel.placement.sharing
        )
        with group.channel.patiently():
            by_rank = group.channel.peers.share("the size of the cache", [self.size.pages + room // self._page_bytes])
        return min(pages, *(most for [most] in by_rank))

    def grow(self, wanted: CacheSize) -> None:
        """Keeps what it holds. All ranks call it together."""
        old = self.size
        longest = min(next_power_of_two(max(wanted.longest, old.longest, SHORT_CONTEXT)), self._spec.context)
        pages = max(old.pages, min(pages_for(wanted.longest), wanted.pages), 1)
        if wanted.pages > self._asked:
            self._asked = max(wanted.pages, old.pages + min(old.pages, pages_for(CACHE_TOKENS)))
            pages = max(pages, self._affordable(self._asked))
        for key, own in self._attentions.items() if longest > old.longest else ():
            for table, values in zip(self._tables[key], rope_tables(own.rope, own.rope_size, longest), strict=True):
                table.grow(longest)
                table.held.copy_(to_torch(values))
        for layer in self._layers:
            layer.grow(pages)
        self.size = CacheSize(pages, longest)
