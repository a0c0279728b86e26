"""COCO's measures for what a box has beside its place: mask mAP, and keypoint mAP."""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Sequence
from typing import Annotated, Any, ClassVar

import numpy as np
from faster_coco_eval import mask
from faster_coco_eval.core.cocoeval import Params
from pydantic import BaseModel, Field, FiniteFloat, NonNegativeInt, TypeAdapter

from pixrelay.evaluation.accuracy import Measurement
from pixrelay.evaluation.agreement import Entry
from pixrelay.evaluation.average_precision import Matches, MeanAveragePrecision, match
from pixrelay.evaluation.coco_file import Annotation
from pixrelay.imaging import run_lengths
from pixrelay.imaging.geometry import MAX_SIDE
from pixrelay.tensors import Array

_COCO = Params("keypoints")
_BODY_SHARE = 0.53  # of a box that its object covers, where the annotation states no area


class DetailScore(ABC):
    """Collects the matches of each model, for one kind of detail."""

    key: ClassVar[str]  # in an answer's box
    field: ClassVar[str]  # in an annotation
    name: ClassVar[str]
    overlap: ClassVar[str]
    most_found: ClassVar[int]  # that count, for each photo and category

    def __init__(self, truth: Sequence[Annotation], models: int) -> None:
        self._matches: list[dict[str, Matches]] = [{} for _ in range(models)]
        self._truth, self._is_answered = truth, False
        self._has_failed = False

    def add(
        self,
        side: int,
        photo: str,
        found: Sequence[tuple[int, Entry]],
        true: Sequence[int],
        truth: Sequence[Annotation],
    ) -> str | None:
        """`found` has each box's category, best first. Returns a note if the measure ends here."""
        if self._has_failed:
            return None
        ranks: Counter[int] = Counter()
        kept = []
        for category, entry in found:
            ranks[category] += 1
            if self.key in entry and ranks[category] <= self.most_found:
                kept.append((category, entry))
        overlaps = np.zeros((len(kept), len(truth)))
        try:
            if kept and not self._is_answered:
                self._is_answered = True
                self._check(self._truth)
            if kept and truth:
                overlaps = self._overlaps([entry[self.key] for _, entry in kept], truth)
        except ValueError as error:
            self._has_failed = True
            return f"The {self.name} was not measured: {error}."
        categories, scores = [n for n, _ in kept], [entry["score"] for _, entry in kept]
        crowds, ignored = [each.iscrowd for each in truth], [*map(self._is_ignored, truth)]
        self._matches[side][photo] = match(categories, scores, true, overlaps, crowds, ignored)
        return None

    def measurements(self, photos: Sequence[str], categories: int, scope: str) -> list[Measurement]:
        if self._has_failed or not self._is_answered:
            return []
        graded = ([matches[photo] for photo in photos] for matches in self._matches)
        first, *others = (MeanAveragePrecision(each, categories) for each in graded)
        return first.measurements(self.name, scope, *others, overlap=self.overlap)

    def _is_ignored(self, truth: Annotation) -> bool:
        return False

    @abstractmethod
    def _check(self, truth: Sequence[Annotation]) -> None:
        """Raises ValueError if an annotation's detail can't be used."""

    @abstractmethod
    def _overlaps(self, found: Sequence[Any], truth: Sequence[Annotation]) -> Array:
        """Raises ValueError if the two don't fit each other."""


class _RunLengths(BaseModel):
    size: tuple[NonNegativeInt, NonNegativeInt]
    counts: str | list[NonNegativeInt]


_Polygon = list[Annotated[float, Field(ge=-MAX_SIDE, le=MAX_SIDE)]]
_SEGMENTATION: TypeAdapter[Any] = TypeAdapter(
    _RunLengths | Annotated[list[_Polygon], Field(min_length=1)]
)
_KEYPOINTS = TypeAdapter(list[FiniteFloat] | None)


