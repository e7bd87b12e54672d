"""transformers' own model, in this process, as one side of `samesum diff`."""

from collections.abc import Sequence

from samesum.backends.backend import NO_CACHE, Backend
from samesum.backends.messages import Message, Reply
from samesum.core.adapters.versions import AdapterVersion
from samesum.core.diff.model_ops import in_sequence
from samesum.core.diff.recordings import Recording
from samesum.core.errors import InputError
from samesum.core.model.checkpoint import Checkpoint
from samesum.core.scheduling.steps import CacheSize
from samesum.core.settings.settings import Settings


class OnTransformers(Backend):
    """Records a run of transformers' model. It takes the dtype and the device from the settings, and nothing else."""

    def __init__(self, checkpoint: Checkpoint, settings: Settings) -> None:
        super().__init__(checkpoint, settings)
        if scheme := checkpoint.spec.quantization:
            raise InputError(f"--backend transformers does not run {scheme}; give it a model that is not in FP8")

    def send(self, message: Message[Reply], size: CacheSize = NO_CACHE) -> list[Reply]:
        raise InputError("--backend transformers only records a run, for `samesum diff`; use torch or jax")

    def record(self, prompts: Sequence[tuple[int, ...]], adapter: AdapterVersion | None = None) -> Recording:
        if adapter:
            raise InputError("--backend transformers runs no adapter; use torch or jax, or give it the base model")
        from samesum.backends.transformers_model import load_model
        from samesum.backends.transformers_ops import recorded_ops

        model = load_model(self.checkpoint, self.settings.dtype).to(self.settings.device)
        return in_sequence(recorded_ops(model, self.checkpoint.spec, prompts), prompts)

    def close(self) -> None:
        """Do nothing, because no model is kept between calls."""
