"""Every address of the predictor, kept up to date from DNS.

One long-lived connection through a ClusterIP reaches one pod. So the transformer connects to each
address of a headless Service, and chooses among them itself.
"""

import asyncio
import logging
import socket
import ssl
from contextlib import suppress
from dataclasses import replace
from functools import lru_cache, partial
from pathlib import Path
from time import monotonic

from pixrelay.client.connection import Target
from pixrelay.errors import StartupError, UnavailableError
from pixrelay.process import metrics, shared_state
from pixrelay.process.renewed import Renewed
from pixrelay.protocol.headers import Headers
from pixrelay.serving.account import largest_grpc_reply
from pixrelay.settings import TransformerSettings
from pixrelay_transformer import placement
from pixrelay_transformer.endpoint import Endpoint

log = logging.getLogger(__name__)

_RESOLVE_EVERY = 1.0
_WARN_AFTER = 5.0
_WARN_EVERY = 30.0
# The retry budget covers all that was in flight on a pod that died. Five successes add one retry.
_RETRY_BUDGET = 512.0
_RETRIES_PER_SUCCESS = 0.2
# The ages, in seconds, at which a lazy predictor's list of loaded models is fetched again: if no
# list has the model, if one has, and when a list is too old to count.
_FRESH_HOLDINGS = 0.1
_REREAD_HOLDINGS = 2.0  # in the background
_TRUST_HOLDINGS = 10.0


