"""A rank's KV cache, and the RoPE tables for its longest sequence."""

from bisect import bisect_right

import torch
from torch import Tensor

from samesum.core.model.spec import AttentionSpec, CacheForm
from samesum.core.numerics.formats import ceil_div, next_power_of_two
from samesum.core.scheduling.memory import page_bytes, room_for_cache, step_bytes
from samesum.core.scheduling.steps import CacheSize, Pool, pages_for
from samesum.core.settings.settings import Settings
from samesum.torch_backend.arrays import to_torch
from samesum.torch_backend.nn import CausalLM
from samesum.torch_backend.nn.batch import Tables, position_tables, table_key
from samesum.torch_backend.ranks.group import Group
from samesum.torch_backend.runtime.gpu_memory import Growing
from samesum.torch_backend.runtime.pools import POOL_SIZES, PoolSize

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

        # The pool for every token measures the cache, so it is there even if no layer uses it.
        layer_forms = [block.token_mixer.cache_form for block in spec.blocks]
        self._pools: dict[CacheForm, PoolSize] = {}
        for form in dict.fromkeys([CacheForm.TOKEN_PAGES, *layer_forms]):
            self._pools[form] = POOL_SIZES[form](
                spec, settings, page_bytes(spec, settings.dtype, model.layout.shard, form)
            )
        self._token_pool = self._pools[CacheForm.TOKEN_PAGES]
        self._pool_by_layer = [self._pools[form] for form in layer_forms]

        memory = torch.cuda.get_device_properties(group.device).total_memory if group.device.type == "cuda" else 0
        self._layers: list[Growing] = []
        for block, pool in zip(model.blocks, self._pool_by_layer, strict=True):
            most_pages = memory // max(pool.page_bytes, 1)
            self._layers.append(Growing(block.token_mixer.new_cache(0), most_pages))

        self._attentions = {table_key(attention): attention for attention in spec.attentions}
        self._tables = {key: self._new_tables(attention) for key, attention in self._attentions.items()}

    def _new_tables(self, attention: AttentionSpec) -> list[Growing]:
        """Make a layer's `position_tables` with no rows. They can grow to the model's context."""
        tables = position_tables(attention.rope, attention.rope_size, attention.query_scale, 1)
        return [Growing(to_torch(table, self._group.device), self._spec.context) for table in tables]

    @property
    def layers(self) -> list[Tensor]:
        return [layer.held for layer in self._layers]

    @property
    def whole_layers(self) -> list[Tensor]:
        return [layer.whole for layer in self._layers]

    @property
    def tables(self) -> Tables:
        return {key: tuple(table.whole for table in tables) for key, tables in self._tables.items()}

    @property
    def mapped_bytes(self) -> int:
        return sum(layer.mapped_bytes for layer in self._layers)

    @property
    def other_pools(self) -> dict[CacheForm, Pool]:
        """What the scheduler needs to know of each kind of cache, other than the pages for every token."""
        pools = self._pools.items()
        return {form: Pool(pool.pages, pool.reach) for form, pool in pools if pool is not self._token_pool}

    def _pages_beside(self, pool: PoolSize, token_pages: int) -> int:
        """Return a pool's pages that go with so many of the token pool: all get the same share of what they asked."""
        return ceil_div(token_pages * pool.asked_pages, self._token_pool.asked_pages)

    def _added_bytes(self, token_pages: int) -> int:
        """Return the bytes that it takes to grow to so many pages, and the other pools to what goes with them."""
        pools = self._pools.values()
        return sum(max(self._pages_beside(pool, token_pages) - pool.pages, 0) * pool.page_bytes for pool in pools)

    def _affordable_pages(self) -> int:
        """Return how many of the pages that the token pool asked for fit on the rank with the least room."""
        group = self._group
        asked_pages = self._token_pool.asked_pages
        if group.device.type == "cpu":
            return asked_pages
        torch.cuda.empty_cache()
        if self._settings.kv_cache_tokens:
            return asked_pages
        free, total = torch.cuda.mem_get_info()
        held = torch.cuda.memory_reserved() + self.mapped_bytes
        room = room_for_cache(
            self._spec, self._settings, total=total, free=free, held=held, sharing=group.channel.placement.sharing
        )
        fit_here = bisect_right(range(asked_pages + 1), room, key=self._added_bytes) - 1
        with group.channel.patiently():
            return min(pages for [pages] in group.channel.peers.share("the size of the cache", [fit_here]))

    def _affordable_states(self, new_pages: dict[PoolSize, int]) -> int:
        """Return how many slots for states fit on the GPU with the least room, once the other pools have `new_pages`.

        This is for a KV cache of a stated size, which may fill the card and does not give way.
        """
        group = self._group
        states = self._pools[CacheForm.STATES]
        free = torch.cuda.mem_get_info()[0] // group.channel.placement.sharing
        for_others = sum((new_pages[pool] - pool.pages) * pool.page_bytes for pool in new_pages if pool is not states)
        room = max(free - for_others - step_bytes(self._spec, self._settings), 0)
        fit_here = min(states.pages + int(room * SPARE_SHARE) // max(states.page_bytes, 1), new_pages[states])
        with group.channel.patiently():
            fit = min(slots for [slots] in group.channel.peers.share("the number of states", [fit_here]))
        return max(fit, 1)

    def grow(self, wanted: CacheSize) -> None:
        """Grow toward `wanted` as far as memory allows, and keep what the cache holds. All ranks call it together."""
        pools = self._pools.values()
        longest = min(next_power_of_two(max(wanted.longest, self.size.longest, SHORT_CONTEXT)), self._spec.context)

        # The longest sequence gets its pages, however little memory there is.
        least_token_pages = max(min(pages_for(wanted.longest), wanted.pages), 1)
        new_pages = {pool: max(pool.pages, pool.least_pages(least_token_pages)) for pool in pools}

        requests = {pool: pool.pages_to_ask_for(wanted) for pool in pools}
        if any(requests[pool] > pool.asked_pages for pool in pools):
            for pool in pools:
                pool.asked_pages = max(pool.asked_pages, requests[pool])
            affordable = self._affordable_pages()
            new_pages = {pool: max(new_pages[pool], self._pages_beside(pool, affordable)) for pool in pools}
            if self._spec.has_states and self._settings.kv_cache_tokens and self._group.device.type == "cuda":
                new_pages[self._pools[CacheForm.STATES]] = self._affordable_states(new_pages)

        if longest > self.size.longest:
            self._grow_tables(longest)
        for layer, pool in zip(self._layers, self._pool_by_layer, strict=True):
            layer.grow(new_pages[pool])
        for pool in pools:
            pool.pages = new_pages[pool]
        self.size = CacheSize(self._token_pool.pages, longest)

    def _grow_tables(self, positions: int) -> None:
        for key, attention in self._attentions.items():
            tables = position_tables(attention.rope, attention.rope_size, attention.query_scale, positions)
            for table, values in zip(self._tables[key], tables, strict=True):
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
        for pool in self._pools.values():
            pool.pages = pool.asked_pages = pool.pages * kept_parts // PARTS
        self.size = self.size._replace(pages=self._token_pool.pages)
