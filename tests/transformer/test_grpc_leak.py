"""grpc.aio never frees an operation whose awaiter is cancelled, so we must cancel none."""

import asyncio
import gc

import grpc
import numpy as np

from pixrelay.client.connection import Target
from pixrelay.client.grpc_connection import GrpcConnection
from pixrelay.process.ports import free_ports
from pixrelay.protocol import grpc_v2

CALLS = 200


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
                sent = connection.infer("m", "", {"x": np.zeros(1)}, headers={}, timeout=600)
                call = asyncio.create_task(sent)
                assert await events.get() == "began"
                call.cancel()
                assert await asyncio.wait_for(events.get(), 30) == "ended"
            await asyncio.sleep(0.2)
            gc.collect()
            return len(gc.get_objects())

        before, after = await abandon(10), await abandon(CALLS)
        await connection.close()
        await server.stop(0)
        return after - before

    assert asyncio.run(scenario()) < CALLS / 2
