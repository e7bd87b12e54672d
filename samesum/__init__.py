"""Multi-GPU LLM inference and training whose bits do not depend on the TP size, predicted on a CPU.

`from samesum import jax_reference, torch_backend, testing` loads each on demand; this module loads no framework.
"""

from samesum.core import ORDER_NAMES, InputError, Order, RankError
from samesum.core.adapters.lora import LoRA
from samesum.core.errors import NotFiniteError, ReplayError
from samesum.core.numerics.constants import BITS_VERSION
from samesum.core.origins import Origin
from samesum.core.records import VERSION
from samesum.core.settings.pass_ranges import Passes, token_ranges
from samesum.core.settings.sampling_params import SamplingParams
from samesum.core.training.step_digests import StepDigests
from samesum.engine import Engine
from samesum.outputs import Generation, Score, Stats
from samesum.pieces import Piece
from samesum.trainer import ForwardBackward, OptimStep, Step, Trainer

__version__ = VERSION
__all__ = [
    "BITS_VERSION",
    "ORDER_NAMES",
    "Engine",
    "ForwardBackward",
    "Generation",
    "InputError",
    "LoRA",
    "NotFiniteError",
    "OptimStep",
    "Order",
    "Origin",
    "Passes",
    "Piece",
    "RankError",
    "ReplayError",
    "SamplingParams",
    "Score",
    "Stats",
    "Step",
    "StepDigests",
    "Trainer",
    "__version__",
    "token_ranges",
]
