"""An ImageModel that also embeds texts, and classifies among the labels that a request names."""

from pixrelay.errors import BadInputError, PixrelayError, about_lone_payload
from pixrelay.model.info import ModelInfo
from pixrelay.protocol.options import CANDIDATE_LABELS, Options
from pixrelay.protocol.request import Reply, Request
from pixrelay.protocol.texts import is_text, text_in
from pixrelay.serving.call import Call
from pixrelay.serving.image_model import ImageModel
from pixrelay.serving.label_vectors import LabelVectors
from pixrelay.serving.photos import PhotoReader
from pixrelay.serving.servable import Runner, listed_payloads, make_answers
from pixrelay.serving.split import join
from pixrelay.serving.texts import WITH_COUNTS, Encoded, TextEncoder
from pixrelay.tasks.base import Task
from pixrelay.tasks.zero_shot import ZeroShot
from pixrelay.tensors import Tensors


class TwoTowerModel(ImageModel):
    def __init__(
        self, info: ModelInfo, runner: Runner, reader: PhotoReader, encoder: TextEncoder
    ) -> None:
        assert info.text_tower
        super().__init__(info, runner, reader)
        self._tower = info.text_tower
        self._encoder = encoder
        self._labels = LabelVectors(encoder, self._reader.max_images)

    async def task_for(self, call: Call, options: Options) -> Task:
        if CANDIDATE_LABELS not in options:
            return await super().task_for(call, options)
        task = ZeroShot(options)
        texts = task.texts
        call.ticket.claim(8 * len(texts) * self._tower.width + 4 * sum(map(len, texts)))
        task.label_vectors = await self._labels.of(call, texts)
        return task

    async def _predict_payloads(self, call: Call, request: Request, task: Task, name: str) -> Reply:
        payloads = listed_payloads(request.inputs[name], self._reader.max_images)
        if not (indexes := [index for index, each in enumerate(payloads) if is_text(each)]):
            return await super()._predict_payloads(call, request, task, name)
        if isinstance(task, ZeroShot):
            error = BadInputError(f"{CANDIDATE_LABELS} classify images, and this is a text")
            raise request.locate(error, name, indexes[0])
        self._companions(request.inputs, name, len(payloads))  # it refuses any other input
        self._reserve_outputs(call, request, len(payloads))
        encoded = await self._encode(call, request, name, {i: payloads[i] for i in indexes})
        reply = Reply(self.info, tokens=sum(encoded.counts))
        if WITH_COUNTS in request.task_options and len(indexes) == len(payloads):
            reply.answers = encoded.as_answers()
            return reply
        output = self.info.outputs[0].name
        reply.outputs = {output: encoded.vectors}
        if len(indexes) < len(payloads):
            vectors = dict(zip(indexes, encoded.vectors, strict=True))
            photos = self._photos(payloads, request, name)

            async def row(index: int, stop: int) -> Tensors:
                if index in vectors:
                    return {output: vectors[index][None]}
                return await self._run_part(call, photos, {}, index, stop)

            reply.outputs = await join(await self._in_parts(call, photos, 1, row))
        if request.wants_answers(has_payloads=True):
            reply.answers = await make_answers(call, task, reply)
        return reply

    async def _encode(
        self, call: Call, request: Request, name: str, payloads: dict[int, bytes]
    ) -> Encoded:
        """`payloads` holds the texts, by their index in the request."""
        texts = []
        for index, payload in payloads.items():
            try:
                texts.append(text_in(payload, self._tower.max_tokens))
            except PixrelayError as error:
                raise request.locate(error, name, index) from None
        try:
            return await self._encoder.encode(call, texts)
        except PixrelayError as error:
            if error.index is None:
                raise
            index = [*payloads][error.index]
            raise request.locate(about_lone_payload(error), name, index) from None
