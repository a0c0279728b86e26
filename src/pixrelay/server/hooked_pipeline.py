"""The pipeline with a user's hooks in it.

Hooks see one payload at a time, as bytes or parsed JSON. Ready tensors pass them by, and a stage
that the class leaves out stays the built-in one.
"""

from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Any, TypeVar

import numpy as np

from pixrelay.contract import TensorSpec
from pixrelay.errors import BadInputError, HookError, PixrelayError, first_line, quoted, redact
from pixrelay.imaging.payload import unwrap_base64
from pixrelay.model_info import ModelInfo
from pixrelay.offload import LARGE_BINARY, LARGE_TEXT, offload_if
from pixrelay.protocol import jsontext
from pixrelay.server.backend import Model
from pixrelay.server.call import Call
from pixrelay.server.gate import Gate
from pixrelay.server.hooks import Hooks
from pixrelay.server.parts import in_parts
from pixrelay.server.pipeline import Pipeline, join, payload_input
from pixrelay.settings import ServerSettings
from pixrelay.tensors import Array, JsonText, Tensors, bytes_tensor, dtype_of, row_count

T = TypeVar("T")


class HookedPipeline(Pipeline):
    def __init__(self, settings: ServerSettings, gate: Gate, hooks: Hooks) -> None:
        super().__init__(settings, gate)
        self._hooks = hooks
        self._reads_payloads = hooks.has("preprocess") or hooks.has("process")

    async def outputs(
        self, call: Call, model: Model, inputs: Tensors, label: str | None
    ) -> Tensors:
        name = payload_input(inputs, model.info)
        if name is None and self._hooks.has("process"):
            result = await self._hooks.run("process", call, _as_value(inputs), {})
            return await offload_if(True, _as_outputs, result)
        if name is None or not self._reads_payloads:
            return await super().outputs(call, model, inputs, label)

        results = await self._each(inputs[name], label, lambda b: self._process(call, model, b, {}))
        if self._hooks.has("process"):
            return await offload_if(True, _as_outputs, results)
        return await join(results)

    async def answers(self, call: Call, model: Model, inputs: Tensors, top_k: int) -> Any:
        if len(inputs) > 1:
            return await super().answers(call, model, inputs, top_k)
        (payloads,) = inputs.values()
        return await self._each(payloads, "instances", lambda b: self.answer(call, model, b, top_k))

    async def answer(self, call: Call, model: Model, body: bytes, top_k: int) -> Any:
        hooks = self._hooks
        if not self._reads_payloads and not hooks.has("postprocess"):
            return await super().answer(call, model, body, top_k)
        state: dict[str, Any] = {}
        result = await self._process(call, model, body, state)
        if hooks.has("postprocess"):
            value = result if hooks.has("process") else _as_value(result)
            result = await hooks.run("postprocess", call, value, state)
        elif not hooks.has("process"):
            answers = await self.present(call, model.info, result, top_k)
            return answers[0] if row_count(result) == 1 else answers
        return await offload_if(True, _as_json, result)

    async def _process(self, call: Call, model: Model, body: bytes, state: dict[str, Any]) -> Any:
        """What `process` returned if there is one, else the model's outputs."""
        if not self._reads_payloads:
            inputs = await self.read_bare(call, model.info, body)
            return await super().outputs(call, model, inputs, None)
        value = await offload_if(len(body) > LARGE_TEXT, _as_body, body)
        model.check_room()
        if self._hooks.has("preprocess"):
            value = await self._hooks.run("preprocess", call, value, state)
        if self._hooks.has("process"):
            return await self._hooks.run("process", call, value, state)
        try:
            light = isinstance(value, np.ndarray) and value.nbytes < LARGE_BINARY
            inputs = await offload_if(not light, _as_inputs, value, model.info)
        except BadInputError as error:
            raise error.at("the result of preprocess") from None
        return await super().outputs(call, model, inputs, None)

    async def _each(
        self, tensor: Array, label: str | None, work: Callable[[bytes], Awaitable[T]]
    ) -> list[T]:
        payloads = self.payloads(tensor)

        async def run(index: int, _: int) -> T:
            try:
                return await work(unwrap_base64(payloads[index]))
            except PixrelayError as error:
                raise error.at(f"{label}[{index}]") if label else error from None

        return await in_parts(len(payloads), 1, run)


def _as_body(payload: bytes) -> Any:
    if jsontext.looks_like_json(payload):
        with suppress(BadInputError):
            return jsontext.plain(payload)
    return bytes(payload)


def _as_value(tensors: Tensors) -> Any:
    """One array, or a list of them, as ClearML gives. Hooks may write to them."""
    arrays = [array.copy() for array in tensors.values()]
    return arrays[0] if len(arrays) == 1 else arrays


def _as_inputs(value: Any, info: ModelInfo) -> Tensors:
    specs: dict[str, TensorSpec | None] = {spec.name: spec for spec in info.inputs}
    specs = specs or {"input-0": None}
    if not isinstance(value, dict):
        values = value if len(specs) > 1 and isinstance(value, list | tuple) else [value]
        value = dict(zip([*specs, "extra"], values, strict=False))
    return {name: _as_input(each, specs.get(name)) for name, each in value.items()}


def _as_input(value: Any, spec: TensorSpec | None) -> Array:
    """Hooks rarely mind dtypes, or the batch: cast where nothing is lost, and add the batch."""
    if isinstance(value, bytes | str):
        value = [value]
    try:
        array = np.asarray(value)
    except ValueError:
        raise BadInputError("expected a regular array, got rows of different lengths") from None
    except Exception as error:  # a tensor on a GPU, or with gradients
        raise BadInputError(f"expected an array: {redact(first_line(error))}") from None
    if array.dtype.kind in "SU":
        texts = np.asarray(value, object).flat
        elements = (text if isinstance(text, bytes) else str(text).encode() for text in texts)
        array = bytes_tensor(elements).reshape(array.shape)
    elif array.dtype == object:
        raise BadInputError(f"expected an array, got {quoted(value)}")
    elif spec is None or array.dtype != dtype_of(spec.dtype):
        array = jsontext.numbers(array, spec.dtype if spec else None)
    return array[np.newaxis] if spec and array.ndim == len(spec.shape) - 1 else array


def _as_outputs(rows: Any) -> Tensors:
    """What `process` returned, for a protocol that carries only tensors."""
    each = rows if isinstance(rows, list) else [rows]
    if not any(isinstance(row, dict | str | bytes) for row in each):
        with suppress(ValueError, TypeError, RuntimeError):
            if (array := np.asarray(rows)).dtype.kind in "biuf":
                return {"output-0": array}
    return {"output-0": bytes_tensor(map(_as_json, each))}


def _as_json(result: Any) -> JsonText:
    try:
        return JsonText(jsontext.dumps(result))
    except TypeError as error:
        cause = first_line(error.__cause__ or error)
        raise HookError(f"the hook's result is not JSON: {cause}") from None
