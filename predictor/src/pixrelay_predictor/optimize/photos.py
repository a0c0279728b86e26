"""The user's calibration photos. Each is decoded once, and its pixels wait in a temporary file."""

import hashlib
import random
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from pixrelay.errors import BadInputError, PixrelayError, StartupError, redact
from pixrelay.imaging.geometry import Placement
from pixrelay.imaging.payload import FORMATS, media_type
from pixrelay.imaging.preprocess import Prepared, Preprocessor
from pixrelay.imaging.recipe import Recipe
from pixrelay.settings import ServerSettings
from pixrelay.stores import Entry, StoreError, StoreUnavailableError, retried
from pixrelay.stores.places import open_store
from pixrelay.stores.recordings import is_sidecar
from pixrelay.tensors import Array
from pixrelay_predictor.optimize.spool import Spool


@dataclass(frozen=True, eq=False)
class Photo:
    entry: Entry
    pixels: Callable[[], Array]
    placement: Placement


class Album:
    def __init__(self, place: str) -> None:
        self._store, self._preprocessor = open_store(place), Preprocessor(ServerSettings.max_pixels)
        listed = self._store.entries()
        self._entries = sorted(e for e in listed if not (e.fault or is_sidecar(e.path)))
        if not self._entries:
            raise StartupError(f"--calibration {redact(place)} holds no photos")
        random.Random(0).shuffle(self._entries)  # such folders are often sorted by class
        self._spool = Spool()
        self.skipped: list[str] = []  # each file so far that was no photo, and why

    def photos(self, recipe: Recipe) -> Iterator[Photo]:
        """The photos that decode, without duplicates, which would leak into the held-out set."""
        digests = set()
        for entry in self._entries:
            try:
                pixels, placement = self._prepared(entry, recipe)
            except StoreUnavailableError:
                raise
            except (PixrelayError, StoreError) as error:
                self.skipped.append(f"{entry.path}: {error}")
                continue
            if (digest := hashlib.sha256(pixels.data).digest()) not in digests:
                digests.add(digest)
                yield Photo(entry, self._spool.keep(pixels), placement)

    def again(self, photos: Sequence[Photo], recipe: Recipe) -> list[Photo]:
        """The same photos, preprocessed with another recipe."""
        prepared = ((photo.entry, *self._prepared(photo.entry, recipe)) for photo in photos)
        return [Photo(entry, self._spool.keep(pixels), place) for entry, pixels, place in prepared]

    def _prepared(self, entry: Entry, recipe: Recipe) -> Prepared:
        return self._preprocessor.prepare(retried(lambda: self._read(entry)), recipe)

    def _read(self, entry: Entry) -> bytes:
        if entry.size > ServerSettings.max_body_bytes:
            raise BadInputError("it is larger than a request may be")
        chunks = self._store.read(entry)
        if not media_type(start := next(chunks, b"")):
            raise BadInputError(f"it is no {FORMATS}")
        return b"".join([start, *chunks])
