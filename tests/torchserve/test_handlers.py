"""Handlers that import no torch, on the predictor and through each hop."""

import json
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

from pixrelay.process.ports import free_ports
from tests.support.requests import b64, ok, png, v2_binary, v2_grpc
from tests.support.services import HOPS, every_front, run, running, transformer_for, wait_until
from tests.torchserve.archives import FUNCTION, by_archiver

pytestmark = pytest.mark.warm_starts
URL = "/predictions/probe"
RED = png("red")


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    folder = tmp_path_factory.mktemp("store")
    probe = {
        "handler.py": Path(__file__).with_name("probe.py").read_text(),
        "helper.py": "NAME = 'first'",
        "note.txt": "beside it",
    }
    (folder / "probe.yaml").write_text("batchSize: 4\ngreeting: hello")
    by_archiver(folder, "probe", "handler.py", probe, f"--config-file={folder}/probe.yaml")
    for name, kind in (("packed", "tgz"), ("loose", "no-archive")):
        files = {"handler.py": FUNCTION, "helper.py": f"NAME = {name!r}"}
        by_archiver(folder, name, "handler:answer", files, f"--archive-format={kind}")
    return folder


@pytest.fixture(scope="module")
def fronts(store):
    models = [f"--model={store / name}" for name in ("probe.mar", "packed.tar.gz", "loose")]
    with (
        running("predictor", *models, "--max-pixels", 10_000) as predictor,
        every_front(predictor) as fronts,
    ):
        yield fronts


@pytest.fixture(params=["predictor", *HOPS])
def front(request, fronts):
    return fronts[request.param]


def as_bytes(data):
    return {"bytes": data.decode("latin-1")}


def typed(content_type):
    return {"headers": {"content-type": content_type}}


FORM = typed("application/x-www-form-urlencoded")


@pytest.mark.parametrize(
    ("sent", "row"),
    [
        ({"content": RED}, {"body": as_bytes(RED)}),
        ({"content": RED, **FORM}, {"body": as_bytes(RED)}),
        ({"content": b""}, {"body": as_bytes(b"")}),
        ({"json": {"a": [1, 2.5]}}, {"body": {"a": [1, 2.5]}}),
        ({"content": b'{"a": 1}'}, {"body": as_bytes(b'{"a": 1}')}),
        ({"content": b'{"a": 1}', **FORM}, {"body": {"a": 1}}),
        ({"content": b"{oops", **typed("application/json")}, {"body": as_bytes(b"{oops")}),
        ({"content": "é".encode(), **typed("text/plain; charset=utf-8")}, {"body": "é"}),
        ({"data": {"a": "1 2", "b": ""}}, {"a": as_bytes(b"1 2"), "b": as_bytes(b"")}),
        (
            {"files": {"Data": RED, "m": ("m", "[1]", "application/json")}, "data": {"k": "v"}},
            {"Data": as_bytes(RED), "m": [1], "k": as_bytes(b"v")},
        ),
        ({"content": b"x", "params": {"q": "&"}}, {"body": as_bytes(b"x"), "q": as_bytes(b"&")}),
    ],
)
def test_a_body_becomes_the_row_that_torchserve_makes(front, sent, row):
    assert ok(front.http.post(URL, **sent))["row"] == row


def test_the_context(front):
    headers = {"X-Tenant": "acme", "x-request-id": "r1", "describe": "True"}
    reply = ok(front.http.put(f"{URL}/2.5", content=b"x", headers=headers))
    assert (reply["tenant"], reply["id"]) == ("acme", "r1")
    assert "describe" not in reply["headers"]
    assert reply["about"] == ["first", "beside it", "probe", "hello"]
    assert reply["guards"] == [True, "1"]
    assert front.http.post(f"{URL}/1.0").status_code == 404
    assert ok(front.http.get("/ping")) == {"status": "Healthy"}


@pytest.mark.parametrize("name", ["packed", "loose"])
def test_a_function_is_initialised_and_keeps_its_own_modules(front, name):
    assert ok(front.http.post(f"/predictions/{name}")) == [name, True]


@pytest.mark.parametrize("code", [201, 404, 412, 503])
def test_status_headers_and_content_type(front, code):
    reply = front.http.post(URL, data={"do": "status", "code": code})
    assert (reply.status_code, reply.content) == (code, b"\xff,\x00")
    assert (reply.headers["x-note"], reply.headers["content-type"]) == ("hi", "text/csv")
    counted = f'model="probe",protocol="torchserve",status="{code}"'
    assert code < 400 or counted in front.http.get("/metrics").text


def test_text_is_not_json(front):
    assert front.http.post(URL, data={"do": "text"}).content == "naïve".encode()


@pytest.mark.parametrize(
    ("form", "status", "message"),
    [
        ({"do": "refuse"}, 418, "not today"),
        ({"do": "crash"}, 500, "KeyError: 'lost'"),
        ({"do": "drop"}, 500, "one result for each request: expected 1, got 0"),
        ({"do": "object"}, 500, "not JSON"),
        ({"do": "status", "code": 99}, 500, "use 200 to 599"),
        ({"do": "status", "code": 200, "note": "a\r\nb: c"}, 500, "HTTP can't carry"),
        ({"data": b64(png("red", (101, 100)))}, 413, "--max-pixels"),
    ],
)
def test_failures(front, form, status, message):
    reply = front.http.post(URL, data=form)
    assert reply.status_code == reply.json()["code"] == status
    assert message in reply.json()["message"]
    assert reply.json()["error"] == reply.json()["message"]


