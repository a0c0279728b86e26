"""The forms in which detectors give their boxes, each read into one."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from pixrelay.errors import ModelError
from pixrelay.model.facts import Traits
from pixrelay.settings import BoxLayout
from pixrelay.tasks.base import Shapes, listed
from pixrelay.tensors import Array

_LETTERBOX = {
    "size": 640,
    "mode": "pad",
    "background": 114,
    "antialias": False,
    "mean": 0,
    "std": 1,
}


class Candidates(NamedTuple):
    boxes: Array  # rows of xmin, ymin, xmax and ymax
    scores: Array
    classes: Array


@dataclass(frozen=True)
class Layout:
    form: str  # for messages
    outputs: Callable[[Shapes, int], Sequence[str]]  # none if they don't fit so many labels, or 0
    read: Callable[..., Candidates]  # from one image's rows of those
    is_relative: bool = False  # its boxes are in shares of the tensor's sides, not in pixels
    nms_iou: float | None = None  # None: the model leaves no duplicates
    # The fields of its trainers' recipe. The size is for an input that leaves it free.
    recipe: Mapping[str, Any] = field(default_factory=dict)


def layout_of(info: Traits, shapes: Shapes) -> tuple[BoxLayout, Sequence[str]]:
    """With the outputs that it reads."""
    labels = len(info.labels or ())
    # YOLO's outputs have no names, and its photos a recipe of their own, so it is never guessed.
    named: list[BoxLayout] = ["torchvision", "detr", "detr_sigmoid"] if labels else ["torchvision"]
    for name in [info.box_layout] if info.box_layout else named:
        if outputs := LAYOUTS[name].outputs(shapes, labels):
            return name, outputs
    found = f"the model gives {listed(shapes)}" + (f", and C is {labels} labels" if labels else "")
    if info.box_layout:
        raise ModelError(f"box_layout {name} is {LAYOUTS[name].form}, but {found}")
    forms = "; ".join(f"{name} is {layout.form}" for name, layout in LAYOUTS.items())
    raise ModelError(f"{found}. State its box_layout in --config: {forms}")


def _corners(centred: Array) -> Array:
    centres, sides = centred[:, :2], centred[:, 2:4]
    return np.hstack([centres - sides / 2, centres + sides / 2])


def _best(boxes: Array, scores: Array) -> Candidates:
    """Each box with its likeliest class."""
    return Candidates(_corners(boxes), scores.max(1), scores.argmax(1))


def _detr(logits: Array, boxes: Array) -> Candidates:
    """The last class stands for no object."""
    weights = np.exp(logits - logits.max(1, keepdims=True))
    return _best(boxes, weights[:, :-1] / weights.sum(1, keepdims=True))


def _detr_sigmoid(logits: Array, boxes: Array) -> Candidates:
    """A box counts once for each class."""
    queries, classes = np.indices(logits.shape).reshape(2, -1)
    return Candidates(_corners(boxes)[queries], np.exp(-np.logaddexp(0, -logits.ravel())), classes)


def _queries(spare: int) -> Callable[[Shapes, int], Sequence[str]]:
    def outputs(shapes: Shapes, labels: int) -> Sequence[str]:
        match shapes.get("logits"), shapes.get("pred_boxes"):
            case [_, _, classes], [_, _, 4] if classes > spare and labels in (0, classes - spare):
                return "logits", "pred_boxes"
        return ()

    return outputs


def _three_lists(shapes: Shapes, labels: int) -> Sequence[str]:
    match shapes.get("boxes"), shapes.get("scores"), shapes.get("labels"):
        case ([_, _, 4], [_, _], [_, _]) | ([_, 4], [_], [_]):
            return "boxes", "scores", "labels"
    return ()


def _table(fits: Callable[[int, int, int], bool]) -> Callable[[Shapes, int], Sequence[str]]:
    def outputs(shapes: Shapes, labels: int) -> Sequence[str]:
        tables = [(name, shape) for name, shape in shapes.items() if len(shape) == 3]
        return [name for name, shape in tables[:1] if fits(shape[1], shape[2], labels)]

    return outputs


def _has_classes(fields: int, anchors: int, labels: int, before: int) -> bool:
    """Without labels, only there being more anchors than fields shows which is which."""
    return fields == before + labels if labels else before < fields and not 0 < anchors <= fields


LAYOUTS: dict[BoxLayout, Layout] = {
    "detr": Layout("logits [N, K, C+1] and pred_boxes [N, K, 4]", _queries(1), _detr, True),
    "detr_sigmoid": Layout(
        "logits [N, K, C] and pred_boxes [N, K, 4]", _queries(0), _detr_sigmoid, True
    ),
    "torchvision": Layout(
        "boxes [N, K, 4], scores [N, K] and labels [N, K]", _three_lists, Candidates
    ),
    "yolov5": Layout(
        "[N, K, 5+C]",
        _table(lambda rows, columns, labels: _has_classes(columns, rows, labels, 5)),
        lambda table: _best(table, table[:, 4:5] * table[:, 5:]),
        nms_iou=0.45,
        recipe=_LETTERBOX,
    ),
    "yolov8": Layout(
        "[N, 4+C, K]",
        _table(lambda rows, columns, labels: _has_classes(rows, columns, labels, 4)),
        lambda table: _best(table.T, table.T[:, 4:]),
        nms_iou=0.7,
        recipe=_LETTERBOX,
    ),
    "yolov10": Layout(
        "[N, K, 6]",
        _table(lambda rows, columns, labels: columns == 6),
        lambda table: Candidates(table[:, :4], table[:, 4], table[:, 5]),
        recipe=_LETTERBOX,
    ),
}
