"""What a method with a keyword-only `request` is told, on either service and over every hop."""

import pytest

import pixrelay
from tests.support.requests import b64, ok, png
from tests.support.services import HOPS, every_front, run, running, transformer_for

pytestmark = pytest.mark.warm_starts
HOOK = """
import pixrelay

class Preprocess:
    def preprocess(self, body, state, collect, *, request):
        if request.options.get("refuse"):
            raise pixrelay.BadInputError("refused, as asked")
        state["echo"] = body
        return body if isinstance(body, bytes) else [[[0.0] * 224] * 224] * 3

    async def postprocess(self, data, state, collect, *, request):
        if isinstance(state["echo"], dict):
            return state["echo"]
        if kind := request.options.get("type"):
            return pixrelay.Response(b"a,b", kind)
        (image,) = request.images
        box = image.boxes([[0, 0, *image.tensor_size]])
        return {**vars(request), "images": [image.size, box], "headers": [*request.headers]}
"""
KEY = {"x-api-key": "sesame"}
WIDE = png("red", (512, 256))


@pytest.fixture(scope="module")
def services(tiny_folder, tiny_fronts, tmp_path_factory):
    folder = tmp_path_factory.mktemp("hook")
    (folder / "hook.py").write_text(HOOK)
    (config := folder / "c.yaml").write_text("models: {tiny: {preprocess: hook.py}}")
    models, key = (
        (f"--model={name}={tiny_folder}" for name in ("tiny", "plain")),
        "--api-key=sesame",
    )
    with (
        running("predictor", *models, "--config", config, key) as predictor,
        every_front(predictor, key, "--forward-header", "x-tenant") as fronts,
        transformer_for(tiny_fronts["predictor"], "v2", "--config", config, key) as own,
    ):
        yield fronts | {"transformer": own}


@pytest.fixture(params=["predictor", "transformer", *HOPS])
def http(request, services):
    (client := services[request.param].http).headers.update(KEY)
    return client


def test_it_has_the_model_the_headers_the_options_and_the_photo(http):
    body = {"instances": [{"b64": b64(WIDE)}], "parameters": {"who": "é & co", "n": 2}}
    sent = http.post("/v1/models/tiny:predict?n=3&empty=", json=body, headers={"x-tenant": "a"})
    (told,) = ok(sent)["predictions"]
    headers = told.pop("headers")
    assert ("x-tenant" in headers, "x-api-key" in headers) == (True, False)
    assert told == {
        "model": "tiny",
        "version": "1",
        "options": {"who": "é & co", "n": "3", "empty": ""},
        "images": [[512, 256], [[144, 16, 368, 240]]],
    }


def test_options_reach_preprocess_where_tensors_are_wanted(http):
    image = {"name": "image", "datatype": "BYTES", "shape": [1], "data": [b64(WIDE)]}
    body = {"inputs": [image], "parameters": {"top_k": "none", "large": "x" * 100_000}}
    assert ok(http.post("/v2/models/tiny/infer", json=body))["outputs"][0]["shape"] == [1, 8]
    assert "as asked" in http.post("/v2/models/tiny/infer?refuse=1", json=body).text


@pytest.mark.parametrize("route", ["/serve/tiny", "/predictions/tiny", "/v1/models/tiny:predict"])
def test_a_file(http, route):
    accept = {"accept": "text/csv"} if "v1" in route else {}
    response = http.post(f"{route}?type=text/csv", content=WIDE, headers=accept)
    assert (response.content, response.headers["content-type"]) == (b"a,b", "text/csv")
    forged = http.post(f"{route}?type=text/csv%0D%0Ax-forged:1", content=WIDE)
    assert (forged.status_code in (422, 500), "content_type" in forged.text) == (True, True)


def test_a_callers_json_never_becomes_a_file(http):
    body = {"content_type": "text/html", "b64": b64(b"<script>")}
    assert ok(http.post("/serve/tiny", json=body)) == body


def test_another_model_has_no_hook(services):
    with pixrelay.Client(services["grpc-v2"].url, "plain", api_key="sesame") as client:
        assert client.predict(WIDE)[0]["label"] == "red"


@pytest.mark.parametrize(
    ("code", "message"),
    [(None, "preprocess: there is no file"), ("def process(self, *_): ...", "use --preprocess")],
)
def test_a_hook_that_the_config_cannot_have(tiny_folder, tmp_path, code, message):
    if code:
        (tmp_path / "hook.py").write_text(f"class Preprocess:\n {code}")
    (config := tmp_path / "c.yaml").write_text("preprocess: hook.py")
    done = run("check", "--model", tiny_folder, "--config", config)
    assert (done.returncode, message in done.stderr) == (1, True)


@pytest.mark.parametrize("command", ["check", "serve"])
def test_the_flag_and_the_config_cannot_both_give_hooks(tiny_folder, tmp_path, command):
    (hook := tmp_path / "hook.py").write_text(HOOK)
    (config := tmp_path / "c.yaml").write_text("models: {tiny: {preprocess: hook.py}}")
    ports = "--http-port", 0, "--grpc-port", 0
    done = run(command, "--model", tiny_folder, "--config", config, "--preprocess", hook, *ports)
    assert (done.returncode, "not both" in done.stderr) == (1, True)
