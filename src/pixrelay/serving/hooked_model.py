"""The Servable that runs a user's Preprocess class: round another Servable, or in its place.

Hooks see one payload at a time, as bytes or parsed JSON. Ready tensors skip `preprocess` and
`postprocess`, and a stage that the class leaves out stays the built-in one.
"""

import asyncio
from collections.abc import Awaitable, Callable
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar

from pixrelay.errors import HookError, PixrelayError
from pixrelay.imaging.payload import unwrap_base64
from pixrelay.model.info import ModelInfo
from pixrelay.process.threads import LARGE_TEXT, offload_if
from pixrelay.protocol import jsontext
from pixrelay.protocol.options import Options, from_bare
from pixrelay.protocol.request import Body, Reply, Request, Wants
from pixrelay.serving import hook_values
from pixrelay.serving.admission import COPIES
from pixrelay.serving.budget import Claim
from pixrelay.serving.call import Call
from pixrelay.serving.hook_request import HookImage, HookRequest
from pixrelay.serving.hooks import Hooks
from pixrelay.serving.keys import Keys
from pixrelay.serving.servable import Servable, listed_payloads, make_answers
from pixrelay.serving.split import in_parts, join
from pixrelay.settings import ServerSettings
from pixrelay.tasks import task_of
from pixrelay.tensors import Tensors, byte_total, row_count

T = TypeVar("T")
State = dict[str, Any]  # what one payload's hooks share
About = Callable[[], HookRequest]  # made only for a method that takes it


