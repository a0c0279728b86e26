"""A `postprocess` that takes `answer` gets the task's, on either service and over every hop."""

import json

import pytest

from pixrelay.errors import StartupError
from pixrelay.serving.hooks import Hooks
from tests.support.requests import b64, ok, png
from tests.support.services import HOPS, every_front, running
from tests.support.tasks import MODELS

HOOK = """
import json
import numpy as np

class Preprocess:
    def preprocess(self, body, state, collect):
        return body if isinstance(body, bytes) else np.zeros((body["rows"], 3, 224, 224))

    def postprocess(self, data, state, collect, *, answer, request):
        # The standard library writes no numpy value, and no JSON that is already text.
        return {"data": data, "json": json.dumps(answer), "sizes": [i.size for i in request.images]}
"""
SECTIONS = {
    "classes": {},
    "boxes": {"recipe": "imagenet", "task": "detection", "labels": ["left", "corner"]},
    "masks": {"task": "segmentation"},
    "vectors": {"task": "embedding", "recipe": {"mean": 0, "std": 1}},
}
QUERIES = {
    "classes": "top_k=2",
    "boxes": "threshold=0.2",
    "masks": "",
    "vectors": "normalize=false",
}
PLACES = [("predictor", "predictor"), *((s, h) for s in ("predictor", "transformer") for h in HOPS)]
PHOTO = png((200, 30, 90), (400, 200))


@pytest.fixture(scope="module")
def fronts(tmp_path_factory):
    """NAME has no hook, and NAME-on-SERVICE has it there."""
    folder = tmp_path_factory.mktemp("answer")
    (folder / "hook.py").write_text(HOOK)
    hook, models, back, front = {"preprocess": "hook.py"}, [], {}, {}
    for name, section in SECTIONS.items():
        own = {name: {}, f"{name}-on-predictor": hook, f"{name}-on-transformer": {}}
        models += (f"--model={each}={MODELS[name]}" for each in own)
        back |= {each: section | more for each, more in own.items()}
        front[f"{name}-on-transformer"] = hook
    for file, sections in (("back.yaml", back), ("front.yaml", front)):
        (folder / file).write_text(json.dumps({"models": sections}))
    with (
        running("predictor", *models, "--engine=torch", "--config", folder / "back.yaml") as behind,
        every_front(behind, "--config", folder / "front.yaml") as fronts,
    ):
        yield fronts


@pytest.fixture(params=PLACES, ids="-by-".join)
def post(request, fronts):
    service, hop = request.param
    return lambda path, **sent: fronts[hop].http.post(path.format(f"-on-{service}"), **sent)


def unhooked(fronts, name, query):
    return ok(fronts["predictor"].http.post(f"/serve/{name}?{query}", content=PHOTO))


@pytest.mark.parametrize(("name", "query"), QUERIES.items())
def test_it_is_what_the_caller_would_have_got(fronts, post, name, query):
    told = ok(post(f"/serve/{name}{{}}?{query}", content=PHOTO))
    assert json.loads(told.pop("json")) == unhooked(fronts, name, query)
    assert told == {"data": None, "sizes": [[400, 200]]}


def test_each_instance_has_its_own_and_the_bodys_options_apply(post):
    instances = [{"b64": b64(png(colour))} for colour in ("red", "blue")]
    body = {"instances": instances, "parameters": {"top_k": 1}}
    told = ok(post("/v1/models/classes{}:predict", json=body))["predictions"]
    assert [[c["label"] for c in json.loads(each["json"])] for each in told] == [["red"], ["blue"]]
    assert post("/serve/classes{}?top_k=0", content=PHOTO).status_code == 400


def test_tensors_from_preprocess_get_answers_too(post):
    one, two = (json.loads(ok(post("/serve/boxes{}", json={"rows": n}))["json"]) for n in (1, 2))
    assert [each["box"] for each in one] == [{"xmin": 0, "ymin": 0, "xmax": 112, "ymax": 224}]
    assert two == [one, one]


@pytest.mark.parametrize(
    "methods",
    [
        "def postprocess(self, data, state, collect, answer): ...",
        "def preprocess(self, body, state, collect, *, answer): ...",
        "def process(self, *_): ...\n def postprocess(self, data, state, collect, *, answer): ...",
    ],
)
def test_start_up_says_where_the_parameter_belongs(tmp_path, methods):
    (path := tmp_path / "hook.py").write_text(f"class Preprocess:\n {methods}")
    with pytest.raises(StartupError, match=r"answer goes after a \*"):
        Hooks(path, None)
