"""The usual Servable: images become tensors by a recipe, and outputs become a task's answers.

Each request is decoded and checked here, before any batching, so that a bad one fails alone.
"""

import math
from collections.abc import Awaitable, Callable, Sequence
from functools import partial
from typing import Any, TypeVar

from pixrelay.errors import BadInputError, quoted
from pixrelay.imaging.geometry import Placement
from pixrelay.imaging.recipe import Recipe
from pixrelay.model.contract import TensorSpec, conform_inputs
from pixrelay.model.info import ModelInfo
from pixrelay.process.threads import LARGE_BINARY, offload_if
from pixrelay.protocol.request import Reply, Request
from pixrelay.protocol.texts import is_text, no_text_tower
from pixrelay.resolver.recipes import how_to_state_one
from pixrelay.serving.admission import BUFFER_COPIES, BYTES_AS_TEXT, OUTPUT_COPIES
from pixrelay.serving.call import Call
from pixrelay.serving.photos import PhotoReader, Photos, Picture
from pixrelay.serving.pixels import PIXELS, normalised
from pixrelay.serving.servable import RemoteRunner, Runner, Servable, listed_payloads, make_answers
from pixrelay.serving.split import WIDTH, WINDOW, in_parts, join
from pixrelay.tasks import task_of
from pixrelay.tasks.base import Task
from pixrelay.tensors import (
    DTYPES,
    Tensors,
    as_one_row,
    byte_total,
    element_total,
    row_count,
    rows_between,
)

T = TypeVar("T")

_UNSTATED_INPUT = TensorSpec("FP32", (), name="input-0")


