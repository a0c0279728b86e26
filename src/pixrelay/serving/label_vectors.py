"""An LRU cache of the text embeddings of candidate labels.

Each loaded version has its own cache, so a vector is never used with other weights.
"""

import asyncio
import hashlib
from collections import OrderedDict
from collections.abc import Sequence

import numpy as np

from pixrelay.errors import PixrelayError, about_lone_payload
from pixrelay.protocol.options import CANDIDATE_LABELS
from pixrelay.serving.call import Call
from pixrelay.serving.split import in_parts
from pixrelay.serving.texts import TextEncoder
from pixrelay.tasks.zero_shot import MAX_LABELS
from pixrelay.tensors import Array

# Each part is cached when it is done, so a list that times out gets further on a retry.
_LABELS_AT_ONCE = 16


class LabelVectors:
    def __init__(self, encoder: TextEncoder, max_texts: int) -> None:
        self._encoder = encoder
        self._part = min(_LABELS_AT_ONCE, max_texts)
        self._cache: OrderedDict[bytes, Array] = OrderedDict()  # the least recently used is first
        self._encoding: dict[bytes, asyncio.Event] = {}  # so that callers share the work

    async def of(self, call: Call, texts: Sequence[str]) -> Array:
        """A unit vector for each text."""
        keys = [hashlib.sha256(text.encode()).digest() for text in texts]  # a text may be long
        found = {key: vector for key in keys if (vector := self._cached(key)) is not None}
        missing = [*{key: index for index, key in enumerate(keys) if key not in found}.items()]

        async def find(start: int, stop: int) -> None:
            while wanted := {key: i for key, i in missing[start:stop] if key not in found}:
                found.update({key: self._cache[key] for key in wanted if key in self._cache})
                if others := [self._encoding[key] for key in wanted if key in self._encoding]:
                    await others[0].wait()
                elif own := {key: index for key, index in wanted.items() if key not in found}:
                    found.update(await self._encode(call, texts, own))

        if missing:
            await in_parts(len(missing), self._part, find)
        return np.stack([found[key] for key in keys])

    def _cached(self, key: bytes) -> Array | None:
        if key in self._cache:
            self._cache.move_to_end(key)
        return self._cache.get(key)

    async def _encode(
        self, call: Call, texts: Sequence[str], indexes: dict[bytes, int]
    ) -> dict[bytes, Array]:
        self._encoding |= dict.fromkeys(indexes, done := asyncio.Event())
        try:
            vectors, _ = await self._encoder.encode(call, [texts[i] for i in indexes.values()])
        except PixrelayError as error:
            if error.index is None:
                raise
            where = f"{CANDIDATE_LABELS}[{[*indexes.values()][error.index]}], in its sentence"
            raise about_lone_payload(error).at(where) from None
        finally:
            for key in indexes:
                del self._encoding[key]
            done.set()
        made = {key: v / np.linalg.norm(v) for key, v in zip(indexes, vectors, strict=True)}
        self._cache.update(made)
        while len(self._cache) > MAX_LABELS:
            self._cache.popitem(last=False)
        return made
