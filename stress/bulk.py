"""A bulk run over a real S3 server: one row for each object, flat memory, and the server's rate.

`python -m stress.bulk --help` lists the counts.
"""

import asyncio
import io
import json
import re
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import click
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import uvloop
from obstore.exceptions import BaseError
from PIL import Image

from pixrelay.settings import DEFAULT_MODEL
from stress.report import Report
from tests.support.bulk import write_model
from tests.support.calls import metric
from tests.support.requests import png
from tests.support.seaweed import BUCKET, Seaweed
from tests.support.services import PIXRELAY, ROOT, environment, run, running

OBJECTS, FEWER, TIMED = 100_000, 10_000, 4_000
SHARDS, KILLS = 3, 2
PHOTOS = [png(colour, (8, 8)) for colour in ("red", "lime", "blue")]
BROKEN_EVERY = 500
LONGEST = 1800  # seconds for one run


async def bulk(report, folder, length):
    await measure(report, folder, *(round(count * length) for count in (OBJECTS, FEWER, TIMED)))


async def measure(report, folder, objects, fewer, timed, model=DEFAULT_MODEL):
    (folder / "store").mkdir()
    with Seaweed(folder / "store") as store:
        # The smaller run reads the first of the larger one's two folders.
        keys = [f"all/{'few' if n < fewer else 'rest'}/{n:07}.png" for n in range(objects)]
        await upload(store, {key: content_of(n) for n, key in enumerate(keys)})
        with running("predictor", "--model", write_model(folder / "m", 0, "embedding")) as server:
            few = await killed_run(report, store, server, "all/few", keys[:fewer])
            many = await killed_run(report, store, server, "all", keys)
        peaks = f"{many:.0f} MiB for {objects}, {few:.0f} MiB for {fewer}"
        report.check("a shard's peak memory", peaks, "within 20%", many <= 1.2 * few)
        if timed:
            await rate(report, store, folder, timed, model)


def content_of(number):
    return PHOTOS[number % 3] if number % BROKEN_EVERY else b"no photo"


async def upload(store, contents):
    started, waiting = time.monotonic(), iter(contents.items())

    async def uploader():
        for key, content in waiting:
            for pause in (0.1, 1, 5):  # SeaweedFS may refuse some while it adds a volume.
                with suppress(BaseError):
                    await store.bucket.put_async(key, content)
                    break
                await asyncio.sleep(pause)
            else:
                await store.bucket.put_async(key, content)

    await asyncio.gather(*(uploader() for _ in range(32)))
    print(f"  uploaded {len(contents)} objects in {time.monotonic() - started:.0f} s", flush=True)


def command_for(server, prefix):
    output = f"s3://{BUCKET}/{output_of(prefix)}/"
    return "predict", f"s3://{BUCKET}/{prefix}/", "--output", output, "--url", server.url


def output_of(prefix):
    return f"out/{prefix.replace('/', '-')}"


async def killed_run(report, store, server, prefix, keys):
    """Kills every shard whenever another quarter has been answered. Returns the peak memory."""
    command, env = [*PIXRELAY, *command_for(server, prefix)], environment(store.variables)
    started, peak, statuses = time.monotonic(), 0, []
    for attempt in range(KILLS + 1):
        enough = metric(server, "requests_total", status=200) + len(keys) // 4
        shards = [
            subprocess.Popen([*command, f"--shard={n}/{SHARDS}"], env=env)  # noqa: ASYNC220
            for n in range(SHARDS)
        ]
        try:
            while alive := [shard for shard in shards if shard.poll() is None]:
                assert time.monotonic() - started < LONGEST, "the run doesn't end"
                peak = max(peak, *map(peak_mib, alive))
                if attempt < KILLS and metric(server, "requests_total", status=200) >= enough:
                    break
                await asyncio.sleep(min(0.5, max(0.03, len(keys) / 100_000)))
        finally:
            for shard in shards:
                shard.kill()
            statuses += [shard.wait() for shard in shards]
    print(f"  {len(keys)} objects took {time.monotonic() - started:.0f} s", flush=True)
    expected = [-9] * SHARDS * KILLS + [0] * SHARDS
    report.check("exit statuses", statuses, "each killed twice, then 0", statuses == expected)
    check_rows(report, table_of(store, prefix), keys)
    return peak


def peak_mib(process):
    found = re.search(r"VmHWM:\s+(\d+)", Path(f"/proc/{process.pid}/status").read_text())
    return int(found[1]) / 1024 if found else 0  # It has just ended.


def table_of(store, prefix):
    names = [found["path"] for found in store.bucket.list(output_of(prefix)).collect()]
    parts = (bytes(store.bucket.get(name).bytes()) for name in names if name.endswith(".parquet"))
    return pa.concat_tables(pq.read_table(io.BytesIO(part)) for part in parts)


def check_rows(report, table, keys):
    rows = table.sort_by("path").to_pylist()
    is_exact = [row["path"] for row in rows] == [f"s3://{BUCKET}/{key}" for key in keys]
    report.check("rows", f"{len(rows)} for {len(keys)} objects", "exactly one each", is_exact)
    wrong = sum(
        row["embedding"] != np.eye(3)[n % 3].tolist() if n % BROKEN_EVERY else not row["error"]
        for n, row in enumerate(rows)
    )
    report.check("rows that aren't their own object's", wrong, "none", not wrong)


async def rate(report, store, folder, count, model):
    """With a real model: the tiny one answers faster than a store on the same cores can read."""
    Image.open(ROOT / "examples/coffee.jpg").resize((320, 240)).save(photo := folder / "small.jpg")
    await upload(store, dict.fromkeys((f"timed/{n}.jpg" for n in range(count)), photo.read_bytes()))
    with running("predictor", "--model", model) as server:
        flags = "--url", server.url, "--format", "json", "--duration", max(2, count / 400)

        def bench():
            return json.loads(run("bench", photo, *flags).stdout)["images_per_second"]

        before, started = bench(), time.monotonic()
        done = run(*command_for(server, "timed"), env=store.variables, timeout=LONGEST)
        ours, theirs = count / (time.monotonic() - started), (before + bench()) / 2
    assert not done.returncode and len(table_of(store, "timed")) == count, done.stderr
    figure = f"{ours:.0f}/s with its start, {ours / theirs:.2f} of bench's {theirs:.0f}/s"
    report.check(f"rate with {model}", figure, "at least 0.9", ours >= 0.9 * theirs)


@click.command(context_settings={"show_default": True})
@click.option("--objects", default=OBJECTS, help="In the run that is killed.")
@click.option("--fewer", default=FEWER, help="In the run whose memory it is compared with.")
@click.option("--timed", default=TIMED, help="In the run whose rate is measured; 0 leaves it out.")
@click.option("--model", default=DEFAULT_MODEL, help="For that run.")
def main(**counts):
    report = Report()
    with tempfile.TemporaryDirectory(prefix="pixrelay-stress-") as folder:
        uvloop.run(measure(report, Path(folder), **counts))
    sys.exit(f"\n{report.misses} missed" if report.misses else 0)


if __name__ == "__main__":
    main()
