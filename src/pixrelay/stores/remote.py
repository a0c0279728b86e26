"""Buckets and files on the web, through obstore, which finds each cloud's credentials."""

import os
import re
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from typing import TYPE_CHECKING
from urllib.parse import unquote, urlsplit

from obstore import exceptions
from obstore.store import HTTPStore, from_url

from pixrelay.errors import StartupError, quoted
from pixrelay.settings import MIB
from pixrelay.stores import Entry, Store, StoreError, StoreUnavailableError, is_hidden

if TYPE_CHECKING:
    from obstore import ObjectMeta
    from obstore.store import ClientConfig, RetryConfig

_VARIABLE_PREFIXES = {"s3": "AWS_", "gs": "GOOGLE_", "az": "AZURE_"}  # by the URL's scheme
# A large file may take hours, so a download times out only when it stalls.
_CLIENT: "ClientConfig" = {"timeout": timedelta(days=1), "read_timeout": timedelta(seconds=30)}
_RETRIES: "RetryConfig" = {"max_retries": 3}
_SECRET_VARIABLE = re.compile(r"(AWS|AZURE|GOOGLE)_.*(KEY|SECRET|TOKEN).*")
_ENDPOINT_VARIABLE = re.compile(r"(AWS|AZURE|AZURE_STORAGE)_ENDPOINT(_URL|_URL_S3)?")
_MAY_BE_EMPTY = ".py", ".yaml", ".pbtxt"
_CHUNK_SIZE = 2 * MIB


class Bucket(Store):
    """The objects under a prefix."""

    def __init__(self, url: str) -> None:
        if (scheme := urlsplit(url).scheme) not in _VARIABLE_PREFIXES or _without_secrets(
            url
        ) != url:
            raise StartupError(
                f"{_without_secrets(url)}: expected s3://, gs:// or az://, then BUCKET/PATH alone"
            )
        _clean_variables(_VARIABLE_PREFIXES[scheme])
        self.address = url.rstrip("/")
        with _as_store_error(self.address):
            # The clouds' own endpoints are https, so this counts only for one that the user names.
            client = _CLIENT | {"allow_http": True}
            self._store = from_url(self.address, client_options=client, retry_config=_RETRIES)

    def entries(self) -> list[Entry]:
        with _as_store_error(self.address):
            listed = [_entry(found["path"], found) for found in self._store.list().collect()]
        # Some tools mark a folder with an empty object. Only its name tells it from an empty file.
        files = (entry for entry in listed if entry.size or entry.path.endswith(_MAY_BE_EMPTY))
        return sorted(entry for entry in files if not is_hidden(entry.path))

    def file(self, name: str) -> Entry | None:
        """Returns None if there is no such object, as for a folder."""
        missing = FileNotFoundError, exceptions.NotFoundError, exceptions.PermissionDeniedError
        with _as_store_error(f"{self.address}/{name}"), suppress(*missing):
            return entry if (entry := _entry(name, self._store.head(name))).size else None
        return None

    def read(self, entry: Entry) -> Iterator[bytes]:
        with _as_store_error(f"{self.address}/{entry.path}"):
            result = self._store.get(entry.path)
            if _entry(entry.path, result.meta) != entry:
                raise StoreError(f"{entry.path} changed while it was being read")
            yield from result.stream(_CHUNK_SIZE)


class WebFile(Store):
    def __init__(self, url: str) -> None:
        self.address = _without_secrets(url)
        self._name = unquote(urlsplit(url).path).rpartition("/")[2]
        if not self._name or is_hidden(self._name):
            raise StartupError(f"{self.address}: an https:// URL must name one file")
        with _as_store_error(self.address):
            store = HTTPStore.from_url(url, client_options=_CLIENT, retry_config=_RETRIES)
            self._result = store.get("")  # a signed URL may allow no HEAD
        self._query = urlsplit(url).query

    def entries(self) -> list[Entry]:
        entry = _entry(self._name, self._result.meta)
        return [entry._replace(stamp=entry.stamp + self._query)]  # the query may choose the file

    def read(self, entry: Entry) -> Iterator[bytes]:
        with _as_store_error(self.address):
            yield from self._result.stream(_CHUNK_SIZE)


def _without_secrets(url: str) -> str:
    """Removes a password, and a query, which may be a signature."""
    return re.sub(r"(?<=://)[^/\s]*@|\?\S*", "", url)


def _clean_variables(prefix: str) -> None:
    """obstore reads these from the environment, and panics on a value that it can't send."""
    for name in [name for name in os.environ if name.startswith(prefix)]:
        # A Kubernetes secret that was made with `echo` ends in a newline.
        if (value := os.environ[name].strip()) != os.environ[name]:
            os.environ[name] = value
        if _ENDPOINT_VARIABLE.fullmatch(name) and not re.fullmatch(r"(?i)https?://\S+", value):
            raise StartupError(f"{name}: expected a URL that starts with http:// or https://")


def _entry(path: str, found: "ObjectMeta") -> Entry:
    seconds = int(found["last_modified"].timestamp())
    # Azure quotes a tag in a reply and not in a listing. With no tag or time, no copy is reused.
    stamp = (found["e_tag"] or "").strip('"') or str(seconds or uuid.uuid4())
    return Entry(path, found["size"], stamp)


@contextmanager
def _as_store_error(address: str) -> Iterator[None]:
    try:
        yield
    except (exceptions.BaseError, OSError, ValueError) as error:
        # obstore has no field for the HTTP status. A wrong key or bucket doesn't pass by itself.
        kind = (
            StoreError if re.search(r"status code: 40[0-4]", str(error)) else StoreUnavailableError
        )
        raise kind(f"can't read {address}: {_cause(str(error))}") from None
    except BaseException as error:
        if type(error).__name__ != "PanicException":  # the class can't be imported
            raise
        cause = f"no request can be made from the credentials and endpoint ({_cause(str(error))})"
        raise StoreError(f"can't read {address}: {cause}") from None


def _cause(text: str) -> str:
    """A store's refusal may quote the key and the signature, so only its code is kept."""
    summary, _, details = text.partition("\n\nDebug source")
    summary = _without_secrets(re.split(r"[<{\n]", summary)[0]).strip(": ")
    causes = re.findall(r'(?<=message: ").*(?=")|InvalidCertificate', details)
    codes = re.findall(r"<Code>(\w+)</Code>", text) or causes
    cause = f"{summary} ({_without_secrets(codes[-1])})" if codes else summary
    for name, value in os.environ.items():
        if _SECRET_VARIABLE.fullmatch(name) and len(value) > 7:
            cause = cause.replace(value, "<hidden>")
    return cause if cause.isprintable() else quoted(cause, 500)
