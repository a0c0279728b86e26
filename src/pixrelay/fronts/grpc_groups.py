"""Serves groups of requests: see `protocol/groups.py`.

A group shares only its call. Each member goes through the data plane as a request of its own.
"""

import asyncio
from contextlib import suppress
from time import monotonic
from typing import Any

import grpc

from pixrelay.errors import BadInputError, PixrelayError
from pixrelay.fronts.grpc_call import Context, details_of, headers_of, refuse
from pixrelay.fronts.grpc_exchange import PROTOCOL, GrpcExchange, hold_until_sent
from pixrelay.fronts.grpc_read_limit import ReadLimit
from pixrelay.protocol import groups
from pixrelay.serving.admission import Ticket
from pixrelay.serving.call import Call
from pixrelay.serving.data_plane import DataPlane

_MOST_REPLY_BYTES = 4 << 20  # of several in one message, which any transformer accepts
_PLACES = frozenset(map(str, range(groups.MOST_MEMBERS)))


class Groups:
    def __init__(self, plane: DataPlane, reads: ReadLimit) -> None:
        self._plane = plane
        self._reads = reads
        self._open: dict[str, _Group] = {}

    def handlers(self) -> dict[str, Any]:
        """Both take a stream, which leaves it to us whether and when a message is read."""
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
        self._running: dict[str, asyncio.Task[None]] = {}  # by place
        self._cancelled: set[str] = set()
        self._replies: list[groups.Part] = []
        self._changed = asyncio.Event()
        self._left_behind = 0  # bytes of the message that belong to members that have ended

    async def receive(self, reads: ReadLimit, shared: dict[str, str]) -> None:
        started, admission = monotonic(), self._plane.admission
        admission.admit(self._ticket)  # it counts as one request until its members are known
        message = await reads.read(self._context.read)
        admission.dismiss(self._ticket)
        if not isinstance(message, bytes):
            raise BadInputError("the call ended without a request")
        for index, (own, body) in enumerate(groups.decode(message)):
            if (place := str(index)) not in self._cancelled:
                call = self._plane.open_call(PROTOCOL, own | shared, started)
                member = _Member(self._plane, call, body)
                self._running[place] = asyncio.create_task(self._answer(place, member))

    async def send_replies(self) -> None:
        """Those that are ready together, as a batch's are, share a message."""
        while self._running or self._replies:
            await self._changed.wait()
            self._changed.clear()
            while self._replies:
                await self._context.write(groups.encode(self._next_replies()))

    def cancel(self, place: str) -> None:
        if place in _PLACES:
            self._cancelled.add(place)  # the group's message may still be on its way
        if task := self._running.pop(place, None):
            task.cancel()
            self._changed.set()

    def end(self) -> None:
        while self._running:
            self._running.popitem()[1].cancel()
        self._plane.admission.dismiss(self._ticket)

    async def _answer(self, place: str, member: "_Member") -> None:
        headers = {groups.MEMBER: place}
        try:
            reply = await self._plane.infer(member.call, member)
        except PixrelayError as error:
            reply, headers = details_of(error).encode(), headers | error.reply_headers()
        finally:
            self._running.pop(place, None)
            self._changed.set()
            # The whole message stays in memory for as long as any member uses its own part.
            self._left_behind += member.size
            kept = self._left_behind if self._running else 0
            self._ticket.keep(kept, buffered=kept)
        hold_until_sent(self._plane, self._context, reply)
        self._replies.append((headers, [reply]))

    def _next_replies(self) -> list[groups.Part]:
        """At least one."""
        taken: list[groups.Part] = []
        size = 0
        for part in self._replies:
            size += len(part[1][0])
            if taken and size > _MOST_REPLY_BYTES:
                break
            taken.append(part)
        del self._replies[: len(taken)]
        return taken


class _Member(GrpcExchange):
    def __init__(self, plane: DataPlane, call: Call, body: memoryview) -> None:
        super().__init__(plane, call)
        self.size = len(body)
        self._body = [body]

    async def read(self) -> memoryview:
        return self._body.pop()
