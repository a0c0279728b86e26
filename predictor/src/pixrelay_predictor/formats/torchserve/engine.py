"""Calls a handler with a batch, as TorchServe's worker does. Rows are packed requests."""

import io
import re
import sys
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from PIL import Image, UnidentifiedImageError
from ts.context import RequestProcessor
from ts.utils.util import PredictionException

from pixrelay.errors import BadInputError, LimitError, ModelError, first_line, quoted
from pixrelay.protocol import jsontext
from pixrelay.protocol.handler import JSON, Field, HandlerReply, HandlerRequest
from pixrelay.tensors import Tensors, bytes_tensor
from pixrelay_predictor.engines import Engine

Handle = Callable[[list[dict[str, Any]] | None, Any], Any]

_HEADER_NAME = re.compile(r"[\w!#$%&'*+.^`|~-]+", re.ASCII)
_HEADER_VALUE = re.compile(r"[\t -~\xa0-\xff]*")
# The server sets these headers itself, so a handler's values for them are dropped.
_OURS = {"connection", "content-length", "transfer-encoding", "upgrade", "x-request-id"}


@dataclass
class HandlerEngine(Engine):
    handle: Handle
    context: Any
    thread: ThreadPoolExecutor
    lanes = 1  # handlers keep per-request state in their attributes, so they aren't thread-safe

    def close(self) -> None:
        self.thread.shutdown(wait=False)

    def run(self, inputs: Tensors, *, alone: bool) -> Tensors:
        requests = [HandlerRequest.unpack(row) for row in inputs["input-0"]]
        replies = self.thread.submit(self._answer, requests).result()
        return {"output-0": bytes_tensor(reply.pack() for reply in replies)}

    def _answer(self, requests: list[HandlerRequest]) -> list[HandlerReply]:
        context = self.context
        context.request_ids = context.metrics.request_ids = dict(enumerate(r.id for r in requests))
        context.request_processor = processors = [RequestProcessor(_Headers(r)) for r in requests]
        try:
            results = self.handle([_row(request) for request in requests], context)
        except PredictionException as error:
            if len(requests) > 1:  # retry one by one, so that only the bad request fails
                return [reply for request in requests for reply in self._answer([request])]
            status = error.error_code if error.error_code in range(400, 600) else 500
            return [HandlerReply(str(error.message).encode(errors="replace"), "error", status)]
        except UnidentifiedImageError:
            raise BadInputError("the handler expected an image, and can't read this one") from None
        except Image.DecompressionBombError as error:
            raise LimitError(str(error)) from None
        if not isinstance(results, list) or len(results) != len(requests):
            got = f"{len(results)}" if isinstance(results, list) else type(results).__name__
            raise ModelError(
                "a handler must return a list with one result for each request: "
                f"expected {len(requests)}, got {got}"
            )
        return list(map(_reply, results, requests, processors))


class _Headers(dict[str, Any]):
    """Looks names up in any case, as our server lower-cases them and TorchServe doesn't."""

    def __init__(self, request: HandlerRequest) -> None:
        types = {field.name: {"content-type": field.content_type} for field in request.fields}
        super().__init__({**types, **request.headers})

    def __missing__(self, name: str) -> Any:
        if name == name.lower():
            raise KeyError(name)
        return self[name.lower()]

    def __contains__(self, name: object) -> bool:
        return super().__contains__(name) or super().__contains__(str(name).lower())

    def get(self, name: str, default: Any = None) -> Any:
        return super().get(name, super().get(name.lower(), default))


def _row(request: HandlerRequest) -> dict[str, Any]:
    row = {field.name: _value(field) for field in request.fields}
    names = [name for name in ("data", "body") if name in row]
    if names and not (request.native or request.exact):
        # A handler may read either key, and a v1 or v2 caller can't always choose the name.
        return {"data": row[names[0]], "body": row[names[0]], **row}
    return row


def _value(field: Field) -> Any:
    with suppress(BadInputError, UnicodeDecodeError):
        if field.content_type == JSON:
            return jsontext.plain(field.data)
        if field.content_type.startswith("text"):
            return field.data.decode()
    return bytearray(field.data)


def _reply(result: Any, request: HandlerRequest, processor: Any) -> HandlerReply:
    status = processor.get_response_status_code() or 200
    if status not in range(200, 600):
        raise ModelError(f"the handler set the status {quoted(status)}; use 200 to 599")
    about = int(status), _response_headers(processor.get_response_headers())
    torch = sys.modules.get("torch")
    if torch and request.native and isinstance(result, torch.Tensor):
        torch.save(result, file := io.BytesIO())
        result = file.getvalue()
    if isinstance(result, bytes | bytearray):
        return HandlerReply(bytes(result), "bytes", *about)
    if isinstance(result, str):
        return HandlerReply(result.encode(), "text", *about)
    try:
        return HandlerReply(jsontext.dumps(result), "json", *about)
    except TypeError as error:
        cause = first_line(error.__cause__ or error)
        raise ModelError(f"the handler's result is not JSON: {cause}") from None


def _response_headers(given: dict[Any, Any]) -> dict[str, str]:
    headers = {str(name).lower(): str(value).strip() for name, value in given.items()}
    for name, value in headers.items():
        if not (_HEADER_NAME.fullmatch(name) and _HEADER_VALUE.fullmatch(value)):
            raise ModelError(f"the handler set a header that HTTP can't carry: {quoted(name)}")
    return {name: value for name, value in headers.items() if name not in _OURS}
