"""Applies the reshapes of a config.pbtxt to a loaded model."""

from collections.abc import Sequence
from dataclasses import replace

from pixrelay.errors import StartupError
from pixrelay.model.contract import TensorSpec
from pixrelay.model.info import ModelInfo
from pixrelay.tasks import task_of
from pixrelay.tensors import Tensors
from pixrelay_predictor.artifact import LoadedModel
from pixrelay_predictor.engines import Engine
from pixrelay_predictor.engines.adapters import Adapter
from pixrelay_predictor.spec import Reshape


class _Reshaped(Adapter):
    def __init__(self, engine: Engine, reshapes: Sequence[Reshape]) -> None:
        super().__init__(engine)
        self._inputs = {each.name: each for each in reshapes if each.is_input}
        self._outputs = {each.name: each for each in reshapes if not each.is_input}

    def run(self, inputs: Tensors, *, alone: bool) -> Tensors:
        outputs = self.engine.run(_applied(self._inputs, inputs), alone=alone)
        return _applied(self._outputs, outputs)


def _applied(reshapes: dict[str, Reshape], tensors: Tensors) -> Tensors:
    return {name: reshapes[name](a) if name in reshapes else a for name, a in tensors.items()}


def reshaped(model: LoadedModel, reshapes: Sequence[Reshape]) -> LoadedModel:
    if not (kept := _kept(model.info, reshapes)):
        return model
    info = reshaped_info(model.info, kept)
    return replace(model, info=info, engine=_Reshaped(model.engine, kept), lane_warm_up=tuple)


def _kept(info: ModelInfo, reshapes: Sequence[Reshape]) -> list[Reshape]:
    """Drops the reshapes of any tensor that config.yaml gives another name or shape."""
    specs = {True: info.inputs, False: info.outputs}
    return [
        r for r in reshapes if (r.name, r.own) in [(s.name, s.shape) for s in specs[r.is_input]]
    ]


def reshaped_info(info: ModelInfo, reshapes: Sequence[Reshape]) -> ModelInfo:
    if not (kept := _kept(info, reshapes)):
        return info
    specs = {True: info.inputs, False: info.outputs}
    if task_of(info).drops_outputs and not all(each.is_input for each in kept):
        raise StartupError(f"an output's reshape can't go with the task {info.task}; take it out")

    def as_seen(is_input: bool) -> tuple[TensorSpec, ...]:
        seen = {each.name: each.seen for each in kept if each.is_input == is_input}
        return tuple(replace(s, shape=seen.get(s.name, s.shape)) for s in specs[is_input])

    inputs, outputs = as_seen(True), as_seen(False)
    has_rows = all(each.seen[:1] == each.own[:1] == (-1,) for each in kept)
    takes_images = len(inputs[0].shape) < 5 and inputs[0].shape[-3:] == info.inputs[0].shape[-3:]
    return replace(
        info,
        inputs=inputs,
        outputs=outputs,
        recipe=info.recipe if takes_images else None,
        max_batch_size=info.max_batch_size if has_rows else 0,
    )
