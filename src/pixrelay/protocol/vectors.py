"""What OpenAI's and Hugging Face's bodies for embeddings have in common."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from pixrelay.errors import BadInputError, ModelError, PixrelayError, about_lone_payload
from pixrelay.protocol import jsontext
from pixrelay.tensors import Array, JsonText, Tensors, bytes_tensor


def as_inputs(strings: Sequence[str], read: Callable[[str], bytes]) -> Tensors:
    """One payload for each string. An error of `read` says which string it is about."""
    payloads = []
    for index, string in enumerate(strings):
        try:
            payloads.append(read(string))
        except PixrelayError as error:
            raise error.at_instance(index) from None
    return {"input-0": bytes_tensor(payloads)}


def located_in(field: str | None, error: PixrelayError) -> PixrelayError:
    """Rewrites an error's `instances[i]` as `field[i]`, or drops it if there is no `field`."""
    if error.index is None:
        return error
    located = about_lone_payload(error)
    if field:
        located = located.at(f"{field}[{error.index}]")
        located.index = error.index
    return located


def dimensions_of(value: Any) -> int | None:
    """Infinity's clients send 0 for a whole vector."""
    if value is None or (type(value) is int and value >= 0):
        return value or None
    raise BadInputError(f"dimensions: expected a whole number, got {jsontext.shown(value)}")


def vector_in(answer: Any, dimensions: int | None) -> Array:
    """An embedder's answer as FP32. It is JSON if it crossed the hop, or if a hook made it."""
    vector = jsontext.loads(answer) if isinstance(answer, JsonText) else answer
    if not (isinstance(vector, np.ndarray) and vector.ndim == 1):
        raise ModelError(f"the model's answer is not a vector: {jsontext.shown(vector)}")
    # Truncating a vector is valid only for a model that was trained for it (Matryoshka).
    if dimensions not in (None, len(vector)):
        raise BadInputError(
            f"dimensions: this model's vectors have {len(vector)} numbers and can't be resized; "
            f"got {dimensions}"
        )
    return vector.astype("<f4", copy=False)
