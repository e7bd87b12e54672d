import json

import pytest

from samesum import families
from tests.training.runs import SPECS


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
