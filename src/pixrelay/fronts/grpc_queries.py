"""Every gRPC method but inference: probes, metadata, standard health checks and reflection.

Each is registered as client-streaming. That is the same on the wire, but it lets us read the
message ourselves, and so bound it. Most of these methods need no key.
"""

import asyncio
from collections.abc import AsyncIterator, Callable
from functools import partial
from typing import Any

import grpc
from google.protobuf import descriptor_pb2
from grpc_health.v1 import health_pb2
from grpc_reflection.v1alpha import reflection, reflection_pb2

from pixrelay.errors import BadInputError, LimitError, NotFoundError, OverloadedError, PixrelayError
from pixrelay.fronts.grpc_call import Context, headers_of, refuse
from pixrelay.fronts.grpc_read_limit import ReadLimit
from pixrelay.protocol import grpc_v2
from pixrelay.protocol import inference_pb2 as pb
from pixrelay.protocol.headers import Headers
from pixrelay.protocol.metadata import model_config
from pixrelay.protocol.repository import Action, check_parameters
from pixrelay.serving.data_plane import DataPlane

_HEALTH = "grpc.health.v1.Health"
_PROBES = ("ServerLive", "ServerReady", "ModelReady")
_EMPTY = ("ServerLive", "ServerReady", "ServerMetadata")  # their messages have no field
_LARGEST_MESSAGE = 64 << 10
_MOST_OPEN = 256  # streams; each may buffer a flow-control window of unread bytes


class Queries:
    def __init__(self, plane: DataPlane) -> None:
        self._plane = plane
        self._reads = ReadLimit(plane, for_queries=True)
        self._open_streams = 0
        self._checks: dict[str, Callable[[], bool]] = {
            "": plane.ready,
            grpc_v2.SERVICE.full_name: plane.ready,
            "liveness": plane.live,
        }
        pool, health = pb.DESCRIPTOR.pool, descriptor_pb2.FileDescriptorProto()
        health_pb2.DESCRIPTOR.CopyToProto(health)
        pool.Add(health)
        names = (grpc_v2.SERVICE.full_name, _HEALTH)
        self._reflection = reflection.aio.ReflectionServicer(names, pool)

    def handlers(self) -> dict[str, dict[str, Any]]:
        """By service and method."""

        def unary(answer: Callable[..., Any], *args: str) -> Any:
            return grpc.stream_unary_rpc_method_handler(partial(_once, partial(answer, *args)))

        def stream(answers: Callable[..., Any]) -> Any:
            return grpc.stream_stream_rpc_method_handler(partial(self._streamed, answers))

        return {
            grpc_v2.SERVICE.full_name: {
                method.name: unary(self._query, method.name) for method in grpc_v2.SERVICE.methods
            },
            _HEALTH: {"Check": unary(self._check), "Watch": stream(self._watch)},
            reflection.SERVICE_NAME: {"ServerReflectionInfo": stream(self._reflect)},
        }

    async def _streamed(self, answers: Callable[..., Any], _: object, context: Context) -> None:
        self._open_streams += 1
        try:
            if self._open_streams > _MOST_OPEN:
                raise OverloadedError(f"{_MOST_OPEN} streams are open, which is the fixed limit")
            async for answer in answers(context):
                await context.write(answer.SerializeToString())
        except PixrelayError as error:
            await refuse(context, error)
        finally:
            self._open_streams -= 1

    async def _next(self, kind: Any, context: Context) -> Any:
        """The next message, or None once the caller has sent its last."""
        data = await self._reads.read(context.read)
        if not isinstance(data, bytes):
            return None
        if len(data) > _LARGEST_MESSAGE:
            del data  # the error keeps this frame until the next collection
            raise LimitError(f"this method has a fixed limit of {_LARGEST_MESSAGE} bytes")
        return grpc_v2.parse(kind, data)

    async def _request(self, kind: Any, context: Context) -> Any:
        if (request := await self._next(kind, context)) is None:
            raise BadInputError("the call ended without a request")
        return request

    async def _query(self, method: str, context: Context) -> Any:
        headers, request = headers_of(context), None
        if method not in _PROBES:
            self._plane.keys.check(headers)
        if method not in _EMPTY:
            request = await self._request(getattr(pb, f"{method}Request"), context)
        fields = await _fields(self._plane, method, request, headers)
        return getattr(pb, f"{method}Response")(**fields)

    async def _reflect(self, context: Context) -> AsyncIterator[Any]:
        async def requests() -> AsyncIterator[Any]:
            kind = reflection_pb2.ServerReflectionRequest
            while (request := await self._next(kind, context)) is not None:
                yield request

        async for answer in self._reflection.ServerReflectionInfo(requests(), context):
            yield answer

    async def _check(self, context: Context) -> Any:
        request = await self._request(health_pb2.HealthCheckRequest, context)
        if request.service not in self._checks:
            raise NotFoundError("no such service")
        return self._status(request.service)

    async def _watch(self, context: Context) -> AsyncIterator[Any]:
        request, last = await self._request(health_pb2.HealthCheckRequest, context), None
        while True:
            if (status := self._status(request.service)) != last:
                yield (last := status)
            if self._plane.draining:  # an open stream would hold up the shutdown
                return
            await asyncio.sleep(0.25)

    def _status(self, name: str) -> Any:
        status = "SERVICE_UNKNOWN"
        if check := self._checks.get(name):
            status = "SERVING" if check() else "NOT_SERVING"
        return health_pb2.HealthCheckResponse(status=status)


async def _once(answer: Callable[..., Any], _: object, context: Context) -> Any:
    try:
        return (await answer(context)).SerializeToString()
    except PixrelayError as error:
        await refuse(context, error)


async def _fields(plane: DataPlane, method: str, request: Any, headers: Headers) -> dict[str, Any]:
    match method:
        case "ServerLive":
            return {"live": plane.live()}
        case "ServerReady":
            return {"ready": plane.ready()}
        case "ServerMetadata":
            return plane.server_metadata()
        case "RepositoryIndex":
            return {"models": await plane.index(headers, ready_only=request.ready)}
        case "RepositoryModelLoad" | "RepositoryModelUnload":
            check_parameters(request.parameters)
            action: Action = "load" if method == "RepositoryModelLoad" else "unload"
            await plane.registry.control(action, request.model_name, headers)
            return {}
        case "ModelReady":
            return {"ready": await plane.model_ready(request.name, request.version, headers)}
    info = await plane.model_info(request.name, request.version, headers)
    if method == "ModelConfig":
        return {"config": model_config(info, plane.settings.max_images)}
    return info.to_metadata()
