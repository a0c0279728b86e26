"""A budget of bytes that requests share.

A large claim must leave a reserve free, while a small claim need only leave a few times its own
size. So large requests can't starve ordinary ones. Everything here runs on the event loop.
"""

import math

from pixrelay.errors import NoRoomError
from pixrelay.settings import MIB

_RESERVED_SHARE = 0.1
_LEFT_FREE = 4  # a small claim must leave this many times its size free


class Budget:
    def __init__(self, size: float, flag: str, *, has_reserve: bool = True) -> None:
        self.flag = flag
        self.held = 0
        self._has_reserve = has_reserve
        self.resize(size)

    def resize(self, size: float) -> None:
        self.size = size
        self.reserve = size * _RESERVED_SHARE if self._has_reserve and size < math.inf else 0
        # A claim this large still fits while small ones come and go.
        self.largest = size - 2 * self.reserve

    def check_size(self, claim: float) -> None:
        """Raises LimitError if a claim could never fit. This class caps it at `largest` instead."""

    def measure_free(self, growth: float) -> float:
        return self.size - self.held


class Claim:
    """One holder's part of a budget. Its first `prepaid` bytes are covered by another claim."""

    __slots__ = ("_budget", "_prepaid", "counted", "size")

    def __init__(self, budget: Budget, prepaid: int = 0) -> None:
        self._budget = budget
        self._prepaid = prepaid
        self.size = 0
        self.counted = 0

    def beside(self) -> "Claim":
        """A new claim, which may use what this one leaves of its prepaid bytes."""
        return Claim(self._budget, max(0, self._prepaid - self.size))

    def grow(self, more: int) -> None:
        budget, size = self._budget, self.size + more - self._prepaid
        if more and budget.size < math.inf:
            budget.check_size(size)
            growth = min(size, int(budget.largest)) - self.counted
            to_leave = min(budget.reserve, _LEFT_FREE * size)
            if growth > 0 and growth + to_leave > (free := budget.measure_free(growth)):
                other = budget.size - budget.held - free
                beside = f", and other use takes {in_mib(other)}" if other >= MIB else ""
                raise NoRoomError(
                    f"no room for {in_mib(size)} while requests in progress hold "
                    f"{in_mib(budget.held)} of {in_mib(budget.size)}{beside} ({budget.flag}); "
                    "retry soon"
                )
        self.set(self.size + more)

    def set(self, size: int) -> None:
        """Sets the size with no check. Use it to shrink, or for memory that is already in use."""
        budget = self._budget
        counted = int(min(max(0, size - self._prepaid), budget.largest))
        if counted != self.counted:  # often it is the same, and an Account's `held` is a property
            budget.held += counted - self.counted
        self.size, self.counted = size, counted

    def __enter__(self) -> "Claim":
        return self

    def __exit__(self, *_: object) -> None:
        self.set(0)


def in_mib(size: float) -> str:
    return f"{size / MIB:,.1f} MiB"
