"""Each image's answer is one vector, of length 1 unless the caller says otherwise."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from pixrelay.errors import ModelError
from pixrelay.model.info import ModelInfo
from pixrelay.protocol.options import switch_of
from pixrelay.protocol.request import Reply
from pixrelay.protocol.schema import NUMBER, array_of, query_parameter
from pixrelay.tasks.raw import Shapes, Task, listed, shapes_of

VECTOR_NAMES = ("image_embeds", "pooler_output", "embedding", "embeddings")  # the best first


class Embedding(Task):
    schema = array_of(NUMBER)
    parameters = (query_parameter("normalize", "Scale each vector to length 1.", True),)

    def __init__(self, options: Mapping[str, str]) -> None:
        self._normalize = switch_of(options, "normalize", default=True)

    @staticmethod
    def outputs_used(info: ModelInfo, shapes: Shapes) -> list[str]:
        return [_vector_among(shapes)]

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
    if named := [name for name in VECTOR_NAMES if name in vectors]:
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
