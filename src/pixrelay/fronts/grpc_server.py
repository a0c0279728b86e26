"""The gRPC front: the inference service, standard health checks, and reflection."""

import asyncio
from collections.abc import AsyncIterator, Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, NoReturn

import grpc
from google.protobuf import descriptor_pb2
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from pixrelay.errors import BadInputError, PixrelayError, StartupError
from pixrelay.fronts.grpc_read_limit import ReadLimit
from pixrelay.fronts.outputs import encoded_v2
from pixrelay.model.info import ModelInfo
from pixrelay.process.ports import address
from pixrelay.process.threads import LARGE_BINARY, LARGE_TEXT, offload_if
from pixrelay.protocol import grpc_v2
from pixrelay.protocol import inference_pb2 as pb
from pixrelay.protocol.headers import Headers
from pixrelay.protocol.metadata import SERVER_METADATA, model_config
from pixrelay.protocol.request import Reply, Request
from pixrelay.serving.admission import MAX_HEADER_BYTES, body_too_large
from pixrelay.serving.call import Call
from pixrelay.serving.data_plane import DataPlane

Context = grpc.aio.ServicerContext[Any, Any]

_PROBES = ("ServerLive", "ServerReady", "ModelReady")
_LONGEST_DETAILS = 800  # they travel percent-encoded, in metadata that clients cap at 8 KiB


def create_server(plane: DataPlane, *, share_port: bool) -> grpc.aio.Server:
    settings = plane.settings
    server = grpc.aio.server(
        options=[
            # Up to twice the limit, the refusal is ours, with our code and the setting's name.
            ("grpc.max_receive_message_length", min(2 * settings.max_body_bytes, 2**31 - 1)),
            ("grpc.max_send_message_length", -1),
            ("grpc.max_metadata_size", MAX_HEADER_BYTES),
            ("grpc.absolute_max_metadata_size", MAX_HEADER_BYTES),
            ("grpc.keepalive_time_ms", 60_000),  # frees the replies of a caller that has frozen
            ("grpc.so_reuseport", int(share_port)),
            ("grpc.http2.min_ping_interval_without_data_ms", 5000),
            ("grpc.keepalive_permit_without_calls", 1),
            ("grpc.server_handshake_timeout_ms", int(settings.read_timeout * 1000)),
        ]
    )
    server.add_generic_rpc_handlers([_handlers(plane)])
    health_pb2_grpc.add_HealthServicer_to_server(_Health(plane), server)
    _enable_reflection(server)
    target = address(settings.host, settings.grpc_port)
    try:
        if settings.tls_cert and settings.tls_key:
            pair = (settings.tls_key.read_bytes(), settings.tls_cert.read_bytes())
            server.add_secure_port(target, grpc.ssl_server_credentials([pair]))
        else:
            server.add_insecure_port(target)
    except RuntimeError:
        raise StartupError(f"can't listen on {target}; choose another --grpc-port") from None
    return server


def _enable_reflection(server: grpc.aio.Server) -> None:
    pool, health = pb.DESCRIPTOR.pool, descriptor_pb2.FileDescriptorProto()
    health_pb2.DESCRIPTOR.CopyToProto(health)
    pool.Add(health)
    names = (grpc_v2.SERVICE.full_name, "grpc.health.v1.Health")
    reflection.enable_server_reflection(names, server, pool)


def _headers(context: Context) -> dict[str, str]:
    return {k: v for k, v in context.invocation_metadata() or () if isinstance(v, str)}


async def _refuse(context: Context, error: PixrelayError, *metadata: tuple[str, str]) -> NoReturn:
    await context.abort(grpc.StatusCode[error.grpc_code], str(error)[:_LONGEST_DETAILS], metadata)


def _handlers(plane: DataPlane) -> grpc.GenericRpcHandler:
    unary: Any = grpc.unary_unary_rpc_method_handler
    handlers = {m.name: unary(partial(_query, plane, m.name)) for m in grpc_v2.SERVICE.methods}
    # The same on the wire as a unary call, but it can be refused before its message is read.
    infer = partial(_infer, plane, ReadLimit(plane.settings.read_timeout))
    handlers["ModelInfer"] = grpc.stream_unary_rpc_method_handler(infer)
    return grpc.method_handlers_generic_handler(grpc_v2.SERVICE.full_name, handlers)


async def _query(plane: DataPlane, method: str, data: bytes, context: Context) -> Any:
    try:
        if method not in _PROBES:
            plane.admission.authenticate(_headers(context))
        request = grpc_v2.parse(getattr(pb, f"{method}Request"), data)
        fields = await _fields(plane, method, request, _headers(context))
    except PixrelayError as error:
        await _refuse(context, error)
    return getattr(pb, f"{method}Response")(**fields).SerializeToString()


async def _fields(plane: DataPlane, method: str, request: Any, headers: Headers) -> dict[str, Any]:
    match method:
        case "ServerLive":
            return {"live": plane.registry.live()}
        case "ServerReady":
            return {"ready": plane.ready()}
        case "ServerMetadata":
            return SERVER_METADATA
        case "RepositoryIndex":
            return {"models": await plane.index(headers, ready_only=request.ready)}
        case "ModelReady":
            return {"ready": await plane.model_ready(request.name, request.version, headers)}
    info = await plane.model_info(request.name, request.version, headers)
    if method == "ModelConfig":
        return {"config": model_config(info, plane.settings.max_images)}
    return info.to_metadata()


async def _infer(plane: DataPlane, reads: ReadLimit, _: object, context: Context) -> bytes:
    call = plane.open_call("grpc-v2", _headers(context))
    try:
        reply = await plane.infer(call, _Exchange(plane, reads, call, context))
    except PixrelayError as error:
        await _refuse(context, error, *call.reply_headers())
    if len(reply) > LARGE_TEXT:  # it may have to wait for its reader
        plane.admission.count_unsent(size := len(reply))
        context.add_done_callback(lambda _: plane.admission.count_unsent(-size))  # type: ignore[arg-type]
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
        self.call.ticket.take_slot()  # first, since gRPC does not say how large a message will be
        data = await self._read()
        with self.call.stage("parse"):
            split = grpc_v2.split_request(data)
            heavy = len(split.fields) > LARGE_TEXT or len(data) > LARGE_BINARY
            return await offload_if(heavy, grpc_v2.decode_request, split)

    async def decode(self, request: Request, info: ModelInfo) -> Request:
        return request.with_private_headers(self.call.headers).with_named_answers(info)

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
        self.call.ticket.hold(len(data))
        return data


class _Health(health_pb2_grpc.HealthServicer):  # type: ignore[misc]
    def __init__(self, plane: DataPlane) -> None:
        self._checks: dict[str, Callable[[], bool]] = {
            "": plane.ready,
            grpc_v2.SERVICE.full_name: plane.ready,
            "liveness": plane.registry.live,
        }
        self._plane = plane

    def _status(self, name: str) -> Any:
        status = "SERVICE_UNKNOWN"
        if check := self._checks.get(name):
            status = "SERVING" if check() else "NOT_SERVING"
        return health_pb2.HealthCheckResponse(status=status)

    async def Check(self, request: Any, context: Context) -> Any:
        if request.service not in self._checks:
            await context.abort(grpc.StatusCode.NOT_FOUND, "no such service")
        return self._status(request.service)

    async def Watch(self, request: Any, context: Context) -> AsyncIterator[Any]:
        last = None
        while True:
            if (status := self._status(request.service)) != last:
                yield (last := status)
            if self._plane.draining:  # an open stream would hold up the shutdown
                return
            await asyncio.sleep(0.25)
