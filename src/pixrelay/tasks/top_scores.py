"""The highest score in one photo's answer, which shows how sure the model was."""

import re
from typing import Any

import orjson

from pixrelay.settings import TaskName
from pixrelay.tasks.classification import NoClasses
from pixrelay.tensors import JsonText

_MOST_PARSED = 16 << 10  # bytes of an answer's text
_LIST_OF_ENTRIES = re.compile(rb"\s*\[\s*[{\]]")
_AFTER_FIRST_SCORE = re.compile(rb',"box":|\},\{"label":')  # neither can occur inside a string


def top_score(answer: Any, task: TaskName) -> float | None:
    """None unless the answer is a list of classes or boxes, with scores from 0 to 1.

    A detector that found nothing scores 0.
    """
    if isinstance(answer, NoClasses):
        return _if_probability(answer.top_score)
    is_text = isinstance(answer, JsonText)
    if not isinstance(entries := _entries_in(answer) if is_text else answer, list):
        return None
    if not entries:
        return 0.0 if task in ("classification", "detection") else None
    try:
        # Our tasks put the best first. A text may be a hook's, in any order.
        best = max(entry["score"] for entry in entries) if is_text else entries[0]["score"]
        return _if_probability(best)
    except (LookupError, TypeError, ValueError):
        return None


def _if_probability(score: float) -> float | None:
    return float(score) if 0 <= score <= 1 else None


def _entries_in(text: bytes) -> Any:
    """Of a long text, such as boxes with masks or vectors, only the first entry is parsed."""
    if not _LIST_OF_ENTRIES.match(text):
        return None
    if len(text) > _MOST_PARSED:
        if not (end := _AFTER_FIRST_SCORE.search(text, 0, _MOST_PARSED)):
            return None
        text = text[: end.start()] + b"}]"
    try:
        return orjson.loads(memoryview(text))
    except ValueError:
        return None
