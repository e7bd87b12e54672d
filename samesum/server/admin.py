"""The routes that change a running server: pausing, the prefix cache, adapters and weights.

They exist only with `--admin-folder`, and read no file outside it.
"""

import asyncio
from collections.abc import Iterable
from http import HTTPStatus
from pathlib import Path

from fastapi import APIRouter
from starlette.requests import Request
from starlette.responses import PlainTextResponse, Response

from samesum.core.errors import InputError
from samesum.core.model.source import Source
from samesum.core.model.storage import stored_tensors
from samesum.server.bodies import json_response, read_body
from samesum.server.protocol.errors import ApiError
from samesum.server.protocol.fields import Fields, parse_body
from samesum.server.state import ServerState

PAUSE_MODES = ("abort", "wait", "keep")
MAX_BODY_BYTES = 1 << 16
_DRAIN_POLL_SECONDS = 0.02


async def _query(request: Request, *known: str) -> dict[str, str]:
    """Return the parameters of a route that reads its URL. Refuse any that is not `known`, and fields in the body."""
    _require_known(request, known)
    body = await read_body(request, MAX_BODY_BYTES)
    if body.strip() and parse_body(body):
        raise ApiError("this route reads no body; put its parameters in the URL, as in /pause?mode=keep")
    return dict(request.query_params)


async def _fields(request: Request) -> Fields:
    """Return the fields of a route that reads its body, and refuse parameters in the URL."""
    _require_known(request, ())
    return Fields(parse_body(await read_body(request, MAX_BODY_BYTES)))


def _require_known(request: Request, known: Iterable[str]) -> None:
    if unknown := request.query_params.keys() - set(known):
        raise ApiError(f"{min(unknown):.80} is not supported in the URL; drop it", param=min(unknown)[:80])


class Admin:
    """Answers the routes that change the server. One change runs at a time, in a thread, between two turns."""

    def __init__(self, state: ServerState, folder: Path) -> None:
        self._state = state
        self._model = state.served.model
        self._root = folder.resolve()
        self._changing = asyncio.Lock()

    def router(self) -> APIRouter:
        """Return the routes, under vLLM's paths. That for weights has SGLang's."""
        router = APIRouter()
        router.add_route("/is_paused", self.is_paused, ["GET"])
        router.add_route("/pause", self.pause, ["POST"])
        router.add_route("/resume", self.resume, ["POST"])
        router.add_route("/reset_prefix_cache", self.reset_prefix_cache, ["POST"])
        router.add_route("/v1/load_lora_adapter", self.load_adapter, ["POST"])
        router.add_route("/v1/unload_lora_adapter", self.unload_adapter, ["POST"])
        router.add_route("/update_weights_from_disk", self.update_weights, ["POST"])
        return router

    def _require_inside(self, paths: Iterable[Path], field: str) -> None:
        """Refuse paths that lead out of the admin folder, by `..` or by a link."""
        if not all(path.resolve().is_relative_to(self._root) for path in paths):
            raise ApiError(f"{field} leads outside --admin-folder", status=HTTPStatus.FORBIDDEN, param=field)

    def _folder(self, fields: Fields, field: str) -> Path:
        """Return the folder that a field names, which is absolute or starts from the admin folder."""
        folder = self._root / fields.require(field, str)
        try:
            self._require_inside([folder], field)
            self._require_inside(folder.iterdir(), field)
        except InputError:
            raise
        except (OSError, ValueError, RuntimeError):  # the last, for links that form a loop
            raise ApiError(f"{field} is no folder that can be read", status=HTTPStatus.NOT_FOUND, param=field) from None
        return folder.resolve()

    async def is_paused(self, _: Request) -> Response:
        """Say whether the engine is paused."""
        return json_response({"is_paused": self._state.loop.is_paused})

    async def pause(self, request: Request) -> Response:
        """Stop the engine: `abort` ends the open requests, `wait` lets them finish, and `keep` freezes them.

        Only under `keep` do new requests wait for `/resume`. The other modes refuse them.
        """
        # New weights always drop the cache, and otherwise it changes no bit. So `clear_cache` needs no work.
        query = await _query(request, "mode", "clear_cache")
        mode = query.get("mode", "abort")
        if mode not in PAUSE_MODES:
            raise ApiError(f"mode is {mode!r:.40}; use one of {', '.join(PAUSE_MODES)}", param="mode")
        loop = self._state.loop
        admission = self._state.admission
        async with self._changing:
            admission.is_closed = mode != "keep"
            if mode == "abort":
                loop.abort_all()
            while mode != "keep" and self._model.backend.backlog.unfinished_count:
                if loop.is_paused:  # an earlier pause has frozen them
                    loop.resume()
                await asyncio.sleep(_DRAIN_POLL_SECONDS)
            await asyncio.to_thread(loop.pause)
        return json_response({"status": "paused"})

    async def resume(self, request: Request) -> Response:
        """End a pause."""
        await _query(request)
        async with self._changing:
            self._state.loop.resume()
            self._state.admission.is_closed = False
        return json_response({"status": "resumed"})

    async def reset_prefix_cache(self, request: Request) -> Response:
        """Forget the cached prefixes. Running requests go on, with the same bits."""
        await _query(request, "reset_running_requests")
        async with self._changing:
            await asyncio.to_thread(self._model.reset_prefix_cache)
        return json_response({"success": True})

    async def load_adapter(self, request: Request) -> Response:
        """Load an adapter under a name. Requests that are open keep the one that they began with."""
        fields = await _fields(request)
        name = fields.require("lora_name", str)
        may_replace = fields.take("load_inplace", bool)
        folder = self._folder(fields, "lora_path")
        fields.finish()
        async with self._changing:
            if name in self._state.served.names:
                raise fields.error("lora_name", "is the model's own name; choose another")
            if name in self._model.adapters.names and not may_replace:
                raise fields.error("lora_name", "is loaded already; to replace it, set load_inplace")
            await asyncio.to_thread(self._model.adapters.load, name, folder)
        return PlainTextResponse(f"Success: LoRA adapter {name!r} added successfully.")

    async def unload_adapter(self, request: Request) -> Response:
        """Forget an adapter. Requests that are open still finish with it."""
        fields = await _fields(request)
        name = fields.require("lora_name", str)
        fields.finish()
        async with self._changing:
            if name not in self._model.adapters.names:
                raise ApiError(f"there is no adapter {name!r:.80}", status=HTTPStatus.NOT_FOUND, param="lora_name")
            self._model.adapters.unload(name)
        return PlainTextResponse(f"Success: LoRA adapter {name!r} removed successfully.")

    def _load_weights(self, folder: Path) -> None:
        tensors = stored_tensors(Source(folder))
        self._require_inside((stored.path for stored in tensors.values()), "model_path")  # an index may name others
        model = self._model
        with model.exclusively():  # no token may come from the new weights before their fingerprint is known
            try:
                model.load_weights({name: stored.mapped() for name, stored in tensors.items()}, in_flight="recompute")
            finally:  # if a rank has failed meanwhile, the next ones start with the new weights
                model.origins.weights(model.weight_version)  # waits for the digest here, and not on the event loop

    async def update_weights(self, request: Request) -> Response:
        """Replace some or all tensors by those in a folder's safetensors. Open requests go on from their tokens."""
        fields = await _fields(request)
        folder = self._folder(fields, "model_path")
        fields.finish()
        async with self._changing:
            await asyncio.to_thread(self._load_weights, folder)
            return json_response({"success": True, "weight_version": self._model.weight_version})
