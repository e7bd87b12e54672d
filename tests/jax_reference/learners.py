"""The gradients of a step of the reference's learner, and those of float64 to compare them with."""

from dataclasses import replace
from pathlib import Path

import jax
import numpy as np
from flax import nnx

from samesum.core.adapters.names import LORA_A, LORA_B
from samesum.core.model.checkpoint import Checkpoint
from samesum.core.model.storage import Stored
from samesum.core.settings.settings import Settings
from samesum.core.training.learner import MASTERS, PassInputs, assembled, learn
from samesum.core.training.packs import pack_of
from samesum.core.training.recipe import Progress, Recipe
from samesum.jax_reference import Transformer, float64_logits
from samesum.jax_reference.model.learner import ReferenceLearner
from samesum.jax_reference.model.runner import ReferenceRunner
from tests.values import gaussian

TOKENS = (5, 149, 5, 7, 0, 5, 31)
WEIGHTS = gaussian(len(TOKENS) - 1, "float32")
INPUTS = PassInputs([pack_of([TOKENS], [WEIGHTS])])
RECIPE = Recipe(lr=1e-2, betas=(0, 0.9), max_grad_norm=None)  # the first moment is then the gradient itself


def learner_of(masters, trainable, dtype, arithmetic="exact"):
    settings = Settings(dtype=dtype, predicted=arithmetic)
    runner = ReferenceRunner(Transformer(Checkpoint(masters.name, masters.spec), dtype=dtype), settings)
    learner = ReferenceLearner(runner, settings, trainable)
    learner.load(MASTERS, masters)
    return runner, learner


def gradients_of_a_step(learner, spec, trainable, inputs=INPUTS):
    """Make a step, and return its gradient's norm and its gradients by name."""
    norm = learn(learner, inputs, RECIPE, Progress().after_step(RECIPE))
    return norm, assembled(learner.pieces("first_moments", trainable.shapes(spec)), spec, trainable)


def with_adapter(checkpoint, adapter):
    matrices = {name + LORA_A: term.a for name, term in adapter.items()}
    matrices |= {name + LORA_B: term.b for name, term in adapter.items()}
    stored = {name: Stored(Path(), 0, "F32", x.shape, expanded=x.copy) for name, x in matrices.items()}
    return replace(checkpoint, updates=stored)


def float64_gradients(model, tokens=TOKENS, weights=WEIGHTS):
    """Return the gradients of a sequence's loss for the model's weights, by name."""

    def loss(model):
        logprobs = jax.nn.log_softmax(float64_logits(model, tokens[:-1]))
        return -logprobs[np.arange(len(weights)), np.array(tokens[1:])] @ weights

    with jax.enable_x64():
        grads = nnx.merge(nnx.graphdef(model), nnx.grad(loss)(model))
    return {name: np.asarray(grad, np.float64) for name, grad in grads.state_dict().items()}
