"""The Servable for a TorchServe archive, on either service.

Whichever service the caller reaches packs a handler request for each row, and unpacks the replies.
So the handler sees the same data and headers with or without a transformer.
"""

import math
from collections.abc import Sequence
from dataclasses import replace

from pixrelay.errors import BadInputError, ModelError
from pixrelay.imaging.formats import header_of
from pixrelay.imaging.payload import unwrap_base64
from pixrelay.imaging.source import check_pixels
from pixrelay.model.info import ModelInfo
from pixrelay.process.threads import LARGE_TEXT, MANY_NUMBERS, offload_if
from pixrelay.protocol import handler_rows, jsontext, v1
from pixrelay.protocol.handler import Field, HandlerReply, HandlerRequest, is_packed
from pixrelay.protocol.request import Body, Instances, Reply, Request, Wants
from pixrelay.serving.call import Call
from pixrelay.serving.keys import Keys
from pixrelay.serving.servable import RemoteRunner, Runner, Servable
from pixrelay.serving.split import in_parts
from pixrelay.settings import ServerSettings
from pixrelay.tensors import Array, Tensors, bytes_tensor, element_total

# If a batch's first request had these headers, BaseHandler would change the whole batch's answers.
_BATCH_SWITCHES = ("explain", "describe")


class HandlerModel(Servable):
    def __init__(self, info: ModelInfo, runner: Runner, settings: ServerSettings) -> None:
        super().__init__(info, runner)
        self.specs = ()  # only the handler knows what it takes
        self._runner = runner
        self._settings = settings
        self._keys = Keys(settings)

    async def parse(self, call: Call, text: Instances | Body) -> v1.Decoded:
        return {}, {}

    async def predict(self, call: Call, request: Request) -> Reply:
        most = self._settings.max_images
        inputs = request.inputs
        match request.unparsed:
            case Body(data, query=bytes()) as body:
                content_type = call.headers.get("content-type", "")
                with call.stage("parse"):
                    heavy = len(data) > LARGE_TEXT
                    row = await offload_if(heavy, handler_rows.from_http, body, content_type)
                whole = HandlerRequest(row, call.headers, call.id, native=True)
                return Reply(self.info, response=(await self._ask(call, [whole]))[0])
            case Body(payload=payload):
                row = [handler_rows.file_field("body", payload)]
                return await self._reply(call, [row], answers=True)
            case Instances(text) if request.wants is Wants.ANSWERS:  # not from our own callers
                with call.stage("parse"):
                    heavy = len(text) > LARGE_TEXT
                    rows = await offload_if(heavy, handler_rows.from_instances, text, most)
                reply = await self._reply(call, rows, answers=False)
                return replace(reply, instances=[[field.data for field in row] for row in rows])
            case Instances() as instances:
                inputs, _ = await super().parse(call, instances)
        first = next(iter(inputs.values()))
        if request.fingerprint and is_packed(first):
            return Reply(self.info, {"output-0": await self._for_transformer(call, first)})
        heavy = element_total(inputs) > MANY_NUMBERS or first.size > 1
        answers = request.wants_answers(has_payloads=self.payload_input(inputs) is not None)
        failures = []
        # A hook's result is always a batch.
        for read in [handler_rows.from_tensors] if request.lone else handler_rows.readings(inputs):
            try:
                rows = await offload_if(heavy, read, inputs, most)
                exact = read is handler_rows.from_envelope
                return await self._reply(call, rows, answers=answers, exact=exact)
            except (BadInputError, ModelError) as error:
                failures.append((type(error), str(error)))  # its frames would keep the tensors
        kind, message = failures[0]
        raise kind(message)

    async def _reply(
        self, call: Call, rows: Sequence[list[Field]], *, answers: bool, exact: bool = False
    ) -> Reply:
        """For the routes that have no place for a handler's status or headers."""
        requests = [
            HandlerRequest(row, call.headers, call.id, native=False, exact=exact) for row in rows
        ]
        results = map(handler_rows.to_element, await self._ask(call, requests))
        outputs = {"output-0": bytes_tensor(results)}
        return Reply(self.info, outputs, v1.rows_of(outputs) if answers else None)

    async def _for_transformer(self, call: Call, packed: Array) -> Array:
        # A transformer refuses packed requests, or a caller could forge headers that a gateway
        # sets.
        if isinstance(self._runner, RemoteRunner):
            raise BadInputError("only a predictor takes packed requests; don't chain transformers")
        handler_rows.check_count(packed.size, self._settings.max_images)
        replies = await self._ask(call, [HandlerRequest.unpack(row) for row in packed.flat])
        return bytes_tensor(reply.pack() for reply in replies)

    async def _ask(self, call: Call, requests: Sequence[HandlerRequest]) -> list[HandlerReply]:
        size = sum(len(field.data) for request in requests for field in request.fields)
        rows, pixel_bytes = await offload_if(size > LARGE_TEXT, self._packed, requests)
        most = self._runner.rows_per_part(math.ceil(size / len(rows)), images=False)

        async def run(start: int, stop: int) -> Tensors:
            with call.ticket.borrow() as decoding:
                if not isinstance(self._runner, RemoteRunner):
                    fields = (field for request in requests[start:stop] for field in request.fields)
                    parsed = sum(jsontext.parsed_size(field.data) for field in fields)
                    await call.when_there_is_room(call.ticket.claim_for_parsing, parsed)
                    await call.when_there_is_room(decoding.grow, sum(pixel_bytes[start:stop]))
                return await self._runner.run(call, {"input-0": rows[start:stop]})

        parts = await in_parts(len(rows), most or 1, run)
        return [HandlerReply.unpack(row) for part in parts for row in part["output-0"]]

    def _packed(self, requests: Sequence[HandlerRequest]) -> tuple[Array, list[int]]:
        """The packed requests, and the memory that the handler needs for each one's images."""
        pixel_bytes = [sum(map(self._pixel_bytes, request.fields)) for request in requests]
        return bytes_tensor(self._screened(r).pack() for r in requests), pixel_bytes

    def _pixel_bytes(self, field: Field) -> int:
        if not (image := header_of(unwrap_base64(field.data))):
            return 0
        check_pixels(*image.size, self._settings.max_pixels)
        return image.memory(shrink=1)

    def _screened(self, request: HandlerRequest) -> HandlerRequest:
        shown = self._keys.hidden_in(request.headers)
        headers = {name: text for name, text in shown.items() if name not in _BATCH_SWITCHES}
        return replace(request, headers=headers)
