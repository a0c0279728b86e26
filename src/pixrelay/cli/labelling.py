"""Sends files to a server, a bounded number at a time, and gives their records in order."""

import asyncio
import os
import random
import re
import signal
from collections import deque
from collections.abc import Awaitable, Callable, Iterable, Iterator
from contextlib import nullcontext
from pathlib import Path
from time import monotonic
from typing import Any, TypeVar

import click

from pixrelay import errors
from pixrelay.cli.records import Record, printable
from pixrelay.client.api import AsyncClient, ModelReplacedError, Pin
from pixrelay.imaging.payload import FORMATS, media_type
from pixrelay.model.info import ModelInfo
from pixrelay.settings import MIB

T = TypeVar("T")
File = TypeVar("File")

PHOTO_NAME = re.compile(r"\.(jpe?g|png|webp|avif|hei[cf]|gif|bmp|tiff?)$", re.IGNORECASE)
# These end a run, because every other file would get the same error.
_SERVER_ERRORS = (
    errors.OverloadedError,
    errors.UnavailableError,
    errors.UnauthenticatedError,
    errors.NotFoundError,
    ModelReplacedError,
)
_OUTAGE = 10.0  # Seconds to wait for an absent server: enough for a pod to be replaced.
_LARGE_FILE = 32 * MIB  # Only one such file is in memory at a time.


class Walk:
    """The files under some paths, in sorted order. One that can't be sent comes as its record."""

    def __init__(self, paths: Iterable[str]) -> None:
        self._paths = paths
        self.hidden = 0

    def __iter__(self) -> Iterator[str | Record]:
        self.hidden = 0
        for path in self._paths:
            yield from self._folder(path, ()) if Path(path).is_dir() else [path]

    def _folder(self, folder: str, above: tuple[Path, ...]) -> Iterator[str | Record]:
        try:
            real, names = Path(folder).resolve(), sorted(os.listdir(folder))  # noqa: PTH208
        except OSError as error:
            yield Record(folder, error=error.strerror)
            return
        if real in above:  # a link to a folder that is being read
            return
        for name in names:
            path = str(Path(folder, name))
            # Unlike Path's methods, os.path's never raise.
            if name.startswith("."):
                self.hidden += 1
            elif os.path.isdir(path):  # noqa: PTH112
                yield from self._folder(path, (*above, real))
            elif os.path.isfile(path):  # noqa: PTH113
                yield path
            else:
                yield Record(path, error="not a file that can be read")


class Stopped(click.ClickException):
    """Why a run ended early, with the command's exit status."""

    def __init__(self, reason: str, exit_code: int = 1) -> None:
        super().__init__(printable(reason))
        self.exit_code = exit_code  # type: ignore[misc]

    def after(self, done: int, total: int) -> "Stopped":
        return Stopped(f"stopped after {done} of {total}: {self.message}", self.exit_code)


async def run_in_order(
    files: Iterable[File],
    send: Callable[[File], Awaitable[T]],
    keep: Callable[[T], Awaitable[None]],
    concurrency: int,
) -> Stopped | None:
    """Sends the files concurrently, and passes their results to `keep` in order.

    An error, Ctrl-C or SIGTERM cancels the requests in flight, and every result that has arrived is
    still kept. The signal handlers last as long as the loop, so a second signal can't spoil a save.
    """
    pending: deque[asyncio.Future[T]] = deque()
    reasons: list[Stopped] = []

    def stop(reason: str, exit_code: int = 1) -> None:
        reasons.append(Stopped(reason, exit_code))
        for task in pending:
            task.cancel()

    async def keep_next() -> None:
        await asyncio.wait([pending[0]])
        try:
            if not (task := pending.popleft()).cancelled():
                await keep(task.result())
        except (errors.PixrelayError, errors.StartupError) as error:
            stop(str(error))

    for each in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(each, stop, f"got {each.name}", 128 + each)
    for file in files:
        if reasons:
            break
        pending.append(asyncio.ensure_future(send(file)))
        if len(pending) >= 8 * concurrency:  # Reading ahead keeps one slow file from stalling all.
            await keep_next()
    while pending:
        await keep_next()
    return reasons[0] if reasons else None


class Labeller:
    """Sends files to a server. One version, with one set of weights, answers them all."""

    def __init__(self, client: AsyncClient, concurrency: int, timeout: float) -> None:
        self._pin, self._concurrency, self._timeout = Pin(client), concurrency, timeout
        self._slots = asyncio.Semaphore(concurrency)
        self._large = asyncio.Lock()
        self._images_only = False
        self._last_answer = monotonic()
        self._timeouts_in_a_row = 0

    async def connect(self) -> ModelInfo:
        try:
            info = await self._pin.describe()
        except errors.UnreachableError:
            raise  # most likely the wrong URL: waiting would not help
        except errors.UnavailableError:
            info = await self._with_retries(self._pin.describe)
        self._images_only = bool(info.recipe and not info.hooked)
        return info

    async def pin(self, photo: str) -> ModelInfo:
        """Fixes the model before a run that depends on its labels, and describes it.

        A transformer's metadata may be a few seconds old, which only a request brings to light.
        """
        await self.record(photo, {})
        self._timeouts_in_a_row = 0
        return await self._pin.describe(fix=True)

    async def record(self, path: str | Record, options: dict[str, Any]) -> Record:
        if isinstance(path, Record):
            return path
        try:
            async with self._slots, self._large if _is_large(path) else nullcontext():
                data = await asyncio.to_thread(self._read, path)
                answer = await self._with_retries(lambda: self._pin.predict(data, options))
        except _SERVER_ERRORS:
            raise
        except errors.PixrelayError as error:
            # One slow file may time out. If the files after it do too, the server has frozen.
            self._timeouts_in_a_row += isinstance(error, errors.DeadlineError)
            if self._timeouts_in_a_row > self._concurrency:
                raise
            return Record(path, error=str(errors.about_lone_payload(error)))
        except OSError as error:
            return Record(path, error=error.strerror)
        return Record(path, answer, version=self._pin.version)

    def _read(self, path: str) -> bytes:
        with Path(path).open("rb") as file:
            start = file.read(256)
            # A folder of photos may hold private files too, which must not be uploaded.
            if self._images_only and not media_type(start):
                raise errors.BadInputError(f"not an image; expected {FORMATS}")
            return start + file.read()

    async def _with_retries(self, send: Callable[[], Awaitable[T]]) -> T:
        """Retry for as long as the server answers some request, and a while longer."""
        first_try, pause = monotonic(), 0.05
        while True:
            try:
                result = await send()
            except (errors.OverloadedError, errors.UnavailableError) as error:
                is_full = isinstance(error, errors.OverloadedError)
                patience = self._timeout if is_full else min(self._timeout, _OUTAGE)
                if monotonic() - max(first_try, self._last_answer) > patience:
                    raise
                await asyncio.sleep(pause * random.uniform(1, 1.5))
                pause = min(2 * pause, 1)
            else:
                self._last_answer, self._timeouts_in_a_row = monotonic(), 0
                return result


def _is_large(path: str) -> bool:
    return Path(path).stat().st_size > _LARGE_FILE
