"""Starts a server, and ends it without cutting a request short."""

import asyncio
import gc
import resource
import signal
import socket
import sys
from contextlib import closing, suppress
from types import FrameType

import uvicorn

from samesum.core.errors import InputError
from samesum.core.scheduling.requests import Request
from samesum.loaded import LoadedModel
from samesum.server.app import make_app
from samesum.server.bodies import LOG
from samesum.server.protocol.served import ServedModel
from samesum.server.settings import ServerSettings
from samesum.server.state import ServerState
from samesum.serving_loop import ServingLoop

USUAL_TOKENS = 2048  # of a sequence, for the cache that a GPU starts with
MOST_OPEN_FILES = 65535
LAST_WRITE_SECONDS = 10  # for the answers that the end of a shutdown has aborted
KEEP_ALIVE_SECONDS = 75  # longer than clients keep an idle connection, so that none sends into one that we close
# The ranks wait while the engine's thread waits for Python's lock, which by default takes up to 5 ms each time.
SWITCH_SECONDS = 0.0002


def bound_socket(settings: ServerSettings) -> socket.socket:
    """Take the address now, so that a port in use is found before the model loads. Nothing listens on it yet."""
    family = socket.AF_INET6 if ":" in settings.host else socket.AF_INET
    # asyncio turns Nagle's delay off only on a socket that names its protocol.
    bound = socket.socket(family, socket.SOCK_STREAM, socket.IPPROTO_TCP)
    bound.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    try:
        bound.bind((settings.host, settings.port))
    except OSError as error:
        bound.close()
        place = f"{settings.host} at port {settings.port}"
        raise InputError(f"cannot listen on {place}: {error.strerror}; give another --port or --host") from None
    return bound


def _allow_many_connections() -> None:
    """Raise the limit on open files as far as the system lets us. The usual 1,024 is less than the queue holds."""
    soft_limit, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    if 0 <= soft_limit < MOST_OPEN_FILES:
        wanted = MOST_OPEN_FILES if hard_limit == resource.RLIM_INFINITY else min(MOST_OPEN_FILES, hard_limit)
        with suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard_limit))


def load_for_serving(model: LoadedModel) -> None:
    """Load the model with a cache that holds the longest request, so that no client's request can fail the ranks.

    A GPU also gets room for a full batch now, as far as its memory goes. The cache still grows with the demand.
    """
    settings = model.settings
    context = model.checkpoint.spec.context
    longest = min(context, settings.kv_cache_tokens or context)
    lengths = [longest]
    if settings.device == "cuda":
        lengths += [min(longest, USUAL_TOKENS)] * (settings.max_num_seqs - 1)
    try:
        model.load([Request((0,), max_tokens=length) for length in lengths])
    except (InputError, MemoryError) as error:
        error.add_note(f"The server keeps room for a request of {longest:,} tokens; --max-model-len lowers that.")
        raise


class HttpServer(uvicorn.Server):
    """uvicorn's server for our application. It logs no requests, so no prompt or key can reach the log."""

    def __init__(self, state: ServerState) -> None:
        config = uvicorn.Config(
            make_app(state),
            lifespan="off",
            ws="none",
            access_log=False,
            log_level="warning",
            proxy_headers=False,
            server_header=False,
            backlog=max(state.settings.max_queued, 128),
            timeout_keep_alive=KEEP_ALIVE_SECONDS,
            timeout_graceful_shutdown=state.settings.shutdown_timeout + LAST_WRITE_SECONDS,
        )
        super().__init__(config)
        self._state = state
        self._logged_failure: BaseException | None = None

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        """Start to listen, and say where."""
        assert sockets
        host, port = sockets[0].getsockname()[:2]
        try:
            sockets[0].listen()
        except OSError as error:
            raise InputError(f"cannot listen at port {port}: {error.strerror}; give another --port") from None
        await super().startup(sockets)
        address = f"[{host}]" if ":" in host else host
        print(f"serving {self._state.served.names[0]} on http://{address}:{port}", file=sys.stderr, flush=True)

    async def on_tick(self, counter: int) -> bool:
        """Log a failure of the engine once. uvicorn calls this ten times a second."""
        failure = self._state.loop.failure
        if failure and failure is not self._logged_failure:
            LOG.error("the engine has failed: %s", failure)
        self._logged_failure = failure
        return await super().on_tick(counter)

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        """Take no new request, and end once the open ones have. A second Ctrl-C ends at once."""
        self.force_exit = self.should_exit and sig == signal.SIGINT
        self.should_exit = True

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        """Let the open requests finish, also those that a pause has frozen. At the timeout, abort the others."""
        self._state.loop.resume()
        asyncio.get_running_loop().call_later(self._state.settings.shutdown_timeout, self._state.loop.abort_all)
        await super().shutdown(sockets)


def serve(served: ServedModel, settings: ServerSettings, bound: socket.socket) -> None:
    """Load the model, and answer requests on the socket until a signal comes."""
    _allow_many_connections()
    load_for_serving(served.model)
    with closing(ServingLoop(served.model)) as loop:
        loop.start()
        server = HttpServer(ServerState(served, loop, settings))
        sys.setswitchinterval(SWITCH_SECONDS)
        gc.freeze()  # or a full collection would walk all that the imports made, while every stream waits
        server.run([bound])
