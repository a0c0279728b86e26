"""From a request's tensors or payloads to the model's outputs, whichever protocol carries them.

A payload is an element of a BYTES input: usually an image. Each request is decoded and checked
here, before any batching, so that a bad one fails alone.
"""

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from pixrelay.contract import TensorSpec, conform_inputs
from pixrelay.cpus import cpu_count
from pixrelay.errors import BadInputError, LimitError, ModelError, PixrelayError, quoted
from pixrelay.imaging.preprocess import Preprocessor
from pixrelay.imaging.preview import to_png
from pixrelay.imaging.recipe import Recipe
from pixrelay.model_info import ModelInfo
from pixrelay.offload import LARGE_BINARY, LARGE_TEXT, MANY_NUMBERS, offload_if
from pixrelay.protocol import v1
from pixrelay.protocol.classification import top_classes
from pixrelay.protocol.headers import ANSWERS
from pixrelay.server.backend import Model
from pixrelay.server.call import Call
from pixrelay.server.gate import Gate
from pixrelay.server.parts import WIDTH, WINDOW, in_parts
from pixrelay.server.workers import Workers
from pixrelay.settings import ServerSettings
from pixrelay.tensors import (
    DTYPES,
    FLOATS,
    Array,
    JsonText,
    Tensors,
    byte_total,
    bytes_tensor,
    element_total,
    joined,
    row_count,
    rows_between,
)

_INSTANCES = '{"b64": IMAGE} or {"data": TENSOR}'


def payload_input(inputs: Tensors, info: ModelInfo) -> str | None:
    """The name under which payloads came: as the lone input, or as the model's first."""
    name = next(iter(inputs)) if len(inputs) == 1 or not info.inputs else info.inputs[0].name
    return name if name in inputs and inputs[name].dtype == object else None


