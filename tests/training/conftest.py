import json

import pytest

from samesum import Trainer, families
from tests.training.runs import SPECS, short


@pytest.fixture
def small(small_on_own_ranks, borrowed_ranks):
    """The options of `small_on_own_ranks`, for a trainer that takes the shared ranks."""
    return small_on_own_ranks


@pytest.fixture
def small_on_own_ranks(tmp_path):
    """The options of a trainer on one of `SPECS`, with dummy weights."""

    def options(name, device="cpu"):
        families.register(families.Family(model_type=name, architecture=name, read=lambda _: SPECS[name]))
        (folder := tmp_path / name).mkdir(exist_ok=True)
        (folder / "config.json").write_text(json.dumps({"model_type": name}))
        recipe = {"lr": 1e-2, "weight_decay": 0.1, "pack_tokens": 160}
        return {"model": folder, "load_format": "dummy", "device": device, "max_num_batched_tokens": 32, **recipe}

    return options


@pytest.fixture
def saved_trainer(small, tmp_path):
    """A trainer that has saved its first step to `run`, beside a file of its user's, and made a second."""
    with Trainer(**small("dense")) as trainer:
        trainer.step(*short(0))
        trainer.save(tmp_path / "run")
        (tmp_path / "run" / "mine.txt").write_text("keep")
        trainer.step(*short(1))
        yield trainer
