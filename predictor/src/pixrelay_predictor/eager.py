"""A model as torch runs it: loaded, described, probed, and put on its device."""

import logging
from dataclasses import dataclass, replace
from typing import Any

import torch

from pixrelay.errors import StartupError
from pixrelay.model.config import describe
from pixrelay.model.info import ModelInfo
from pixrelay.process.cpus import cpu_count
from pixrelay.settings import ModelSettings
from pixrelay.tensors import Tensors
from pixrelay_predictor.engines import Engine
from pixrelay_predictor.engines.adapters import FixedRows
from pixrelay_predictor.engines.cuda_engine import CudaEngine
from pixrelay_predictor.engines.torch_engine import TorchEngine, to_tensor
from pixrelay_predictor.formats import TorchModel, load_module
from pixrelay_predictor.formats.torchvision_detectors import with_padded_boxes
from pixrelay_predictor.probing import Behaviour, among_others, attempt, difference, probe_any_rows
from pixrelay_predictor.sources import Kind, ModelSource
from pixrelay_predictor.watching.preprocessing import with_own_preprocessing
from pixrelay_predictor.watching.training import layers_in_training

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Eager:
    model: TorchModel
    info: ModelInfo
    behaviour: Behaviour  # in FP32: the reference for every faster way to run it
    device: str

    def engine(self, precision: str = "FP32") -> Engine:
        return _engine(self.model, self.device, precision)

    def example(self) -> Tensors:
        """Inputs that the module itself takes: one row, or the rows that it was exported for."""
        row, rows = self.behaviour.trials[0].inputs, self.model.fixed_rows or 1
        return among_others(row, rows) if rows > 1 else row

    def arguments(self) -> list[Any]:
        """The example, for the module itself."""
        values = [to_tensor(array.copy()) for array in self.example().values()]
        return [v.to(self.device) if isinstance(v, torch.Tensor) else v for v in values]


def load_eager(source: ModelSource, settings: ModelSettings, device: str) -> Eager:
    torch.set_num_threads(cpu_count())  # torch counts the node's cores, not the container's
    model = with_padded_boxes(load_module(source, device), source)
    stated = model.stated
    if stated.labels and stated.task == "raw":
        stated = replace(stated, task="classification")
    own = [key for key in ("recipe", "labels", "scores") if getattr(stated, key)]
    stated = stated.noting(**{**dict.fromkeys(own, "the model states it"), **stated.origins})
    eager = _probed(replace(model, stated=stated), settings, device)
    if source.kind not in (Kind.EXPORTED, Kind.TORCHSCRIPT, Kind.PYTHON):
        return eager
    _check_mode(eager, source)
    if stated.recipe or len(eager.info.inputs) > 1 or not eager.info.recipe:
        return eager
    (spec,), (example,) = eager.info.inputs, eager.arguments()
    found = with_own_preprocessing(stated, source, spec, model.module, example)
    return eager if found == stated else _probed(replace(model, stated=found), settings, device)


def _check_mode(eager: Eager, source: ModelSource) -> None:
    if not (layers := " and ".join(layers_in_training(eager.model.module, eager.arguments()))):
        return
    if source.kind is not Kind.PYTHON:
        raise StartupError(
            f"it was saved in training mode, so its {layers} would change the answers; "
            "call eval() on the model before exporting or tracing it"
        )
    # Its own code asks for this, as Monte Carlo dropout does.
    log.warning("%s: its %s acts as in training, even after eval()", source.name, layers)


def _probed(model: TorchModel, settings: ModelSettings, device: str) -> Eager:
    plain, rows = replace(model, fixed_rows=None), model.fixed_rows
    stated, behaviour = probe_any_rows(
        _engine(plain, device), model.stated, settings, rows, model.example_shapes, model.max_rows
    )
    model = plain if stated is model.stated else replace(model, stated=stated)
    return Eager(model, describe(stated, settings), behaviour, device)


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
