"""Buckets and files on the web, through obstore, which finds each cloud's credentials."""

import asyncio
import os
import re
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from itertools import chain, pairwise
from pathlib import PurePosixPath
from typing import TYPE_CHECKING, Any
from urllib.parse import quote, unquote, urlsplit

from obstore import exceptions
from obstore.store import HTTPStore, from_url

from pixrelay.errors import StartupError, quoted
from pixrelay.settings import MIB
from pixrelay.stores import (
    Backoff,
    Entry,
    NoSuchFileError,
    Place,
    Store,
    StoreError,
    StoreUnavailableError,
    is_hidden,
)
from pixrelay.stores.spellings import locate, without_secrets

if TYPE_CHECKING:
    from obstore import GetOptions, GetResult, ObjectMeta
    from obstore.store import ClientConfig, ObjectStore, RetryConfig

# A large file may take hours, so a download times out only when it stalls.
_CLIENT: "ClientConfig" = {"timeout": timedelta(days=1), "read_timeout": timedelta(seconds=30)}
_RETRIES: "RetryConfig" = {"max_retries": 3}
_SECRET_VARIABLE = re.compile(r"(AWS|AZURE|GOOGLE)_.*(KEY|SECRET|TOKEN).*")
_MAY_BE_EMPTY = ".py", ".yaml", ".pbtxt"
_CHUNK_SIZE = 2 * MIB


class _BadKeyError(StoreError):
    """obstore fails a whole listing for one key with `//`, `..` or a control character."""


class Bucket(Place):
    """The objects under a prefix."""

    def __init__(self, url: str) -> None:
        location = locate(url)
        self.address, self.prefix = url.rstrip("/"), location.prefix
        # The clouds' own endpoints are https, so this counts only for one that the user names.
        client = {**_CLIENT, "allow_http": True, **location.client_options}
        options: Any = {"config": location.config, "client_options": client}
        with _as_store_error(self.address):
            self._store: ObjectStore = from_url(
                f"{location.root}/{quote(self.prefix)}", retry_config=_RETRIES, **options
            )

    def entries(self) -> list[Entry]:
        listed = self.walk()
        return sorted(e for e in listed if e.size or e.fault or e.path.endswith(_MAY_BE_EMPTY))

    def walk(self, patience: float = 0) -> Iterator[Entry]:
        end = Entry("", 0, "")
        for entry, following in pairwise(chain(self._objects(Backoff(patience)), [end])):
            # Some tools mark a folder with an empty object, and obstore drops its final slash.
            may_be_marker = not (entry.size or entry.fault)
            is_marker = may_be_marker and (
                following.path.startswith(f"{entry.path}/") or not PurePosixPath(entry.path).suffix
            )
            if not (is_marker or is_hidden(entry.path)):
                yield entry

    def file(self, name: str) -> Entry | None:
        """Returns None if there is no such object, as for a folder."""
        missing = FileNotFoundError, exceptions.NotFoundError, exceptions.PermissionDeniedError
        with _as_store_error(f"{self.address}/{name}"), suppress(*missing):
            return entry if (entry := _entry(name, self._store.head(name))).size else None
        return None

    def read(self, entry: Entry, start: int = 0) -> Iterator[bytes]:
        with _as_store_error(f"{self.address}/{entry.path}"):
            options: GetOptions = {"range": {"offset": start}} if start else {}
            result = self._store.get(entry.path, options=options)
            if _entry(entry.path, result.meta) != entry:
                raise StoreError(f"{entry.path} changed while it was being read")
            yield from result.stream(_CHUNK_SIZE)

    def get(self, path: str, span: range | None = None) -> bytes:
        with _as_store_error(f"{self.address}/{path}"):
            options: GetOptions = {"range": (span.start, span.stop)} if span else {}
            return bytes(self._store.get(path, options=options).bytes())

    async def get_async(self, path: str) -> bytes:
        with _as_store_error(f"{self.address}/{path}"):
            return bytes(await (await self._store.get_async(path)).bytes_async())

    def create(self, path: str, content: bytes) -> bool:
        taken = exceptions.AlreadyExistsError
        with _as_store_error(f"{self.address}/{path}", "write"), suppress(taken):
            self._store.put(path, content, mode="create", use_multipart=False)
            return True
        return False

    async def put_async(self, path: str, content: bytes, media_type: str, timeout: float) -> None:
        """For a name that is new. Unlike `create`, it has the store check nothing."""
        attributes = {"Content-Type": media_type}
        with _as_store_error(f"{self.address}/{path}", "write"):
            async with asyncio.timeout(timeout):
                await self._store.put_async(
                    path, content, attributes=attributes, use_multipart=False
                )

    def _objects(self, backoff: Backoff, folder: str = "", after: str = "") -> Iterator[Entry]:
        """The objects in and below a folder. A failed listing resumes after its last key."""
        while True:
            try:
                with _as_store_error(self.address):
                    pages = self._store.list(folder or None, offset=after or None, chunk_size=1000)
                    for found in chain.from_iterable(pages):
                        backoff.reset()
                        yield _entry(after := found["path"], found)
                return
            except StoreUnavailableError as error:
                backoff.wait_or_raise(error)
            except _BadKeyError:
                break
        yield from self._around_bad_key(backoff, folder, after)

    def _around_bad_key(self, backoff: Backoff, folder: str, after: str) -> Iterator[Entry]:
        """Lists each subfolder by itself, so that only the one with the key is lost."""
        try:
            with _as_store_error(self.address):
                level = self._store.list_with_delimiter(folder or None)
        except _BadKeyError as error:
            # A key with a doubled slash sorts before "0", and versions and names sort after it.
            # So the rest of the folder can still be listed, which shows whether it is a model.
            rest, fault = f"{folder}/0".lstrip("/"), str(error).partition(": ")[2]
            if after < rest:
                yield Entry(f"{folder}//" if folder else "/", 0, "", fault)
                yield from self._objects(backoff, folder, after=rest)
            elif folder:
                yield Entry(f"{folder}/", 0, "", fault)
            else:
                raise
            return
        yield from (_entry(o["path"], o) for o in level["objects"] if o["path"] > after)
        for inner in level["common_prefixes"]:
            if after.startswith(f"{inner}/"):
                yield from self._objects(backoff, inner, after)
            elif f"{inner}/" > after:
                yield from self._objects(backoff, inner)


