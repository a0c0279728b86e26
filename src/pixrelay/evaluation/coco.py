"""A detector's mean average precision, against annotations in COCO's format."""

import os
import unicodedata
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property
from itertools import chain
from pathlib import Path, PureWindowsPath
from typing import Any

import numpy as np
from faster_coco_eval import mask

from pixrelay.errors import StartupError, quoted
from pixrelay.evaluation.accuracy import (
    SIDES,
    Accuracy,
    BoxLabels,
    ClassScore,
    Confusion,
    Grade,
    Measurement,
)
from pixrelay.evaluation.agreement import LIKELY, Entry
from pixrelay.evaluation.average_precision import THRESHOLDS, Matches, MeanAveragePrecision, match
from pixrelay.evaluation.coco_details import detail_scores
from pixrelay.evaluation.coco_file import Annotation, Image, read_coco
from pixrelay.evaluation.names import classes_named
from pixrelay.imaging.formats import header_of
from pixrelay.imaging.geometry import EDGES
from pixrelay.tensors import Array

_MOST_BOXES = 100  # for each photo, as in results that are submitted to COCO


class Coco(Accuracy):
    unit = "boxes"

    def __init__(
        self, file: Path, root: str, photos: Sequence[str], models: Sequence[BoxLabels]
    ) -> None:
        super().__init__({"threshold": 0.001, "top_k": _MOST_BOXES})
        stated = read_coco(file)
        paths = _paths(stated.images, root, photos)
        if not paths:
            raise StartupError(f"none of the photos that {file} lists is in {root}")
        if absent := len(stated.images) - len(paths):
            self.notes.append(f"Left out {absent} annotated photos that are not in the folder.")
        if resized := [i for i in stated.images if i.id in paths and _differs(i, paths[i.id])]:
            cause = f"annotated at another size, or turned, such as {quoted(resized[0].file_name)}"
            if len(resized) == len(paths):
                raise StartupError(f"{file}: the photos were {cause}")
            self.notes.append(f"Left out {len(resized)} photos that were {cause}.")
            for image in resized:
                del paths[image.id]
        self.photos = sorted({*paths.values()})
        boxes = [each for each in stated.annotations if each.image_id in paths]
        used = {each.category_id for each in boxes}
        categories = [each for each in stated.categories if each.id in used]
        if unlisted := used - {each.id for each in categories}:
            raise StartupError(f"{file}: the category {quoted(min(unlisted))} is not listed")
        self._names = [each.name for each in categories]
        self._by_top_class = [self._uses_classifier(side, each) for side, each in enumerate(models)]
        self._categories = [
            self._categories_of(labels.classifier if by_top_class else _kept(labels), file)
            for labels, by_top_class in zip(models, self._by_top_class, strict=True)
        ]
        known = self._known_categories(file)
        self._numbers = {each.id: n for n, each in enumerate(categories) if n in known}
        self._scope = f", over {len(known)} of {len(used)} categories" * (len(known) < len(used))
        self._truth: dict[str, list[Annotation]] = defaultdict(list)
        for each in boxes:
            if each.category_id in self._numbers:
                self._truth[paths[each.image_id]].append(each)
        self._matches: list[dict[str, Matches]] = [{} for _ in models]
        self._details = detail_scores([*chain(*self._truth.values())], len(models))

    def _grade(self, side: int, photo: str, answer: Any) -> Grade:
        truth, categories = self._truth[photo], self._categories[side]
        if self._by_top_class[side]:
            answer = [entry | {"index": entry["classes"][0]["index"]} for entry in answer]
        entries = [entry for entry in answer if entry["index"] in categories]
        entries.sort(key=lambda entry: -entry["score"])
        found = [categories[entry["index"]] for entry in entries]
        true = [self._numbers[each.category_id] for each in truth]
        scores = [entry["score"] for entry in entries]
        overlaps, crowds = _overlaps(entries, truth), [each.iscrowd for each in truth]
        self._matches[side][photo] = match(found, scores, true, overlaps, crowds)
        for detail in self._details:
            if note := detail.add(side, photo, [*zip(found, entries, strict=True)], true, truth):
                self.notes.append(note)
                self.unmeasured.append(detail.name)

        likely = [self._names[n] for n, score in zip(found, scores, strict=True) if score > LIKELY]
        names = [self._names[number] for number in true]
        confusions = _confusions(names, likely, overlaps[: len(likely)], crowds)
        return Grade(", ".join(likely), confusions=confusions)

    def truth(self, photo: str) -> str:
        return ", ".join(self._names[self._numbers[box.category_id]] for box in self._truth[photo])

    def measurements(self) -> list[Measurement]:
        first, *others = self._precisions
        details = (
            each.measurements([*self.grades], len(self._names), self._scope)
            for each in self._details
        )
        return [*first.measurements("mAP", self._scope, *others), *chain(*details)]

    def classes(self) -> list[ClassScore]:
        counts = self._precisions[0].true_boxes().tolist()
        values = np.transpose([each.by_category() for each in self._precisions]).tolist()
        return [ClassScore(*row) for row in zip(self._names, counts, values, strict=True) if row[1]]

    @cached_property
    def _precisions(self) -> list[MeanAveragePrecision]:
        """Made when the results are first asked for, after the last photo."""
        graded = ([matches[photo] for photo in self.grades] for matches in self._matches)
        return [MeanAveragePrecision(each, len(self._names)) for each in graded]

    def _uses_classifier(self, side: int, labels: BoxLabels) -> bool:
        """A pipeline's classifier has the last word, unless its detector knows more categories."""
        if labels.classifier is None:
            return False
        by_detector = len(classes_named(self._names, labels.detector))
        uses = len(classes_named(self._names, labels.classifier)) >= by_detector
        which = "classifier's top class" if uses else "detector's label"
        self.notes.append(f"The boxes of {SIDES[side]} are judged by its {which}.")
        return uses

    def _categories_of(self, labels: Sequence[str] | None, file: Path) -> dict[int, int]:
        """Maps each of a model's class indexes to its category's number."""
        if not labels:
            raise StartupError("the model has no labels to find the categories by; see --labels")
        classes = classes_named(self._names, labels)
        numbers: dict[int, int] = {}
        for number, name in enumerate(self._names):
            for index in classes.get(name, ()):
                if index in numbers:
                    both = quoted([self._names[numbers[index]], name])
                    raise StartupError(f"{file}: the categories {both} are one class of the model")
                numbers[index] = number
        return numbers

    def _known_categories(self, file: Path) -> set[int]:
        """Those that either model has, so that a model gains nothing by dropping a hard one."""
        known = {number for each in self._categories for number in each.values()}
        unknown = quoted([name for n, name in enumerate(self._names) if n not in known], 300)
        if not known:
            raise StartupError(f"{file}: no category with a box is a label of the model: {unknown}")
        if len(known) < len(self._names):
            self.notes.append(f"Left out the categories that the model lacks: {unknown}.")
        for side, each in enumerate(self._categories):
            self._note_lacking(side, [self._names[n] for n in sorted(known - {*each.values()})])
        return known


