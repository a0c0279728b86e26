"""The tensors of a reply, as its request asked for them."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import numpy as np

from pixrelay.errors import BadInputError
from pixrelay.process.threads import LARGE_BINARY, MANY_NUMBERS, offload_if
from pixrelay.protocol import jsontext
from pixrelay.protocol.request import ANSWERS_OUTPUT, Reply, Request
from pixrelay.serving.call import Call
from pixrelay.tasks.classification import BYTES_A_CLASS
from pixrelay.tensors import Array, Tensors, bytes_tensor, element_total, ranked

T = TypeVar("T")


def requested_outputs(request: Request, reply: Reply) -> Tensors:
    outputs = reply.outputs
    if reply.answers is not None and not request.outputs:
        outputs = {ANSWERS_OUTPUT: _as_tensor(reply.answers)}
    # A model's own `answers` wins.
    elif reply.answers is not None and ANSWERS_OUTPUT not in outputs:
        outputs = {**outputs, ANSWERS_OUTPUT: _as_tensor(reply.answers)}
    request.check_output_names(list(outputs))
    chosen = {name: outputs[name] for name in request.outputs or outputs}
    for name, wanted in request.outputs.items():
        if wanted.classes:
            labels = reply.info.labels if name == next(iter(outputs)) else None
            chosen[name] = triton_classes(chosen[name], labels, wanted.classes)
    return chosen


def _as_tensor(answers: Any) -> Array:
    """One element for each row, or a single element if the outputs share no rows."""
    has_rows = isinstance(answers, list) or np.ndim(answers) > 0
    return bytes_tensor(map(jsontext.dumps, answers if has_rows else [answers]))


async def encoded_v2(
    encode: Callable[[dict[str, str], Tensors, Request], T],
    request: Request,
    reply: Reply,
    call: Call,
) -> T:
    version = call.asked_version or call.version
    head = {"model_name": reply.info.name, "model_version": version, "id": request.id or call.id}
    for name, wanted in request.outputs.items():
        if wanted.classes and (output := reply.outputs.get(name)) is not None:
            rows = len(output) if output.ndim > 1 else 1
            call.ticket.claim(BYTES_A_CLASS * min(rows * wanted.classes, output.size))
    most = LARGE_BINARY if request.wants_only_bytes else MANY_NUMBERS
    heavy = element_total(reply.outputs) > most
    return await offload_if(heavy, lambda: encode(head, requested_outputs(request, reply), request))


def triton_classes(output: Array, labels: Sequence[str] | None, k: int) -> Array:
    """Triton's `value:index[:label]` strings, with no softmax."""
    if output.dtype == object or not output.size:
        raise BadInputError("classification needs an output that holds numbers")
    rows = output.reshape(len(output) if output.ndim > 1 else 1, -1).astype(np.float64)
    digits, names = 0 if output.dtype.kind in "biu" else 6, labels or ()
    strings = bytes_tensor(
        ":".join(filter(None, (f"{row[i]:.{digits}f}", str(i), *names[i : i + 1]))).encode()
        for row in rows
        for i in ranked(row, k)
    )
    return strings.reshape(len(rows), -1) if output.ndim > 1 else strings
