"""The choices that decide a run's weights, and the numbers that AdamW takes from them."""

import math
import numbers
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from samesum.core.errors import InputError, require_positive, require_positive_number
from samesum.core.model.spec import ModelSpec
from samesum.core.numerics.constants import fp32
from samesum.core.settings.settings import Settings

CLIP_EPS = 1e-6  # as in torch's clip_grad_norm_
LEAST_EPS = 1e-37  # a smaller one would be 0 in fp32, or nearly


def require_below(what: str, value: object, limit: float = 1e30) -> float:
    if isinstance(value, bool) or not isinstance(value, numbers.Real) or not 0 <= float(value) < limit:
        raise InputError(f"{what} is {value!r:.80}; use a plain number of 0 or more, below {limit:g}")
    return float(value)


@dataclass(frozen=True, kw_only=True)
class Recipe:
    """The defaults are those of transformers' `Trainer`, but for the learning rate."""

    lr: float = 1e-5
    betas: tuple[float, float] = (0.9, 0.999)
    eps: float = 1e-8
    weight_decay: float = 0.0
    max_grad_norm: float | None = 1.0
    pack_tokens: int = 4096

    def __post_init__(self) -> None:
        if not isinstance(self.betas, Sequence) or len(self.betas) != 2:
            raise InputError(f"betas is {self.betas!r:.80}; give two numbers")
        checked = {name: require_below(name, getattr(self, name)) for name in ("lr", "weight_decay", "eps")}
        if checked["eps"] < LEAST_EPS:
            raise InputError(f"eps is {self.eps}; use at least {LEAST_EPS}")
        if self.max_grad_norm is not None:
            checked["max_grad_norm"] = require_positive_number("max_grad_norm, if not None,", self.max_grad_norm)
        betas = tuple(require_below("a beta", beta, 1) for beta in self.betas)
        vars(self).update(checked, betas=betas, pack_tokens=require_positive("pack_tokens", self.pack_tokens))


class Progress(NamedTuple):
    steps: int = 0
    powers: tuple[float, float] = (1.0, 1.0)  # of the betas, as running products: libraries round `**` differently

    def after_step(self, recipe: Recipe) -> "Progress":
        return Progress(self.steps + 1, (self.powers[0] * recipe.betas[0], self.powers[1] * recipe.betas[1]))


class Update(NamedTuple):
    """fp32 numbers. Each operation is rounded to fp32, and subnormals are kept:

    g = gradient * clip
    m = m * beta1 + g * share1
    v = v * beta2 + (g * g) * share2
    master = master * decay - rate * (m / (sqrt(v) * correction + eps))
    """

    clip: float
    beta1: float
    share1: float
    beta2: float
    share2: float
    correction: float
    eps: float
    rate: float
    decay: float

    @classmethod
    def of(cls, recipe: Recipe, progress: Progress, grad_norm: float) -> "Update":
        """`progress` counts this step."""
        (beta1, beta2), (power1, power2), most = recipe.betas, progress.powers, recipe.max_grad_norm
        clip = 1 if most is None else min(most / (grad_norm + CLIP_EPS), 1)
        moments = (beta1, 1 - beta1, beta2, 1 - beta2, 1 / math.sqrt(1 - power2), recipe.eps)
        return cls(*map(fp32, (clip, *moments, recipe.lr / (1 - power1), 1 - recipe.lr * recipe.weight_decay)))

    def for_tensor(self, dimensions: int) -> "Update":
        """Norms and biases do not decay."""
        return self if dimensions > 1 else self._replace(decay=1.0)


def require_trainable(spec: ModelSpec, settings: Settings) -> None:
    attentions = [block.attention for block in spec.block_counts]
    refused = {
        "in FP8 is not supported; use a checkpoint in 16 or 32 bits, and no --quantization": spec.quantization,
        "in float16 is not supported; use --dtype bfloat16": settings.dtype == "float16",
        "with expert parallelism is not supported; drop --enable-expert-parallel": settings.enable_expert_parallel,
        "in an order of your own is not supported; drop --order": settings.order,
        "with latent attention is not supported": any(attention.latent for attention in attentions),
        "with sinks is not supported": any(attention.sinks for attention in attentions),
    }
    if reason := next((reason for reason, applies in refused.items() if applies), None):
        raise InputError(f"training {reason}")
