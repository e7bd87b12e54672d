"""Runs the scheduler's steps on one rank."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import numpy as np
import torch

from samesum.core.errors import InputError
from samesum.core.model.checkpoint import Checkpoint
from samesum.core.model.memory import model_bytes, require_host_memory, require_memory
from samesum.core.numerics.constants import BEST_TOKEN, KEY_BLOCK, NO_TARGET
from samesum.core.numerics.rope import rope_tables
from samesum.core.serving.steps import CacheSize, Chunk, StepOutput, pages_for
from samesum.core.settings import Settings
from samesum.torch_backend.arrays import to_numpy, to_torch
from samesum.torch_backend.comm.group import Group
from samesum.torch_backend.kernels import launcher
from samesum.torch_backend.model.transformer import Batch, Linear, Transformer
from samesum.torch_backend.passes.dispatch import RangedModel

LOGIT_ELEMENTS = {"cpu": 1 << 23, "cuda": 1 << 28}  # of the whole vocabulary, held at a time


@contextmanager
def _reporting_memory(group: Group) -> Iterator[None]:
    try:
        yield
    except (torch.OutOfMemoryError, MemoryError):
        raise InputError(
            f"too little memory on rank {group.rank}; use fewer --layers or a lower --max-num-batched-tokens"
        ) from None


def _require_memory(needed: int, group: Group) -> None:
    if group.device.type == "cpu":
        require_host_memory(needed)
    else:
        torch.cuda.empty_cache()
        require_memory(needed * group._placement.sharing // group.size, torch.cuda.mem_get_info()[0], "the GPU")
    with group._patiently():
        group._peers.agree("the check of free memory")  # a faster rank would take memory before a slower one looks


class TorchRunner:
    def __init__(self, checkpoint: Checkpoint, settings: Settings, group: Group, size: CacheSize) -> None:
        config, self._group = checkpoint.config, group
        _require_memory(model_bytes(config, settings.dtype, size.tokens), group)
        with _reporting_memory(group):
            self.model = Transformer(checkpoint, settings, group)
            shape = (size.pages, 2, len(self.model.shard.kv_heads), KEY_BLOCK, config.head_size)
            self.caches = [self.model.embedding.new_empty(shape) for _ in range(config.layers)]
        self._cos, self._sin = (to_torch(table, group.device) for table in rope_tables(config, size.longest))
        self.ranged = RangedModel(self.model, settings.token_ranges(config.width), settings.passes)
        self._steps = 0
        with group._patiently():
            if group.device.type == "cuda":
                self._load_kernels(min(settings.max_num_batched_tokens, size.tokens))
            group._peers.agree("the end of loading")

    def _load_kernels(self, most: int) -> None:
        """Goes through steps without launching our kernels, so that no real step compiles or keeps a peer waiting.

        A kernel's choice changes only with the range, above a power of two, or between prefill and decode.
        """
        ends = {count for part in self.ranged.ranges for count in part[:2] if count <= most}
        with launcher.loading_only():
            for tokens in sorted(ends | {min(1 << bits, most) for bits in range(most.bit_length() + 1)}):
                longest = min(len(self._cos), KEY_BLOCK)
                counts = [min(longest, tokens - first) for first in range(0, tokens, longest)]
                self.step([Chunk(0, (0,) * count, (BEST_TOKEN,) * count, (0,)) for count in counts])
        self.ranged.sites_run.clear()

    def watch_inputs(self) -> dict[str, float]:
        """From now on the result holds, by projection, the largest magnitude that it has read. Needs the passes off."""
        largest: dict[str, float] = {}

        def watch(linear: Linear, inputs: tuple[torch.Tensor]) -> None:
            seen = inputs[0].abs().max().item() if inputs[0].numel() else 0.0
            largest[linear.name] = np.maximum(largest.get(linear.name, 0.0), seen)

        for module in self.model.modules():
            if isinstance(module, Linear):
                module.register_forward_pre_hook(watch)
        return largest

    def _batch(self, chunks: Sequence[Chunk]) -> Batch:
        counts, lengths = np.array([(len(chunk.tokens), chunk.stop) for chunk in chunks]).T
        pages = np.zeros((len(chunks), pages_for(lengths.max())), np.int32)
        for row, chunk in zip(pages, chunks, strict=True):
            row[: pages_for(chunk.stop)] = chunk.pages[: pages_for(chunk.stop)]
        positions = np.concatenate([np.arange(chunk.start, chunk.stop) for chunk in chunks])
        page_of_token = pages[np.repeat(np.arange(len(chunks)), counts), positions // KEY_BLOCK].astype(np.int64)
        extents = to_torch(np.stack([counts.cumsum() - counts, counts, lengths], axis=1).astype(np.int32))
        device = self._group.device
        return Batch(
            tokens=to_torch(np.concatenate([chunk.tokens for chunk in chunks]), device),
            positions=to_torch(positions, device),
            slots=to_torch(page_of_token * KEY_BLOCK + positions % KEY_BLOCK, device),
            extents=extents.to(device),
            host_extents=extents,
            pages=to_torch(pages, device),
            cos=self._cos,
            sin=self._sin,
        )

    @torch.inference_mode()
    def step(self, chunks: Sequence[Chunk], *, keep_hidden: bool = False) -> StepOutput:
        batch, device = self._batch(chunks), self._group.device
        all_targets = np.concatenate([chunk.targets for chunk in chunks])
        wanted = np.flatnonzero(all_targets != NO_TARGET)
        rows, targets = to_torch(wanted, device), to_torch(all_targets[wanted], device)
        logprobs = torch.empty(len(rows), dtype=torch.float32, device=device)
        at_once = max(LOGIT_ELEMENTS[device.type] // self.model.config.vocabulary, 1)
        self._steps += 1
        step = f"step {self._steps} with {len(all_targets)} tokens and {len(rows)} targets"
        with self._group.agreed(step), _reporting_memory(self._group):
            hidden = self.ranged(len(all_targets), batch, self.caches)[rows]
            for first in range(0, len(rows), at_once):
                part = slice(first, first + at_once)
                targets[part], logprobs[part] = self.model.logprobs(hidden[part], targets[part])
            self._group.synchronize()
        return StepOutput(to_numpy(targets), to_numpy(logprobs), to_numpy(hidden) if keep_hidden else None)
