"""The Open Inference Protocol over gRPC."""

import asyncio
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any
from urllib.parse import quote

import grpc
from google.protobuf.json_format import MessageToDict

from pixrelay import errors
from pixrelay.client.connection import Connection, Inference, Target, reading_reply, unreachable
from pixrelay.process.threads import LARGE_BINARY, offload_if
from pixrelay.protocol import grpc_v2
from pixrelay.protocol import inference_pb2 as pb
from pixrelay.protocol.headers import Headers
from pixrelay.protocol.repository import Action, Index
from pixrelay.tensors import Tensors, byte_total

_PRINTABLE = "".join(map(chr, range(32, 127)))
# How gRPC words a lost connection. The channel's state alone may lag, or have recovered.
_LOST = re.compile(r"Stream removed|Socket closed|Connection reset|GOAWAY|recvmsg|sendmsg")
_TOO_LARGE = re.compile(r"larger than max|metadata size exceeds")  # gRPC's own limits


def _printable(text: str) -> str:
    return text if text.isascii() and text.isprintable() else quote(text, _PRINTABLE)


def metadata_of(headers: Headers) -> tuple[tuple[str, str], ...]:
    return tuple((name, _printable(text)) for name, text in headers.items())


def end_call(call: grpc.aio.Call) -> None:
    """Cancels a call without cancelling the task that awaits it.

    `cancel` cancels that task too, and grpc.aio then leaks a kilobyte. `_cancel` ends the call only
    in gRPC's core, so the task runs on and frees it.
    """
    call._cancel("the caller has gone")  # type: ignore[attr-defined]


async def _reply(call: "grpc.aio.UnaryUnaryCall[bytes, bytes]") -> bytes:
    try:
        await call.code()  # unlike the call itself, this is safe to cancel
    except asyncio.CancelledError:
        end_call(call)
        raise
    return await call


