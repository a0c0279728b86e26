"""The predictor's models, as the shared fronts see them."""

import asyncio
import ssl
from collections.abc import Awaitable, Callable
from time import monotonic
from typing import TypeVar

from pixrelay.client.connection import ANSWER_OUTPUTS
from pixrelay.config import overlay
from pixrelay.errors import (
    ModelError,
    NotFoundError,
    OverloadedError,
    StaleModelError,
    StartupError,
    UnavailableError,
    UnreachableError,
)
from pixrelay.model_info import ModelInfo
from pixrelay.protocol.headers import ANSWERS, FINGERPRINT, REQUEST_ID
from pixrelay.server.backend import Backend, Headers, Model, check_version, unknown_model
from pixrelay.server.call import Call
from pixrelay.server.hooks import Hooks
from pixrelay.settings import TransformerSettings
from pixrelay.tensors import Tensors
from pixrelay_transformer.description import Description
from pixrelay_transformer.endpoint import Endpoint
from pixrelay_transformer.forwarding import forwarded_names, hop_headers, own_headers
from pixrelay_transformer.pool import Pool

T = TypeVar("T")

_PART_BYTES = 4_000_000  # under gRPC's default limit of 4 MiB, which other predictors keep
_MOST_ATTEMPTS = 3
_RESENDS_WHEN_STALE = 7
_BACK_OFF = 0.05  # how long a predictor that said 429 is believed, unless it answers first


class Forwarder(Backend):
    def __init__(self, settings: TransformerSettings) -> None:
        self.settings = settings
        self.pool = Pool(settings)
        self._forwarded = forwarded_names(settings)
        self._own = own_headers(settings)
        self._maintenance: asyncio.Task[None] | None = None
        # A bad file stops start-up, and not the first request.
        overlay(ModelInfo(settings.model_name or ""), settings)
        if settings.predictor_ca:
            try:
                ssl.create_default_context(cafile=settings.predictor_ca)
            except ssl.SSLError:
                raise StartupError(f"{settings.predictor_ca} holds no PEM certificate") from None

    async def start(self, hooks: Hooks | None) -> None:
        self._maintenance = asyncio.create_task(self.pool.maintain())
        while not self.pool.ready():  # noqa: ASYNC110
            await asyncio.sleep(0.1)

    async def close(self) -> None:
        if self._maintenance:
            self._maintenance.cancel()
        await self.pool.close()

    def ready(self) -> bool:
        return self.pool.ready()

    def hop_headers(self, given: Headers) -> dict[str, str]:
        return hop_headers(given, self._forwarded, self._own)

    async def names(self, headers: Headers) -> list[str]:
        if self.settings.model_name:
            return [self.settings.model_name]
        sent = self.hop_headers(headers)
        return await self.on_any(lambda endpoint: endpoint.connection.names(sent)) or []

    async def model(self, name: str, version: str, headers: Headers) -> Model:
        if self.settings.model_name not in (None, name):
            raise unknown_model(name, await self.names(headers))
        description = self.pool.candidates()[0].known(name) or await self.on_any(
            lambda endpoint: endpoint.description(name, self.hop_headers(headers))
        )
        check_version(description.info, version)
        return RemoteModel(self, description, version)

    async def on_any(self, work: Callable[[Endpoint], Awaitable[T]]) -> T:
        """Try the best address, then others. Inference changes nothing, so repeating it is safe."""
        tried: list[Endpoint] = []
        while True:
            candidates = self.pool.candidates()
            endpoint = min(candidates, key=tried.__contains__)
            tried.append(endpoint)
            try:
                return await work(endpoint)
            except UnreachableError as error:
                # Worth a second try even at one address: the pooled connection may have been stale.
                endpoint.ready = False
                if len(tried) >= _MOST_ATTEMPTS or not self.pool.may_retry():
                    raise self.pool.unreachable(error) from None
            except OverloadedError:
                if all(e in tried for e in candidates if e.ready and not e.is_full()):
                    raise
            except (UnavailableError, NotFoundError, StaleModelError):
                # Midway through a rollout, another pod may have what this one lacks.
                if all(e in tried for e in candidates if e.ready):
                    raise


class RemoteModel(Model):
    def __init__(self, forwarder: Forwarder, description: Description, version: str) -> None:
        self.info = description.info
        self.relays_payloads = description.relays_payloads
        self._forwarder = forwarder
        self._description = description
        self._version = version

    @property
    def image_input(self) -> tuple[str, str]:
        return self._description.image_input

    def check_room(self) -> None:
        candidates = self._forwarder.pool.candidates()
        if all(e.is_full() for e in candidates if e.ready == candidates[0].ready):
            raise OverloadedError("the predictor's queue is full; retry soon")

    def rows_per_part(self, row_bytes: int, *, images: bool) -> int | None:
        foreign = self._description.fingerprint is None
        if self.info.max_batch_size or (images and foreign):
            return max(1, _PART_BYTES // max(row_bytes, 1))
        return None

    async def infer(self, call: Call, inputs: Tensors) -> Tensors:
        description = self._description
        headers = self._forwarder.hop_headers(call.headers) | {REQUEST_ID: call.id}
        if description.fingerprint:
            headers[FINGERPRINT] = description.fingerprint
        if len(inputs) == 1 and (name := self._forwarder.settings.input_name):
            inputs = {name: next(iter(inputs.values()))}
        with call.stage("predictor"):
            return await self._forwarder.on_any(lambda e: self._send(e, call, inputs, headers))

    async def _send(
        self, endpoint: Endpoint, call: Call, inputs: Tensors, headers: Headers
    ) -> Tensors:
        description, name = self._description, self.info.name
        if not description.matches(await endpoint.description(name, headers)):
            raise StaleModelError("this pod has another model")
        endpoint.in_flight += 1
        endpoint.last_used = monotonic()
        try:
            outputs = await self._until_taken(endpoint, call, inputs, headers)
        except OverloadedError:
            endpoint.full_until = monotonic() + _BACK_OFF
            raise
        except StaleModelError as error:
            endpoint.forget(name)
            raise error if description.fingerprint else ModelError(str(error)) from None
        except NotFoundError:
            endpoint.forget(name)
            if (await endpoint.description(name, headers)).remote_name != description.remote_name:
                raise StaleModelError("the model has another name now") from None
            raise
        finally:
            endpoint.in_flight -= 1
        endpoint.full_until = 0
        self._forwarder.pool.credit_success()
        return outputs

    async def _until_taken(
        self, endpoint: Endpoint, call: Call, inputs: Tensors, headers: Headers
    ) -> Tensors:
        """Old and new pods may share one address, so one refusal does not mean ours has gone."""
        description = self._description
        resends = _RESENDS_WHEN_STALE if description.fingerprint else 0
        while True:
            try:
                return await endpoint.connection.infer(
                    description.remote_name,
                    self._version,
                    inputs,
                    headers=headers,
                    timeout=call.remaining,
                    outputs=ANSWER_OUTPUTS if ANSWERS in headers else description.remote_outputs,
                )
            except StaleModelError:
                if (resends := resends - 1) < 0:
                    raise


create = Forwarder
