"""The data plane in process: real routes, registry, batcher and engine, and no socket."""

import asyncio
import gc
import json
import threading
import weakref

import pytest

from tests.support.calls import rest_request
from tests.support.colours import PRIMARIES, write_colours
from tests.support.in_process import serving
from tests.support.requests import b64
from tests.support.theatre import pictures

RED, GREEN, BLUE = pictures(PRIMARIES.values())
V1 = "/v1/models/colours:predict"


def post(model, path, settings=None, **sent):
    async def scenario():
        async with serving(model, **settings or {}) as (_, http):
            return await http.post(path, **sent)

    return asyncio.run(scenario())


def hook(folder, method):
    (path := folder / "hook.py").write_text(f"class Preprocess:\n def {method}")
    return {"preprocess": path}


@pytest.mark.parametrize("path", [V1, "/serve/colours", "/predictions/colours"])
@pytest.mark.parametrize(
    "sent",
    [{"content": GREEN}, {"files": {"f": GREEN}}, {"json": {"instances": [{"b64": b64(GREEN)}]}}],
    ids=["raw", "upload", "json"],
)
@pytest.mark.parametrize("method", [None, "unload(self): pass"])
def test_every_route_and_body_gives_one_answer(colours, tmp_path, path, sent, method):
    reply = post(colours, f"{path}?top_k=1", method and hook(tmp_path, method), **sent).json()
    answer = reply["predictions"][0] if path == V1 else reply
    assert answer == [{"label": "green", "index": 1, "score": 1}]


@pytest.mark.parametrize("method", [None, "preprocess(self, body, *_): return body"])
@pytest.mark.parametrize(
    ("protocol", "place"), [("v1", "instances[1]: "), ("v2", "image[1]: "), ("serve", "")]
)
def test_an_error_names_the_image_in_its_callers_terms(colours, tmp_path, method, protocol, place):
    path, body = rest_request(protocol, "colours", [RED, b"<html>"])
    if protocol == "serve":
        path, body = "/serve/colours", b"<html>"
    reply = post(colours, path, method and hook(tmp_path, method), content=body)
    assert reply.status_code == 400
    assert reply.json()["error"].startswith(f"{place}not an image")


@pytest.mark.parametrize(("fingerprint", "status"), [(None, 200), ("of another model", 412)])
def test_our_own_headers_ask_for_answers_as_a_tensor(colours, fingerprint, status):
    async def scenario():
        async with serving(colours) as (plane, http):
            own = (await plane.model_info("colours", "", {})).fingerprint
            headers = {"x-pixrelay-fingerprint": fingerprint or own, "x-pixrelay-answers": "1"}
            path, body = rest_request("v2", "colours", [BLUE])
            return await http.post(path, content=body, headers=headers)

    reply = asyncio.run(scenario())
    assert reply.status_code == status
    assert {"x-request-id", "server-timing"} <= {*reply.headers}
    if status == 200:
        assert json.loads(reply.json()["outputs"][0]["data"][0])[0]["label"] == "blue"


@pytest.mark.parametrize(("path", "status"), [(V1, 500), ("/serve/colours", 422)])
def test_a_postprocess_that_returns_nothing_is_an_error(colours, tmp_path, path, status):
    reply = post(colours, path, hook(tmp_path, "postprocess(self, *_): pass"), content=RED)
    assert reply.status_code == status
    assert "postprocess returned nothing" in reply.json()["error"]


def test_each_image_through_a_hook_keeps_its_crop(colours, tmp_path):
    settings = hook(tmp_path, "preprocess(self, body, *_): return body")
    _, body = rest_request("v1", "colours", [RED, BLUE])
    hooked, plain = (post(colours, f"{V1}?crops=true", s, content=body) for s in (settings, None))
    assert len(set(hooked.json()["crops"])) == 2
    assert hooked.json() == plain.json()


def test_a_replaced_version_serves_its_lease_to_the_end_and_is_then_freed(tmp_path):
    write_colours(tmp_path / "colours/1")
    settings = {"model_repository": str(tmp_path), "model_control": "explicit"}

    async def scenario():
        async with serving(None, **settings) as (plane, http):
            registry = plane.registry
            await registry.control("load", "colours", {})
            write_colours(tmp_path / "colours/2", order=(2, 1, 0))
            with await registry.lease("colours", "", {}) as old:
                engine = weakref.ref(old._runner._engine)
                loading = asyncio.create_task(registry.control("load", "colours", {}))
                while (await plane.model_info("colours", "", {})).version == "1":  # noqa: ASYNC110
                    await asyncio.sleep(0.01)
                (top, *_) = (await http.post("/serve/colours", content=RED)).json()
                assert (top["label"], top["index"]) == ("red", 2)
                assert not (await asyncio.wait([loading], timeout=0.2))[0]
            del old
            await loading
            for thread in threading.enumerate():
                if thread.name == "tune":
                    thread.join()
            gc.collect()
            assert engine() is None

    asyncio.run(scenario())
