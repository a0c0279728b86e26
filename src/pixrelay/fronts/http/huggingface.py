"""Hugging Face's task API, as `InferenceClient(model=URL)` calls it."""

from typing import Any

from starlette.responses import Response
from starlette.routing import Route

from pixrelay.errors import PixrelayError
from pixrelay.fronts.http.exchange import HttpExchange, error_response
from pixrelay.fronts.http.options import check_known
from pixrelay.process.threads import LARGE_TEXT, offload_if
from pixrelay.protocol import files, huggingface, jsontext
from pixrelay.protocol.request import Body, Reply, Request, Wants
from pixrelay.protocol.vectors import located_in, vector_in
from pixrelay.serving.admission import BUFFER_COPIES
from pixrelay.serving.servable import Servable
from pixrelay.tensors import JsonText


class HuggingFace(HttpExchange):
    protocol = "huggingface"
    _is_list = False
    _dimensions: int | None = None

    async def decode(self, body: bytes, model: Servable) -> Request:
        query, heavy = self.options(model.info), len(body) > LARGE_TEXT
        with self.call.stage("parse"):
            if jsontext.looks_like_json(body):
                envelope = await offload_if(heavy, huggingface.decode_envelope, body)
                self._is_list = envelope.is_list
                asked = await offload_if(heavy, envelope.request_for, model.info.task)
            else:
                asked = huggingface.decode_file(Body(body, await self.parts(body)).payload)
        check_known(asked.options, model.info)
        self._dimensions = asked.dimensions
        return Request(asked.inputs, wants=Wants.ANSWERS, options={**asked.options, **query})

    async def encode(self, request: Request, reply: Reply) -> Response:
        if not self._is_list and files.is_file(reply.answers[0]):
            return await self.bare(reply)
        answers = [await self._in_their_form(each, reply.info.task) for each in reply.answers]
        return await self.json(answers if self._is_list else answers[0])

    async def _in_their_form(self, answer: Any, task: str) -> Any:
        if task == "segmentation" and files.is_mask(answer):
            return await self._segments(answer)
        if self._dimensions:
            return vector_in(answer, self._dimensions)
        heavy = isinstance(answer, JsonText) and len(answer) > LARGE_TEXT
        return await offload_if(heavy, huggingface.scored_entries, answer)

    async def _segments(self, answer: JsonText) -> list[JsonText]:
        """Each class is a job of its own, so that the work ends with its caller."""
        call, segments = self.call, []
        with call.ticket.borrow() as claim, call.stage("postprocess"):
            class_map = await offload_if(len(answer) > LARGE_TEXT, huggingface.ClassMap, answer)
            await call.when_there_is_room(claim.grow, class_map.memory)
            pixels = await offload_if(True, class_map.pixels)
            for entry in class_map.classes:
                segments.append(await offload_if(True, huggingface.segment, pixels, entry))
                call.ticket.claim(BUFFER_COPIES * len(segments[-1]))
        return segments

    def encode_error(self, error: PixrelayError) -> Response:
        return error_response(located_in("inputs" if self._is_list else None, error))


ROUTES = [
    Route(f"/models/{model}", HuggingFace, methods=["POST"])
    for model in ("{name}", "{name}/versions/{version}")
]