class HookedModel(Servable):
    def __init__(
        self, info: ModelInfo, inner: Servable | None, hooks: Hooks, settings: ServerSettings
    ) -> None:
        """Without `inner`, the class has `process` and is the whole model."""
        super().__init__(info, inner)
        self.specs = inner.specs if inner else info.inputs
        self._inner = inner
        self._hooks = hooks
        self._max_payloads = settings.max_images
        self._keys = Keys(settings)

    async def predict(self, call: Call, request: Request) -> Reply:
        if isinstance(request.inputs, Body):
            return await self._answer(call, request.options, 0, request.inputs.payload)
        inputs, name = await self.read_inputs(call, request)
        task, wants_answers = task_of(self.info)(request.options), request.wants_answers(name)
        if name is not None and wants_answers and len(inputs) == 1:
            answer = partial(self._answer, call, request.options)
            replies = await self._each(call, request, inputs, name, answer)
            crops = dict(enumerate(reply.crops[0] for reply in replies if len(reply.crops) == 1))
            reply = Reply(self.info, answers=[each.answers[0] for each in replies], crops=crops)
            if request.names_a_tensor:  # tensors take another way through the hooks
                for_tensors = replace(request, inputs=inputs, wants=Wants.TENSORS)
                reply.outputs = (await self.predict(call, for_tensors)).outputs
            return reply
        if self._inner and not (name is not None and self._hooks.has("preprocess")):
            return await self._inner.predict(call, replace(request, inputs=inputs))

        if name is None:
            value, about = hook_values.from_tensors(inputs), self._about(call, request)
            result = await self._hooks.run("process", call, value, {}, about)
        else:
            tensors = partial(self._tensors, call, request)
            result = await self._each(call, request, inputs, name, tensors)
        reply = Reply(self.info)
        if self._inner:
            reply.outputs = await join([each.outputs for each in result])
            placements = (p for each in result for _, p in sorted(each.placements.items()))
            reply.placements = dict(enumerate(placements))
        else:
            reply.outputs = await offload_if(True, hook_values.to_outputs, result)
            call.ticket.charge_outputs(reply.outputs)
        if wants_answers:
            reply.answers = await make_answers(call, task, reply)
        return reply

    async def _tensors(self, call: Call, request: Request, index: int, body: bytes) -> Any:
        """One payload, through every stage but the last."""
        one = Request({}, hook_options=request.all_options, binary=request.wants_only_bytes)
        result, _ = await self._run(call, one, index, await _hook_value(body))
        return result

    async def _answer(self, call: Call, options: Options, index: int, body: bytes) -> Reply:
        """One payload, through every stage."""
        hooks, request = self._hooks, Request.for_body(Body(body), options)
        if self._inner and not (hooks.has("preprocess") or hooks.has("postprocess")):
            return await self._inner.predict(call, request)
        state: State = {}
        # No output becomes text if postprocess takes them as arrays, or if they become a mask.
        request.binary = hooks.has("postprocess") or self.info.is_spatial
        if self._inner and not hooks.has("preprocess"):
            inputs, _ = await self.read_inputs(call, request)
            task = task_of(self.info)(request.options)
            result = await self._inner.predict(call, _for_tensors(request, inputs))
        else:
            request.add_options(from_bare(value := await _hook_value(body)))
            task = task_of(self.info)(request.options)
            result, state = await self._run(call, request, index, value)
        reply: Reply = result if self._inner else Reply(self.info)
        if self._inner and not hooks.has("postprocess"):
            answers = await make_answers(call, task, reply)
            rows = len(answers) if self.info.is_spatial else row_count(reply.outputs)
            return replace(reply, answers=answers if rows == 1 else [answers])
        value = hook_values.from_tensors(reply.outputs) if self._inner else result
        value = await hooks.run(
            "postprocess", call, value, state, self._about(call, request, reply)
        )
        if value is None and hooks.has("postprocess"):
            raise HookError("postprocess returned nothing; it must return the answer")
        answer = await offload_if(True, hook_values.to_json, value)
        call.ticket.free_outputs(reply.outputs)
        call.ticket.charge(COPIES * len(answer))
        return replace(reply, outputs={}, answers=[answer])

    async def _run(self, call: Call, request: Request, index: int, value: Any) -> tuple[Any, State]:
        """The inner Servable's reply, or what `process` returned."""
        # Kept with the call, which starts again if the predictor's model is replaced.
        about = self._about(call, request)
        key = index, call.version if "preprocess" in self._hooks.taking_request else ""
        if key not in call.preprocessed:
            call.preprocessed[key] = asyncio.create_task(self._preprocess(call, value, about))
        value, state = await asyncio.shield(call.preprocessed[key])
        if self._inner:
            heavy = hook_values.is_heavy(value)
            inputs = await offload_if(heavy, hook_values.to_inputs, value, self.specs)
            with Claim(call.ticket.admission.account) as claim:
                await call.when_there_is_room(claim.grow, COPIES * byte_total(inputs))
                result = await self._inner.predict(call, _for_tensors(request, inputs))
        else:
            result = await self._hooks.run("process", call, value, state, about)
        call.preprocessed.pop(key, None)
        return result, state

    async def _preprocess(self, call: Call, value: Any, about: About) -> tuple[Any, State]:
        state: State = {}
        return await self._hooks.run("preprocess", call, value, state, about), state

    def _about(self, call: Call, request: Request, reply: Reply | None = None) -> About:
        def about() -> HookRequest:
            version = call.asked_version or call.version
            headers = self._keys.hidden_in(call.headers)
            images = (
                tuple(HookImage(p) for _, p in sorted(reply.placements.items())) if reply else ()
            )
            return HookRequest(self.info.name, version, headers, dict(request.all_options), images)

        return about

    async def _each(
        self,
        call: Call,
        request: Request,
        inputs: Tensors,
        name: str,
        work: Callable[[int, bytes], Awaitable[T]],
    ) -> list[T]:
        payloads = listed_payloads(inputs[name], self._max_payloads)
        parsed = 0

        async def run(index: int, _: int) -> T:
            nonlocal parsed
            try:
                parsed += jsontext.parsed_size(body := unwrap_base64(payloads[index]))
                call.ticket.expect_parsing(parsed)
                return await work(index, body)
            except PixrelayError as error:
                raise request.locate(error, name, index) from None

        return await in_parts(len(payloads), 1, run)


def _for_tensors(outer: Request, inputs: Tensors) -> Request:
    options, of_hooks = outer.options, outer.hook_options
    return Request(inputs, options=options, hook_options=of_hooks, lone=True, binary=outer.binary)


async def _hook_value(body: bytes) -> Any:
    return await offload_if(len(body) > LARGE_TEXT, hook_values.from_body, body)
