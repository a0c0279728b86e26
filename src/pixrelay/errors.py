"""The one table of error kinds. Each has an HTTP status and a gRPC code, and survives a hop."""

import errno
import re
from typing import ClassVar, Self


class PixrelayError(Exception):
    """A request failed. The message is written for the caller."""

    http_status: ClassVar[int] = 500
    grpc_code: ClassVar[str] = "INTERNAL"

    def at(self, where: str) -> Self:
        """The same error, saying which part of the request it is about."""
        return type(self)(f"{where}: {self}")


class BadInputError(PixrelayError):
    """The request is malformed, or does not fit the model."""

    http_status, grpc_code = 400, "INVALID_ARGUMENT"


class UnauthenticatedError(PixrelayError):
    """The API key is missing or wrong."""

    http_status, grpc_code = 401, "UNAUTHENTICATED"


class ForbiddenError(PixrelayError):
    """A page of another site made a browser send the request."""

    http_status, grpc_code = 403, "PERMISSION_DENIED"


class NotFoundError(PixrelayError):
    """There is no such model or version."""

    http_status, grpc_code = 404, "NOT_FOUND"


class LimitError(PixrelayError):
    """The request is over one of the server's limits."""

    http_status, grpc_code = 413, "OUT_OF_RANGE"


class OverloadedError(PixrelayError):
    """The server is full. The same request may succeed in a moment."""

    http_status, grpc_code = 429, "RESOURCE_EXHAUSTED"


class ModelError(PixrelayError):
    """The model failed, or its output breaks its contract."""


class UnavailableError(PixrelayError):
    """The model is loading, or the server or its predictor can't be reached."""

    http_status, grpc_code = 503, "UNAVAILABLE"


class DeadlineError(PixrelayError):
    """The deadline passed before there was an answer."""

    http_status, grpc_code = 504, "DEADLINE_EXCEEDED"


class StaleModelError(PixrelayError):
    """The request was prepared for another recipe, labels or contract. Only a hop sees this."""

    http_status, grpc_code = 412, "FAILED_PRECONDITION"


class UnreachableError(UnavailableError):
    """The connection failed, so the request may be tried elsewhere."""


class HookError(ModelError):
    """A user's hook raised. ClearML's route has a status of its own for that."""


class HookInputError(BadInputError):
    """A user's `preprocess` raised, which is most likely the request's fault."""


NOT_JSON = "the hook's result is not JSON"
WRONG_KEY = "wrong API key"
TWO_HOOKS = "give hooks either by --preprocess or in the config file, and not both"
NO_ROOM = "no room for"
HOOK_RAISED = {stage: f"{stage} raised" for stage in ("preprocess", "process", "postprocess")}


class StartupError(Exception):
    """A command can't do its job. The message is printed in place of a traceback."""


_KINDS = (*PixrelayError.__subclasses__(),)
_BY_HTTP_STATUS = {kind.http_status: kind for kind in _KINDS} | {
    403: UnauthenticatedError,
    408: DeadlineError,
    502: UnavailableError,
}
_BY_GRPC_CODE = {kind.grpc_code: kind for kind in _KINDS} | {
    "PERMISSION_DENIED": UnauthenticatedError
}


def from_http_status(status: int, message: str) -> PixrelayError:
    otherwise = BadInputError if 400 <= status < 500 else ModelError
    return _BY_HTTP_STATUS.get(status, otherwise)(message)


def from_grpc_code(code: str, message: str) -> PixrelayError:
    return _BY_GRPC_CODE.get(code, ModelError)(message)


def about_lone_payload(error: PixrelayError) -> PixrelayError:
    """A server's error for a list of one payload, for a caller who sent no list.

    The protocols carry only a status and a message, so it is known by its first words.
    """
    message = str(error).removeprefix("instances[0]: ")
    if message.startswith((NOT_JSON, *HOOK_RAISED.values())):
        return (HookInputError if isinstance(error, BadInputError) else HookError)(message)
    return type(error)(message)


def counted_from(start: int, error: PixrelayError) -> PixrelayError:
    """A server's error for a part of a list, with the index in the whole list."""
    if not (start and (found := re.match(r"instances\[(\d+)\]", str(error)))):
        return error
    return type(error)(f"instances[{start + int(found[1])}]{str(error)[found.end() :]}")


def quoted(text: object, limit: int = 60) -> str:
    """A caller's value, cut short and escaped, for use inside a message."""
    shown = repr(text[: limit + 1] if isinstance(text, str | bytes) else text)
    return shown if len(shown) <= limit + 2 else f"{shown[:limit]}..."


def first_line(error: BaseException) -> str:
    """An exception as one line."""
    lines = str(error).encode(errors="backslashreplace").decode().strip().splitlines()
    return f"{type(error).__name__}: {lines[0]}" if lines else type(error).__name__


def is_out_of_files(error: BaseException) -> bool:
    return isinstance(error, OSError) and error.errno in (errno.EMFILE, errno.ENFILE)


_PRIVATE = re.compile(
    r"(?<![\w:/])(?:/[\w.@+~-]+){2,}/?"  # a path
    r"|\b\d{1,3}(?:\.\d{1,3}){3}(?::\d+)?|\[[0-9a-f]*:[0-9a-f:]+\]:\d+"  # an address
)


def redact(text: str) -> str:
    """Someone else's error message, without the stack trace, paths and addresses in it."""
    text = text.partition("Traceback (most recent call last)")[0].strip()
    return _PRIVATE.sub("<hidden>", text[:1000])
