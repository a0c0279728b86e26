"""Signs that a detector's outputs are read by the wrong layout.

A correct model must never be refused, and its low-scoring boxes can hold anything. So a sign counts
only if most boxes show it, and no check needs the model to find something.
"""

from collections.abc import Sequence

import numpy as np

from pixrelay.errors import ModelError
from pixrelay.settings import BoxLayout
from pixrelay.tasks.box_layouts import LAYOUTS, Candidates, Size
from pixrelay.tensors import Array

_CORNER = 6  # pixels; undecoded grid offsets and log sizes stay below this
_SURE = 0.5  # no model gives such a score to a meaningless box
_CLEAR_LOGIT = 2  # its sigmoid is 0.88


def nonsense_in(name: BoxLayout, rows: Sequence[Array], tensor: Size) -> str | None:
    """What is wrong with one image's outputs when they are read by this layout, if anything."""
    try:
        found = LAYOUTS[name].candidates(rows, tensor)
    except ModelError as error:
        return str(error)
    return (
        _misplaced(found, tensor)
        or impossible_values(found)
        or _other_activation(name, rows[0].astype(np.float32))
    )


def impossible_values(found: Candidates) -> str | None:
    """Checks that are cheap and certain enough to run on every answer, not just in the trial."""
    if not ((found.scores >= -1e-3) & (found.scores <= 1.001)).all():  # or NaN
        return "its scores are not from 0 to 1"
    classes = found.classes[found.scores > 0]  # padding may have the class -1
    if len(odd := classes[(classes < 0) | (classes != classes.round())]):
        return f"it gives {odd[0]:g} as a class"
    sure = found.boxes[found.scores > _SURE]
    if len(sure) and (np.abs(sure) < 2).all():
        return "its boxes are about a pixel wide, in the top left corner"
    return None


def _misplaced(found: Candidates, tensor: Size) -> str | None:
    is_padding = (found.scores <= 0) & (found.boxes[:, :2] == found.boxes[:, 2:]).all(1)
    if not len(boxes := found.boxes[~is_padding]):
        return None
    with np.errstate(invalid="ignore", over="ignore"):
        corners = boxes.reshape(-1, 2, 2) / tensor  # as shares of the tensor
        centres, sides = corners.mean(1), corners[:, 1] - corners[:, 0]
        is_tiny = (np.abs(sides * tensor) < 1.5).all()
    if is_tiny or (np.abs(boxes) < min(_CORNER, min(tensor) / 8)).all(1).mean() > 0.9:
        return "its boxes are a few pixels wide at most, as if they were shares or grid offsets"
    if (np.abs(centres - 0.5) < 1).all(1).mean() < 0.5:
        return "its boxes lie far outside the photo"
    if (sides < 0).any(1).mean() > 0.5:
        return "its boxes end before they begin, as if centres and sides were taken for corners"
    # If xmax and ymax are misread as width and height, each box's size is at least its centre's
    # coordinates. Correct boxes are like that only if all are large, and then their centres are
    # close together.
    spills = (np.abs(corners - 0.5) > 0.6).any((1, 2)).mean() > 0.2
    if spills and (sides >= centres - 1e-4).all(1).mean() > 0.98 and np.ptp(centres, 0).min() > 0.3:
        return "its boxes grow towards the bottom right, as if corners were taken for centres"
    return None


def _other_activation(name: BoxLayout, logits: Array) -> str | None:
    """Detects the wrong kind of DETR, from how most of its queries say "no object".

    With a softmax, the last class wins clearly. With sigmoids, every logit is far below 0.
    """
    if name not in ("detr", "detr_sigmoid") or logits.shape[1] < 2 or not len(logits):
        return None
    last, others = logits[:, -1], logits[:, :-1].max(1)
    if name == "detr_sigmoid":
        says_no_object = (last > _CLEAR_LOGIT) & (last - others > _CLEAR_LOGIT)
        if says_no_object.mean() > 0.5:
            return "it finds its last class nearly everywhere, as if that stood for no object"
    elif (logits.max(1) < -1).mean() > 0.5 and (last > others).mean() < 0.5:
        return "its last class doesn't stand for no object, and its logits are those of sigmoids"
    return None
