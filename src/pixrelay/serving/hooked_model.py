"""The Servable that runs a user's Preprocess class, around another Servable or in its place.

Hooks see one payload at a time, as bytes or parsed JSON. Ready tensors skip `preprocess` and
`postprocess`, and a stage that the class leaves out stays the built-in one.
"""

import asyncio
from collections.abc import Awaitable, Callable
from dataclasses import replace
from typing import Any, TypeVar

from pixrelay.errors import BadInputError, HookError, PixrelayError, StartupError, quoted
from pixrelay.imaging.payload import unwrap_base64
from pixrelay.model.info import ModelInfo
from pixrelay.process.threads import LARGE_TEXT, offload_if
from pixrelay.protocol import jsontext, v1
from pixrelay.protocol.options import from_envelope
from pixrelay.protocol.request import Body, Instances, Reply, Request, Wants
from pixrelay.serving import hook_values
from pixrelay.serving.admission import BUFFER_COPIES, OUTPUT_COPIES
from pixrelay.serving.call import Call
from pixrelay.serving.hook_request import HookImage, HookRequest
from pixrelay.serving.hooks import Hooks
from pixrelay.serving.keys import Keys
from pixrelay.serving.scanning import uses_tiles
from pixrelay.serving.servable import Servable, listed_payloads, make_answers
from pixrelay.serving.split import in_parts, join
from pixrelay.settings import ServerSettings
from pixrelay.tasks import task_of
from pixrelay.tasks.base import Task
from pixrelay.tasks.tiles import Tiling
from pixrelay.tensors import Tensors, byte_total, row_count

