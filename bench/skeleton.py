"""The least that two services can cost on uvicorn and grpcio: `skeleton.py ROLE MODEL PORT`.

It has our preprocessing and our engine, and nothing else: no routes, protobuf, checks, limits,
deadlines, errors, queue or metrics. The body is the photo, and the message is the bare tensor.
"""

import asyncio
import gc
import sys
from concurrent.futures import ThreadPoolExecutor

import grpc
import numpy as np
import uvicorn
import uvloop
from starlette.types import Receive, Scope, Send

from bench.workloads import WORKLOADS
from pixrelay.imaging.preprocess import Preprocessor, normalise
from pixrelay.imaging.recipe import Recipe
from pixrelay.process import malloc
from pixrelay.process.cpus import cpu_count, schedule_as_batch
from pixrelay.protocol import jsontext
from pixrelay.settings import ServerSettings
from pixrelay.tasks.classification import top_classes

RECIPE = Recipe()


async def predictor(workload: str, port: int) -> None:
    from bench.bare import load_by_default

    model = load_by_default(WORKLOADS[workload].model)

    async def infer(message: bytes, _: object) -> bytes:
        batch = np.frombuffer(message, np.float32).reshape(1, *RECIPE.shape)
        [logits] = model.engine.run({model.info.inputs[0].name: batch}, alone=False).values()
        return logits.tobytes()

    methods = {"Infer": grpc.unary_unary_rpc_method_handler(infer)}
    server = grpc.aio.server(handlers=[grpc.method_handlers_generic_handler("Skeleton", methods)])
    server.add_insecure_port(f"127.0.0.1:{port + 1}")
    await server.start()
    gc.freeze()
    await server.wait_for_termination()


async def transformer(workload: str, port: int) -> None:
    preprocessor = Preprocessor(ServerSettings.max_pixels)
    decoders = ThreadPoolExecutor(cpu_count(), "decode")
    channel = grpc.aio.insecure_channel(f"127.0.0.1:{port + 1}")
    infer = channel.unary_unary("/Skeleton/Infer")

    def message_for(photo: bytes) -> bytes:
        return normalise(preprocessor.prepare(photo, RECIPE).pixels, RECIPE).tobytes()

    async def app(scope: Scope, receive: Receive, send: Send) -> None:
        pieces = [await receive()]
        while pieces[-1]["more_body"]:
            pieces.append(await receive())
        photo = b"".join([piece["body"] for piece in pieces])
        reply = await infer(await asyncio.wrap_future(decoders.submit(message_for, photo)))
        logits = np.frombuffer(reply, np.float32)
        body = jsontext.dumps({"predictions": [top_classes(logits, None, 5)]})
        headers = [(b"content-length", b"%d" % len(body))]
        await send({"type": "http.response.start", "status": 200, "headers": headers})
        await send({"type": "http.response.body", "body": body})

    await channel.channel_ready()
    gc.freeze()
    config = uvicorn.Config(app, port=port, lifespan="off", access_log=False, proxy_headers=False)
    await uvicorn.Server(config).serve()


if __name__ == "__main__":
    role, workload, port = sys.argv[1:]
    malloc.keep_tensors()
    schedule_as_batch()
    uvloop.run({"predictor": predictor, "transformer": transformer}[role](workload, int(port)))
