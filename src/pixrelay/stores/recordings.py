"""The layout of the place that `--record` writes to.

    pixrelay-recording.json                           the format's version
    MODEL/2027-01-31/20270131T094107.250Z-ID.jpg      a photo, as it was sent
    MODEL/2027-01-31/20270131T094107.250Z-ID.answers.jsonl    a line for each of several photos

Times are in UTC. Each ID is random, so any number of processes can write to one place.
"""

import os
import re
import zlib
from datetime import datetime

FORMAT_VERSION = 1
MARKER = "pixrelay-recording.json"
ANSWERS_SUFFIX = ".answers.jsonl"
OTHER_MODELS = "_other"  # the folder for models whose names only a caller vouches for
EVERY_FILE = "*/????-??-??/*"  # as a glob

_STEM = r"\d{8}T\d{6}\.\d{3}Z-[0-9a-f]{16}"
_ANSWERS = re.compile(_STEM + re.escape(ANSWERS_SUFFIX))
_PHOTO = re.compile(rf"(?:^|/)(\d{{4}}-\d\d-\d\d/{_STEM}\.\w{{3,4}})\Z", re.ASCII)
_UNSAFE = re.compile(r"^\Z|^[._-]|[^A-Za-z0-9._-]")
_LONGEST_NAME = 100


def folder_for(model: str) -> str:
    """A name that some store can't hold is changed, and a checksum keeps it apart from others."""
    if model != OTHER_MODELS and (safe := _UNSAFE.sub("_", model)[:_LONGEST_NAME]) != model:
        return f"{safe}-{zlib.crc32(model.encode(errors='replace')):08x}"
    return model


def new_name(time: datetime, suffix: str) -> str:
    return f"{time:%Y%m%dT%H%M%S}.{time.microsecond // 1000:03}Z-{os.urandom(8).hex()}{suffix}"


def is_sidecar(path: str) -> bool:
    """Whether it is one of a recording's files that is no photo."""
    name = path.rpartition("/")[2]
    return name == MARKER or _ANSWERS.fullmatch(name) is not None


def recorded_name(path: str) -> str:
    """A recorded photo's DATE/FILE, or else "", as for one that was moved to a class's folder."""
    return found[1] if (found := _PHOTO.search(path)) else ""
