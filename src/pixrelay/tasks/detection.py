"""Each image's answer is the boxes that were found in it, the best first."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from pixrelay.errors import ModelError
from pixrelay.evaluation.agreement import Agreement
from pixrelay.imaging import run_lengths
from pixrelay.imaging.geometry import EDGES, Placement, overlaps
from pixrelay.imaging.instance_masks import Patch
from pixrelay.model.facts import BoxDetails, Traits
from pixrelay.model.info import ModelInfo
from pixrelay.process.threads import stop_if_abandoned
from pixrelay.protocol.options import share_of
from pixrelay.protocol.request import Reply, top_k_of
from pixrelay.protocol.schema import (
    INTEGER,
    KEYPOINTS,
    LABEL,
    NUMBER,
    STRING,
    array_of,
    query_parameter,
    record,
    with_optional,
)
from pixrelay.settings import BoxLayout
from pixrelay.tasks import tiles
from pixrelay.tasks.base import Shapes, Specs, Task, shapes_of
from pixrelay.tasks.box_agreement import SameBoxes
from pixrelay.tasks.box_checks import impossible_values, nonsense_in
from pixrelay.tasks.box_details import (
    box_outputs,
    box_shapes,
    detail_outputs,
    detail_rows,
    keypoints_for,
    named_details,
    patch_for,
)
from pixrelay.tasks.box_layouts import LAYOUTS, advice, layout_of
from pixrelay.tensors import Array, Tensors, byte_total, element_total

_THRESHOLD, _TOP_K = 0.5, 100
_MOST_KEPT = 1000  # by NMS, which costs this many passes over the candidates
_BYTES_A_BOX, _BYTES_A_KEYPOINT = 1000, 500  # in an answer
_BYTES_A_RUN = 12  # of a mask: up to three characters, as a string and on their way into JSON
_BYTES_TO_ENCODE_A_RUN = 120
_BYTES_FOR_A_BAND = 4 << 20  # of a mask's columns
_BYTES_FOR_SMOOTH_MASKS = 4 << 20  # a hundred that are each 1,000 pixels wide

_BOX = record(label=LABEL, index=INTEGER, score=NUMBER, box=record(**dict.fromkeys(EDGES, NUMBER)))
_MASK = record(size=array_of(INTEGER, 2), counts=STRING) | {
    "description": "COCO's compressed run lengths over the upright photo. `size` is [H, W]."
}


class _Found(NamedTuple):
    """A box of an answer, and where its details are in the outputs."""

    entry: dict[str, Any]
    candidate: int
    in_tensor: Array


class Detection(Task):
    schema = array_of(with_optional(_BOX, mask=_MASK, keypoints=KEYPOINTS))
    parameters = (
        query_parameter("threshold", "Boxes must score more.", _THRESHOLD, minimum=0, maximum=1),
        query_parameter("top_k", "Most boxes for each image.", _TOP_K, minimum=1),
        *tiles.PARAMETERS,
    )
    is_spatial = drops_outputs = True

    def __init__(self, options: Mapping[str, str]) -> None:
        self.threshold = share_of(options, "threshold", default=_THRESHOLD)
        self.top_k = top_k_of(options, _TOP_K)
        self.options = {"threshold": str(self.threshold), "top_k": str(self.top_k)}

    @classmethod
    def fit(cls, info: ModelInfo, observed: Specs) -> ModelInfo:
        shapes = shapes_of(info.outputs or observed)
        layout, _ = layout_of(info, box_shapes(info, shapes))
        if layout == "torchvision" and not info.box_details:
            info = replace(info, box_details=named_details(info, shapes))
        info = super().fit(info, observed)
        return info if info.box_layout else info.decided("its outputs' names", box_layout=layout)

    @staticmethod
    def outputs_used(model: Traits, shapes: Shapes) -> list[str]:
        return [*layout_of(model, box_shapes(model, shapes))[1], *detail_outputs(model, shapes)]

    @staticmethod
    def answers_on_predictor(model: Traits) -> bool:
        return model.has_instance_masks

    @staticmethod
    def agreement(info: ModelInfo) -> Agreement:
        return SameBoxes(info)

    @classmethod
    def check_trial(cls, reply: Reply) -> None:
        plain = _without_details(reply)
        name, used = layout_of(reply.info, shapes := shapes_of(plain.outputs))
        if problem := _nonsense(plain, name, used):
            likely = [
                other
                for other, layout in LAYOUTS.items()
                if (read := layout.outputs(shapes, 0)) and not _nonsense(plain, other, read)
            ]
            raise ModelError(f"with box_layout {name}, {problem}. {advice(likely)}")
        cls({}).answers(reply)  # each class that it finds must have a label

    def answers(self, reply: Reply) -> Any:
        if not (details := reply.info.box_details):
            return [[box.entry for box in boxes] for boxes, *_ in self._found(reply)]
        return [[*_with_details(details, *image)] for image in self._found(reply)]

    def memory(self, reply: Reply) -> int:
        most = min(self.top_k, _MOST_KEPT) if reply.info.box_details else self.top_k
        boxes = min(element_total(reply.outputs), most * len(reply.placements))
        return boxes * _bytes_a_box(reply.info)

    @staticmethod
    def usual_memory(model: Traits, boxes: int, output_bytes: int) -> int:
        """`memory` and `scratch` for one image, before it is seen. Ragged masks take more."""
        scratch = _BYTES_FOR_SMOOTH_MASKS + _BYTES_FOR_A_BAND + output_bytes
        return boxes * _bytes_a_box(model) + (scratch if model.has_instance_masks else 0)

    def scratch(self, reply: Reply) -> int:
        """A ragged mask takes a hundred times a smooth one's text, so each is measured first."""
        if not (details := reply.info.box_details) or not details.masks:
            return 0
        runs = [
            patch.most_edges()
            for boxes, rows, placement in self._found(reply)
            for box in boxes
            if (patch := _patch(details, box, rows, placement))
        ]
        for_masks = _BYTES_A_RUN * sum(runs) + _BYTES_TO_ENCODE_A_RUN * max(runs, default=0)
        return for_masks + _BYTES_FOR_A_BAND + byte_total(reply.outputs)

    def _found(self, reply: Reply) -> Iterator[tuple[list[_Found], Tensors, Placement]]:
        """For each image: its boxes, the rows of their details, and its place in the tensor."""
        plain, info = _without_details(reply), reply.info
        name, used = layout_of(info, shapes_of(plain.outputs))
        for image, (rows, placement) in enumerate(_images(plain, used)):
            boxes = self._boxes(name, rows, placement, info)
            yield boxes, detail_rows(info, reply.outputs, image), placement

    def _boxes(
        self, name: BoxLayout, rows: Sequence[Array], placement: Placement, info: ModelInfo
    ) -> list[_Found]:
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
            _Found(
                {
                    "label": _label(classes[i], info.labels),
                    "index": int(classes[i]),
                    "score": scores[i],
                    "box": dict(zip(EDGES, in_photo[i].tolist(), strict=True)),
                },
                best_first[i],
                boxes[i],
            )
            for i in kept[: self.top_k]
        ]


