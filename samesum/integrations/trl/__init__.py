"""TRL's `GRPOTrainer` with samesum's sampler and logprobs, so that on-policy importance ratios are exactly 1.

`GRPOConfig` is TRL's own class. It is here so that a script changes only its import.
"""

from samesum.integrations.trl.versions import require_trl

require_trl()

from trl import GRPOConfig  # noqa: E402

from samesum.integrations.trl.trainer import GRPOTrainer  # noqa: E402

__all__ = ["GRPOConfig", "GRPOTrainer"]
