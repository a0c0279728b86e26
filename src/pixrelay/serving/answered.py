"""An answered request, seen one photo at a time, for the top score's histogram and `--record`."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from pixrelay.errors import ModelError
from pixrelay.protocol import handler_rows, jsontext, v1
from pixrelay.protocol.request import Body, Reply, Request
from pixrelay.tasks.classification import Classification
from pixrelay.tasks.top_scores import top_score
from pixrelay.tensors import bytes_tensor, element_total

_MOST_LOGITS = 1 << 18  # that are ranked on the event loop, which takes about 2 ms
_MOST_NUMBERS = 1 << 16  # in a recorded answer, which take about as long to write as JSON

Row = Sequence[bytes]  # the payloads that one answer was made from: usually one image file


class Answered:
    """Make it before the reply is encoded, since a route may put the answers in its own form."""

    __slots__ = ("_answers", "rows", "top_scores")

    def __init__(self, rows: list[Row], request: Request, reply: Reply) -> None:
        answers = _answers_in(reply)
        if request.lone and len(rows) > 1 and isinstance(answers, list) and len(answers) == 1:
            (answers,) = answers  # a bare body with several images has their answers in one list
        if answers is None:
            answers = [None] * len(rows)
        elif _length(answers) != len(rows):  # they can't be paired, so the request is one row
            rows, answers = [[payload for row in rows for payload in row]], [answers]
        self.rows, self._answers = rows, answers
        self.top_scores = [top_score(answer, reply.info.task) for answer in answers]

    def answer_text(self, index: int) -> bytes:
        """One row's answer, as one line of JSON. It is null in place of a large tensor."""
        if isinstance(answer := self._answers[index], bytes):
            (answer,) = v1.rows_of({"": bytes_tensor([answer])})
        text = jsontext.dumps(answer if _count_numbers(answer) <= _MOST_NUMBERS else None)
        return text.replace(b"\n", b" ").replace(b"\r", b" ")  # a handler may indent its JSON


def rows_in(request: Request, reply: Reply) -> list[Row]:
    """The payloads as the caller sent them. A request of ready tensors has none."""
    if columns := [array for array in request.inputs.values() if array.dtype.hasobject]:
        return [*zip(*(each.flat for each in columns if each.size == columns[0].size), strict=True)]
    if isinstance(body := request.unparsed, Body):
        return [[part.data for part in body.parts] if body.parts else [body.data]]
    return [*reply.instances]


def _answers_in(reply: Reply) -> Any:
    """A caller who asked for a classifier's tensors is taken to have got its classes."""
    if reply.response:
        return [handler_rows.to_element(reply.response)]
    if reply.answers is not None or not reply.outputs:
        return reply.answers
    first, *others = reply.outputs.values()
    if first.dtype.hasobject and not others:
        return [*first.flat]
    if reply.info.task == "classification" and first.size <= _MOST_LOGITS:
        with suppress(ModelError):
            return Classification({}).answers(reply)
    return v1.rows_of(reply.outputs) if element_total(reply.outputs) <= _MOST_LOGITS else None


def _length(answers: Any) -> int | None:
    has_rows = isinstance(answers, list) or (isinstance(answers, np.ndarray) and answers.ndim)
    return len(answers) if has_rows else None


def _count_numbers(answer: Any) -> int:
    """In the arrays of an answer. A list is judged by its first item."""
    if isinstance(answer, dict):
        return sum(map(_count_numbers, answer.values()))
    if isinstance(answer, list) and answer:
        return len(answer) * _count_numbers(answer[0])
    return answer.size if isinstance(answer, np.ndarray) else 0