class WebFile(Store):
    def __init__(self, url: str) -> None:
        self.address = without_secrets(url)
        self._name = unquote(urlsplit(url).path).rpartition("/")[2]
        if not self._name or is_hidden(self._name):
            raise StartupError(f"{self.address}: an https:// URL must name one file")
        with _as_store_error(self.address):
            self._store = HTTPStore.from_url(url, client_options=_CLIENT, retry_config=_RETRIES)
            reply = self._store.get("")  # a signed URL may allow no HEAD
        self._meta = reply.meta
        self._unread: GetResult | None = reply
        self._query = urlsplit(url).query

    def entries(self) -> list[Entry]:
        entry = _entry(self._name, self._meta)
        return [entry._replace(stamp=entry.stamp + self._query)]  # the query may choose the file

    def read(self, entry: Entry, start: int = 0) -> Iterator[bytes]:
        """Not every web server takes a range, so a second attempt skips what the first one read."""
        with _as_store_error(self.address):
            reply, self._unread = self._unread or self._store.get(""), None
            if reply.meta != self._meta:
                raise StoreError(f"{entry.path} changed while it was being read")
            for chunk in reply.stream(_CHUNK_SIZE):
                if start < len(chunk):
                    yield bytes(chunk)[start:]
                start = max(0, start - len(chunk))


def _entry(path: str, found: "ObjectMeta") -> Entry:
    seconds = int(found["last_modified"].timestamp())
    # Azure quotes an ETag in a reply but not in a listing. With no ETag or time, the stamp is
    # random, so that no cached copy is reused.
    stamp = (found["e_tag"] or "").strip('"') or str(seconds or uuid.uuid4())
    return Entry(path, found["size"], stamp)


@contextmanager
def _as_store_error(address: str, verb: str = "read") -> Iterator[None]:
    try:
        yield
    except (exceptions.BaseError, OSError, ValueError) as error:
        cause = _cause(str(error) or "it timed out")
        raise _kind_of(error)(f"can't {verb} {address}: {cause}") from None
    except BaseException as error:
        if type(error).__name__ != "PanicException":  # the class can't be imported
            raise
        cause = f"no request can be made from the credentials and endpoint ({_cause(str(error))})"
        raise StoreError(f"can't {verb} {address}: {cause}") from None


def _kind_of(error: Exception) -> type[StoreError]:
    if isinstance(error, exceptions.InvalidPathError):
        return _BadKeyError
    if isinstance(error, FileNotFoundError | exceptions.NotFoundError):
        return NoSuchFileError
    # obstore has no field for the HTTP status, so match the text. These errors are permanent.
    lasts = re.search(r"status code: (40[0-5]|501)|InvalidCertificate|without LOCATION", str(error))
    return StoreError if lasts or isinstance(error, ValueError) else StoreUnavailableError


def _cause(text: str) -> str:
    """A store's refusal may quote the key and the signature, so only its code is kept."""
    summary, _, details = text.partition("\n\nDebug source")
    summary = without_secrets(re.split(r"[<{\n]", summary)[0]).strip(": ")
    causes = re.findall(r'(?<=message: ").*(?=")|InvalidCertificate', details)
    codes = re.findall(r"<Code>(\w+)</Code>", text) or causes
    cause = f"{summary} ({without_secrets(codes[-1])})" if codes else summary
    for name, value in os.environ.items():
        if _SECRET_VARIABLE.fullmatch(name) and len(value) > 7:
            cause = cause.replace(value, "<hidden>")
    return cause if cause.isprintable() else quoted(cause, 500)
