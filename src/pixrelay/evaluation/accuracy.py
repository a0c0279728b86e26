"""The base of the measures that need labels. Each scores one model, or two on the same photos."""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

from pixrelay.errors import StartupError, quoted
from pixrelay.evaluation.differences import Difference
from pixrelay.evaluation.figures import Figure

SIDES = ("--url", "--against")  # what reports call the two models

# The true class and the answer. A missed box has no answer, and an extra one no true class.
Confusion = tuple[str | None, str | None]


class BoxLabels(NamedTuple):
    """A detector's labels, and in a pipeline those of the classifier that follows it."""

    detector: Sequence[str]
    classifier: Sequence[str] | None = None
    kept: Collection[int] = ()  # the detector's classes that a pipeline keeps; empty for all


class NoLabelsError(StartupError):
    """Nothing suggests that the photos are labelled."""


@dataclass(frozen=True)
class Grade:
    """How one model did on one photo. It was right if there are no confusions."""

    answer: str = ""
    score: float | None = None
    confusions: Sequence[Confusion] = ()


@dataclass(frozen=True)
class Measurement:
    figures: list[Figure]  # for each model
    difference: Difference | None = None
    is_gated: bool = True  # False for a laxer form of another, such as top-5 accuracy


@dataclass(frozen=True)
class ClassScore:
    name: str
    count: int  # of its photos or boxes
    values: list[float]  # each model's accuracy or average precision


@dataclass(frozen=True)
class ConfusionCount:
    truth: str | None
    answer: str | None
    counts: list[int]  # for each model


class Accuracy(ABC):
    unit: ClassVar[str] = "photos"  # what a class's count is of
    photos: list[str]  # those that have labels

    def __init__(self, options: dict[str, Any]) -> None:
        self.options = options  # for each request
        self.notes: list[str] = []  # what the user should know of how the labels were read
        self.unmeasured: list[str] = []  # measures that apply, but that the labels don't allow
        self.grades: dict[str, list[Grade]] = {}  # by photo, for each model

    def add(self, photo: str, answers: Sequence[Any]) -> None:
        """Each model's answer. An empty list stands for one that failed, and counts as wrong."""
        self.grades[photo] = [self._grade(side, photo, each) for side, each in enumerate(answers)]

    @abstractmethod
    def truth(self, photo: str) -> str:
        """The photo's labels, in words."""

    @abstractmethod
    def measurements(self) -> list[Measurement]:
        """The main one comes first."""

    @abstractmethod
    def classes(self) -> list[ClassScore]: ...

    def confusions(self) -> list[ConfusionCount]:
        """The commonest come first, by the last model's count."""
        counts = [
            Counter(each for grade in grades for each in grade.confusions)
            for grades in zip(*self.grades.values(), strict=True)
        ]
        kinds = dict.fromkeys(kind for each in counts for kind in each)
        found = [ConfusionCount(a, b, [each[a, b] for each in counts]) for a, b in kinds]
        return sorted(found, key=lambda each: each.counts[::-1], reverse=True)

    @abstractmethod
    def _grade(self, side: int, photo: str, answer: Any) -> Grade:
        """Also keeps what the measurements need. `side` is the model's place in `SIDES`.

        The other model's answer may yet prove unreadable, so only the photos in `grades` count.
        """

    def _note_lacking(self, side: int, classes: Sequence[str]) -> None:
        if classes:
            self.notes.append(
                f"{SIDES[side]} lacks the classes {quoted(classes, 300)}, so their {self.unit} "
                "count as its mistakes."
            )
