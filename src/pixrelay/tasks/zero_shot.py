"""A two-tower model classifies among the labels that a request names, as transformers does.

This task belongs to a request, not to a model: any request with `candidate_labels` gets it.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np

from pixrelay.errors import BadInputError, LimitError, quoted
from pixrelay.protocol.options import CANDIDATE_LABELS, texts_of
from pixrelay.protocol.request import Reply
from pixrelay.protocol.schema import STRING, array_of, optional_parameter
from pixrelay.tasks.classification import BYTES_A_CLASS, Classification, top_classes
from pixrelay.tasks.embedding import Embedding
from pixrelay.tensors import Array

TEMPLATE = "This is a photo of {}."
MAX_LABELS = 4096


class ZeroShot(Classification):
    parameters = (
        optional_parameter(CANDIDATE_LABELS, "Classify among these labels.", array_of(STRING)),
        optional_parameter(
            "hypothesis_template", f"Makes a text of each label. Default: {TEMPLATE}", STRING
        ),
        *Classification.parameters,
    )

    label_vectors: Array  # a unit vector for each of `texts`, which the Servable supplies

    def __init__(self, options: Mapping[str, str]) -> None:
        self._labels = texts_of(options, CANDIDATE_LABELS)
        if len(self._labels) > MAX_LABELS:
            raise LimitError(
                f"{CANDIDATE_LABELS}: {len(self._labels)} labels; the fixed limit is {MAX_LABELS}"
            )
        self._template = options.get("hypothesis_template", TEMPLATE)
        if self._template.count("{}") != 1 or len(self._template) > 1000:
            raise BadInputError(
                "hypothesis_template: expected a sentence with one {} for the label, "
                f"got {quoted(self._template)}"
            )
        super().__init__({"top_k": str(MAX_LABELS), **options})

    @property
    def texts(self) -> list[str]:
        return [self._template.replace("{}", label) for label in self._labels]

    def answers(self, reply: Reply) -> Any:
        if reply.tokens:  # a hook has passed a text on
            raise BadInputError(f"{CANDIDATE_LABELS} classify images, and the request has a text")
        tower = reply.info.text_tower
        assert tower
        cosines = np.stack(Embedding({}).answers(reply)) @ self.label_vectors.T
        scores = self._scores or tower.scores
        return [
            top_classes(row, self._labels, self._top_k, scores, self._threshold)
            for row in tower.scale * cosines + tower.bias
        ]

    def memory(self, reply: Reply) -> int:
        rows, shown = len(next(iter(reply.outputs.values()))), min(self._top_k, len(self._labels))
        longest = sorted(map(len, self._labels))[-shown:]
        return rows * (BYTES_A_CLASS * shown + 8 * sum(longest) + 8 * len(self._labels))
