"""Processes that stop, die or change their model under load."""

import asyncio
import signal
import time
from contextlib import AsyncExitStack, ExitStack
from itertools import cycle
from types import SimpleNamespace

from stress.load import connection, encoded, loading, own_rows, predictors, signed, transformer
from stress.overload import SLOW
from tests.support.balancer import Balancer
from tests.support.calls import metric
from tests.support.colours import PRIMARIES, write_colours
from tests.support.requests import png
from tests.support.services import HOPS, running, wait_until

CALLERS = 24


async def faults(report, folder, length):
    with predictors(SLOW, SLOW, SLOW) as pods:
        await _pods_lost(report, pods, length)
        last = pods[-1]
        with transformer([last], "grpc-v2") as front:
            await _terminated(report, "the transformer", front, length)
        await _terminated(report, "a predictor, called directly", last, length)
    model = write_colours(folder / "colours")
    await _only_predictor_dead(report, model)
    await _frozen(report, model)


async def _pods_lost(report, pods, length):
    """Three pods become two by SIGTERM, and those two become one by SIGKILL."""
    with ExitStack() as stack:
        fronts = {hop: stack.enter_context(transformer(pods, hop)) for hop in HOPS}
        for pod, name, status in ((pods[0], "terminate", 0), (pods[1], "kill", -9)):
            async with asyncio.TaskGroup() as group:
                loads = {
                    hop: group.create_task(_load_for(front, 5 * length))
                    for hop, front in fronts.items()
                }
                await asyncio.sleep(2 * length)
                busy = await asyncio.to_thread(
                    wait_until, lambda p=pod: metric(p, "requests_in_progress"), "work"
                )
                getattr(pod.process, name)()
            what = (
                f"{'SIGKILL' if status else 'SIGTERM'} to a predictor with {busy:.0f} in progress"
            )
            code = pod.process.wait(30)
            report.check(what, f"exit status {code}", status, code == status)
            for hop, load in loads.items():
                statuses = load.result().statuses()
                report.check(f"  through {hop}", statuses, "200 only", statuses.keys() == {200})


async def _load_for(front, seconds):
    async with loading(front, CALLERS // 2, own_rows("slow")) as load:
        await asyncio.sleep(seconds)
    return load


async def _terminated(report, what, service, length):
    """Callers go on until they are turned away. All that was sent before the signal must pass."""
    async with loading(service, CALLERS, own_rows("slow"), until_refused=True) as load:
        await asyncio.sleep(2 * length)
        signalled = time.monotonic()
        service.process.terminate()
        code = await asyncio.to_thread(service.process.wait, 30)
    # A call made in the last instant may not have reached the service.
    accepted = [s for sent, at, s in load.outcomes if sent < signalled - 0.02 and at > signalled]
    failed = [status for status in accepted if status != 200]
    figure = f"{len(failed)} of {len(accepted)} in flight failed, exit status {code}"
    report.check(f"SIGTERM to {what}", figure, "none, 0", accepted and not failed and code == 0)
    later = {status for sent, _, status in load.outcomes if status != 200}
    print(f"       later calls were turned away with {sorted(map(str, later))}")


async def _only_predictor_dead(report, model):
    request = encoded("v1", "colours", [signed((1, 2, 3))])
    with predictors(("--model", model)) as (pod,), ExitStack() as stack:
        fronts = {hop: stack.enter_context(transformer([pod], hop)) for hop in HOPS}

        async def seconds_until(front, status):
            started = time.monotonic()
            async with connection(front, "v1") as post, asyncio.timeout(30):
                while (await post(*request)).status != status:  # noqa: ASYNC110
                    await asyncio.sleep(0.01)
            return time.monotonic() - started

        async def check(what, status, bound):
            waits = await asyncio.gather(*(seconds_until(f, status) for f in fronts.values()))
            figure = ", ".join(f"{h} {s:.2f} s" for h, s in zip(fronts, waits, strict=True))
            report.check(what, figure, f"under {bound} s", max(waits) < bound)

        await asyncio.gather(*(seconds_until(front, 200) for front in fronts.values()))
        pod.process.kill()
        await check("503 after the only predictor dies", 503, 1)
        await asyncio.sleep(10)  # long enough for every back-off to grow
        with running("predictor", "--model", model, ports=pod.ports):
            await check("service after it is ready again", 200, 2)


async def _frozen(report, model):
    """A stopped process keeps its connections and says nothing, like a node that is lost."""
    request = encoded("v2", "colours", [png((1, 2, 3))])

    def work(_):
        return "v2", request, lambda reply: reply.rows == [[1, 2, 3]]

    with predictors(*[("--model", model)] * 2) as pods, ExitStack() as stack:
        stack.callback(pods[0].process.kill)
        fronts = {hop: stack.enter_context(transformer(pods, hop)) for hop in HOPS}
        async with AsyncExitStack() as callers:
            loads = {
                hop: await callers.enter_async_context(loading(front, 4, work))
                for hop, front in fronts.items()
            }
            await asyncio.sleep(1)
            pods[0].process.send_signal(signal.SIGSTOP)
            await asyncio.sleep(13)
    for hop, load in loads.items():
        statuses, longest = load.statuses(), max(at - sent for sent, at, _ in load.outcomes)
        figure = f"{statuses}, the slowest in {longest:.1f} s"
        holds = statuses.keys() == {200} and longest < 13
        report.check(f"one of two predictors frozen, {hop}", figure, "200 only, 13 s", holds)


async def swap(report, folder, length):
    versions = {"old": {}, "recipe": {"channels": "BGR"}, "labels": {"order": (1, 2, 0)}}
    models = [("--model", write_colours(folder / name, **how)) for name, how in versions.items()]

    def work(index):
        names = [list(PRIMARIES)[(index + n) % 3] for n in range(1 + index % 4)]
        request = encoded("v1", "colours", [png(PRIMARIES[name]) for name in names])
        return "v1", request, lambda reply: [row[0]["label"] for row in reply.rows] == names

    with predictors(*models) as pods:
        for hop in HOPS:
            ports = [pod.grpc_port if hop == "grpc-v2" else pod.http_port for pod in pods]
            # A rolling update behind one address: old, old and new together, then new.
            steps = cycle([ports[:1], ports[:2], ports[1:2], ports[1:], ports[2:], ports[::2]])
            before = _stale(pods)
            with Balancer(ports[0]) as address:
                shared = SimpleNamespace(host=address.host, grpc_host=address.host)
                with transformer([shared], hop) as front:
                    async with loading(front, CALLERS, work) as load:
                        for _ in range(swaps := round(12 * length)):
                            address.ports = next(steps)
                            address.cut()
                            await asyncio.sleep(0.5)
            statuses, stale = load.statuses(), _stale(pods) - before
            figure = f"{statuses} over {swaps} changes; {stale:.0f} stale calls refused"
            holds = stale and statuses.keys() - {503} == {200}
            report.check(hop, figure, "no wrong answer", holds)
            for error, count in load.errors.most_common(3):
                print(f"       {count} x {error}")


def _stale(pods):
    return sum(metric(pod, "requests_total", status=412) for pod in pods)
