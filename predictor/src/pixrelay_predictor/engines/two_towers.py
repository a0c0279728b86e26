"""Serves a two-tower model such as CLIP, whose "towers" are an image and a text encoder.

Both are behind one engine, so that they share the model's lanes and its queue.
"""

import threading
from abc import ABC, abstractmethod

from pixrelay.serving.texts import TOKENS, DormantTower, Tokenize
from pixrelay.tensors import Array, Tensors
from pixrelay_predictor.engines import Engine
from pixrelay_predictor.engines.adapters import Adapter
from pixrelay_predictor.engines.tokenizer import Tokenization
from pixrelay_predictor.spec import RunOptions


class TextArtifact(ABC):
    """A text tower that is not compiled yet, as an OpenVINO graph or a torch module."""

    tokenization: Tokenization

    @abstractmethod
    def memory(self, run: RunOptions) -> int:
        """The bytes of memory that the tower needs once it is open."""

    @abstractmethod
    def open(self, run: RunOptions) -> tuple[Tokenize, Engine]: ...


class TextSide(DormantTower):
    """A text tower that is compiled on first use, and kept when the image engine is rebuilt."""

    def __init__(self, artifact: TextArtifact, run: RunOptions) -> None:
        self.memory = artifact.memory(run)
        self._artifact, self._run = artifact, run
        self._opened: tuple[Tokenize, Engine] | None = None
        self._opening = threading.Lock()

    def wake(self) -> Tokenize:
        return self._open()[0]

    def vectors(self, rows: Array, *, alone: bool) -> Array:
        inputs = self._artifact.tokenization.inputs(rows)
        (vectors,) = self._open()[1].run(inputs, alone=alone).values()
        return vectors

    def _open(self) -> tuple[Tokenize, Engine]:
        with self._opening:
            self._opened = self._opened or self._artifact.open(self._run)
        return self._opened


class TwoTowers(Adapter):
    def __init__(self, photos: Engine, texts: TextSide, output: str) -> None:
        """Text vectors are returned under the same name as image vectors, `output`."""
        super().__init__(photos)
        self._texts, self._output = texts, output

    def run(self, inputs: Tensors, *, alone: bool) -> Tensors:
        if TOKENS not in inputs:
            return self.engine.run(inputs, alone=alone)
        return {self._output: self._texts.vectors(inputs[TOKENS], alone=alone)}

    def is_instant(self) -> bool:
        return False
