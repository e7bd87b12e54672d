"""A row of the doctor's record."""

from typing import Any

Finding = dict[str, Any]


def noted(what: str, detail: str) -> Finding:
    """Return a finding that only informs, and neither passes nor fails."""
    return {"what": what, "status": "note", "detail": detail}


def passed(what: str, detail: str) -> Finding:
    return {"what": what, "status": "pass", "detail": detail}


def skipped(what: str, reason: str) -> Finding:
    return {"what": what, "status": "skipped", "detail": reason}


def failed(what: str, cause: str, remedy: str) -> Finding:
    return {"what": what, "status": "fail", "detail": cause, "remedy": remedy}
