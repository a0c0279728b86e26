"""One class gives the same answers on the predictor and on the transformer, over every hop."""

import json
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

from tests.support.requests import b64, ok, png, v1_base64, v1_tensor, v2_binary, v2_grpc, v2_json
from tests.support.services import HOPS, every_front, running, wait_until

pytestmark = pytest.mark.warm_starts
HOOK = Path(__file__).with_name("classes.py")
GREEN, BLUE = png((0, 255, 0)), png((0, 0, 255))
PLACES = [
    ("predictor", "predictor"),
    *((service, hop) for service in ("predictor", "transformer") for hop in HOPS),
]


@pytest.fixture(scope="module")
def services(tiny_folder, tiny_fronts):
    with (
        running("predictor", "--model", tiny_folder, "--preprocess", HOOK) as predictor,
        every_front(predictor) as before_hook,
        every_front(tiny_fronts["predictor"], "--preprocess", HOOK) as with_hook,
    ):
        yield {"predictor": before_hook, "transformer": with_hook}


@pytest.fixture(params=PLACES, ids="-by-".join)
def front(request, services):
    service, hop = request.param
    return services[service][hop]


def serve(front, **sent):
    return front.http.post("/serve/tiny", **sent)


def test_the_body_is_bytes_or_a_dict(front):
    assert ok(serve(front, content=GREEN))["colour"] == 1
    assert ok(serve(front, files={"file": ("a.png", BLUE)}))["colour"] == 2
    asked = {"rgb": [255, 255, 0], "data": [[1, 2]], "text": "é"}
    reply = ok(serve(front, json=asked))
    assert (reply["colour"], reply["asked"]) == (3, asked)


def test_serve_leaves_base64_to_the_class(front):
    assert ok(serve(front, content=b64(GREEN)))["asked"] == {"opening": b"iVBO".hex()}


def test_each_v1_instance_goes_through_the_hooks(front):
    assert [each["colour"] for each in v1_base64(front, "tiny", [GREEN, BLUE])] == [1, 2]
    instances = [{"data": b64(BLUE)}, {"rgb": [255, 0, 0]}, "ab" * 32]
    reply = ok(front.http.post("/v1/models/tiny:predict", json={"instances": instances}))
    assert [each["colour"] for each in reply["predictions"]] == [2, 0, 6]
    assert reply["predictions"][2]["asked"] == {"opening": b"abab".hex()}  # a hash is no file


@pytest.mark.parametrize("send", [v2_json, v2_binary, v2_grpc])
def test_v2_answers_with_the_models_tensors(front, send):
    assert send(front, "tiny", np.array([GREEN, BLUE], object)).argmax(1).tolist() == [1, 2]


def test_the_output_answers_is_what_postprocess_gives(front):
    tensor = {"name": "x", "datatype": "BYTES", "shape": [1], "data": [b64(BLUE)]}
    body = {"inputs": [tensor], "outputs": [{"name": "answers"}]}
    (output,) = ok(front.http.post("/v2/models/tiny/infer", json=body))["outputs"]
    assert list(map(json.loads, output["data"])) == v1_base64(front, "tiny", [BLUE])


def test_ready_tensors_pass_the_hooks_by(front):
    assert v1_tensor(front, "tiny", np.full((1, 3, 224, 224), 2)).argmax() == 7


@pytest.mark.parametrize(
    ("asked", "on_serve", "on_v1", "message"),
    [
        ({"fail": "preprocess"}, 422, 400, "preprocess raised ValueError: no good"),
        ({"fail": "exit"}, 422, 400, "preprocess raised RuntimeError: SystemExit(3)"),
        ({"fail": "postprocess"}, 422, 500, "postprocess raised KeyError: 'lost'"),
        ({"fail": "json"}, 422, 500, "the hook's result is not JSON"),
        ({"give": None}, 400, 400, "the result of preprocess: expected an array, got None"),
        ({"give": [[1]]}, 400, 400, "input 'input-0': expected FP32 [-1, 3, 224, 224], got FP32"),
    ],
)
def test_failures(front, asked, on_serve, on_v1, message):
    reply = serve(front, json=asked)
    assert reply.status_code == on_serve
    assert reply.json()["detail"].startswith(message)
    reply = front.http.post("/v1/models/tiny:predict", json={"instances": [{}, asked]})
    assert reply.status_code == on_v1
    assert reply.json()["error"].startswith(f"instances[1]: {message}")


def test_an_errors_kind_and_instance_cross_the_hop_in_headers(front):
    instances = [{}, {"fail": "preprocess"}]
    headers = front.http.post("/v1/models/tiny:predict", json={"instances": instances}).headers
    assert headers["x-pixrelay-error"] == "hook-input"
    assert headers["x-pixrelay-error-instance"] == "1"


def test_versions(front):
    paths = ["tiny/", "tiny/1", "tiny?version=1", "tiny/2", "tiny?version=2", "other"]
    replies = [front.http.post(f"/serve/{path}", json={}) for path in paths]
    assert [reply.status_code for reply in replies] == [200] * 3 + [404] * 3
    assert "has no version '2'" in replies[3].json()["detail"]


def test_statistics_become_metrics(services):
    front = services["transformer"]["v2"]
    ok(serve(front, json={"rgb": [255, 0, 255]}))
    text = front.http.get("/metrics").text
    assert 'pixrelay_custom_enum_total{model="tiny",name="colour",value="#5"} 1.0' in text
    assert 'pixrelay_custom_value_sum{model="tiny",name="spread"}' in text


def test_a_blocked_hook_holds_up_nobody(services, tmp_path):
    front, until = services["predictor"]["predictor"], tmp_path / "go"
    with ThreadPoolExecutor() as threads:
        blocked = threads.submit(serve, front, json={"until": str(until)})
        try:
            wait_until(until.with_suffix(".started").exists, "the hook to block")
            assert front.status("/v2/health/ready") == 200
            assert ok(serve(front, content=GREEN))["colour"] == 1
            assert not blocked.done()
        finally:
            until.touch()
    assert ok(blocked.result())["model"] == "loaded tiny"


def test_under_serve_load_gets_the_model_and_a_stuck_hook_does_not_keep_it_up(
    tiny_folder, tmp_path
):
    args = "--model", f"tiny={tiny_folder}", "--preprocess", HOOK, "--request-timeout", 3
    with running("serve", *args) as both:
        assert ok(serve(both, json={}))["model"] == "loaded tiny"
        assert serve(both, json={"until": str(tmp_path / "never")}).status_code == 504
        assert both.stop() == 0
        assert "unloaded" in both.log
