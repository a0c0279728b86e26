"""A model as torch runs it. In FP32, it is the reference for every faster way to run it."""

import logging
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch

from pixrelay.errors import StartupError
from pixrelay.model.facts import Facts
from pixrelay.model.info import ModelInfo
from pixrelay.process.cpus import cpu_count
from pixrelay.resolver import resolve, resolve_task
from pixrelay.resolver.recipes import default_recipe
from pixrelay.tensors import Tensors
from pixrelay_predictor.analysis.photos import SAMPLE_PHOTO, with_photo
from pixrelay_predictor.analysis.precision import check_precision
from pixrelay_predictor.analysis.probing import (
    Trial,
    among_others,
    check_contract,
    disagreement,
    probe,
)
from pixrelay_predictor.analysis.scores import with_observed_scores
from pixrelay_predictor.analysis.torch_inspection import inspect
from pixrelay_predictor.analysis.torch_preprocessing import with_own_preprocessing
from pixrelay_predictor.artifact import Artifact, LoadedModel, batch_limit
from pixrelay_predictor.engines import Engine
from pixrelay_predictor.engines.adapters import FixedRows
from pixrelay_predictor.engines.cuda_engine import CudaEngine
from pixrelay_predictor.engines.timing import log_precision_gain
from pixrelay_predictor.engines.torch_engine import TorchEngine, to_tensor
from pixrelay_predictor.pytorch import TorchModel
from pixrelay_predictor.pytorch.detectors import with_padded_boxes
from pixrelay_predictor.pytorch.text_tower import TorchTexts
from pixrelay_predictor.spec import ModelSpec, RunOptions

log = logging.getLogger(__name__)

_MOST_WARMED_ROWS = 32


@dataclass(frozen=True)
class Eager(Artifact):
    model: TorchModel
    facts: Facts
    trials: list[Trial]
    device: str

    @property
    def texts(self) -> TorchTexts | None:
        return self.model.texts

    def engine(self, precision: str = "FP32") -> Engine:
        return _engine(self.model, self.device, precision)

    def example(self) -> Tensors:
        """Inputs that the module itself takes: one row, or the rows that it was exported for."""
        row, rows = self.trials[0].inputs, self.model.fixed_rows or 1
        return among_others(row, rows) if rows > 1 else row

    def arguments(self) -> list[Any]:
        """The example, as arguments for the module."""
        values = [to_tensor(array.copy()) for array in self.example().values()]
        return [v.to(self.device) if isinstance(v, torch.Tensor) else v for v in values]

    def compile(self, info: ModelInfo, run: RunOptions) -> LoadedModel:
        _use_channels_last(self)
        engine, row = self.engine(run.precision), self.trials[0].inputs
        rows = batch_limit(info, self.facts.observed, run, self.device)
        info = replace(info, platform="torch", max_batch_size=rows)
        if run.precision != "FP32":
            photo = with_photo(row, SAMPLE_PHOTO.read_bytes(), info.recipe)
            check_precision(info.name, run.precision, engine, self.engine(), photo)
        if self.device == "cpu":
            if run.precision != "FP32":
                log_precision_gain(info.name, run.precision, engine, self.engine(), row)
            return LoadedModel(info, engine, self, row)

        def every_batch_size() -> Iterator[Tensors]:
            """cuDNN makes a plan for each shape, in each thread."""
            yield row
            for size in range(2, min(rows, _MOST_WARMED_ROWS) + 1):
                yield among_others(row, size)

        return LoadedModel(info, engine, self, row, self.device, every_batch_size)


def opened(
    load: Callable[[ModelSpec, str], TorchModel], spec: ModelSpec, device: str
) -> TorchModel:
    torch.set_num_threads(cpu_count())  # torch counts the node's cores, not the container's
    return with_padded_boxes(load(spec, device), spec.overrides)


def analysed(load: Callable[[ModelSpec, str], TorchModel], spec: ModelSpec, device: str) -> Eager:
    """Loads a module, and runs it to learn what it does not state."""
    model = opened(load, spec, device)
    own = [key for key in ("recipe", "labels", "scores") if getattr(model.facts, key)]
    stated = model.facts.noting(**dict.fromkeys(own, "the model states it"))
    stated = stated.noting(**model.facts.origins)
    eager = _probed(model, stated, spec, device)
    seen = inspect(model.module, eager.arguments())
    if not model.from_library:
        _check_mode(model, " and ".join(seen.layers_in_training), spec.name)
        if (fitted := _with_own_preprocessing(eager, stated, spec)) != stated:
            eager = _probed(model, fitted, spec, device)
    # A conversion takes seconds, so a model that doesn't fit its settings is refused first.
    check_contract(resolve(spec.name, eager.facts, spec.overrides), eager.trials)
    facts = with_observed_scores(
        eager.facts, eager.engine(), eager.trials[0], seen.squashed_outputs, seen.plain_outputs
    )
    # An exported NMS loop is unrolled for a fixed batch size, which the trials can't detect.
    is_unrolled = model.is_saved_graph and seen.calls_nms
    return replace(eager, facts=facts.observing(max_rows=1) if is_unrolled else facts)


def _probed(model: TorchModel, stated: Facts, spec: ModelSpec, device: str) -> Eager:
    plain = replace(model, fixed_rows=None)
    limits = model.fixed_rows, model.example_shapes, model.max_rows
    facts, trials = probe(_engine(plain, device), stated, spec, *limits)
    return Eager(plain if facts.inputs == stated.inputs else model, facts, trials, device)


def _check_mode(model: TorchModel, layers: str, name: str) -> None:
    if layers and model.is_saved_graph:
        raise StartupError(
            f"it was saved in training mode, so its {layers} would change the answers; "
            "call eval() on the model before exporting or tracing it"
        )
    if layers:  # its own code asks for this, as Monte Carlo dropout does
        log.warning("%s: its %s acts as in training, even after eval()", name, layers)


def _with_own_preprocessing(eager: Eager, stated: Facts, spec: ModelSpec) -> Facts:
    info = resolve_task(eager.facts, spec.overrides)
    default = default_recipe(info)
    keeps_its_own = stated.recipe and not spec.overrides.drops_stated_recipe
    if keeps_its_own or len(info.inputs) > 1 or not (info.recipe and default):
        return stated
    (example,) = eager.arguments()
    return with_own_preprocessing(stated, default, info.inputs[0], eager.model.module, example)


def _use_channels_last(eager: Eager) -> None:
    """Convolutions run faster in this layout, but code that calls `view` may break on it."""
    filters = [weight for weight in eager.model.module.parameters() if weight.dim() == 4]
    if not filters:
        return
    _lay_out(filters, torch.channels_last)
    try:
        unchanged = not disagreement(eager.engine(), eager.trials[-2:])
    except Exception:  # it is the user's code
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
