"""Joins what is stated about a model with what it was seen to do."""

import math
from collections.abc import Sequence
from dataclasses import replace

from pixrelay.errors import ModelError, StartupError
from pixrelay.model.config import describe
from pixrelay.model.contract import TensorSpec, conform_outputs
from pixrelay.model.info import ModelInfo
from pixrelay.settings import DescriptionSettings
from pixrelay.tasks import task_of
from pixrelay.tasks.box_layouts import layout_of
from pixrelay.tasks.embedding import VECTOR_NAMES
from pixrelay.tensors import FLOATS, Tensors
from pixrelay_predictor.engines import Engine
from pixrelay_predictor.engines.adapters import Renamed


def complete(
    stated: ModelInfo, learned: tuple[TensorSpec, ...], settings: DescriptionSettings
) -> ModelInfo:
    """The description with its outputs filled in, and with labels only if they fit them."""
    info = describe(stated, settings)
    if "texts" in stated.origins and info.labels != stated.labels:
        raise StartupError("its labels are encoded in it; give new ones to pixrelay optimize")
    if info.task not in ("classification", "raw"):
        return _for_task(info, learned)
    info = replace(info, outputs=info.outputs or learned)
    if "task" not in info.origins and info.task == "raw" and (hint := _better_task(info)):
        info = info.noting(task=f"the default; {hint}")
    scores = info.outputs[0].shape if info.outputs else ()
    if scores[-1:] == (-1,) and len(learned) == 1:
        scores = learned[0].shape
    if info.task == "classification" and info.recipe and _is_map(scores, info.labels):
        shape = f"its output is {list(scores[1:])} for each image, and not a row of classes"
        if info.origins.get("task", "").startswith("--"):
            raise StartupError(f"{shape}; use --task raw, segmentation or detection")
        return info.decided("; ".join(filter(None, (shape, _better_task(info)))), task="raw")
    classes = -1 if len(scores) < 2 or -1 in scores[1:] else math.prod(scores[1:])
    is_used = len(scores) == 2 or (info.task == "classification" and info.recipe)
    if not (info.labels and is_used) or classes in (-1, len(info.labels)):
        return info
    if info.labels != stated.labels:
        raise StartupError(
            f"there are {len(info.labels)} labels, but the model scores {classes} classes"
        )
    reason = f"it scores {classes} classes, not its architecture's {len(info.labels)}"
    return complete(replace(stated, task="raw").decided(reason, labels=None), learned, settings)


def _for_task(info: ModelInfo, learned: tuple[TensorSpec, ...]) -> ModelInfo:
    """Unless the user lists others, only its outputs are served: others would cross in vain."""
    specs = {spec.name: spec for spec in info.outputs or learned}
    shapes = {name: spec.shape for name, spec in specs.items()}
    try:
        used = [specs[name] for name in task_of(info).outputs_used(info, shapes)]
    except ModelError as error:
        raise StartupError(str(error)) from None
    if info.task == "segmentation" and used[0].dtype not in FLOATS:
        raise StartupError(f"a segmenter gives [N, C, H, W] as floats, and this one {used[0]}")
    if info.task == "detection" and not info.box_layout:
        info = info.decided("its outputs' names", box_layout=layout_of(info, shapes)[0])
    return replace(info, outputs=info.outputs or tuple(used))


def _better_task(info: ModelInfo) -> str:
    names = {spec.name for spec in info.outputs}
    if names & {"pred_boxes", "boxes"} or "detector" in info.origins:
        return "--task detection would answer with boxes"
    if vectors := [name for name in VECTOR_NAMES if name in names]:
        return f"--task embedding would answer with {vectors[0]}"
    first = info.outputs[0].shape if info.outputs else ()
    is_map = info.recipe and len(first) == 4 and 1 not in first[2:]
    return "--task segmentation would answer with masks" if is_map else ""


def _is_map(shape: Sequence[int], labels: tuple[str, ...] | None) -> bool:
    """As a segmenter gives. Several rows of classes are no map, if each class has a label."""
    sizes = [size for size in shape[1:] if size != 1]
    if not labels:
        return len(sizes) > 1 and len(shape) > 3
    return len(sizes) > 1 and (-1 in sizes or math.prod(sizes) != len(labels))


def own_names(info: ModelInfo, own: list[str]) -> dict[str, str]:
    """For each output that is served, the model's name for it."""
    wanted = [spec.name for spec in info.outputs] or own
    places = [f"output-{name.rpartition('__')[2]}" for name in wanted if "__" in name]
    if len({*places} & {*own}) == len(wanted):  # Triton's way to name a place, as in OUTPUT__1
        return dict(zip(wanted, places, strict=True))
    by_position = len(own) == len(wanted) and not set(wanted) <= set(own)
    return dict(zip(wanted, own if by_position else wanted, strict=True))


def hold_to(info: ModelInfo, engine: Engine, seen: list[Tensors]) -> Engine:
    """The engine with the contract's output names. Outputs that it was `seen` to give must fit."""
    own, wanted = list(seen[0]), [spec.name for spec in info.outputs]
    if not wanted:
        return engine
    names = own_names(info, own)
    if not set(names.values()) <= set(own):
        raise StartupError(f"the contract lists the outputs {wanted}, but the model gives {own}")
    for outputs in seen:
        try:
            conform_outputs({k: outputs[v] for k, v in names.items() if v in outputs}, info.outputs)
        except ModelError as error:
            raise StartupError(f"in its warm-up, {error}") from None
    return engine if own == wanted else Renamed(engine, names)
