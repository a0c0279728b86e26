"""The usual Servable: images become tensors by a recipe, and outputs become a task's answers.

Each request is decoded and checked here, before any batching, so that a bad one fails alone.
"""

import math

import numpy as np

from pixrelay.errors import BadInputError, PixrelayError, quoted
from pixrelay.imaging.preprocess import Prepared, Preprocessor, normalise
from pixrelay.imaging.recipe import Recipe
from pixrelay.model.contract import TensorSpec, conform_inputs
from pixrelay.model.info import ModelInfo
from pixrelay.process.threads import LARGE_BINARY, Workers, offload_if
from pixrelay.protocol import v1
from pixrelay.protocol.options import switch_of
from pixrelay.protocol.request import Body, Reply, Request
from pixrelay.serving.call import Call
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
        decoders: Workers,
        max_images: int,
    ) -> None:
        super().__init__(info, runner)
        self._runner = runner
        self._preprocessor = preprocessor
        self._decoders = decoders
        self._max_images = max_images
        self._image_input = runner.image_input or next(iter(info.inputs), _UNSTATED_INPUT)

    async def predict(self, call: Call, request: Request) -> Reply:
        inputs, name = await self.read_inputs(call, request)
        task = task_of(self.info)(request.options)
        if name is None:
            reply = Reply(self.info, await self._run_tensors(call, inputs))
        elif recipe := self.info.recipe:
            reply = await self._run_images(call, request, inputs, name, recipe)
        else:
            reply = Reply(self.info, await self._run_tensors(call, self._as_bytes_input(inputs)))
        if request.wants_answers(name):
            reply.answers = await make_answers(call, task, reply)
        if isinstance(request.inputs, Body) and name is None:
            reply.answers = [v1.rows_of(reply.outputs)]
        elif isinstance(request.inputs, Body) and {*map(row_count, (inputs, reply.outputs))} != {1}:
            reply.answers = [reply.answers]  # the body was JSON with several images
        return reply

    async def _run_images(
        self, call: Call, request: Request, inputs: Tensors, name: str, recipe: Recipe
    ) -> Reply:
        info, target = self.info, self._image_input
        images = listed_payloads(inputs[name], self._max_images)
        others = self._companions(inputs, name, len(images))
        row_bytes = 4 * math.prod(recipe.shape)
        most = self._runner.rows_per_part(row_bytes, images=True) if info.max_batch_size else 1
        size = min(most or 1, math.ceil(len(images) / WIDTH))  # so that every core decodes
        reply = Reply(info)
        crops = request.options and switch_of(request.options, "crops")

        def decode(start: int, stop: int) -> Array:
            batch = np.empty((stop - start, *recipe.shape), np.float32)
            for index, row in enumerate(batch, start):
                try:
                    prepared = self._prepare(images[index], recipe)
                except PixrelayError as error:
                    raise request.locate(error, name, index) from None
                normalise(prepared.pixels, recipe, row)
                reply.placements[index] = prepared.placement
                if crops:
                    reply.crops[index] = prepared.to_png(recipe)
            levels = batch if target.dtype in FLOATS else np.rint(batch)
            return levels.astype(DTYPES[target.dtype], copy=False)

        async def run(start: int, stop: int) -> Tensors:
            with call.stage("preprocess"):
                batch = await self._decoders.run(lambda: decode(start, stop))
            part = {target.name: batch[0] if len(target.shape) == 3 else batch}
            outputs = await self._runner.run(call, part | rows_between(others, start, stop))
            return outputs if info.max_batch_size else _as_one_row(outputs)

        await call.hold(held := row_bytes * min(len(images), size * WINDOW))
        try:
            reply.outputs = await join(await in_parts(len(images), size, run))
        finally:
            call.ticket.free(held)
        return reply

    def _prepare(self, image: bytes, recipe: Recipe) -> Prepared:
        if isinstance(image, JsonText):
            raise BadInputError(
                f'expected {{"b64": IMAGE}} or {{"data": TENSOR}}, got {quoted(image.decode())}'
            )
        return self._preprocessor.prepare(image, recipe)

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

    async def _run_tensors(self, call: Call, inputs: Tensors) -> Tensors:
        size, recipe = byte_total(inputs), self.info.recipe
        checked = await offload_if(size > LARGE_BINARY, conform_inputs, inputs, self.specs)
        rows = row_count(checked)
        if self.info.max_batch_size and not rows:
            shapes = {name: list(array.shape) for name, array in checked.items()}
            raise BadInputError(f"expected the same number of rows, at least one; got {shapes}")
        if not rows or rows == 1:
            return await self._runner.run(call, checked)
        images = recipe is not None and next(iter(checked.values())).shape[1:] == recipe.shape
        images &= all(spec.shape[:1] == (-1,) for spec in self.specs)
        most = self._runner.rows_per_part(math.ceil(size / rows), images=images)

        async def run(start: int, stop: int) -> Tensors:
            return await self._runner.run(call, rows_between(checked, start, stop))

        return await join(await in_parts(rows, most or rows, run))


def _as_one_row(outputs: Tensors) -> Tensors:
    """What a model that does not batch said about one image, with a first dimension of one."""
    return {name: a if a.shape[:1] == (1,) else a[np.newaxis] for name, a in outputs.items()}
