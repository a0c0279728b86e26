"""Each image's answer is its likeliest classes, with their scores."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from pixrelay.errors import ModelError
from pixrelay.evaluation.agreement import LIKELY, Agreement, Entry, Numbers, class_of
from pixrelay.model.facts import Traits
from pixrelay.model.info import ModelInfo
from pixrelay.protocol.request import DEFAULT_TOP_K, Reply, top_k_of
from pixrelay.protocol.schema import INTEGER, LABEL, NUMBER, array_of, query_parameter, record
from pixrelay.settings import Scores
from pixrelay.tasks.base import Specs, Task, first_shape, is_map
from pixrelay.tensors import Array, ranked

BYTES_A_CLASS = 500  # in an answer


class Classification(Task):
    schema = array_of(record(label=LABEL, index=INTEGER, score=NUMBER))
    parameters = (query_parameter("top_k", "Classes for each image.", DEFAULT_TOP_K, minimum=1),)
    evidence = "it has labels"
    uses_scores = True

    def __init__(self, options: Mapping[str, str]) -> None:
        self._top_k = top_k_of(options)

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

    def answers(self, reply: Reply) -> Any:
        logits, labels = next(iter(reply.outputs.values())), reply.info.labels
        # A flat output is one logit for each image, unless it is a lone image's classes.
        has_rows = reply.info.max_batch_size or logits.size == len(reply.placements)
        if logits.ndim == 1 and has_rows and reply.info.scores in ("sigmoid", "none"):
            logits = logits[:, np.newaxis]
        if logits.dtype == object or logits.ndim < 2:
            return super().answers(reply)
        if labels and len(labels) != math.prod(logits.shape[1:]):
            raise ModelError(
                f"there are {len(labels)} labels, but the model scores "
                f"{list(logits.shape[1:])} for each image; see --labels and --task"
            )
        return [top_classes(row.ravel(), labels, self._top_k, reply.info.scores) for row in logits]

    def memory(self, reply: Reply) -> int:
        logits = next(iter(reply.outputs.values()))
        return BYTES_A_CLASS * min(logits.size, self._top_k * math.prod(logits.shape[:1]))


def top_classes(
    logits: Array, labels: Sequence[str] | None, k: int, scores: Scores | None = "softmax"
) -> list[dict[str, Any]]:
    weights, total = logits.astype(np.float64), 1.0
    if not weights.size or not math.isfinite(peak := weights.item(weights.argmax())):  # or a NaN
        raise ModelError("the model's logits are not finite")
    if scores is None:  # another server's model, of which we see only the rows
        scores = "sigmoid" if logits.size == 1 else "none" if adds_up_to_1(logits) else "softmax"
    if scores == "softmax":
        weights -= peak
        total = float(np.add.reduce(np.exp(weights, out=weights)))
    heaviest = _heaviest(weights, k)
    if scores == "sigmoid":  # after the ranking, as large logits all come to 1
        heaviest = ((i, np.exp(-np.logaddexp(0, -logit))) for i, logit in heaviest)
    return [
        {"label": labels[i] if labels else None, "index": i, "score": np.float32(weight / total)}
        for i, weight in heaviest
    ]


def adds_up_to_1(row: Array) -> bool:
    """Whether these are the probabilities of classes, to within rounding."""
    rounding = 1e-2 if row.itemsize == 2 else min(1e-5 * row.size, 1e-2)
    values = row.astype(np.float64)
    return bool(values.min() >= 0 and abs(values.sum() - 1) <= rounding)


def _heaviest(weights: Array, k: int) -> Iterator[tuple[int, float]]:
    """Uses up `weights`. For a few classes, repeating one call is quicker than a sort."""
    few = (int(weights.argmax()) for _ in range(min(k, len(weights))))
    for index in few if k <= 10 else ranked(weights, k):
        if (weight := weights.item(index)) == -math.inf:  # a class that the model rules out
            return
        yield index, weight
        weights[index] = -math.inf


class _SameClass(Agreement):
    measure = "share with the same top class"

    def add(self, first: list[Entry], second: list[Entry]) -> None:
        self._counts.append((self._verdict(first) == self._verdict(second), 1))

    def _verdict(self, classes: list[Entry]) -> object:
        """A sigmoid says yes or no to each class, and a lone class is always the top one."""
        says_yes_or_no = self._info.scores == "sigmoid" or len(classes) == 1
        likely = {class_of(each) for each in classes if says_yes_or_no and each["score"] > LIKELY}
        return class_of(classes[0]), likely
