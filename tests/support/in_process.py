"""A predictor in the test's process: real routes, registry, batcher and engine, and no socket."""

import asyncio
from contextlib import asynccontextmanager

import httpx

from pixrelay.fronts.http.app import create_app
from pixrelay.fronts.http.body import SENDER, Sender
from pixrelay.serving.data_plane import DataPlane
from pixrelay.settings import PredictorSettings
from pixrelay_predictor.registry import create


@asynccontextmanager
async def serving(model, **settings):
    settings = PredictorSettings(model=(str(model),) if model else (), **settings)
    plane = DataPlane("predictor", settings, create(settings))
    app = create_app(plane)

    async def listener(scope, receive, send):
        scope["extensions"] = {SENDER: Sender(asyncio.Future())}
        await app(scope, receive, send)

    await plane.start_recording()
    await plane.registry.start()
    async with httpx.AsyncClient(transport=httpx.ASGITransport(listener)) as http:
        http.base_url = "http://test"
        yield plane, http
    await plane.close()
    admission = plane.admission
    budgets = admission.account, admission.buffered, admission.decoding
    assert (admission.requests, *(budget.held for budget in budgets)) == (0, 0, 0, 0)
