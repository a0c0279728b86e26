"""The task `raw`, which the others extend: each image's answer is its row of the outputs."""

from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

from pixrelay.model.info import ModelInfo
from pixrelay.protocol import v1
from pixrelay.protocol.request import Reply
from pixrelay.protocol.schema import Json
from pixrelay.tensors import Tensors

Shapes = Mapping[str, Sequence[int]]  # of outputs, by name; -1 is any size


class Task:
    """One is made for each request, before the model runs, so that a bad option costs nothing."""

    schema: ClassVar[Json | None] = None  # of one image's answer, unless that is its row
    parameters: ClassVar[Sequence[Json]] = ()  # its options, for /openapi.json

    def __init__(self, options: Mapping[str, str]) -> None:
        """Reads the request's options. This task has none."""

    @staticmethod
    def outputs_used(info: ModelInfo, shapes: Shapes) -> list[str]:
        """Raises ModelError if the model's outputs don't fit the task."""
        return list(shapes)

    def answers(self, reply: Reply) -> Any:
        """One for each image, from the reply's outputs and placements."""
        return v1.rows_of(reply.outputs)

    def memory(self, reply: Reply) -> int:
        """The bytes that `answers` and their JSON take, beside the outputs and theirs."""
        return 0

    def scratch(self, reply: Reply) -> int:
        """Bytes that `answers` needs only while it runs. If any, its JSON is charged when made."""
        return 0


def shapes_of(outputs: Tensors) -> Shapes:
    return {name: array.shape for name, array in outputs.items()}


def listed(shapes: Shapes) -> str:
    return ", ".join(f"{name} {list(shape)}" for name, shape in shapes.items()) or "no fixed one"
