"""Which status each error gets. A protocol then words it in its own shape."""

import logging

from pydantic import ValidationError

from .. import Cancelled, DeviceClosed, ExecutionError, InputError, OutOfMemory, Overloaded
from ..text.tokens import TooLong

CLIENT_LEFT = 499
"""nginx's status for a request that nobody is left to answer. It shows only in metrics."""
MAX_MESSAGE = 1000
"""A message may quote a name from the request."""

_HEADERS = {
    401: {"WWW-Authenticate": "Bearer"},
    408: {"Connection": "close"},
    503: {"Retry-After": "1"},
}

log = logging.getLogger("timelane.serving")


class Refusal(Exception):
    """`param` is the field of the request that is at fault, and `code` is OpenAI's for it."""

    def __init__(
        self, status: int, message: str, param: str | None = None, code: str | None = None
    ) -> None:
        super().__init__(message[:MAX_MESSAGE])
        self.status, self.code = status, code
        self.param = param and param[:MAX_MESSAGE]
        self.headers = _HEADERS.get(status, {})


def client_left() -> Refusal:
    return Refusal(CLIENT_LEFT, "the client left")


def unsupported(option: str) -> Refusal:
    return Refusal(400, f"{option:.100} is not supported", option, "unsupported_parameter")


def refusal_for(error: Exception, others_hold_memory: bool) -> Refusal:
    match error:
        case Refusal():
            return error
        case ValidationError():
            return _invalid(error)
        case TooLong():
            return Refusal(400, str(error), code="context_length_exceeded")
        case InputError():
            return Refusal(400, str(error))
        case OutOfMemory():
            return Refusal(503 if others_hold_memory else 413, str(error))
        case Overloaded() | DeviceClosed() | Cancelled():
            return Refusal(503, str(error))
        case TimeoutError():
            return Refusal(503, "the request was not finished within its timeout")
        case ExecutionError():
            return Refusal(422, f"the model failed on this input: {error}")
    log.error("a request failed", exc_info=error)
    return Refusal(500, "the server failed; its log has the cause")


def _invalid(error: ValidationError) -> Refusal:
    first = error.errors(include_input=False, include_url=False)[0]
    place = ".".join(map(str, first["loc"]))
    message = "must be a JSON object" if first["type"] == "model_type" else first["msg"]
    return Refusal(400, f"{place or 'the body'}: {message}", place or None)
