"""The pytest plugin. pytest loads it by itself, so it imports neither torch nor JAX."""

import re
from collections.abc import Callable, Generator, Iterator
from contextlib import ExitStack
from functools import cache
from typing import Any

import pytest

from samesum.testing.subjects import require_device


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption(
        "--require-gpu", action="store_true", help="samesum: fail a test that is skipped for lack of a GPU"
    )


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_runtest_makereport(item: pytest.Item) -> Generator[None, pytest.TestReport, pytest.TestReport]:
    """With --require-gpu, turn a skip for lack of a GPU into a failure."""
    report = yield
    if report.skipped and not hasattr(report, "wasxfail") and item.config.getoption("--require-gpu"):
        reason = report.longrepr[-1] if isinstance(report.longrepr, tuple) else ""
        if item.get_closest_marker("gpu") or re.search("gpu|cuda", reason, re.IGNORECASE):
            report.outcome = "failed"
            report.longrepr = f"--require-gpu does not allow this skip. {reason}"
    return report


@pytest.fixture(scope="session")
def samesum_ranks() -> Iterator[Callable[..., Any]]:
    """Provide `samesum_ranks(world_size, device)`, which returns `Ranks` that stay up until pytest ends.

    Asking for "cuda" without a GPU skips the test.
    """
    from samesum.torch_backend import Ranks

    with ExitStack() as stack:
        start = cache(lambda world_size, device: stack.enter_context(Ranks(world_size, device=device)))

        def ranks(world_size: int = 4, device: str = "cpu") -> Any:
            require_device(device)
            return start(world_size, device)

        yield ranks
