"""Four callers of 100-megapixel tiled photos in 2 GiB, beside ordinary callers."""

import asyncio
import random
import time
from collections import Counter

import numpy as np
from PIL import Image

from pixrelay.settings import MIB
from stress.container import container, peak_mib_of_container
from stress.load import connection, encoded, loading, predictors, transformer
from tests.imaging.pictures import encode
from tests.support.colours import PRIMARIES, write_colours, write_patches
from tests.support.requests import png
from tests.support.services import running

LIMIT, CALLERS, PHOTOS_EACH, PATIENCE = 2048 * MIB, 4, 2, 240
SIZE, SIDE = (12_248, 8_164), 24
CORNERS = dict(zip(PRIMARIES, [(500, 7000), (6000, 4090), (12_000, 100)], strict=True))
CONFIG = "models: {both: {pipeline: {detect: patches, then: colours}}}"


def aerial_photo():
    """A JPEG of about 25 MB, with three objects that are too small to see without tiles."""
    grain = np.random.default_rng(0).integers(90, 130, (SIZE[1] // 2, SIZE[0] // 2), np.uint8)
    photo = Image.fromarray(grain).resize(SIZE, Image.Resampling.BILINEAR).convert("RGB")
    for colour, (left, top) in CORNERS.items():
        photo.paste(PRIMARIES[colour], (left, top, left + SIDE, top + SIDE))
    return encode(photo, "JPEG", quality=90)


def _is_right(boxes):
    corners = {box["label"]: (box["box"]["xmin"], box["box"]["ymin"]) for box in boxes}
    is_near = (np.allclose(corners.get(c, (0, 0)), at, atol=3) for c, at in CORNERS.items())
    return len(boxes) == len(CORNERS) and all(is_near)


async def _large_caller(front, model, photo, heard):
    """Retries after a 429, as a client should."""
    left, end = PHOTOS_EACH, time.monotonic() + PATIENCE
    while left and time.monotonic() < end:
        async with connection(front, "v1") as post:
            reply = await post(f"/v1/models/{model}:predict?tile=1024", photo)
        is_wrong = reply.status == 200 and not _is_right(reply.rows[0])
        heard["wrong" if is_wrong else reply.error if reply.status == 413 else reply.status] += 1
        if reply.status == 429:
            await asyncio.sleep(random.uniform(0.5, 1.5))
        else:
            left -= 1


def _small_work(_):
    return "v1", encoded("v1", "colours", [png("red")]), lambda r: r.rows[0][0]["label"] == "red"


async def _check(report, what, front, photo):
    heard, started = Counter(), time.monotonic()
    async with loading(front, 2, _small_work, pause=0.1) as load:
        models = ["patches", "both"] * (CALLERS // 2)
        await asyncio.gather(*(_large_caller(front, model, photo, heard) for model in models))
    figure = f"{dict(heard)} in {time.monotonic() - started:.0f} s"
    holds = heard[200] == CALLERS * PHOTOS_EACH and heard.keys() <= {200, 429}
    report.check(
        f"{what}: large callers", figure, "each answered rightly, after 429s or not", holds
    )
    statuses, slowest = load.statuses(), max(at - sent for sent, at, _ in load.outcomes)
    answered = statuses.get(200, 0) / len(load.outcomes)
    figure = f"{statuses}, the slowest in {slowest:.2f} s"
    report.check(f"{what}: small callers", figure, "95% answered", answered >= 0.95)
    is_whole = front.process.poll() is None and "Traceback" not in front.log
    report.check(
        f"{what}: memory",
        f"peak {peak_mib_of_container(front):.0f} MiB",
        "no process ends",
        is_whole,
    )


async def tiles(report, folder, length):
    (folder / "config.yaml").write_text(CONFIG)
    models = (
        write_patches(folder / "patches", size=640),
        write_colours(folder / "colours", size=224),
    )
    flags = *(f"--model={model}" for model in models), "--config", folder / "config.yaml"
    photo = aerial_photo()
    for command in "serve", "predictor":
        with container(LIMIT) as inside, running(command, *flags, **inside) as front:
            await _check(report, command, front, photo)
    with (
        predictors(flags) as pods,
        container(LIMIT) as inside,
        transformer(pods, "grpc-v2", **inside) as front,
    ):
        await _check(report, "transformer", front, photo)
