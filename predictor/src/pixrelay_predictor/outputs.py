"""Joins what is stated about a model with what it was seen to do."""

import logging
from dataclasses import replace

from pixrelay.errors import ModelError, StartupError
from pixrelay.model.config import describe
from pixrelay.model.contract import TensorSpec, conform_outputs
from pixrelay.model.info import ModelInfo
from pixrelay.settings import DescriptionSettings
from pixrelay.tensors import Tensors
from pixrelay_predictor.engines import Engine
from pixrelay_predictor.engines.adapters import Renamed

log = logging.getLogger(__name__)


def complete(
    stated: ModelInfo, learned: tuple[TensorSpec, ...], settings: DescriptionSettings
) -> ModelInfo:
    """The description with its outputs filled in, and with labels only if they fit them."""
    info = describe(stated, settings)
    info = replace(info, outputs=info.outputs or learned)
    scores = info.outputs[0].shape if info.outputs else ()
    if scores[-1:] == (-1,) and len(learned) == 1:
        scores = learned[0].shape
    if not info.labels or len(scores) != 2 or scores[1] in (-1, len(info.labels)):
        return info
    if info.labels != stated.labels:
        raise StartupError(
            f"there are {len(info.labels)} labels, but the model scores {scores[1]} classes"
        )
    log.info(
        "%s scores %d classes, not its architecture's %d; name them with --labels",
        *(info.name, scores[1], len(info.labels)),
    )
    return complete(replace(stated, labels=None, task="raw"), learned, settings)


def hold_to(info: ModelInfo, engine: Engine, seen: list[Tensors]) -> Engine:
    """The engine with the contract's output names. Outputs that it was `seen` to give must fit."""
    own, wanted = list(seen[0]), [spec.name for spec in info.outputs]
    if not wanted:
        return engine
    by_position = len(own) == len(wanted) and not set(wanted) <= set(own)
    names = dict(zip(wanted, own if by_position else wanted, strict=True))
    if not set(names.values()) <= set(own):
        raise StartupError(f"the contract lists the outputs {wanted}, but the model gives {own}")
    for outputs in seen:
        try:
            conform_outputs({k: outputs[v] for k, v in names.items() if v in outputs}, info.outputs)
        except ModelError as error:
            raise StartupError(f"in its warm-up, {error}") from None
    return engine if own == wanted else Renamed(engine, names)