class GrpcConnection(Connection):
    def __init__(self, target: Target) -> None:
        options = [
            ("grpc.max_receive_message_length", target.largest_grpc_reply),
            ("grpc.max_send_message_length", -1),
            ("grpc.default_authority", target.authority),
            # gRPC would back off for up to two minutes from a server that has come back.
            ("grpc.initial_reconnect_backoff_ms", 100),
            ("grpc.max_reconnect_backoff_ms", 100),
            ("grpc.min_reconnect_backoff_ms", int(self.CONNECT_TIMEOUT * 1000)),  # to connect
            ("grpc.use_local_subchannel_pool", 1),
            ("grpc.enable_http_proxy", 0),
        ]
        if target.tls:
            trust = grpc.ssl_channel_credentials(target.ca.read_bytes() if target.ca else None)
            options.append(("grpc.ssl_target_name_override", target.host))
            self._channel = grpc.aio.secure_channel(target.address, trust, options)
        else:
            self._channel = grpc.aio.insecure_channel(target.address, options)
        self._methods: dict[str, grpc.aio.UnaryUnaryMultiCallable[bytes, bytes]] = {
            method.name: self._channel.unary_unary(f"/{grpc_v2.SERVICE.full_name}/{method.name}")
            for method in grpc_v2.SERVICE.methods
        }

    async def ready(self) -> bool:
        try:
            return bool((await self._ask("ServerReady", {})).ready)
        except errors.ModelError as error:  # it speaks gRPC, but not this service
            raise unreachable(error) from None

    async def names(self, headers: Headers) -> list[str] | None:
        with suppress(errors.ModelError, errors.BadInputError):
            try:
                index = await self.index(headers)
            except errors.UnavailableError as error:
                if "is restricted" in str(error):  # Triton may restrict its index
                    return None
                raise
            return list(dict.fromkeys(model["name"] for model in index))
        return None

    async def server_metadata(self, headers: Headers) -> dict[str, Any]:
        return MessageToDict(await self._ask("ServerMetadata", headers))

    async def check_ready(self, model: str, version: str, headers: Headers) -> None:
        if not (await self._ask("ModelReady", headers, name=model, version=version)).ready:
            raise errors.UnavailableError(f"{errors.quoted(model)} is not ready")

    async def index(self, headers: Headers, *, ready_only: bool = False) -> Index:
        reply = await self._ask("RepositoryIndex", headers, ready=ready_only)
        return [{"name": "", **MessageToDict(entry)} for entry in reply.models]

    async def control(self, action: Action, model: str, headers: Headers) -> None:
        method = f"RepositoryModel{action.title()}"
        await self._ask(method, headers, self.LOAD_TIMEOUT, model_name=model)

    async def metadata(self, model: str, version: str, headers: Headers) -> dict[str, Any]:
        with suppress(errors.ModelError):
            reply = await self._ask(
                "ModelMetadata", headers, self.describe_timeout, name=model, version=version
            )
            metadata = MessageToDict(reply, preserving_proto_field_name=True)
            for tensor in (*metadata.get("inputs", ()), *metadata.get("outputs", ())):
                tensor["shape"] = list(map(int, tensor.get("shape", ())))  # int64 comes as text
            return metadata
        # KServe's gRPC server has no distinct status code for an unknown model.
        try:
            await self._ask("ModelReady", headers, name=model)
        except errors.ModelError:
            raise errors.NotFoundError(f"no model named {errors.quoted(model)}") from None
        return {"name": model}

    async def infer(self, sent: Inference, timeout: float) -> Tensors:
        heavy = byte_total(sent.inputs) > LARGE_BINARY
        request = await offload_if(
            heavy, grpc_v2.encode_request, sent.model, sent.version, sent.inputs, sent.parameters
        )
        return await self._outputs(
            await self._call("ModelInfer", request, sent.all_headers, timeout)
        )

    async def _outputs(self, reply: bytes) -> Tensors:
        with reading_reply():
            return await offload_if(len(reply) > LARGE_BINARY, grpc_v2.decode_response, reply)

    async def is_binary(self, headers: Headers) -> bool:
        return True

    async def close(self) -> None:
        await self._channel.close()

    async def _ask(
        self,
        method: str,
        headers: Headers,
        timeout: float = Connection.METADATA_TIMEOUT,
        **fields: str | bool,
    ) -> Any:
        request = getattr(pb, f"{method}Request")(**fields).SerializeToString()
        reply = await self._call(method, request, headers, timeout)
        with reading_reply():
            return grpc_v2.parse(getattr(pb, f"{method}Response"), reply)

    async def _call(self, method: str, request: bytes, headers: Headers, timeout: float) -> bytes:
        metadata = metadata_of(headers)
        with self._translating():
            return await _reply(self._methods[method](request, timeout=timeout, metadata=metadata))

    @contextmanager
    def _translating(self) -> Iterator[None]:
        """Raises gRPC's failures as PixrelayErrors."""
        try:
            yield
        except grpc.aio.AioRpcError as error:
            raise self._translated(error) from None
        except (asyncio.CancelledError, grpc.aio.UsageError):
            task = asyncio.current_task()
            if task and task.cancelling():
                raise
            raise unreachable("it was closed") from None  # the call was cancelled, and we were not

    def _translated(self, error: grpc.aio.AioRpcError) -> errors.PixrelayError:
        code, details = error.code().name, error.details() or ""
        trailers = {k: v for k, v in error.trailing_metadata() or () if isinstance(v, str)}
        if named := errors.from_reply_headers(trailers, errors.redact(details)):
            return named
        # gRPC uses the same codes for its own failures as a third-party server does for refusals.
        connected = self._channel.get_state() == grpc.ChannelConnectivity.READY
        lost = not connected or _LOST.search(details)
        if code == "CANCELLED" or (code == "UNAVAILABLE" and lost):
            return unreachable(details)
        if code == "RESOURCE_EXHAUSTED" and _TOO_LARGE.search(details):
            ours = " (the predictor's reply; --memory-limit)" if "CLIENT:" in details else ""
            return errors.LimitError(errors.redact(details) + ours)
        return errors.from_grpc_code(code, errors.redact(details) or code)
