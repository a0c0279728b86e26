"""Calls to the predictor, and every retry of them. Inference changes nothing, so it can repeat.

A call that fails goes again, to the same address or another. When no address has the model that a
request was prepared for, the request starts again with the model that is there now. Both draw on
one budget for the request, and end at its deadline.
"""

from collections import Counter
from collections.abc import Awaitable, Callable
from time import monotonic
from typing import TypeVar

from pixrelay.client.connection import ANSWER_OUTPUTS
from pixrelay.errors import (
    ModelError,
    NotFoundError,
    OverloadedError,
    PixrelayError,
    StaleModelError,
    UnavailableError,
    UnreachableError,
)
from pixrelay.protocol.headers import ANSWERS, FINGERPRINT, REQUEST_ID, Headers
from pixrelay.protocol.request import Reply, Request
from pixrelay.serving.call import Call
from pixrelay.serving.servable import RemoteRunner, Servable
from pixrelay.tensors import Tensors
from pixrelay_transformer.description import Description
from pixrelay_transformer.endpoint import Endpoint
from pixrelay_transformer.forwarding import Forwarding
from pixrelay_transformer.pool import Pool

T = TypeVar("T")

_BUDGET = 100  # attempts that a request may make without one answer
_MOST_LOST = 3  # connections for one call, which may be what crashes predictors
_MOST_STALE = 8  # refusals from one address, behind which old and new pods may alternate
_BACK_OFF = 0.05  # how long a predictor that said 429 is believed, unless it answers first
_PART_BYTES = 4_000_000  # under gRPC's default limit of 4 MiB, which other predictors keep


class _SendAgainError(PixrelayError):
    """The same address may yet take the call."""


class RemoteModel(Servable):
    """Follows the predictor's model when it is replaced under a request."""

    def __init__(
        self, first: Servable, find: Callable[[str, str, Headers], Awaitable[Servable]]
    ) -> None:
        super().__init__(first.info, first)
        self._first = first
        self._find = find

    async def predict(self, call: Call, request: Request) -> Reply:
        servable, request.may_repeat = self._first, True
        while True:
            try:
                return await servable.predict(call, request)
            except StaleModelError:
                _spend_attempt(call)
            servable = await self._find(self.info.name, call.version, call.headers)
            request.check_against(servable.info)


class Hop(RemoteRunner):
    """Sends tensors that were prepared for one description to a predictor that fits it."""

    def __init__(
        self, pool: Pool, description: Description, forwarding: Forwarding, input_name: str | None
    ) -> None:
        self.image_input = description.image_input
        self.reads_payloads = description.reads_payloads
        self._pool = pool
        self._description = description
        self._forwarding = forwarding
        self._input_name = input_name

    def check_room(self) -> None:
        candidates = self._pool.candidates()
        if all(e.is_full() for e in candidates if e.ready == candidates[0].ready):
            raise OverloadedError("the predictor's queue is full; retry soon")

    def rows_per_part(self, row_bytes: int, *, images: bool) -> int | None:
        foreign = self._description.fingerprint is None
        if self._description.info.max_batch_size or (images and foreign):
            return max(1, _PART_BYTES // max(row_bytes, 1))
        return None

    async def run(self, call: Call, inputs: Tensors, top_k: int | None = None) -> Tensors:
        headers = self._forwarding.headers(call.headers) | {REQUEST_ID: call.id}
        if self._description.fingerprint:
            headers[FINGERPRINT] = self._description.fingerprint
        if top_k:
            headers[ANSWERS] = str(top_k)
        if len(inputs) == 1 and self._input_name:
            inputs = {self._input_name: next(iter(inputs.values()))}
        stale = Counter[Endpoint]()

        async def send(endpoint: Endpoint) -> Tensors:
            stale[endpoint] += 1
            return await self._send(endpoint, call, inputs, headers, top_k, stale[endpoint])

        with call.stage("predictor"):
            return await on_any(self._pool, send, call)

    async def _send(
        self,
        endpoint: Endpoint,
        call: Call,
        inputs: Tensors,
        headers: Headers,
        top_k: int | None,
        attempt: int,
    ) -> Tensors:
        description, name = self._description, self._description.info.name
        if not description.matches(await endpoint.description(name, headers)):
            raise StaleModelError("this pod has another model")
        _spend_attempt(call)
        endpoint.in_flight += 1
        endpoint.last_used = monotonic()
        call.parts_in += 1
        try:
            outputs = await endpoint.connection.infer(
                description.remote_name,
                call.version,
                inputs,
                headers=headers,
                timeout=call.remaining,
                outputs=ANSWER_OUTPUTS if top_k else description.remote_outputs,
            )
        except PixrelayError as error:
            call.parts_in -= 1
            raise await self._learn_from(error, endpoint, headers, attempt) from None
        finally:
            endpoint.in_flight -= 1
        endpoint.full_until = call.attempts = 0
        self._pool.credit_success()
        return outputs

    async def _learn_from(
        self, error: PixrelayError, endpoint: Endpoint, headers: Headers, attempt: int
    ) -> PixrelayError:
        """Notes what a failure says about its address, and gives the error to act on."""
        description, name = self._description, self._description.info.name
        if isinstance(error, OverloadedError):
            endpoint.full_until = monotonic() + _BACK_OFF
        elif isinstance(error, StaleModelError):
            if not description.fingerprint:  # another server means something else by its 412
                return ModelError(str(error))
            if attempt < _MOST_STALE:
                return _SendAgainError()
            endpoint.forget(name)
        elif isinstance(error, NotFoundError):
            endpoint.forget(name)
            if (await endpoint.description(name, headers)).remote_name != description.remote_name:
                return StaleModelError("the model has another name now")
        return error


async def on_any(
    pool: Pool, work: Callable[[Endpoint], Awaitable[T]], call: Call | None = None
) -> T:
    """Does `work` at the best address, and again for as long as that may help."""
    tried: set[Endpoint] = set()
    lost = 0
    while True:
        candidates = pool.candidates()
        endpoint = min(candidates, key=tried.__contains__)
        try:
            return await work(endpoint)
        except _SendAgainError:
            continue
        except UnreachableError as error:
            # Worth a second try even at one address: the pooled connection may have been stale.
            endpoint.ready, lost = False, lost + 1
            if lost >= _MOST_LOST or not pool.may_retry():
                raise pool.unreachable(error) from None
        except OverloadedError:
            if all(e is endpoint or e in tried or e.is_full() for e in candidates if e.ready):
                if not (call and await call.wait_for_room()):
                    raise
                tried, call.attempts = set(), 0
                continue
        except (UnavailableError, NotFoundError, StaleModelError):
            # Midway through a rollout, another pod may have what this one lacks.
            if all(e is endpoint or e in tried for e in candidates if e.ready):
                raise
        tried.add(endpoint)


def _spend_attempt(call: Call) -> None:
    call.attempts += 1
    if call.attempts > _BUDGET:
        raise UnavailableError("the predictor's model is being replaced; retry soon")
