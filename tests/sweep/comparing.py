"""How far a served answer is from its library's.

Seeded weights give no scale for a difference. So it is measured against the change that the
library's own answer shows when a sixteenth of the photo is cropped off.
"""

import base64
import io
from functools import cache
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image

_EDGES = ("xmin", "ymin", "xmax", "ymax")
_BEST_BOXES = 10
_UNSEEN = 255  # in a mask, where the processor crops


class Built(NamedTuple):
    flags: tuple
    # For each photo: the library's answers by task, for it and for its shifted copy.
    answers: list | None = None  # None: a pipeline gives them, if the model is served


@cache
def photos():
    """A photo, a detail of it as a portrait, and a large, sharp and oblong mosaic of it."""
    photo = Image.open(Path(__file__).parents[2] / "examples/coffee.jpg").convert("RGB")
    mosaic = np.pad(photo.rotate(180), ((0, 300), (0, 900), (0, 0)), "symmetric")
    return photo, photo.crop((190, 20, 440, 360)), Image.fromarray(mosaic)


def shifted(photo):
    width, height = photo.size
    box = width // 32, height // 32, width * 31 // 32, height * 31 // 32
    return photo.resize(photo.size, Image.Resampling.LANCZOS, box)


def worst_gap(task, served, answers):
    """`served` holds pairs of a photo's number and an answer for it.

    Raises ZeroDivisionError if the library's answers don't depend on the photo.
    """
    between, read = _TASKS[task]

    def distance(answer, index):
        own, _ = answers[index]
        pair = answer, own[task]
        return between(*(map(_in_order, pair) if own.get("shuffles") else pair), photos()[index])

    change = np.mean([distance(near[task], index) for index, (_, near) in enumerate(answers)])
    return float(np.max([distance(read(got), index) for index, got in served])) / float(change)


def _in_order(tensors):
    """ViT-MAE shuffles its tokens anew each time."""
    return {"last_hidden_state": np.sort(tensors["last_hidden_state"], axis=-2)}


def _between_scores(ours, theirs, photo):
    return np.linalg.norm([ours.get(label, np.nan) - score for label, score in theirs.items()])


def _between_vectors(ours, theirs, photo):
    return np.linalg.norm(ours / np.linalg.norm(ours) - theirs / np.linalg.norm(theirs))


def _between_tensors(ours, theirs, photo):
    """The first, which is what a pipeline gives, and any features or boxes."""
    ours = ours if isinstance(ours, dict) else {next(iter(theirs)): ours}
    names = {next(iter(theirs)), "last_hidden_state", "pred_boxes"} & theirs.keys()
    return sum(np.linalg.norm(np.ravel(ours[name]) - theirs[name].ravel()) for name in names)


def _between_boxes(ours, theirs, photo):
    """From each of the library's best boxes to the likest with its label. It cuts off decimals."""

    def row(entry):
        box = np.clip([entry["box"][edge] for edge in _EDGES], 0, photo.size * 2)
        return np.array([*box.astype(int) / (photo.size * 2), entry["score"]])

    def apart(entry, other):
        pixel = [*1 / np.array(photo.size * 2), 0]
        return (np.abs(row(entry) - row(other)) - pixel).clip(0).sum()

    inside = [entry for entry in theirs if (row(entry)[2:4] > row(entry)[:2]).all()]
    return np.median(
        [
            min((apart(entry, o) for o in ours if o["label"] == entry["label"]), default=1)
            for entry in sorted(inside, key=lambda entry: -entry["score"])[:_BEST_BOXES]
        ]
    )


def _between_masks(ours, theirs, photo):
    """The pipeline stretches the mask of a crop over the whole photo, and we leave it in place."""
    rows, columns = np.nonzero(ours != _UNSEEN)
    seen = ours[rows.min() : rows.max() + 1, columns.min() : columns.max() + 1]
    return np.mean(seen != Image.fromarray(theirs).resize(seen.shape[::-1], Image.NEAREST))


def _mask_in(answer):
    return np.asarray(Image.open(io.BytesIO(base64.b64decode(answer["mask"]))))


_TASKS = {
    "classification": (_between_scores, lambda top: {e["label"]: np.log(e["score"]) for e in top}),
    "detection": (_between_boxes, list),
    "segmentation": (_between_masks, _mask_in),
    "embedding": (_between_vectors, np.array),
    "raw": (_between_tensors, lambda tensors: tensors),
}
