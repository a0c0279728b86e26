"""A TorchServe archive's model as callers see it, on either service.

The service that a caller reaches makes a handler's request of each row, and outputs of the replies.
So the handler sees the same, with the same headers, whether or not a transformer stands between.
"""

import math
from collections.abc import Sequence
from dataclasses import replace

from pixrelay.errors import (
    BadInputError,
    LimitError,
    PixrelayError,
    StaleModelError,
    from_http_status,
)
from pixrelay.imaging.formats import OPENERS
from pixrelay.imaging.payload import media_type, unwrap_base64
from pixrelay.imaging.source import check_pixels
from pixrelay.offload import LARGE_TEXT, MANY_NUMBERS, offload_if
from pixrelay.protocol import jsontext, v1
from pixrelay.protocol.handler import JSON, SIGNATURE, Field, HandlerReply, HandlerRequest
from pixrelay.protocol.headers import FINGERPRINT
from pixrelay.server.backend import Model
from pixrelay.server.call import Call
from pixrelay.server.parts import in_parts
from pixrelay.settings import ServerSettings
from pixrelay.tensors import Array, JsonText, Tensors, bytes_tensor, element_total, row_count

# With these on a batch's first request, BaseHandler would answer something else for all of it.
_BATCH_SWITCHES = ("explain", "describe")


class HandlerModel(Model):
    def __init__(self, packed: Model, settings: ServerSettings) -> None:
        # Only the handler knows what it takes.
        self.info = replace(packed.info, inputs=(), recipe=None, task="raw")
        self._packed = packed
        self._settings = settings

    def check_room(self) -> None:
        self._packed.check_room()

    def rows_per_part(self, row_bytes: int, *, images: bool) -> int | None:
        return None

    async def infer(self, call: Call, inputs: Tensors) -> Tensors:
        first = next(iter(inputs.values()))
        if FINGERPRINT in call.headers and _is_packed(first):
            return {"output-0": await self._for_transformer(call, first)}
        if not (count := row_count(inputs)):
            raise BadInputError("expected the same number of rows in every input, at least one")
        self.check_count(count)
        heavy = element_total(inputs) > MANY_NUMBERS or count > 1
        rows = await offload_if(heavy, lambda: [_row(inputs, index) for index in range(count)])
        return {"output-0": await self.results(call, rows)}

    async def results(self, call: Call, rows: Sequence[list[Field]]) -> Array:
        """For v1 and v2, which have no place for a status or headers."""
        requests = [HandlerRequest(row, call.headers, call.id, native=False) for row in rows]
        return bytes_tensor(map(_result, await self.ask(call, requests)))

    async def ask(self, call: Call, requests: Sequence[HandlerRequest]) -> list[HandlerReply]:
        size = sum(len(field.data) for request in requests for field in request.fields)
        rows = await offload_if(
            size > LARGE_TEXT, lambda: bytes_tensor(self._screened(r).pack() for r in requests)
        )
        most = self._packed.rows_per_part(math.ceil(size / len(rows)), images=False)

        async def run(start: int, stop: int) -> Tensors:
            return await self._packed.infer(call, {"input-0": rows[start:stop]})

        parts = await in_parts(len(rows), most or 1, run)
        return [HandlerReply.unpack(row) for part in parts for row in part["output-0"]]

    def check_count(self, rows: int) -> None:
        if rows > (most := self._settings.max_images):
            raise LimitError(f"{rows} rows for a handler; the limit is {most} (--max-images)")

    async def _for_transformer(self, call: Call, rows: Array) -> Array:
        # A transformer packs for itself, or a caller could forge headers that a gateway sets.
        if self._packed.relays_payloads:
            raise BadInputError("only a predictor takes packed requests; don't chain transformers")
        self.check_count(rows.size)
        replies = await self.ask(call, [HandlerRequest.unpack(row) for row in rows.flat])
        return bytes_tensor(reply.pack() for reply in replies)

    def _screened(self, request: HandlerRequest) -> HandlerRequest:
        """Without our key, and within our limit on pixels, though the handler does the decoding."""
        for field in request.fields:
            check_pixels(*_image_size(unwrap_base64(field.data)), self._settings.max_pixels)
        key = (self._settings.api_key or "").strip()
        headers = {
            name: value
            for name, value in request.headers.items()
            if name not in _BATCH_SWITCHES and not (key and value.strip().endswith(key))
        }
        return replace(request, headers=headers)


def _is_packed(rows: Array) -> bool:
    return rows.dtype == object and rows.size > 0 and rows.flat[0].startswith(SIGNATURE)


def _image_size(data: bytes) -> tuple[int, int]:
    try:
        return OPENERS[kind][1](data).size if (kind := media_type(data)) else (0, 0)
    except Exception:  # a broken image is the handler's to judge
        return 0, 0


def _row(inputs: Tensors, index: int) -> list[Field]:
    fields = []
    for name, array in inputs.items():
        key, value = "body" if len(inputs) == 1 else name, array[index : index + 1]
        if array.dtype == object and value.size == 1:
            data = unwrap_base64(value.item())
            fields.append(Field(key, data, JSON if jsontext.looks_like_json(data) else ""))
        else:
            fields.append(Field(key, jsontext.dumps(v1.rows_of({key: value})[0]), JSON))
    return fields


def _result(reply: HandlerReply) -> bytes:
    if reply.status >= 400:
        raise _refusal(reply)
    declared_json = "json" in reply.headers.get("content-type", "") and _is_json(reply.body)
    return JsonText(reply.body) if reply.kind == "json" or declared_json else reply.body


def _is_json(body: bytes) -> bool:
    try:
        return jsontext.looks_like_json(body) and jsontext.loads(body) is not None
    except PixrelayError:
        return False


def _refusal(reply: HandlerReply) -> PixrelayError:
    message = reply.body[:1000].decode(errors="replace")
    if reply.kind != "error":
        message = f"the handler set status {reply.status}: {message}"
    error = from_http_status(reply.status, message)
    if isinstance(error, StaleModelError):  # that kind asks for a retry
        return BadInputError(message)
    return error
