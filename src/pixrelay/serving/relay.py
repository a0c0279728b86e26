"""The transformer's Servable when the predictor's hook reads payloads: they cross unchanged."""

from collections.abc import Sequence
from itertools import accumulate
from urllib.parse import urlencode

import pybase64

from pixrelay.errors import BadInputError, PixrelayError, UnavailableError, about_lone_payload
from pixrelay.imaging.payload import unwrap_base64
from pixrelay.process.threads import LARGE_TEXT, offload_if
from pixrelay.protocol import v1
from pixrelay.protocol.options import CANDIDATE_LABELS, Options, from_unread
from pixrelay.protocol.request import Body, Instances, Reply, Request, Wants
from pixrelay.serving.call import Call
from pixrelay.serving.photos import Picture
from pixrelay.serving.servable import RemoteRunner, Servable
from pixrelay.tasks import parameters_of, task_of
from pixrelay.tasks.base import Task
from pixrelay.tensors import Tensors, bytes_tensor

_MOST_OPTION_BYTES = 4096  # proxies commonly take 8 KiB of headers


class Relay(Servable):
    def __init__(self, for_tensors: Servable, hop: RemoteRunner) -> None:
        super().__init__(for_tensors.info, for_tensors)
        self._for_tensors = for_tensors
        self._hop = hop

    async def parse(self, call: Call, text: Instances | Body) -> v1.Decoded:
        if isinstance(text, Instances):
            return await super().parse(call, text)
        body = text.payload
        return {}, await offload_if(len(body) > LARGE_TEXT, from_unread, body)

    async def predict(self, call: Call, request: Request) -> Reply:
        if request.unparsed:
            try:
                return await self._answers(call, _wrapped(request.unparsed.payload), request)
            except PixrelayError as error:
                raise about_lone_payload(error) from None
        inputs, is_zero_shot = request.inputs, CANDIDATE_LABELS in request.task_options
        if self.payload_input(inputs) is None and not is_zero_shot:
            return await self._for_tensors.predict(call, request)
        if request.wants is Wants.TENSORS:
            return Reply(self.info, await self._hop.run(call, inputs, self._options(request)))
        reply = await self._answers(call, inputs, request)
        if request.names_a_tensor:  # a call over the hop gives answers or tensors, never both
            reply.outputs = await self._hop.run(call, inputs, self._options(request))
        return reply

    async def predict_pictures(
        self, call: Call, pictures: Sequence[Picture], request: Request
    ) -> Reply:
        raise UnavailableError(
            f"{self.info.name} has a hook on the predictor, which a pipeline on the transformer "
            "can't run on its tiles or crops"
        )

    async def task_for(self, call: Call, options: Options) -> Task:
        """Called by the transformer's hook, which makes answers from the predictor's tensors."""
        if self.info.text_tower and CANDIDATE_LABELS in options:
            raise BadInputError(f"{CANDIDATE_LABELS} can't pass a hook on both services")
        return await super().task_for(call, options)

    async def _answers(self, call: Call, inputs: Tensors, request: Request) -> Reply:
        task_of(self.info)(request.options)  # refuses a bad option
        answers = await self._hop.answers(call, inputs, self._options(request))
        return Reply(self.info, answers=answers)

    def _options(self, request: Request) -> Options:
        """The options that fit in the hop's header: all the task's, then others, shortest first."""
        options = {**self.info.tiling, **request.options}  # our own config may set tiles
        given = {name: text for name, text in options.items() if name != "crops"}
        own = {parameter["name"] for parameter in parameters_of(self.info)}
        items = sorted(given.items(), key=lambda item: (item[0] not in own, len(item[1])))
        in_header = (item if item[0] != CANDIDATE_LABELS else ("", "") for item in items)
        sizes = accumulate(len(urlencode([item])) + 1 for item in in_header)
        return {
            name: text
            for (name, text), size in zip(items, sizes, strict=True)
            if size <= _MOST_OPTION_BYTES or name in own
        }


def _wrapped(body: bytes) -> Tensors:
    """The predictor strips one layer of base64, so add one if the body itself is base64."""
    if unwrap_base64(body) is not body:
        body = b"data:;base64," + pybase64.b64encode(body)
    return {"input-0": bytes_tensor([body])}
