"""Classes that leave stages out, replace the model, or can't load."""

import textwrap

import numpy as np
import pytest

from pixrelay.errors import StartupError
from pixrelay.serving.hooks import Hooks
from tests.support.requests import b64, ok, png, v1_base64, v1_tensor, v2_binary, v2_grpc
from tests.support.services import HOPS, every_front, running, transformer_for

pytestmark = pytest.mark.warm_starts
TINTED = "--model=tinted=tests/protocol/models.py:Tinted"
WITH_GAIN = {"instances": [{"image": {"b64": b64(png("blue"))}, "gain": 5}]}


def written(folder, methods):
    (path := folder / "hook.py").write_text(
        f"class Preprocess:\n{textwrap.indent(textwrap.dedent(methods), '    ')}"
    )
    return path


def test_postprocess_alone_keeps_the_built_in_preprocessing(tiny_fronts, tmp_path):
    hook = written(tmp_path, "def postprocess(self, data, state, collect): return {'y': data}")
    predictor, image = tiny_fronts["predictor"], png((200, 30, 90))
    logits = v2_binary(predictor, "tiny", np.array([image], object))
    with transformer_for(predictor, "grpc-v2", "--preprocess", hook) as front:
        by_serve = ok(front.http.post("/serve/tiny", content=image))
        np.testing.assert_allclose(by_serve["y"], logits, rtol=1e-5)
        assert v1_base64(front, "tiny", [image]) == [by_serve]
        refused = front.http.post("/serve/tiny", content=b"<html>")
        assert (refused.status_code, refused.json()["detail"][:12]) == (400, "not an image")


def test_preprocess_may_make_several_inputs_of_a_file(tmp_path):
    hook = written(tmp_path, "def preprocess(self, body, state, collect): return [body, [2]]")
    with running("predictor", "--engine", "torch", TINTED, "--preprocess", hook) as front:
        reply = ok(front.http.post("/v1/models/tinted:predict", content=png("blue")))
        refused = front.http.post("/v1/models/tinted:predict", json=WITH_GAIN)
    assert reply["predictions"] == [{"colour": [0, 0, 2], "brightest": 2}]
    assert (refused.status_code, "with no other input" in refused.text) == (400, True)


@pytest.mark.large
def test_a_second_input_never_skips_postprocess(tmp_path):
    hook = written(tmp_path, "def postprocess(self, data, state, collect): return 'mine'")
    with running("predictor", "--engine", "torch", TINTED, "--preprocess", hook) as front:
        assert ok(front.http.post("/serve/tinted", json=WITH_GAIN)) == "mine"
        refused = front.http.post("/v1/models/tinted:predict", json=WITH_GAIN)
    assert (refused.status_code, "with no other input" in refused.text) == (400, True)


def test_preprocess_alone_keeps_the_built_in_answer(tiny_fronts, tmp_path):
    hook = written(tmp_path, "def preprocess(self, body, state, collect): return body[5:]")
    with transformer_for(tiny_fronts["predictor"], "v2", "--preprocess", hook) as front:
        answer = ok(front.http.post("/serve/tiny?top_k=1", content=b"junk!" + png("blue")))
    assert [each["label"] for each in answer] == ["blue"]


@pytest.fixture(scope="module")
def scalers(tmp_path_factory):
    folder = tmp_path_factory.mktemp("scaler")
    (folder / "scale.txt").write_text("3")
    hook = written(
        folder,
        """
        async def load(self, local_file_name):
            self.factor = int(open(local_file_name).read())
        def preprocess(self, body, state, collect):
            return body["x"]
        async def process(self, data, state, collect):
            import numpy
            return numpy.array(data, float) * self.factor
        def postprocess(self, data, state, collect):
            return {"y": data}
        """,
    )
    with (
        running("predictor", "--model", folder / "scale.txt", "--preprocess", hook) as predictor,
        every_front(predictor) as fronts,
    ):
        yield fronts


