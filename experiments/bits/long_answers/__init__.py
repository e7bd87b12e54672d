"""The parts of `on_policy_experts`: its task, its two trainers, their routes, and a run of GRPO."""
