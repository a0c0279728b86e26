"""Calls to the predictor, and all their retries. Inference is idempotent, so retrying is safe.

A failed call is retried at the same address or another. If no address still has the model that a
request was prepared for, the request is prepared again for the current model. Both kinds of retry
count against one limit for the request, and stop at its deadline.
"""

from collections.abc import Awaitable, Callable
from functools import partial
from typing import TypeVar

from pixrelay import errors
from pixrelay.client.connection import Inference
from pixrelay.imaging.geometry import Placement
from pixrelay.protocol.headers import COUNTED, REQUEST_ID, SEEN, Headers
from pixrelay.protocol.options import Options
from pixrelay.protocol.request import Body, Instances, Reply, Request
from pixrelay.protocol.v1 import Decoded
from pixrelay.serving.admission import OUTPUT_COPIES
from pixrelay.serving.call import Call
from pixrelay.serving.pixels import PIXELS
from pixrelay.serving.servable import RemoteRunner, Servable
from pixrelay.serving.split import WINDOW
from pixrelay.stores.recordings import recorded_name
from pixrelay.tensors import JsonText, Tensors, byte_total
from pixrelay_transformer.description import Description
from pixrelay_transformer.endpoint import Endpoint
from pixrelay_transformer.forwarding import Forwarding
from pixrelay_transformer.pool import Pool

T = TypeVar("T")

_MAX_ATTEMPTS = 34 * WINDOW  # attempts that a request's parts may make without one answer
_MAX_LOST = 3  # lost connections per call; the call itself may be what crashes predictors
_MAX_STALE = 8  # stale-model refusals per address; old and new pods may alternate behind it
_WAIT_FOR_SPARE = 5.0  # seconds, and at most half of the request's remaining time
_PART_BYTES = 4_000_000  # under gRPC's default limit of 4 MiB, which other predictors keep


class _SendAgainError(errors.PixrelayError):
    """Retry at the same address, where another pod may take the call."""


class RemoteModel(Servable):
    """Serves one request, and starts it again if the predictor's model is replaced meanwhile."""

    keeps_text = True

    def __init__(
        self, first: Servable, find: Callable[[str, str, Headers], Awaitable[Servable]]
    ) -> None:
        super().__init__(first.info, first)
        self._first = first
        self._find = find
        self._text: Instances | Body | None = None

    async def parse(self, call: Call, text: Instances | Body) -> Decoded:
        self._text = text
        return await self._first.parse(call, text)

    async def predict(self, call: Call, request: Request) -> Reply:
        servable = self._first
        while True:
            try:
                return await servable.predict(call, request)
            except errors.StaleModelError:
                _spend_attempt(call)
            servable = await self._find(self.info.name, call.asked_version, call.headers)
            call.route_to(servable.info)
            request.check_against(servable.info)
            if self._text:  # the new model may read it with other datatypes, or with a hook
                inputs, options = await servable.parse(call, self._text)
                unparsed, options = None if inputs else self._text, {**options, **request.options}
                request = request._replace(inputs=inputs, unparsed=unparsed, options=options)


