"""What the routes do with options that nothing would read."""

import pytest

from tests.support.requests import b64, ok, png

RED = png("red")
ROUTES = (
    "/v1/models/{}:predict",
    "/v2/models/{}/infer",
    "/serve/{}",
    "/predictions/{}",
    "/models/{}",
)


@pytest.mark.parametrize("route", ROUTES)
def test_an_unknown_option_is_refused_unless_a_hook_could_read_it(task_front, route):
    def post(model, query):
        return task_front.http.post(f"{route.format(model)}?{query}", content=RED)

    refused = post("boxes", "treshold=0.9")
    assert refused.status_code == 400
    assert "unknown option 'treshold'; here, boxes takes threshold, top_k" in refused.text
    assert post("vectors", "top_k=1").status_code == 400
    assert post("boxes", "threshold=0.9").status_code == 200
    assert post("hooked-boxes", "treshold=0.9").status_code == 200


@pytest.mark.parametrize("route", ["/serve/classes", "/predictions/classes"])
def test_a_bare_route_takes_hugging_faces_envelope(task_front, route):
    for parameters, classes in (({}, 5), ({"top_k": 1}, 1)):
        body = {"inputs": b64(RED), "parameters": parameters}
        answer = ok(task_front.http.post(route, json=body))
        assert (answer[0]["label"], len(answer)) == ("red", classes)
