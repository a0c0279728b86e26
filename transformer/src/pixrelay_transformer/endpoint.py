"""One address of the predictor: its connection, its health and the models that it has."""

import asyncio
import itertools
import logging
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from time import monotonic
from weakref import WeakValueDictionary

from pixrelay import errors
from pixrelay.client import connect
from pixrelay.client.connection import Connection, Inference, Target
from pixrelay.protocol.headers import Headers
from pixrelay.protocol.metadata import REPOSITORY
from pixrelay.protocol.repository import LAZY_LOADING
from pixrelay.serving.call import Call
from pixrelay.serving.keys import Keys
from pixrelay.settings import TransformerSettings
from pixrelay.tensors import Tensors
from pixrelay_transformer.description import Description, describe_model
from pixrelay_transformer.forwarding import credentials_in
from pixrelay_transformer.grouping import GroupingConnection
from pixrelay_transformer.holdings import Holdings

log = logging.getLogger(__name__)

_PROBE_WHILE_READY = 0.5
_PROBE_WHILE_UNREADY = 0.05
_SLOW_PROBE = 1.0
_SLOW_PROBES_TO_GIVE_UP = 2  # in a row, while another address is ready
_REFRESH_EVERY = 5.0
_BACK_OFF = 0.05  # seconds that a predictor counts as full after a 429, unless a call succeeds
MAX_MODELS = 1024  # bounds the description cache: a third-party predictor may accept any name


def _connect(protocol: str, target: Target) -> Connection:
    return GroupingConnection(target) if protocol == "grpc-v2" else connect(protocol, target)


