"""Compares two runs of a detector that ranks its own boxes, as YOLOv10 does.

Rounding reorders boxes whose scores are nearly equal, and decides which of them make the cut.
"""

from typing import NamedTuple

import numpy as np

from pixrelay.model.info import ModelInfo
from pixrelay.tasks.base import shapes_of
from pixrelay.tasks.box_details import box_outputs, box_shapes, detail_outputs, detail_rows
from pixrelay.tasks.box_layouts import LAYOUTS, Candidates
from pixrelay.tensors import Array, Tensors

_ROUNDING = 1e-3  # of the best score, and of the tensor's longer side
_MOST_COMPARED = 300


class _Ranked(NamedTuple):
    found: Candidates
    details: Tensors  # with a row for each of them
    prototypes: Array  # they belong to the image, so they have no order; zero if it has none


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

    def best(outputs: Tensors, row: int) -> _Ranked:
        plain, details = box_outputs(info, outputs), detail_rows(info, outputs, row)
        found = layout.candidates([plain[name][row] for name in names], (width, height))
        order = np.argsort(-found.scores)[:_MOST_COMPARED]
        prototypes = details.pop("prototypes", np.zeros(1))
        ranked = {name: rows[order] for name, rows in details.items()}
        return _Ranked(Candidates(*(values[order] for values in found)), ranked, prototypes)

    pixels = _ROUNDING * max(width, height)
    pairs = ((best(got, row), best(expected, row)) for row in range(len(expected[names[0]])))
    return all(
        _are_among(one, other, pixels) and _are_among(other, one, pixels) for one, other in pairs
    )


def _is_near(one: Array, other: Array) -> bool:
    return bool(np.abs(one - other).max() <= _ROUNDING * np.abs(other).max())


def _are_among(ours: _Ranked, theirs: _Ranked, pixels: float) -> bool:
    """Whether the scores match, and `theirs` has each box of `ours` that is clear of the cut."""
    (one, details, prototypes), (other, others, their_prototypes) = ours, theirs
    if not _is_near(prototypes, their_prototypes):
        return False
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
