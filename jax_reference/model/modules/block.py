"""One layer of the model."""

from collections.abc import Iterable
from itertools import groupby
from typing import Any, assert_never

from flax import nnx
from jax import Array

from samesum.core.model import tensors
from samesum.core.model.checkpoint import Checkpoint
from samesum.core.model.spec import GatedDeltaMixer, GroupedQueryMixer, LatentMixer, MlpSpec
from samesum.jax_reference.model import layers
from samesum.jax_reference.model.modules.attention import Attention, LatentAttention
from samesum.jax_reference.model.modules.delta import GatedDelta
from samesum.jax_reference.model.modules.feed_forward import Mixture, Mlp
from samesum.jax_reference.model.modules.linear import Linear
from samesum.jax_reference.model.modules.run import Pass
from samesum.jax_reference.model.parameters import parameter


def _token_mixer_layer(checkpoint: Checkpoint, layer: int, dtype: str) -> Attention | LatentAttention | GatedDelta:
    """Load a block's token mixer into the module for its kind."""
    token_mixer = checkpoint.spec.blocks[layer].token_mixer
    match token_mixer:
        case GroupedQueryMixer():
            return Attention(checkpoint, layer, dtype, token_mixer)
        case LatentMixer():
            return LatentAttention(checkpoint, layer, dtype, token_mixer)
        case GatedDeltaMixer():
            return GatedDelta(checkpoint, layer, dtype, token_mixer)
    assert_never(token_mixer)


class Block(nnx.Module):
    """A token mixer and then a feed-forward part, each after an RMSNorm."""

    def __init__(self, checkpoint: Checkpoint, layer: int, dtype: str) -> None:
        self.spec = checkpoint.spec.blocks[layer]
        prefix = tensors.layer_prefix(layer)
        names = tensors.norm_names(self.spec)
        norms = {op: parameter(checkpoint, f"{prefix}{name}.weight", dtype) for op, name in names.items()}
        self.norms = nnx.Dict(norms)

        self.attention = _token_mixer_layer(checkpoint, layer, dtype)

        self.mlp: Mlp | Mixture
        if isinstance(self.spec.mixer, MlpSpec):
            self.mlp = Mlp(checkpoint, f"{prefix}mlp.", dtype, self.spec.mixer, self.spec.residual_scale)
        else:
            self.mlp = Mixture(checkpoint, layer, dtype, self.spec.mixer)

    def __call__(self, x: Array, residual: Any, run: Pass) -> tuple[Array, Array]:
        """Return the block's result and the residual, both [T D], or [T/r D] under SP. The next norm adds the two."""
        layer = self.attention.layer
        spec = self.spec
        for stage in ("attention", "mlp"):
            x, residual = run.add_norm(x, residual, self.norms[f"{stage}_norm"], spec, layer, stage)
            x = run.group.all_tokens(x)
            x = self.attention(x, run) if stage == "attention" else self.mlp(x, layer, run)
            run.keep(layer, f"{stage}_sum", x)
            if spec.output_norms:
                op = f"{stage}_output_norm"
                x = layers.norm(x, self.norms[op].get_value(), spec.norm_eps, spec.norm_offset)
                run.keep(layer, op, x)
        return x, residual


def alike_blocks(blocks: Iterable[Block]) -> list[list[Block]]:
    """Group consecutive blocks that differ only in their weights, so that one scan can run each group."""

    def kind(block: Block) -> object:
        linears = [module for _, module in nnx.iter_modules(block) if isinstance(module, Linear)]
        return block.spec, [(linear.scheme, linear.input_scale) for linear in linears]

    return [list(group) for _, group in groupby(blocks, kind)]
