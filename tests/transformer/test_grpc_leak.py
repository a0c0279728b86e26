"""grpc.aio never frees an operation whose awaiter is cancelled, so we must cancel none."""

import asyncio
import ctypes
import gc

import grpc
import numpy as np
import pytest

from pixrelay.client.connection import Inference, Target
from pixrelay.client.grpc_connection import GrpcConnection
from pixrelay.errors import LimitError
from pixrelay.fronts.grpc_read_limit import ReadLimit
from pixrelay.process.ports import free_ports
from pixrelay.protocol import grpc_v2
from pixrelay.serving.data_plane import DataPlane
from pixrelay.settings import TransformerSettings
from pixrelay_transformer.registry import create

CALLS = 1000


def allocated():
    """Bytes in use in glibc's heap, where the leak is: the eighth field of `struct mallinfo2`."""

    class Totals(ctypes.Structure):
        _fields_ = [("values", ctypes.c_size_t * 10)]

    (mallinfo2 := ctypes.CDLL(None).mallinfo2).restype = Totals
    return mallinfo2().values[7]


def test_abandoned_calls_end_on_the_server_and_leave_nothing_behind():
    async def scenario():
        events = asyncio.Queue()

        async def never_answer(request, context):
            events.put_nowait("began")
            try:
                await asyncio.Future()
            finally:
                events.put_nowait("ended")

        methods = {"ModelInfer": grpc.unary_unary_rpc_method_handler(never_answer)}
        handler = grpc.method_handlers_generic_handler(grpc_v2.SERVICE.full_name, methods)
        server, (port,) = grpc.aio.server(handlers=[handler]), free_ports(1)
        server.add_insecure_port(f"127.0.0.1:{port}")
        await server.start()
        connection = GrpcConnection(Target("127.0.0.1", port))

        async def abandon(count):
            for _ in range(count):
                sent = connection.infer(Inference("m", {"x": np.zeros(1)}, {}), timeout=600)
                call = asyncio.create_task(sent)
                assert await events.get() == "began"
                call.cancel()
                assert await asyncio.wait_for(events.get(), 30) == "ended"
            await asyncio.sleep(0.2)
            gc.collect()
            return allocated()

        before, after = await abandon(200), await abandon(CALLS)
        await connection.close()
        await server.stop(0)
        return after - before

    assert asyncio.run(scenario()) / CALLS < 200  # a cancelled call leaves about 970 bytes


@pytest.mark.parametrize("ending", [LimitError, asyncio.CancelledError])
def test_a_read_that_is_given_up_is_not_cancelled(ending):
    async def scenario():
        message, has_begun = asyncio.Future(), asyncio.Event()

        async def read():
            has_begun.set()
            return await message

        patience = 0.2 if ending is LimitError else 600
        settings = TransformerSettings(read_timeout=patience, predictor_host="127.0.0.1:1")
        plane = DataPlane("transformer", settings, create(settings))
        reading = asyncio.create_task(ReadLimit(plane).read(read))
        await has_begun.wait()
        if ending is asyncio.CancelledError:
            reading.cancel()
        with pytest.raises(ending):
            await reading
        await asyncio.sleep(0.05)
        return message.cancelled()

    assert not asyncio.run(scenario())
