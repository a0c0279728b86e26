"""Sends requests that are ready at the same moment to a pixrelay predictor in one gRPC call.

No timer is used: a group is the requests that one turn of the event loop brought for one model,
with the same credentials. A lone request makes a plain call, and so does each member of a group
that is refused as a whole. So grouping saves work, and never changes a request's outcome.
"""

import asyncio
import secrets
from collections.abc import Coroutine
from contextlib import suppress
from dataclasses import dataclass, field
from time import monotonic

import grpc

from pixrelay import errors
from pixrelay.client.connection import Inference, Target, reading_reply
from pixrelay.client.grpc_connection import GrpcConnection, end_call, metadata_of
from pixrelay.protocol import groups, grpc_v2
from pixrelay.protocol.headers import TIMEOUT
from pixrelay.tensors import Tensors, byte_total
from pixrelay_transformer.forwarding import credentials_in

_MOST_BYTES = 10 << 20  # about 16 FP32 tensors of 224 x 224
_LARGEST_MEMBER = 2 << 20  # beyond this, copying the bytes costs far more than the call
# Seconds without grouping after a group's call fails, since a proxy may fail them all.
_PAUSE = 30.0


@dataclass(slots=True, eq=False)
class _Member:
    sent: Inference | None  # cleared once encoded, so that a group keeps no tensor alive
    deadline: float
    reply: asyncio.Future[bytes | None]  # None: make a plain call
    place: str | None = None  # its index in the group's message, once that is sent


@dataclass(slots=True, eq=False)
class _Group:
    shared: dict[str, str]  # sent as the call's headers, so that a proxy can see them
    members: list[_Member] = field(default_factory=list)
    size: int = 0
    call: "grpc.aio.UnaryStreamCall[list[groups.Part], bytes] | None" = None


class GroupingConnection(GrpcConnection):
    def __init__(self, target: Target) -> None:
        super().__init__(target)
        self._infer: grpc.aio.UnaryStreamMultiCallable[list[groups.Part], bytes]
        self._cancel: grpc.aio.UnaryUnaryMultiCallable[bytes, bytes]
        self._infer = self._channel.unary_stream(f"/{groups.SERVICE}/Infer", _encode_and_drop)
        self._cancel = self._channel.unary_unary(f"/{groups.SERVICE}/Cancel")
        self._forming: dict[object, _Group] = {}
        self._tasks: set[asyncio.Task[None]] = set()
        self._paused_until = 0.0

    async def infer(self, sent: Inference, timeout: float) -> Tensors:
        deadline = (now := monotonic()) + timeout
        size = byte_total(sent.inputs) + sum(map(len, sent.parameters.values()))
        takes_groups = groups.EXTENSION in self.extensions and now > self._paused_until
        if takes_groups and size <= _LARGEST_MEMBER:
            member = _Member(sent, deadline, asyncio.get_running_loop().create_future())
            group = self._join(member, sent, size)
            try:
                reply = await member.reply
            except asyncio.CancelledError:
                self._leave(group, member)
                raise
            finally:
                member.sent = None
            if reply is not None:
                return await self._outputs(reply)
        return await super().infer(sent, deadline - monotonic())

    def _join(self, member: _Member, sent: Inference, size: int) -> _Group:
        credentials = credentials_in(sent.headers)
        group = self._forming.get(key := (sent.model, credentials))
        if (
            not group
            or group.size + size > _MOST_BYTES
            or len(group.members) == groups.MOST_MEMBERS
        ):
            group = self._forming[key] = _Group(dict(credentials))
            asyncio.get_running_loop().call_soon(self._close, key, group)
        group.members.append(member)
        group.size += size
        return group

    def _close(self, key: object, group: _Group) -> None:
        self._forming.pop(key, None)
        if len(group.members) > 1:
            self._start(self._send(group))
        else:
            _release(group)

    def _leave(self, group: _Group, member: _Member) -> None:
        """Cancels a request whose caller has gone. The predictor enforces deadlines by itself."""
        if not (group.call and member.place and member.reply.cancelled()):
            return
        if member.deadline <= monotonic():
            return
        if all(each.reply.done() for each in group.members):
            end_call(group.call)
        else:
            self._start(self._cancel_member(group.shared | {groups.MEMBER: member.place}))

    def _start(self, work: Coroutine[None, None, None]) -> None:
        self._tasks.add(task := asyncio.create_task(work))
        task.add_done_callback(self._tasks.discard)

    async def _cancel_member(self, headers: dict[str, str]) -> None:
        with suppress(errors.PixrelayError), self._translating():
            await self._cancel(b"", timeout=self.METADATA_TIMEOUT, metadata=metadata_of(headers))

    async def _send(self, group: _Group) -> None:
        try:
            await self._exchange(group)
        except (errors.OverloadedError, errors.DeadlineError):
            pass  # these errors don't mean that grouping is unsupported
        except errors.PixrelayError as error:
            waiting = [member.reply for member in group.members if not member.reply.done()]
            if waiting:  # if none is waiting, we ended the call ourselves
                self._paused_until = monotonic() + _PAUSE
            if isinstance(error, errors.UnreachableError):  # the hop decides on a retry
                for reply in waiting:
                    reply.set_exception(errors.UnreachableError(str(error)))
        finally:
            _release(group)

    async def _exchange(self, group: _Group) -> None:
        group.members = [member for member in group.members if not member.reply.done()]
        if not group.members:
            return
        group.shared[groups.GROUP] = secrets.token_hex(16)
        for place, member in enumerate(group.members):
            member.place = str(place)
        waiting = {member.place: member.reply for member in group.members}
        with self._translating():
            group.call = self._infer(
                [_part(member) for member in group.members],
                timeout=max(member.deadline for member in group.members) - monotonic(),
                metadata=metadata_of(group.shared),
            )
            async for message in group.call:
                with reading_reply():
                    for headers, body in groups.decode(message):
                        _settle(waiting.pop(headers.pop(groups.MEMBER)), headers, bytes(body))


def _part(member: _Member) -> groups.Part:
    sent, member.sent = member.sent, None
    assert sent
    own = dict(metadata_of(groups.own_headers(sent.all_headers)))
    own[TIMEOUT] = f"{max(member.deadline - monotonic(), 0):.6f}"
    return own, grpc_v2.request_pieces(sent.model, sent.version, sent.inputs, sent.parameters)


def _encode_and_drop(parts: list[groups.Part]) -> bytes:
    """Frees the tensors, which gRPC would keep, unclaimed, until the last reply."""
    message = groups.encode(parts)
    parts.clear()
    return message


def _settle(reply: asyncio.Future[bytes | None], refusal: dict[str, str], body: bytes) -> None:
    if reply.done():
        return
    if not refusal:
        reply.set_result(body)
    elif error := errors.from_reply_headers(refusal, errors.redact(body.decode())):
        reply.set_exception(error)


def _release(group: _Group) -> None:
    for member in group.members:
        if not member.reply.done():
            member.reply.set_result(None)
