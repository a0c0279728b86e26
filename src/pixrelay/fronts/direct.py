"""A way in from this same process, with no socket."""

from dataclasses import dataclass
from typing import Any

from pixrelay.model.info import ModelInfo
from pixrelay.protocol import jsontext
from pixrelay.protocol.request import Body, Reply, Request
from pixrelay.serving.data_plane import DataPlane


@dataclass(frozen=True)
class _Direct:
    model: str
    version: str
    body: bytes

    async def receive(self) -> tuple[str, str, bytes]:
        return self.model, self.version, self.body

    async def decode(self, message: bytes, info: ModelInfo) -> Request:
        return Request.for_body(Body(message), {})

    async def encode(self, request: Request, reply: Reply) -> Any:
        return jsontext.plain(jsontext.dumps(reply.answers[0]))


async def answer(plane: DataPlane, model: str, version: str, body: bytes) -> Any:
    """What `/serve/{model}/{version}` answers for this body."""
    call = plane.open_call("serve", plane.keys.as_header())
    return await plane.infer(call, _Direct(model, version, body))