T = TypeVar("T")
State = dict[str, Any]  # what one payload's hooks share
About = Callable[[], HookRequest]  # lazy, since few methods take `request`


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
        self._max_pixels = settings.max_pixels
        self._keys = Keys(settings)
        self._reads_outputs = hooks.has("postprocess") and not hooks.takes_answer
        if self._reads_outputs and (info.pipeline or Tiling.asked_in(info.tiling)):
            raise StartupError(
                f"{info.name} has no raw outputs for its hook, as it is a pipeline or uses tiles; "
                "give postprocess the keyword-only parameter answer"
            )
        self._is_spatial = task_of(info).is_spatial
        # Only the inner Servable can make boxes and masks, since it may run several models or
        # tiles. Unlike ANSWERS, this also gives answers for tensors that `preprocess` made.
        asks = hooks.takes_answer or (self._is_spatial and not self._reads_outputs)
        self._wants = Wants.ANSWERS_AS_TENSOR if asks else Wants.TENSORS

    async def parse(self, call: Call, text: Instances | Body) -> v1.Decoded:
        return ({}, {}) if isinstance(text, Body) else await super().parse(call, text)

    async def predict(self, call: Call, request: Request) -> Reply:
        if request.unparsed:
            return await self._answer(call, request, 0, request.unparsed.payload)
        inputs, name = request.inputs, self.payload_input(request.inputs)
        task = await self.task_for(call, request.task_options)
        wants_answers = request.wants_answers(has_payloads=name is not None)
        takes_payloads = name is not None and (not self._inner or self._hooks.has("preprocess"))
        if name is not None and len(inputs) > 1:
            if takes_payloads or (wants_answers and self._hooks.has("postprocess")):
                raise BadInputError(
                    f"the model's hook takes one payload at a time, so send {quoted(name)} with no "
                    "other input; preprocess may return the others"
                )
        elif name is not None and wants_answers:
            replies = await self._each(call, request, name, self._answer)
            crops = dict(enumerate(reply.crops[0] for reply in replies if len(reply.crops) == 1))
            reply = Reply(self.info, answers=[each.answers[0] for each in replies], crops=crops)
            reply.tokens = sum(each.tokens for each in replies)
            if request.names_a_tensor:  # the tensors need a second pass through the hooks
                for_tensors = request._replace(wants=Wants.TENSORS)
                reply.outputs = (await self.predict(call, for_tensors)).outputs
            return reply
        if self._inner and not takes_payloads:
            return await self._inner.predict(call, request)

        if name is None:
            value, about = hook_values.from_tensors(inputs), self._about(call, request)
            result = await self._hooks.run("process", call, value, {}, about)
        else:
            result = await self._each(call, request, name, self._tensors)
        if self._inner:
            return Reply(self.info, await join([each.outputs for each in result]))
        reply = Reply(self.info, await offload_if(True, hook_values.to_outputs, result))
        call.ticket.claim(OUTPUT_COPIES * byte_total(reply.outputs))
        if wants_answers:
            reply.answers = await make_answers(call, task, reply)
        return reply

    async def _tensors(self, call: Call, request: Request, index: int, body: bytes) -> Any:
        """One payload, through every stage but the last."""
        one = Request({}, options=request.options, binary=request.wants_only_bytes, lone=True)
        result, _ = await self._run(call, one, index, await _hook_value(body))
        return result

    async def _answer(self, call: Call, outer: Request, index: int, body: bytes) -> Reply:
        """One payload, through every stage. A payload that is v1's JSON may hold options too."""
        hooks = self._hooks
        if self._inner and not (hooks.has("preprocess") or hooks.has("postprocess")):
            request = await self._inner.read(call, Body(body), outer.options)
            return await self._inner.predict(call, request._replace(crops=outer.crops))
        inputs: Tensors = {}
        if self._inner and not hooks.has("preprocess"):
            inputs, options = await super().parse(call, Body(body))
        else:
            options = from_envelope(value := await _hook_value(body))
        # No output becomes text if postprocess takes them as arrays, or if they become a mask.
        binary = self._reads_outputs or self._is_spatial
        options = {**options, **outer.options}
        request = Request(
            inputs, binary=binary, wants=self._wants, options=options, crops=outer.crops, lone=True
        )
        if self._inner and self._reads_outputs and not hooks.taking_request:
            # Refuse a `tile` that the hook can't read itself, from `request` or from the body.
            uses_tiles(self.info, request, outer.options if hooks.has("preprocess") else options)
        task = await self.task_for(call, options)
        state: State = {}
        if self._inner and inputs:
            result = await self._inner.predict(call, request)
        else:
            result, state = await self._run(call, request, index, value)
        reply: Reply = result if self._inner else Reply(self.info)
        keywords = {}
        if not self._inner:
            value = result
        elif self._reads_outputs:
            value = hook_values.from_tensors(reply.outputs)
        elif hooks.takes_answer:
            own = await self._one_answer(call, task, reply)
            value, keywords["answer"] = None, await offload_if(True, hook_values.from_answer, own)
        else:
            return replace(reply, answers=[await self._one_answer(call, task, reply)])
        about = self._about(call, request, reply)
        value = await hooks.run("postprocess", call, value, state, about, **keywords)
        if value is None and hooks.has("postprocess"):
            raise HookError("postprocess returned nothing; it must return the answer")
        answer = await offload_if(True, hook_values.to_json, value)
        call.ticket.release(OUTPUT_COPIES * byte_total(reply.outputs))
        call.ticket.claim(BUFFER_COPIES * len(answer))
        return replace(reply, outputs={}, answers=[answer])

    async def _one_answer(self, call: Call, task: Task, reply: Reply) -> Any:
        """The task's answer for a payload. It is a list if the payload became several images."""
        answers = await make_answers(call, task, reply) if reply.answers is None else reply.answers
        rows = row_count(reply.outputs) if reply.outputs and not self._is_spatial else len(answers)
        return answers[0] if rows == 1 else answers

    async def _run(self, call: Call, request: Request, index: int, value: Any) -> tuple[Any, State]:
        """The inner Servable's reply, or what `process` returned."""
        # The result of `preprocess` is cached on the call, which restarts if the predictor's model
        # is replaced.
        about = self._about(call, request)
        key = index, call.version if "preprocess" in self._hooks.taking_request else ""
        if key not in call.preprocessed:
            call.preprocessed[key] = asyncio.create_task(self._preprocess(call, value, about))
        value, state = await asyncio.shield(call.preprocessed[key])
        if self._inner:
            heavy = hook_values.is_heavy(value)
            inputs = await offload_if(heavy, hook_values.to_inputs, value, self.specs)
            with call.ticket.borrow() as claim:
                await call.when_there_is_room(claim.grow, BUFFER_COPIES * byte_total(inputs))
                result = await self._inner.predict(call, request._replace(inputs=inputs))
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
            placements = sorted(reply.placements.items()) if reply else ()
            images = tuple(HookImage(each, self._max_pixels) for _, each in placements)
            return HookRequest(self.info.name, version, headers, dict(request.options), images)

        return about

    async def _each(
        self,
        call: Call,
        request: Request,
        name: str,
        work: Callable[[Call, Request, int, bytes], Awaitable[T]],
    ) -> list[T]:
        payloads = listed_payloads(request.inputs[name], self._max_payloads)
        parsed = 0

        async def run(index: int, _: int) -> T:
            nonlocal parsed
            try:
                parsed += jsontext.parsed_size(body := unwrap_base64(payloads[index]))
                call.ticket.claim_for_parsing(parsed)
                return await work(call, request, index, body)
            except PixrelayError as error:
                raise request.locate(error, name, index) from None

        return await in_parts(len(payloads), 1, run)


async def _hook_value(body: bytes) -> Any:
    return await offload_if(len(body) > LARGE_TEXT, hook_values.from_body, body)
