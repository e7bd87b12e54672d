"""The sampler's settings that change a token's probability, apart from the temperature."""

from typing import Any, NamedTuple

import numpy as np

from samesum.core.errors import InputError
from samesum.core.settings.sampling_params import SamplingParams


class Filters(NamedTuple):
    """The fields of `SamplingParams` under which given tokens can be scored and trained. The defaults do nothing."""

    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float = 1.0

    @property
    def drops_tokens(self) -> bool:
        """Say whether top-k, top-p or min-p is on."""
        return self.top_k > 0 or self.top_p < 1 or self.min_p > 0

    @property
    def penalises(self) -> bool:
        """Say whether the repetition penalty is on."""
        return self.repetition_penalty != 1


NO_FILTERS = Filters()


def checked_filters(top_k: Any, top_p: Any, min_p: Any, repetition_penalty: Any) -> Filters:
    """Check a user's keywords as `SamplingParams` does, and return them as `Filters`."""
    params = SamplingParams(top_k=top_k, top_p=top_p, min_p=min_p, repetition_penalty=repetition_penalty)
    return Filters(params.top_k, params.top_p, params.min_p, params.repetition_penalty)


def checked_entropy(entropy: Any) -> bool:
    """Return a user's `entropy` keyword as a bool. A number may be meant as a coefficient, so it is refused."""
    if entropy is not None and not isinstance(entropy, bool | np.bool_):
        raise InputError(f"entropy is {entropy!r:.40}; use True or False")
    return bool(entropy)


def require_inputs(inputs: Any) -> Any:
    """Return the `inputs` of a call with a repetition penalty, or raise `InputError` if it has none."""
    if inputs is None:
        raise InputError("the repetition penalty applies to a sequence's tokens; give each row's token as inputs")
    return inputs
