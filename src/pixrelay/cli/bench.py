"""The command that measures a deployment."""

import json
import math
import sys
from array import array
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from time import perf_counter, process_time
from typing import TYPE_CHECKING, Any

import click

from pixrelay.cli.calling import SECONDS, format_option, progress_bar, server_options
from pixrelay.cli.records import printable
from pixrelay.errors import OverloadedError, PixrelayError
from pixrelay.settings import FILE

if TYPE_CHECKING:
    from pixrelay.client.api import AsyncClient

_PERCENTILES = {"p50": 0.5, "p90": 0.9, "p99": 0.99, "max": 1}
_PAUSE = 0.05  # Seconds to wait after a failure, so that quick refusals don't spin the loop.


@dataclass
class Run:
    seconds: float = 0
    cpu_seconds: float = 0
    latencies: "array[float]" = field(default_factory=lambda: array("d"))
    failures: Counter[int] = field(default_factory=Counter)  # by HTTP status
    messages: dict[int, str] = field(default_factory=dict)

    def figures(self) -> dict[str, Any]:
        ordered = sorted(self.latencies)
        return {
            "seconds": round(self.seconds, 3),
            "answered": len(ordered),
            "failed": {str(status): count for status, count in sorted(self.failures.items())},
            "images_per_second": round(len(ordered) / self.seconds, 2),
            "latency_ms": {
                name: round(1000 * ordered[math.ceil(share * len(ordered)) - 1], 2)
                for name, share in _PERCENTILES.items()
                if ordered
            },
        }


@click.command()
@click.argument("image", type=FILE)
@click.option(
    "--duration",
    type=SECONDS,
    default=10,
    metavar="SECONDS",
    help="How long to measure, after a warm-up of a tenth as long.",
)
@format_option("json")
@server_options
def bench(image: Path, duration: float, form: str, **server: Any) -> None:
    """Measure a server's throughput and latency.

    Each of --concurrency callers sends IMAGE again as soon as it has its answer. Only successful
    requests count towards the figures. The exit status is 1 if any request failed.

    \b
      pixrelay bench photo.jpg --url http://HOST:8080 --concurrency 16
    """
    import uvloop

    model, run = uvloop.run(_measure(image.read_bytes(), duration, **server))
    setup = {"model": model, "protocol": server["protocol"], "concurrency": server["concurrency"]}
    figures = setup | run.figures()
    click.echo(json.dumps(figures) if form == "json" else _table(figures, run.messages))
    if run.cpu_seconds > 0.85 * run.seconds:
        click.echo("this command used a whole core, so the server may be faster", err=True)
    sys.exit(1 if run.failures else 0)


async def _measure(
    image: bytes, duration: float, concurrency: int, **server: Any
) -> tuple[str, Run]:
    from pixrelay.client.api import AsyncClient

    async with AsyncClient(**server) as client:
        model = (await client.metadata())["name"]
        with suppress(OverloadedError):
            await client.predict(image)  # Fail early on a bad image or key.
        await _load(client, image, concurrency, duration / 10)
        return model, await _load(client, image, concurrency, duration)


async def _load(client: "AsyncClient", image: bytes, concurrency: int, duration: float) -> Run:
    import asyncio

    run = Run()

    async def caller() -> None:
        while True:
            sent = perf_counter()
            try:
                await client.predict(image)
            except PixrelayError as error:
                run.failures[error.http_status] += 1
                run.messages[error.http_status] = str(error)
                await asyncio.sleep(_PAUSE)
            else:
                run.latencies.append(perf_counter() - sent)
            progress.update(task, completed=perf_counter() - start)
            if not perf_counter() - start < duration:
                return

    with progress_bar(counts=False) as progress:
        task = progress.add_task("", total=duration)
        start, cpu_start = perf_counter(), process_time()
        # The last requests are waited for: dropping them would hide the slowest.
        await asyncio.gather(*(caller() for _ in range(concurrency)))
        run.seconds, run.cpu_seconds = perf_counter() - start, process_time() - cpu_start
    return run


def _table(figures: dict[str, Any], messages: dict[int, str]) -> str:
    latency = "  ".join(f"{name} {ms:.1f}" for name, ms in figures["latency_ms"].items())
    rows = [
        ("model", "{model} over {protocol}, {concurrency} at a time".format(**figures)),
        ("answered", "{answered} in {seconds:.1f} s".format(**figures)),
        ("throughput", "{images_per_second:.1f} images/s".format(**figures)),
        ("latency", f"{latency} ms" if latency else "no answers"),
        *(
            ("failed", f"{count} with status {status}: {messages[int(status)]}")
            for status, count in figures["failed"].items()
        ),
    ]
    return "\n".join(f"{name:12}{printable(text)}" for name, text in rows)
