"""The gRPC front: the inference service, standard health checks, and reflection."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable
from dataclasses import dataclass
from typing import Any, NoReturn

import grpc
from google.protobuf import descriptor_pb2
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from pixrelay.errors import BadInputError, LimitError, PixrelayError, StartupError
from pixrelay.fronts.grpc_read_limit import ReadLimit
from pixrelay.model.info import ModelInfo
from pixrelay.process.ports import address
from pixrelay.process.shielding import shielded
from pixrelay.process.threads import LARGE_BINARY, LARGE_TEXT, offload_if
from pixrelay.protocol import grpc_v2
from pixrelay.protocol import inference_pb2 as pb
from pixrelay.protocol.headers import Headers
from pixrelay.protocol.metadata import SERVER_METADATA, model_config
from pixrelay.protocol.outputs import is_slow_to_encode, requested_outputs, v2_head
from pixrelay.protocol.request import Reply, Request
from pixrelay.serving.admission import MAX_HEADER_BYTES, body_too_large
from pixrelay.serving.call import Call
from pixrelay.serving.data_plane import DataPlane

Context = grpc.aio.ServicerContext[Any, Any]
Method = Callable[[Any, Headers], Awaitable[dict[str, Any]]]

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
    server.add_generic_rpc_handlers([_Inference(plane).handlers()])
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


class _Inference:
    def __init__(self, plane: DataPlane) -> None:
        self._plane = plane
        self._reads = ReadLimit()

    def handlers(self) -> grpc.GenericRpcHandler:
        methods: dict[str, Method] = {
            "ServerLive": self._live,
            "ServerReady": self._ready,
            "ModelReady": self._model_ready,
            "ServerMetadata": self._metadata,
            "ModelMetadata": self._model_metadata,
            "ModelConfig": self._model_config,
            "RepositoryIndex": self._index,
        }
        handlers = {name: self._unary(name, method) for name, method in methods.items()}
        # The same on the wire as a unary call, but it can be refused before its message is read.
        handlers["ModelInfer"] = grpc.stream_unary_rpc_method_handler(self._infer)
        return grpc.method_handlers_generic_handler(grpc_v2.SERVICE.full_name, handlers)

    def _unary(self, name: str, method: Method) -> "grpc.RpcMethodHandler[Any, Any]":
        request_type, response_type = getattr(pb, f"{name}Request"), getattr(pb, f"{name}Response")

        async def handle(data: bytes, context: Context) -> Any:
            headers = _headers(context)
            try:
                if name not in _PROBES:
                    self._plane.admission.authenticate(headers)
                fields = await method(grpc_v2.parse(request_type, data), headers)
            except PixrelayError as error:
                await _refuse(context, error)
            return response_type(**fields).SerializeToString()

        return grpc.unary_unary_rpc_method_handler(handle)

    async def _live(self, request: Any, headers: Headers) -> dict[str, Any]:
        return {"live": self._plane.registry.live()}

    async def _ready(self, request: Any, headers: Headers) -> dict[str, Any]:
        return {"ready": self._plane.ready()}

    async def _model_ready(self, request: Any, headers: Headers) -> dict[str, Any]:
        return {"ready": await self._plane.model_ready(request.name, request.version, headers)}

    async def _metadata(self, request: Any, headers: Headers) -> dict[str, Any]:
        return SERVER_METADATA

    async def _model_metadata(self, request: Any, headers: Headers) -> dict[str, Any]:
        return (await self._plane.model_info(request.name, request.version, headers)).to_metadata()

    async def _model_config(self, request: Any, headers: Headers) -> dict[str, Any]:
        info = await self._plane.model_info(request.name, request.version, headers)
        return {"config": model_config(info, self._plane.settings.max_images)}

    async def _index(self, request: Any, headers: Headers) -> dict[str, Any]:
        return {"models": await self._plane.index(headers, ready_only=request.ready)}

    async def _infer(self, _: object, context: Context) -> bytes:
        call = self._plane.open_call("grpc-v2", _headers(context))
        try:
            reply = await self._plane.infer(
                call, _Exchange(self._plane, self._reads, call, context)
            )
        except PixrelayError as error:
            await _refuse(context, error, *call.reply_headers())
        context.set_trailing_metadata(call.reply_headers())
        if len(reply) > LARGE_TEXT:  # it may have to wait for its reader
            admission, size = self._plane.admission, len(reply)
            admission.count_bytes(size)
            context.add_done_callback(lambda _: admission.count_bytes(-size))  # type: ignore[arg-type]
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
        return request.with_private_headers(self.call.headers)

    async def encode(self, request: Request, reply: Reply) -> bytes:
        head = v2_head(request, reply, self.call.version, self.call.id)
        return await offload_if(
            is_slow_to_encode(request, reply),
            lambda: grpc_v2.encode_response(head, requested_outputs(request, reply), request),
        )

    async def _read(self) -> bytes:
        settings = self.plane.settings
        try:
            async with self.reads.place(), asyncio.timeout(settings.read_timeout):
                data = await shielded(self.context.read())
        except TimeoutError:
            raise LimitError(
                f"the message took over {settings.read_timeout:g} s to arrive (--read-timeout)"
            ) from None
        if not isinstance(data, bytes):
            raise BadInputError("the call ended without a request")
        if len(data) > settings.max_body_bytes:
            raise body_too_large(settings.max_body_bytes)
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
        if name not in self._checks:
            return health_pb2.HealthCheckResponse(status="SERVICE_UNKNOWN")
        return health_pb2.HealthCheckResponse(
            status="SERVING" if self._checks[name]() else "NOT_SERVING"
        )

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
