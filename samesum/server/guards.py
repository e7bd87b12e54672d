"""Turns away requests without the key, and those that a foreign web page makes a browser send."""

import hmac
from contextlib import suppress
from http import HTTPStatus
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from samesum.server.bodies import error_response
from samesum.server.protocol.errors import ApiError
from samesum.server.settings import ServerSettings, is_loopback

OPEN_PATH = "/health"  # it needs no key


def _names_loopback(host_header: str) -> bool:
    with suppress(ValueError):
        return "@" not in host_header and is_loopback(urlsplit(f"//{host_header}").hostname or "")
    return False


class Guard:
    """A middleware that checks each request's headers, before anything reads its body."""

    def __init__(self, app: ASGIApp, settings: ServerSettings) -> None:
        self._app = app
        self._keys = [key.encode() for key in settings.api_keys]
        self._origins = settings.allowed_origins

    def _has_key(self, headers: Headers) -> bool:
        scheme, _, token = headers.get("authorization", "").partition(" ")
        offered = token.strip().encode()
        return scheme.lower() == "bearer" and any(hmac.compare_digest(offered, key) for key in self._keys)

    def _refusal(self, headers: Headers, path: str) -> ApiError | None:
        """Return the reason to turn a request away, if there is one."""
        host = headers.get("host", "")
        origin = headers.get("origin")
        if origin is not None and "*" not in self._origins and origin not in (f"http://{host}", *self._origins):
            return ApiError("this Origin is not allowed; name it in --allowed-origins", status=HTTPStatus.FORBIDDEN)
        # A page can point its own name at this machine, and is then no foreign origin. Only its Host gives it away.
        if not self._keys and not _names_loopback(host):
            message = "this Host is not allowed; use localhost, or start the server with --api-key"
            return ApiError(message, status=HTTPStatus.FORBIDDEN)
        if self._keys and path != OPEN_PATH and not self._has_key(headers):
            message = "the key is missing or wrong; send the header Authorization: Bearer KEY"
            return ApiError(message, status=HTTPStatus.UNAUTHORIZED)
        return None

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        refusal = self._refusal(Headers(scope=scope), scope["path"])
        answer = error_response(refusal) if refusal else self._app
        await answer(scope, receive, send)