def _bytes_a_box(model: Traits) -> int:
    details = model.box_details
    points = len(details.keypoints[0]) if details and details.keypoints else 0
    return _BYTES_A_BOX + points * _BYTES_A_KEYPOINT


def _without_details(reply: Reply) -> Reply:
    return replace(reply, outputs=box_outputs(reply.info, reply.outputs))


def _with_details(
    details: BoxDetails, boxes: list[_Found], rows: Tensors, placement: Placement
) -> Iterator[dict[str, Any]]:
    for box in boxes:
        entry = box.entry
        if details.masks:
            patch = _patch(details, box, rows, placement)
            mask = patch.run_lengths() if patch else None
            if not mask and details.masks == "prototypes":
                continue  # Ultralytics drops such a box, and torchvision keeps it
            entry["mask"] = mask or run_lengths.empty(placement.upright_size)
        if details.keypoints:
            names = details.keypoint_names(entry["index"])
            entry["keypoints"] = keypoints_for(names, rows, box.candidate, placement)
        yield entry


def _patch(details: BoxDetails, box: _Found, rows: Tensors, placement: Placement) -> Patch | None:
    assert details.masks
    stop_if_abandoned()
    return patch_for(details.masks, rows, box.candidate, box.in_tensor, placement)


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
        repeats[repeats] = overlaps(boxes[best], boxes[left[repeats]]) > iou
        left = left[~repeats]
    return np.array(kept, int)
