"""The API keys that a service accepts."""

import hmac
from collections.abc import Callable, Iterator
from functools import cache, partial
from pathlib import Path

from pixrelay.errors import StartupError, UnauthenticatedError, WrongKeyError
from pixrelay.model.text_files import read_text
from pixrelay.process.renewed import Renewed
from pixrelay.protocol.headers import API_KEY, Headers
from pixrelay.settings import KEY, ServerSettings


class Keys:
    def __init__(self, settings: ServerSettings) -> None:
        fixed = (settings.api_key.strip(),) if settings.api_key else ()
        files = settings.api_key_file
        self.now: Callable[[], tuple[str, ...]] = _watched(files) if files else lambda: fixed

    def as_header(self) -> dict[str, str]:
        """The header that carries the key in the service's own calls."""
        return {API_KEY: keys[0]} if (keys := self.now()) else {}

    def hidden_in(self, headers: Headers) -> dict[str, str]:
        """The headers to show to users' code: any that holds a key is left out."""
        keys = self.now()
        return {name: text for name, text in headers.items() if not text.strip().endswith(keys)}

    def accept(self, headers: Headers) -> bool:
        return not (keys := self.now()) or any(
            hmac.compare_digest(offered.encode(), key.encode())
            for offered in _offered_in(headers)
            for key in keys
        )

    def check(self, headers: Headers) -> None:
        if not self.accept(headers):
            advice = "send 'Authorization: Bearer KEY' or 'X-API-Key: KEY'"
            if any(_offered_in(headers)):
                raise WrongKeyError(f"wrong API key; {advice}")
            raise UnauthenticatedError(f"no API key; {advice}")


def _offered_in(headers: Headers) -> tuple[str, str]:
    scheme, _, token = headers.get("authorization", "").partition(" ")
    return headers.get(API_KEY, ""), token.strip() if scheme.lower() == "bearer" else ""


@cache  # so that every part of a process has the same keys at any moment
def _watched(files: tuple[Path, ...]) -> Renewed[tuple[str, ...]]:
    return Renewed("the API keys", partial(_read, files))


def _read(files: tuple[Path, ...]) -> tuple[str, ...]:
    """Only the first file must exist: the others may be a Secret's optional entries."""
    present = files[0], *filter(Path.exists, files[1:])
    if not (keys := tuple(key for file in present for key in _keys_of(file))):
        raise StartupError(f"--api-key-file: {files[0]} holds no key")
    return keys


def _keys_of(file: Path) -> Iterator[str]:
    for number, line in enumerate(map(str.strip, read_text(file).splitlines()), 1):
        if line and not f"{line} ".startswith("# "):
            if not KEY.fullmatch(line):
                raise StartupError(f"{file}, line {number}: expected a key of printable ASCII")
            yield line
