"""OpenAI's own client, and the bodies that Infinity's and vLLM's users send."""

import http.client
import json

import numpy as np
import openai
import pytest

from tests.support.calls import metric
from tests.support.requests import b64, ok, png
from tests.support.services import transformer_for

RED, YELLOW = (f"data:image/png;base64,{b64(png(colour))}" for colour in ("red", "yellow"))
VECTORS = np.array([[1, 0, 0], [0.5**0.5, 0.5**0.5, 0]])
URL = "http://127.0.0.1/cat.jpg"


def client(service, prefix="/v1", key="unused"):
    # It speaks plain HTTP, and reading the system's certificates takes longer than a request.
    direct = openai.DefaultHttpxClient(trust_env=False, verify=False)
    url = service.url + prefix
    return openai.OpenAI(base_url=url, api_key=key, max_retries=0, http_client=direct)


def vectors_in(reply):
    assert [each.index for each in reply.data] == [*range(len(reply.data))]
    return np.array([each.embedding for each in reply.data])


def message(*parts):
    return {"messages": [{"role": "user", "content": parts}]}


def image(url):
    return {"type": "image_url", "image_url": {"url": url}}


@pytest.mark.parametrize("model", ["vectors", "hooked-vectors/1"])
def test_images_as_data_uris(task_front, model):
    before = metric(task_front, "requests_total", protocol="openai")
    for prefix, options in (("/v1", {}), ("", {"encoding_format": "float", "dimensions": 3})):
        create = client(task_front, prefix).embeddings.create
        reply = create(model=model, input=[RED, YELLOW], user="me", **options)
        assert vectors_in(reply) == pytest.approx(VECTORS, abs=1e-6)
        assert (reply.object, reply.model, reply.usage.total_tokens) == (
            "list",
            model.strip("/1"),
            0,
        )
    assert metric(task_front, "requests_total", protocol="openai") == before + 2


@pytest.mark.parametrize(
    "body",
    [
        {"input": YELLOW},
        {"input": [b64(png("yellow"))], "modality": "image", "dimensions": 0},
        message(image(YELLOW)) | {"add_special_tokens": False},
        message({"type": "text", "text": ""}, image(YELLOW)) | {"input": []},
    ],
)
def test_infinitys_and_vllms_bodies(task_front, body):
    (only,) = ok(task_front.http.post("/embeddings", json={"model": "vectors", **body}))["data"]
    assert only["embedding"] == pytest.approx(VECTORS[1])


@pytest.mark.parametrize(
    ("fields", "status", "opening"),
    [
        ({"input": [URL], "modality": "image"}, 400, "input[0]: got a URL"),
        (message(image(URL)), 400, "got a URL"),
        (message(image(RED), image(RED)), 400, "messages: expected one image or one text, got 2"),
        (message(image(RED), {"text": "and this"}), 400, "messages: expected one image"),
        (message({"type": "input_audio"}), 400, "messages: expected a text or an image_url"),
        (message(image(RED)) | {"input": RED}, 400, "send either input or messages"),
        ({"input": [RED, "data:image/png;base64,AAAA"]}, 400, "input[1]: not an image"),
        ({"input": "a shoe"}, 400, "vectors takes no texts"),
        ({"input": [1, 2]}, 400, "input: token arrays are not supported"),
        ({"input": [[1, 2], [3]]}, 400, "input: token arrays are not supported"),
        ({"input": []}, 400, "input: expected a string or a list"),
        ({"input": RED, "dimensions": 2}, 400, "dimensions: this model's vectors have 3"),
        ({"input": RED, "dimensions": "2"}, 400, "dimensions: expected a whole number"),
        ({"input": RED, "encoding_format": [1]}, 400, "encoding_format: expected float or base64"),
        ({"input": RED, "modality": "audio"}, 400, "modality: expected text or image"),
        ({"input": RED, "truncate_prompt_tokens": 1}, 400, "'truncate_prompt_tokens' is not"),
        ({"input": RED, "model": "classes"}, 400, "classes gives no embeddings"),
        ({"input": RED, "model": None}, 400, "model: name one of"),
        ({"input": RED, "model": "other"}, 404, "no model named 'other'"),
        ({"input": RED, "model": "../v2/x?y\n"}, 404, "no model named"),
        ({"input": RED, "model": "vectors/7"}, 404, "vectors has no version '7'"),
        ({"input": [RED] * 9}, 413, "9 images in a request; the limit is 8"),
    ],
)
def test_errors_have_openais_form(task_front, fields, status, opening):
    with pytest.raises(openai.APIStatusError) as raised:
        client(task_front).post("/embeddings", cast_to=object, body={"model": "vectors", **fields})
    error = raised.value
    assert (error.status_code, error.body["message"][: len(opening)]) == (status, opening)
    assert error.type == "invalid_request_error"


def test_the_list_of_models(task_front):
    names = ok(task_front.http.get("/v1/models"))["models"]
    for prefix in ("/v1", ""):
        assert [model.id for model in client(task_front, prefix).models.list()] == names != []


def test_the_key_the_bounds_and_the_deadline_come_before_the_body(task_fronts):
    flags = "--api-key=sesame", "--model-name=vectors", "--max-body-bytes=10000"
    with transformer_for(task_fronts["predictor"], "v2", *flags) as front:

        def without_its_body(length, **headers):
            connection = http.client.HTTPConnection(front.host, timeout=60)
            connection.request(
                "POST", "/v1/embeddings", None, {"content-length": length, **headers}
            )
            with connection.getresponse() as response:
                answer = response.status, json.load(response)["error"]["code"]
            connection.close()
            return answer

        key = {"authorization": "Bearer sesame"}
        assert without_its_body(100) == (401, "invalid_api_key")
        assert without_its_body(10001, **key) == (413, "limit")
        assert without_its_body(100, **key, **{"x-request-timeout": 0}) == (504, "deadline")
        with pytest.raises(openai.AuthenticationError):
            client(front, key="wrong").embeddings.create(model="vectors", input=RED)
        only_model = client(front, key="sesame").embeddings.create(model="", input=RED)
        assert vectors_in(only_model).tolist() == [[1, 0, 0]]