class Pool:
    def __init__(self, settings: TransformerSettings) -> None:
        self._settings = settings
        by_grpc = settings.predictor_protocol == "grpc-v2" and settings.predictor_grpc_host
        self._flag = "--predictor-grpc-host" if by_grpc else "--predictor-host"
        hosts = by_grpc or settings.predictor_host
        if not hosts:
            raise StartupError("--predictor-host (or PREDICTOR_HOST) is required")
        self._targets = [self._parse(text.strip()) for text in hosts.split(",")]
        self._ca_version = Renewed("--predictor-ca", partial(_version_of, settings.predictor_ca))
        self._resolved: dict[Target, set[Target]] = {}
        self._endpoints: dict[Target, Endpoint] = {}
        self._draining: set[Endpoint] = set()
        self._retry_budget = _RETRY_BUDGET
        self._warned = -_WARN_EVERY

    def _parse(self, text: str) -> Target:
        ca, tls = self._settings.predictor_ca, self._settings.predictor_tls
        with suppress(ValueError):
            if not (target := Target.parse(text, ca, tls=tls or bool(ca))).prefix:
                return replace(target, largest_grpc_reply=largest_grpc_reply(self._settings))
        raise StartupError(f"{self._flag}: expected HOST or HOST:PORT, got {text!r}")

    def ready(self) -> bool:
        return any(endpoint.ready for endpoint in self._endpoints.values())

    def candidates(self, model: str) -> list[Endpoint]:
        """The endpoints that answer probes, best first."""
        usable = [endpoint for endpoint in self._endpoints.values() if endpoint.answering]
        if not usable:
            raise self.unreachable()
        return placement.ranked(model, usable) if len(usable) > 1 else usable

    async def locate(self, model: str, headers: Headers) -> None:
        """Refreshes which lazy predictors hold the model, so that `candidates` can rank them."""
        ready = [endpoint for endpoint in self._endpoints.values() if endpoint.ready]
        lazy = [endpoint for endpoint in ready if endpoint.is_lazy]
        if len(ready) < 2 or not lazy:
            return
        # If no predictor seems to hold the model, wait for fresh lists: that may save a load.
        is_held = any(e.holds(model) and e.holdings.age < _TRUST_HOLDINGS for e in lazy)
        oldest = _REREAD_HOLDINGS if is_held else _FRESH_HOLDINGS
        reads = [e.holdings.refresh(e.connection, headers) for e in lazy if e.holdings.age > oldest]
        if reads and not is_held:
            await asyncio.wait(reads)
        if (spare := placement.spare_for(model, ready)) and not spare.has_described(model):
            spare.describe_ahead(model, headers)

    def is_spare(self, endpoint: Endpoint, model: str) -> bool:
        """Whether the endpoint would load the model only to relieve others that already hold it."""
        if endpoint.holds(model):
            return False
        return endpoint is placement.spare_for(model, [*self._endpoints.values()])

    def awaits_lazy_metadata(self, model: str) -> bool:
        return any(e.is_lazy and e.is_describing(model) for e in self._endpoints.values())

    def unreachable(self, failure: object = None) -> UnavailableError:
        """The error for callers. Addresses and causes go to the log alone."""
        protocol = self._settings.predictor_protocol
        advice = (
            f"if it is running, check {self._flag}, --predictor-protocol (PREDICTOR_PROTOCOL) "
            "and --predictor-tls"
        )
        cause = failure or "; ".join({e.failure for e in self._endpoints.values() if e.failure})
        if self._resolved and not any(self._resolved.values()):
            cause = cause or "the name has no address"
        if cause and monotonic() - self._warned > _WARN_EVERY:  # empty until the first probe ends
            self._warned = monotonic()
            where = ", ".join(target.address for target in self._targets)
            log.warning(
                "can't reach the predictor at %s by %s (%s); %s", where, protocol, cause, advice
            )
        return UnavailableError(f"the predictor can't be reached by {protocol}; {advice}")

    def credit_success(self) -> None:
        self._retry_budget = min(self._retry_budget + _RETRIES_PER_SUCCESS, _RETRY_BUDGET)

    def may_retry(self) -> bool:
        if self._retry_budget < 1:
            return False
        self._retry_budget -= 1
        metrics.RETRIES.inc()
        return True

    async def maintain(self) -> None:
        answered = monotonic()
        while True:
            await asyncio.gather(*map(self._resolve, self._targets))
            await self._reconcile()
            metrics.PREDICTORS_READY.set(sum(e.ready for e in self._endpoints.values()))
            if any(endpoint.answering for endpoint in self._endpoints.values()):
                answered = monotonic()
            elif monotonic() - answered > _WARN_AFTER and not shared_state.has_other_service():
                self.unreachable()
            await asyncio.sleep(_RESOLVE_EVERY)

    async def _resolve(self, target: Target) -> None:
        loop = asyncio.get_running_loop()
        try:
            found = await loop.getaddrinfo(target.host, target.port, type=socket.SOCK_STREAM)
        except OSError:
            found = []
        trusting = replace(target, ca_version=self._ca_version())
        self._resolved[target] = {replace(trusting, ip=str(entry[4][0])) for entry in found}

    async def _reconcile(self) -> None:
        listed = set().union(*self._resolved.values())
        for target in listed - self._endpoints.keys():
            self._endpoints[target] = Endpoint(target, self._settings, self.ready)
        for endpoint in [endpoint for endpoint in self._draining if not endpoint.in_flight]:
            self._draining.remove(endpoint)
            await endpoint.close()
        # DNS may fail or lag, so keep a delisted address that answers until a listed one is ready.
        replaced = any(self._endpoints[target].ready for target in listed)
        for target in self._endpoints.keys() - listed:
            if replaced or not self._endpoints[target].answering:
                self._draining.add(self._endpoints.pop(target))

    async def close(self) -> None:
        await asyncio.gather(*(e.close() for e in (*self._endpoints.values(), *self._draining)))


def _version_of(authorities: Path | None) -> int:
    try:
        return _checked(authorities, authorities.read_bytes()) if authorities else 0
    except OSError:
        raise StartupError(f"{authorities} holds no PEM certificate") from None


@lru_cache(1)
def _checked(authorities: Path, content: bytes) -> int:
    ssl.create_default_context(cafile=authorities)
    return hash(content)
