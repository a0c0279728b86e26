"""The files of the places that a command is given: files, folders and buckets."""

import errno
import hashlib
import os
import stat
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from pixrelay.cli.records import Record
from pixrelay.process.optional import require
from pixrelay.stores import PATIENCE, StoreError, retried
from pixrelay.stores.places import is_url
from pixrelay.stores.recordings import is_sidecar

if TYPE_CHECKING:
    from pixrelay.stores.remote import Bucket

_BROKEN_LINK = errno.ENOENT, errno.ENOTDIR, errno.ELOOP


class Stored(NamedTuple):
    """A file in a bucket."""

    path: str  # its URL
    bucket: "Bucket"
    key: str
    size: int


File = str | Stored | Record  # A file that can't be sent is a Record with its error.


class Shard(NamedTuple):
    """A file's path alone decides its shard, so adding or removing files moves no other."""

    number: int = 0
    of: int = 1

    def has(self, file: File) -> bool:
        if isinstance(file, Record) and not file.is_final:
            return True  # A folder that can't be listed may hold files of every shard.
        return self.of == 1 or int.from_bytes(identity_of(path_of(file))) % self.of == self.number


class Walk:
    """Without `is_sorted`, not even one folder's listing is kept in memory."""

    def __init__(self, places: Iterable[str], *, is_sorted: bool = True) -> None:
        self._places, self._is_sorted = places, is_sorted
        self.hidden = 0

    def __iter__(self) -> Iterator[File]:
        self.hidden = 0
        for place in self._places:
            if is_url(place):
                yield from _in_bucket(place)
            else:
                yield from self._folder(place, ()) if Path(place).is_dir() else [place]

    def _folder(self, folder: str, above: tuple[Path, ...]) -> Iterator[File]:
        if (real := Path(folder).resolve()) in above:  # a link to a folder that is being read
            return
        try:
            with os.scandir(folder) as listing:
                names = (entry.name for entry in listing)
                for name in sorted(names) if self._is_sorted else names:
                    if name.startswith("."):
                        self.hidden += 1
                    elif not is_sidecar(name):
                        yield from self._file_or_folder(Path(folder, name), (*above, real))
        except OSError as error:
            yield Record(folder, error=error.strerror, is_final=False)

    def _file_or_folder(self, path: Path, above: tuple[Path, ...]) -> Iterable[File]:
        mode = 0
        try:
            mode = path.stat().st_mode
        except OSError as error:
            if error.errno not in _BROKEN_LINK:  # It may be a folder, on a mount that is down.
                return [Record(str(path), error=error.strerror, is_final=False)]
        if stat.S_ISDIR(mode):
            return self._folder(str(path), above)
        if stat.S_ISREG(mode):
            return [str(path)]
        return [Record(str(path), error="not a file that can be read")]


def _in_bucket(url: str) -> Iterator[File]:
    require("obstore")
    from pixrelay.stores.remote import Bucket

    bucket, is_empty = Bucket(url), True
    for entry in bucket.walk(PATIENCE):
        path, is_empty = f"{bucket.address}/{entry.path}", False
        if entry.fault:
            yield Record(path, error=entry.fault, is_final=False)
        elif not is_sidecar(entry.path):
            yield Stored(path, bucket, entry.path, entry.size)
    if is_empty:
        parent, _, name = bucket.address.rpartition("/")
        if not (bucket.prefix and (file := retried(lambda: Bucket(parent).file(name)))):
            raise StoreError(f"there is no file or folder at {bucket.address}")
        yield Stored(bucket.address, Bucket(parent), name, file.size)


def path_of(file: File) -> str:
    return file if isinstance(file, str) else file.path


def as_utf8(text: str) -> bytes:
    """The bytes of a name that is not UTF-8 become escapes."""
    return text.encode(errors="backslashreplace")


def identity_of(path: str) -> bytes:
    return hashlib.blake2b(as_utf8(path), digest_size=16).digest()