class Hop(RemoteRunner):
    """Sends tensors that were prepared for one description to a predictor that fits it."""

    def __init__(
        self, pool: Pool, description: Description, forwarding: Forwarding, input_name: str | None
    ) -> None:
        self.image_input = description.image_input
        self.reads_payloads = description.reads_payloads
        self.makes_masks = description.makes_masks
        self._pool = pool
        self._description = description
        self._forwarding = forwarding
        self._input_name = input_name

    def check_room(self) -> None:
        name = self._description.info.name
        if self._pool.candidates(name)[0].is_full(name):  # one with room would have ranked first
            raise errors.OverloadedError("the predictor's queue is full; retry soon")

    def rows_per_part(self, row_bytes: int, *, images: bool) -> int | None:
        foreign = self._description.fingerprint is None
        if self._description.info.max_batch_size or (images and foreign):
            return max(1, _PART_BYTES // max(row_bytes, 1))
        return None

    async def run(self, call: Call, inputs: Tensors, options: Options | None = None) -> Tensors:
        return await self._infer(call, self._inference(call, inputs, options))

    async def answers(
        self, call: Call, inputs: Tensors, options: Options, placement: Placement | None = None
    ) -> list[JsonText]:
        sent = self._inference(call, inputs, options)
        sent.wants_answers, sent.placement = True, placement
        (answers,) = (await self._infer(call, sent)).values()
        return [JsonText(answer) for answer in answers]

    def _inference(self, call: Call, inputs: Tensors, options: Options | None) -> Inference:
        description = self._description
        if len(inputs) == 1 and self._input_name and PIXELS.name not in inputs:
            inputs = {self._input_name: next(iter(inputs.values()))}
        headers = self._forwarding.headers(call.headers) | {REQUEST_ID: call.id}
        name, outputs = description.remote_name, description.remote_outputs
        sent = Inference(
            name, inputs, headers, outputs, call.asked_version, description.fingerprint, options
        )
        if sent.fingerprint and any(array.dtype.hasobject for array in inputs.values()):
            sent.seen = recorded_name(call.headers.get(SEEN, "")) or COUNTED
        return sent

    async def _infer(self, call: Call, sent: Inference) -> Tensors:
        with call.stage("predictor"):
            send = partial(self._send, call, sent, refused=[])
            result = await on_any(self._pool, call.model, send, call)
        call.ticket.claim(OUTPUT_COPIES * byte_total(result))
        return result

    async def _send(
        self, call: Call, sent: Inference, endpoint: Endpoint, refused: list[Endpoint]
    ) -> Tensors:
        name = self._description.info.name
        if not await self._fits(endpoint, sent):
            raise errors.StaleModelError("this pod has another model")
        _spend_attempt(call)
        is_spare = self._pool.is_spare(endpoint, name)
        timeout = min(call.remaining / 2, _WAIT_FOR_SPARE) if is_spare else call.remaining
        try:
            outputs = await endpoint.infer(call, sent, timeout)
        except errors.DeadlineError:
            if is_spare:  # there is still time for a predictor that has the model
                raise errors.UnavailableError("the model is still loading; retry soon") from None
            raise
        except errors.StaleModelError as error:
            if not sent.fingerprint:  # a third-party server's 412 means something else
                raise errors.ModelError(str(error)) from None
            refused.append(endpoint)
            if refused.count(endpoint) < _MAX_STALE:
                raise _SendAgainError from None
            endpoint.forget(name)
            raise
        except errors.NotFoundError:
            endpoint.forget(name)
            if (await endpoint.description(name, "", sent.headers)).remote_name != sent.model:
                raise errors.StaleModelError("the model has another name now") from None
            raise
        call.attempts = 0
        self._pool.credit_success()
        return outputs

    async def _fits(self, endpoint: Endpoint, sent: Inference) -> bool:
        name, version = self._description.info.name, self._description.asked_version
        try:
            there = await endpoint.description(name, version, sent.headers)
        except errors.NotFoundError:
            if version == sent.version:
                raise
            endpoint.forget(name)  # we chose this version, not the caller, so another will do
            return False
        return self._description.matches(there)


async def on_any(
    pool: Pool, model: str, work: Callable[[Endpoint], Awaitable[T]], call: Call | None = None
) -> T:
    """Runs `work` at the best address for the model, and retries while that may help."""
    tried: set[Endpoint] = set()
    lost, is_stale = 0, False
    while True:
        candidates = pool.candidates(model)
        endpoint = min(candidates, key=lambda e: e in tried)  # the best that is still untried
        try:
            return await work(endpoint)
        except _SendAgainError:
            continue
        except errors.UnreachableError as error:
            # Worth a second try even at one address: the pooled connection may have been stale.
            endpoint.ready, lost = False, lost + 1
            if lost >= _MAX_LOST or not pool.may_retry():
                raise pool.unreachable(error) from None
        except errors.OverloadedError:
            if all(e is endpoint or e in tried or e.is_full(model) for e in candidates if e.ready):
                if not (call and await call.wait_for_room()):
                    raise
                tried, call.attempts = set(), 0
                continue
        except errors.UnauthenticatedError as error:
            if not endpoint.refuses_our_key(error):
                raise
            if all(e in tried for e in candidates if e.ready):
                raise errors.UnavailableError(
                    "the predictor refuses the transformer's key; the log has more"
                ) from None
        except (errors.UnavailableError, errors.NotFoundError, errors.StaleModelError) as error:
            # Midway through a rollout, another pod may have what this one lacks.
            is_stale |= isinstance(error, errors.StaleModelError)
            if all(e is endpoint or e in tried for e in candidates if e.ready):
                if is_stale:  # some pod has the model, but with another fingerprint
                    raise errors.StaleModelError("the model has been replaced") from None
                raise
        tried.add(endpoint)


def _spend_attempt(call: Call) -> None:
    call.attempts += 1
    if call.attempts > _MAX_ATTEMPTS:
        raise errors.UnavailableError("the predictor's model is being replaced; retry soon")
