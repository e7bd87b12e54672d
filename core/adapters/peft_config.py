"""Reads the config of a PEFT adapter, and refuses whatever we would not apply."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from samesum.core.adapters.lora import LoRA, RankAndScale
from samesum.core.errors import InputError

_APPLIED = ("peft_type", "r", "lora_alpha", "use_rslora", "rank_pattern", "alpha_pattern")
# These change nothing in the forward pass of a saved adapter. Its tensors say which projections it has.
_WITHOUT_EFFECT = (
    "auto_mapping",
    "base_model_name_or_path",
    "revision",
    "peft_version",
    "inference_mode",
    "runtime_config",
    "target_modules",
    "target_parameters",
    "exclude_modules",
    "layers_to_transform",
    "layers_pattern",
    "lora_dropout",
    "fan_in_fan_out",  # PEFT turns it off for a Linear
    "ensure_weight_tying",
    "megatron_core",
    "qalora_group_size",
    # The settings of inits, which `init_lora_weights` turns on.
    "astra_config",
    "corda_config",
    "eva_config",
    "loftq_config",
    "lora_ga_config",
)
_INITS_THAT_KEEP_THE_BASE = ("gaussian", "eva", "orthogonal")
_MERGE = "merge it with merge_and_unload(), and save the result as a model"
_FEATURES = {
    "use_dora": "DoRA",
    "modules_to_save": "an adapter that replaces whole modules",
    "bias": "an adapter that trains the model's biases",
    "lora_bias": "a bias on B",
    "trainable_token_indices": "an adapter that trains embeddings",
}


class PeftConfig(NamedTuple):
    """What decides the ranks and scales of an adapter's tensors."""

    lora: LoRA  # its `target_modules` are not read
    target_parameters: tuple[str, ...] = ()
    dropout: float = 0.0  # that it was trained with
    scales: Mapping[str, float] = {}  # by module, for a model in memory, where `set_scale` may have changed them

    def rank_and_scale(self, module: str) -> RankAndScale:
        """Return those of a module's weight. If PEFT targets that as a parameter, it matches the patterns to that."""
        weight = f".{module}.weight"
        is_parameter = any(weight.endswith(f".{target}") for target in self.target_parameters)
        return self.lora.rank_and_scale(f"{module}.weight" if is_parameter else module)


def _plain(value: Any) -> Any:
    """Return the value of an enum's member, as PEFT's config objects hold them, and anything else as it is."""
    return getattr(value, "value", value)


def _require_applied(name: str, value: Any) -> None:
    """Refuse a field of the config that asks for something that we do not apply."""
    if name == "init_lora_weights":
        if isinstance(value, str) and value.lower() not in _INITS_THAT_KEEP_THE_BASE:
            raise InputError(
                f"init_lora_weights is {value!r:.40}, which changes the base weights or is unknown; convert the "
                "adapter to plain LoRA with save_pretrained(path_initial_model_for_weight_conversion=...)"
            )
    elif name == "task_type":
        if value not in (None, "CAUSAL_LM"):
            raise InputError(f"task_type is {value!r:.40}; only adapters for CAUSAL_LM are supported")
    elif value and (name, value) != ("bias", "none") and name not in (*_APPLIED, *_WITHOUT_EFFECT):
        raise InputError(f"{name} is {value!r:.60}, and {_FEATURES.get(name, 'that')} is not supported; {_MERGE}")


def read_config(fields: Mapping[str, Any]) -> PeftConfig:
    """Check the fields of an adapter_config.json, and return those that matter. A missing one has PEFT's default."""
    if (kind := _plain(fields.get("peft_type", "LORA"))) != "LORA":
        raise InputError(f"peft_type is {kind!r:.40}; only LORA is supported")
    for name, value in fields.items():
        _require_applied(name, _plain(value))
    lora = LoRA(
        r=fields.get("r", 8),
        alpha=fields.get("lora_alpha", 8),
        use_rslora=fields.get("use_rslora") or False,
        rank_pattern=fields.get("rank_pattern") or {},
        alpha_pattern=fields.get("alpha_pattern") or {},
    )
    parameters = fields.get("target_parameters") or ()
    if not isinstance(parameters, list | tuple | set):
        raise InputError(f"target_parameters is {parameters!r:.60}; it must be a list of names")
    return PeftConfig(lora, tuple(map(str, parameters)), fields.get("lora_dropout") or 0.0)


def config_from(settings: object) -> PeftConfig:
    """Return the config that a `LoRA`, a `LoraConfig` of PEFT, or the fields of an adapter_config.json give."""
    if isinstance(settings, LoRA):
        return PeftConfig(settings)
    if isinstance(settings, Mapping):
        if names := [name for name, value in settings.items() if hasattr(value, "peft_type")]:
            raise InputError(f"lora holds a config for each adapter; give one, as in peft_config[{names[0]!r}]")
        return read_config(settings)
    if hasattr(settings, "peft_type"):
        return read_config(vars(settings))
    raise InputError(f"lora is a {type(settings).__name__}; use samesum.LoRA(r=..., alpha=...), or PEFT's LoraConfig")
