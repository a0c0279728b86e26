"""The user's calibration photos. Each is decoded once, and its pixels wait in a temporary file."""

import hashlib
import random
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from pixrelay.errors import BadInputError, PixrelayError, StartupError, redact
from pixrelay.imaging.geometry import Placement
from pixrelay.imaging.payload import FORMATS, media_type
from pixrelay.imaging.preprocess import Prepared, Preprocessor
from pixrelay.imaging.recipe import Recipe
from pixrelay.settings import ServerSettings
from pixrelay.stores import Entry, StoreError
from pixrelay.stores.places import open_store
from pixrelay.tensors import Array
from pixrelay_predictor.optimize.progress import say, tracked

_MOST_PHOTOS = 800


@dataclass(frozen=True, eq=False)
class Photo:
    entry: Entry
    pixels: Array
    placement: Placement


class Album:
    def __init__(self, place: str) -> None:
        self._store, self._preprocessor = open_store(place), Preprocessor(ServerSettings.max_pixels)
        self._entries = sorted(entry for entry in self._store.entries() if not entry.fault)
        if not self._entries:
            raise StartupError(f"--calibration {redact(place)} holds no photos")
        random.Random(0).shuffle(self._entries)  # such folders are often sorted by class

    def photos(self, recipe: Recipe) -> list[Photo]:
        """Those that decode, each once: a copy of a calibration photo must not be held out."""
        found: dict[bytes, tuple[Entry, int, tuple[int, ...], Placement]] = {}
        problems = []
        with tempfile.TemporaryFile() as file:
            for entry in tracked(self._entries, "Reading photos"):
                try:
                    pixels, placement = self._prepared(entry, recipe)
                except (PixrelayError, StoreError) as error:
                    problems.append(f"{entry.path}: {error}")
                    continue
                if (key := hashlib.sha256(pixels.data).digest()) not in found:
                    found[key] = entry, file.tell(), pixels.shape, placement
                    file.write(pixels.data)
                if len(found) == _MOST_PHOTOS:
                    break
            if problems:
                say(f"Skipped {len(problems)} files, such as {problems[0]}")
            if len(found) < 2:
                raise StartupError(
                    f"--calibration needs different photos to calibrate on and to hold out, and "
                    f"has {len(found)}; a few hundred are best"
                )
            file.flush()
            stored = np.memmap(file, np.uint8, "r")
        return [
            Photo(entry, np.ndarray(shape, np.uint8, stored, offset), placement)
            for entry, offset, shape, placement in found.values()
        ]

    def again(self, photos: Sequence[Photo], recipe: Recipe) -> list[Photo]:
        """A few of them, under another recipe."""
        return [Photo(photo.entry, *self._prepared(photo.entry, recipe)) for photo in photos]

    def _prepared(self, entry: Entry, recipe: Recipe) -> Prepared:
        if entry.size > ServerSettings.max_body_bytes:
            raise BadInputError("it is larger than a request may be")
        chunks = self._store.read(entry)
        if not media_type(start := next(chunks, b"")):
            raise BadInputError(f"it is no {FORMATS}")
        return self._preprocessor.prepare(b"".join([start, *chunks]), recipe)
