"""The output layouts of detectors, each parsed into one common form."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from pixrelay.errors import ModelError
from pixrelay.model.facts import Traits
from pixrelay.settings import BoxLayout
from pixrelay.tasks.base import Shapes, listed
from pixrelay.tensors import Array

Size = tuple[int, int]  # a tensor's width and height
# Given the label count (0: unknown); empty if no fit.
Outputs = Callable[[Shapes, int], Sequence[str]]

_AS_ULTRALYTICS = {"size": 640, "antialias": False, "mean": 0, "std": 1}
LETTERBOX = _AS_ULTRALYTICS | {"mode": "pad", "background": 114}
# As transformers, DETR's own repository and RF-DETR call them.
_QUERY_NAMES = ("logits", "pred_boxes"), ("pred_logits", "pred_boxes"), ("labels", "dets")
_YOLOX_STRIDES = (8, 16, 32), (8, 16, 32, 64)


class Candidates(NamedTuple):
    boxes: Array  # rows of xmin, ymin, xmax and ymax
    scores: Array
    classes: Array


@dataclass(frozen=True)
class Layout:
    form: str  # for messages
    makers: str  # the models that have it, so that a user can tell similar layouts apart
    outputs: Outputs
    read: Callable[..., Candidates]  # takes one image's row of each of those outputs
    is_named: bool = False  # its outputs' names and ranks allow no other reading
    is_relative: bool = False  # its boxes are in shares of the tensor's sides, not in pixels
    decode: Callable[[Array, Size], Array] | None = None  # makes its table ready for `read`
    nms_iou: float | None = None  # None: the model leaves no duplicates
    # The recipe fields that such models are trained with. The size is for a dynamic input.
    recipe: Mapping[str, Any] = field(default_factory=dict)

    def candidates(self, rows: Iterable[Array], tensor: Size) -> Candidates:
        """Every box of one image, in the tensor's pixels."""
        first, *others = (row.astype(np.float32, copy=False) for row in rows)
        with np.errstate(invalid="ignore", over="ignore"):
            found = self.read(self.decode(first, tensor) if self.decode else first, *others)
        return found._replace(boxes=found.boxes * np.tile(tensor, 2)) if self.is_relative else found


def layout_of(info: Traits, shapes: Shapes) -> tuple[BoxLayout, Sequence[str]]:
    """The layout and the outputs that it reads. A layout is never guessed from shapes alone."""
    labels, stated = len(info.labels or ()), info.box_layout
    for name in [stated] if stated else [name for name in LAYOUTS if LAYOUTS[name].is_named]:
        if outputs := LAYOUTS[name].outputs(shapes, labels):
            return name, outputs
    found = f"the model gives {listed(shapes)}"
    if stated and LAYOUTS[stated].outputs(shapes, 0):
        raise ModelError(
            f"box_layout {stated} is {LAYOUTS[stated].form}, but {found}, and C is {labels} "
            "labels. Each of the model's classes needs a label, even one that it never gives"
        )
    # A list of labels may be one short or long, so its length must not narrow the choice.
    alike = [n for n, each in LAYOUTS.items() if any(each.outputs(shapes, c) for c in (0, labels))]
    if stated:
        raise ModelError(
            f"box_layout {stated} is {LAYOUTS[stated].form}, but {found}. {advice(alike)}"
        )
    if alike:
        raise ModelError(f"{found}, which doesn't show how to read its boxes. {advice(alike)}")
    forms = "; ".join(f"{name} is {layout.form}" for name, layout in LAYOUTS.items())
    raise ModelError(f"{found}, which no box_layout fits ({forms}). {advice([])}")


def advice(names: Iterable[BoxLayout]) -> str:
    """Each layout is offered only for the models that are known to have it."""
    hook = "give --task raw, and make its boxes in a postprocess hook"
    if offers := "; ".join(f"{name} if it is {LAYOUTS[name].makers}" for name in names):
        return f"State its box_layout in --config: {offers}. For any other model, {hook}"
    return f"To serve it, {hook}"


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


def _rtdetr(table: Array) -> Candidates:
    """Newer exports give a score and a class, and older ones a score for each class.

    With two classes both have six columns, but a sigmoid doesn't give only whole numbers.
    """
    if table.shape[1] == 6 and not (table[:, 5] % 1).any():
        return Candidates(_corners(table), table[:, 4], table[:, 5])
    return _best(table, table[:, 4:])


def _with_objectness(table: Array) -> Candidates:
    return _best(table, table[:, 4:5] * table[:, 5:])


