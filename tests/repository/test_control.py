"""Triton's index, load and unload calls, made by its own client."""

import hashlib

import numpy as np
import pytest
import tritonclient.grpc
import tritonclient.http
from tritonclient.utils import InferenceServerException

from tests.repository.support import IMAGES, add_version, control, index
from tests.support.calls import PROTOCOLS, metric, send
from tests.support.requests import ok
from tests.support.services import HOPS, every_front, run, running, transformer_for, wait_until

pytestmark = pytest.mark.warm_starts


def key():
    """A new dict each time, as tritonclient adds to the headers that it is given."""
    return {"x-api-key": "sesame"}


@pytest.fixture(scope="module")
def fronts(tmp_path_factory):
    root = tmp_path_factory.mktemp("control")
    for version in (1, 2):
        add_version(root / "models", version)
    add_version(root, 1, "outside")
    (add_version(root / "models", 1, "broken") / "model.xml").write_text("")
    flags = "--model-repository", root / "models", "--model-control", "explicit"
    with (
        running("predictor", *flags, "--api-key", "sesame") as predictor,
        every_front(predictor) as fronts,
    ):
        yield fronts


@pytest.fixture(params=["http", "grpc"])
def triton(request, fronts, way):
    api, front = getattr(tritonclient, request.param), fronts[way]
    with api.InferenceServerClient(
        front.host if request.param == "http" else front.grpc_host
    ) as client:
        client.api = api
        yield client
    ok(control(front, "unload", headers=key()))


def states(client):
    if client.api is tritonclient.grpc:
        entries = client.get_model_repository_index(key(), as_json=True)["models"]
    else:
        entries = client.get_model_repository_index(key())
    return [(e["version"], e["state"]) for e in entries if e["name"] == "colours"]


@pytest.mark.parametrize("way", ["predictor", *HOPS])
def test_tritonclient_lists_loads_and_unloads(triton):
    assert triton.is_server_ready()
    assert states(triton) == [("1", "UNAVAILABLE"), ("2", "UNAVAILABLE")]
    assert not triton.is_model_ready("colours", headers=key())

    triton.load_model("colours", key())
    assert states(triton) == [("1", "UNAVAILABLE"), ("2", "READY")]
    assert [triton.is_model_ready("colours", v, key()) for v in ("", "1", "2")] == [
        True,
        False,
        True,
    ]
    tensor = triton.api.InferInput("input-0", [1, 3, 8, 8], "FP32")
    tensor.set_data_from_numpy(np.full((1, 3, 8, 8), 7, np.float32))
    result = triton.infer("colours", [tensor], model_version="2", headers=key())
    assert result.as_numpy("output-0").tolist() == [[7, 7, 7]]

    triton.unload_model("colours", key())
    assert states(triton) == [("1", "UNAVAILABLE"), ("2", "UNAVAILABLE")]
    with pytest.raises(InferenceServerException, match="colours is not loaded"):
        triton.infer("colours", [tensor], headers=key())


@pytest.mark.parametrize("way", ["predictor", "grpc-v2", "v1"])
def test_a_call_needs_the_key_and_names_only_what_is_in_the_repository(triton):
    for call in (triton.load_model, triton.unload_model):
        with pytest.raises(InferenceServerException, match="key"):
            call("colours")
        for name in ("absent", "../outside", "colours/2", "/etc", "s3://127.0.0.1/model", ".."):
            with pytest.raises(InferenceServerException, match=r"no model named|Not Found"):
                call(name, key())
    for sent in ({"config": "{}"}, {"config": "{}", "files": {"file:1/model.pt": b"0"}}):
        with pytest.raises(InferenceServerException, match="only what is in the repository"):
            triton.load_model("colours", key(), **sent)
    with pytest.raises(InferenceServerException, match="broken/1 is damaged"):
        triton.load_model("broken", key())
    assert states(triton) == [("1", "UNAVAILABLE"), ("2", "UNAVAILABLE")]


@pytest.mark.parametrize(
    ("body", "status"),
    [(b"[]", 400), (b"{", 400), (b'{"parameters":1}', 400), (bytes(99_000), 413)],
)
def test_a_bad_body_is_refused(fronts, body, status):
    assert control(fronts["predictor"], "load", content=body, headers=key()).status_code == status


