"""Each image's answer is one vector, of length 1 unless the caller says otherwise."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from pixrelay.errors import ModelError
from pixrelay.evaluation.agreement import Agreement
from pixrelay.evaluation.figures import Figure, share
from pixrelay.model.facts import Traits
from pixrelay.model.info import ModelInfo
from pixrelay.protocol.options import switch_of
from pixrelay.protocol.request import Reply
from pixrelay.protocol.schema import NUMBER, array_of, query_parameter
from pixrelay.tasks.base import Shapes, Specs, Task, listed, shapes_of
from pixrelay.tensors import Array

# The best first.
_VECTOR_NAMES = ("sentence_embedding", "image_embeds", "pooler_output", "embedding", "embeddings")
_VECTORS_AT_ONCE = 256


class Embedding(Task):
    schema = array_of(NUMBER)
    parameters = (query_parameter("normalize", "Scale each vector to length 1.", True),)
    evidence = "it gives a vector with an embedding's name"
    wants_features = drops_outputs = True

    def __init__(self, options: Mapping[str, str]) -> None:
        self._normalize = switch_of(options, "normalize", default=True)

    @classmethod
    def recognises(cls, model: Traits, observed: Specs) -> bool:
        """True only if all other outputs are hidden states: any other might be the real answer."""
        named = [s for s in observed if s.name in _VECTOR_NAMES and _is_vector(s.shape)]
        is_backbone = all(spec in named or "hidden_state" in spec.name for spec in observed)
        return bool(named and is_backbone and model.recipe and not (model.labels or model.outputs))

    @staticmethod
    def outputs_used(model: Traits, shapes: Shapes) -> list[str]:
        return [_vector_among(shapes)]

    @staticmethod
    def agreement(info: ModelInfo) -> Agreement:
        return _SameNeighbours(info)

    def answers(self, reply: Reply) -> Any:
        output = reply.outputs[_vector_among(shapes_of(reply.outputs))]
        vectors = output.reshape(len(output) if output.ndim > 1 else 1, -1)
        if output.dtype == object or len(reply.placements) not in (0, len(vectors)):
            raise ModelError("the model did not give a vector of numbers for each image")
        vectors = vectors.astype(np.float64)
        if not np.isfinite(vectors).all():
            raise ModelError("the model's vector is not finite")
        if self._normalize:  # zeros stay zeros, as in torch
            vectors /= np.maximum(np.linalg.norm(vectors, axis=1, keepdims=True), 1e-300)
        return list(vectors.astype(np.float32))


def _vector_among(shapes: Shapes) -> str:
    vectors = [name for name, shape in shapes.items() if _is_vector(shape)]
    if named := [name for name in _VECTOR_NAMES if name in vectors]:
        return named[0]
    if len(vectors) == 1:
        return vectors[0]
    found = listed(shapes)
    if vectors:
        raise ModelError(
            f"several outputs could be the embedding ({found}); list one under outputs in --config"
        )
    raise ModelError(
        f"an embedding is [N, D] or [N, D, 1, 1], and the model gives {found}; "
        "pool it in the model, or use --task raw"
    )


def _is_vector(shape: Sequence[int]) -> bool:
    if len(shape) == 1:  # of a model that takes one image at a time
        return shape[0] > 1
    return sum(size != 1 for size in shape[1:]) == 1


class _SameNeighbours(Agreement):
    measure = "share with the same nearest neighbour"

    def __init__(self, info: ModelInfo) -> None:
        super().__init__(info)
        self._vectors: dict[int, tuple[Array, Array]] = {}

    def add(self, first: Any, second: Any) -> None:
        # Count duplicate photos once: any two models agree that they are neighbours.
        pair = np.asarray(first, np.float32), np.asarray(second, np.float32)
        self._vectors[hash(pair[0].tobytes())] = pair

    def figure(self) -> Figure:
        if len(self._vectors) < 3:  # two photos have only each other
            return share(self.measure, [])
        sides = zip(*self._vectors.values(), strict=True)
        one, other = (_nearest(np.stack(side)) for side in sides)
        return share(self.measure, [(same, 1) for same in (one == other).tolist()])


def _nearest(vectors: Array) -> Array:
    """The index of each unit vector's nearest neighbour."""
    found = []
    for start in range(0, len(vectors), _VECTORS_AT_ONCE):
        cosines = vectors[start : start + _VECTORS_AT_ONCE] @ vectors.T
        np.fill_diagonal(cosines[:, start:], -np.inf)
        found.append(cosines.argmax(1))
    return np.concatenate(found)
