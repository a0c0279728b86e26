"""Old and new pods meet in every rollout: each pairing answers as the released pair does."""

import json
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path
from types import SimpleNamespace

import pytest

from tests.repository.support import add_version, control, order_of
from tests.support.balancer import Balancer
from tests.support.calls import PROTOCOLS, send
from tests.support.colours import PRIMARIES
from tests.support.requests import b64, ok
from tests.support.services import HOPS, environment, run, running, transformer_for
from tests.support.theatre import pictures
from tests.torchserve.archives import by_archiver

IMAGES = RED, GREEN, BLUE = pictures(PRIMARIES.values())
UINT8 = "--wire-dtype", "UINT8"
HOOK = """
class Preprocess:
    def preprocess(self, body, state, collect):
        state["size"] = len(body)
        return body["image"] if isinstance(body, dict) else body

    def postprocess(self, data, state, collect):
        return {"best": data.argmax(), **state}
"""
HANDLER = """
def handle(rows, context):
    if rows:
        context.set_response_header(0, "x-note", "hello")
        return [{name: len(value) for name, value in row.items()} for row in rows]
"""
CLIENT = """
import json, sys, numpy, pixrelay
url, protocol, *files = sys.argv[1:]
with pixrelay.Client(url, "colours", protocol=protocol) as client:
    tensors = client.infer({"input-0": numpy.ones((2, 3, 8, 8), "float32")})
    answers = client.predict(files, top_k=2)
print(json.dumps([pixrelay.__version__, answers, tensors["output-0"].tolist()]))
"""
REQUESTS = [
    ("/v1/models/{}:predict?top_k=2", {"json": {"instances": [{"b64": b64(i)} for i in IMAGES]}}),
    ("/v1/models/{}:predict", {"json": {"instances": [[[[1] * 8] * 8] * 3]}}),
    ("/v1/models/{}:predict", {"json": {"instances": [{"b64": b64(RED)}, {"no": "image"}]}}),
    ("/v2/models/{}/infer", {"content": GREEN, "headers": {"x-request-id": "same"}}),
    ("/serve/{}", {"content": BLUE}),
    ("/serve/{}", {"json": {"image": b64(BLUE)}}),
    ("/serve/{}", {"json": {"no": "image"}}),
    ("/serve/{}", {"content": b"<html>"}),
    ("/predictions/{}", {"files": {"data": RED}}),
    ("/v1/models/absent:predict", {"content": RED}),
]


