"""Real registries, followers and policy, over a store, a loader and a clock that are simulated."""

import asyncio
from contextlib import suppress
from itertools import count

from pixrelay.errors import PixrelayError, StartupError
from pixrelay.model.info import ModelInfo
from pixrelay.settings import PredictorSettings
from pixrelay.stores import Entry, Store, StoreError
from pixrelay_predictor.registry.lazy import LazyRegistry
from pixrelay_predictor.registry.listings import Listings
from pixrelay_predictor.registry.opener import Opener
from pixrelay_predictor.registry.policy import LABELS, OWN_RECIPE, RECIPE, Capabilities
from pixrelay_predictor.registry.repository import RepositoryRegistry
from pixrelay_predictor.registry.version_loader import JobResult
from pixrelay_predictor.registry.versions import LoadedVersion


class Loop(asyncio.SelectorEventLoop):
    """Its time moves only when it is told to."""

    now = 0.0

    def time(self):
        return self.now

    def settle(self, seconds=0):
        self.now += seconds
        while True:
            self.call_soon(self.stop)
            self.run_forever()
            if not self._ready:
                return

    def result_of(self, work):
        """None if it can't end for now."""
        task = self.create_task(work)
        self.settle()
        if task.done():
            return task.result()
        task.cancel()
        self.settle()
        return None


async def at_once(work, *args):
    """In place of a thread, whose timing no seed could repeat."""
    await asyncio.sleep(0)
    return work(*args)


class World(Store):
    """A version's config gives it its labels, and the model `vectors` is an embedder."""

    address = "simulated"

    def __init__(self):
        self.files, self._stamps = {}, count()
        self.outage = None  # or "down", or "empty"
        self.unreadable, self.stalled = set(), set()  # of (name, version)

    def write(self, path, text):
        self.files[path] = Entry(path, len(text), str(next(self._stamps))), text

    def entries(self):
        if self.outage == "down":
            raise StoreError("it is down")
        return [] if self.outage else sorted(entry for entry, _ in self.files.values())

    def read(self, entry, start=0):
        yield self.text_of(entry).encode()

    def text_of(self, entry):
        listed, text = self.files.get(entry.path, (None, ""))
        if listed != entry or self.outage:
            raise StoreError(f"can't read {entry.path}")
        return text


class _Servable:
    def __init__(self, info, in_memory):
        self.info, self._in_memory = info, in_memory
        in_memory.append(self)

    async def close(self):
        self._in_memory.remove(self)


class Pod:
    def __init__(self, world, loop, control):
        settings = PredictorSettings(model_repository="/simulated", model_control=control)
        kind = LazyRegistry if control == "lazy" else RepositoryRegistry
        self.registry = kind(settings, Opener(settings, is_front=True, is_behind_hook=False))
        self.registry._store, self.registry._listings = world, Listings(world, is_polled=True)
        self.registry.run_job, self.registry.after_change = self._run_job, lambda: None
        self.is_lazy, self.in_memory = control == "lazy", []
        self._world, self._loop, self._copies = world, loop, {}

    def start(self):
        """Whether it goes ready."""
        with suppress(StartupError):
            self._loop.result_of(self.registry.start())
        return self.registry.ready()

    def stop(self):
        self._loop.result_of(self.registry.close())
        assert not self.in_memory

    def serves(self, name):
        """The metadata once a request has been answered, or None if it isn't."""

        async def ask():
            with await self.registry.lease(name, "", {}) as model:
                info = await self.registry.describe(name, "", {})
                assert model in self.in_memory
                assert model.info.version in info.traffic
                return info

        with suppress(PixrelayError):
            return self._loop.result_of(ask())

    def is_ready(self, name):
        async def ask():
            await self.registry.check_ready(name, "", {})
            return True

        with suppress(PixrelayError):
            return self._loop.result_of(ask())

    def evict(self, name):
        if (follower := self.registry._evictable(name)) and follower.is_idle:
            self._loop.result_of(follower.evict())

    async def _run_job(self, job):
        source, world = job.source, self._world
        job.check_wanted()
        if source.files not in self._copies:
            while (source.name, source.version) in world.stalled and not job.dropped.is_set():  # noqa: ASYNC110
                await asyncio.sleep(1)
            if (source.name, source.version) in world.unreadable:
                raise StoreError("it can't be read")
            texts = {file.path.rpartition("/")[2]: world.text_of(file) for file in source.files}
            self._copies[source.files] = texts
        texts = self._copies[source.files]
        # Some faults show only once a model is compiled.
        if texts.get("model") not in ("good", *["bad graph"] * (not job.compiles)):
            raise StartupError("it is broken")
        labels = ("cat",) if "config.yaml" in texts else None
        info = ModelInfo(source.name, versions=(source.version,), labels=labels)
        parts = frozenset([RECIPE, OWN_RECIPE, *[LABELS] * bool(labels)])
        capabilities = Capabilities(parts, source.name == "vectors")
        loaded = LoadedVersion(_Servable(info, self.in_memory)) if job.compiles else None
        return JobResult(info, capabilities, loaded)
