"""The models and servers that the server's tests share."""

import pytest

from samesum import Engine
from tests.adapter_files import save_random_adapter
from tests.servers import save_chat_model, server_in_thread


@pytest.fixture(scope="session")
def admin_folder(tmp_path_factory):
    return tmp_path_factory.mktemp("served")


@pytest.fixture(scope="session")
def folder(admin_folder):
    return save_chat_model(admin_folder / "model")


@pytest.fixture(scope="session")
def scripted_folder(admin_folder):
    return save_chat_model(admin_folder / "scripted", scripted=True)


@pytest.fixture(scope="session")
def adapter(admin_folder, folder):
    return save_random_adapter(admin_folder / "adapter", folder, seed=1, r=2)


@pytest.fixture(scope="module")
def server(folder, adapter, admin_folder, borrowed_ranks):
    options = {"lora_modules": {"tuned": adapter}}
    with server_in_thread(folder, options, admin_folder=admin_folder, max_queued=300, max_body_bytes=200_000) as client:
        yield client


@pytest.fixture(scope="module")
def engine(folder, adapter, borrowed_ranks):
    with Engine(folder, device="cpu", lora_modules={"tuned": adapter}) as engine:
        yield engine
