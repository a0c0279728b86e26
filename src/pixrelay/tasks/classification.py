"""Each image's answer is its likeliest classes, with their scores."""

import math
import sys
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, ClassVar, cast, get_args
from weakref import WeakValueDictionary

import numpy as np

from pixrelay.errors import BadInputError, ModelError, quoted
from pixrelay.evaluation.agreement import LIKELY, Agreement, Entry, Numbers, class_of
from pixrelay.model.facts import Traits
from pixrelay.model.info import ModelInfo
from pixrelay.protocol.options import share_of
from pixrelay.protocol.request import DEFAULT_TOP_K, Reply, top_k_of
from pixrelay.protocol.schema import (
    INTEGER,
    LABEL,
    NUMBER,
    Json,
    array_of,
    optional_parameter,
    query_parameter,
    record,
)
from pixrelay.settings import Scores
from pixrelay.tasks.base import Specs, Task, first_shape, is_map
from pixrelay.tensors import Array, ranked

BYTES_A_CLASS = 500  # in an answer
PROBABILITIES_OR_LOGITS = (
    "give --scores none if they are probabilities or quantities, or else --scores softmax or "
    "sigmoid for logits"
)
LOGIT_OR_QUANTITY = (
    "give --scores sigmoid for a logit, or --scores none for a probability or a quantity, such as "
    "an age"
)
_ROUNDING = 1e-3
_MOST_COMPARED = 100  # classes of a photo, for agreement
_FUNCTIONS = get_args(Scores)
# Third-party models, by id(), that have returned a value outside 0 to 1 and so give logits.
_GIVE_LOGITS: WeakValueDictionary[int, ModelInfo] = WeakValueDictionary()


class NoClasses(list[dict[str, Any]]):
    """The empty answer of a photo whose classes all fell below the request's threshold."""

    def __init__(self, top_score: float) -> None:
        self.top_score = top_score


class Classification(Task):
    schema = array_of(record(label=LABEL, index=INTEGER, score=NUMBER))
    parameters: ClassVar[Sequence[Json]] = (
        query_parameter("top_k", "Classes for each image.", DEFAULT_TOP_K, minimum=1),
        optional_parameter(
            "threshold",
            "Only classes that score more. Unless top_k is given, all of them.",
            {"type": "number", "minimum": 0, "maximum": 1},
        ),
        optional_parameter(
            "function_to_apply",
            "What makes scores of the model's values, in place of its own choice.",
            {"type": "string", "enum": list(_FUNCTIONS)},
        ),
    )
    evidence = "it has labels"
    uses_scores = True

    def __init__(self, options: Mapping[str, str]) -> None:
        self._top_k = top_k_of(options, sys.maxsize if "threshold" in options else DEFAULT_TOP_K)
        self._threshold = share_of(options, "threshold", default=-math.inf)
        if (function := options.get("function_to_apply")) not in (None, *_FUNCTIONS):
            raise BadInputError(
                f"function_to_apply: expected one of {', '.join(_FUNCTIONS)}, "
                f"got {quoted(function)}"
            )
        self._scores = cast("Scores | None", function)

    @classmethod
    def recognises(cls, model: Traits, observed: Specs) -> bool:
        return bool(model.labels) and not is_map(model, observed)

    @classmethod
    def fit(cls, info: ModelInfo, observed: Specs) -> ModelInfo:
        if is_map(info, observed):
            raise ModelError(
                f"its output is {list(first_shape(info, observed)[1:])} for each image, and not a "
                "row of classes; use --task raw, segmentation or detection"
            )
        return super().fit(info, observed)

    @staticmethod
    def agreement(info: ModelInfo) -> Agreement:
        is_one_number = bool(info.outputs) and math.prod(info.outputs[0].shape[1:]) == 1
        is_quantity = info.scores == "none" and is_one_number  # such as an age or a price
        return Numbers(info) if is_quantity else _SameClass(info)

    @classmethod
    def check_trial(cls, reply: Reply) -> None:
        _rows_of(reply)

    def answers(self, reply: Reply) -> Any:
        if (rows := _rows_of(reply)) is None:
            return super().answers(reply)
        info = reply.info
        scores = self._scores or info.scores or _scores_shown_by(rows, info)
        return [top_classes(row, info.labels, self._top_k, scores, self._threshold) for row in rows]

    def memory(self, reply: Reply) -> int:
        logits = next(iter(reply.outputs.values()))
        return BYTES_A_CLASS * min(logits.size, self._top_k * math.prod(logits.shape[:1]))


