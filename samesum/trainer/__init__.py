"""An engine that can also learn, with the checks of a step's inputs and the rules for its saves."""

from samesum.trainer.trainer import Step, Trainer

__all__ = ["Step", "Trainer"]
