"""The gated delta rule as a kind of token mixer."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import numpy as np

from samesum.core.model.kernels import Kernel, Projection, Step, matmul
from samesum.core.model.shapes import Shape
from samesum.core.model.shards import Cuts, Shard
from samesum.core.model.spec.gated_delta import TAPS, GatedDeltaSpec
from samesum.core.model.spec.token_mixers.kind import CacheForm, TokenMixerKind
from samesum.core.numerics.constants import DELTA_CHAINS, DELTA_RUN
from samesum.core.numerics.formats import ceil_div

DELTA_MODULE = "linear_attn"
DECAY_RATES = "A_log"  # stays in fp32, whatever the model's dtype
CONVOLVED_PARTS = ("q", "k", "v")
INPUT_PARTS = (*CONVOLVED_PARTS, "z", "b", "a")  # what the input projections give, in the order of a rank's columns
NEVER_QUANTIZED = ("in_proj_b", "in_proj_a", "in_proj_ba")  # as in the published FP8 checkpoints

# The recurrence has no fitted curve. These turn a prefill into work that takes as long on attention's curve as a
# prototype did on an H200, with 32 heads of 128 x 128: 890 µs for 8 x 1,024 tokens, and 1,590 µs for 1 x 8,192.
FLOPS_FOR_AN_ELEMENT = 116  # of a matrix, for each token
DEPTH_OF_A_TOKEN = 13.5


class RowBlock(NamedTuple):
    """Consecutive rows of a whole tensor that a rank holds."""

    rows: range
    copied: int = 0  # how many of the first an earlier rank holds too


class InputPart(NamedTuple):
    """Where one of q, k, v, z, b and a lies in a whole input projection."""

    projection: str
    rows: np.ndarray  # int64, by head


@dataclass(frozen=True)
class GatedDeltaMixer(TokenMixerKind):
    """A layer that keeps a state for each sequence. Its tensors have the names and shapes that transformers saves.

    A rank holds whole value heads, and a copy of each key head that they read. Its input projections give it the
    columns q, k, v, z, b and a, in that order, where z is the results' gate, and b and a give beta and the decay.
    """

    spec: GatedDeltaSpec

    FP8_PROJECTIONS: ClassVar[Mapping[str, str]] = {
        "in_proj_qkv": "in_proj_qkv",
        "in_proj_z": "in_proj_qkv",
        "in_proj_qkvz": "in_proj_qkv",
        "out_proj": "out_proj",
    }
    OPS: ClassVar[tuple[str, ...]] = (
        *(f"delta_{part}" for part in INPUT_PARTS),
        *(f"convolved_{part}" for part in CONVOLVED_PARTS),
        "delta_rule",
        "attention",
    )
    PROJECTION_OPS: ClassVar[Mapping[str, str]] = {}

    def _key_rows(self, shard: Shard, first_row: int) -> RowBlock:
        """Return a rank's rows of the queries or of the keys, if those of all heads start at `first_row`."""
        size = self.spec.key_size
        key_heads = shard.kv_heads(self.spec)
        rows = range(first_row + key_heads.start * size, first_row + key_heads.stop * size)
        starts_inside_a_group = bool(key_heads) and shard.heads(self.spec).start % self.spec.heads_per_kv > 0
        return RowBlock(rows, size if starts_inside_a_group else 0)

    def _value_rows(self, shard: Shard, size: int, first_row: int = 0) -> RowBlock:
        """Return a rank's rows of a part that has `size` for each value head, and starts at `first_row`."""
        heads = shard.heads(self.spec)
        return RowBlock(range(first_row + heads.start * size, first_row + heads.stop * size))

    def convolved_rows(self, shard: Shard) -> tuple[RowBlock, ...]:
        """Return a rank's rows of `conv1d.weight`: those of its queries, of its keys and of its values."""
        all_keys = self.spec.key_heads * self.spec.key_size
        queries = self._key_rows(shard, 0)
        keys = self._key_rows(shard, all_keys)
        return queries, keys, self._value_rows(shard, self.spec.value_size, 2 * all_keys)

    def input_rows(self, shard: Shard) -> dict[str, tuple[RowBlock, ...]]:
        """Return a rank's rows of each input projection. One after the other, they give q, k, v, z, b and a."""
        if self.spec.interleaved:
            return self._interleaved_rows(shard)
        return {
            "in_proj_qkv": self.convolved_rows(shard),
            "in_proj_z": (self._value_rows(shard, self.spec.value_size),),
            "in_proj_b": (self._value_rows(shard, 1),),
            "in_proj_a": (self._value_rows(shard, 1),),
        }

    def _interleaved_rows(self, shard: Shard) -> dict[str, tuple[RowBlock, ...]]:
        """Return `input_rows` of tensors in which each key head has its q, k, v and z together, and its b and a."""
        spec = self.spec
        group = spec.heads_per_kv
        heads = shard.heads(spec)
        group_values = group * spec.value_size
        group_rows = 2 * spec.key_size + 2 * group_values

        def key_blocks(offset: int) -> list[RowBlock]:
            blocks = []
            for key_head in shard.kv_heads(spec):
                first = key_head * group_rows + offset
                is_copy = key_head * group < heads.start
                blocks.append(RowBlock(range(first, first + spec.key_size), spec.key_size if is_copy else 0))
            return blocks or [RowBlock(range(0))]

        def value_blocks(offset: int, *, size: int, stride: int) -> list[RowBlock]:
            blocks = []
            for key_head in shard.kv_heads(spec):
                first = key_head * stride + offset
                held = range(max(heads.start - key_head * group, 0), min(heads.stop - key_head * group, group))
                blocks.append(RowBlock(range(first + held.start * size, first + held.stop * size)))
            return blocks or [RowBlock(range(0))]

        values = value_blocks(2 * spec.key_size, size=spec.value_size, stride=group_rows)
        gates = value_blocks(2 * spec.key_size + group_values, size=spec.value_size, stride=group_rows)
        b = value_blocks(0, size=1, stride=2 * group)
        a = value_blocks(group, size=1, stride=2 * group)
        return {"in_proj_qkvz": (*key_blocks(0), *key_blocks(spec.key_size), *values, *gates), "in_proj_ba": (*b, *a)}

    def input_parts(self) -> dict[str, InputPart]:
        """Return the projection and the rows that give each of `INPUT_PARTS` for all heads."""
        spec = self.spec
        all_keys = spec.key_heads * spec.key_size
        all_values = spec.heads * spec.value_size
        sizes = (all_keys, all_keys, all_values, all_values, spec.heads, spec.heads)
        blocks = [(name, block.rows) for name, blocks in self.input_rows(Shard()).items() for block in blocks]
        projection_of_column = np.repeat([name for name, _ in blocks], [len(rows) for _, rows in blocks])
        row_of_column = np.concatenate([np.arange(rows.start, rows.stop) for _, rows in blocks])
        return {
            part: InputPart(str(projection_of_column[stop - size]), row_of_column[stop - size : stop])
            for part, size, stop in zip(INPUT_PARTS, sizes, np.cumsum(sizes), strict=True)
        }

    def channels(self, shard: Shard) -> int:
        """Return how many columns a rank's convolution has: its queries, keys and values."""
        return sum(len(block.rows) for block in self.convolved_rows(shard))

    def tensor_shapes(self, width: int, shard: Shard) -> dict[str, Shape]:
        """Return the shapes of a rank's tensors. Every rank holds the norm whole."""
        heads = len(shard.heads(self.spec))
        shapes: dict[str, Shape] = {
            f"{name}.weight": (sum(len(block.rows) for block in blocks), width)
            for name, blocks in self.input_rows(shard).items()
        }
        shapes["conv1d.weight"] = (self.channels(shard), 1, TAPS)
        shapes[DECAY_RATES] = (heads,)
        shapes["dt_bias"] = (heads,)
        shapes["norm.weight"] = (self.spec.value_size,)
        shapes["out_proj.weight"] = (width, heads * self.spec.value_size)
        return {f"{DELTA_MODULE}.{name}": shape for name, shape in shapes.items()}

    def held_heads(self, shard: Shard) -> dict[str, range]:
        """Return a rank's value heads, and the key heads that they read."""
        return {"delta_heads": shard.heads(self.spec), "delta_key_heads": shard.kv_heads(self.spec)}

    def output_cuts(self, shard: Shard) -> Cuts:
        """Return a rank's part of the value heads' results. No cut runs through a head."""
        return shard.head_cuts(self.spec)

    @property
    def cache_form(self) -> CacheForm:
        """Return a state for each sequence."""
        return CacheForm.STATES

    def cached_columns(self, shard: Shard) -> int:
        """Return 0, because a state does not grow with the tokens."""
        return 0

    def _matrix_elements(self, shard: Shard) -> int:
        return len(shard.heads(self.spec)) * self.spec.key_size * self.spec.value_size

    def state_bytes(self, shard: Shard, itemsize: int) -> int:
        """Return the bytes of a rank's padded fp32 matrices, and of the convolution's last inputs in the dtype."""
        turn = DELTA_CHAINS * DELTA_RUN
        padded_keys = ceil_div(self.spec.key_size, turn) * turn
        padded_values = ceil_div(self.spec.value_size, turn) * turn
        matrices = len(shard.heads(self.spec)) * padded_keys * padded_values
        return 4 * matrices + (TAPS - 1) * self.channels(shard) * itemsize

    def working_columns(self, tp: int) -> int:
        """Estimate the size of a token's projections, their convolution with q and k in fp32, and its results."""
        spec = self.spec
        return ceil_div(6 * spec.key_heads * spec.key_size + 5 * spec.heads * spec.value_size, tp)

    def projections(self, width: int, shard: Shard) -> dict[str, Projection]:
        """Return the joined matmul for q, k, v and z, and the output projection."""
        borders = self.output_cuts(shard).local
        return {
            "qkv": Projection(self.channels(shard) + borders[-1], width),
            "out": Projection(width, borders[-1], leaves=len(borders) - 1),
        }

    def _recurrence_kernel(self, shard: Shard, step: Step) -> Kernel:
        """Return the recurrence on attention's curves. Decode reads and writes each fp32 matrix once."""
        elements = self._matrix_elements(shard)
        if step.tokens == 1:
            return Kernel("decode-attention", {"bytes": 8 * step.sequences * elements})
        work = {"flops": FLOPS_FOR_AN_ELEMENT * step.rows * elements, "depth": DEPTH_OF_A_TOKEN * step.tokens}
        return Kernel("prefill-attention", work)

    def kernels(self, width: int, shard: Shard, step: Step, *, itemsize: int, fp8: bool) -> dict[str, Kernel]:
        """Return the projections, with the convolution, the recurrence and the gated norm between them."""
        projections = self.projections(width, shard)
        column_bytes = step.rows * itemsize
        return {
            "qkv": matmul(step.rows, projections["qkv"], fp8=fp8),
            "convolution": Kernel("swiglu", {"bytes": 2 * column_bytes * self.channels(shard)}),
            "delta-rule": self._recurrence_kernel(shard, step),
            "gated-norm": Kernel("swiglu", {"bytes": 3 * column_bytes * projections["out"].inputs}),
            "out": matmul(step.rows, projections["out"], fp8=fp8),
        }

    @property
    def recorded_columns(self) -> int:
        """Count a token's recorded values: q, k and v before and after the convolution, the gates, and two results."""
        return 2 * self.channels(Shard()) + self.spec.heads * (3 * self.spec.value_size + 2)