class ImageModel(Servable):
    def __init__(self, info: ModelInfo, runner: Runner, reader: PhotoReader) -> None:
        super().__init__(info, runner)
        self._task = task_of(info)
        self._runner = runner
        self._reader = reader
        self._preprocessor = reader.preprocessor_for(info)
        self._first_input = next(iter(info.inputs), _UNSTATED_INPUT)
        self._image_input = runner.image_input or self._first_input
        # The size of one row's outputs. A dynamic dimension counts as 1, and the rest is claimed
        # once the outputs exist.
        values = [abs(math.prod(spec.shape)) for spec in info.outputs]
        self._output_values = sum(values)
        self._output_bytes = sum(
            count * DTYPES[spec.dtype].itemsize
            for count, spec in zip(values, info.outputs, strict=True)
        )

    async def predict(self, call: Call, request: Request) -> Reply:
        task = await self.task_for(call, request.task_options)
        name = self.payload_input(request.inputs)
        if name is not None and self.info.recipe:
            reply = await self._predict_payloads(call, request, task, name)
        else:
            reply = await self._predict_tensors(call, request, task, name)
        return self.one_answer_if_bare(request, reply)

    async def predict_pictures(
        self, call: Call, pictures: Sequence[Picture], request: Request
    ) -> Reply:
        task = await self.task_for(call, request.options)
        return await self._predict_photos(call, task, self._photos(pictures, request, ""), {})

    async def _predict_payloads(self, call: Call, request: Request, task: Task, name: str) -> Reply:
        files = listed_payloads(request.inputs[name], self._reader.max_images)
        for index, file in enumerate(files):
            if is_text(file):
                raise request.locate(no_text_tower(self.info), name, index)
        others = self._companions(request.inputs, name, len(files))
        return await self._predict_photos(call, task, self._photos(files, request, name), others)

    async def _predict_photos(
        self, call: Call, task: Task, photos: Photos, others: Tensors
    ) -> Reply:
        request, recipe, reply = photos.request, photos.recipe, photos.reply
        wants_answers = request.wants_answers(has_payloads=True)
        if wants_answers and (task.is_spatial or recipe.varies) and not request.names_a_tensor:
            # Each photo's outputs may be huge and have their own shape, so they are never joined.
            answer = partial(self._answer_photo, call, task, photos, others)
            reply.answers = await self._in_parts(call, photos, 1, answer)
            return reply
        reply.outputs = await self._run_photos(call, photos, others)
        if wants_answers:
            reply.answers = await make_answers(call, task, reply)
        return reply

    async def _predict_tensors(
        self, call: Call, request: Request, task: Task, payloads: str | None
    ) -> Reply:
        """`payloads` names an input that goes to the model as BYTES, since it has no recipe."""
        inputs = request.inputs
        if payloads is not None:
            inputs = self._as_bytes_input(inputs)
        elif self.info.recipe and PIXELS.name in inputs:
            inputs = await self._from_pixels(call, inputs, self.info.recipe)
        wants_answers = request.wants_answers(has_payloads=payloads is not None)
        drops_outputs = wants_answers and self._task.is_spatial and not request.names_a_tensor
        outputs = await self._run_tensors(call, request, inputs, reserves=not drops_outputs)
        reply = Reply(self.info, outputs, placements=self._placements(request, inputs))
        if wants_answers:
            reply.answers = await make_answers(call, task, reply)
        if drops_outputs:
            reply.outputs = {}
        return reply

    def _photos(self, files: Sequence[Picture], request: Request, name: str) -> Photos:
        recipe, decoders = self.info.recipe, self._reader.decoders
        assert recipe
        return Photos(files, request, name, recipe, self._preprocessor, decoders, Reply(self.info))

    async def _run_photos(self, call: Call, photos: Photos, others: Tensors) -> Tensors:
        joins = self.info.max_batch_size and not photos.recipe.varies
        most = self._rows_per_part(_row_bytes(photos.recipe), images=True) if joins else 1
        size = min(most or 1, math.ceil(len(photos.files) / WIDTH))  # so that every core decodes
        run = partial(self._run_part, call, photos, others)
        self._reserve_outputs(call, photos.request, len(photos.files))
        return await join(await self._in_parts(call, photos, size, run))

    async def _answer_photo(
        self, call: Call, task: Task, photos: Photos, others: Tensors, index: int, stop: int
    ) -> Any:
        if isinstance(self._runner, RemoteRunner) and self._runner.makes_masks:
            part = await self._part(call, photos, others, index, stop)
            placement = photos.reply.placements[index]
            return (await self._runner.answers(call, part, task.options, placement))[0]
        outputs = await self._run_part(call, photos, others, index, stop)
        reply = Reply(self.info, outputs, placements={0: photos.reply.placements[index]})
        answers = await make_answers(call, task, reply)
        if task.schema:
            call.ticket.release(OUTPUT_COPIES * byte_total(outputs))
        else:  # the raw outputs are the answer
            call.ticket.claim(BYTES_AS_TEXT * element_total(outputs))
        return answers[0]

    async def _in_parts(
        self, call: Call, photos: Photos, size: int, run: Callable[[int, int], Awaitable[T]]
    ) -> list[T]:
        row_bytes = _row_bytes(photos.recipe)
        if photos.request.crops:
            call.ticket.claim(row_bytes * len(photos.files))
        held = row_bytes * min(len(photos.files), size * WINDOW)
        await call.when_there_is_room(call.ticket.claim, BUFFER_COPIES * held, held)
        try:
            return await in_parts(len(photos.files), size, run)
        finally:
            call.ticket.release(BUFFER_COPIES * held, held)

    async def _part(
        self, call: Call, photos: Photos, others: Tensors, start: int, stop: int
    ) -> Tensors:
        tensor = await photos.tensor(call, start, stop, self._image_input)
        return {self._image_input.name: tensor} | rows_between(others, start, stop)

    async def _run_part(
        self, call: Call, photos: Photos, others: Tensors, start: int, stop: int
    ) -> Tensors:
        outputs = await self._runner.run(call, await self._part(call, photos, others, start, stop))
        return outputs if self.info.max_batch_size else as_one_row(outputs)

    def _placements(self, request: Request, tensors: Tensors) -> dict[int, Placement]:
        """Where each tensor lies in its photo: as a transformer says, or else over all of it."""
        if not self._task.is_spatial:
            return {}
        if (images := tensors.get(self._first_input.name, next(iter(tensors.values())))).ndim < 3:
            return {}
        is_last = self.info.recipe and self.info.recipe.layout == "HWC"
        height, width = images.shape[-3:-1] if is_last else images.shape[-2:]
        if placement := request.placement:
            self._preprocessor.check_size(*placement.size)
        rows = range(math.prod(images.shape[:-3]))
        return dict.fromkeys(rows, placement or Placement.of_tensor(width, height))

    def _reserve_outputs(self, call: Call, request: Request, rows: int) -> None:
        as_text = 0 if request.wants_only_bytes else BYTES_AS_TEXT * self._output_values
        call.ticket.reserve(rows * (OUTPUT_COPIES * self._output_bytes + as_text))

    def _rows_per_part(self, row_bytes: int, *, images: bool) -> int | None:
        return self._runner.rows_per_part(max(row_bytes, self._output_bytes), images=images)

    def _companions(self, inputs: Tensors, images: str, rows: int) -> Tensors:
        """The inputs that go with the images, which must have a row for each."""
        others = {name: array for name, array in inputs.items() if name != images}
        if bool(others) != (len(self.specs) > 1):
            names = [spec.name for spec in self.specs]
            raise BadInputError(f"expected inputs {names}, got images and {quoted(list(others))}")
        others = conform_inputs(others, self.specs[1:])
        if others and row_count(others) != rows:
            raise BadInputError(f"expected {rows} rows in every input, one for each image")
        return others

    async def _from_pixels(self, call: Call, inputs: Tensors, recipe: Recipe) -> Tensors:
        spec, others = self._first_input, inputs.copy()
        photos = others.pop(PIXELS.name)
        size = DTYPES[spec.dtype].itemsize * photos.size
        call.ticket.claim(BUFFER_COPIES * size, buffered=size)
        tensor = await offload_if(size > LARGE_BINARY, normalised, photos, recipe, spec)
        return {spec.name: tensor} | others

    def _as_bytes_input(self, inputs: Tensors) -> Tensors:
        """Reshapes payloads to the model's BYTES input, which may be [N, 1], [N] or a scalar."""
        if self.specs and len(inputs) == len(self.specs) and self.specs[0].dtype != "BYTES":
            raise BadInputError(_without_recipe(self.info))
        if len(inputs) > 1:
            return inputs
        ((name, payloads),) = inputs.items()
        match self.specs:
            case [TensorSpec("BYTES", [_, 1])] if payloads.ndim < 2:
                return {name: payloads.reshape(-1, 1)}
            case [TensorSpec("BYTES", [_])] if payloads.shape[1:] in ((), (1,)):
                return {name: payloads.reshape(-1)}
            case [TensorSpec("BYTES", [])] if payloads.size == 1:
                return {name: payloads.reshape(())}
        return inputs

    async def _run_tensors(
        self, call: Call, request: Request, inputs: Tensors, *, reserves: bool
    ) -> Tensors:
        size, recipe = byte_total(inputs), self.info.recipe
        checked = await offload_if(size > LARGE_BINARY, conform_inputs, inputs, self.specs)
        rows = row_count(checked)
        if self.info.max_batch_size and not rows:
            shapes = {name: list(array.shape) for name, array in checked.items()}
            raise BadInputError(f"expected the same number of rows, at least one; got {shapes}")
        if reserves:
            self._reserve_outputs(call, request, rows if rows and self.info.max_batch_size else 1)
        if not rows or rows == 1:
            return await self._runner.run(call, checked)
        images = recipe is not None and next(iter(checked.values())).shape[1:] == recipe.shape
        images &= all(spec.shape[:1] == (-1,) for spec in self.specs)
        most = self._rows_per_part(math.ceil(size / rows), images=images)

        async def run(start: int, stop: int) -> Tensors:
            return await self._runner.run(call, rows_between(checked, start, stop))

        return await join(await in_parts(rows, most or rows, run))


def _without_recipe(info: ModelInfo) -> str:
    spec = info.inputs[0]
    cause = f", as {info.recipe_problem}" if info.recipe_problem else ""
    return (
        f"input {spec.name!r}: expected {spec}, got an image or text; the model has no recipe for "
        f"images{cause}. {how_to_state_one(info)}"
    )


def _row_bytes(recipe: Recipe) -> int:
    return 4 * math.prod(recipe.shape)