def _rows_of(reply: Reply) -> Array | None:
    """A value for each image and class. None if the output is something else, such as a text."""
    values, info = next(iter(reply.outputs.values())), reply.info
    # A flat output is one logit for each image, unless it is a lone image's classes.
    has_rows = info.max_batch_size or values.size == len(reply.placements)
    if values.ndim == 1 and has_rows and info.scores in ("sigmoid", "none"):
        values = values[:, np.newaxis]
    if values.dtype == object or values.ndim < 2:
        return None
    shape = list(values.shape[1:])
    if info.labels and len(info.labels) != math.prod(shape):
        raise ModelError(
            f"there are {len(info.labels)} labels, but the model scores {shape} for each image; "
            "see --labels and --task"
        )
    if info.scores in ("softmax", None) and len(shape) - shape.count(1) > 1:
        raise ModelError(
            f"the model gives {shape} for each image, and nothing shows which of these values "
            "share a softmax; end the model in that softmax, give --scores sigmoid if each class "
            "stands alone, or use --task raw"
        )
    return values.reshape(len(values), math.prod(shape))


def _scores_shown_by(rows: Array, info: ModelInfo) -> Scores:
    """Infers the activation from the outputs, for a third-party model that had no trial run."""
    if rows.shape[1] == 1:
        raise ModelError(f"the model gives one value; {LOGIT_OR_QUANTITY}")
    if has_shown_logits(rows, info):
        return "softmax"
    if all(map(adds_up_to_1, rows)):
        return "none"
    raise ModelError(
        f"the model's values lie between 0 and 1, but don't add up to 1; {PROBABILITIES_OR_LOGITS}"
    )


def has_shown_logits(values: Array, info: ModelInfo) -> bool:
    """Remembers a yes, so that later logits that look like probabilities aren't misread."""
    if id(info) not in _GIVE_LOGITS and not lies_between_0_and_1(values):
        _GIVE_LOGITS[id(info)] = info
    return id(info) in _GIVE_LOGITS


def lies_between_0_and_1(values: Array) -> bool:
    """A NaN doesn't count against it."""
    return not ((values < -_ROUNDING) | (values > 1 + _ROUNDING)).any()


def top_classes(
    logits: Array,
    labels: Sequence[str] | None,
    k: int,
    scores: Scores = "softmax",
    threshold: float = -math.inf,
) -> list[dict[str, Any]]:
    weights, total = logits.astype(np.float64), 1.0
    if not weights.size or not math.isfinite(peak := weights.item(weights.argmax())):  # or a NaN
        raise ModelError("the model's logits are not finite")
    if scores == "softmax":
        weights -= peak
        total = float(np.add.reduce(np.exp(weights, out=weights)))
    heaviest = _heaviest(weights, k)
    if scores == "sigmoid":  # after ranking, since large logits all round to 1
        heaviest = ((i, np.exp(-np.logaddexp(0, -logit))) for i, logit in heaviest)
    classes: list[dict[str, Any]] = []
    for i, weight in heaviest:
        if (score := weight / total) <= threshold:
            return classes or NoClasses(score)
        label = labels[i] if labels else None
        classes.append({"label": label, "index": i, "score": np.float32(score)})
    return classes


def adds_up_to_1(row: Array) -> bool:
    """Whether these are the probabilities of classes, to within rounding."""
    rounding = 1e-2 if row.itemsize == 2 else min(1e-5 * row.size, 1e-2)
    values = row.astype(np.float64)
    return bool(values.min(initial=0) >= 0 and abs(values.sum() - 1) <= rounding)


def _heaviest(weights: Array, k: int) -> Iterator[tuple[int, float]]:
    """The top `k`; overwrites `weights`. For a small `k`, repeated argmax is faster than a sort."""
    few = (int(weights.argmax()) for _ in range(min(k, len(weights))))
    for index in few if k <= 10 else ranked(weights, k):
        if (weight := weights.item(index)) == -math.inf:  # a class that the model rules out
            return
        yield index, weight
        weights[index] = -math.inf


class _SameClass(Agreement):
    measure = "share with the same top class"

    def __init__(self, info: ModelInfo) -> None:
        super().__init__(info)
        if info.scores == "sigmoid":  # more classes may be likely than an answer has by default
            self.options = {"top_k": _MOST_COMPARED}

    def add(self, first: list[Entry], second: list[Entry]) -> None:
        self._counts.append((self._verdict(first) == self._verdict(second), 1))

    def _verdict(self, classes: list[Entry]) -> object:
        """The top class, and with sigmoids or a single class, every class that scores as likely."""
        says_yes_or_no = self._info.scores == "sigmoid" or len(classes) == 1
        likely = {class_of(each) for each in classes if says_yes_or_no and each["score"] > LIKELY}
        return class_of(classes[0]), likely
