"""Runs a transformers tokenizer without transformers. Each is checked against its original."""

import hashlib
import re
import string
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from pixrelay.serving.texts import NO_TOKEN, Tokenize
from pixrelay.tensors import Array, Tensors

VOCABULARY_COPIES = 12  # a tokenizer's memory, as a multiple of its file's size
_SPACE = "▁"  # as SentencePiece writes it
_NO_PUNCTUATION = str.maketrans("", "", string.punctuation)


@dataclass(frozen=True, kw_only=True)
class SiglipRules:
    """The steps that SigLIP's tokenizer adds before and after its SentencePiece model."""

    lower_case: bool
    special_tokens: Mapping[str, int]
    unknown_token: str
    end_id: int


@dataclass(frozen=True, kw_only=True)
class Tokenization:
    """How texts become the tower's inputs. The vocabulary is a file beside it."""

    siglip: SiglipRules | None = None  # None: the vocabulary is a whole `tokenizers` pipeline
    padding_id: int
    pads_left: bool = False
    fixed_length: int | None = None  # None: a batch is as long as its longest text
    has_mask: bool

    def digest(self, vocabulary: bytes) -> str:
        return hashlib.sha256(repr(self).encode() + vocabulary).hexdigest()[:16]

    def tokenizer(self, vocabulary: bytes) -> Tokenize:
        if self.siglip:
            return _Siglip(vocabulary, self.siglip)
        from tokenizers import Tokenizer

        pipeline = Tokenizer.from_buffer(vocabulary)
        pipeline.no_truncation()
        pipeline.no_padding()
        return lambda text: pipeline.encode(text).ids

    def inputs(self, rows: Array) -> Tensors:
        """The tower's inputs, from rows of token ids that are padded with NO_TOKEN."""
        counts = (rows != NO_TOKEN).sum(1)
        rows = rows[:, : self.fixed_length or counts.max()].astype(np.int64)
        if self.pads_left:
            rows = np.stack([np.roll(row, -n) for row, n in zip(rows, counts, strict=True)])
        is_text = rows != NO_TOKEN
        mask = {"attention_mask": is_text.astype(np.int64)} if self.has_mask else {}
        return {"input_ids": np.where(is_text, rows, self.padding_id), **mask}


class _Siglip:
    """SigLIP's slow tokenizer. Its tokenizer.json differs: that keeps some of the punctuation."""

    def __init__(self, vocabulary: bytes, rules: SiglipRules) -> None:
        from sentencepiece import SentencePieceProcessor

        self._model = SentencePieceProcessor(model_proto=vocabulary)
        self._rules = rules
        longest_first = sorted(rules.special_tokens, key=len, reverse=True)
        self._special = re.compile(f"({'|'.join(map(re.escape, longest_first))})")
        self._prefix_length = len(self._model.encode(rules.unknown_token))

    def __call__(self, text: str) -> list[int]:
        special = self._rules.special_tokens
        pieces: list[str] = []
        for part in filter(None, self._special.split(_SPACE + text.replace(_SPACE, " "))):
            pieces += [part] if part in special else self._pieces(part)
        if len(pieces) > 1 and pieces[0] == _SPACE and pieces[1] in special:
            del pieces[0]
        ids = [special[p] if p in special else self._model.piece_to_id(p) for p in pieces]
        return ids if ids[-1:] == [self._rules.end_id] else [*ids, self._rules.end_id]

    def _pieces(self, text: str) -> list[str]:
        text = (text.lower() if self._rules.lower_case else text).translate(_NO_PUNCTUATION)
        # The prefix keeps SentencePiece from putting a space of its own in front.
        prefixed = self._rules.unknown_token + re.sub(r"\s+", " ", text).strip()
        pieces: list[str] = self._model.encode(prefixed, out_type=str)
        return pieces[self._prefix_length :] if len(pieces) >= self._prefix_length else pieces
