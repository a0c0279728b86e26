"""Each image's answer is the boxes that were found in it, the best first."""

from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

import numpy as np

from pixrelay.errors import ModelError
from pixrelay.evaluation.agreement import LIKELY, Agreement, Entry, class_of
from pixrelay.imaging.geometry import EDGES, Placement
from pixrelay.model.facts import Traits
from pixrelay.model.info import ModelInfo
from pixrelay.protocol.options import share_of
from pixrelay.protocol.request import Reply, top_k_of
from pixrelay.protocol.schema import INTEGER, LABEL, NUMBER, array_of, query_parameter, record
from pixrelay.settings import BoxLayout
from pixrelay.tasks import tiles
from pixrelay.tasks.base import Shapes, Specs, Task, shapes_of
from pixrelay.tasks.box_checks import impossible_values, nonsense_in
from pixrelay.tasks.box_layouts import LAYOUTS, advice, layout_of
from pixrelay.tensors import Array, element_total

_THRESHOLD, _TOP_K = 0.5, 100
_MOST_KEPT = 1000  # by NMS, which costs this many passes over the candidates
_BYTES_A_BOX = 1000  # in an answer
_NEAR_SCORES = 0.1  # a box with 0.53 in one build and 0.48 in the other was found by both
_SAME_PLACE = 0.5  # the least IoU for two boxes to match


class Detection(Task):
    schema = array_of(
        record(label=LABEL, index=INTEGER, score=NUMBER, box=record(**dict.fromkeys(EDGES, NUMBER)))
    )
    parameters = (
        query_parameter("threshold", "Boxes must score more.", _THRESHOLD, minimum=0, maximum=1),
        query_parameter("top_k", "Most boxes for each image.", _TOP_K, minimum=1),
        *tiles.PARAMETERS,
    )
    is_spatial = drops_outputs = True

    def __init__(self, options: Mapping[str, str]) -> None:
        self.threshold = share_of(options, "threshold", default=_THRESHOLD)
        self.top_k = top_k_of(options, _TOP_K)

    @classmethod
    def fit(cls, info: ModelInfo, observed: Specs) -> ModelInfo:
        info = super().fit(info, observed)
        layout, _ = layout_of(info, shapes_of(info.outputs))
        return info if info.box_layout else info.decided("its outputs' names", box_layout=layout)

    @staticmethod
    def outputs_used(model: Traits, shapes: Shapes) -> list[str]:
        return list(layout_of(model, shapes)[1])

    @staticmethod
    def agreement(info: ModelInfo) -> Agreement:
        return _SameBoxes(info)

    @classmethod
    def check_trial(cls, reply: Reply) -> None:
        name, used = layout_of(reply.info, shapes := shapes_of(reply.outputs))
        if problem := _nonsense(reply, name, used):
            likely = [
                other
                for other, layout in LAYOUTS.items()
                if (read := layout.outputs(shapes, 0)) and not _nonsense(reply, other, read)
            ]
            raise ModelError(f"with box_layout {name}, {problem}. {advice(likely)}")
        cls({}).answers(reply)  # each class that it finds must have a label

    def answers(self, reply: Reply) -> Any:
        name, used = layout_of(reply.info, shapes_of(reply.outputs))
        return [self._answer(name, *image, reply.info) for image in _images(reply, used)]

    def memory(self, reply: Reply) -> int:
        return _BYTES_A_BOX * min(element_total(reply.outputs), self.top_k * len(reply.placements))

    def _answer(
        self, name: BoxLayout, rows: Sequence[Array], placement: Placement, info: ModelInfo
    ) -> list[dict[str, Any]]:
        layout = LAYOUTS[name]
        if problem := impossible_values(found := layout.candidates(rows, placement.tensor)):
            raise ModelError(f"with box_layout {name}, {problem}; see box_layout in --config")
        (passing,) = np.nonzero(found.scores > self.threshold)
        best_first = passing[np.argsort(-found.scores[passing], kind="stable")]
        boxes, scores, classes = (values[best_first] for values in found)
        if not np.isfinite(boxes).all():
            raise ModelError("the model's boxes are not finite")
        in_photo = placement.boxes_to_photo(boxes).round(2)
        # Drop boxes in the padding.
        (kept,) = np.nonzero((in_photo[:, 2:] > in_photo[:, :2]).all(1))
        if (iou := layout.nms_iou if info.nms_iou is None else info.nms_iou) is not None:
            kept = _without_duplicates(boxes, classes, kept, iou, min(self.top_k, _MOST_KEPT))
        return [
            {
                "label": _label(classes[i], info.labels),
                "index": int(classes[i]),
                "score": scores[i],
                "box": dict(zip(EDGES, in_photo[i].tolist(), strict=True)),
            }
            for i in kept[: self.top_k]
        ]


