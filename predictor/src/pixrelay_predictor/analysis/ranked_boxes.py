"""Compares two runs of a detector that ranks its own boxes, as YOLOv10 does.

Rounding reorders boxes whose scores are nearly equal, and decides which of them make the cut.
"""

import numpy as np

from pixrelay.model.info import ModelInfo
from pixrelay.tasks.base import shapes_of
from pixrelay.tasks.box_layouts import LAYOUTS, Candidates
from pixrelay.tensors import Tensors

_ROUNDING = 1e-3  # of the best score, and of the tensor's longer side
_MOST_COMPARED = 300


def are_same_boxes(got: Tensors, expected: Tensors, inputs: Tensors, info: ModelInfo) -> bool:
    """False for a model that serves anything but boxes."""
    shapes = shapes_of(expected)
    if not (info.box_layout and info.recipe and shapes_of(got) == shapes):
        return False
    layout = LAYOUTS[info.box_layout]
    names = layout.outputs(shapes, 0)
    if {*names} != {*expected} or expected[names[0]].ndim != 3:
        return False
    height, width = info.recipe.sides_in(next(iter(inputs.values())).shape)
    for row in range(len(expected[names[0]])):
        one, other = (
            _best(layout.candidates([side[name][row] for name in names], (width, height)))
            for side in (got, expected)
        )
        pixels = _ROUNDING * max(width, height)
        if not (_are_among(one, other, pixels) and _are_among(other, one, pixels)):
            return False
    return True


def _best(found: Candidates) -> Candidates:
    order = np.argsort(-found.scores)[:_MOST_COMPARED]
    return Candidates(*(values[order] for values in found))


def _are_among(one: Candidates, other: Candidates, pixels: float) -> bool:
    """Whether the scores match, and `other` has each box of `one` that is clear of the cut-off."""
    rounding = _ROUNDING * one.scores.max(initial=0)
    if not np.allclose(one.scores, other.scores, rtol=0, atol=rounding):
        return False
    matches = (
        (np.abs(one.boxes[:, None] - other.boxes).max(2) <= pixels)
        & (np.abs(one.scores[:, None] - other.scores) <= rounding)
        & (one.classes[:, None] == other.classes)
    )
    is_clear = one.scores > one.scores.min(initial=1) + rounding
    return bool(matches.any(1)[is_clear].all())
