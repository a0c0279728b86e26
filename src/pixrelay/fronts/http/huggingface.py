"""Hugging Face's task API, as `InferenceClient(model=URL)` calls it."""

from typing import Any

from starlette.responses import Response
from starlette.routing import Route

from pixrelay.errors import PixrelayError
from pixrelay.fronts.http.exchange import HttpExchange, error_response
from pixrelay.fronts.http.options import check_known
from pixrelay.process.threads import LARGE_TEXT, offload_if
from pixrelay.protocol import huggingface, jsontext
from pixrelay.protocol.options import CANDIDATE_LABELS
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
        if not jsontext.looks_like_json(body):
            return await model.read(self.call, Body(body, await self.parts(body)), query)
        is_zero_shot = CANDIDATE_LABELS in query and model.info.text_tower
        task: str = "classification" if is_zero_shot else model.info.task
        # A pipeline's detector is chosen later, and may have masks.
        if task == "detection" and (model.info.has_instance_masks or model.info.pipeline):
            task = "instance_segmentation"
        with self.call.stage("parse"):
            asked = await offload_if(heavy, huggingface.decode_request, body, task)
            check_known(asked.options, model.info)
            self._is_list, self._dimensions = asked.is_list, asked.dimensions
            inputs = await offload_if(heavy, asked.inputs)
        options = {**asked.options, **query}
        return Request(inputs, wants=Wants.ANSWERS, options=options, lone=not asked.is_list)

    async def encode(self, request: Request, reply: Reply) -> Response:
        if (task := reply.info.task) != "raw":
            reply.answers = [await self._in_their_form(each, task) for each in reply.answers]
        return await (self.json(reply.answers) if self._is_list else self.bare(reply))

    async def _in_their_form(self, answer: Any, task: str) -> Any:
        if self._dimensions:
            return vector_in(answer, self._dimensions)
        heavy = isinstance(answer, JsonText) and len(answer) > LARGE_TEXT
        if task != "segmentation":
            entries = await offload_if(heavy, huggingface.scored_entries, answer)
            has_boxes = task == "detection" and isinstance(entries, list)
            return [await self._with_png(entry) for entry in entries] if has_boxes else entries
        class_map = await offload_if(heavy, huggingface.class_map_in, answer)
        return await self._segments(class_map) if class_map else answer

    async def _segments(self, class_map: huggingface.ClassMap) -> list[JsonText]:
        """Each class is a separate job, so that the work stops if the caller leaves."""
        call, segments = self.call, []
        with call.ticket.borrow() as claim, call.stage("postprocess"):
            await call.when_there_is_room(claim.grow, class_map.memory)
            pixels = await offload_if(True, class_map.pixels)
            for entry in class_map.classes:
                segments.append(await offload_if(True, huggingface.segment, pixels, entry))
                call.ticket.claim(BUFFER_COPIES * len(segments[-1]))
        return segments

    async def _with_png(self, box: Any) -> Any:
        if not (memory := huggingface.instance_memory(box)):
            return box
        with self.call.ticket.borrow() as claim, self.call.stage("postprocess"):
            await self.call.when_there_is_room(claim.grow, memory)
            text = await offload_if(True, huggingface.instance, box)
        self.call.ticket.claim(BUFFER_COPIES * len(text))
        return text

    def encode_error(self, error: PixrelayError) -> Response:
        return error_response(located_in("inputs" if self._is_list else None, error))


ROUTES = [
    Route(f"/models/{model}", HuggingFace, methods=["POST"])
    for model in ("{name}", "{name}/versions/{version}")
]
