"""An engine that can also learn, with the checks of a step's inputs and the rules for its saves."""

from samesum.trainer.calls import ForwardBackward, OptimStep, Step
from samesum.trainer.trainer import Trainer

__all__ = ["ForwardBackward", "OptimStep", "Step", "Trainer"]
