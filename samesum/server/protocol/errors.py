"""Refusals that carry an HTTP status, and the JSON in which a client gets any error."""

from http import HTTPStatus
from typing import Any

from samesum.core.errors import InputError


class ApiError(InputError):
    """A refusal with its HTTP status. `param` names the field of the request that caused it, if one did."""

    def __init__(self, message: str, *, status: int = HTTPStatus.BAD_REQUEST, param: str | None = None) -> None:
        super().__init__(message)
        self.status = int(status)
        self.param = param

    def body(self) -> dict[str, Any]:
        """Return the error in OpenAI's form, with vLLM's names for its type, such as `BadRequestError`."""
        kind = HTTPStatus(self.status).phrase.replace(" ", "").removesuffix("Error") + "Error"
        return {"error": {"message": str(self), "type": kind, "param": self.param, "code": self.status}}
