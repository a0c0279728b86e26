"""What a caller does without a pipeline: it detects, decodes the photo, and sends the crops.

It is a server only so that the benchmark can drive and pause it like any other. It decodes while
the detector works, and sends all of a photo's crops as JPEG files in one request.
"""

import asyncio
import io
import os

from aiohttp import web
from PIL import Image

from pixrelay import AsyncClient

DETECTOR, CLASSIFIER = (AsyncClient(os.environ["SERVER"], name) for name in ("shelf", "species"))


def decoded(file):
    photo = Image.open(io.BytesIO(file))
    photo.load()
    return photo


def crops_of(photo, boxes):
    files = [io.BytesIO() for _ in boxes]
    for file, entry in zip(files, boxes, strict=True):
        photo.crop([*entry["box"].values()]).save(file, "JPEG", quality=90)
    return [file.getvalue() for file in files]


async def predict(request):
    file = await request.read()
    boxes, photo = await asyncio.gather(DETECTOR.predict(file), asyncio.to_thread(decoded, file))
    answers = await CLASSIFIER.predict(await asyncio.to_thread(crops_of, photo, boxes))
    entries = [box | {"classes": classes} for box, classes in zip(boxes, answers, strict=True)]
    return web.json_response({"predictions": [entries]})


app = web.Application(client_max_size=64 << 20)
app.router.add_post("/v1/models/m:predict", predict)
web.run_app(app, host="127.0.0.1", port=int(os.environ["PORT"]), access_log=None)
