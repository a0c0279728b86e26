"""A real predictor without its ports, whose polls a test makes itself."""

import asyncio
import functools
import math
from contextlib import asynccontextmanager
from unittest.mock import patch

from prometheus_client import REGISTRY

from pixrelay.fronts.direct import answer
from pixrelay.serving.data_plane import DataPlane
from pixrelay.settings import PredictorSettings
from pixrelay_predictor.registry import create, repository
from tests.repository.support import IMAGES, order_of
from tests.support.colours import PRIMARIES


def in_a_loop(test):
    @functools.wraps(test)
    def run(*args, **kwargs):
        asyncio.run(asyncio.wait_for(test(*args, **kwargs), 120))

    return run


def counted(metric, **labels):
    return REGISTRY.get_sample_value(f"pixrelay_{metric}", labels) or 0


async def until(condition):
    while not condition():  # noqa: ASYNC110
        await asyncio.sleep(0.005)


class Predictor:
    def __init__(self, settings):
        self.registry = create(settings, is_front=True)
        self.plane = DataPlane("predictor", settings, self.registry)
        self.registry.after_change = lambda: None  # or it would freeze all of pytest's objects

    async def poll(self, *, settling=None):
        """Twice, so that a change counts. Then it waits for the loads, or for one model's."""
        for _ in range(2):
            await self.registry.poll()
            for name, follower in [*self.registry._followers.items()]:
                await follower.until(lambda f=follower: not f._reading)  # or it skips the next poll
                if settling in (None, name) and follower.is_awake:
                    await follower.until(lambda f=follower: f.is_at_rest)

    async def answers_as(self, version, name="colours", asked=""):
        """Whether that version's weights answer, with their own recipe and labels."""
        tops = [(await answer(self.plane, name, asked, image))[0] for image in IMAGES[:2]]
        assert [top["label"] for top in tops] == [*PRIMARIES][:2]
        return [top["index"] for top in tops] == [order_of(version).index(n) for n in (0, 1)]

    async def info(self, name="colours", version=""):
        return await self.plane.model_info(name, version, {})

    async def reason(self, name, version):
        entries = await self.registry.index({})
        (entry,) = (e for e in entries if (e["name"], e.get("version")) == (name, version))
        return entry.get("reason", "")

    async def loaded(self):
        return {entry["name"] for entry in await self.plane.index({}, ready_only=True)}


@asynccontextmanager
async def predictor(place, control="poll", poll_every=math.inf, **settings):
    settings = PredictorSettings(model_repository=str(place), model_control=control, **settings)
    with patch.object(repository, "POLL_EVERY", poll_every):
        started = Predictor(settings)
        try:
            await started.registry.start()
            yield started
        finally:
            await started.plane.close()
