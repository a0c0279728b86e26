"""Opens the store that a user names."""

import re
from pathlib import Path

from pixrelay.process.optional import require
from pixrelay.stores import Place
from pixrelay.stores.folder import Folder

_URL = re.compile(r"(?!file:)[a-z][a-z0-9+.-]*://")


def is_url(place: str) -> bool:
    return bool(_URL.match(place))


def open_store(place: str) -> Place:
    if not is_url(place):
        return Folder(Path(place.removeprefix("file://")))
    require("obstore")
    from pixrelay.stores.remote import Bucket

    return Bucket(place)
