"""A task makes a person's answer out of a model's outputs."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

from pixrelay.imaging.geometry import Placement
from pixrelay.model.info import ModelInfo
from pixrelay.tensors import Tensors


class Task(ABC):
    """One is made for each request, before the model runs, so that a bad option costs nothing."""

    # For /openapi.json: one image's answer, and each option. No schema: the answer is a row.
    schema: ClassVar[dict[str, Any] | None] = None
    parameters: ClassVar[Sequence[dict[str, Any]]] = ()
    measure: ClassVar[str]  # what `agreement` is, in words

    def __init__(self, info: ModelInfo, options: Mapping[str, str]) -> None:
        self.info = info

    @abstractmethod
    def answers(self, outputs: Tensors, placements: Sequence[Placement]) -> Any:
        """One for each row. There are no placements where a hook prepared the rows."""

    @staticmethod
    @abstractmethod
    def agreement(first: Tensors, second: Tensors) -> float:
        """How alike two builds of a model answer one photo, where 1 is the same."""
