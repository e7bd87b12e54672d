"""`--help`, with the shared flags in groups. Lines wrap, and nothing is cut off."""

from typing import Any

from typer.core import TyperCommand, TyperGroup

GROUPS = {
    "Model": [
        "model",
        "revision",
        "layers",
        "load_format",
        "dtype",
        "quantization",
        "calibration_prompts",
        "max_model_len",
        "seed",
        "date",
    ],
    "Adapters": ["lora_modules", "max_loras", "max_lora_rank"],
    "Ranks": [
        "backend",
        "device",
        "arithmetic",
        "tp",
        "dp",
        "enable_expert_parallel",
        "transport",
        "timeout",
        "launcher",
    ],
    "Collectives": ["comm_sms", "one_round_bytes", "two_round_bytes"],
    "Order of sums": ["invariance", "bits_version", "order", "size_limit", "order_above"],
    "Graph passes": [
        "enable_sp",
        "sp_min_token_num",
        "fuse_gemm_comms",
        "fuse_allreduce_rms",
        "fusion_max_token_num",
        "thresholds",
        "prefer",
        "fused_ops",
    ],
    "CUDA graphs and overlap": [
        "enforce_eager",
        "cudagraph_capture_sizes",
        "enable_dbo",
        "dbo_decode_token_threshold",
        "dbo_prefill_token_threshold",
    ],
    "Batching": [
        "max_num_batched_tokens",
        "max_num_seqs",
        "kv_cache_tokens",
        "gpu_memory_utilization",
        "enable_prefix_caching",
    ],
}
_GROUP_OF = {name: title for title, names in GROUPS.items() for name in names}


class GroupedFlags(TyperCommand):
    """A command whose help lists the shared options under the titles of `GROUPS`."""

    def format_options(self, ctx: Any, formatter: Any) -> None:
        sections: dict[str, list[tuple[str, str]]] = {title: [] for title in ("Arguments", "Options", *GROUPS)}
        for parameter in self.get_params(ctx):
            if line := parameter.get_help_record(ctx):
                default_title = "Arguments" if parameter.param_type_name == "argument" else "Options"
                sections[_GROUP_OF.get(str(parameter.name), default_title)].append(line)
        for title, lines in sections.items():
            if lines:
                with formatter.section(title):
                    formatter.write_dl(lines)


class WholeSummaries(TyperGroup):
    """A group whose help prints each command's summary in full."""

    def format_commands(self, ctx: Any, formatter: Any) -> None:
        with formatter.section("Commands"):
            formatter.write_dl([(name, command.help or "") for name, command in self.commands.items()])
