"""The top classes of a classifier's logits, in the two forms that callers ask for."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from pixrelay.errors import BadInputError, ModelError
from pixrelay.tensors import Array, bytes_tensor

Labels = Sequence[str] | None

_FEW = 10


def top_classes(logits: Array, labels: Labels, k: int) -> list[list[dict[str, Any]]]:
    """For each row, the `k` likeliest classes with their softmax scores."""
    rows = logits.reshape(len(logits), math.prod(logits.shape[1:])).astype(np.float64)
    return [_top_of(row, labels, k) for row in rows]


def _top_of(row: Array, labels: Labels, k: int) -> list[dict[str, Any]]:
    if not row.size or not math.isfinite(peak := row[row.argmax()]):  # argmax finds a NaN too
        raise ModelError("the model's logits are not finite")
    row -= peak
    weights = np.exp(row, out=row)
    total = float(np.add.reduce(weights))
    return [
        {"label": _label(labels, i), "index": i, "score": np.float32(weights.item(i) / total)}
        for i in _ranked(weights, k)
    ]


def triton_classes(output: Array, labels: Labels, k: int) -> Array:
    """Triton's `value:index[:label]` strings, with no softmax."""
    if output.dtype == object or not output.size:
        raise BadInputError("classification needs an output that holds numbers")
    rows = output.reshape(len(output) if output.ndim > 1 else 1, -1).astype(np.float64)
    digits = 0 if output.dtype.kind in "biu" else 6
    strings = bytes_tensor(
        ":".join(filter(None, (f"{row[i]:.{digits}f}", str(i), _label(labels, i)))).encode()
        for row in rows
        for i in _ranked(row, k)
    )
    return strings.reshape(len(rows), -1) if output.ndim > 1 else strings


def _ranked(row: Array, k: int) -> list[int]:
    """Highest first; equal values in index order."""
    if k <= min(_FEW, len(row)) and (picked := _picked(row.copy(), k)):
        return picked
    threshold = np.partition(row, -k)[-k] if k < len(row) else -np.inf
    best = np.flatnonzero(~(row < threshold))
    return best[np.argsort(-row[best], kind="stable")][:k].tolist()  # type: ignore[no-any-return]


def _picked(row: Array, k: int) -> list[int] | None:
    """One call repeated is quicker than a sort's many. None if it meets NaN, or runs out."""
    picked = []
    for _ in range(k):
        picked.append(index := int(row.argmax()))
        if not row.item(index) > -math.inf:
            return None
        row[index] = -math.inf
    return picked


def _label(labels: Labels, index: int) -> str | None:
    return labels[index] if labels and index < len(labels) else None
