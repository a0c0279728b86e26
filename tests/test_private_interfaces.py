"""Each private name of a library that we use. A failure here means that it has moved.

pyproject.toml has a ceiling on each of these packages but torch. Raise it when this file passes.
"""

import asyncio
import importlib
import inspect
import io

import grpc
import numpy as np
import pytest
import torch
import uvicorn
from PIL import Image, PngImagePlugin
from uvicorn.protocols.http.httptools_impl import STATUS_LINE, HttpToolsProtocol
from uvicorn.server import ServerState

from pixrelay.fronts.http import listener
from pixrelay.imaging import formats, pillow
from pixrelay_predictor.analysis import torch_operations
from pixrelay_predictor.pytorch import jit
from tests.support.services import ROOT

OVERRIDDEN = [
    "connection_made",
    "connection_lost",
    "data_received",
    "on_message_begin",
    "on_headers_complete",
    "on_body",
    "on_message_complete",
    "on_response_complete",
    "pause_writing",
    "resume_writing",
    "shutdown",
    "send_400_response",
]


@pytest.mark.parametrize("method", OVERRIDDEN)
def test_uvicorn_has_each_method_that_we_override(method):
    ours, theirs = vars(listener._Connection)[method], vars(HttpToolsProtocol)[method]
    assert list(inspect.signature(ours).parameters) == list(inspect.signature(theirs).parameters)


def test_uvicorn_keeps_a_requests_state_where_we_read_it():
    async def app(scope, receive, send):
        pass

    async def state():
        config = uvicorn.Config(app, log_config=None)
        connection = HttpToolsProtocol(config, ServerState(), {})
        connection.data_received(b"POST / HTTP/1.1\r\ncontent-length: 1\r\n\r\n")
        for task in connection.tasks:
            task.cancel()
        return set(vars(connection)), set(vars(connection.cycle))

    connection, cycle = asyncio.run(state())
    assert {"flow", "parser", "pipeline", "scope", "timeout_keep_alive_task"} <= connection
    assert {"body", "keep_alive", "response_complete", "transport"} <= cycle
    assert STATUS_LINE[413].startswith(b"HTTP/1.1 413 ")


def test_grpc_ends_a_call_in_its_core_without_cancelling_the_task():
    async def outcome():
        async with grpc.aio.insecure_channel("unix-abstract:pixrelay-nobody") as channel:
            call = channel.unary_unary("/a/b")(b"", wait_for_ready=True, timeout=10)
            await asyncio.sleep(0.05)
            others = asyncio.all_tasks() - {asyncio.current_task()}
            assert call._cancel("gone")
            await asyncio.wait(others, timeout=5)
            return await call.code(), [task.cancelling() for task in others]

    assert asyncio.run(outcome()) == (grpc.StatusCode.CANCELLED, [0])


def test_pillow_maps_an_array_as_rgb_without_a_copy():
    pixels = np.zeros((2, 3, 4), np.uint8)
    image = pillow.view(pixels)
    pixels[1, 2] = 7, 8, 9, 0
    assert (image.mode, image.im.size, image.getpixel((2, 1))) == ("RGB", (3, 2), (7, 8, 9))


def test_pillow_reads_a_file_through_load_read(monkeypatch):
    monkeypatch.setattr("PIL.ImageFile.LOAD_TRUNCATED_IMAGES", True)
    Image.effect_noise((64, 64), 50).save(file := io.BytesIO(), "PNG")
    with pytest.raises(EOFError):
        pillow.load(PngImagePlugin.PngImageFile(io.BytesIO(file.getvalue()[:2000])))


def test_pi_heifs_extension_takes_our_arguments():
    source = formats._open_heic((ROOT / "tests/imaging/data/plain.heic").read_bytes())
    assert source.decode(1).size == source.size


@pytest.mark.parametrize(("home", "names"), jit.HOMES.items())
def test_torch_still_has_torchscript(home, names):
    module = importlib.import_module(f"torch.jit.{home}")
    assert [name for name in names if not callable(getattr(module, name, None))] == []


def test_torch_reports_each_operation_with_its_arguments():
    seen = []
    torch_operations.watch(torch.nn.Softmax(1), [torch.ones(1, 2)], seen.append)
    assert [(each.name, each.arguments["dim"]) for each in seen] == [("_softmax", 1)]
