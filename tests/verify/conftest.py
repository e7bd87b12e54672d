"""A small model with a tokenizer, and an engine on it, which the tests of this folder share."""

import pytest

from samesum import Engine
from tests.checkpoints import save_small, save_tokenizer


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save_tokenizer(save_small(tmp_path_factory.mktemp("model"), eos_token_id=0))


@pytest.fixture(scope="module")
def engine(folder, borrowed_ranks):
    with Engine(folder, device="cpu") as engine:
        yield engine
