"""The two interfaces behind the data plane: a Servable takes requests, and a Runner tensors."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

from pixrelay.errors import BadInputError, LimitError
from pixrelay.imaging.geometry import Placement
from pixrelay.model.contract import TensorSpec
from pixrelay.model.info import ModelInfo
from pixrelay.process.threads import LARGE_TEXT, MANY_NUMBERS, offload_if
from pixrelay.protocol import v1
from pixrelay.protocol.request import Body, Instances, Reply, Request
from pixrelay.serving.call import Call
from pixrelay.tasks.task import Task
from pixrelay.tensors import Array, Tensors, element_total


class Runner(ABC):
    """The predictor's batcher, or the transformer's hop."""

    image_input: TensorSpec | None = None  # how it wants images, if not as the model's first input

    @abstractmethod
    def check_room(self) -> None:
        """Raises OverloadedError if a request would be refused, before it is decoded in vain."""

    @abstractmethod
    def rows_per_part(self, row_bytes: int, *, images: bool) -> int | None:
        """The most rows to give one `run`. None if the rows may not be separated."""

    @abstractmethod
    async def run(self, call: Call, inputs: Tensors) -> Tensors: ...

    async def close(self) -> None:  # noqa: B027
        """Gives back what it holds."""


class RemoteRunner(Runner):
    reads_payloads: bool  # the predictor has a hook or handler, which wants them as they came

    @abstractmethod
    async def run(self, call: Call, inputs: Tensors, top_k: int | None = None) -> Tensors:
        """With `top_k`, the predictor makes the answers, and sends them as one tensor of JSON."""


class Servable(ABC):
    """A model as the data plane sees it. `compose.py` chooses its kind, once."""

    def __init__(self, info: ModelInfo, behind: "Runner | Servable | None") -> None:
        self.info = info
        self.specs = info.inputs  # what a caller's tensors are read as
        self._behind = behind

    @abstractmethod
    async def predict(self, call: Call, request: Request) -> Reply: ...

    def check_room(self) -> None:
        if self._behind:
            self._behind.check_room()

    async def close(self) -> None:
        if self._behind:
            await self._behind.close()


async def read_inputs(call: Call, request: Request, specs: Sequence[TensorSpec]) -> Tensors:
    """The request's tensors, parsed now if its protocol left their types to the model."""
    match request.inputs:
        case Instances(text):
            with call.stage("parse"):
                inputs = await offload_if(len(text) > LARGE_TEXT, v1.decode_request, text, specs)
            if not request.may_repeat and call.ticket.replace_text(text, inputs):
                request.inputs = inputs
            return inputs
        case Body(payload=body):
            with call.stage("parse"):
                return await offload_if(len(body) > LARGE_TEXT, v1.decode_bare, body, specs)
    return request.inputs


def payload_input(inputs: Tensors, specs: Sequence[TensorSpec]) -> str | None:
    """The name under which payloads came: as the lone input, or as the model's first."""
    name = next(iter(inputs)) if len(inputs) == 1 or not specs else specs[0].name
    return name if name in inputs and inputs[name].dtype == object else None


def listed_payloads(tensor: Array, most: int) -> list[bytes]:
    if not tensor.size:
        raise BadInputError("expected at least one image, got none")
    if tensor.size > most:
        raise LimitError(f"{tensor.size} images in a request; the limit is {most} (--max-images)")
    return list(tensor.flat)


async def make_answers(
    call: Call, task: Task, outputs: Tensors, placements: Sequence[Placement] = ()
) -> Any:
    if task.schema is None:  # rows need no work
        return task.answers(outputs, placements)
    with call.stage("postprocess"):
        heavy = element_total(outputs) > MANY_NUMBERS
        return await offload_if(heavy, task.answers, outputs, placements)