class Pipeline:
    def __init__(self, settings: ServerSettings, gate: Gate) -> None:
        self._max_images = settings.max_images
        self._gate = gate
        self._preprocessor = Preprocessor(settings.max_pixels, settings.max_decode_bytes)
        # At least two, so that one huge photo does not hold up every other.
        self._decoders = Workers(max(2, cpu_count()), "decode")

    async def outputs(
        self, call: Call, model: Model, inputs: Tensors, label: str | None
    ) -> Tensors:
        """The model's tensors. Errors call a payload `label[index]`."""
        info, name = model.info, payload_input(inputs, model.info)
        if name is not None and model.relays_payloads:
            return await model.infer(call, inputs)
        if name is not None and info.recipe:
            return await self._from_images(call, model, info.recipe, inputs, name, label)
        if name is not None and len(inputs) == 1:
            match info.inputs:  # a list of payloads also fits Triton's [N, 1], and one fits [N]
                case [TensorSpec("BYTES", [_, 1])] if inputs[name].ndim < 2:
                    inputs = {name: inputs[name].reshape(-1, 1)}
                case [TensorSpec("BYTES", [_])] if inputs[name].shape[1:] in ((), (1,)):
                    inputs = {name: inputs[name].reshape(-1)}
                case [TensorSpec("BYTES", [])] if inputs[name].size == 1:
                    inputs = {name: inputs[name].reshape(())}
                case [TensorSpec(datatype) as spec] if datatype != "BYTES":
                    raise BadInputError(
                        f"input {spec.name!r}: expected {spec}, got an image or text; "
                        "the model has no recipe for images (see --config)"
                    )
        return await self.from_tensors(call, model, inputs)

    async def answers(self, call: Call, model: Model, inputs: Tensors, top_k: int) -> Any:
        """What a person wants for each payload: its top classes, or its row."""
        if model.relays_payloads:
            call.headers[ANSWERS] = str(top_k)
            (answers,) = (await model.infer(call, inputs)).values()
            return [JsonText(answer) for answer in answers]
        outputs = await self.outputs(call, model, inputs, "instances")
        return await self.present(call, model.info, outputs, top_k)

    async def answer(self, call: Call, model: Model, body: bytes, top_k: int) -> Any:
        """For routes with no envelope: one payload's answer, or the rows for a JSON array."""
        if model.relays_payloads:
            return (await self.answers(call, model, {"input-0": bytes_tensor([body])}, top_k))[0]
        inputs = await self.read_bare(call, model.info, body)
        outputs = await self.outputs(call, model, inputs, None)
        if payload_input(inputs, model.info) is None:
            return v1.rows_of(outputs)
        answers = await self.present(call, model.info, outputs, top_k)
        return answers[0] if row_count(inputs) == row_count(outputs) == 1 else answers

    async def read_bare(self, call: Call, info: ModelInfo, body: bytes) -> Tensors:
        with call.stage("parse"):
            return await offload_if(len(body) > LARGE_TEXT, v1.decode_bare, body, info.inputs)

    async def present(self, call: Call, info: ModelInfo, outputs: Tensors, top_k: int) -> Any:
        logits = next(iter(outputs.values()))
        if info.task != "classification" or logits.dtype == object or logits.ndim < 2:
            return v1.rows_of(outputs)
        if info.labels and len(info.labels) != math.prod(logits.shape[1:]):
            raise ModelError(
                f"there are {len(info.labels)} labels, but the model scores "
                f"{list(logits.shape[1:])} for each image; see --labels and --task"
            )
        with call.stage("postprocess"):
            heavy = logits.size > MANY_NUMBERS
            return await offload_if(heavy, top_classes, logits, info.labels, top_k)

    async def from_tensors(self, call: Call, model: Model, inputs: Tensors) -> Tensors:
        size = byte_total(inputs)
        checked = await offload_if(size > LARGE_BINARY, conform_inputs, inputs, model.info.inputs)
        rows, recipe = row_count(checked), model.info.recipe
        if model.info.max_batch_size and not rows:
            shapes = {name: list(array.shape) for name, array in checked.items()}
            raise BadInputError(f"expected the same number of rows, at least one; got {shapes}")
        if not rows or rows == 1:
            return await model.infer(call, checked)
        images = recipe is not None and next(iter(checked.values())).shape[1:] == recipe.shape
        images &= all(spec.shape[:1] == (-1,) for spec in model.info.inputs)
        most = model.rows_per_part(math.ceil(size / rows), images=images)

        async def run(start: int, stop: int) -> Tensors:
            return await model.infer(call, rows_between(checked, start, stop))

        return await join(await in_parts(rows, most or rows, run))

    def payloads(self, tensor: Array) -> list[bytes]:
        if not tensor.size:
            raise BadInputError("expected at least one image, got none")
        if tensor.size > self._max_images:
            raise LimitError(
                f"{tensor.size} images in a request; the limit is {self._max_images} (--max-images)"
            )
        return list(tensor.flat)

    async def _from_images(
        self,
        call: Call,
        model: Model,
        recipe: Recipe,
        inputs: Tensors,
        name: str,
        label: str | None,
    ) -> Tensors:
        info, images = model.info, self.payloads(inputs[name])
        others = {key: array for key, array in inputs.items() if key != name}
        if others or len(info.inputs) > 1:
            others = self._companions(others, info, len(images))
        row_bytes = 4 * math.prod(recipe.shape)
        most = model.rows_per_part(row_bytes, images=True) if info.max_batch_size else 1
        size = min(most or 1, math.ceil(len(images) / WIDTH))  # so that every core decodes
        target, datatype = model.image_input
        unbatched = bool(info.inputs) and len(info.inputs[0].shape) == 3
        decoded: dict[int, Array] = {}  # a part that must wait for room is not decoded again

        async def run(start: int, stop: int) -> Tensors:
            if start not in decoded:
                with call.stage("preprocess"):
                    work = (call, images[start:stop], start, recipe, datatype, label)
                    decoded[start] = await self._decoders.run(partial(self._decode, *work))
            batch = decoded[start]
            part = {target: batch[0] if unbatched else batch, **rows_between(others, start, stop)}
            outputs = await model.infer(call, part)
            del decoded[start]
            return outputs if info.max_batch_size else _as_one_row(outputs)

        with self._gate.holding(call, row_bytes * min(len(images), size * WINDOW)):
            return await join(await in_parts(len(images), size, run))

    def _companions(self, others: Tensors, info: ModelInfo, rows: int) -> Tensors:
        """The inputs that go with the images, which must have a row for each."""
        if len(info.inputs) < 2 or not others:
            names = [spec.name for spec in info.inputs]
            raise BadInputError(f"expected inputs {names}, got images and {quoted(list(others))}")
        others = conform_inputs(others, info.inputs[1:])
        if row_count(others) != rows:
            raise BadInputError(f"expected {rows} rows in every input, one for each image")
        return others

    def _decode(
        self,
        call: Call,
        images: Sequence[bytes],
        first: int,
        recipe: Recipe,
        datatype: str,
        label: str | None,
    ) -> Array:
        batch = np.empty((len(images), *recipe.shape), np.float32)
        for index, (row, image) in enumerate(zip(batch, images, strict=True), first):
            try:
                if isinstance(image, JsonText):
                    raise BadInputError(f"expected {_INSTANCES}, got {quoted(image.decode())}")
                self._preprocessor.fill(row, image, recipe)
            except PixrelayError as error:
                raise error.at(f"{label}[{index}]") if label else error from None
            if call.crops is not None:
                call.crops[index] = to_png(row, recipe)
        return (batch if datatype in FLOATS else np.rint(batch)).astype(
            DTYPES[datatype], copy=False
        )


def _as_one_row(outputs: Tensors) -> Tensors:
    """What a model that does not batch said about one image, with a first dimension of one."""
    return {name: a if a.shape[:1] == (1,) else a[np.newaxis] for name, a in outputs.items()}


async def join(parts: Sequence[Tensors]) -> Tensors:
    heavy = len(parts) > 1 and sum(map(element_total, parts)) > LARGE_BINARY
    try:
        return await offload_if(heavy, joined, parts)
    except (KeyError, ValueError):
        raise ModelError(
            "the outputs for this request's rows differ in shape; send one row a request"
        ) from None
