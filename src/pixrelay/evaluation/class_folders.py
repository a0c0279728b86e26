"""Top-1 and top-5 accuracy, for photos that lie in a subfolder for each class."""

import math
import os
import re
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from pixrelay.errors import StartupError, quoted
from pixrelay.evaluation.figures import Accuracy, Figure, share
from pixrelay.evaluation.names import classes_named
from pixrelay.model.info import ModelInfo

_TOPS = (1, 5)
_ID = re.compile(r"n\d{8}")  # a WordNet id; ImageNet's classes are sorted by these


class ClassFolders(Accuracy):
    def __init__(self, root: Path, photos: Sequence[str], info: ModelInfo) -> None:
        self.options, self.notes = {"top_k": max(_TOPS)}, []
        by_folder = defaultdict(list)
        for photo in photos:
            folder, _, inside = os.path.relpath(photo, root).partition(os.sep)
            by_folder[folder if inside else ""].append(photo)
        if loose := by_folder.pop("", []):
            self.notes.append(f"Left out {len(loose)} photos that lie in no subfolder.")
        if not by_folder:
            raise StartupError(
                f"{root} has no subfolder for each class; to need no labels, give --against"
            )
        size = math.prod(info.outputs[0].shape[1:]) if info.outputs else -1
        self._classes = len(info.labels) if info.labels else size
        classes = self._classes_of(sorted(by_folder), info.labels or ())
        self._right = {p: classes[folder] for folder, its in by_folder.items() for p in its}
        self.photos = [*self._right]
        self._ranks: list[float] = []

    def add(self, photo: str, answer: Any) -> None:
        ranked = [entry["index"] for entry in answer]
        if self._classes == 1:  # its score is the chance of class 1
            ranked = [int(answer[0]["score"] > 0.5)]
        ranks = (rank for rank, index in enumerate(ranked) if index in self._right[photo])
        self._ranks.append(next(ranks, math.inf))

    def figures(self) -> list[Figure]:
        return [
            share(f"top-{top} accuracy", [(rank < top, 1) for rank in self._ranks])
            for top in _TOPS
            if top == 1 or not 0 < self._classes <= top
        ]

    def _classes_of(self, folders: list[str], labels: Sequence[str]) -> dict[str, set[int]]:
        named = classes_named(folders, labels)
        if self._classes == 1:
            return self._yes_and_no(folders, named, labels)
        if len(named) == len(folders):
            return named
        if not named and all(folder.isascii() and folder.isdecimal() for folder in folders):
            if not 0 < self._classes <= max(map(int, folders)):
                self.notes.append("The folders' names are taken for the classes' indexes.")
                return {folder: {int(folder)} for folder in folders}
        elif len(folders) == self._classes and (not labels or all(map(_ID.fullmatch, folders))):
            self.notes.append("No folder has a label's name, so they are taken in sorted order.")
            return {folder: {index} for index, folder in enumerate(folders)}
        unknown = next(folder for folder in folders if folder not in named)
        example = f"a label, such as {quoted(labels[0])}, or " if labels else ""
        raise StartupError(
            f"the folder {quoted(unknown)} is no class of the model; "
            f"name it after {example}a class's index, from 0"
        )

    def _yes_and_no(
        self, folders: list[str], named: dict[str, set[int]], labels: Sequence[str]
    ) -> dict[str, set[int]]:
        if len(folders) != 2:
            raise StartupError(f"a model with one logit needs two subfolders, not {len(folders)}")
        if labels and not named:
            raise StartupError(f"name one of the folders after the label, {quoted(labels[0])}")
        yes = next(iter(named), folders[1])  # as torchvision's ImageFolder numbers them
        self.notes.append(f"A score above 0.5 is taken for {quoted(yes)}.")
        return {folder: {int(folder == yes)} for folder in folders}
