"""The specs of a block and of a whole model."""

from collections import Counter
from dataclasses import dataclass
from functools import cached_property
from itertools import groupby

from samesum.core.errors import InputError, require_positive, require_positive_number
from samesum.core.model.spec.attention import AttentionSpec
from samesum.core.model.spec.checks import MAX_WIDTH, require_counts, require_part, round_scales
from samesum.core.model.spec.feed_forward import ExpertsSpec, MlpSpec
from samesum.core.model.spec.gated_delta import GatedDeltaSpec
from samesum.core.model.spec.token_mixers import CacheForm, TokenMixer, token_mixer_of
from samesum.core.numerics.constants import MAX_VOCABULARY
from samesum.core.numerics.formats import DTYPES
from samesum.core.numerics.rope import LongRopeScaling

MAX_LAYERS = 100_000

Renamings = tuple[tuple[str, str], ...]


def require_layer_count(what: str, count: object) -> int:
    """Return a layer count as an int, or refuse it. `what` names it in the error."""
    if (layers := require_positive(what, count)) > MAX_LAYERS:
        raise InputError(f"{what} is {layers}; the limit is {MAX_LAYERS}")
    return layers


@dataclass(frozen=True, kw_only=True)
class BlockSpec:
    """One layer: a token mixer, then a feed-forward part. Each reads an RMSNorm of the residual, and adds to it.

    Attributes:
        attention: The token mixer, which is the first half of the layer: attention or a gated delta rule.
        mixer: The feed-forward part, which is the second half: an MLP or experts.
        norm_eps: The epsilon of the block's norms.
        residual_scale: The factor of each half's output.
        output_norms: Whether each half's output goes through an RMSNorm too, before it is added to the residual.
        norm_offset: A number that is added to the norms' weights, in fp32.
    """

    attention: AttentionSpec | GatedDeltaSpec
    mixer: MlpSpec | ExpertsSpec
    norm_eps: float = 1e-5
    residual_scale: float = 1.0
    output_norms: bool = False
    norm_offset: float = 0.0

    def __post_init__(self) -> None:
        require_part("attention", self.attention, AttentionSpec, GatedDeltaSpec)
        require_part("the mixer", self.mixer, MlpSpec, ExpertsSpec)
        require_positive_number("norm_eps", self.norm_eps)
        round_scales(self, "residual_scale")
        if self.output_norms and self.residual_scale != 1:
            raise InputError("a residual_scale together with output_norms is not supported")

    @property
    def token_mixer(self) -> TokenMixer:
        """Return the token mixer as an instance of its kind's class, which knows its tensors, cache and work."""
        return token_mixer_of(self.attention)

    @property
    def dense(self) -> MlpSpec | None:
        """Return the MLP that every token goes through: the block's own, or its shared expert, if it has one."""
        return self.mixer if isinstance(self.mixer, MlpSpec) else self.mixer.shared


@dataclass(frozen=True, kw_only=True)
class LongContext:
    """A second context of a model with LongRoPE, which has other angles. `max_model_len` chooses it.

    Attributes:
        above: The length of the short context. A longer `max_model_len` chooses this one.
        up_to: The longest `max_model_len`.
        scaling: The scaling that then replaces each layer's `LongRopeScaling`.
    """

    above: int
    up_to: int
    scaling: LongRopeScaling

    def __post_init__(self) -> None:
        require_counts(self, "above", "up_to")
        require_part("the long context's scaling", self.scaling, LongRopeScaling)


@dataclass(frozen=True, kw_only=True)
class ModelSpec:
    """A whole model: an embedding, the blocks, a final RMSNorm and a head.

    Attributes:
        blocks: The layers, in order.
        width: The size of the residual stream.
        vocabulary: The number of token ids.
        context: The most tokens in a sequence.
        long_context: A longer context that `max_model_len` may choose, or None.
        norm_eps: The epsilon of the final norm.
        norm_offset: A number that is added to the final norm's weight.
        tied_head: Whether the head uses the embedding's weight.
        embedding_scale: The factor of the embeddings.
        rounds_embedding_scale: Whether that factor is first rounded to the dtype that the model runs in.
        logit_scale: The factor of the logits.
        logit_cap: If set, each logit x becomes cap * tanh(x / cap).
        dtype: The dtype to run in, unless the user names another.
        quantization: The FP8 scheme of the blocks' projections, or None.
        renamings: Patterns and replacements for `re.sub`, which turn a saved tensor's name into ours.
        ignored: A pattern for the start of the names of saved tensors that are no part of this model.
        interleaved_experts: Whether the experts are saved as [experts inputs outputs], with gate and up outputs
            alternating.
        joined_projections: Whether transformers holds the queries', keys' and values' projections as one `qkv_proj`,
            and the gate's and the up projection as one `gate_up_proj`.
    """

    blocks: tuple[BlockSpec, ...]
    width: int
    vocabulary: int
    context: int
    long_context: LongContext | None = None
    norm_eps: float = 1e-5
    norm_offset: float = 0.0
    tied_head: bool = False
    embedding_scale: float = 1.0
    rounds_embedding_scale: bool = False
    logit_scale: float = 1.0
    logit_cap: float | None = None
    dtype: str = "bfloat16"
    quantization: str | None = None
    renamings: Renamings = ()
    ignored: str | None = None
    interleaved_experts: bool = False
    joined_projections: bool = False

    def __post_init__(self) -> None:
        object.__setattr__(self, "blocks", tuple(self.blocks))
        for block in self.blocks:
            require_part("a block", block, BlockSpec)
        require_layer_count("the layer count", self.layers)
        require_counts(self, "width", "vocabulary", "context")
        if self.long_context is not None:
            require_part("long_context", self.long_context, LongContext)
        round_scales(self, "embedding_scale", "logit_scale", "logit_cap")
        if self.width > MAX_WIDTH:
            raise InputError(f"hidden_size is {self.width}; the limit is {MAX_WIDTH}")
        if self.vocabulary > MAX_VOCABULARY:
            raise InputError(f"vocab_size is {self.vocabulary}; the limit is {MAX_VOCABULARY}")

    @property
    def layers(self) -> int:
        """Return the number of blocks."""
        return len(self.blocks)

    def embedding_scale_in(self, dtype: str) -> float:
        """Return the factor of the embeddings for a run in `dtype`."""
        return float(DTYPES[dtype].type(self.embedding_scale)) if self.rounds_embedding_scale else self.embedding_scale

    @cached_property
    def block_counts(self) -> dict[BlockSpec, int]:
        """Return each distinct block, with the number of layers that have it."""
        counts: Counter[BlockSpec] = Counter()
        for block, run in groupby(self.blocks):
            counts[block] += len(list(run))
        return counts

    @property
    def attentions(self) -> tuple[AttentionSpec, ...]:
        """Return the distinct specs of the token mixers that are attention, in the order of the layers."""
        specs = dict.fromkeys(block.attention for block in self.block_counts)
        return tuple(spec for spec in specs if isinstance(spec, AttentionSpec))

    @property
    def has_states(self) -> bool:
        """Say whether any layer keeps a state for each sequence."""
        return any(block.token_mixer.cache_form == CacheForm.STATES for block in self.block_counts)

    @property
    def widest_window(self) -> int:
        """Return the largest sliding window of any layer, or 0 if no layer has one."""
        return max(block.token_mixer.window or 0 for block in self.block_counts)

    @property
    def has_experts(self) -> bool:
        """Say whether any layer has a mixture of experts."""
        return any(isinstance(block.mixer, ExpertsSpec) for block in self.block_counts)
