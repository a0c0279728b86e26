"""A model's two stages: an `Artifact` is opened and analysed, and a `LoadedModel` can run."""

import sys
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from dataclasses import dataclass

from pixrelay.model.facts import Facts, Observed
from pixrelay.model.info import ModelInfo
from pixrelay.serving.texts import DormantTower
from pixrelay.tensors import Tensors
from pixrelay_predictor.engines import Engine
from pixrelay_predictor.engines.two_towers import TextArtifact
from pixrelay_predictor.spec import RunOptions


class Artifact(ABC):
    """An OpenVINO graph, a torch module or a TorchServe handler, with what is known of it."""

    facts: Facts
    has_lean_engine = False  # if so, `compile` honours `run.is_lean` and may be called again

    @abstractmethod
    def compile(self, info: ModelInfo, run: RunOptions) -> "LoadedModel":
        """Adds the platform and the batch size to `info`. Outputs keep the model's own names."""

    @property
    def texts(self) -> TextArtifact | None:
        """The text encoder, for a two-tower model such as CLIP."""
        return None

    def describe(self, info: ModelInfo, run: RunOptions) -> ModelInfo:
        """The `info` that `compile` gives. A subclass may know it without compiling."""
        model = self.compile(info, run)
        model.engine.close()
        return model.info.noting(device=model.device)


@dataclass(frozen=True)
class LoadedModel:
    info: ModelInfo
    engine: Engine
    artifact: Artifact
    sample: Tensors | None  # inputs for a check; None if only the model's code knows its inputs
    device: str = "cpu"
    lane_warm_up: Callable[[], Iterable[Tensors]] = tuple  # for each lane to run, in its own thread
    # Tuning goes on while the model serves, in the thread that this returns.
    start_tuning: Callable[[], threading.Thread | None] = lambda: None
    text_tower: DormantTower | None = None  # if `engine` also takes texts


def batch_limit(info: ModelInfo, observed: Observed, run: RunOptions, device: str) -> int:
    """The most rows that may share a batch, or 0 if the first dimension is no batch."""
    if not observed.batches or any(spec.shape[0] != -1 for spec in info.inputs):
        return 0
    # On a CPU, batching large photos of varying sizes adds latency and no throughput.
    if info.recipe and info.recipe.varies and device == "cpu":
        return 1
    return min(run.max_batch_size, observed.max_rows or sys.maxsize)
