"""Reads the body of a request within its limits, and writes JSON and errors."""

import asyncio
import json
import logging
import traceback
from http import HTTPStatus
from typing import Any

from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response

from samesum.core.errors import InputError, NotFiniteError, RankError
from samesum.server.protocol.errors import ApiError

BODY_SECONDS = 60
LOG = logging.getLogger("samesum.server")
_ENCODER = json.JSONEncoder(separators=(",", ":"), check_circular=False, allow_nan=False)
_HEADERS_BY_STATUS: dict[int, dict[str, str]] = {
    HTTPStatus.UNAUTHORIZED: {"www-authenticate": "Bearer"},
    HTTPStatus.TOO_MANY_REQUESTS: {"retry-after": "1"},
    HTTPStatus.REQUEST_TIMEOUT: {"connection": "close"},
}


def json_text(value: Any) -> str:
    """Return a value as compact JSON, in ASCII. Every float keeps its bits."""
    return _ENCODER.encode(value)


def json_response(value: Any) -> Response:
    """Return a response with this value as its body."""
    return Response(json_text(value), media_type="application/json")


def as_api_error(error: Exception) -> ApiError:
    """Return what a client is told of an error.

    An unexpected one is logged with its place and without its message, which may quote a prompt.
    """
    if isinstance(error, ApiError):
        return error
    if isinstance(error, NotFiniteError):
        return ApiError(str(error), status=HTTPStatus.INTERNAL_SERVER_ERROR)
    if isinstance(error, InputError):
        return ApiError(str(error))
    if isinstance(error, RankError):
        return ApiError(f"the engine has failed: {error}", status=HTTPStatus.SERVICE_UNAVAILABLE)
    if isinstance(error, RecursionError):
        return ApiError("the body is nested too deeply; flatten it")
    name = type(error).__name__
    LOG.error("a request failed with %s, at:\n%s", name, "".join(traceback.format_tb(error.__traceback__)))
    return ApiError(f"the server failed with {name}; its log has the place", status=HTTPStatus.INTERNAL_SERVER_ERROR)


def error_response(error: Exception) -> Response:
    """Return the response that tells a client of an error."""
    refusal = as_api_error(error)
    headers = _HEADERS_BY_STATUS.get(refusal.status)
    return Response(json_text(refusal.body()), refusal.status, headers, media_type="application/json")


async def read_body(request: Request, max_bytes: int) -> bytes:
    """Return a request's body. One that is too large is refused by its header, or else once it has grown so."""
    too_large = f"the body has more than {max_bytes:,} bytes; send less, or raise --max-body-bytes"
    if int(request.headers.get("content-length", 0)) > max_bytes:
        raise ApiError(too_large, status=HTTPStatus.REQUEST_ENTITY_TOO_LARGE)
    body = bytearray()
    try:
        async with asyncio.timeout(BODY_SECONDS):
            async for part in request.stream():
                body += part
                if len(body) > max_bytes:
                    raise ApiError(too_large, status=HTTPStatus.REQUEST_ENTITY_TOO_LARGE)
    except TimeoutError:
        raise ApiError(f"the body did not arrive within {BODY_SECONDS} s", status=HTTPStatus.REQUEST_TIMEOUT) from None
    except ClientDisconnect:
        raise ApiError("the client left before the end of the body") from None
    return bytes(body)
