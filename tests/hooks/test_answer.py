"""A `postprocess` that takes `answer` gets the task's, on either service and over every hop."""

import json

import pytest

from pixrelay.errors import StartupError
from pixrelay.serving.hooks import Hooks
from tests.support.requests import b64, ok, png
from tests.support.services import HOPS, ROOT, every_front

pytestmark = pytest.mark.warm_starts
HOOK = ROOT / "tests/support/answer_hook.py"
OTHER_HOOKS = {
    "raw.py": "def postprocess(self, data, state, collect): return 'raw'",
    "early.py": "def preprocess(self, body, state, collect): return body",
}
TILES = "tile=200&overlap=0"
PLACES = [("predictor", "predictor"), *((s, h) for s in ("predictor", "transformer") for h in HOPS)]
PHOTO = png((200, 30, 90), (400, 200))


@pytest.fixture(scope="module")
def fronts(task_fronts, tmp_path_factory):
    """The predictor has the hook on `answered-NAME`, and these transformers have it on NAME."""
    folder = tmp_path_factory.mktemp("answer")
    for file, method in OTHER_HOOKS.items():
        (folder / file).write_text(f"class Preprocess:\n {method}")
    hooks = dict.fromkeys(("classes", "boxes", "named", "masks", "towers"), str(HOOK))
    hooks |= {"crowd": "raw.py", "figures": "early.py", "embedded": "early.py"}
    sections = {name: {"preprocess": file} for name, file in hooks.items()}
    (config := folder / "c.yaml").write_text(json.dumps({"models": sections}))
    with every_front(task_fronts["predictor"], "--config", config) as fronts:
        yield fronts


@pytest.fixture(params=PLACES, ids="-by-".join)
def post(request, fronts):
    service, hop = request.param
    prefix = "answered-" if service == "predictor" else ""
    return lambda path, **sent: fronts[hop].http.post(path.format(prefix), **sent)


def served(front, asked):
    return ok(front.http.post(f"/serve/{asked}", content=PHOTO))


@pytest.mark.parametrize(
    "asked",
    ["classes?top_k=2", "boxes?threshold=0.2", f"boxes?{TILES}", "named", f"named?{TILES}"],
)
def test_it_is_what_the_caller_would_have_got(fronts, post, asked):
    told = ok(post(f"/serve/{{}}{asked}", content=PHOTO))
    assert json.loads(told.pop("json")) == served(fronts["predictor"], asked)
    assert told == {"data": None, "sizes": [[400, 200]]}


@pytest.mark.parametrize("hop", HOPS)
@pytest.mark.parametrize("asked", ["masks", "towers?normalize=false"])
def test_masks_and_vectors_are_plain_values_too(fronts, hop, asked):
    assert json.loads(served(fronts[hop], asked)["json"]) == served(fronts["predictor"], asked)


def test_each_instance_has_its_own_and_the_bodys_options_apply(post):
    instances = [{"b64": b64(png(colour))} for colour in ("red", "blue")]
    body = {"instances": instances, "parameters": {"top_k": 1}}
    told = ok(post("/v1/models/{}classes:predict", json=body))["predictions"]
    assert [[c["label"] for c in json.loads(each["json"])] for each in told] == [["red"], ["blue"]]
    assert post("/serve/{}classes?top_k=0", content=PHOTO).status_code == 400


def test_tensors_from_preprocess_get_answers_but_no_tiles(post):
    one, two = (json.loads(ok(post("/serve/{}boxes", json={"rows": n}))["json"]) for n in (1, 2))
    assert [each["box"] for each in one] == [{"xmin": 0, "ymin": 0, "xmax": 112, "ymax": 224}]
    assert two == [one, one]
    refused = post(f"/serve/{{}}boxes?{TILES}", json={"rows": 1})
    assert (refused.status_code, "take only photos" in refused.text) == (400, True)


@pytest.mark.parametrize("name", ["figures", "embedded"])
def test_preprocess_alone_keeps_tiles_and_pipelines(fronts, name):
    tiled = served(fronts["predictor"], f"{name}?{TILES}")
    assert served(fronts["v2"], f"{name}?{TILES}") == tiled != served(fronts["v2"], name)


def test_tiles_are_refused_where_the_hook_could_only_ignore_them(fronts):
    assert served(fronts["v2"], "crowd?tile=0") == served(fronts["v2"], "crowd?overlap=64") == "raw"
    refused = fronts["v2"].http.post(f"/serve/crowd?{TILES}", content=PHOTO)
    assert (refused.status_code, "reads raw outputs" in refused.text) == (400, True)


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