@pytest.mark.parametrize("hop", ["predictor", *HOPS])
def test_process_is_the_model(scalers, hop):
    front = scalers[hop]
    assert ok(front.http.post("/serve/scale", json={"x": [1, 2]})) == {"y": [3, 6]}
    assert front.http.post("/serve/scale", json={"x": "a"}).status_code == 422
    assert v1_tensor(front, "scale", np.array([[1.0, 2.0]])).tolist() == [[3, 6]]
    payloads = np.array([b'{"x": [1]}', b'{"x": [2]}'], object)
    assert v2_grpc(front, "scale", payloads).tolist() == [[3], [6]]


def test_a_predictors_hook_that_raises_behind_a_transformers_hook_is_a_422(tmp_path):
    hook = written(tmp_path, "def preprocess(self, body, state, collect): return [[1.0]]")
    (failing := tmp_path / "failing.py").write_text(
        "class Preprocess:\n def process(self, *_): raise ValueError('no')"
    )
    with (
        running("predictor", "--preprocess", failing) as predictor,
        transformer_for(predictor, "grpc-v2", "--preprocess", hook) as front,
    ):
        assert front.http.post("/serve/failing", json={}).status_code == 422


@pytest.mark.parametrize("hop", ["predictor", *HOPS])
def test_parameters_that_no_task_reads_are_left_to_the_class(scalers, hop):
    http, theirs = scalers[hop].http, {"parameters": {"top_k": "all"}}
    assert ok(http.post("/serve/scale", json={"x": [1], "instances": [], **theirs})) == {"y": [3]}
    reply = http.post("/v1/models/scale:predict", json={"instances": [{"x": [1]}], **theirs})
    assert ok(reply) == {"predictions": [{"y": [3]}]}


@pytest.mark.parametrize(("define", "wait"), [("def", ""), ("async def", "await ")])
def test_send_request_reaches_other_endpoints(scalers, tmp_path, define, wait):
    hook = written(
        tmp_path,
        f"""
        {define} process(self, data, state, collect):
            found = {wait}self.send_request(endpoint="/scale/", version="1", data=data)
            return [found, {wait}self.send_request("absent")]
        def send_request(self, endpoint, version, data):
            pass
        """,
    )
    env = {"CLEARML_DEFAULT_BASE_SERVE_URL": f"{scalers['v2'].url}/serve", "no_proxy": "*"}
    with running("serve", "--preprocess", hook, "--model-name", "pair", env=env) as front:
        assert ok(front.http.post("/serve/pair", json={"x": [1]})) == [{"y": [3]}, None]


@pytest.mark.parametrize(
    ("code", "message"),
    [
        ("\nimport not_installed", r"line 2: ModuleNotFoundError: No module named 'not_installed'"),
        ("def f(:", r"SyntaxError: .*line 1"),
        ("class Other: pass", "has no class named Preprocess"),
        ("class Preprocess:\n def load(self, path):\n  exit(2)", "line 3: SystemExit"),
        ("class Preprocess:\n def __init__(self, x): pass", "missing 1 required"),
        ("class Preprocess:\n def preprocess(self, body): pass", r"must take \(self, value, state"),
    ],
)
def test_start_up_says_why_in_one_line(tmp_path, code, message):
    (path := tmp_path / "hook.py").write_text(code)
    with pytest.raises(StartupError, match=rf"^\S*hook\.py.*{message}.*\Z"):
        Hooks(path, None)


def test_serve_finds_a_process_method_that_is_inherited(tmp_path):
    (tmp_path / "model.txt").write_text("no model that a predictor could load")
    (hook := tmp_path / "hook.py").write_text(
        "class Base:\n def process(self, body, *_): return len(body)\nclass Preprocess(Base): pass"
    )
    with running("serve", "--model", tmp_path / "model.txt", "--preprocess", hook) as front:
        assert ok(front.http.post("/serve/model", content=b"abc")) == 3
