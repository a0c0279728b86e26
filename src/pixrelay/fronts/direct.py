"""An in-process entry point, with no socket."""

from dataclasses import dataclass
from typing import Any

from pixrelay.protocol import jsontext
from pixrelay.protocol.request import Body, Reply, Request
from pixrelay.serving.call import Call
from pixrelay.serving.data_plane import DataPlane
from pixrelay.serving.servable import Servable


@dataclass(frozen=True)
class _Direct:
    call: Call
    model: str
    version: str
    body: bytes

    async def receive(self) -> tuple[str, str, bytes]:
        self.call.ticket.admission.admit(self.call.ticket)
        return self.model, self.version, self.body

    async def decode(self, message: bytes, model: Servable) -> Request:
        return await model.read(self.call, Body(message), {})

    async def encode(self, request: Request, reply: Reply) -> Any:
        return jsontext.plain(jsontext.dumps(reply.answers[0]))


async def answer(plane: DataPlane, model: str, version: str, body: bytes) -> Any:
    """What `/serve/{model}/{version}` answers for this body."""
    call = plane.open_call("serve", plane.keys.as_header())
    return await plane.infer(call, _Direct(call, model, version, body))
