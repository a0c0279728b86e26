"""Writes batches of photos to a folder or a bucket: first the photos, and then their answers.

No file is ever replaced or deleted, and none can be seen before it is whole.
"""

import asyncio
import fcntl
import math
import os
import re
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from time import monotonic
from typing import TYPE_CHECKING, Any, NamedTuple

import orjson

from pixrelay.errors import StartupError
from pixrelay.process.threads import in_daemon_thread
from pixrelay.serving.budget import in_mib
from pixrelay.serving.recording.samples import File, Photo, files_of_answers
from pixrelay.stores import StoreError, StoreFullError, StoreUnavailableError
from pixrelay.stores.folder import Folder
from pixrelay.stores.places import is_url, open_store
from pixrelay.stores.recordings import EVERY_FILE, FORMAT_VERSION, MARKER

if TYPE_CHECKING:
    from pixrelay.stores.remote import Bucket

_MISTYPED_URL = re.compile(r"(?i)(?!file://)(s3|gs|az|as|https?|file)(:|//)")
_BLOCK = 4096  # the least that a file takes on a disk
_MARKER_BYTES = 128  # it is padded, so that it can be rewritten in place, even on a full disk
_COUNT_EVERY = 5.0  # seconds between two counts of a full folder, at least
_UPLOADS_AT_ONCE = 32  # one at a time, each costs SeaweedFS nearly twice the CPU
_UPLOAD_TIMEOUT = 60
_PHOTO_ATTEMPTS = 5  # over about 4 s
_ANSWERS_ATTEMPTS = 120  # over about 8 minutes, because their photos are there already
_LONGEST_PAUSE = 4


class Outcome(NamedTuple):
    written: int  # photos, each with its answer
    error: StoreError | None  # why the others were not


class Writer(ABC):
    address: str
    deadline = math.inf  # no photo is begun after this, so that those written get their answers

    @abstractmethod
    def check(self) -> None:
        """Blocks, and writes the marker. Raises StoreError if it can't."""

    @abstractmethod
    def has(self, path: str) -> bool:
        """Blocks. False if it can't tell, as when the credentials allow writing alone."""

    @abstractmethod
    async def write(self, photos: list[Photo]) -> Outcome: ...

    def _check_deadline(self) -> None:
        if monotonic() > self.deadline:
            raise StoreError(f"{self.address} is too slow, and the service is stopping")


def writer_for(place: str, limit: int) -> Writer:
    if is_url(place):
        bucket: Any = open_store(place)
        return BucketWriter(bucket)
    if _MISTYPED_URL.match(place):  # it would become a local folder named "s3:"
        raise StartupError("expected a folder, or a URL such as s3://BUCKET/PATH")
    return FolderWriter(Folder(Path(place.removeprefix("file://")), is_private=True), limit)


class FolderWriter(Writer):
    """The marker holds the folder's size. All processes lock it for as long as they write."""

    def __init__(self, folder: Folder, limit: int) -> None:
        self.address = folder.address
        self._folder, self._limit = folder, limit
        self._root = Path(folder.address)
        self._next_count = 0.0  # until the first count

    def check(self) -> None:
        with self._locked_marker() as marker:
            self._state_size(marker, self._size(marker))

    def has(self, path: str) -> bool:
        with suppress(OSError):
            return (self._root / path).is_file()
        return False

    async def write(self, photos: list[Photo]) -> Outcome:
        return await in_daemon_thread(self._write, photos)

    def _write(self, photos: list[Photo]) -> Outcome:
        written, error = 0, None
        try:
            with self._locked_marker() as marker:
                fitting, error = self._take_room(marker, photos)
                stored = []
                try:
                    for photo in fitting:
                        self._check_deadline()
                        self._folder.create(photo.file.path, photo.file.content)
                        stored.append(photo)
                finally:
                    for file, listed in files_of_answers(stored):
                        self._folder.create(file.path, file.content)
                        written += listed
        except StoreError as failure:
            error = _without_frames(failure)
        return Outcome(written, error)

    def _take_room(self, marker: int, photos: list[Photo]) -> tuple[list[Photo], StoreError | None]:
        """The photos that fit, with their answers, and why the others don't."""
        size = self._size(marker, wanted=sum(_most_taken(photo) for photo in photos))
        disk = os.fstatvfs(marker)
        free = disk.f_bavail * disk.f_frsize if disk.f_blocks else math.inf  # FUSE may not say
        room, fitting, taken, folders = min(self._limit - size, free), [], 0, set[str]()
        for photo in photos:
            folder = photo.file.path.rpartition("/")[0]
            more = _most_taken(photo, is_first_in_folder=folder not in folders)
            if taken + more <= room:
                taken += more
                fitting.append(photo)
                folders.add(folder)
        self._state_size(marker, size + taken)
        if len(fitting) == len(photos):
            return fitting, None
        cause = f"it holds {in_mib(size + taken)} (--record-limit)"
        cause = "its disk has no room" if room == free else cause
        return fitting, StoreFullError(f"{self.address} is full: {cause}")

    def _size(self, marker: int, wanted: int = 0) -> int:
        """The files are counted at start, and when there seems no room, since some may be gone."""
        stated: Any = _read_marker(os.pread(marker, _BLOCK, 0), self.address).get("bytes")
        is_known = isinstance(stated, int) and self._next_count > 0
        if is_known and (stated + wanted <= self._limit or monotonic() < self._next_count):
            return int(stated)
        started, size = monotonic(), 0
        for file in self._root.glob(EVERY_FILE):
            with suppress(FileNotFoundError):
                size += _in_blocks(file.lstat().st_size)
        self._next_count = monotonic() + max(_COUNT_EVERY, 100 * (monotonic() - started))
        return size

    def _state_size(self, marker: int, size: int) -> None:
        text = orjson.dumps({"format_version": FORMAT_VERSION, "bytes": size})
        os.pwrite(marker, text.ljust(_MARKER_BYTES - 1) + b"\n", 0)

    @contextmanager
    def _locked_marker(self) -> Iterator[int]:
        with self._folder.as_store_error("write"):
            self._folder.make_folder(self._root)
            marker = os.open(self._root / MARKER, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600)
            try:
                fcntl.flock(marker, fcntl.LOCK_EX)
                yield marker
            finally:
                os.close(marker)


