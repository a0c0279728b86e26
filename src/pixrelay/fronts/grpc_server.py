"""The gRPC front, and its inference method."""

import math
from dataclasses import dataclass
from functools import partial

import grpc

from pixrelay.errors import BadInputError, PixrelayError, StartupError
from pixrelay.fronts.certificate import Certificate
from pixrelay.fronts.grpc_call import Context, drop_connection, headers_of, refuse
from pixrelay.fronts.grpc_queries import Queries
from pixrelay.fronts.grpc_read_limit import ReadLimit
from pixrelay.fronts.outputs import encoded_v2
from pixrelay.process.ports import address
from pixrelay.process.threads import LARGE_BINARY, LARGE_TEXT, offload_if
from pixrelay.protocol import grpc_v2
from pixrelay.protocol.request import Reply, Request
from pixrelay.serving.account import largest_grpc_request
from pixrelay.serving.admission import (
    BUFFER_COPIES,
    MAX_HEADER_BYTES,
    body_too_large,
)
from pixrelay.serving.call import Call
from pixrelay.serving.data_plane import DataPlane
from pixrelay.serving.servable import Servable
from pixrelay.settings import MIB

_WINDOWS_IN_A_SHARE = 2048


def create_server(
    plane: DataPlane, certificate: Certificate | None, *, share_port: bool
) -> grpc.aio.Server:
    settings = plane.settings
    server = grpc.aio.server(
        options=[
            ("grpc.max_receive_message_length", largest_grpc_request(settings)),
            ("grpc.max_send_message_length", -1),
            ("grpc.max_metadata_size", MAX_HEADER_BYTES),
            ("grpc.absolute_max_metadata_size", MAX_HEADER_BYTES),
            ("grpc.keepalive_time_ms", 60_000),  # frees the replies of a caller that has frozen
            ("grpc.so_reuseport", int(share_port)),
            ("grpc.http2.min_ping_interval_without_data_ms", 5000),
            ("grpc.keepalive_permit_without_calls", 1),
            ("grpc.server_handshake_timeout_ms", int(settings.read_timeout * 1000)),
            *_fixed_window(plane.admission.account.share),
        ]
    )
    services = Queries(plane).handlers()
    # The same on the wire as a unary call, but it can be refused before its message is read.
    infer = partial(_infer, plane, ReadLimit(plane))
    services[grpc_v2.SERVICE.full_name]["ModelInfer"] = grpc.stream_unary_rpc_method_handler(infer)
    server.add_generic_rpc_handlers(
        [grpc.method_handlers_generic_handler(*service) for service in services.items()]
    )
    target = address(settings.host, settings.grpc_port)
    try:
        if certificate:
            server.add_secure_port(target, certificate.for_grpc())
        else:
            server.add_insecure_port(target)
    except RuntimeError:
        raise StartupError(f"can't listen on {target}; choose another --grpc-port") from None
    return server


def _fixed_window(memory: float) -> list[tuple[str, int]]:
    """gRPC would widen it until each call that we have not read holds tens of megabytes."""
    if memory == math.inf:
        return []
    window = int(min(memory / _WINDOWS_IN_A_SHARE, MIB))
    return [
        ("grpc.http2.bdp_probe", 0),
        ("grpc.http2.lookahead_bytes", max(window, 64 << 10)),
        ("grpc.http2.max_frame_size", MIB),
    ]


async def _infer(plane: DataPlane, reads: ReadLimit, _: object, context: Context) -> bytes:
    call = plane.open_call("grpc-v2", headers_of(context))
    try:
        reply = await plane.infer(call, _Exchange(plane, reads, call, context))
    except PixrelayError as error:
        await refuse(context, error, *call.reply_headers())
    if len(reply) > LARGE_TEXT:
        drop = partial(drop_connection, context.peer(), plane.settings.grpc_port)
        release = plane.hold_unsent(len(reply), drop)
        context.add_done_callback(lambda _: release())  # type: ignore[arg-type]
    return reply


@dataclass(slots=True)
class _Exchange:
    plane: DataPlane
    reads: ReadLimit
    call: Call
    context: Context

    async def receive(self) -> tuple[str, str, Request]:
        """The model's name is inside the message, so that is parsed here."""
        self.call.limit_to(self.context.time_remaining())
        self.plane.admission.admit(self.call.ticket)  # first, as the message's size is unknown
        data = await self._read()
        with self.call.stage("parse"):
            split = grpc_v2.split_request(data)
            if heavy := len(split.fields) > LARGE_TEXT:
                self.call.ticket.claim(await offload_if(True, grpc_v2.parsed_size, split))
            heavy |= len(data) > LARGE_BINARY
            return await offload_if(heavy, grpc_v2.decode_request, split)

    async def decode(self, request: Request, model: Servable) -> Request:
        return request.with_private_headers(self.call.headers).with_named_answers(model.info)

    async def encode(self, request: Request, reply: Reply) -> bytes:
        message = await encoded_v2(grpc_v2.encode_response, request, reply, self.call)
        if not request.fingerprint:  # our own callers read none, and a light model gains 3%
            self.context.set_trailing_metadata(self.call.reply_headers())
        return message

    async def _read(self) -> bytes:
        data = await self.reads.read(self.context.read)
        if not isinstance(data, bytes):
            raise BadInputError("the call ended without a request")
        if len(data) > (most := self.plane.settings.max_body_bytes):
            raise body_too_large(most)
        self.call.ticket.claim(BUFFER_COPIES * len(data), buffered=len(data))
        return data
