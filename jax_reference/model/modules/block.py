"""One layer of the model."""

from collections.abc import Iterable
from itertools import groupby
from typing import Any

from flax import nnx
from jax import Array

from samesum.core.model import tensors
from samesum.core.model.checkpoint import Checkpoint
from samesum.core.model.spec import MlpSpec
from samesum.jax_reference.model import layers
from samesum.jax_reference.model.modules.attention import Attention, LatentAttention
from samesum.jax_reference.model.modules.linear import Linear
from samesum.jax_reference.model.modules.mixers import Mixture, Mlp
from samesum.jax_reference.model.modules.run import Pass
from samesum.jax_reference.model.parameters import parameter


class Block(nnx.Module):
    def __init__(self, checkpoint: Checkpoint, layer: int, dtype: str) -> None:
        self.spec, prefix = checkpoint.spec.blocks[layer], tensors.layer_prefix(layer)
        names = tensors.norm_names(self.spec)
        self.norms = nnx.Dict({op: parameter(checkpoint, f"{prefix}{x}.weight", dtype) for op, x in names.items()})
        self.attention = (
            LatentAttention(checkpoint, layer, dtype, self.spec.attention.latent)
            if self.spec.attention.latent
            else Attention(checkpoint, layer, dtype)
        )
        self.mlp = (
            Mlp(checkpoint, f"{prefix}mlp.", dtype, mixer, self.spec.residual_scale)
            if isinstance(mixer := self.spec.mixer, MlpSpec)
            else Mixture(checkpoint, layer, dtype, mixer)
        )

    def __call__(self, x: Array, residual: Any, run: Pass) -> tuple[Array, Array]:
        layer, spec = self.attention.layer, self.spec
        for stage in ("attention", "mlp"):
            x, residual = run.add_norm(x, residual, self.norms[f"{stage}_norm"], spec, layer, stage)
            run.keep(layer, f"{stage}_sum", x := self.mlp(x, layer, run) if stage == "mlp" else self.attention(x, run))
            if spec.output_norms:
                weight = self.norms[op := f"{stage}_output_norm"].get_value()
                run.keep(layer, op, x := layers.norm(x, weight, spec.norm_eps, spec.norm_offset))
        return x, residual


def alike_blocks(blocks: Iterable[Block]) -> list[list[Block]]:
    """The runs of blocks that differ only in their weights."""

    def kind(block: Block) -> object:
        return block.spec, [(x.scheme, x.input_scale) for _, x in nnx.iter_modules(block) if isinstance(x, Linear)]

    return [list(run) for _, run in groupby(blocks, kind)]
