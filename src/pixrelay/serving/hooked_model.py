"""The Servables that run a user's Preprocess class: round another Servable, or in its place.

Hooks see one payload at a time, as bytes or parsed JSON. Ready tensors skip `preprocess` and
`postprocess`, and a stage that the class leaves out stays the built-in one.
"""

from abc import abstractmethod
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import replace
from typing import Any, TypeVar

from pixrelay.errors import PixrelayError
from pixrelay.imaging.payload import unwrap_base64
from pixrelay.model.info import ModelInfo
from pixrelay.process.threads import LARGE_TEXT, offload_if
from pixrelay.protocol import v1
from pixrelay.protocol.request import Body, Reply, Request, Wants
from pixrelay.serving import hook_values
from pixrelay.serving.call import Call
from pixrelay.serving.hooks import Hooks
from pixrelay.serving.servable import (
    Servable,
    listed_payloads,
    make_answers,
    payload_input,
    read_inputs,
)
from pixrelay.serving.split import in_parts, join
from pixrelay.tasks import task_of
from pixrelay.tensors import Tensors, row_count

T = TypeVar("T")
State = dict[str, Any]


class _Hooked(Servable):
    def __init__(self, info: ModelInfo, inner: Servable | None, hooks: Hooks, most: int) -> None:
        super().__init__(info, inner)
        self._hooks = hooks
        self._max_payloads = most

    async def predict(self, call: Call, request: Request) -> Reply:
        if isinstance(request.inputs, Body):
            return await self._answer(call, request.inputs.payload, request.options)
        inputs = await read_inputs(call, request, self.specs)
        request, name = replace(request, inputs=inputs), payload_input(inputs, self.specs)
        if name is None or request.wants is Wants.TENSORS or len(inputs) > 1:
            return await self._without_postprocess(call, request, inputs, name)
        replies = await self._each(
            request, inputs, name, lambda body: self._answer(call, body, request.options)
        )
        crops = [crop for reply in replies for crop in reply.crops]
        return Reply(self.info, answers=[reply.answers[0] for reply in replies], crops=crops)

    @abstractmethod
    async def _answer(self, call: Call, body: bytes, options: Mapping[str, str]) -> Reply:
        """One payload, through every stage."""

    @abstractmethod
    async def _without_postprocess(
        self, call: Call, request: Request, inputs: Tensors, name: str | None
    ) -> Reply: ...

    async def _preprocess(self, call: Call, body: bytes, state: State) -> Any:
        value = await offload_if(len(body) > LARGE_TEXT, hook_values.from_body, body)
        return await self._hooks.run("preprocess", call, value, state)

    async def _postprocess(self, call: Call, value: Any, state: State) -> list[Any]:
        result = await self._hooks.run("postprocess", call, value, state)
        return [await offload_if(True, hook_values.to_json, result)]

    async def _each(
        self, request: Request, inputs: Tensors, name: str, work: Callable[[bytes], Awaitable[T]]
    ) -> list[T]:
        payloads = listed_payloads(inputs[name], self._max_payloads)

        async def run(index: int, _: int) -> T:
            try:
                return await work(unwrap_base64(payloads[index]))
            except PixrelayError as error:
                raise request.locate(error, name, index) from None

        return await in_parts(len(payloads), 1, run)


class HookedModel(_Hooked):
    def __init__(self, inner: Servable, hooks: Hooks, max_payloads: int) -> None:
        super().__init__(inner.info, inner, hooks, max_payloads)
        self.specs = inner.specs
        self._inner = inner

    async def _answer(self, call: Call, body: bytes, options: Mapping[str, str]) -> Reply:
        if not (self._hooks.has("preprocess") or self._hooks.has("postprocess")):
            return await self._inner.predict(call, Request.for_body(Body(body), options))
        task, state = task_of(self.info)(self.info, options), State()
        reply = await self._run(call, body, state, options)
        if self._hooks.has("postprocess"):
            value = hook_values.from_tensors(reply.outputs)
            reply.answers = await self._postprocess(call, value, state)
        else:
            answers = await make_answers(call, task, reply.outputs)
            reply.answers = answers if row_count(reply.outputs) == 1 else [answers]
        return reply

    async def _without_postprocess(
        self, call: Call, request: Request, inputs: Tensors, name: str | None
    ) -> Reply:
        if name is None or not self._hooks.has("preprocess"):
            return await self._inner.predict(call, request)
        task = task_of(self.info)(self.info, request.options)
        replies = await self._each(request, inputs, name, lambda b: self._run(call, b, {}, {}))
        reply = Reply(self.info, await join([reply.outputs for reply in replies]))
        if request.wants is not Wants.TENSORS:
            reply.answers = await make_answers(call, task, reply.outputs)
        return reply

    async def _run(
        self, call: Call, body: bytes, state: State, options: Mapping[str, str]
    ) -> Reply:
        if self._hooks.has("preprocess"):
            value = await self._preprocess(call, body, state)
            heavy = hook_values.is_heavy(value)
            inputs = await offload_if(heavy, hook_values.to_inputs, value, self.specs)
        else:
            inputs = await read_inputs(call, Request(Body(body)), self.specs)
        return await self._inner.predict(call, Request(inputs, options=options, lone=True))


class ProcessHook(_Hooked):
    """A class with `process` is the whole model."""

    def __init__(self, info: ModelInfo, hooks: Hooks, max_payloads: int) -> None:
        super().__init__(info, None, hooks, max_payloads)

    async def _answer(self, call: Call, body: bytes, options: Mapping[str, str]) -> Reply:
        result = await self._run(call, body, state := State())
        return Reply(self.info, answers=await self._postprocess(call, result, state))

    async def _without_postprocess(
        self, call: Call, request: Request, inputs: Tensors, name: str | None
    ) -> Reply:
        if name is None:
            result = await self._hooks.run("process", call, hook_values.from_tensors(inputs), {})
        else:
            result = await self._each(request, inputs, name, lambda body: self._run(call, body, {}))
        reply = Reply(self.info, await offload_if(True, hook_values.to_outputs, result))
        if name is not None and request.wants is not Wants.TENSORS:
            reply.answers = v1.rows_of(reply.outputs)
        return reply

    async def _run(self, call: Call, body: bytes, state: State) -> Any:
        value = await self._preprocess(call, body, state)
        return await self._hooks.run("process", call, value, state)
