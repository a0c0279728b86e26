"""Lanes are the worker threads that run batches. The models of a process share them.

A "turn" is a job that a model gives to a lane. A lane starts only when all others are busy, so a
thousand idle models cost no thread. There may be more lanes than cores: the kernel then shares the
cores, and a quick model doesn't wait for a slow one.
"""

import threading
from collections import deque
from collections.abc import Callable
from queue import SimpleQueue

from pixrelay.process.threads import THREAD_PREFIX

Turn = Callable[[], None]
_Inbox = SimpleQueue[Turn | None]


class Lanes:
    def __init__(self, most: int) -> None:
        self._most = most
        self._lock = threading.Lock()
        self._count = 0
        self._idle: list[tuple[threading.Thread, _Inbox]] = []  # the last has the warmest caches
        self.waiting: deque[Turn] = deque()  # while any wait, running turns should end early

    def submit(self, turn: Turn) -> None:
        """`turn` must not raise."""
        with self._lock:
            if self._idle:
                self._idle.pop()[1].put(turn)
            elif self._count < self._most:
                self._start(turn)
            else:
                self.waiting.append(turn)

    def start_all(self, turn: Turn) -> None:
        """Starts every lane of a new pool. Each runs `turn` first."""
        with self._lock:
            for _ in range(self._most):
                self._start(turn)

    def end_idle(self) -> None:
        """Stops the idle lanes, and waits for them to exit. Later turns start new ones."""
        with self._lock:
            idle, self._idle = self._idle, []
            self._count -= len(idle)
        for thread, inbox in idle:
            inbox.put(None)
            thread.join()

    def _start(self, turn: Turn) -> None:
        # As an argument of the thread, the turn would keep its model in memory until the lane
        # exits.
        inbox: _Inbox = SimpleQueue()
        inbox.put(turn)
        threading.Thread(None, self._work, f"{THREAD_PREFIX}lane", (inbox,), daemon=True).start()
        self._count += 1

    def _work(self, inbox: _Inbox) -> None:
        while turn := inbox.get():
            turn()
            del turn
            with self._lock:
                if self.waiting:
                    inbox.put(self.waiting.popleft())
                else:
                    self._idle.append((threading.current_thread(), inbox))