class MaskScore(DetailScore):
    key, field, name, overlap, most_found = "mask", "segmentation", "mask mAP", "IoU", 100

    def _check(self, truth: Sequence[Annotation]) -> None:
        if bad := sum(not _is_valid(_SEGMENTATION, each.segmentation) for each in truth):
            raise ValueError(f"{bad} annotations have neither polygons nor run lengths")

    def _overlaps(self, found: Sequence[Any], truth: Sequence[Annotation]) -> Array:
        size = found[0]["size"]
        true = [_encoded(_SEGMENTATION.validate_python(each.segmentation), size) for each in truth]
        return np.asarray(mask.iou(found, true, [int(each.iscrowd) for each in truth]))


def _encoded(segmentation: Any, size: list[int]) -> Any:
    height, width = size
    if isinstance(segmentation, list):
        polygons = [each for each in segmentation if len(each) >= 6]  # fewer points have no area
        whole: Any = polygons or {"size": size, "counts": [height * width]}
        return mask.segmToRle(whole, width, height)
    if [*segmentation.size] != size:
        raise ValueError(f"a mask was annotated at another size than its photo's, {size}")
    # The library never returns from comparing run lengths that end too soon.
    stated = {"size": size, "counts": segmentation.counts}
    if isinstance(segmentation.counts, str):
        run_lengths.decode(stated)
    elif sum(segmentation.counts) != height * width:
        raise ValueError(f"a mask's run lengths don't add up to its size, {width} x {height}")
    return mask.segmToRle(stated, width, height)


class KeypointScore(DetailScore):
    """Keypoints are paired by their order, as in COCO."""

    key, field, name, overlap = "keypoints", "keypoints", "keypoint mAP", "OKS"
    most_found = _COCO.maxDets[-1]

    def _check(self, truth: Sequence[Annotation]) -> None:
        if bad := sum(not _is_valid(_KEYPOINTS, each.keypoints) for each in truth):
            raise ValueError(f"{bad} annotations have keypoints that are not a list of numbers")

    def _is_ignored(self, truth: Annotation) -> bool:
        return not (isinstance(truth.keypoints, list) and any(truth.keypoints[2::3]))

    def _overlaps(self, found: Sequence[Any], truth: Sequence[Annotation]) -> Array:
        points = np.array([[(point["x"], point["y"]) for point in each] for each in found], float)
        return np.column_stack([_similarities(points, each) for each in truth])


def _similarities(found: Array, truth: Annotation) -> Array:
    """COCO's object keypoint similarity, which goes by the box if no point is labelled."""
    count, (corner, sides) = found.shape[1], np.reshape(truth.bbox, (2, 2))
    stated = np.array(truth.keypoints or [0] * 3 * count, float)
    if len(stated) != 3 * count:
        raise ValueError(
            f"the model gives {count} keypoints, and an annotation {len(stated) / 3:g}"
        )
    true = stated.reshape(count, 3)
    if (counted := true[:, 2] > 0).any():
        offsets = found - true[:, :2]
    else:
        counted, offsets = ~counted, found - found.clip(corner - sides, corner + 2 * sides)
    # COCO has measured how much its 17 points vary. For others, this is Ultralytics' choice.
    sigmas = _COCO.kpt_oks_sigmas if count == len(_COCO.kpt_oks_sigmas) else 1 / count
    area = _BODY_SHARE * sides.prod() if truth.area is None else truth.area
    errors = (offsets**2).sum(2) / (2 * sigmas) ** 2 / (area + np.spacing(1)) / 2
    return np.asarray(np.exp(-errors[:, counted]).mean(1))


def _is_valid(form: TypeAdapter[Any], value: Any) -> bool:
    try:
        form.validate_python(value)
    except ValueError:
        return False
    return True


def detail_scores(truth: Sequence[Annotation], models: int) -> list[DetailScore]:
    """One for each kind of detail that the annotations have."""
    kinds = MaskScore, KeypointScore
    return [kind(truth, models) for kind in kinds if any(getattr(t, kind.field) for t in truth)]
