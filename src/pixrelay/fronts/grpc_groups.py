"""Serves groups of requests: see `protocol/groups.py`.

The members of a group share only the call. Each passes the data plane as a separate request.
"""

import asyncio
from contextlib import suppress
from time import monotonic
from typing import Any

import grpc

from pixrelay.errors import BadInputError, PixrelayError
from pixrelay.fronts.grpc_call import Context, details_of, headers_of, refuse
from pixrelay.fronts.grpc_exchange import PROTOCOL, GrpcExchange, hold_unsent
from pixrelay.fronts.grpc_read_limit import ReadLimit
from pixrelay.protocol import groups
from pixrelay.serving.admission import Ticket
from pixrelay.serving.call import Call
from pixrelay.serving.data_plane import DataPlane

_MOST_REPLY_BYTES = 4 << 20  # for replies that share a message; any transformer accepts this much
_PLACES = frozenset(map(str, range(groups.MOST_MEMBERS)))


class Groups:
    def __init__(self, plane: DataPlane, reads: ReadLimit) -> None:
        self._plane = plane
        self._reads = reads
        self._open: dict[str, _Group] = {}

    def handlers(self) -> dict[str, Any]:
        """Both are registered as streaming, so that we decide if and when to read a message."""
        return {
            "Infer": grpc.stream_stream_rpc_method_handler(self._infer),
            "Cancel": grpc.stream_unary_rpc_method_handler(self._cancel),
        }

    async def _infer(self, _: object, context: Context) -> None:
        headers, group = headers_of(context), _Group(self._plane, context)
        self._open[name := headers.get(groups.GROUP, "")] = group
        try:
            self._plane.keys.check(headers)
            await group.receive(self._reads, headers)
            await group.send_replies()
        except PixrelayError as error:
            await refuse(context, error.with_traceback(None))  # its frames hold the message
        finally:
            self._open.pop(name, None)
            group.end()

    async def _cancel(self, _: object, context: Context) -> bytes:
        headers = headers_of(context)
        try:
            self._plane.keys.check(headers)
        except PixrelayError as error:
            await refuse(context, error)
        with suppress(KeyError):  # the group has ended
            self._open[headers[groups.GROUP]].cancel(headers[groups.MEMBER])
        return b""


class _Group:
    def __init__(self, plane: DataPlane, context: Context) -> None:
        self._plane = plane
        self._context = context
        self._ticket = Ticket(plane.admission)
        self._running: dict[str, tuple[asyncio.Task[None], int]] = {}  # task and size, by index
        self._cancelled: set[str] = set()
        self._replies: list[groups.Part] = []
        self._changed = asyncio.Event()
        self._left_behind = 0  # bytes of the message that belong to members that have ended
        self._unsent = 0  # bytes of the replies that wait

    async def receive(self, reads: ReadLimit, shared: dict[str, str]) -> None:
        started, admission = monotonic(), self._plane.admission
        admission.admit(self._ticket)  # it counts as one request until its members are known
        message = await reads.read(self._context.read)
        admission.dismiss(self._ticket)
        if not isinstance(message, bytes):
            raise BadInputError("the call ended without a request")
        for index, (own, body) in enumerate(groups.decode(message)):
            if (place := str(index)) in self._cancelled:
                self._left_behind += len(body)
                continue
            # A proxy may have given the call an id and a trace, which must not replace a member's.
            call = self._plane.open_call(PROTOCOL, shared | groups.own_headers(own), started)
            answering = self._answer(place, _Member(self._plane, call, body))
            self._running[place] = asyncio.create_task(answering), len(body)

    async def send_replies(self) -> None:
        """Replies that are ready together, as a batch's are, share one message."""
        while self._running or self._replies:
            await self._changed.wait()
            self._changed.clear()
            while self._replies:
                await self._write(groups.encode(self._next_replies()))

    def cancel(self, place: str) -> None:
        if place in _PLACES:
            self._cancelled.add(place)  # the group's message may still be on its way
        if place in self._running:
            self._running[place][0].cancel()
            self._finish(place, None)

    def end(self) -> None:
        for task, _ in self._running.values():
            task.cancel()
        self._running.clear()
        self._plane.admission.dismiss(self._ticket)

    async def _answer(self, place: str, member: "_Member") -> None:
        headers, reply = {groups.MEMBER: place}, None
        try:
            reply = await self._plane.infer(member.call, member)
        except PixrelayError as error:
            reply, headers = details_of(error).encode(), headers | error.reply_headers()
        finally:
            if place in self._running:  # otherwise it was cancelled
                self._finish(place, None if reply is None else (headers, [reply]))

    def _finish(self, place: str, reply: groups.Part | None) -> None:
        self._left_behind += self._running.pop(place)[1]
        if reply:
            self._replies.append(reply)
            self._unsent += len(reply[1][0])
        self._claim()
        self._changed.set()

    def _claim(self) -> None:
        # The whole message stays in memory for as long as any member uses its own part.
        size = self._unsent + (self._left_behind if self._running else 0)
        self._ticket.reset_to(size, buffered=size)

    async def _write(self, message: bytes) -> None:
        release = hold_unsent(self._plane, self._context, message)
        try:
            await self._context.write(message)
        finally:
            release()

    def _next_replies(self) -> list[groups.Part]:
        """Takes as many replies as fit in a message, and at least one."""
        taken: list[groups.Part] = []
        size = 0
        for part in self._replies:
            if taken and size + len(part[1][0]) > _MOST_REPLY_BYTES:
                break
            taken.append(part)
            size += len(part[1][0])
        del self._replies[: len(taken)]
        self._unsent -= size
        self._claim()
        return taken


class _Member(GrpcExchange):
    def __init__(self, plane: DataPlane, call: Call, body: memoryview) -> None:
        super().__init__(plane, call)
        self._body = [body]

    async def read(self) -> memoryview:
        return self._body.pop()