def test_each_v1_instance_is_a_row(front):
    instances = [{"data": b64(RED), "k": 1}, {"image": {"b64": b64(RED)}}, {"x": 1}, [1, 2], "hi"]
    reply = front.http.post("/v1/models/probe:predict", json={"instances": instances})
    red = as_bytes(RED)
    assert [each["row"] for each in ok(reply)["predictions"]] == [
        {"data": red, "body": red, "k": 1},
        {"data": red, "body": red, "image": red},
        {"data": {"x": 1}, "body": {"x": 1}, "x": 1},
        {"data": [1, 2], "body": [1, 2]},
        {"data": "hi", "body": "hi"},
    ]
    refused = front.http.post("/v1/models/probe:predict", json={"instances": [{"do": "refuse"}]})
    assert (refused.status_code, refused.json()) == (400, {"error": "not today"})
    assert front.http.post("/v1/models/probe:predict", json={"instances": []}).status_code == 400


def test_v1_inputs_are_instances(front):
    images = [{"b64": b64(RED)}] * 2
    for inputs in (images, {"image": images}):
        reply = ok(front.http.post("/v1/models/probe:predict", json={"inputs": inputs}))
        assert [each["row"]["data"] for each in reply["predictions"]] == [as_bytes(RED)] * 2


def test_raw_bodies_on_the_other_routes(front):
    (by_v1,) = ok(front.http.post("/v1/models/probe:predict", content=RED))["predictions"]
    assert by_v1["row"]["body"] == as_bytes(RED)
    assert ok(front.http.post("/serve/probe", json={"a": 1}))["row"]["body"] == {"a": 1}


@pytest.mark.parametrize("send", [v2_binary, v2_grpc])
def test_v2_rows_in_and_json_out(front, send):
    def bodies(array):
        return [json.loads(text)["row"]["body"] for text in send(front, "probe", array)]

    assert bodies(np.array([RED, b'{"a": 1}'], object)) == [as_bytes(RED), {"a": 1}]
    numbers = np.arange(18, dtype=np.float32).reshape(9, 2)
    assert bodies(numbers) == numbers.tolist()


def test_requests_share_batches_and_fail_alone(fronts, tmp_path):
    predictor, until = fronts["predictor"], tmp_path / "go"

    def post(form):
        return fronts["grpc-v2"].http.post(URL, data=form, headers={"x-tenant": str(form)})

    forms = [{"n": n} for n in range(4)], [{"do": "refuse"}, {"do": "crash"}, {"n": 4}]
    with ThreadPoolExecutor(8) as threads:
        threads.submit(post, {"do": "wait", "until": until})
        wait_until(until.with_suffix(".started").exists, "the handler to be busy")
        replies = []
        for group in forms:
            replies += [threads.submit(post, form) for form in group]
            queued = f'pixrelay_queue_rows{{model="probe"}} {len(replies)}'
            wait_until(lambda queued=queued: queued in predictor.http.get("/metrics").text, queued)
        until.touch()
    for form, reply in zip(forms[0], replies, strict=False):
        assert (ok(reply.result())["batch"], ok(reply.result())["tenant"]) == (4, str(form))
    assert [reply.result().status_code for reply in replies[4:]] == [418, 500, 200]
    assert 'custom_value_sum{model="probe",name="Rows"}' in predictor.http.get("/metrics").text


def test_the_key_stays_ours_and_nothing_is_left_behind(store, tmp_path):
    args = "--model", store / "probe.mar", "--api-key", "s3cret"
    with running("serve", *args, env={"TMPDIR": tmp_path}) as both:
        sent = {"x-api-key": "s3cret", "authorization": "Basic theirs"}
        seen = ok(both.http.post(URL, headers=sent))["headers"]
        assert seen["authorization"] == "Basic theirs"
        assert "s3cret" not in str(seen)
        assert "s3cret" not in both.http.post(URL, headers={"authorization": "Bearer s3cret"}).text
        assert list(tmp_path.glob("pixrelay-archive-*"))
    assert not list(tmp_path.glob("pixrelay-archive-*"))


def test_a_transformers_hook_comes_before_the_handler(fronts, tmp_path):
    (hook := tmp_path / "hook.py").write_text(
        "class Preprocess:\n    def preprocess(self, body, *_): return [[len(body), 0.5]]"
    )
    with transformer_for(fronts["predictor"], "v1", "--preprocess", hook) as front:
        assert ok(front.http.post(URL, content=b"abc"))["row"]["body"] == [3, 0.5]


def test_other_models_answer_as_on_serve(tiny_fronts):
    http = tiny_fronts["grpc-v2"].http
    answer = ok(http.put("/predictions/tiny", content=RED))
    assert answer == ok(http.post("/serve/tiny", content=RED))
    assert answer[0]["label"] == "red"


def test_chained_transformers_are_refused(fronts):
    with transformer_for(fronts["v2"], "v2") as outer:
        response = outer.http.post(URL, content=RED)
    assert response.status_code == 400
    assert "don't chain transformers" in response.json()["error"]


def test_a_hook_beside_an_archive_stops_the_predictor(store, tmp_path):
    (hook := tmp_path / "hook.py").write_text("class Preprocess: pass")
    http_port, grpc_port = free_ports(2)
    ports = ("--http-port", http_port, "--grpc-port", grpc_port)
    result = run("predictor", "--model", store / "probe.mar", "--preprocess", hook, *ports)
    assert result.returncode == 1
    assert "--preprocess belongs on the transformer" in result.stderr
