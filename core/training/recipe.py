"""The choices that decide a run's weights, and the numbers that AdamW takes from them."""

import math
import numbers
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any, NamedTuple

from samesum.core.errors import InputError, require_positive, require_positive_number
from samesum.core.model.spec import GatedDeltaSpec, ModelSpec
from samesum.core.numerics.constants import fp32
from samesum.core.numerics.fp8 import BLOCKWISE, TENSOR, TOKEN
from samesum.core.settings.settings import Settings

CLIP_EPS = 1e-6  # as in torch's clip_grad_norm_
LEAST_EPS = 1e-37  # a smaller one would be 0 in fp32, or nearly


def require_below(what: str, value: object, limit: float = 1e30) -> float:
    """Return `value` as a float, or raise `InputError` unless it is a number from 0 to below `limit`."""
    if isinstance(value, bool) or not isinstance(value, numbers.Real) or not 0 <= float(value) < limit:
        raise InputError(f"{what} is {value!r:.80}; use a plain number of 0 or more, below {limit:g}")
    return float(value)


@dataclass(frozen=True, kw_only=True)
class Recipe:
    """AdamW's hyperparameters, the limit for gradient clipping, and how packs are filled.

    The defaults are those of transformers' `Trainer`, except for the learning rate. A value that is out of range raises
    `InputError`.
    """

    lr: float = 1e-5
    betas: tuple[float, float] = (0.9, 0.999)
    eps: float = 1e-8
    weight_decay: float = 0.0
    max_grad_norm: float | None = 1.0
    pack_tokens: int = 4096
    share_prefixes: bool = False

    def __post_init__(self) -> None:
        if not isinstance(self.betas, Sequence) or len(self.betas) != 2:
            raise InputError(f"betas is {self.betas!r:.80}; give two numbers")
        checked = {name: require_below(name, getattr(self, name)) for name in ("lr", "weight_decay", "eps")}
        if checked["eps"] < LEAST_EPS:
            raise InputError(f"eps is {self.eps}; use at least {LEAST_EPS}")
        if self.max_grad_norm is not None:
            checked["max_grad_norm"] = require_positive_number("max_grad_norm, if not None,", self.max_grad_norm)
        if not isinstance(self.share_prefixes, bool):
            raise InputError(f"share_prefixes is {self.share_prefixes!r:.80}; use True or False")
        betas = tuple(require_below("a beta", beta, 1) for beta in self.betas)
        pack_tokens = require_positive("pack_tokens", self.pack_tokens)
        vars(self).update(checked, betas=betas, pack_tokens=pack_tokens)  # a frozen class refuses plain assignment

    def as_saved(self) -> dict[str, Any]:
        """Return the fields by name. `share_prefixes` is left out if it is off, as older releases would refuse it."""
        fields = asdict(self)
        if not self.share_prefixes:
            del fields["share_prefixes"]
        return fields


class Progress(NamedTuple):
    """The steps that a run has made, and each beta to that power, for AdamW's bias correction."""

    steps: int = 0
    powers: tuple[float, float] = (1.0, 1.0)  # these are running products, because libraries round `**` differently

    def after_step(self, recipe: Recipe) -> "Progress":
        beta1, beta2 = recipe.betas
        power1, power2 = self.powers
        return Progress(self.steps + 1, (power1 * beta1, power2 * beta2))


class Update(NamedTuple):
    """The fp32 coefficients of one AdamW step.

    Each operation below is rounded to fp32, and subnormals are kept:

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
        """Work out the coefficients of a step, which `progress` must already count."""
        beta1, beta2 = recipe.betas
        power1, power2 = progress.powers
        max_norm = recipe.max_grad_norm
        clip = 1 if max_norm is None else min(max_norm / (grad_norm + CLIP_EPS), 1)
        return cls(
            clip=fp32(clip),
            beta1=fp32(beta1),
            share1=fp32(1 - beta1),
            beta2=fp32(beta2),
            share2=fp32(1 - beta2),
            correction=fp32(1 / math.sqrt(1 - power2)),
            eps=fp32(recipe.eps),
            rate=fp32(recipe.lr / (1 - power1)),
            decay=fp32(1 - recipe.lr * recipe.weight_decay),
        )

    def for_tensor(self, dimensions: int) -> "Update":
        """Return the coefficients for a tensor of so many dimensions. Norms and biases get no weight decay."""
        return self if dimensions > 1 else self._replace(decay=1.0)


def fp8_without_backward(spec: ModelSpec) -> str | None:
    """Return the words for what keeps a model in FP8 from having a backward pass, or None if nothing does."""
    if spec.quantization == TENSOR:
        return f"in {TENSOR}"
    if spec.quantization and any(isinstance(block.attention, GatedDeltaSpec) for block in spec.block_counts):
        return "with gated delta layers in FP8"
    return None


def require_trainable(spec: ModelSpec, settings: Settings) -> None:
    """Raise `InputError` if the model or the settings use something that training does not support."""
    refusals = {
        "in float16 is not supported; use --dtype bfloat16": settings.dtype == "float16",
        "in an order of your own is not supported; drop --order": settings.order,
    }
    if fp8_part := fp8_without_backward(spec):
        remedy = f"{BLOCKWISE} or {TOKEN}" if spec.quantization == TENSOR else "a 16-bit model without --quantization"
        refusals[f"{fp8_part} is not supported; use {remedy}"] = True
    for reason, applies in refusals.items():
        if applies:
            raise InputError(f"training {reason}")
