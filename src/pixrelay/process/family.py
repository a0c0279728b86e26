"""What the processes of one command tell each other, through shared memory."""

import ctypes
import os
from collections.abc import Sequence
from multiprocessing.sharedctypes import RawArray


class Member(ctypes.Structure):
    _fields_ = (
        ("pid", ctypes.c_int),
        ("resting_bytes", ctypes.c_int64),  # its memory when it serves no request
        ("has_hung", ctypes.c_bool),
    )


me = Member()
everyone: Sequence[Member] = [me]
workers: Sequence[Member] = [me]  # of the same service


def shared_members(count: int) -> list[Member]:
    """Call it before forking."""
    return list(RawArray(Member, count))


def join(member: Member, service: Sequence[Member], command: Sequence[Member]) -> None:
    global me, workers, everyone
    me, workers, everyone = member, service, command
    me.pid = os.getpid()
