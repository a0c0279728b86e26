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
from pathlib import Path

import aiohttp
import click
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import uvloop
from PIL import Image

from pixrelay.settings import DEFAULT_MODEL
from stress.report import Report
from tests.support.bulk import write_model
from tests.support.calls import metric
from tests.support.requests import png
from tests.support.seaweed import BUCKET, Seaweed
from tests.support.services import PIXRELAY, ROOT, environment, run, running, wait_until

OBJECTS, FEWER, TIMED = 100_000, 10_000, 2_000
SHARDS, KILLS = 3, 2
PHOTOS = [png(colour, (8, 8)) for colour in ("red", "lime", "blue")]
BROKEN_EVERY = 500
LONGEST = 1800  # seconds for one run


async def bulk(report, folder, length):
    await measure(report, folder, *(round(count * length) for count in (OBJECTS, FEWER, TIMED)))


async def measure(report, folder, objects, fewer, timed, model=DEFAULT_MODEL):
    (folder / "store").mkdir()
    Image.open(ROOT / "examples/coffee.jpg").resize((320, 240)).save(photo := folder / "small.jpg")
    # The smaller run reads the first of the larger one's two folders.
    keys = [f"all/{'few' if n < fewer else 'rest'}/{n:07}.png" for n in range(objects)]
    tiny = write_model(folder / "m", 0, "embedding")
    with (  # The models load during the upload.
        running("predictor", "--model", model if timed else tiny, wait_for=None) as real_server,
        running("predictor", "--model", tiny, wait_for=None) as server,
        Seaweed(folder / "store") as store,
    ):
        started = time.monotonic()
        await asyncio.gather(upload_tiny(store, keys), upload_photos(store, photo, timed))
        for each in (server, real_server):
            each.wait_for("/v2/health/ready")
        print(f"  the upload took {time.monotonic() - started:.0f} s", flush=True)
        if timed:
            rate(report, store, real_server, photo, timed)
        if objects:
            few = await killed_run(report, store, server, "all/few", keys[:fewer])
            many = await killed_run(report, store, server, "all", keys)
            peaks = f"{many:.0f} MiB for {objects}, {few:.0f} MiB for {fewer}"
            report.check("a shard's peak memory", peaks, "within 20%", many <= 1.2 * few)


def content_of(number):
    return PHOTOS[number % 3] if number % BROKEN_EVERY else b"no photo"


async def upload_tiny(store, keys):
    waiting = enumerate(keys)

    async def uploader():
        for number, key in waiting:
            async with session.put(f"{store.filer_url}/{key}", data=content_of(number)) as reply:
                await reply.read()

    async with aiohttp.ClientSession(raise_for_status=True) as session:
        await asyncio.gather(*(uploader() for _ in range(16)))


async def upload_photos(store, photo, count):
    """Through S3, so that they are stored and read as real photos are."""
    waiting, content = (f"timed/{n}.jpg" for n in range(count)), photo.read_bytes()

    async def uploader():
        for key in waiting:
            await asyncio.to_thread(store.put, key, content)

    await asyncio.gather(*(uploader() for _ in range(4)))


def answered(server):
    return metric(server, "requests_total", status=200)


def command_for(server, prefix):
    output = f"s3://{BUCKET}/{output_of(prefix)}/"
    return "predict", f"s3://{BUCKET}/{prefix}/", "--output", output, "--url", server.url


def output_of(prefix):
    return f"out/{prefix.replace('/', '-')}"


async def killed_run(report, store, server, prefix, keys):
    """Kills every shard whenever another eighth has been answered. Returns the peak memory."""
    command, env = [*PIXRELAY, *command_for(server, prefix)], environment(store.variables)
    started, peak, statuses = time.monotonic(), 0, []
    for attempt in range(KILLS + 1):
        finished = parts_of(store, prefix)
        enough = answered(server) + len(keys) // 8
        shards = [
            subprocess.Popen([*command, f"--shard={n}/{SHARDS}"], env=env)  # noqa: ASYNC220
            for n in range(SHARDS)
        ]
        try:
            while alive := [shard for shard in shards if shard.poll() is None]:
                assert time.monotonic() - started < LONGEST, "the run doesn't end"
                peak = max(peak, *map(peak_mib, alive))
                if attempt < KILLS and answered(server) >= enough:
                    break
                await asyncio.sleep(min(0.5, max(0.03, len(keys) / 100_000)))
        finally:
            for shard in shards:
                shard.kill()
            statuses += [shard.wait() for shard in shards]
    print(f"  {len(keys)} objects took {time.monotonic() - started:.0f} s", flush=True)
    expected = [-9] * SHARDS * KILLS + [0] * SHARDS
    report.check("exit statuses", statuses, "each killed twice, then 0", statuses == expected)
    is_kept = finished.items() <= parts_of(store, prefix).items()
    report.check("parts from before the last kill", len(finished), "all unchanged", is_kept)
    check_rows(report, table_of(store, prefix), keys)
    return peak


def peak_mib(process):
    found = re.search(r"VmHWM:\s+(\d+)", Path(f"/proc/{process.pid}/status").read_text())
    return int(found[1]) / 1024 if found else 0  # It has just ended.


def parts_of(store, prefix):
    listed = store.bucket.list(output_of(prefix)).collect()
    return {each["path"]: each["e_tag"] for each in listed if each["path"].endswith(".parquet")}


def table_of(store, prefix):
    parts = (bytes(store.bucket.get(name).bytes()) for name in parts_of(store, prefix))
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


def rate(report, store, server, photo, count):
    """With a real model: the tiny one answers faster than a store on the same cores can read.

    Like bench's rate, it leaves out the command's start, which a long run doesn't notice.
    """
    flags = "--url", server.url, "--format", "json", "--duration", max(2, count / 400)

    def bench():
        return json.loads(run("bench", photo, *flags).stdout)["images_per_second"]

    before, earlier, launched = bench(), answered(server), time.monotonic()
    command = [*PIXRELAY, *command_for(server, "timed")]
    with subprocess.Popen(command, env=environment(store.variables)) as process:
        try:  # Its first request is the trial photo.
            wait_until(lambda: answered(server) > earlier + 1, "the first answer")
            earlier, started = answered(server), time.monotonic()
            process.wait(LONGEST)
            ended = time.monotonic()
        finally:
            process.kill()
    ours = (answered(server) - earlier) / (ended - started)
    theirs = (before + bench()) / 2
    assert not process.returncode and len(table_of(store, "timed")) == count
    figure = f"{ours:.0f}/s, {ours / theirs:.2f} of bench's {theirs:.0f}/s"
    figure += f"; {count / (ended - launched):.0f}/s with its start"
    report.check("the rate with a real model", figure, "at least 0.9", ours >= 0.9 * theirs)


@click.command(context_settings={"show_default": True})
@click.option("--objects", default=OBJECTS, help="In the run that is killed; 0 leaves it out.")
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
