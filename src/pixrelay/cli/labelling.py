"""Sends files to a server, a bounded number at a time, and gives their records in order."""

import asyncio
import errno
import random
import re
import signal
from collections import deque
from collections.abc import Awaitable, Callable, Iterable
from contextlib import nullcontext, suppress
from functools import partial
from itertools import islice
from pathlib import Path
from time import monotonic
from typing import Any, TypeVar

import click

from pixrelay import errors
from pixrelay.cli.records import Record, printable
from pixrelay.cli.sources import File, Stored, path_of
from pixrelay.cli.throttle import Throttle
from pixrelay.client.api import AsyncClient
from pixrelay.client.pin import ModelReplacedError, Pin
from pixrelay.imaging.payload import FORMATS, media_type
from pixrelay.model.info import ModelInfo
from pixrelay.process.threads import in_daemon_thread
from pixrelay.settings import MIB
from pixrelay.stores import NoSuchFileError, StoreError, StoreUnavailableError, retried
from pixrelay.stores.recordings import recorded_name

T = TypeVar("T")
Item = TypeVar("Item")

PHOTO_NAME = re.compile(r"\.(jpe?g|png|webp|avif|hei[cf]|gif|bmp|tiff?)$", re.IGNORECASE)
# These errors end a run, because every other file would get the same one.
SERVER_ERRORS = (
    errors.OverloadedError,
    errors.UnavailableError,
    errors.UnauthenticatedError,
    errors.NotFoundError,
    ModelReplacedError,
)
_OUTAGE = 10.0  # Seconds to wait for an absent server: enough for a pod to be replaced.
_LARGE_FILE = 32 * MIB  # Only one such file is in memory at a time.
_SMALL_OBJECT = MIB // 4  # An object up to this size frees its slot once it is downloaded.
_LASTING = errno.ENOENT, errno.EACCES, errno.EISDIR, errno.ELOOP  # Permanent, unlike EIO or EMFILE.
_SIGNATURE = 256  # bytes that show whether a file is an image
_PAGE = 256  # files that are listed ahead
_WINDOW = 16  # Files in progress for each request in flight, so that a slow one stalls no others.
_RETRIES_AFTER_500 = 2


class Stopped(click.ClickException):
    """Why a run ended early, with the command's exit status."""

    def __init__(self, reason: str, exit_code: int = 1) -> None:
        super().__init__(printable(reason))
        self.exit_code = exit_code  # type: ignore[misc]

    def after(self, done: int, total: int) -> "Stopped":
        return Stopped(f"stopped after {done} of {total}: {self.message}", self.exit_code)