def test_control_is_off_by_default(front):
    for action in ("load", "unload"):
        refusal = control(front, action, "tiny")
        assert refusal.status_code == 400
        assert "--model-control explicit" in refusal.json()["error"]
    assert index(front) == {"tiny/": {"name": "tiny", "state": "READY"}}


@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_every_reply_names_its_version_and_weights(front, tiny_folder, protocol):
    files = (tiny_folder / name for name in ("model.xml", "model.bin"))
    each = "\n".join(hashlib.sha256(file.read_bytes()).hexdigest() for file in files)
    headers = send(front, protocol, "tiny", IMAGES).headers
    assert headers["x-model-version"] == "1"
    assert headers["x-model-digest"] == f"sha256:{hashlib.sha256(each.encode()).hexdigest()}"


def test_serve_starts_empty_and_hands_control_to_its_predictor(tmp_path):
    (models := tmp_path / "models").mkdir()
    with running("serve", "--model-repository", models, "--model-control", "explicit") as both:
        assert index(both) == {}
        add_version(models, 1)
        ok(control(both, "load"))
        wait_until(lambda: both.status("/v1/models/colours") == 200, "the model", 5)
        assert ok(both.http.post("/serve/colours", content=IMAGES[0]))[0]["label"] == "red"

        # Its one page of metrics shows the predictor's faults.
        (add_version(models, 2) / "model.xml").write_text("")
        assert control(both, "load").status_code == 400
        models.rename(tmp_path / "away")
        assert control(both, "load").status_code == 503
        assert metric(both, "repository_faults", model="colours")
        assert metric(both, "store_errors_total") == 1


def test_check_shows_each_version(tmp_path):
    for version in (1, 2):
        add_version(tmp_path, version)
    (tmp_path / "colours/config.pbtxt").write_text("version_policy { all {} }")
    (tmp_path / "colours/config.yaml").write_text("traffic: {1: 1, 2: 3}")
    done = run("check", "--model-repository", tmp_path, "examples/coffee.jpg")
    assert done.returncode == 0, done.stderr
    titles = [line for line in done.stdout.splitlines() if not line.startswith(" ")]
    assert titles == [
        "colours, version 1 (25% of the traffic)",
        "colours, version 2 (75% of the traffic)",
    ]
    assert done.stdout.count("examples/coffee.jpg: red") == 2


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--model-control poll", "needs --model-repository"),
        ("--model-repository {} --model net.pt", "--model can't go with"),
        ("--model-repository {} --labels README.md", "--labels can't go with"),
        ("--model-repository {} --load-model a", "needs --model-control explicit"),
        ("--model-repository {} --max-loaded-models 2", "needs --model-control lazy"),
        ("--model-repository ftp://127.0.0.1/models?hush", "ftp://127.0.0.1/models: expected"),
        ("--model-repository ftp://user:hush@127.0.0.1/models", "ftp://127.0.0.1/models: expected"),
    ],
)
def test_a_start_that_could_serve_nothing_stops_with_the_cause(tmp_path, flags, cause):
    done = run("check", *flags.format(tmp_path).split())
    assert done.returncode == 1
    assert cause in done.stderr.splitlines()[-1]


def test_a_second_repository_is_refused(tmp_path):
    done = run("check", "--model-repository", tmp_path, "--model-repository", tmp_path / "other")
    assert done.returncode == 2
    assert "'--model-repository': it can be given only once" in done.stderr


def test_a_page_of_another_origin_can_neither_load_nor_unload(tmp_path):
    add_version(tmp_path, 1)
    flags = "--model-repository", tmp_path, "--model-control", "explicit", "--load-model", "colours"
    foreign = [
        {"origin": "https://other.example"},
        {"origin": "null"},
        {"origin": "http://127.0.0.1:1"},
        {"origin": "https://other.example", "sec-fetch-site": "same-site"},
    ]
    with running("predictor", *flags) as predictor, transformer_for(predictor, "grpc-v2") as front:
        for service in (predictor, front):
            for headers in foreign:
                for action in ("load", "unload"):
                    assert control(service, action, headers=headers).status_code == 403
            assert predictor.status("/v2/models/colours/ready") == 200
            behind_a_proxy = {"origin": "https://models.example", "sec-fetch-site": "same-origin"}
            for headers in ({}, {"origin": service.url}, behind_a_proxy):
                ok(control(service, "load", headers=headers))
