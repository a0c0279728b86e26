"""One engine for a model's photos and its texts, so that they share its lanes and its queue."""

import threading
from abc import ABC, abstractmethod

from pixrelay.serving.texts import TOKENS, DormantTower, Tokenize
from pixrelay.tensors import Tensors
from pixrelay_predictor.engines import Engine
from pixrelay_predictor.engines.adapters import Adapter
from pixrelay_predictor.engines.tokenizer import Tokenization


class TextArtifact(ABC):
    """A text tower that is not compiled yet, as an OpenVINO graph or a torch module."""

    tokenization: Tokenization

    @property
    @abstractmethod
    def memory(self) -> int:
        """The bytes that `open` takes, and keeps."""

    @abstractmethod
    def open(self, device: str, precision: str) -> tuple[Tokenize, Engine]: ...


class TwoTowers(Adapter, DormantTower):
    def __init__(
        self, photos: Engine, texts: TextArtifact, output: str, device: str, precision: str
    ) -> None:
        """Texts' vectors go by the name of the photos', which is `output`."""
        super().__init__(photos)
        self.memory = texts.memory
        self._texts, self._output, self._device, self._precision = texts, output, device, precision
        self._opened: tuple[Tokenize, Engine] | None = None
        self._opening = threading.Lock()

    def wake(self) -> Tokenize:
        with self._opening:
            self._opened = self._opened or self._texts.open(self._device, self._precision)
        return self._opened[0]

    def run(self, inputs: Tensors, *, alone: bool) -> Tensors:
        if TOKENS not in inputs or not self._opened:
            return self.engine.run(inputs, alone=alone)
        tokens = self._texts.tokenization.inputs(inputs[TOKENS])
        (vectors,) = self._opened[1].run(tokens, alone=alone).values()
        return {self._output: vectors}

    def is_instant(self) -> bool:
        return False

    def close(self) -> None:
        super().close()
        if self._opened:
            self._opened[1].close()
