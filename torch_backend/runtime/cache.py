"""A rank's KV cache, and the RoPE tables for its longest sequence."""

from bisect import bisect_right

import torch
from torch import Tensor

from samesum.core.numerics.constants import KEY_BLOCK
from samesum.core.numerics.formats import ceil_div, next_power_of_two
from samesum.core.numerics.rope import rope_tables
from samesum.core.scheduling.demand import CACHE_TOKENS
from samesum.core.scheduling.memory import cache_bytes, room_for_cache
from samesum.core.scheduling.steps import CacheSize, WindowCache, pages_for
from samesum.core.settings.settings import Settings
from samesum.torch_backend.arrays import to_torch
from samesum.torch_backend.nn import CausalLM
from samesum.torch_backend.nn.attention import new_cache
from samesum.torch_backend.nn.batch import Tables, table_key
from samesum.torch_backend.ranks.group import Group
from samesum.torch_backend.runtime.gpu_memory import Growing

SHORT_CONTEXT = 2048  # up to here, one graph and one RoPE table serve all lengths
SPARE_SHARE = 0.8  # of what seems free: some of PyTorch's cached memory is in fragments, or belongs to graphs
PARTS = 16  # of the cache, which give way to training one by one


class Cache:
    """`layers` has the pages that exist. A step takes `whole_layers` and `tables`, which on a GPU never move."""

    def __init__(self, model: CausalLM, settings: Settings, group: Group) -> None:
        self._spec, self._settings, self._group = model.spec, settings, group
        self._page_bytes = [  # in the layers without a window, and in those with one
            KEY_BLOCK * cache_bytes(model.spec, settings.dtype, model.layout.shard, windows=x) for x in (False, True)
        ]
        memory = torch.cuda.get_device_properties(group.device).total_memory if group.device.type == "cuda" else 0
        self._layers = [
            Growing(new_cache(layer, 0), memory // max(self._page_bytes[bool(layer.spec.window)], 1))
            for layer in (block.self_attn for block in model.blocks)
        ]
        self.window = WindowCache(model.spec.widest_window) if model.spec.widest_window else None
        self._attentions = {table_key(block.attention): block.attention for block in model.spec.block_counts}
        self._tables = {
            key: [Growing(like, model.spec.context) for _ in ("cos", "sin")]
            for key, own in self._attentions.items()
            for like in [torch.empty((0, own.rope_size // 2), dtype=torch.float32, device=group.device)]
        }
        self.size, self._asked, self._asked_for_windows = CacheSize(0, 0), 0, 0

    @property
    def layers(self) -> list[Tensor]:
        return [layer.held for layer in self._layers]

    @property
    def whole_layers(self) -> list[Tensor]:
        return [layer.whole for layer in self._layers]

    @property
    def tables(self) -> Tables:
        return {key: (cos.whole, sin.whole) for key, (cos, sin) in self._tables.items()}

    @property
    def mapped_bytes(self) -> int:
        return sum(layer.mapped_bytes for layer in self._layers)

    def _for_windows(self, pages: int) -> int:
        """Where memory is short, both kinds of layer get the same share of what was asked."""
        return ceil_div(pages * self._asked_for_windows, self._asked)

    def _added_bytes(self, pages: int) -> int:
        added = pages - self.size.pages, self._for_windows(pages) - (self.window.pages if self.window else 0)
        return sum(max(count, 0) * size for count, size in zip(added, self._page_bytes, strict=True))

    def _affordable(self) -> int:
        """Of the pages that were asked for, by the rank with the least room."""
        group, settings, pages = self._group, self._settings, self._asked
        if group.device.type == "cpu":
            return pages
        torch.cuda.empty_cache()
        if settings.kv_cache_tokens:
            return pages
        free, total = torch.cuda.mem_get_info()
        held = torch.cuda.memory_reserved() + self.mapped_bytes
        room = room_for_cache(
            self._spec, settings, total=total, free=free, held=held, sharing=group.channel.placement.sharing
        )
        own = bisect_right(range(pages + 1), room, key=self._added_bytes) - 1
        with group.channel.patiently():
            return min(most for [most] in group.channel.peers.share("the size of the cache", [own]))

    def grow(self, wanted: CacheSize) -> None:
        """Keeps what it holds. All ranks call it together."""
        old = self.size
        longest = min(next_power_of_two(max(wanted.longest, old.longest, SHORT_CONTEXT)), self._spec.context)
        least, window = max(min(pages_for(wanted.longest), wanted.pages), 1), self.window
        pages, windowed = max(old.pages, least), max(window.pages, min(least, window.most_pages)) if window else 0
        for_windows = window.demand(wanted, self._settings.max_num_batched_tokens) if window else 0
        if wanted.pages > self._asked or for_windows > self._asked_for_windows:
            if wanted.pages > self._asked:
                self._asked = max(wanted.pages, old.pages + min(old.pages, pages_for(CACHE_TOKENS)))
            self._asked_for_windows = max(for_windows, self._asked_for_windows)
            pages, windowed = max(pages, most := self._affordable()), max(windowed, self._for_windows(most))
        for key, own in self._attentions.items() if longest > old.longest else ():
            for table, values in zip(self._tables[key], rope_tables(own.rope, own.rope_size, longest), strict=True):
                table.grow(longest)
                table.held.copy_(to_torch(values))
        for layer, block in zip(self._layers, self._spec.blocks, strict=True):
            layer.grow(windowed if block.attention.window else pages)
        self.size, self.window = CacheSize(pages, longest), window and window._replace(pages=windowed)

    def make_room(self, needed: int) -> None:
        """Shrinks until each rank's GPU has this many bytes to spare, and is then empty. All ranks call it together.

        Mapping memory again takes time in proportion, so it gives back no more than it must.
        """
        group, spare, held = self._group, 0, self.mapped_bytes
        if group.device.type == "cuda":
            cached = torch.cuda.memory_reserved() - torch.cuda.memory_allocated()
            spare = torch.cuda.mem_get_info()[0] // group.channel.placement.sharing + cached
        own = min(max(held + spare - int(needed / SPARE_SHARE), 0) * PARTS // max(held, 1), PARTS)
        if (kept := min(x for [x] in group.channel.peers.share("the room for training", [own]))) == PARTS:
            return
        group.synchronize()
        for layer in self._layers:
            layer.shrink(len(layer.held) * kept // PARTS)
        self.size = self.size._replace(pages=self.size.pages * kept // PARTS)
        self.window = self.window and self.window._replace(pages=self.window.pages * kept // PARTS)
        self._asked, self._asked_for_windows = self.size.pages, self.window.pages if self.window else 0
