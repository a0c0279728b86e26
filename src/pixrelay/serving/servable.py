"""The two interfaces behind the data plane: a Servable takes requests, and a Runner tensors."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

from pixrelay.errors import BadInputError, LimitError, ModelError
from pixrelay.imaging.geometry import Placement
from pixrelay.model.contract import TensorSpec
from pixrelay.model.info import ModelInfo
from pixrelay.process.threads import LARGE_TEXT, MANY_NUMBERS, offload_if
from pixrelay.protocol import jsontext, v1
from pixrelay.protocol.options import Options
from pixrelay.protocol.request import Body, Instances, Reply, Request
from pixrelay.serving.admission import COPIES
from pixrelay.serving.budget import Claim
from pixrelay.serving.call import Call
from pixrelay.tasks.raw import Task
from pixrelay.tensors import Array, JsonText, Tensors, element_total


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
    makes_masks: bool  # just as we would, so that its scores need not cross

    @abstractmethod
    async def run(self, call: Call, inputs: Tensors, options: Options | None = None) -> Tensors:
        """`options` are for the predictor's hook."""

    @abstractmethod
    async def answers(
        self, call: Call, inputs: Tensors, options: Options, placement: Placement | None = None
    ) -> list[JsonText]:
        """The predictor's own."""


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

    async def read_inputs(self, call: Call, request: Request) -> tuple[Tensors, str | None]:
        """The request's tensors, and the name of the one that holds payloads, if any does.

        The options in a JSON body join `request.options` here, so make the task afterwards.
        """
        match inputs := request.inputs:
            case Instances(text):
                inputs = await self._parsed(call, request, v1.decode_request, text)
                if not request.may_repeat and call.ticket.replace_text(text, inputs):
                    request.inputs = inputs
            case Body(payload=text):
                inputs = await self._parsed(call, request, v1.decode_bare, text)
        # Payloads come as the lone input, or as the model's first.
        name = self.specs[0].name if self.specs and len(inputs) > 1 else next(iter(inputs))
        return inputs, name if name in inputs and inputs[name].dtype == object else None

    async def _parsed(
        self, call: Call, request: Request, decode: Callable[..., Tensors], text: bytes
    ) -> Tensors:
        with call.stage("parse"):
            heavy, hooked = len(text) > LARGE_TEXT, self.info.hooked
            return await offload_if(heavy, decode, text, self.specs, request.add_options, hooked)


def listed_payloads(tensor: Array, most: int) -> list[bytes]:
    if not tensor.size:
        raise BadInputError("expected at least one image, got none")
    if tensor.size > most:
        raise LimitError(f"{tensor.size} images in a request; the limit is {most} (--max-images)")
    return list(tensor.flat)


async def make_answers(call: Call, task: Task, reply: Reply) -> Any:
    if task.schema is None:  # rows need no work
        return task.answers(reply)
    if reply.info.is_spatial and not reply.placements:
        raise ModelError(
            "boxes and masks need the photo's size, and another service's code read the photo; "
            "put hooks on one service only, or give this one a postprocess"
        )
    call.ticket.charge(task.memory(reply))
    if scratch := task.scratch(reply):
        with Claim(call.ticket.admission.account) as claim, call.stage("postprocess"):
            await call.when_there_is_room(claim.grow, scratch)
            texts = await offload_if(True, _as_texts, task, reply)
        call.ticket.charge(COPIES * sum(map(len, texts)))
        return texts
    with call.stage("postprocess"):
        return await offload_if(element_total(reply.outputs) > MANY_NUMBERS, task.answers, reply)


def _as_texts(task: Task, reply: Reply) -> list[JsonText]:
    return [JsonText(jsontext.dumps(answer)) for answer in task.answers(reply)]
