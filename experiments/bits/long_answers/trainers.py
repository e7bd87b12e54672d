"""Our trainer and transformers', each with our sampler. Both can start a run again without loading anything anew."""

import gc
from collections.abc import Mapping, Sequence
from typing import Any, Protocol

import numpy as np
import torch

from samesum.backends.messages import CallFunction
from samesum.backends.replica import RankState
from samesum.backends.transformers_model import load_model
from samesum.core.model.checkpoint import open_checkpoint
from samesum.core.training.recipe import Progress
from samesum.engine import Engine
from samesum.experiments.bits.long_answers.routes import trainer_routes, transformers_routes
from samesum.experiments.bits.on_policy import transformers_step
from samesum.trainer import Trainer

SHARES = 2  # transformers runs a batch in so many parts, which hold about as much as our packs


class Policy(Protocol):
    """A trainer of all but the experts' weights, and the engine that samples from what it has learned."""

    @property
    def sampler(self) -> Engine:
        """The engine, which has the weights of the last step."""

    def start_run(self) -> None:
        """Go back to the checkpoint's weights, and to an optimiser that has made no step."""

    def learn(self, sequences: list[list[int]], weights: list[np.ndarray]) -> Sequence[Sequence[float]]:
        """Take a step with these weights of the tokens in the loss, and return the trainer's logprobs."""

    def routes(self, sequences: list[list[int]]) -> np.ndarray:
        """Return the ids [layers T k] of the experts that the trainer's forward pass chooses."""

    def masters(self) -> Mapping[str, Any]:
        """Return the trained tensors in fp32."""

    def close(self) -> None:
        """End the engine's rank."""


def _drop_learner(state: RankState) -> None:
    """On a rank, free the optimiser's states. The next learner starts with moments of zero."""
    state.learner = None
    gc.collect()


class OurPolicy(Trainer):
    """Our trainer as a `Policy`. It is its own sampler."""

    def __init__(self, *, lr: float, temperature: float, **options: Any) -> None:
        super().__init__(**options, frozen=["*.experts.*"], lr=lr, save_on_error=False)
        self._temperature = temperature

    @property
    def sampler(self) -> Engine:
        return self

    def start_run(self) -> None:
        subject = self._subject
        self._model.backend.send(CallFunction(_drop_learner))
        self._learning.load_masters(subject.masters, set(subject.trainable.shapes(subject.masters.spec)))
        self._progress = Progress()

    def learn(self, sequences: list[list[int]], weights: list[np.ndarray]) -> Sequence[Sequence[float]]:
        return self.step(sequences, [row.tolist() for row in weights], temperature=self._temperature).logprobs

    def routes(self, sequences: list[list[int]]) -> np.ndarray:
        return trainer_routes(self, sequences)

    def masters(self) -> Mapping[str, Any]:
        return self.state_dict("masters")


class TransformersPolicy:
    """An unpatched model of transformers as a `Policy`, with fp32 masters under autocast and torch's AdamW.

    It computes in bf16 also if `options` give the sampler a quantization.
    """

    def __init__(self, *, lr: float, temperature: float, **options: Any) -> None:
        self.sampler = Engine(**options)
        self._temperature = temperature
        checkpoint = open_checkpoint(options["model"], layers=options["layers"])
        self._spec = checkpoint.spec
        self._model = load_model(checkpoint, "bfloat16").to(options["device"]).requires_grad_(False)
        self._trained = {name: weight for name, weight in self._model.named_parameters() if ".experts." not in name}
        self._initial = {name: weight.clone() for name, weight in self._trained.items()}
        for weight in self._trained.values():
            weight.data = weight.data.float()
            weight.requires_grad_()
        self._optimizer = torch.optim.AdamW(self._trained.values(), lr, weight_decay=0)

    def start_run(self) -> None:
        for name, weight in self._trained.items():
            weight.data.copy_(self._initial[name])
        self._optimizer.state.clear()
        self.sampler.load_weights(self._trained)

    def learn(self, sequences: list[list[int]], weights: list[np.ndarray]) -> Sequence[Sequence[float]]:
        logprobs = transformers_step(
            self._model, self._optimizer, sequences, weights, shares=SHARES, temperature=self._temperature
        )
        self.sampler.load_weights(self._trained)
        return logprobs

    def routes(self, sequences: list[list[int]]) -> np.ndarray:
        return transformers_routes(self._model, self._spec, sequences)

    def masters(self) -> Mapping[str, Any]:
        return self._trained

    def close(self) -> None:
        self.sampler.close()