def _kept(labels: BoxLabels) -> list[str]:
    """The detector's labels, with blanks for the classes that a pipeline drops."""
    kept = labels.kept or range(len(labels.detector))
    return [label if index in kept else "" for index, label in enumerate(labels.detector)]


def _overlaps(entries: Sequence[Entry], truth: Sequence[Annotation]) -> Array:
    """Each found box's IoU with each true one. For a crowd, it is the share that lies inside."""
    if not (entries and truth):
        return np.zeros((len(entries), len(truth)))
    found = np.array([[entry["box"][edge] for edge in EDGES] for entry in entries], float)
    found[:, 2:] -= found[:, :2]
    true = np.array([each.bbox for each in truth])
    return np.asarray(mask.iou(found, true, [int(each.iscrowd) for each in truth]))


def _confusions(
    true: Sequence[str], found: Sequence[str], overlaps: Array, crowds: Sequence[bool]
) -> list[Confusion]:
    """Pairs boxes at the same place, first those of one class. What is left is missed or extra."""
    free, left = set(range(len(true))), dict(enumerate(found))
    confusions: list[Confusion] = []
    for is_right in (True, False):
        for row, name in [*left.items()]:
            near = [
                column
                for column in np.flatnonzero(overlaps[row] >= THRESHOLDS[0]).tolist()
                if column in free and (true[column] == name) == is_right
                if is_right or not crowds[column]
            ]
            if near:
                column = max(near, key=lambda each: (not crowds[each], overlaps[row, each]))
                del left[row]
                if not crowds[column]:
                    free.remove(column)
                if not is_right:
                    confusions.append((true[column], name))
    confusions += [(true[column], None) for column in sorted(free) if not crowds[column]]
    return confusions + [(None, name) for name in left.values()]


def _differs(image: Image, photo: str) -> bool:
    """Whether the photo was annotated at a size other than its upright size."""
    with suppress(OSError):  # an unreadable photo is reported when it is sent
        if image.width and image.height and (header := header_of(Path(photo).read_bytes())):
            upright = header.size[::-1] if header.orientation > 4 else header.size
            return upright != (image.width, image.height)
    return False


def _paths(images: list[Image], root: str, photos: Sequence[str]) -> dict[str, str]:
    """The photos by image id. A `file_name` may be relative to the root or to any other folder."""
    by_name = defaultdict(list)
    for photo in photos:
        by_name[_composed(Path(photo).name)].append(photo)
    by_path = {_composed(os.path.relpath(photo, root)): [photo] for photo in photos}
    paths = {}
    for image in images:
        written = PureWindowsPath(_composed(image.file_name))  # it takes either kind of slash
        if len(found := by_path.get(written.as_posix(), by_name[written.name])) > 1:
            raise StartupError(f"{root} has several photos that could be {quoted(image.file_name)}")
        if found:
            paths[image.id] = found[0]
    if len({*paths.values()}) < len(paths):
        raise StartupError(f"several annotated photos have one name, and {root} has only one")
    return paths


def _composed(name: str) -> str:
    """macOS may store an accent apart from its letter."""
    return unicodedata.normalize("NFC", name)
