"""A text tower as torch runs it."""

from dataclasses import dataclass

import torch

from pixrelay.serving.texts import Tokenize
from pixrelay_predictor.analysis.probing import Trial
from pixrelay_predictor.engines import Engine
from pixrelay_predictor.engines.cuda_engine import CudaEngine
from pixrelay_predictor.engines.tokenizer import VOCABULARY_COPIES, Tokenization
from pixrelay_predictor.engines.torch_engine import TorchEngine
from pixrelay_predictor.engines.two_towers import TextArtifact
from pixrelay_predictor.spec import RunOptions


@dataclass
class TorchTexts(TextArtifact):
    module: torch.nn.Module  # takes what `tokenization` makes, by position
    tokenization: Tokenization
    vocabulary: bytes
    trials: list[Trial]  # with transformers' own vectors; the first has several rows

    def memory(self, run: RunOptions) -> int:
        """Only the tokenizer counts, as the weights were loaded with the image tower's."""
        return VOCABULARY_COPIES * len(self.vocabulary)

    def open(self, run: RunOptions) -> tuple[Tokenize, Engine]:
        tokenize = self.tokenization.tokenizer(self.vocabulary)
        if run.device == "cpu":
            return tokenize, TorchEngine(self.module, run.precision)
        return tokenize, CudaEngine(self.module, run.device, run.precision)
