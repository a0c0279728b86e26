"""Whether two detectors find the same boxes, with the same masks and keypoints."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from pixrelay.evaluation.agreement import LIKELY, Agreement, Entry, class_of
from pixrelay.evaluation.figures import Figure, share
from pixrelay.imaging import run_lengths
from pixrelay.imaging.geometry import EDGES, overlaps

_NEAR_SCORES = 0.1  # a box with 0.53 in one build and 0.48 in the other was found by both
_SAME_PLACE = 0.5  # the least IoU for two boxes to match
_SAME_SHAPE = 0.75  # the least IoU of their masks, and the least share of keypoints that are near
_NEAR_POINTS = 0.05  # of the box's diagonal


class SameBoxes(Agreement):
    measure = "share of boxes that both find"
    options: Mapping[str, Any] = {"threshold": LIKELY - _NEAR_SCORES}
    _saw_details = False

    def add(self, first: list[Entry], second: list[Entry]) -> None:
        unmatched, both, either = [*second], 0, 0
        for entry in first:
            if match := _best_match(entry, unmatched):
                unmatched.remove(match)
            low, high = sorted((entry["score"], match["score"] if match else 0))
            if high > LIKELY:
                both += bool(match and _both_find(low, high) and self._are_alike(entry, match))
                either += 1
        self._counts.append((both, either + sum(each["score"] > LIKELY for each in unmatched)))

    def figure(self) -> Figure:
        has_details = self._info.box_details or self._saw_details
        details = ", with the same mask or keypoints" if has_details else ""
        return share(self.measure + details, self._counts)

    def _are_alike(self, entry: Entry, match: Entry) -> bool:
        """Only a pipeline's answers show whether it has details. Other keys are a hook's own."""
        if not (self._info.box_details or self._info.pipeline):
            return True
        measures = {"mask": _mask_overlap, "keypoints": _share_of_near_points}
        keys = measures.keys() & entry.keys()
        self._saw_details |= bool(keys)
        return all(key in match and measures[key](entry, match) >= _SAME_SHAPE for key in keys)


def _mask_overlap(entry: Entry, match: Entry) -> float:
    return run_lengths.overlap(entry["mask"], match["mask"])


def _share_of_near_points(entry: Entry, match: Entry) -> float:
    """Of those that either build sees. A hidden point's place is a guess."""
    box, others = entry["box"], {point["name"]: point for point in match["keypoints"]}
    reach = _NEAR_POINTS * math.hypot(box["xmax"] - box["xmin"], box["ymax"] - box["ymin"])
    are_near = []
    for point in entry["keypoints"]:
        other = others.get(point["name"], {"x": math.inf, "y": math.inf, "score": 0})
        low, high = sorted((point["score"], other["score"]))
        if high > LIKELY:
            distance = math.hypot(point["x"] - other["x"], point["y"] - other["y"])
            are_near.append(distance <= reach and _both_find(low, high))
    return sum(are_near) / len(are_near) if are_near else 1


def _both_find(low: float, high: float) -> bool:
    return low > min(LIKELY, high - _NEAR_SCORES)


def _have_one_class(entry: Entry, other: Entry) -> bool:
    """Two pipelines' classifiers must give the same top class too."""
    tops = {class_of(each["classes"][0]) for each in (entry, other) if each.get("classes")}
    return class_of(entry) == class_of(other) and len(tops) < 2


def _best_match(entry: Entry, others: list[Entry]) -> Entry | None:
    if not (alike := [other for other in others if _have_one_class(entry, other)]):
        return None
    boxes = np.array([[each["box"][edge] for edge in EDGES] for each in (entry, *alike)])
    shared = overlaps(boxes[0], boxes[1:])
    return alike[int(shared.argmax())] if shared.max() >= _SAME_PLACE else None