def _in_blocks(size: int) -> int:
    return math.ceil(size / _BLOCK) * _BLOCK


def _most_taken(photo: Photo, *, is_first_in_folder: bool = True) -> int:
    """The first may need two new folders, and the last block of the file of answers."""
    return _in_blocks(len(photo.file.content)) + len(photo.line) + 3 * _BLOCK * is_first_in_folder


class BucketWriter(Writer):
    def __init__(self, bucket: "Bucket") -> None:
        self.address = bucket.address
        self._bucket = bucket
        self._is_marked = False

    def check(self) -> None:
        if not self._bucket.create(MARKER, orjson.dumps({"format_version": FORMAT_VERSION})):
            found = b""
            with suppress(StoreError):  # the credentials may allow writing alone
                found = self._bucket.get(MARKER)
            _read_marker(found, self.address)
        self._is_marked = True

    def has(self, path: str) -> bool:
        with suppress(StoreError):
            return self._bucket.file(path) is not None
        return False

    async def write(self, photos: list[Photo]) -> Outcome:
        waiting, stored, written = iter(photos), [], 0
        errors: list[StoreError] = []

        async def upload() -> None:
            try:
                while not errors and (photo := next(waiting, None)):
                    self._check_deadline()
                    await self._put(photo.file, _PHOTO_ATTEMPTS)
                    stored.append(photo)
            except StoreError as error:
                errors.append(_without_frames(error))

        await asyncio.gather(*(upload() for _ in photos[:_UPLOADS_AT_ONCE]))
        try:
            for file, listed in files_of_answers(stored):
                await self._put(file, _ANSWERS_ATTEMPTS)
                written += listed
            if written and not self._is_marked:  # the store was down at start
                await in_daemon_thread(self.check)
        except StoreError as error:
            errors.append(_without_frames(error))
        return Outcome(written, errors[0] if errors else None)

    async def _put(self, file: File, attempts: int) -> None:
        for attempt in range(1, attempts):
            with suppress(StoreUnavailableError):
                return await self._bucket.put_async(*file, timeout=_UPLOAD_TIMEOUT)
            await asyncio.sleep(min(2**attempt / 8, _LONGEST_PAUSE))
        return await self._bucket.put_async(*file, timeout=_UPLOAD_TIMEOUT)


def _without_frames(error: StoreError) -> StoreError:
    """A traceback's frames would keep the batch's photos until the next garbage collection."""
    return type(error)(str(error))


def _read_marker(text: bytes, address: str) -> dict[str, Any]:
    """Refuses a recording of another format, and someone else's file of the same name."""
    found = None
    with suppress(ValueError):
        found = orjson.loads(text) if text else {"format_version": FORMAT_VERSION}
    if not isinstance(found, dict) or found.get("format_version") != FORMAT_VERSION:
        raise StoreError(
            f"{address}/{MARKER} doesn't state format version {FORMAT_VERSION}; give another place"
        )
    return found
