"""The usual Servable: images become tensors by a recipe, and outputs become a task's answers.

Each request is decoded and checked here, before any batching, so that a bad one fails alone.
"""

import math
from functools import partial

import numpy as np

from pixrelay.errors import BadInputError, PixrelayError, quoted
from pixrelay.imaging.preprocess import Prepared, Preprocessor, normalise
from pixrelay.imaging.recipe import Recipe
from pixrelay.model.contract import TensorSpec, conform_inputs
from pixrelay.model.info import ModelInfo
from pixrelay.process.threads import LARGE_BINARY, offload_if
from pixrelay.protocol import v1
from pixrelay.protocol.options import switch_of
from pixrelay.protocol.request import Body, Reply, Request
from pixrelay.serving.call import Call
from pixrelay.serving.decoders import Decoders
from pixrelay.serving.servable import Runner, Servable, listed_payloads, make_answers
from pixrelay.serving.split import WIDTH, WINDOW, in_parts, join
from pixrelay.tasks import task_of
from pixrelay.tensors import (
    DTYPES,
    FLOATS,
    Array,
    JsonText,
    Tensors,
    byte_total,
    row_count,
    rows_between,
)

_UNSTATED_INPUT = TensorSpec("FP32", (), name="input-0")


class ImageModel(Servable):
    def __init__(
        self,
        info: ModelInfo,
        runner: Runner,
        preprocessor: Preprocessor,
        decoders: Decoders,
        max_images: int,
    ) -> None:
        super().__init__(info, runner)
        self._runner = runner
        self._preprocessor = preprocessor
        self._decoders = decoders
        self._max_images = max_images
        self._image_input = runner.image_input or next(iter(info.inputs), _UNSTATED_INPUT)
        # Of one row's outputs. A free size counts as 1, and the rest is charged when it comes.
        values = [abs(math.prod(spec.shape)) for spec in info.outputs]
        self._output_values = sum(values)
        self._output_bytes = sum(
            count * DTYPES[spec.dtype].itemsize
            for count, spec in zip(values, info.outputs, strict=True)
        )

    async def predict(self, call: Call, request: Request) -> Reply:
        inputs, name = await self.read_inputs(call, request)
        task = task_of(self.info)(request.options)
        if name is None:
            reply = Reply(self.info, await self._run_tensors(call, request, inputs))
        elif recipe := self.info.recipe:
            reply = await self._run_images(call, request, inputs, name, recipe)
        else:
            payloads = self._as_bytes_input(inputs)
            reply = Reply(self.info, await self._run_tensors(call, request, payloads))
        if request.wants_answers(name):
            reply.answers = await make_answers(call, task, reply)
        if isinstance(request.inputs, Body):
            if name is None:
                reply.answers = [v1.rows_of(reply.outputs)]
            elif not inputs[name].size == row_count(reply.outputs) == 1:
                reply.answers = [reply.answers]  # the body was JSON with several images
        return reply

    async def _run_images(
        self, call: Call, request: Request, inputs: Tensors, name: str, recipe: Recipe
    ) -> Reply:
        info, target = self.info, self._image_input
        images = listed_payloads(inputs[name], self._max_images)
        others = self._companions(inputs, name, len(images))
        row_bytes = 4 * math.prod(recipe.shape)
        most = self._rows_per_part(row_bytes, images=True) if info.max_batch_size else 1
        size = min(most or 1, math.ceil(len(images) / WIDTH))  # so that every core decodes
        reply = Reply(info)
        crops = request.options and switch_of(request.options, "crops")

        def decode(index: int, row: Array, memory: float) -> None:
            try:
                prepared = self._prepare(images[index], recipe, memory)
            except PixrelayError as error:
                raise request.locate(error, name, index) from None
            reply.placements[index] = prepared.placement
            if crops:
                reply.crops[index] = prepared.to_png(recipe)
            if row.dtype == np.float32:
                normalise(prepared.pixels, recipe, row)
            else:
                levels = normalise(prepared.pixels, recipe)
                row[...] = levels if target.dtype in FLOATS else np.rint(levels)

        async def run(start: int, stop: int) -> Tensors:
            batch = np.empty((stop - start, *recipe.shape), DTYPES[target.dtype])
            with call.stage("preprocess"):
                jobs = [partial(decode, index, row) for index, row in enumerate(batch, start)]
                await self._decoders.run(call.ticket, jobs)
            part = {target.name: batch[0] if len(target.shape) == 3 else batch}
            outputs = await self._runner.run(call, part | rows_between(others, start, stop))
            return outputs if info.max_batch_size else _as_one_row(outputs)

        if crops:
            call.ticket.charge(row_bytes * len(images))
        self._expect_outputs(call, request, len(images))
        held = row_bytes * min(len(images), size * WINDOW)
        await call.when_there_is_room(call.ticket.hold, held)
        try:
            reply.outputs = await join(await in_parts(len(images), size, run))
        finally:
            call.ticket.free(held)
        return reply

    def _expect_outputs(self, call: Call, request: Request, rows: int) -> None:
        size, values = rows * self._output_bytes, rows * self._output_values
        call.ticket.expect_outputs(size, values, as_text=not request.wants_only_bytes)

    def _rows_per_part(self, row_bytes: int, *, images: bool) -> int | None:
        return self._runner.rows_per_part(max(row_bytes, self._output_bytes), images=images)

    def _prepare(self, image: bytes, recipe: Recipe, memory: float) -> Prepared:
        if isinstance(image, JsonText):
            raise BadInputError(
                f'expected {{"b64": IMAGE}} or {{"data": TENSOR}}, got {quoted(image.decode())}'
            )
        return self._preprocessor.prepare(image, recipe, memory)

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

    def _as_bytes_input(self, inputs: Tensors) -> Tensors:
        """A list of payloads also fits Triton's [N, 1], and one payload fits [N]."""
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
            case [TensorSpec(datatype) as spec] if datatype != "BYTES":
                raise BadInputError(
                    f"input {spec.name!r}: expected {spec}, got an image or text; "
                    "the model has no recipe for images (see --config)"
                )
        return inputs

    async def _run_tensors(self, call: Call, request: Request, inputs: Tensors) -> Tensors:
        size, recipe = byte_total(inputs), self.info.recipe
        checked = await offload_if(size > LARGE_BINARY, conform_inputs, inputs, self.specs)
        rows = row_count(checked)
        if self.info.max_batch_size and not rows:
            shapes = {name: list(array.shape) for name, array in checked.items()}
            raise BadInputError(f"expected the same number of rows, at least one; got {shapes}")
        self._expect_outputs(call, request, rows if rows and self.info.max_batch_size else 1)
        if not rows or rows == 1:
            return await self._runner.run(call, checked)
        images = recipe is not None and next(iter(checked.values())).shape[1:] == recipe.shape
        images &= all(spec.shape[:1] == (-1,) for spec in self.specs)
        most = self._rows_per_part(math.ceil(size / rows), images=images)

        async def run(start: int, stop: int) -> Tensors:
            return await self._runner.run(call, rows_between(checked, start, stop))

        return await join(await in_parts(rows, most or rows, run))


def _as_one_row(outputs: Tensors) -> Tensors:
    """What a model that does not batch said about one image, with a first dimension of one."""
    return {name: a if a.shape[:1] == (1,) else a[np.newaxis] for name, a in outputs.items()}