@pytest.fixture(scope="module", params=["plain", "hook", "archive"])
def predictors(request, colours, released, tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    flags = ["--model", colours]
    if request.param == "hook":
        (folder / "hook.py").write_text(HOOK)
        flags += ["--preprocess", folder / "hook.py"]
    elif request.param == "archive":
        by_archiver(folder, "colours", "handler.py", {"handler.py": HANDLER})
        flags = ["--model", folder / "colours.mar"]
    with running("predictor", *flags, env=released) as old, running("predictor", *flags) as new:
        assert ok(old.http.get("/v2"))["version"] != ok(new.http.get("/v2"))["version"]
        yield old, new


def answers(front):
    replies = [front.http.post(path.format("colours"), **sent) for path, sent in REQUESTS]
    return [(reply.status_code, reply.json(), reply.headers.get("x-note")) for reply in replies]


def test_the_predictors_agree_and_share_a_fingerprint(predictors):
    old, new = predictors
    assert answers(new) == answers(old)
    metadata = ok(new.http.get("/v2/models/colours"))
    del metadata["properties"]["digest"], metadata["properties"]["build"]  # these are added
    assert metadata == ok(old.http.get("/v2/models/colours"))


@pytest.mark.parametrize("hop", HOPS)
def test_either_transformer_before_either_predictor(predictors, released, hop):
    with ExitStack() as stack:
        reference, *others = fronts = [
            stack.enter_context(transformer_for(predictor, hop, env=env, wait_for=None))
            for env in (released, None)
            for predictor in predictors
        ]
        for front in fronts:
            front.wait_for("/v2/health/ready")
        expected = answers(reference)
        assert [status for status, *_ in expected].count(200) >= 6
        for front in others:
            assert answers(front) == expected


def test_pixels_never_reach_a_released_predictor(predictors):
    """It would take them for a tensor."""
    old, new = predictors
    with Balancer(new.http_port) as service:
        behind = SimpleNamespace(host=service.host, grpc_host=new.grpc_host)
        with transformer_for(behind, "v2") as plain, transformer_for(behind, "v2", *UINT8) as front:
            expected = answers(plain)
            assert answers(front) == expected
            service.ports[:] = [old.http_port]
            service.cut()
            assert answers(front) == expected


@pytest.mark.parametrize("hop", HOPS)
def test_either_client_calls_the_other_release(colours, released, hop, tmp_path):
    files = [tmp_path / f"{name}.png" for name in PRIMARIES]
    list(map(Path.write_bytes, files, IMAGES))
    versions = set()
    for client, server in ((released, None), (None, released)):
        with running("serve", "--model", colours, env=server) as front:
            url = front.grpc_host if hop == "grpc-v2" else front.url
            command = [sys.executable, "-c", CLIENT, url, hop, *files]
            version, named, rows = json.loads(
                subprocess.check_output(command, env=environment(client))
            )
        versions.add(version)
        assert [top["label"] for top, _ in named] == [*PRIMARIES]
        assert rows == [[1, 1, 1]] * 2
    assert len(versions) == 2


def test_every_metric_keeps_its_name_and_labels(colours, released):
    def series(env):
        with (
            running("predictor", "--model", colours, env=env) as predictor,
            transformer_for(predictor, "grpc-v2", env=env) as front,
        ):
            for protocol in PROTOCOLS:
                assert send(front, protocol, "colours", IMAGES).status == 200
            lines = (front.http.get("/metrics").text + predictor.http.get("/metrics").text).split(
                "\n"
            )
        declared = {line for line in lines if line.startswith("# TYPE")}
        return declared | {line.rpartition(" ")[0] for line in lines if line.startswith("pixrelay")}

    old = series(released)
    assert "# TYPE pixrelay_retries_total counter" in old
    assert old - series(None) == set()


@pytest.mark.parametrize("hop", HOPS)
def test_a_released_transformer_gives_the_new_scores(colours, released, hop):
    with (
        running("predictor", "--model", colours, "--scores", "sigmoid") as predictor,
        transformer_for(predictor, hop, env=released) as old,
        transformer_for(predictor, hop) as new,
    ):
        path, sent = REQUESTS[0]
        direct, *others = (
            ok(f.http.post(path.format("colours"), **sent)) for f in (predictor, old, new)
        )
        assert others == [direct, direct]
        assert sum(entry["score"] for entry in direct["predictions"][0]) > 1
        assert "preprocess" in new.http.post("/serve/colours", content=RED).headers["server-timing"]


@pytest.mark.parametrize("hop", HOPS)
def test_a_released_transformer_gives_embeddings(released, hop):
    model = "--model", "tests/predictor/small_models.py:convnet", "--task", "embedding"
    with (
        running("predictor", *model) as predictor,
        transformer_for(predictor, hop, env=released) as old,
    ):
        direct, relayed = (
            ok(front.http.post("/serve/small_models", content=RED)) for front in (predictor, old)
        )
    assert relayed == direct
    assert sum(value**2 for value in relayed) == pytest.approx(1)


@pytest.mark.parametrize("hop", HOPS)
def test_a_released_transformer_gives_boxes_and_masks(released, hop, tmp_path):
    (config := tmp_path / "c.yaml").write_text(
        "models: {boxes: {box_layout: yolov10, recipe: {size: [192, 256]}}, "
        "masks: {task: segmentation}}"
    )
    boxes = "--model", "boxes=tests/predictor/detectors.py:end_to_end"
    masks = "--model", "masks=examples/segmentation/model.py:NearestColour"
    with (
        running("predictor", *boxes, *masks, "--config", config, "--engine", "torch") as predictor,
        transformer_for(predictor, hop, env=released) as old,
    ):
        for model in ("masks", "boxes"):
            direct, relayed = (
                ok(f.http.post(f"/serve/{model}", content=RED)) for f in (predictor, old)
            )
            assert relayed == direct
    assert len(relayed) > 5


def test_a_released_predictor_refuses_a_folder_that_it_would_misread(released, tmp_path):
    for scores, opens in (("softmax", True), ("sigmoid", False)):
        model = "--model", "tests/support/tiny.py:NearestColour"
        assert run("optimize", *model, "--scores", scores, "--output", tmp_path).returncode == 0
        assert f"scores: {scores}" in run("check", "--model", tmp_path).stdout
        if opens:
            with running("predictor", "--model", tmp_path, env=released) as old:
                assert ok(old.http.post("/serve/tiny", content=RED))[0]["label"] == "red"
        else:
            ports = "--http-port", 0, "--grpc-port", 0
            assert "version 2" in run("predictor", "--model", tmp_path, *ports, env=released).stderr


@pytest.mark.parametrize("hop", HOPS)
def test_a_released_transformer_follows_a_repository(released, tmp_path, hop):
    """It knows of no shares, and so stays with the version that has the largest."""
    add_version(tmp_path, 1)
    flags = "--model-repository", tmp_path, "--model-control", "explicit", "--load-model", "*"

    def version_that_answers():
        tops = [top for top, *_ in send(front, "v1", "colours", IMAGES).rows]
        assert [top["label"] for top in tops] == [*PRIMARIES]
        return next(
            v
            for v in (1, 2, 3)
            if [*map(order_of(v).index, range(3))] == [t["index"] for t in tops]
        )

    with running("predictor", *flags) as back, transformer_for(back, hop, env=released) as front:
        for version in (2, 3):
            assert version_that_answers() == version - 1
            add_version(tmp_path, version)
            ok(control(back, "load"))
        assert version_that_answers() == 3
        (tmp_path / "colours/config.yaml").write_text("traffic: {2: 60, 3: 40}")
        ok(control(back, "load"))
        assert {version_that_answers() for _ in range(20)} == {2}
        assert ok(front.http.post("/v2/models/colours/infer", content=RED))["model_version"] == "2"
        assert front.http.post("/serve/colours/3", content=RED).status_code == 503