def _images(reply: Reply, used: Sequence[str]) -> list[tuple[Sequence[Array], Placement]]:
    """Each image's rows of those outputs, and its place in the tensor."""
    outputs = [reply.outputs[name] for name in used]
    if outputs[0].ndim == 2:  # of a model that takes one image at a time
        outputs = [output[np.newaxis] for output in outputs]
    if any(o.dtype == object or len(o) != len(reply.placements) for o in outputs):
        raise ModelError("the model did not give a row of numbers for each image")
    return [(rows, reply.placements[i]) for i, rows in enumerate(zip(*outputs, strict=True))]


def _nonsense(reply: Reply, name: BoxLayout, used: Sequence[str]) -> str | None:
    problems = (nonsense_in(name, rows, place.tensor) for rows, place in _images(reply, used))
    return next(filter(None, problems), None)


def _label(index: Any, labels: tuple[str, ...] | None) -> str | None:
    if labels and index >= len(labels):
        raise ModelError(f"there are {len(labels)} labels, but the model gives class {index:g}")
    return labels[int(index)] if labels else None


def _without_duplicates(boxes: Array, classes: Array, left: Array, iou: float, most: int) -> Array:
    """Non-maximum suppression within each class. `left` holds the box indexes, best first."""
    kept: list[int] = []
    while len(left) and len(kept) < most:
        kept.append(best := left[0])
        left = left[1:]
        repeats = classes[left] == classes[best]
        repeats[repeats] = _overlaps(boxes[best], boxes[left[repeats]]) > iou
        left = left[~repeats]
    return np.array(kept, int)


def _overlaps(box: Array, others: Array) -> Array:
    """The intersection over the union with each."""
    sides = np.minimum(box[2:], others[:, 2:]) - np.maximum(box[:2], others[:, :2])
    shared = sides.clip(0).prod(1)
    areas = (box[2:] - box[:2]).prod() + (others[:, 2:] - others[:, :2]).prod(1)
    shares: Array = shared / (areas - shared)
    return shares


class _SameBoxes(Agreement):
    measure = "share of boxes that both find"
    options: ClassVar[dict[str, Any]] = {"threshold": LIKELY - _NEAR_SCORES}

    def add(self, first: list[Entry], second: list[Entry]) -> None:
        unmatched, both, either = [*second], 0, 0
        for entry in first:
            if match := _best_match(entry, unmatched):
                unmatched.remove(match)
            low, high = sorted((entry["score"], match["score"] if match else 0))
            if high > LIKELY:
                both, either = both + (low > min(LIKELY, high - _NEAR_SCORES)), either + 1
        self._counts.append((both, either + sum(each["score"] > LIKELY for each in unmatched)))


def _best_match(entry: Entry, others: list[Entry]) -> Entry | None:
    if not (alike := [other for other in others if class_of(other) == class_of(entry)]):
        return None
    boxes = np.array([[each["box"][edge] for edge in EDGES] for each in (entry, *alike)])
    shared = _overlaps(boxes[0], boxes[1:])
    return alike[int(shared.argmax())] if shared.max() >= _SAME_PLACE else None
