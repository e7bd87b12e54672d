"""What all routes of a server share."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

from starlette.requests import Request

from samesum.server.admission import Admission
from samesum.server.bodies import read_body
from samesum.server.metrics import Metrics
from samesum.server.protocol.fields import parse_body
from samesum.server.protocol.served import ServedModel
from samesum.server.settings import ServerSettings
from samesum.serving_loop import ServingLoop

Value = TypeVar("Value")
WORKER_THREADS = 4


class ServerState:
    """Holds a server's model, the loop that runs it, and the threads that keep long work off the event loop."""

    def __init__(self, served: ServedModel, loop: ServingLoop, settings: ServerSettings) -> None:
        self.served = served
        self.loop = loop
        self.settings = settings
        self.admission = Admission(settings.max_queued)
        self.metrics = Metrics(served, loop)
        self._workers = ThreadPoolExecutor(WORKER_THREADS, thread_name_prefix="samesum-text")

    async def in_worker(self, work: Callable[[], Value]) -> Value:
        """Do work whose cost grows with a client's input, such as tokenizing, while the streams go on."""
        return await asyncio.get_running_loop().run_in_executor(self._workers, work)

    async def read(self, request: Request, reader: Callable[[ServedModel, Any], Value]) -> Value:
        """Return what `reader` makes of a request's JSON. Meanwhile the request has one place in the queue."""
        with self.admission.places(1):
            body = await read_body(request, self.settings.max_body_bytes)
            return await self.in_worker(lambda: reader(self.served, parse_body(body)))
