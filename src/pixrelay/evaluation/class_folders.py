"""Top-1 and top-5 accuracy, for photos that lie in a subfolder for each class."""

import math
import os
import re
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from pixrelay.errors import StartupError, quoted
from pixrelay.evaluation.accuracy import Accuracy, ClassScore, Grade, Measurement, NoLabelsError
from pixrelay.evaluation.differences import paired_shares
from pixrelay.evaluation.figures import share
from pixrelay.evaluation.names import classes_named
from pixrelay.model.info import ModelInfo

_TOPS = (1, 5)
_ID = re.compile(r"n\d{8}")  # a WordNet id; ImageNet's classes are sorted by these

_Classes = dict[str, set[int]]  # one model's class indexes for each folder


class ClassFolders(Accuracy):
    def __init__(self, root: str, photos: Sequence[str], models: Sequence[ModelInfo]) -> None:
        super().__init__({"top_k": max(_TOPS)})
        self._folders = {}
        for photo in photos:
            folder, _, inside = os.path.relpath(photo, root).partition(os.sep)
            if inside:
                self._folders[photo] = folder
        if not self._folders:
            raise NoLabelsError(f"{root} has no subfolder for each class")
        if loose := len(photos) - len(self._folders):
            self.notes.append(f"Left out {loose} photos that lie in no subfolder.")
        self.photos = [*self._folders]
        self._sizes = [*map(_class_count, models)]
        self._classes = self._classes_of(sorted({*self._folders.values()}), models)
        # A class that has a folder goes by the folder's name, whatever each model calls it.
        self._names = [{i: f for f, its in each.items() for i in its} for each in self._classes]
        self._ranks: list[dict[str, float]] = [{} for _ in models]

    def _grade(self, side: int, photo: str, answer: Any) -> Grade:
        folder, ranked = self._folders[photo], [entry["index"] for entry in answer]
        if ranked and self._sizes[side] == 1:  # its score is the chance of class 1
            ranked = [int(answer[0]["score"] > 0.5)]
        right = self._classes[side].get(folder, ())
        rank = next((rank for rank, index in enumerate(ranked) if index in right), math.inf)
        self._ranks[side][photo] = rank
        if not ranked:
            return Grade(confusions=[(folder, None)])
        name = self._names[side].get(ranked[0]) or str(answer[0]["label"] or ranked[0])
        return Grade(name, answer[0]["score"], [(folder, name)] if rank else [])

    def truth(self, photo: str) -> str:
        return self._folders[photo]

    def measurements(self) -> list[Measurement]:
        found = []
        for top in _TOPS:
            if top == 1 or not any(0 < size <= top for size in self._sizes):
                measure = f"top-{top} accuracy"
                hits = [[ranks[photo] < top for photo in self.grades] for ranks in self._ranks]
                figures = [share(measure, [(hit, 1) for hit in each]) for each in hits]
                difference = paired_shares(measure, *hits) if len(hits) == 2 else None
                found.append(Measurement(figures, difference, is_gated=top == 1))
        return found

    def classes(self) -> list[ClassScore]:
        by_folder = defaultdict(list)
        for photo in self.grades:
            by_folder[self._folders[photo]].append([ranks[photo] for ranks in self._ranks])
        return [
            ClassScore(folder, len(its), [r.count(0) / len(its) for r in zip(*its, strict=True)])
            for folder, its in by_folder.items()
        ]

    def _classes_of(self, folders: list[str], models: Sequence[ModelInfo]) -> list[_Classes]:
        named = [classes_named(folders, model.labels or ()) for model in models]
        if 1 not in self._sizes and all(any(f in each for each in named) for f in folders):
            for side, each in enumerate(named):
                self._note_lacking(side, [folder for folder in folders if folder not in each])
            return named
        classes = [self._of_one(folders, *each) for each in zip(named, models, strict=True)]
        if len(models) == 2 and not any(named) and models[0].labels != models[1].labels:
            classes[1] = _renumbered(classes[0], *models) or classes[1]
        self.notes = [*dict.fromkeys(self.notes)]
        return classes

    def _of_one(self, folders: list[str], named: _Classes, model: ModelInfo) -> _Classes:
        labels, size = model.labels or (), _class_count(model)
        if size == 1:
            return self._yes_and_no(folders, named, labels)
        if len(named) == len(folders):
            return named
        if not named and all(folder.isascii() and folder.isdecimal() for folder in folders):
            if not 0 < size <= max(map(int, folders)):
                self.notes.append("The folders' names are taken for the classes' indexes.")
                return {folder: {int(folder)} for folder in folders}
        elif len(folders) == size and (not labels or all(map(_ID.fullmatch, folders))):
            self.notes.append("No folder has a label's name, so they are taken in sorted order.")
            return {folder: {index} for index, folder in enumerate(folders)}
        unknown = next(folder for folder in folders if folder not in named)
        example = f"a label, such as {quoted(labels[0])}, or " if labels else ""
        raise StartupError(
            f"the folder {quoted(unknown)} is no class of the model; "
            f"name it after {example}a class's index, from 0"
        )

    def _yes_and_no(self, folders: list[str], named: _Classes, labels: Sequence[str]) -> _Classes:
        if len(folders) != 2:
            raise StartupError(f"a model with one logit needs two subfolders, not {len(folders)}")
        if labels and not named:
            raise StartupError(f"name one of the folders after the label, {quoted(labels[0])}")
        yes = next(iter(named), folders[1])  # as torchvision's ImageFolder numbers them
        self.notes.append(f"A score above 0.5 is taken for {quoted(yes)}.")
        return {folder: {int(folder == yes)} for folder in folders}


def _class_count(model: ModelInfo) -> int:
    """Negative if it is unknown."""
    if model.labels:
        return len(model.labels)
    return math.prod(model.outputs[0].shape[1:]) if model.outputs else -1


def _renumbered(classes: _Classes, first: ModelInfo, second: ModelInfo) -> _Classes | None:
    """Finds the first model's classes in the second, for folders that give only a class's number.

    Returns None for WordNet ids, whose order is the same however the labels are spelt.
    """
    before, after = first.labels or (), second.labels or ()
    labels = {folder: before[min(indexes)] for folder, indexes in classes.items()}
    found = classes_named(labels.values(), after)
    if all(label in found for label in labels.values()):
        # ImageNet has two classes named `crane`, so a class that hasn't moved keeps its index.
        return {f: classes[f] & found[label] or found[label] for f, label in labels.items()}
    if all(map(_ID.fullmatch, classes)):
        return None
    raise StartupError(
        "the two models have different labels, so a folder's number could mean either's class; "
        "name the folders after labels"
    )
