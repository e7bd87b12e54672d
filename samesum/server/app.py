"""The FastAPI application: its routes, behind the guards."""

import time
from collections.abc import Awaitable, Callable
from http import HTTPStatus
from typing import Any

from fastapi import FastAPI
from prometheus_client import CONTENT_TYPE_LATEST
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import Request
from starlette.responses import Response
from starlette.types import ASGIApp

from samesum import __version__
from samesum.core.errors import InputError, RankError
from samesum.server.admin import Admin
from samesum.server.answers import Answer
from samesum.server.bodies import error_response, json_response
from samesum.server.guards import OPEN_PATH, Guard
from samesum.server.protocol.calls import Call
from samesum.server.protocol.errors import ApiError
from samesum.server.protocol.routes import CALL_BY_PATH
from samesum.server.protocol.served import ServedModel
from samesum.server.protocol.tokens import detokenize, tokenize
from samesum.server.state import ServerState

Endpoint = Callable[[Request], Awaitable[Response]]


def _generating(state: ServerState, call_class: type[Call]) -> Endpoint:
    """Return the endpoint of a route that runs the engine."""

    async def endpoint(_: Request) -> Response:
        return Answer(state, call_class)

    return endpoint


def _converting(state: ServerState, convert: Callable[[ServedModel, Any], Any]) -> Endpoint:
    """Return the endpoint of a route that needs only the tokenizer."""

    async def endpoint(request: Request) -> Response:
        try:
            return await state.read(request, lambda served, body: json_response(convert(served, body)))
        except Exception as error:  # uvicorn would log its message, which may quote a prompt
            return error_response(error)

    return endpoint


def _add_status_routes(app: FastAPI, state: ServerState) -> None:
    """Add the routes that describe the server."""
    served = state.served
    started = int(time.time())

    def model_card(name: str, parent: str | None) -> dict[str, Any]:
        card = {"id": name, "object": "model", "created": started, "owned_by": "samesum"}
        return card | {"root": name, "parent": parent, "max_model_len": served.model.checkpoint.spec.context}

    async def models(_: Request) -> Response:
        cards = [model_card(name, None) for name in served.names]
        cards += [model_card(name, served.names[0]) for name in served.model.adapters.names]
        return json_response({"object": "list", "data": cards})

    async def health(_: Request) -> Response:
        if state.loop.failure:  # anyone may ask, so the cause is only in the log
            raise ApiError("the engine has failed; its log has the cause", status=HTTPStatus.SERVICE_UNAVAILABLE)
        return Response()

    async def metrics(_: Request) -> Response:
        return Response(state.metrics.text(), media_type=CONTENT_TYPE_LATEST)

    async def version(_: Request) -> Response:
        return json_response({"version": __version__})

    for path, endpoint in {"/v1/models": models, OPEN_PATH: health, "/metrics": metrics, "/version": version}.items():
        app.add_route(path, endpoint, ["GET"])


async def _handle_error(request: Request, error: Exception) -> Response:
    """Give every refusal OpenAI's form, also that of a path or a method that does not exist."""
    if isinstance(error, HTTPException):
        message = f"there is no route {request.method} {request.scope['path']:.80}; the manual lists them"
        error = ApiError(message, status=error.status_code)
    return error_response(error)


def make_app(state: ServerState) -> ASGIApp:
    """Return the application. It has no pages of its own, as FastAPI's would load scripts from other hosts."""
    app = FastAPI(openapi_url=None, redirect_slashes=False)
    for path, call_class in CALL_BY_PATH.items():
        app.add_route(path, _generating(state, call_class), ["POST"])
    app.add_route("/tokenize", _converting(state, tokenize), ["POST"])
    app.add_route("/detokenize", _converting(state, detokenize), ["POST"])
    _add_status_routes(app, state)
    settings = state.settings
    if settings.admin_folder:
        app.include_router(Admin(state, settings.admin_folder).router())
    for error_class in (HTTPException, InputError, RankError):
        app.add_exception_handler(error_class, _handle_error)

    guarded = Guard(app, settings)
    if not settings.allowed_origins:
        return guarded
    # A browser asks first, and with no key, whether it may send a request. So this comes before the guard.
    return CORSMiddleware(guarded, settings.allowed_origins, allow_methods=["GET", "POST"], allow_headers=["*"])
