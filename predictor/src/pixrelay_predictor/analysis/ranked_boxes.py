"""Compares two runs of a detector that ranks its own boxes, as YOLOv10 does.

Rounding reorders boxes whose scores are nearly equal, and decides which of them make the cut.
"""

import numpy as np

from pixrelay.model.info import ModelInfo
from pixrelay.tasks.base import shapes_of
from pixrelay.tasks.box_details import box_outputs, box_shapes, detail_outputs, detail_rows
from pixrelay.tasks.box_layouts import LAYOUTS, Candidates
from pixrelay.tensors import Array, Tensors

_ROUNDING = 1e-3  # of the best score, and of the tensor's longer side
_MOST_COMPARED = 300


def are_same_boxes(got: Tensors, expected: Tensors, inputs: Tensors, info: ModelInfo) -> bool:
    """False for a model that serves anything but boxes and their details."""
    shapes = shapes_of(expected)
    if not (info.box_layout and info.recipe and shapes_of(got) == shapes):
        return False
    layout = LAYOUTS[info.box_layout]
    names = layout.outputs(box_shapes(info, shapes), 0)
    if {*names, *detail_outputs(info, shapes)} != {*expected} or expected[names[0]].ndim != 3:
        return False
    height, width = info.recipe.sides_in(next(iter(inputs.values())).shape)
    for row in range(len(expected[names[0]])):
        (one, its_details), (other, others_details) = (
            _best(
                layout.candidates(
                    [box_outputs(info, side)[n][row] for n in names], (width, height)
                ),
                detail_rows(info, side, row),
            )
            for side in (got, expected)
        )
        if "prototypes" in its_details:  # they belong to the image, so they have no order
            ours, theirs = its_details.pop("prototypes"), others_details.pop("prototypes")
            if not _is_near(ours, theirs):
                return False
        pixels = _ROUNDING * max(width, height)
        if not (
            _are_among(one, other, pixels, its_details, others_details)
            and _are_among(other, one, pixels, others_details, its_details)
        ):
            return False
    return True


def _best(found: Candidates, details: Tensors) -> tuple[Candidates, Tensors]:
    order = np.argsort(-found.scores)[:_MOST_COMPARED]
    ranked = {name: rows if name == "prototypes" else rows[order] for name, rows in details.items()}
    return Candidates(*(values[order] for values in found)), ranked


def _is_near(one: Array, other: Array) -> bool:
    return bool(np.abs(one - other).max() <= _ROUNDING * np.abs(other).max())


def _are_among(
    one: Candidates, other: Candidates, pixels: float, details: Tensors, others: Tensors
) -> bool:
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
    return all(
        any(
            all(_is_near(details[name][box], others[name][match]) for name in details)
            for match in np.flatnonzero(matches[box])
        )
        for box in np.flatnonzero(is_clear)
    )
