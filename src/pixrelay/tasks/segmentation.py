"""Each image's answer is a class for each of its pixels, and each class's share of them."""

import io
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import pybase64
from PIL import Image

from pixrelay.errors import ModelError
from pixrelay.evaluation.agreement import Agreement, Entry, class_of
from pixrelay.imaging.masks import classes_in_photo
from pixrelay.model.facts import Traits
from pixrelay.model.info import ModelInfo
from pixrelay.process.threads import stop_if_abandoned
from pixrelay.protocol.request import Reply
from pixrelay.protocol.schema import INTEGER, LABEL, NUMBER, array_of, record
from pixrelay.tasks.base import Shapes, Specs, Task, listed, shapes_of
from pixrelay.tasks.classification import has_shown_logits, lies_between_0_and_1
from pixrelay.tensors import FLOATS, Array, byte_total, datatype_of

_MAP_NAMES = ("out", "logits")  # torchvision's and transformers'
_MASK_COPIES = 3  # as made, as turned upright, and as a PNG at its worst
_COUNTED_AT_ONCE = 1 << 18  # pixels; numpy widens each to eight bytes
_SPECK = 0.001  # a class with less of the photo than this is rounding noise
_ROUGHER = 1.5  # how much more a map must vary across classes than across pixels
_MOST_UNCLAIMED = 0.01  # the share of a trial photo's pixels that may be in no class


class Segmentation(Task):
    schema = record(
        mask={"type": "string", "description": "A PNG of class indexes, in base64."},
        classes=array_of(record(label=LABEL, index=INTEGER, share=NUMBER)),
    )
    evidence = "it gives a map with a label for each channel"
    is_spatial = uses_scores = drops_outputs = True

    @classmethod
    def recognises(cls, model: Traits, observed: Specs) -> bool:
        """Needs a label for each channel: a map alone may be an image, depths or features."""
        maps = observed if len(observed) == 1 else [s for s in observed if s.name in _MAP_NAMES]
        has_a_label_each = model.labels and any(
            len(spec.shape) == 4 and spec.shape[1] == len(model.labels) and spec.dtype in FLOATS
            for spec in maps[:1]
        )
        return bool(has_a_label_each and model.recipe and not model.outputs)

    @classmethod
    def fit(cls, info: ModelInfo, observed: Specs) -> ModelInfo:
        specs = {spec.name: spec for spec in info.outputs or observed}
        (name,) = cls.outputs_used(info, shapes_of([*specs.values()]))
        if specs[name].dtype not in FLOATS:
            raise ModelError(
                f"a segmenter gives [N, C, H, W] as floats, and this one {specs[name]}"
            )
        return super().fit(info, observed)

    @staticmethod
    def outputs_used(model: Traits, shapes: Shapes) -> list[str]:
        maps = [name for name, shape in shapes.items() if len(shape) == 4]
        name, *others = [name for name in _MAP_NAMES if name in maps][:1] or maps or [""]
        if others:
            raise ModelError(
                f"several outputs could be the map ({listed(shapes)}); list one under outputs in "
                "--config"
            )
        labels = len(model.labels or ())
        match shape := shapes.get(name, ()):
            case [_, 1, _, _] if labels <= 2:
                return [name]
            case [_, classes, _, _] if classes > 0 and labels in (0, classes):
                if _class_axes(model, name, shape) != {3}:
                    return [name]
        counted = f", where C is {labels} labels" if labels else ""
        turn = "; if its classes come last, permute them in the model" if name else ""
        raise ModelError(
            f"a segmenter gives [N, C, H, W]{counted}, and the model gives {listed(shapes)}{turn}"
        )

    @staticmethod
    def answers_on_predictor(model: Traits) -> bool:
        return True

    @classmethod
    def check_trial(cls, reply: Reply) -> None:
        name, maps = cls._maps_in(reply)
        _check_class_axis(reply.info, name, maps)
        if reply.info.scores == "none":
            _check_probabilities(maps.astype(np.float32))

    @classmethod
    def _maps_in(cls, reply: Reply) -> tuple[str, Array]:
        (name,) = cls.outputs_used(reply.info, shapes_of(reply.outputs))
        maps = reply.outputs[name]
        if datatype_of(maps) not in FLOATS or not maps.size or len(maps) != len(reply.placements):
            raise ModelError("the model did not give a map of scores, as floats, for each image")
        return name, maps

    @staticmethod
    def agreement(info: ModelInfo) -> Agreement:
        return _SameMasks(info)

    def answers(self, reply: Reply) -> Any:
        name, maps = self._maps_in(reply)
        if reply.info.scores is None:  # another server's model, which had no trial
            _check_class_axis(reply.info, name, maps)
        if not maps.max() < math.inf:  # or NaN
            raise ModelError("the model's scores are not finite")
        labels = reply.info.labels
        if maps.shape[1] == 1:
            maps = np.concatenate([np.full_like(maps, _even_chance(maps, reply.info)), maps], 1)
            labels = ("background", *labels)[-2:] if labels else None
        return [
            _answer(classes_in_photo(scores, reply.placements[index], stop_if_abandoned), labels)
            for index, scores in enumerate(maps)
        ]

    def scratch(self, reply: Reply) -> int:
        is_wide = any(a.ndim == 4 and a.shape[1] > 255 for a in reply.outputs.values())
        pixels = sum(math.prod(placement.size) for placement in reply.placements.values())
        return _MASK_COPIES * pixels * (1 + is_wide) + byte_total(reply.outputs)


