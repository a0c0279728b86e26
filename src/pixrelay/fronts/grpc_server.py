"""The gRPC front, and its inference method."""

import math
from functools import partial

import grpc

from pixrelay.errors import BadInputError, PixrelayError, StartupError
from pixrelay.fronts.certificate import Certificate
from pixrelay.fronts.grpc_call import Context, headers_of, refuse
from pixrelay.fronts.grpc_exchange import PROTOCOL, GrpcExchange, hold_unsent
from pixrelay.fronts.grpc_groups import Groups
from pixrelay.fronts.grpc_queries import Queries
from pixrelay.fronts.grpc_read_limit import ReadLimit
from pixrelay.process.ports import address
from pixrelay.process.threads import LARGE_TEXT
from pixrelay.protocol import groups, grpc_v2
from pixrelay.protocol.request import Reply, Request
from pixrelay.serving.account import largest_grpc_request
from pixrelay.serving.admission import MAX_HEADER_BYTES
from pixrelay.serving.call import Call
from pixrelay.serving.data_plane import DataPlane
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
    reads = ReadLimit(plane)
    services = Queries(plane).handlers() | {groups.SERVICE: Groups(plane, reads).handlers()}
    # Registered as client-streaming, which is the same on the wire as a unary call, but lets us
    # refuse it before its message is read.
    infer = partial(_infer, plane, reads)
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
    """Fixes the flow-control window, or each unread call would buffer tens of megabytes."""
    if memory == math.inf:
        return []
    window = int(min(memory / _WINDOWS_IN_A_SHARE, MIB))
    return [
        ("grpc.http2.bdp_probe", 0),
        ("grpc.http2.lookahead_bytes", max(window, 64 << 10)),
        ("grpc.http2.max_frame_size", MIB),
    ]


async def _infer(plane: DataPlane, reads: ReadLimit, _: object, context: Context) -> bytes:
    call = plane.open_call(PROTOCOL, headers_of(context))
    try:
        reply = await plane.infer(call, _OwnCall(plane, call, reads, context))
    except PixrelayError as error:
        await refuse(context, error, *call.reply_headers())
    if len(reply) > LARGE_TEXT:
        release = hold_unsent(plane, context, reply)
        context.add_done_callback(lambda _: release())  # type: ignore[arg-type]
    return reply


class _OwnCall(GrpcExchange):
    def __init__(self, plane: DataPlane, call: Call, reads: ReadLimit, context: Context) -> None:
        super().__init__(plane, call)
        self._reads = reads
        self._context = context

    async def read(self) -> bytes:
        self.call.limit_to(self._context.time_remaining())
        data = await self._reads.read(self._context.read)
        if not isinstance(data, bytes):
            raise BadInputError("the call ended without a request")
        return data

    async def encode(self, request: Request, reply: Reply) -> bytes:
        message = await super().encode(request, reply)
        if not request.fingerprint:  # our own callers don't read them; 3% faster on a light model
            self._context.set_trailing_metadata(self.call.reply_headers())
        return message
