"""A service's lifecycle: open the ports, load, serve; then go unready, drain and release."""

import asyncio
import gc
import logging
import multiprocessing
import os
import shlex
import signal
import threading
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import uvloop

from pixrelay.errors import PixrelayError
from pixrelay.fronts import grpc_server
from pixrelay.fronts.certificate import certificate_of
from pixrelay.fronts.http.listener import HttpServer
from pixrelay.process import logs, malloc, open_files, watchdog
from pixrelay.process.cpus import cpu_count, schedule_as_batch
from pixrelay.process.ports import address, listen
from pixrelay.process.threads import THREAD_PREFIX
from pixrelay.serving.data_plane import DataPlane
from pixrelay.serving.registry import Registry
from pixrelay.settings import ServerSettings

log = logging.getLogger(__name__)

_EXIT_WAIT = 2.0
_SAMPLE = Path("examples/coffee.jpg")  # there when started from a clone
_PHOTO = _SAMPLE if _SAMPLE.exists() else "PHOTO.jpg"


def run(
    name: str,
    settings: ServerSettings,
    registry: Registry,
    *,
    announce: bool = True,
    share_ports: bool = False,
) -> None:
    logs.configure(name, settings)
    malloc.configure()
    open_files.allow_all()
    schedule_as_batch()
    watchdog.start(settings.hang_timeout)
    uvloop.run(_serve(DataPlane(name, settings, registry), announce, share_ports))
    _end_soon()


def run_without_ports(
    settings: ServerSettings, registry: Registry, work: Callable[[DataPlane], Awaitable[None]]
) -> None:
    """Starts up as a predictor does, then runs `work` instead of listening."""

    async def start_and_work() -> None:
        plane = DataPlane("predictor", settings, registry)
        certificate_of(settings)
        if settings.record:  # The place is tried, but these photos are no traffic to record.
            from pixrelay.serving.recording.recorder import checked_writer

            await checked_writer(settings.record, settings.record_limit)
        try:
            await registry.start()
            await work(plane)
        finally:
            await plane.close()

    logs.configure("predictor", settings)
    uvloop.run(start_and_work())
    _end_soon()


def _end_soon() -> None:
    if any(thread.name.startswith(THREAD_PREFIX) for thread in threading.enumerate()):
        # A model is still loading, or hung. Finalising Python under it could abort the process.
        logging.shutdown()
        os._exit(0)
    # At exit, Python joins thread pools and third-party threads, which may be hung too.
    give_up = threading.Timer(_EXIT_WAIT, os._exit, [0])
    give_up.daemon = True
    give_up.start()
    gc.unfreeze()  # Objects that are never collected make torch's libraries report leaks at exit.


async def _serve(plane: DataPlane, announce: bool, share_ports: bool) -> None:
    settings, loop = plane.settings, asyncio.get_running_loop()
    loop.set_default_executor(ThreadPoolExecutor(max(2, cpu_count()), "codec"))
    stop = _stop_requested()
    certificate = certificate_of(settings)
    http = HttpServer(plane, certificate)
    grpc = grpc_server.create_server(plane, certificate, share_port=share_ports)
    listener = listen(settings, "http_port", shared=share_ports)
    await grpc.start()
    serving = asyncio.create_task(http.serve([listener]))
    starting = asyncio.create_task(_start(plane, announce))
    watching = asyncio.create_task(plane.admission.account.watch())
    try:
        await asyncio.wait([stop, starting], return_when=asyncio.FIRST_COMPLETED)
        if starting.done():
            starting.result()
            await stop
    finally:
        watching.cancel()
        # A readiness probe can pass a moment before a transformer's start-up task ends.
        has_served = starting.done() or plane.ready(strict=False)
        delay = settings.drain_delay if has_served and stop.done() else 0
        starting.cancel()
        plane.draining = True
        if has_served and stop.done():
            log.info("stopping: unready now, closing the ports in %g s", delay)
        http.drain(delay)
        await asyncio.sleep(delay)
        plane.is_closing = True
        await asyncio.gather(serving, grpc.stop(settings.request_timeout))
        malloc.stop_trimming()
        await plane.close()


def _stop_requested() -> asyncio.Future[None]:
    loop = asyncio.get_running_loop()
    stop = loop.create_future()

    def request() -> None:
        if not stop.done():
            stop.set_result(None)

    loop.add_signal_handler(signal.SIGTERM, request)
    if parent := multiprocessing.parent_process():  # never outlive a supervisor that was killed
        loop.add_reader(parent.sentinel, request)
        stop.add_done_callback(lambda _: loop.remove_reader(parent.sentinel))
    else:
        loop.add_signal_handler(signal.SIGINT, request)
    return stop


async def _start(plane: DataPlane, announce: bool) -> None:
    await plane.start_recording()
    await plane.registry.start()
    plane.settle()
    if not (plane.ready() and announce):
        return
    settings = plane.settings
    url = f"http{'s' if settings.tls_cert else ''}://{address(settings.host, settings.http_port)}"
    log.info("ready: %s, gRPC on port %d", url, settings.grpc_port)
    try:
        names = await plane.registry.names({})
    except PixrelayError:
        return
    key = " -H 'X-API-Key: KEY'" if plane.keys.now() else ""
    for name in names[:1]:
        route = shlex.quote(f"{url}/v1/models/{name}:predict")
        log.info("try: curl --data-binary @%s%s %s", _PHOTO, key, route)
