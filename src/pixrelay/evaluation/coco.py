"""A detector's mean average precision, against annotations in COCO's format."""

import math
import os
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path, PureWindowsPath
from typing import Any

import numpy as np
from faster_coco_eval import COCO, COCOeval_faster
from pydantic import BaseModel, ConfigDict, FiniteFloat

from pixrelay.errors import StartupError, quoted
from pixrelay.evaluation.figures import Accuracy, Figure
from pixrelay.evaluation.names import classes_named
from pixrelay.imaging.formats import header_of
from pixrelay.imaging.geometry import EDGES
from pixrelay.model.config_file import explain
from pixrelay.model.info import ModelInfo
from pixrelay.model.text_files import read_text
from pixrelay.tensors import Array

_MEASURES = ("mAP at IoU 0.50 to 0.95", "mAP at IoU 0.50")
_GROUPS, _STUDENTS_T = 10, 2.262  # for a jackknife's 95% interval
_FEWEST_PHOTOS = 30  # for an interval


class _Record(BaseModel):
    model_config = ConfigDict(coerce_numbers_to_str=True)


class _Image(_Record):
    id: str
    file_name: str
    width: FiniteFloat | None = None
    height: FiniteFloat | None = None


class _Category(_Record):
    id: str
    name: str


class _Annotation(_Record):
    image_id: str
    category_id: str
    bbox: tuple[FiniteFloat, FiniteFloat, FiniteFloat, FiniteFloat]
    iscrowd: bool = False


class _Annotations(_Record):
    images: list[_Image]
    categories: list[_Category]
    annotations: list[_Annotation]


