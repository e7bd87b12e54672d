"""A rank's KV cache, and the RoPE tables for its longest sequence."""

from bisect import bisect_right

import torch
from torch import Tensor

from samesum.core.model.spec import CacheForm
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
    """Holds the memory of each layer's pages, which grows in place and gives way to training.

    `layers` has the pages that exist. A step takes `whole_layers` and `tables`, which on a GPU never move.
    """

    def __init__(self, model: CausalLM, settings: Settings, group: Group) -> None:
        spec = model.spec
        self._spec = spec
        self._settings = settings
        self._group = group
        self.size = CacheSize(0, 0)
        self.window = WindowCache(spec.widest_window) if spec.widest_window else None
        self._asked_pages = 0  # the most that were asked for, which memory may not have allowed
        self._asked_window_pages = 0

        # A page's bytes over all the layers without a window, and over all those with one.
        self._page_bytes = KEY_BLOCK * cache_bytes(spec, settings.dtype, model.layout.shard, CacheForm.TOKEN_PAGES)
        self._window_page_bytes = KEY_BLOCK * cache_bytes(
            spec, settings.dtype, model.layout.shard, CacheForm.WINDOW_PAGES
        )
        memory = torch.cuda.get_device_properties(group.device).total_memory if group.device.type == "cuda" else 0
        self._layers: list[Growing] = []
        for block in model.blocks:
            layer = block.self_attn
            page_bytes = self._window_page_bytes if layer.spec.window else self._page_bytes
            most_pages = memory // max(page_bytes, 1)
            self._layers.append(Growing(new_cache(layer, 0), most_pages))

        self._attentions = {table_key(block.attention): block.attention for block in spec.block_counts}
        self._tables = {key: self._new_tables(attention.rope_size) for key, attention in self._attentions.items()}

    def _new_tables(self, rotary_dimensions: int) -> tuple[Growing, Growing]:
        """Make empty tables of cosines and sines, which can grow to the model's context."""
        empty = torch.empty((0, rotary_dimensions // 2), dtype=torch.float32, device=self._group.device)
        return Growing(empty, self._spec.context), Growing(empty, self._spec.context)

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

    @property
    def _window_pages(self) -> int:
        return self.window.pages if self.window else 0

    def _window_pages_beside(self, pages: int) -> int:
        """Return the window pages that go with `pages`: both kinds of layer get the same share of what was asked."""
        return ceil_div(pages * self._asked_window_pages, self._asked_pages)

    def _added_bytes(self, pages: int) -> int:
        """Return the bytes that it takes to grow to `pages`, and to the window pages that go with them."""
        added_pages = max(pages - self.size.pages, 0)
        added_window_pages = max(self._window_pages_beside(pages) - self._window_pages, 0)
        return added_pages * self._page_bytes + added_window_pages * self._window_page_bytes

    def _affordable_pages(self) -> int:
        """Return how many of the pages that were asked for fit on the rank with the least room."""
        group = self._group
        if group.device.type == "cpu":
            return self._asked_pages
        torch.cuda.empty_cache()
        if self._settings.kv_cache_tokens:
            return self._asked_pages
        free, total = torch.cuda.mem_get_info()
        held = torch.cuda.memory_reserved() + self.mapped_bytes
        room = room_for_cache(
            self._spec, self._settings, total=total, free=free, held=held, sharing=group.channel.placement.sharing
        )
        fit_here = bisect_right(range(self._asked_pages + 1), room, key=self._added_bytes) - 1
        with group.channel.patiently():
            return min(pages for [pages] in group.channel.peers.share("the size of the cache", [fit_here]))

    def grow(self, wanted: CacheSize) -> None:
        """Grow toward `wanted` as far as memory allows, and keep what the cache holds. All ranks call it together."""
        old = self.size
        window = self.window
        longest = min(next_power_of_two(max(wanted.longest, old.longest, SHORT_CONTEXT)), self._spec.context)

        # The longest sequence gets its pages, however little memory there is.
        least_pages = max(min(pages_for(wanted.longest), wanted.pages), 1)
        pages = max(old.pages, least_pages)
        window_pages = max(window.pages, min(least_pages, window.most_pages)) if window else 0

        wanted_window_pages = window.demand(wanted, self._settings.max_num_batched_tokens) if window else 0
        if wanted.pages > self._asked_pages or wanted_window_pages > self._asked_window_pages:
            if wanted.pages > self._asked_pages:
                least_growth = min(old.pages, pages_for(CACHE_TOKENS))
                self._asked_pages = max(wanted.pages, old.pages + least_growth)
            self._asked_window_pages = max(wanted_window_pages, self._asked_window_pages)
            affordable = self._affordable_pages()
            pages = max(pages, affordable)
            window_pages = max(window_pages, self._window_pages_beside(affordable))

        if longest > old.longest:
            self._grow_tables(longest)
        for layer, block in zip(self._layers, self._spec.blocks, strict=True):
            layer.grow(window_pages if block.attention.window else pages)
        self.size = CacheSize(pages, longest)
        if window:
            self.window = window._replace(pages=window_pages)

    def _grow_tables(self, positions: int) -> None:
        for key, attention in self._attentions.items():
            cos_and_sin = rope_tables(attention.rope, attention.rope_size, positions)
            for table, values in zip(self._tables[key], cos_and_sin, strict=True):
                table.grow(positions)
                table.held.copy_(to_torch(values))

    def make_room(self, needed: int) -> None:
        """Shrink until each rank's GPU has this many bytes to spare. All ranks call it together.

        If it shrinks, it counts as empty afterwards. Mapping memory again takes time in proportion, so it gives back no
        more than it must.
        """
        group = self._group
        held = self.mapped_bytes
        spare = 0
        if group.device.type == "cuda":
            cached_by_torch = torch.cuda.memory_reserved() - torch.cuda.memory_allocated()
            spare = torch.cuda.mem_get_info()[0] // group.channel.placement.sharing + cached_by_torch
        bytes_to_keep = max(held + spare - int(needed / SPARE_SHARE), 0)
        parts_here = min(bytes_to_keep * PARTS // max(held, 1), PARTS)
        kept_parts = min(parts for [parts] in group.channel.peers.share("the room for training", [parts_here]))
        if kept_parts == PARTS:
            return
        group.synchronize()
        for layer in self._layers:
            layer.shrink(len(layer.held) * kept_parts // PARTS)
        self.size = self.size._replace(pages=self.size.pages * kept_parts // PARTS)
        if self.window:
            self.window = self.window._replace(pages=self.window.pages * kept_parts // PARTS)
        self._asked_pages = self.size.pages
        self._asked_window_pages = self._window_pages
