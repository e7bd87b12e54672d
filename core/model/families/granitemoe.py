"""Granite with experts. It has multipliers for the embedding, attention, the residual and the logits."""

from samesum.core.model.config import Config
from samesum.core.model.families import granite
from samesum.core.model.family import Family, PeftNames
from samesum.core.model.spec import ExpertsSpec, ModelSpec

RENAMINGS = (
    (r"\.block_sparse_moe\.", ".mlp."),
    (r"\.mlp\.router\.(layer\.)?", ".mlp.gate."),
    (r"\.input_linear\.weight", ".experts.gate_up_proj"),
    (r"\.input_linear\.", ".experts.gate_up_proj_"),
    (r"\.output_linear\.weight", ".experts.down_proj"),
    (r"\.output_linear\.", ".experts.down_proj_"),
)


def read(config: Config) -> ModelSpec:
    experts = ExpertsSpec(
        count=config.count("num_local_experts", 8),
        chosen=config.count("num_experts_per_tok", 2),
        width=config.count("intermediate_size"),
    )
    return granite.model(config, experts, renamings=RENAMINGS)


FAMILY = Family(
    model_type="granitemoe",
    architecture="GraniteMoe",
    read=read,
    defaults={"max_position_embeddings": 2048},
    peft_names=PeftNames(
        in_model=((r"\.mlp\.gate\b", ".mlp.router"), (r"\.mlp\.", ".block_sparse_moe.")), stacks_experts=True
    ),
)