class Coco(Accuracy):
    def __init__(self, file: Path, root: Path, photos: Sequence[str], info: ModelInfo) -> None:
        self.options, self.notes = {"threshold": 0.001, "top_k": 100}, []
        try:
            stated = _Annotations.model_validate_json(read_text(file))
        except ValueError as error:
            raise StartupError(f"{file} is not in COCO's format: {explain(error)}") from None
        if orphans := {a.image_id for a in stated.annotations} - {i.id for i in stated.images}:
            raise StartupError(f"{file}: the image {quoted(min(orphans))} is not listed")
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
        self._categories = self._known_categories(stated, boxes, info, file)
        numbers = {category: number for number, category in self._categories.values()}
        used = len({each.category_id for each in boxes})
        self._scope = f", over {len(numbers)} of {used} categories" * (len(numbers) < used)
        self._truth: dict[str, list[dict[str, Any]]] = defaultdict(list)
        for each in boxes:
            if each.category_id in numbers:
                box = _box(numbers[each.category_id], each.bbox, iscrowd=int(each.iscrowd))
                self._truth[paths[each.image_id]].append(box)
        self._found: dict[str, list[dict[str, Any]]] = {}

    def add(self, photo: str, answer: Any) -> None:
        found = []
        for entry in answer:
            if entry["index"] in self._categories:
                left, top, right, bottom = (entry["box"][edge] for edge in EDGES)
                sides = left, top, right - left, bottom - top
                found.append(_box(self._categories[entry["index"]][0], sides, score=entry["score"]))
        self._found[photo] = found

    def figures(self) -> list[Figure]:
        photos = [*self._found]
        values, margins = self._precisions(photos), np.ones(len(_MEASURES))
        excess = np.zeros(len(_MEASURES))
        if len(photos) >= _FEWEST_PHOTOS:
            without = [
                self._precisions([p for n, p in enumerate(photos) if n % _GROUPS != group])
                for group in range(_GROUPS)
            ]
            spread = math.sqrt(_GROUPS - 1) * np.std(without, axis=0)
            # A sample with no errors has no spread, so the rule of three gives its margin.
            margins = np.nan_to_num(_STUDENTS_T * spread, nan=1)
            margins[margins == 0] = 3 / len(photos)
            # AP is biased upwards when a category has few boxes. That bias falls with the square
            # root of the sample size, so a jackknife estimates only half of it.
            excess = 2 * (_GROUPS - 1) * np.fmax(np.mean(without, axis=0) - values, 0)
        bounds = np.stack([values, values - margins - excess, values + margins], 1).clip(0, 1)
        return [
            Figure(measure + self._scope, *each)
            for measure, each in zip(_MEASURES, bounds.tolist(), strict=True)
        ]

    def _precisions(self, photos: Sequence[str]) -> Array:
        def data_set(boxes: dict[str, list[dict[str, Any]]]) -> COCO:
            placed = [b | {"image_id": n} for n, photo in enumerate(photos) for b in boxes[photo]]
            return COCO(
                {
                    "images": [{"id": number} for number in range(len(photos))],
                    "categories": [{"id": n} for n, _ in {*self._categories.values()}],
                    "annotations": [box | {"id": n} for n, box in enumerate(placed, 1)],
                }
            )

        if not any(self._truth[photo] for photo in photos):
            return np.full(len(_MEASURES), math.nan)
        scorer = COCOeval_faster(data_set(self._truth), data_set(self._found), "bbox")
        scorer.run()
        return np.array(scorer.stats[: len(_MEASURES)])

    def _known_categories(
        self, stated: _Annotations, boxes: list[_Annotation], info: ModelInfo, file: Path
    ) -> dict[int, tuple[int, str]]:
        """Maps each of the model's class indexes to its category's number and id."""
        if not info.labels:
            raise StartupError("the model has no labels to find the categories by; see --labels")
        used = {each.category_id for each in boxes}
        categories = [each for each in stated.categories if each.id in used]
        if unlisted := used - {each.id for each in categories}:
            raise StartupError(f"{file}: the category {quoted(min(unlisted))} is not listed")
        classes = classes_named([each.name for each in categories], info.labels)
        unknown = quoted([each.name for each in categories if each.name not in classes], 300)
        if not classes:
            raise StartupError(f"{file}: no category with a box is a label of the model: {unknown}")
        if any(each.name not in classes for each in categories):
            self.notes.append(f"Left out the categories that the model lacks: {unknown}.")
        known: dict[int, tuple[int, str]] = {}
        for number, each in enumerate(categories):
            for index in classes.get(each.name, ()):
                if index in known:
                    both = quoted([categories[known[index][0]].name, each.name])
                    raise StartupError(f"{file}: the categories {both} are one class of the model")
                known[index] = number, each.id
        return known


def _box(category: int, sides: Sequence[float], **more: float) -> dict[str, Any]:
    return {"category_id": category, "bbox": [*sides], "area": sides[2] * sides[3], **more}


def _differs(image: _Image, photo: str) -> bool:
    """Whether the photo was annotated at a size other than its upright size."""
    with suppress(OSError):  # an unreadable photo is reported when it is sent
        if image.width and image.height and (header := header_of(Path(photo).read_bytes())):
            upright = header.size[::-1] if header.orientation > 4 else header.size
            return upright != (image.width, image.height)
    return False


def _paths(images: list[_Image], root: Path, photos: Sequence[str]) -> dict[str, str]:
    """The photos by image id. A `file_name` may be relative to the root or to any other folder."""
    by_name = defaultdict(list)
    for photo in photos:
        by_name[Path(photo).name].append(photo)
    by_path = {os.path.relpath(photo, root): [photo] for photo in photos}
    paths = {}
    for image in images:
        written = PureWindowsPath(image.file_name)  # it takes either kind of slash
        if len(found := by_path.get(written.as_posix(), by_name[written.name])) > 1:
            raise StartupError(f"{root} has several photos that could be {quoted(image.file_name)}")
        if found:
            paths[image.id] = found[0]
    if len({*paths.values()}) < len(paths):
        raise StartupError(f"several annotated photos have one name, and {root} has only one")
    return paths