async def run_in_order(
    files: Iterable[Item],
    send: Callable[[Item], Awaitable[T]],
    keep: Callable[[T], Awaitable[None]],
    concurrency: int,
) -> Stopped | None:
    """Sends the files concurrently, and passes their results to `keep` in order.

    An error, Ctrl-C or SIGTERM cancels the requests in flight, and every result that has arrived is
    still kept. The signal handlers last as long as the loop, so a second signal can't spoil a save.
    """
    pending: deque[asyncio.Future[T]] = deque()
    reasons: list[Stopped] = []
    remaining = iter(files)

    def next_page() -> asyncio.Future[list[Item]]:
        """In a thread, since a listing may wait for a bucket."""
        return asyncio.ensure_future(in_daemon_thread(list, islice(remaining, _PAGE)))

    def stop(reason: str, exit_code: int = 1) -> None:
        reasons.append(Stopped(reason, exit_code))
        listing.cancel()
        for task in pending:
            task.cancel()

    async def keep_next() -> None:
        if not pending[0].done():
            await asyncio.wait([pending[0]])
        try:
            if not (task := pending.popleft()).cancelled():
                await keep(task.result())
        except (errors.PixrelayError, errors.StartupError) as error:
            stop(str(error))

    listing = next_page()
    for each in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(each, stop, f"got {each.name}", 128 + each)
    while not reasons:
        await asyncio.wait([listing])
        if not reasons and isinstance(error := listing.exception(), errors.StartupError):
            stop(str(error))
        if reasons or not (page := listing.result()):
            break
        listing = next_page()
        for file in page:
            if reasons:
                break
            pending.append(asyncio.ensure_future(send(file)))
            if len(pending) >= _WINDOW * concurrency:
                # Half of the window is refilled at once, so that downloads come in bursts. With
                # uvloop, that cut the CPU time for an object from 1.3 to 0.9 ms.
                for _ in range(len(pending) // 2):
                    await keep_next()
    while pending:
        await keep_next()
    return reasons[0] if reasons else None


class Labeller:
    """Sends files to a server. One version, with one set of weights, answers them all."""

    def __init__(
        self,
        client: AsyncClient,
        concurrency: int,
        timeout: float,
        *,
        read_ahead: int = 0,
        good_file: bytes | None = None,
    ) -> None:
        """`good_file` is one that the model can answer. With it, a 500 is retried."""
        self._good_file = good_file
        self._pin, self._concurrency, self._timeout = Pin(client), concurrency, timeout
        self._slots = asyncio.Semaphore(concurrency + read_ahead)  # for files in memory
        self._throttle = Throttle(concurrency)
        self._large = asyncio.Lock()
        self._images_only = False
        self._replayed_folder: Path | None = None
        self._last_answer = monotonic()
        self._timeouts_in_a_row = 0

    @property
    def version(self) -> str | None:
        return self._pin.version

    async def connect(self) -> ModelInfo:
        try:
            info = await self._pin.describe()
        except errors.UnreachableError:
            raise  # most likely the wrong URL: waiting would not help
        except errors.UnavailableError:
            info = await self._with_retries(self._pin.describe)
        self._images_only = info.takes_photos and not info.has_custom_io
        return info

    async def pin(self, photo: File) -> ModelInfo:
        """Pins the model, and describes it, before a run that depends on its labels.

        It sends a photo first, since a transformer's cached metadata may be a few seconds old, and
        only a request reveals that.
        """
        await self.record(photo, {})
        self._timeouts_in_a_row = 0
        return await self.pin_current()

    async def pin_current(self) -> ModelInfo:
        """Pins the model that answers now, and describes it."""
        return await self._pin.describe(pin=True)

    async def answer(self, data: bytes, options: dict[str, Any]) -> Any:
        send = partial(self._predict, data, options)
        async with self._throttle:
            return await self._with_retries(partial(self._throttle.watching, send))

    async def record(self, file: File, options: dict[str, Any]) -> Record:
        if isinstance(file, Record):
            return file
        # A server doesn't record a replay again, once it has found the named photo in its own
        # recording. One name stands for a whole folder, to spare it a look-up for each photo.
        path = path_of(file)
        if (name := recorded_name(path)) and (folder := Path(path).parent) != self._replayed_folder:
            self._pin.seen, self._replayed_folder = name, folder
        try:
            answer = await self._read_and_answer(file, options)
        except (*SERVER_ERRORS, StoreUnavailableError):
            raise
        except errors.PixrelayError as error:
            # One slow file may time out. If the files after it do too, the server has frozen.
            self._timeouts_in_a_row += (is_late := isinstance(error, errors.DeadlineError))
            if self._timeouts_in_a_row > self._concurrency:
                raise
            return Record(path, error=str(errors.about_lone_payload(error)), is_final=not is_late)
        except StoreError as error:  # Credentials may have run out.
            return Record(path, error=str(error), is_final=isinstance(error, NoSuchFileError))
        except OSError as error:
            return Record(path, error=error.strerror, is_final=error.errno in _LASTING)
        return Record(path, answer, version=self._pin.version)

    async def _read_and_answer(self, file: str | Stored, options: dict[str, Any]) -> Any:
        async with self._slots, self._large if _is_large(file) else nullcontext():
            if isinstance(file, str):
                return await self.answer(await asyncio.to_thread(self._read, file), options)
            data = await self._download(file)
            if len(data) > _SMALL_OBJECT:
                return await self.answer(data, options)
        return await self.answer(data, options)  # A small object frees its slot early.

    async def _predict(self, data: bytes, options: dict[str, Any]) -> Any:
        """Blames a 500 on the file only if it repeats while a known good file gets answers."""
        for _ in range(0 if self._good_file is None else _RETRIES_AFTER_500):
            try:
                answer = await self._pin.predict(data, options)
            except errors.ModelError:
                await self._check_model_works(options)
            else:
                if len(data) <= _LARGE_FILE:
                    self._good_file = data
                return answer
        return await self._pin.predict(data, options)

    async def _check_model_works(self, options: dict[str, Any]) -> None:
        assert self._good_file is not None
        try:
            with suppress(errors.BadInputError):  # A hook may take no photos.
                await self._pin.predict(self._good_file, options)
        except errors.ModelError as error:
            cause = errors.about_lone_payload(error)
            raise errors.UnavailableError(f"the model fails on good files too: {cause}") from None

    def _read(self, path: str) -> bytes:
        with Path(path).open("rb") as file:
            self._check_kind(start := file.read(_SIGNATURE))
            return start + file.read()

    async def _download(self, file: Stored) -> bytes:
        get = partial(file.bucket.get, file.key)
        if self._images_only and file.size > (_LARGE_FILE if PHOTO_NAME.search(file.key) else MIB):
            self._check_kind(await in_daemon_thread(retried, partial(get, range(_SIGNATURE))))
        try:
            data = await file.bucket.get_async(file.key) if file.size else b""
        except StoreUnavailableError:
            data = await in_daemon_thread(retried, get)
        self._check_kind(data[:_SIGNATURE])
        return data

    def _check_kind(self, start: bytes) -> None:
        """A folder of photos may hold private files too, which must not be uploaded."""
        if self._images_only and not media_type(start):
            fault = "not an image" if start else "the file is empty"
            raise errors.BadInputError(f"{fault}; expected {FORMATS}")

    async def _with_retries(self, send: Callable[[], Awaitable[T]]) -> T:
        """Retries while any request gets answers, and for a while after the last one did."""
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


def _is_large(file: str | Stored) -> bool:
    return (file.size if isinstance(file, Stored) else Path(file).stat().st_size) > _LARGE_FILE
