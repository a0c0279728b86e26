"""Finds the classes that a data set's names stand for."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Sequence


def classes_named(names: Iterable[str], labels: Sequence[str]) -> dict[str, set[int]]:
    """The classes for each name that matches. A name may match several, like ImageNet's `crane`."""
    whole, synonyms = defaultdict(set), defaultdict(set)
    for index, label in enumerate(labels):
        whole[_plain(label)].add(index)
        for synonym in label.split(","):
            synonyms[_plain(synonym)].add(index)
    exact = {name: {i for i, label in enumerate(labels) if label == name} for name in names}
    found = {n: same or whole[_plain(n)] or synonyms[_plain(n)] for n, same in exact.items()}
    return {name: classes for name, classes in found.items() if classes}


def _plain(name: str) -> str:
    return re.sub(r"[\s_-]+", " ", unicodedata.normalize("NFKC", name)).strip().casefold()
