"""The two interfaces behind the data plane: a Servable takes requests, and a Runner tensors."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

from pixrelay.errors import BadInputError, LimitError, ModelError
from pixrelay.imaging.geometry import Placement
from pixrelay.model.contract import TensorSpec
from pixrelay.model.info import ModelInfo
from pixrelay.process.threads import LARGE_TEXT, MANY_NUMBERS, offload_if
from pixrelay.protocol import jsontext, v1
from pixrelay.protocol.options import CANDIDATE_LABELS, Options
from pixrelay.protocol.request import Body, Instances, Reply, Request, Wants
from pixrelay.protocol.texts import no_text_tower
from pixrelay.serving.admission import BUFFER_COPIES, drop_json
from pixrelay.serving.call import Call
from pixrelay.serving.photos import Picture
from pixrelay.tasks import task_of
from pixrelay.tasks.base import Task
from pixrelay.tensors import Array, JsonText, Tensors, element_total, row_count


class Runner(ABC):
    """The predictor's batcher, or the transformer's hop."""

    image_input: TensorSpec | None = None  # how it wants images, if not as the model's first input

    @abstractmethod
    def check_room(self) -> None:
        """Raises OverloadedError if the queue is full, before a request is decoded for nothing."""

    @abstractmethod
    def rows_per_part(self, row_bytes: int, *, images: bool) -> int | None:
        """The most rows to give one `run`. None if the rows may not be separated."""

    @abstractmethod
    async def run(self, call: Call, inputs: Tensors) -> Tensors: ...

    async def close(self) -> None:  # noqa: B027
        """Releases its resources."""


class RemoteRunner(Runner):
    reads_payloads: bool  # the predictor has a hook or handler, which needs the original bytes
    makes_masks: bool  # the predictor makes the masks that we would, so its logits needn't cross

    @abstractmethod
    async def run(self, call: Call, inputs: Tensors, options: Options | None = None) -> Tensors:
        """`options` are for the predictor's hook."""

    @abstractmethod
    async def answers(
        self, call: Call, inputs: Tensors, options: Options, placement: Placement | None = None
    ) -> list[JsonText]:
        """The answers as the predictor makes them, in place of its tensors."""


class Servable(ABC):
    """A model as the data plane sees it. `compose.py` chooses its kind, once."""

    keeps_text = False  # whether it may have to parse a request's text again

    def __init__(self, info: ModelInfo, behind: "Runner | Servable | None") -> None:
        self.info = info
        self.specs = info.inputs  # what a caller's tensors are read as
        self._behind = behind

    @abstractmethod
    async def predict(self, call: Call, request: Request) -> Reply: ...

    async def predict_pictures(
        self, call: Call, pictures: Sequence[Picture], request: Request
    ) -> Reply:
        """Answers for tiles or crops, which stand in for the request's inputs. No hook runs."""
        assert isinstance(self._behind, Servable)
        return await self._behind.predict_pictures(call, pictures, request)

    async def task_for(self, call: Call, options: Options) -> Task:
        """The Task that makes the answers for these options. Raises if an option is bad."""
        if isinstance(self._behind, Servable):
            return await self._behind.task_for(call, options)
        if CANDIDATE_LABELS in options and not self.info.has_custom_io:  # a hook may read them
            raise no_text_tower(self.info).at(CANDIDATE_LABELS)
        return task_of(self.info)(options)

    def check_room(self) -> None:
        if self._behind:
            self._behind.check_room()

    async def close(self) -> None:
        if self._behind:
            await self._behind.close()

    async def read(self, call: Call, text: Instances | Body, query: Options) -> Request:
        """Builds a Request from a body that states no datatypes. The query's options win."""
        inputs, options = await self.parse(call, text)
        is_body = isinstance(text, Body)
        if inputs and not (is_body or self.keeps_text):
            drop_json(call.ticket, text.payload, inputs)
        return Request(
            inputs,
            wants=Wants.ANSWERS,
            options={**options, **query},
            unparsed=None if inputs else text,
            lone=is_body,
        )

    async def parse(self, call: Call, text: Instances | Body) -> v1.Decoded:
        """The tensors and options in a body. No tensors if a hook or handler is to read it."""
        decode, data = v1.decode_bare if isinstance(text, Body) else v1.decode_request, text.payload
        has_custom_io = self.info.has_custom_io
        with call.stage("parse"):
            return await offload_if(len(data) > LARGE_TEXT, decode, data, self.specs, has_custom_io)

    def payload_input(self, inputs: Tensors) -> str | None:
        """The name of the input that holds payloads: the only input, or the model's first."""
        name = self.specs[0].name if self.specs and len(inputs) > 1 else next(iter(inputs))
        return name if name in inputs and inputs[name].dtype == object else None

    def one_answer_if_bare(self, request: Request, reply: Reply) -> Reply:
        """A bare body gets exactly one answer, even if it is JSON with several images or rows."""
        if request.lone and request.wants is Wants.ANSWERS:
            rows = row_count(reply.outputs) if reply.outputs else len(reply.answers)
            if (name := self.payload_input(request.inputs)) is None:
                reply.answers = [v1.rows_of(reply.outputs)]
            elif not request.inputs[name].size == rows == 1:
                reply.answers = [reply.answers]
        return reply


def listed_payloads(tensor: Array, most: int) -> list[bytes]:
    if not tensor.size:
        raise BadInputError("expected at least one image, got none")
    if tensor.size > most:
        raise LimitError(f"{tensor.size} images in a request; the limit is {most} (--max-images)")
    return list(tensor.flat)


async def make_answers(call: Call, task: Task, reply: Reply) -> Any:
    if task.schema is None:  # raw outputs need no postprocessing
        return task.answers(reply)
    if task.is_spatial and not reply.placements:
        raise ModelError(
            "boxes and masks need the photo's size, and another service's code read the photo; "
            "put hooks on one service only, or give this one a postprocess"
        )
    call.ticket.claim(task.memory(reply))
    if scratch := await offload_if(reply.info.has_instance_masks, task.scratch, reply):
        with call.ticket.borrow() as claim, call.stage("postprocess"):
            await call.when_there_is_room(claim.grow, scratch)
            texts = await offload_if(True, _as_texts, task, reply)
        call.ticket.claim(BUFFER_COPIES * sum(map(len, texts)))
        return texts
    with call.stage("postprocess"):
        return await offload_if(element_total(reply.outputs) > MANY_NUMBERS, task.answers, reply)


def _as_texts(task: Task, reply: Reply) -> list[JsonText]:
    return [JsonText(jsontext.dumps(answer)) for answer in task.answers(reply)]
