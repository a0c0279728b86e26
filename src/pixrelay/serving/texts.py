"""Embeds texts with a two-tower model, either locally or through the predictor.

Only the predictor has the tokenizer. A transformer sends it the texts as they came.
"""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import orjson

from pixrelay.errors import BadInputError
from pixrelay.model.facts import TextTower
from pixrelay.process.threads import offload_if
from pixrelay.protocol.texts import text_payload, too_long
from pixrelay.serving.admission import BYTES_AS_TEXT
from pixrelay.serving.call import Call
from pixrelay.serving.servable import RemoteRunner, Runner
from pixrelay.serving.split import WIDTH, in_parts, join
from pixrelay.tensors import Array, bytes_tensor

# The input that a predictor's Runner hands to the text tower: a row of ids for each text.
TOKENS = "pixrelay.tokens"
NO_TOKEN = -1  # fills a row to the model's length, so that any texts may share a batch
# With this option, a transformer gets each text's count of tokens beside its unscaled vector.
WITH_COUNTS = "pixrelay.counts"
_CHARACTERS_A_TOKEN = 100  # no token is longer, so a longer text is refused without tokenizing
_MANY_CHARACTERS = 2000  # tokenizing this many takes about a millisecond

Tokenize = Callable[[str], list[int]]


class Encoded(NamedTuple):
    vectors: Array  # unscaled, as the model gives them
    counts: list[int]  # of each text's tokens, without padding

    def as_answers(self) -> list[dict[str, Any]]:
        return [{"vector": v, "tokens": n} for v, n in zip(*self, strict=True)]


class TextEncoder(ABC):
    @abstractmethod
    async def encode(self, call: Call, texts: Sequence[str]) -> Encoded:
        """An error that is about one of the texts has its `index`."""


class DormantTower(ABC):
    """The predictor's text tower. It takes no memory until the first text comes."""

    memory: int  # the bytes that waking it takes

    @abstractmethod
    def wake(self) -> Tokenize:
        """Loads the tower, once. From then on, the model's engine also accepts `TOKENS`."""


class LocalEncoder(TextEncoder):
    def __init__(self, facts: TextTower, tower: DormantTower, runner: Runner) -> None:
        self._max_tokens = facts.max_tokens
        self._tower = tower
        self._runner = runner
        self._tokenize: Tokenize | None = None
        self._waking = asyncio.Lock()

    async def encode(self, call: Call, texts: Sequence[str]) -> Encoded:
        tokenize = self._tokenize or await self._wake(call)
        call.ticket.claim(8 * len(texts) * self._max_tokens)
        with call.stage("preprocess"):
            is_heavy = sum(map(len, texts)) > _MANY_CHARACTERS
            rows = await offload_if(is_heavy, token_rows, tokenize, texts, self._max_tokens)
        most = self._runner.rows_per_part(rows[0].nbytes, images=False) or 1
        size = min(most, -(-len(texts) // WIDTH))  # so that every lane gets a part
        parts = await in_parts(
            len(texts), size, lambda start, stop: self._runner.run(call, {TOKENS: rows[start:stop]})
        )
        (vectors,) = (await join(parts)).values()
        return Encoded(vectors, (rows != NO_TOKEN).sum(1).tolist())

    async def _wake(self, call: Call) -> Tokenize:
        async with self._waking:
            if not self._tokenize:
                with call.ticket.borrow() as claim:
                    claim.grow(self._tower.memory)
                    self._tokenize = await offload_if(True, self._tower.wake)
                call.ticket.admission.account.settle()  # that memory is the model's from now on
        return self._tokenize


def token_rows(tokenize: Tokenize, texts: Sequence[str], max_tokens: int) -> Array:
    """The padded token ids. A text that is too long is refused, never truncated."""
    rows = np.full((len(texts), max_tokens), NO_TOKEN, np.int32)
    for index, text in enumerate(texts):
        if len(text) > _CHARACTERS_A_TOKEN * max_tokens:
            raise too_long(f"{len(text)} characters", max_tokens).at_instance(index)
        if len(ids := tokenize(text)) > max_tokens:
            raise too_long(f"{len(ids)} tokens", max_tokens).at_instance(index)
        if not ids:
            raise BadInputError("the text has no token that the model knows").at_instance(index)
        rows[index, : len(ids)] = ids
    return rows


class RemoteEncoder(TextEncoder):
    def __init__(self, facts: TextTower, hop: RemoteRunner) -> None:
        self._width = facts.width
        self._hop = hop

    async def encode(self, call: Call, texts: Sequence[str]) -> Encoded:
        call.ticket.claim(BYTES_AS_TEXT * len(texts) * self._width)
        inputs = {"input-0": bytes_tensor(map(text_payload, texts))}
        answers = await self._hop.answers(call, inputs, {WITH_COUNTS: "true"})
        return await offload_if(len(texts) > 10, _read, answers)


def _read(answers: Sequence[bytes]) -> Encoded:
    parsed = [orjson.loads(bytes(answer)) for answer in answers]
    vectors = np.array([each["vector"] for each in parsed], np.float32)
    return Encoded(vectors, [each["tokens"] for each in parsed])