class Endpoint:
    def __init__(
        self, target: Target, settings: TransformerSettings, any_is_ready: Callable[[], bool]
    ) -> None:
        self.target = target
        self.connection = _connect(settings.predictor_protocol, target)
        self.ready = False
        # An unready predictor that answers may be draining, and still serves if nothing else does.
        self.answering = False
        self.failure = ""  # why the last probe got no answer
        self.in_flight = 0
        self.calls: Counter[str] = Counter()  # in flight, by model
        self.holdings = Holdings()
        self.last_used = 0.0
        self._full_until: dict[str, float] = {}  # by model
        self._settings = settings
        self._any_is_ready = any_is_ready
        self._own_headers = Keys(settings).as_header
        self._has_logged_key = False
        self._descriptions: dict[tuple[str, str], Description] = {}  # by name and asked version
        # Credentials that the predictor accepted recently. Only they get the cached metadata.
        self._authorised: set[tuple[str, object]] = set()
        self._open_to_us: set[str] = set()  # models whose metadata our own headers get
        self._describing: WeakValueDictionary[str, asyncio.Lock] = WeakValueDictionary()
        self._knows_extensions = False
        self._describing_ahead: asyncio.Task[None] | None = None
        self._tasks = [asyncio.create_task(job()) for job in (self._watch, self._refresh_metadata)]

    async def close(self) -> None:
        for task in filter(None, (*self._tasks, self._describing_ahead)):
            task.cancel()
        await self.connection.close()

    @property
    def is_lazy(self) -> bool:
        return LAZY_LOADING in self.connection.extensions

    def holds(self, model: str) -> bool:
        """Whether the model is loaded there, as far as we know."""
        return not self.is_lazy or model in self.holdings.models

    def has_described(self, model: str) -> bool:
        """Whether the metadata is fresh. After an upload, fetching it may trigger a conversion."""
        return (model, "") in self._descriptions and any(model == n for n, _ in self._authorised)

    def is_describing(self, model: str) -> bool:
        return model in self._describing

    def is_full(self, model: str) -> bool:
        return model in self._full_until and self._full_until[model] > monotonic()

    async def infer(self, call: Call, sent: Inference, timeout: float) -> Tensors:
        self.in_flight += 1
        self.calls[model := call.model] += 1
        self.last_used = monotonic()
        call.parts_admitted += 1
        try:
            with call.ticket.borrow() as reply:
                sent.claim = reply.grow
                outputs = await self.connection.infer(sent, timeout)
        except errors.PixrelayError as error:
            call.parts_admitted -= 1
            if type(error) is errors.OverloadedError:  # after a NoRoomError, a smaller one may fit
                self._full_until[model] = monotonic() + _BACK_OFF
            raise
        finally:
            self.in_flight -= 1
            self.calls[model] -= 1
            if not self.calls[model]:
                del self.calls[model]
        self._full_until.pop(model, None)
        if self.is_lazy:
            self.holdings.models.add(model)
        return outputs

    def refuses_our_key(self, refusal: errors.PixrelayError) -> bool:
        """Whether our own key was refused. If so, this address is unready until it is accepted."""
        if not (self._own_headers() and isinstance(refusal, errors.WrongKeyError)):
            return False
        if not self._has_logged_key:
            log.error(
                "the predictor at %s refuses this transformer's key; "
                "give both services the same --api-key",
                self.target.address,
            )
        self._has_logged_key, self.ready = True, False
        return True

    async def description(self, name: str, version: str, headers: Headers) -> Description:
        if not self._is_cached_for(name, version, headers):
            # Concurrent callers share one fetch. The lock is per model, so a slow one blocks no
            # other.
            async with self._describing.setdefault(name, asyncio.Lock()):
                if not self.answering:  # it went away while we waited for the lock
                    raise errors.UnreachableError(self.failure)
                if not self._is_cached_for(name, version, headers):
                    await self._learn_extensions(headers)
                    await self._describe(name, version, headers)
        return self._descriptions[name, version]

    def describe_ahead(self, name: str, headers: Headers) -> None:
        """Prefetches the description in the background, one model at a time."""

        async def describe() -> None:
            try:
                await self.description(name, "", headers)
            except errors.PixrelayError:
                await asyncio.sleep(_REFRESH_EVERY)

        if not self._describing_ahead or self._describing_ahead.done():
            self._describing_ahead = asyncio.create_task(describe())

    async def _learn_extensions(self, headers: Headers) -> None:
        """`headers` may be a caller's, since the transformer may not have the predictor's key."""
        if not self._knows_extensions:
            with suppress(errors.PixrelayError):
                await self.connection.read_extensions(headers)
                self._knows_extensions = True

    async def choose(
        self, name: str, version: str, headers: Headers, *, draws: bool
    ) -> Description:
        """Describes `version`, else one drawn by traffic share if `draws`, else the main one."""
        main = await self.description(name, "", headers)
        if not main.info.traffic:  # not from a pixrelay repository, so one description covers all
            main.info.check_version(version)
            return main
        wanted = version or (main.info.draw_version() if draws else main.info.version)
        if wanted == main.info.version:
            return main
        try:
            return await self.description(name, wanted, headers)
        except errors.NotFoundError:
            if version:
                raise
            self.forget(name)  # the traffic that we knew is out of date
            return await self.description(name, "", headers)

    async def has_repository_calls(self, headers: Headers) -> bool:
        await self.connection.read_extensions(headers)
        return REPOSITORY in self.connection.extensions

    async def check_ready(self, name: str, version: str, headers: Headers) -> None:
        if self.is_lazy and not self._settings.model_name:  # describing it may trigger a conversion
            await self.connection.check_ready(name, version, headers)
        else:
            await self.choose(name, version, headers, draws=False)

    def forget(self, name: str) -> None:
        self._descriptions = {key: d for key, d in self._descriptions.items() if key[0] != name}
        self._full_until.pop(name, None)
        self._open_to_us.discard(name)

    def _forget_all(self) -> None:
        self._descriptions, self._full_until, self._open_to_us = {}, {}, set()
        self.holdings, self._knows_extensions = Holdings(), False

    def _is_cached_for(self, name: str, version: str, headers: Headers) -> bool:
        return (name, version) in self._descriptions and (
            name in self._open_to_us or (name, credentials_in(headers)) in self._authorised
        )

    async def _describe(self, name: str, version: str, headers: Headers) -> None:
        known = self._descriptions.get((name, version)) or self._descriptions.get((name, ""))
        found = await describe_model(self.connection, name, version, headers, self._settings, known)
        # Reinserted last, so the oldest is evicted first.
        self._descriptions.pop((name, version), None)
        self._descriptions[name, version] = found
        self._authorised.add((name, credentials := credentials_in(headers)))
        if credentials == credentials_in(self._own_headers()):
            self._open_to_us.add(name)
        if len(self._descriptions) > MAX_MODELS:
            self.forget(next((other for other, _ in self._descriptions if other != name), ""))

    async def _refresh_metadata(self) -> None:
        """Polls for model changes, since a third-party server checks no fingerprint."""
        while True:
            await asyncio.sleep(_REFRESH_EVERY)
            self._authorised.clear()
            # Another pod may have the address by now, so ask again. A third-party server is asked
            # only once.
            self._knows_extensions &= not self.connection.extensions
            if self.ready:
                await self._learn_extensions(self._own_headers())
            if self.is_lazy:  # too many models to poll, so each is refetched on its next use
                self._open_to_us.clear()
                continue
            for (name, version), known in list(self._descriptions.items()):
                with suppress(errors.PixrelayError):
                    try:
                        await self._describe(name, version, self._own_headers())
                    except errors.NotFoundError:
                        self.forget(name)
                    except errors.UnavailableError:
                        if known.info.traffic:  # it has been unloaded
                            self.forget(name)
                    except errors.UnauthenticatedError:
                        self._open_to_us.discard(name)

    async def _watch(self) -> None:
        changed = monotonic()
        while True:
            was_ready = self.ready
            await self._probe()
            if self.ready != was_ready:
                changed = monotonic()
                state = "ready" if self.ready else "not ready"
                log.info("the predictor at %s is %s", self.target.address, state)
            # Probe often at first, since a start or a restart is usually over soon.
            eager = min(_PROBE_WHILE_UNREADY + (monotonic() - changed) / 50, _PROBE_WHILE_READY)
            await asyncio.sleep(_PROBE_WHILE_READY if self.ready else eager)

    async def _probe(self) -> None:
        try:
            self.ready, self.answering, self.failure = await self._ready_or_time_out(), True, ""
        except (errors.UnreachableError, errors.DeadlineError) as error:
            # Tolerate one failure, since several pods may be behind this address.
            self.answering &= not self.failure and isinstance(error, errors.UnreachableError)
            self.ready, self.failure = False, str(error)
            self._forget_all()  # whatever comes back may be another server
            if isinstance(error, errors.DeadlineError):  # its node may be gone: end in-flight calls
                silent = self.connection
                self.connection = _connect(self._settings.predictor_protocol, self.target)
                await silent.close()
        except errors.PixrelayError:
            self.ready, self.answering, self.failure = False, True, ""

    async def _ready_or_time_out(self) -> bool:
        asking = asyncio.create_task(self._is_ready())
        try:
            for slow in itertools.count(1):
                if (await asyncio.wait([asking], timeout=_SLOW_PROBE))[0]:
                    break
                self.ready = False
                if slow >= _SLOW_PROBES_TO_GIVE_UP and self._any_is_ready():
                    raise errors.DeadlineError(f"no answer within {slow * _SLOW_PROBE:g} s")
            return asking.result()
        finally:
            asking.cancel()

    async def _is_ready(self) -> bool:
        if not await self.connection.ready():
            return False
        if self._own_headers() and not self.ready:  # probes need no key, so test ours on a listing
            try:
                await self.connection.names(self._own_headers())
            except errors.PixrelayError as error:
                if self.refuses_our_key(error):
                    return False
        if not self.ready:
            await self._learn_extensions(self._own_headers())
        self._has_logged_key = False
        return True
