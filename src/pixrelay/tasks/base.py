"""The base class of tasks. By default, a task answers with the rows of the outputs."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, ClassVar

from pixrelay.errors import ModelError
from pixrelay.evaluation.agreement import Agreement, Numbers
from pixrelay.model.contract import TensorSpec
from pixrelay.model.facts import Traits
from pixrelay.model.info import ModelInfo
from pixrelay.protocol import v1
from pixrelay.protocol.request import Reply
from pixrelay.protocol.schema import Json
from pixrelay.tensors import Tensors

Specs = Sequence[TensorSpec]
Shapes = Mapping[str, Sequence[int]]  # of outputs, by name; -1 is any size


class Task:
    """A task is made for each request before the model runs, so that a bad option fails early."""

    schema: ClassVar[Json | None] = None  # of one image's answer; None for raw outputs
    parameters: ClassVar[Sequence[Json]] = ()  # its options, for /openapi.json

    evidence: ClassVar[str] = "its outputs"  # what `recognises` goes by, for the log
    is_spatial: ClassVar[bool] = False  # its answers are positions, so it needs the whole photo
    wants_features: ClassVar[bool] = False  # a classifier is built without its head
    uses_scores: ClassVar[bool] = False  # --scores applies
    drops_outputs: ClassVar[bool] = False  # only `outputs_used` are served, unless more are listed

    options: Mapping[str, str] = {}  # those with which the predictor would make the same answers

    def __init__(self, options: Mapping[str, str]) -> None:
        """Reads the request's options."""

    @classmethod
    def recognises(cls, model: Traits, observed: Specs) -> bool:
        """Whether a model that states no task clearly has this one. In doubt, it must be False."""
        return False

    @classmethod
    def fit(cls, info: ModelInfo, observed: Specs) -> ModelInfo:
        """Selects the outputs to serve. Raises ModelError if the model doesn't suit the task."""
        if problem := cls.label_problem(info, observed):
            raise ModelError(problem)
        used = cls.outputs_used(info, shapes_of(info.outputs or observed))
        specs = {spec.name: spec for spec in observed}
        return replace(info, outputs=info.outputs or tuple(specs[name] for name in used))

    @classmethod
    def label_problem(cls, model: Traits, observed: Specs) -> str | None:
        """Says why the number of labels doesn't match the first output's row, if it doesn't."""
        _, *row = first_shape(model, observed) or [-1]
        is_pooled = cls.uses_scores and model.recipe and row and not is_map(model, observed)
        is_row = len(row) == 1 or is_pooled  # as [N, C, 1, 1] is
        if not (model.labels and is_row) or cls.drops_outputs or -1 in row:
            return None
        counts = len(model.labels), math.prod(row)
        problem = "there are {} labels, but the model scores {} classes".format(*counts)
        return problem if counts[0] != counts[1] else None

    @staticmethod
    def outputs_used(model: Traits, shapes: Shapes) -> list[str]:
        """Raises ModelError if the model's outputs don't fit the task."""
        return list(shapes)

    @staticmethod
    def answers_on_predictor(model: Traits) -> bool:
        """Whether its outputs are too large to cross the hop."""
        return False

    @classmethod
    def check_trial(cls, reply: Reply) -> None:
        """Raises ModelError if the outputs for a trial photo make no sense as this task's."""

    @staticmethod
    def agreement(info: ModelInfo) -> Agreement:
        """How `evaluate --against` and `optimize --calibration` compare two builds' answers."""
        return Numbers(info)

    def answers(self, reply: Reply) -> Any:
        """One for each image, from the reply's outputs and placements."""
        return v1.rows_of(reply.outputs)

    def memory(self, reply: Reply) -> int:
        """The bytes that the answers and their JSON take, in addition to the outputs."""
        return 0

    def scratch(self, reply: Reply) -> int:
        """Temporary bytes for `answers`. If nonzero, the JSON is claimed at its real size later.

        For a model with instance masks it reads the outputs' values, so it runs in a thread.
        """
        return 0


def first_shape(model: Traits, observed: Specs) -> Sequence[int]:
    """The first served output's shape. The observed one fills in a dynamic class count."""
    stated = model.outputs[0].shape if model.outputs else (-1,)
    is_free = stated[-1:] == (-1,) and (len(observed) == 1 or not model.outputs)
    return observed[0].shape if observed and is_free else stated


def is_map(model: Traits, observed: Specs) -> bool:
    """Whether the first output is a spatial map. It isn't if every value has its own label."""
    shape = first_shape(model, observed)
    sizes = [size for size in shape[1:] if size != 1]
    if not model.recipe or len(sizes) < 2:
        return False
    return -1 in sizes or math.prod(sizes) != len(model.labels) if model.labels else len(shape) > 3


def shapes_of(outputs: Tensors | Specs) -> Shapes:
    if isinstance(outputs, dict):
        return {name: array.shape for name, array in outputs.items()}
    return {spec.name: spec.shape for spec in outputs}


def listed(shapes: Shapes) -> str:
    return ", ".join(f"{name} {list(shape)}" for name, shape in shapes.items()) or "no fixed one"
