"""A bound on the memory that threads hold at once."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager


class Budget:
    """Later claims wait behind an earlier one. A claim above the whole budget runs alone."""

    def __init__(self, total: int) -> None:
        self._total = total
        self._held = 0
        self._released = threading.Condition()
        # Held while waiting, so that a stream of small claims can't starve a large one.
        self._first_in_line = threading.Lock()

    @contextmanager
    def hold(self, amount: int) -> Iterator[None]:
        amount = min(amount, self._total)
        with self._first_in_line, self._released:
            self._released.wait_for(lambda: self._held + amount <= self._total)
            self._held += amount
        try:
            yield
        finally:
            with self._released:
                self._held -= amount
                self._released.notify()
