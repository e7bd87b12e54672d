"""The specs of a block's feed-forward part, which is an MLP or a mixture of experts."""

from dataclasses import dataclass

from samesum.core.errors import InputError, require_choice
from samesum.core.model.spec.checks import require_counts, require_part, round_scales
from samesum.core.numerics.constants import LEAVES, fp32

MAX_EXPERTS = 1024
MAX_CHOSEN_EXPERTS = 16
EXPERT_LEAVES = (8, 16, 32, 64)
SILU, GELU_TANH, CLAMPED = "silu", "gelu_tanh", "clamped"


@dataclass(frozen=True, kw_only=True)
class ActivationSpec:
    """The activation of a gated MLP: a function of the gate projection, times the up projection.

    `kind` is "silu", "gelu_tanh" or "clamped". Only "clamped" uses `alpha` and `limit`: with g = min(gate, limit), its
    result is g * sigmoid(alpha * g) * (1 + clip(up, -limit, limit)).
    """

    kind: str = SILU
    alpha: float = 1.702
    limit: float = 7.0

    def __post_init__(self) -> None:
        require_choice("the activation", self.kind, (SILU, GELU_TANH, CLAMPED))
        round_scales(self, "alpha", "limit")


@dataclass(frozen=True, kw_only=True)
class MlpSpec:
    """A gated MLP, whose hidden layer has `width` columns. With `bias`, all three projections have one."""

    width: int
    bias: bool = False
    activation: ActivationSpec = ActivationSpec()

    def __post_init__(self) -> None:
        require_counts(self, "width")
        require_part("the activation", self.activation, ActivationSpec)


@dataclass(frozen=True, kw_only=True)
class RouterSpec:
    """The router, which sends each token to the experts with the best scores.

    Attributes:
        sigmoid: If false, the scores are a softmax, and a group scores as its best expert. If true, they are sigmoids,
            a learned bias is added to them only for making the choice, and a group scores as its best two.
        groups: The number of groups, which are equal ranges of expert ids.
        chosen_groups: A token's experts come from this many groups, those with the best scores.
        scale: The factor of the chosen experts' weights.
        float32: Whether the router's weight stays in float32, whatever the model's dtype.
    """

    sigmoid: bool = False
    groups: int = 1
    chosen_groups: int = 1
    scale: float = 1.0
    float32: bool = False

    def __post_init__(self) -> None:
        require_counts(self, "groups", "chosen_groups")
        round_scales(self, "scale")
        if self.chosen_groups > self.groups:
            raise InputError(f"topk_group is {self.chosen_groups}; it must be at most the {self.groups} groups")


@dataclass(frozen=True, kw_only=True)
class ExpertsSpec:
    """A mixture of experts: gated MLPs, of which a router chooses some for each token.

    Attributes:
        count: The number of experts.
        chosen: The number of experts that each token goes through.
        width: The hidden width of one expert.
        normalised: Whether the chosen experts' weights are scaled to add up to 1.
        shared: An MLP that every token goes through as well, or None.
        shared_gate: Whether the shared expert's result is multiplied by the sigmoid of a projection to one number.
        bias: Whether the router and each expert's projections have a bias.
        activation: The activation of each expert.
        leaves: The number of leaves in the sum over the experts. They can be spread over at most this many ranks.
        router: How the experts are chosen.
    """

    count: int
    chosen: int
    width: int
    normalised: bool = True
    shared: MlpSpec | None = None
    shared_gate: bool = False
    bias: bool = False
    activation: ActivationSpec = ActivationSpec()
    leaves: int = LEAVES
    router: RouterSpec = RouterSpec()

    def __post_init__(self) -> None:
        require_counts(self, "count", "chosen", "width", "leaves")
        require_part("the activation", self.activation, ActivationSpec)
        if self.leaves not in EXPERT_LEAVES:
            raise InputError(f"leaves is {self.leaves}; use {', '.join(map(str, EXPERT_LEAVES))}")
        if self.count > MAX_EXPERTS:
            raise InputError(f"{self.count} experts are more than the limit of {MAX_EXPERTS}")
        if self.shared is not None:
            require_part("the shared expert", self.shared, MlpSpec)
        elif self.shared_gate:
            raise InputError("shared_gate is set, but there is no shared expert; give one as `shared`")
        router = require_part("the router", self.router, RouterSpec)
        group_size, left_over = divmod(self.count, router.groups)
        if left_over:
            raise InputError(f"{self.count} experts do not make {router.groups} equal groups")
        if router.sigmoid and router.groups > 1 and group_size == 1:  # a group scores as its best two experts
            raise InputError(f"{self.count} experts do not make {router.groups} equal groups of two")
        max_chosen = min(group_size * router.chosen_groups, MAX_CHOSEN_EXPERTS)
        if self.chosen > max_chosen:
            raise InputError(f"num_experts_per_tok is {self.chosen}; it must be at most {max_chosen}")
        if self.bias and router.float32:
            raise InputError("a bias together with a float32 router is not supported")

    def weight_scale(self, output_scale: float) -> float:
        """Return the factor of the chosen experts' weights: `output_scale` times the router's scale, in fp32."""
        return fp32(fp32(output_scale) * self.router.scale)

    @property
    def expert(self) -> MlpSpec:
        """Return the spec of one expert."""
        return MlpSpec(width=self.width, bias=self.bias, activation=self.activation)


def leaves_for(experts: int) -> int:
    """Return the smallest allowed leaf count that gives each expert a leaf, or else the largest."""
    return next((leaves for leaves in EXPERT_LEAVES if leaves >= experts), EXPERT_LEAVES[-1])


def require_expert_ranks(spec: ExpertsSpec, ranks: int) -> None:
    """Refuse to spread experts over more ranks than their sum has leaves."""
    if ranks > spec.leaves:
        raise InputError(f"these experts are spread over at most {spec.leaves} ranks, not {ranks}; use fewer")
