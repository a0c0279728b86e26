"""The Servable before a predictor whose own hook reads payloads: they cross as they came."""

from dataclasses import replace
from itertools import accumulate
from urllib.parse import urlencode

import pybase64

from pixrelay.errors import BadInputError, PixrelayError, about_lone_payload
from pixrelay.imaging.payload import unwrap_base64
from pixrelay.process.threads import LARGE_TEXT, offload_if
from pixrelay.protocol import options
from pixrelay.protocol.request import Body, Reply, Request, Wants, top_k_of
from pixrelay.serving.call import Call
from pixrelay.serving.servable import RemoteRunner, Servable
from pixrelay.tasks import task_of
from pixrelay.tensors import Tensors, bytes_tensor

_MOST_OPTION_BYTES = 4096  # proxies commonly take 8 KiB of headers


class Relay(Servable):
    def __init__(self, for_tensors: Servable, hop: RemoteRunner) -> None:
        super().__init__(for_tensors.info, for_tensors)
        self._for_tensors = for_tensors
        self._hop = hop

    async def predict(self, call: Call, request: Request) -> Reply:
        if isinstance(request.inputs, Body):
            body = request.inputs.payload
            request.add_options(await offload_if(len(body) > LARGE_TEXT, options.from_unread, body))
            try:
                return await self._answers(call, _wrapped(body), request)
            except PixrelayError as error:
                raise about_lone_payload(error) from None
        inputs, payloads = await self.read_inputs(call, request)
        if payloads is None:
            return await self._for_tensors.predict(call, replace(request, inputs=inputs))
        if request.wants is Wants.TENSORS:
            return Reply(self.info, await self._hop.run(call, inputs, self._options(request)))
        reply = await self._answers(call, inputs, request)
        if request.names_a_tensor:  # a call over the hop gives answers or tensors, never both
            reply.outputs = await self._hop.run(call, inputs, self._options(request))
        return reply

    async def _answers(self, call: Call, inputs: Tensors, request: Request) -> Reply:
        task_of(self.info)(request.options)  # refuses a bad option
        answers = await self._hop.answers(call, inputs, self._options(request))
        return Reply(self.info, answers=answers)

    def _options(self, request: Request) -> options.Options:
        """They cross in a header. Beside the task's own, as many as fit, the shortest first."""
        given = {name: text for name, text in request.all_options.items() if name != "crops"}
        try:
            top_k_of(given)
        except BadInputError:  # our task has none, and 0.1.0 would refuse it
            del given["top_k"]
        own = {parameter["name"] for parameter in task_of(self.info).parameters}
        items = sorted(given.items(), key=lambda item: (item[0] not in own, len(item[1])))
        sizes = accumulate(len(urlencode([item])) + 1 for item in items)
        return {
            name: text
            for (name, text), size in zip(items, sizes, strict=True)
            if size <= _MOST_OPTION_BYTES or name in own
        }


def _wrapped(body: bytes) -> Tensors:
    """The predictor takes one layer of base64 off, and its hook must get the body as it came."""
    if unwrap_base64(body) is not body:
        body = b"data:;base64," + pybase64.b64encode(body)
    return {"input-0": bytes_tensor([body])}
