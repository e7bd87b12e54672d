"""A model of transformers whose logprobs equal the engine's, bit for bit, and that trains in your own loop."""

from samesum.integrations.transformers.model import logprobs, patch, unpatch

__all__ = ["logprobs", "patch", "unpatch"]