def _from_grid(table: Array, tensor: Size) -> Array:
    """YOLOX gives each cell's offset and the logarithms of its box's sides, in cells."""
    width, height = tensor
    for strides in _YOLOX_STRIDES:
        grids = [np.indices((height // s, width // s)).reshape(2, -1)[::-1].T for s in strides]
        if len(cells := np.vstack(grids)) == len(table):
            steps = np.repeat(strides, [len(grid) for grid in grids])[:, np.newaxis]
            boxes = np.hstack([table[:, :2] + cells, np.exp(table[:, 2:4])]) * steps
            return np.hstack([boxes, table[:, 4:]], dtype=np.float32)
    raise ModelError(f"its {len(table)} boxes don't fill YOLOX's grids at {width} x {height}")


def _queries(spare: int) -> Outputs:
    def outputs(shapes: Shapes, labels: int) -> Sequence[str]:
        for names in _QUERY_NAMES:
            match [shapes.get(name) for name in names]:
                case [_, _, count], [_, _, 4] if count > spare and labels in (0, count - spare):
                    return names
        return ()

    return outputs


def _three_lists(shapes: Shapes, labels: int) -> Sequence[str]:
    match shapes.get("boxes"), shapes.get("scores"), shapes.get("labels"):
        case ([_, _, 4], [_, _], [_, _]) | ([_, 4], [_], [_]):
            return "boxes", "scores", "labels"
    return ()


def _two_lists(shapes: Shapes, labels: int) -> Sequence[str]:
    match shapes.get("dets"), shapes.get("labels"):
        case [_, _, 5], [_, _]:
            return "dets", "labels"
    return ()


def _table(fits: Callable[[int, int, int], bool]) -> Outputs:
    def outputs(shapes: Shapes, labels: int) -> Sequence[str]:
        if any(named(shapes, 0) for named in (_queries(0), _three_lists, _two_lists)):
            return ()
        tables = [(name, shape) for name, shape in shapes.items() if len(shape) == 3]
        return [name for name, shape in tables[:1] if fits(shape[1], shape[2], labels)]

    return outputs


def _has_classes(fields: int, anchors: int, labels: int, before: int) -> bool:
    """Without labels, the axes are told apart by there being more anchors than fields."""
    return fields == before + labels if labels else before < fields and not 0 < anchors <= fields


_ROWS_WITH_OBJECTNESS = _table(lambda rows, columns, labels: _has_classes(columns, rows, labels, 5))

LAYOUTS: dict[BoxLayout, Layout] = {
    "detr": Layout(
        "logits [N, K, C+1] and pred_boxes [N, K, 4]",
        "the original DETR, YOLOS or Table Transformer",
        _queries(1),
        _detr,
        is_relative=True,
    ),
    "detr_sigmoid": Layout(
        "logits [N, K, C] and pred_boxes [N, K, 4]",
        "RF-DETR, RT-DETR, D-FINE, or Conditional or Deformable DETR",
        _queries(0),
        _detr_sigmoid,
        is_relative=True,
    ),
    "torchvision": Layout(
        "boxes [N, K, 4], scores [N, K] and labels [N, K]",
        "torchvision's, or the export of D-FINE's or RT-DETR's own repository",
        _three_lists,
        Candidates,
        is_named=True,
    ),
    "mmdeploy": Layout(
        "dets [N, K, 5] and labels [N, K]",
        "mmdeploy's export",
        _two_lists,
        lambda dets, labels: Candidates(dets[:, :4], dets[:, 4], labels),
        is_named=True,
    ),
    "yolov5": Layout(
        "[N, K, 5+C]",
        "YOLOv5 from its own repository, YOLOv6 or YOLOv7",
        _ROWS_WITH_OBJECTNESS,
        _with_objectness,
        nms_iou=0.45,
        recipe=LETTERBOX,
    ),
    "yolox": Layout(
        "[N, K, 5+C]",
        "YOLOX, exported without --decode_in_inference",
        _ROWS_WITH_OBJECTNESS,
        _with_objectness,
        decode=_from_grid,
        nms_iou=0.45,
        recipe=LETTERBOX | {"mode": "corner", "channels": "BGR", "scale": 1},
    ),
    "yolov8": Layout(
        "[N, 4+C, K]",
        "a detector of Ultralytics, such as YOLOv8 or YOLO11, or YOLOv9",
        _table(lambda rows, columns, labels: _has_classes(rows, columns, labels, 4)),
        lambda table: _best(table.T, table.T[:, 4:]),
        nms_iou=0.7,
        recipe=LETTERBOX,
    ),
    "yolov10": Layout(
        "[N, K, 6]",
        "YOLOv10, or another YOLO of Ultralytics that was exported end to end or with nms=True",
        _table(lambda rows, columns, labels: columns == 6),
        lambda table: Candidates(table[:, :4], table[:, 4], table[:, 5]),
        recipe=LETTERBOX,
    ),
    "rtdetr": Layout(
        "[N, K, 6] or [N, K, 4+C]",
        "Ultralytics' RT-DETR",
        _table(
            lambda rows, columns, labels: columns == 6 or _has_classes(columns, rows, labels, 4)
        ),
        _rtdetr,
        is_relative=True,
        recipe=_AS_ULTRALYTICS | {"mode": "squash"},
    ),
}