def _class_axes(model: Traits, name: str, shape: Sequence[int]) -> set[int]:
    """Which of axes 1 and 3 could hold the classes, judged by the shape of the other two."""
    stated = next((s.shape for s in model.outputs if s.name == name and len(s.shape) == 4), shape)
    height, width = model.recipe.size if model.recipe else (1, 1)

    def are_sides(rows: int, columns: int) -> bool:
        return rows == columns or abs(rows * width - columns * height) < max(height, width)

    # A dynamic axis follows the input's size, so it doesn't hold the classes.
    for sizes in (stated, shape):
        if len(fixed := {axis for axis in (1, 3) if sizes[axis] != -1}) == 1:
            return fixed
    return {axis for axis, sides in ((1, shape[2:]), (3, shape[1:3])) if are_sides(*sides)}


def _check_class_axis(info: ModelInfo, name: str, maps: Array) -> None:
    """If the shape is ambiguous, uses the values: adjacent pixels are alike, and classes aren't."""
    if maps.shape[1] == 1 or _class_axes(info, name, maps.shape) == {1}:
        return
    first, last = (_roughness(maps, axis) for axis in (1, 3))
    if not first > _ROUGHER * last:
        raise ModelError(
            f"nothing shows that its map, {list(maps.shape[1:])}, has its classes first; if they "
            "come last, permute them in the model, and otherwise state a trial_photo in --config "
            "with large areas of its classes"
        )


def _roughness(maps: Array, axis: int) -> float:
    steps = np.abs(np.diff(np.nan_to_num(maps.astype(np.float32), neginf=0), axis=axis))
    return float(steps.mean()) if steps.size else math.inf


def _check_probabilities(maps: Array) -> None:
    if maps.shape[1] == 1:
        if not lies_between_0_and_1(maps):
            raise ModelError(
                f"its map runs from {maps.min():.3g} to {maps.max():.3g}, so it holds no "
                "probabilities; scale it in the model, or use --task raw"
            )
    # With no background class, background pixels would go to the likeliest object class.
    elif ((maps.max(1) < 0.5) & (abs(maps.sum(1) - 1) > 0.02)).mean() > _MOST_UNCLAIMED:
        raise ModelError(
            "each class has a probability of its own, and some pixels are in no class; give "
            "--scores softmax if one of the classes is the background, or use --task raw"
        )


def _even_chance(maps: Array, info: ModelInfo) -> float:
    """The threshold for a one-class map: 0.5 for probabilities, and 0 for logits."""
    is_known = info.scores in ("none", "sigmoid")
    are_chances = info.scores == "none" if is_known else not has_shown_logits(maps, info)
    return 0.5 if are_chances else 0


class _File(io.BytesIO):
    """Pillow writes a PNG in blocks, so an abandoned request can stop between them."""

    def write(self, block: Any) -> int:
        stop_if_abandoned()
        return super().write(block)


def _answer(mask: Array, labels: tuple[str, ...] | None) -> dict[str, Any]:
    mask = np.ascontiguousarray(mask)
    Image.fromarray(mask).save(file := _File(), "PNG", compress_level=1)
    stop_if_abandoned()
    unseen = np.iinfo(mask.dtype).max
    parts = np.array_split(mask.ravel(), math.ceil(mask.size / _COUNTED_AT_ONCE))
    counts = np.sum([np.bincount(part, minlength=unseen + 1)[:unseen] for part in parts], 0)
    largest_first = np.argsort(-counts, kind="stable")[: np.count_nonzero(counts)].tolist()
    classes = [
        {
            "label": labels[i] if labels else None,
            "index": i,
            "share": np.float32(counts[i] / mask.size),
        }
        for i in largest_first
    ]
    return {"mask": pybase64.b64encode_as_string(file.getbuffer()), "classes": classes}


class _SameMasks(Agreement):
    measure = "mean overlap of the masks, without each photo's largest class"

    def add(self, first: Entry, second: Entry) -> None:
        numbers: dict[object, int] = {}  # the first's largest class gets 0
        one, other = _pixels(first, numbers), _pixels(second, numbers)
        in_one, in_other, in_both = (
            np.bincount(pixels.ravel(), minlength=len(numbers))[1:]
            for pixels in (one, other, one[one == other])
        )
        # Weight classes equally, or large ones would hide the loss of a small object.
        counted = np.maximum(in_one, in_other) >= _SPECK * one.size
        overlap = in_both[counted] / (in_one + in_other - in_both)[counted]
        self._counts.append((float(overlap.sum()), len(overlap)))


def _pixels(answer: Entry, numbers: dict[object, int]) -> Array:
    """Its mask, with the classes numbered as they are first met."""
    renumbered = np.zeros(1 << 16, np.uint16)
    for entry in answer["classes"]:
        renumbered[entry["index"]] = numbers.setdefault(class_of(entry), len(numbers))
    return renumbered.take(np.asarray(Image.open(io.BytesIO(pybase64.b64decode(answer["mask"])))))
