"""The error types. Each has an HTTP status and a gRPC code, and keeps its type across the hop.

Several types share a status, so a reply also names the type by its `code`, in a header or in
trailing metadata. Branch on the type: the wording of a message is only for people.
"""

import errno
import re
from collections.abc import Mapping
from typing import ClassVar, Self

_CODE_HEADER = "x-pixrelay-error"
_INDEX_HEADER = "x-pixrelay-error-instance"


class PixrelayError(Exception):
    """A request failed. The message is written for the caller."""

    code: ClassVar[str] = "model"
    http_status: ClassVar[int] = 500
    grpc_code: ClassVar[str] = "INTERNAL"
    index: int | None = None  # the instance that the message's `instances[i]` prefix names

    def at(self, where: str) -> Self:
        """The same error, saying which part of the request it is about."""
        return type(self)(f"{where}: {self}")

    def at_instance(self, index: int) -> Self:
        error = self.at(f"instances[{index}]")
        error.index = index
        return error

    def reply_headers(self) -> dict[str, str]:
        index = {} if self.index is None else {_INDEX_HEADER: str(self.index)}
        return {_CODE_HEADER: self.code, **index}


class BadInputError(PixrelayError):
    """The request is malformed, or does not fit the model."""

    code, http_status, grpc_code = "bad-input", 400, "INVALID_ARGUMENT"


class UnauthenticatedError(PixrelayError):
    """The API key is missing or wrong."""

    code, http_status, grpc_code = "unauthenticated", 401, "UNAUTHENTICATED"


class ForbiddenError(PixrelayError):
    """A browser sent the request on behalf of another site's page."""

    code, http_status, grpc_code = "forbidden", 403, "PERMISSION_DENIED"


class NotFoundError(PixrelayError):
    """There is no such model or version."""

    code, http_status, grpc_code = "not-found", 404, "NOT_FOUND"


class LimitError(PixrelayError):
    """The request is over one of the server's limits."""

    code, http_status, grpc_code = "limit", 413, "OUT_OF_RANGE"


class OverloadedError(PixrelayError):
    """The server is full. The same request may succeed in a moment."""

    code, http_status, grpc_code = "overloaded", 429, "RESOURCE_EXHAUSTED"


class ModelError(PixrelayError):
    """The model failed, or its output breaks its contract."""


class UnavailableError(PixrelayError):
    """The model is loading, or the server or its predictor can't be reached."""

    code, http_status, grpc_code = "unavailable", 503, "UNAVAILABLE"


class DeadlineError(PixrelayError):
    """The deadline passed before there was an answer."""

    code, http_status, grpc_code = "deadline", 504, "DEADLINE_EXCEEDED"


class StaleModelError(PixrelayError):
    """The request was prepared for another recipe, labels or contract. Users never see this."""

    code, http_status, grpc_code = "stale-model", 412, "FAILED_PRECONDITION"


class UnreachableError(UnavailableError):
    """The connection failed, so the request may be retried elsewhere. No server sends this type."""


class WrongKeyError(UnauthenticatedError):
    """A key was sent, and the server does not accept it."""

    code = "wrong-key"


class NoRoomError(OverloadedError):
    """There is no memory for this request now. A smaller one may still fit."""

    code = "no-room"


class HookError(ModelError):
    """A user's hook failed. ClearML's route has a status of its own for that."""

    code = "hook"


class HookInputError(BadInputError):
    """A user's `preprocess` raised, which is most likely the request's fault."""

    code = "hook-input"


class StartupError(Exception):
    """A command can't do its job. The message is printed in place of a traceback."""


TWO_HOOKS = "give hooks either by --preprocess or in the config file, and not both"

_KINDS = PixrelayError.__subclasses__()
_SUBKINDS: list[type[PixrelayError]] = [WrongKeyError, NoRoomError, HookError, HookInputError]
_BY_CODE = {kind.code: kind for kind in _KINDS + _SUBKINDS}
_BY_HTTP_STATUS = {kind.http_status: kind for kind in _KINDS} | {
    403: UnauthenticatedError,
    408: DeadlineError,
    502: UnavailableError,
}
_BY_GRPC_CODE = {kind.grpc_code: kind for kind in _KINDS} | {
    "PERMISSION_DENIED": UnauthenticatedError
}


def from_reply_headers(headers: Mapping[str, str], message: str) -> PixrelayError | None:
    """The error that the headers name, or None if they name none of ours."""
    if (kind := _BY_CODE.get(headers.get(_CODE_HEADER, ""))) is None:
        return None
    error, index = kind(message), headers.get(_INDEX_HEADER, "")
    error.index = int(index) if index.isdecimal() else None
    return error


def from_http_status(status: int, message: str) -> PixrelayError:
    otherwise = BadInputError if 400 <= status < 500 else ModelError
    return _BY_HTTP_STATUS.get(status, otherwise)(message)


def from_grpc_code(code: str, message: str) -> PixrelayError:
    return _BY_GRPC_CODE.get(code, ModelError)(message)


def about_lone_payload(error: PixrelayError) -> PixrelayError:
    """The error without its `instances[i]` prefix, for a caller who sent a single payload."""
    return type(error)(str(error).removeprefix(f"instances[{error.index or 0}]: "))


def counted_from(start: int, error: PixrelayError) -> PixrelayError:
    """Renumbers an error about a slice of a list, so that its index is into the whole list."""
    if error.index is not None:
        return about_lone_payload(error).at_instance(start + error.index)
    may_name_one = isinstance(error, BadInputError | LimitError | ModelError)
    return error.at(f"counting from image {start}") if start and may_name_one else error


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
