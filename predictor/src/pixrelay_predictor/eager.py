"""A model as torch runs it: loaded, described, probed, and put on its device."""

from dataclasses import dataclass, replace

import torch

from pixrelay.errors import StartupError
from pixrelay.model.config import describe
from pixrelay.model.info import ModelInfo
from pixrelay.process.cpus import cpu_count
from pixrelay.settings import ModelSettings
from pixrelay_predictor.engines import Engine
from pixrelay_predictor.engines.adapters import FixedRows
from pixrelay_predictor.engines.cuda_engine import CudaEngine
from pixrelay_predictor.engines.torch_engine import TorchEngine
from pixrelay_predictor.formats import TorchModel, load_module
from pixrelay_predictor.probing import Behaviour, attempt, difference, probe
from pixrelay_predictor.sources import ModelSource


@dataclass(frozen=True)
class Eager:
    model: TorchModel
    info: ModelInfo
    behaviour: Behaviour  # in FP32: the reference for every faster way to run it
    device: str

    def engine(self, precision: str = "FP32") -> Engine:
        return _engine(self.model, self.device, precision)


def load_eager(source: ModelSource, settings: ModelSettings, device: str) -> Eager:
    torch.set_num_threads(cpu_count())  # torch counts the node's cores, not the container's
    model = load_module(source, settings)
    stated = replace(model.stated, task="classification" if model.stated.labels else "raw")

    def probed(model: TorchModel) -> Eager:
        info = describe(model.stated, settings)
        behaviour = probe(_engine(model, device), info, model.example_shapes, model.max_rows)
        return Eager(model, info, behaviour, device)

    if model.fixed_rows:
        # A program exported for one batch size serves any other, if that size is really a batch.
        inputs = tuple(replace(spec, shape=(-1, *spec.shape[1:])) for spec in stated.inputs)
        opened = probed(replace(model, stated=replace(stated, inputs=inputs)))
        if opened.behaviour.batches:
            return opened
    return probed(replace(model, stated=stated, fixed_rows=None))


def use_channels_last(eager: Eager) -> None:
    """Convolutions run faster in this layout, but code that calls `view` may break on it."""
    filters = [weight for weight in eager.model.module.parameters() if weight.dim() == 4]
    if not filters:
        return
    _lay_out(filters, torch.channels_last)
    trial = eager.behaviour.trials[-1]
    try:
        unchanged = not difference(attempt(eager.engine(), trial.inputs).outputs, trial.outputs)
    except StartupError:
        unchanged = False
    if not unchanged:
        _lay_out(filters, torch.contiguous_format)


def _lay_out(weights: list[torch.nn.Parameter], layout: torch.memory_format) -> None:
    for weight in weights:
        weight.data = weight.data.clone(memory_format=layout)


def _engine(model: TorchModel, device: str, precision: str = "FP32") -> Engine:
    engine: Engine
    if device == "cpu":
        engine = TorchEngine(model.module, precision)
    else:
        engine = CudaEngine(model.module, device, precision)
    return FixedRows(engine, model.fixed_rows) if model.fixed_rows else engine
