import re

import pytest
from jsonschema import validate
from openapi_spec_validator import validate as validate_document

import pixrelay
from tests.support.requests import ok, png
from tests.support.services import running

KEY = {"x-api-key": "sesame"}
JSON = "application/json"


@pytest.fixture(params=["predictor", "transformer"])
def service(request, zoo):
    return zoo[request.param]


def posts(document):
    return {path: item["post"] for path, item in document["paths"].items() if "post" in item}


def test_every_example_works_and_fits_its_schemas(service):
    document = ok(service.http.get("/openapi.json", headers=KEY))
    sent = {}
    for path, operation in posts(document).items():
        content = operation["requestBody"]["content"]
        reply_schema = operation["responses"]["200"]["content"][JSON]["schema"]
        requests = []
        for name, example in content[JSON].get("examples", {}).items():
            validate(example["value"], content[JSON]["schema"])
            sent.setdefault(operation["tags"][0], set()).add((path.split("/")[1], name))
            requests.append({"json": example["value"]})
        if "multipart/form-data" in content:
            requests += [{"files": {"file": png("red")}}, {"content": png("red")}]
        for request in requests:
            validate(ok(service.http.post(path, headers=KEY, **request)), reply_schema)
    routes = ("v1", "v2", "serve", "predictions")
    images, tensors = ({(route, kind) for route in routes} for kind in ("image", "tensor"))
    images.add(("models", "image"))
    assert sent == {
        "colours": images,
        "rows": images,
        "table": tensors,
        "tokens": tensors,
        "weighed": {("v1", "image"), ("v2", "image")},
        "digits": images | tensors,
    }
    for path in document["paths"].keys() - posts(document).keys():
        is_open = document["paths"][path]["get"].get("security") == []
        assert service.http.get(path, headers=KEY).status_code == 200, path
        assert service.http.get(path).status_code == (200 if is_open else 401), path


def test_the_examples_of_every_task_work_and_fit_their_schemas(task_fronts):
    http, sent = task_fronts["transformer"].http, set()
    for path, operation in posts(ok(http.get("/openapi.json"))).items():
        content = operation["requestBody"]["content"][JSON]
        reply_schema = operation["responses"]["200"]["content"][JSON]["schema"]
        is_dialect = path.startswith(("/models/", "/v1/embeddings"))
        for name, example in content.get("examples", {}).items() if is_dialect else ():
            validate(example["value"], content["schema"])
            validate(ok(http.post(path, json=example["value"])), reply_schema)
            sent.add((path, name))
    assert {(f"/models/{name}", "image") for name in ("boxes", "masks", "vectors")} < sent
    assert {("/v1/embeddings", "towers: text"), ("/models/towers", "text")} < sent


def test_the_document_is_valid_and_shows_contracts(zoo):
    document = ok(zoo["transformer"].http.get("/openapi.json", headers=KEY))
    validate_document(document)
    operation = posts(document)["/serve/table"]
    rows = operation["requestBody"]["content"][JSON]["schema"]["items"]
    assert (rows["minItems"], rows["maxItems"], rows["items"]) == (4, 4, {"type": "number"})
    assert "`FP32 [-1, 4]`" in operation["description"]
    assert "`FP32 [-1, 3]`" in operation["description"]
    assert "<b>" not in operation["description"]


@pytest.mark.parametrize("headers", [{}, {"x-api-key": "wrong"}])
def test_without_the_key_it_names_no_model(service, headers):
    response = service.http.get("/openapi.json", headers=headers)
    document = ok(response)
    assert not re.search(r"colours|(?<!_)tokens|digits", response.text)  # usage has prompt_tokens
    assert "/v1/models/{model}:predict" in document["paths"]
    assert document["security"] == [{"key": []}]


def test_a_client_is_told_to_choose_among_several_models(zoo):
    url = zoo["transformer"].url
    with pytest.raises(pixrelay.BadInputError, match="name one of colours, rows, table"):
        pixrelay.Client(url, api_key="sesame").metadata()
    outputs = pixrelay.Client(url, "tokens", api_key="sesame").infer(
        {"mask": [[True, False, True]], "ids": [[0, 1, 1]]}
    )
    assert (outputs["sum"].shape, outputs["count"].tolist()) == ((1, 3), [2])


def test_while_a_model_loads_it_says_so(tmp_path):
    hook = tmp_path / "slow.py"
    hook.write_text(
        "import pathlib, time\n"
        "class Preprocess:\n"
        "    def load(self, path):\n"
        "        while not pathlib.Path(__file__).with_name('go').exists(): time.sleep(0.05)\n"
        "    def process(self, body, state, collect): return len(body)\n"
    )
    with running("predictor", "--preprocess", hook, wait_for="/docs") as service:
        early = ok(service.http.get("/openapi.json"))
        (tmp_path / "go").touch()
        service.wait_for("/v2/health/ready")
        late = ok(service.http.get("/openapi.json"))
    validate_document(early)
    assert "not ready" in early["info"]["description"]
    assert "/serve/{model}" in early["paths"]
    assert "/serve/{model}" not in late["paths"]
    # Only the hook knows what it reads, so no example is claimed to work.
    assert "examples" not in posts(late)["/serve/slow"]["requestBody"]["content"][JSON]
