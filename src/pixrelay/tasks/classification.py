"""Each image's answer is its likeliest classes, with their softmax scores."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from pixrelay.errors import ModelError
from pixrelay.protocol.request import DEFAULT_TOP_K, Reply, top_k_of
from pixrelay.protocol.schema import INTEGER, NUMBER, array_of, query_parameter, record
from pixrelay.tasks.raw import Task
from pixrelay.tensors import Array, Tensors, ranked


class Classification(Task):
    schema = array_of(record(label={"type": ["string", "null"]}, index=INTEGER, score=NUMBER))
    parameters = (query_parameter("top_k", "Classes for each image.", DEFAULT_TOP_K, minimum=1),)
    measure = "share with the same top class"

    def __init__(self, options: Mapping[str, str]) -> None:
        self._top_k = top_k_of(options)

    def answers(self, reply: Reply) -> Any:
        logits, labels = next(iter(reply.outputs.values())), reply.info.labels
        if logits.dtype == object or logits.ndim < 2:
            return super().answers(reply)
        if labels and len(labels) != math.prod(logits.shape[1:]):
            raise ModelError(
                f"there are {len(labels)} labels, but the model scores "
                f"{list(logits.shape[1:])} for each image; see --labels and --task"
            )
        return [top_classes(row.ravel(), labels, self._top_k) for row in logits]

    @staticmethod
    def agreement(first: Tensors, second: Tensors) -> float:
        name = next(iter(first))
        return float(np.mean(first[name].argmax(-1) == second[name].argmax(-1)))


def top_classes(logits: Array, labels: Sequence[str] | None, k: int) -> list[dict[str, Any]]:
    if not logits.size or not math.isfinite(peak := logits[logits.argmax()]):  # it finds NaN too
        raise ModelError("the model's logits are not finite")
    weights = np.exp(np.subtract(logits, float(peak), dtype=np.float64))
    total = float(np.add.reduce(weights))
    return [
        {"label": labels[i] if labels else None, "index": i, "score": np.float32(weight / total)}
        for i, weight in _heaviest(weights, k)
    ]


def _heaviest(weights: Array, k: int) -> Iterator[tuple[int, float]]:
    """Uses up `weights`. For a few classes, repeating one call is quicker than a sort."""
    few = (int(weights.argmax()) for _ in range(min(k, len(weights))))
    for index in few if k <= 10 else ranked(weights, k):
        yield index, weights.item(index)
        weights[index] = -1
