"""One ModelInferRequest, whether it came in a call of its own or in a group."""

from abc import abstractmethod
from collections.abc import Callable

from pixrelay.fronts.grpc_call import Context, drop_connection
from pixrelay.fronts.outputs import encoded_v2
from pixrelay.process.threads import LARGE_BINARY, LARGE_TEXT, offload_if
from pixrelay.protocol import grpc_v2
from pixrelay.protocol.binary import Buffer
from pixrelay.protocol.request import Reply, Request
from pixrelay.serving.admission import BUFFER_COPIES, body_too_large
from pixrelay.serving.call import Call
from pixrelay.serving.data_plane import DataPlane
from pixrelay.serving.servable import Servable

PROTOCOL = "grpc-v2"  # its label in metrics and logs


class GrpcExchange:
    def __init__(self, plane: DataPlane, call: Call) -> None:
        self.plane = plane
        self.call = call

    @abstractmethod
    async def read(self) -> Buffer: ...

    async def receive(self) -> tuple[str, str, Request]:
        """The model's name is inside the message, so that is parsed here."""
        ticket = self.call.ticket
        self.plane.admission.admit(ticket)  # first, as the message's size is unknown
        data = await self.read()
        if len(data) > (most := self.plane.settings.max_body_bytes):
            raise body_too_large(most)
        ticket.claim(BUFFER_COPIES * len(data), buffered=len(data))
        with self.call.stage("parse"):
            split = grpc_v2.split_request(data)
            if heavy := len(split.fields) > LARGE_TEXT:
                ticket.claim(await offload_if(True, grpc_v2.parsed_size, split))
            heavy |= len(data) > LARGE_BINARY
            return await offload_if(heavy, grpc_v2.decode_request, split)

    async def decode(self, request: Request, model: Servable) -> Request:
        return request.with_private_headers(self.call.headers).with_named_answers(model.info)

    async def encode(self, request: Request, reply: Reply) -> bytes:
        return await encoded_v2(grpc_v2.encode_response, request, reply, self.call)


def hold_unsent(plane: DataPlane, context: Context, message: bytes) -> Callable[[], None]:
    """Claims memory for an unsent message, and drops a caller that doesn't read it in time.

    Returns the function to call once the message has been sent.
    """
    peer, port = context.peer(), plane.settings.grpc_port
    return plane.hold_unsent(len(message), lambda: drop_connection(peer, port))
