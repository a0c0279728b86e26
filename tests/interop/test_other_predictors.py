"""Our transformer before predictors that are not ours."""

import json
import threading
from contextlib import ExitStack, contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import numpy as np
import pytest
import tritonclient.grpc

from tests.protocol.wire import refusal, triton_infer
from tests.support.requests import ok, png, v1_base64, v1_raw, v1_tensor
from tests.support.services import HOPS, transformer_for

pytestmark = pytest.mark.warm_starts
COLOURS = np.array([(200, 100, 50), (10, 20, 250)])
IMAGES = [png(tuple(colour)) for colour in COLOURS.tolist()]
NORMALISED = (COLOURS / 255 - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]

PICKY = """
labels: [red, green, blue]
scores: softmax
inputs: [{dtype: FP64, shape: [-1, 3, 8, 8]}]
recipe: {channels: BGR, mean: 0, std: 1}
"""


@pytest.fixture(scope="module")
def before_kserve(kserve, tmp_path_factory):
    """For each hop, a transformer with no settings, one with a recipe, and one with overrides."""
    config = tmp_path_factory.mktemp("picky") / "config.yaml"
    config.write_text(PICKY)
    arguments = {"plain": (), "told": ("--input-name", "photo", "--config", config)}
    arguments["imagenet"] = "--recipe", "imagenet"
    with ExitStack() as stack:
        fronts = {
            (kind, hop): stack.enter_context(
                transformer_for(kserve["predictor"], hop, *args, wait_for=None)
            )
            for kind, args in arguments.items()
            for hop in HOPS
        }
        for front in fronts.values():
            front.wait_for("/v2/health/ready")
        yield fronts


@pytest.fixture(params=HOPS)
def plain(request, before_kserve):
    return before_kserve["plain", request.param]


@pytest.fixture(params=HOPS)
def imagenet(request, before_kserve):
    return before_kserve["imagenet", request.param]


def test_imagenets_recipe_is_the_default_where_no_input_is_described(plain):
    np.testing.assert_allclose(v1_base64(plain, "silent", IMAGES), NORMALISED, atol=1e-4)


@pytest.mark.parametrize("model", ["loose", "half", "frames"])
def test_a_described_input_gets_no_photo_without_a_recipe(plain, model):
    reply = plain.http.post(f"/v1/models/{model}:predict", content=IMAGES[0])
    assert "--recipe imagenet" in refusal(reply)


@pytest.mark.parametrize("model", ["silent", "loose"])
def test_imagenets_recipe_can_be_asked_for(imagenet, model):
    np.testing.assert_allclose(v1_base64(imagenet, model, IMAGES), NORMALISED, atol=1e-4)


def test_name_datatype_and_size_come_from_metadata(imagenet):
    images = {"any": np.array(IMAGES, object)}
    colours = triton_infer(tritonclient.grpc, imagenet, "half", images).as_numpy("colour")
    np.testing.assert_allclose(colours, NORMALISED, atol=2e-3)


def test_a_uint8_model_gets_plain_pixels_in_its_layout(imagenet):
    assert v1_base64(imagenet, "frames", IMAGES) == COLOURS.tolist()


@pytest.mark.parametrize("hop", HOPS)
@pytest.mark.parametrize("kind", ["plain", "imagenet"])
def test_a_model_that_reads_files_gets_them(before_kserve, kind, hop):
    assert v1_base64(before_kserve[kind, hop], "files", IMAGES) == COLOURS.tolist()


def test_tensors_pass_through(plain):
    batch = np.full((2, 3, 32, 32), 0.5, np.float32)
    assert v1_tensor(plain, "half", batch).tolist() == [[0.5] * 3] * 2


def test_many_tensors_are_split_to_fit_grpcs_usual_limit(before_kserve):
    batch = np.arange(16, dtype=np.float32).repeat(3 * 224 * 224).reshape(16, 3, 224, 224)
    front = before_kserve["plain", "grpc-v2"]
    colours = triton_infer(tritonclient.grpc, front, "silent", {"input-0": batch}).as_numpy(
        "colour"
    )
    assert colours[:, 0].tolist() == list(range(16))


def test_the_predictors_refusals_keep_their_kind_and_words(plain):
    assert "wanted" in refusal(plain.http.post("/v1/models/picky:predict", content=IMAGES[0]))
    assert "nope" in refusal(plain.http.post("/v1/models/nope:predict", content=IMAGES[0]), 404)


def test_v1_predictions_that_are_not_rows_pass_unchanged(before_kserve):
    answers = v1_base64(before_kserve["imagenet", "v1"], "describer", IMAGES)
    assert answers == [{"label": "cat", "box": [1, 2.5]}] * 2


@pytest.mark.parametrize("hop", HOPS)
def test_input_name_and_config_override(before_kserve, hop):
    answers = v1_base64(before_kserve["told", hop], "picky", IMAGES)
    assert [[entry["index"] for entry in answer] for answer in answers] == [[2, 1, 0], [0, 1, 2]]
    weights = np.exp(COLOURS[0] / 255)
    assert answers[0][0]["label"] == "blue"
    assert answers[0][0]["score"] == pytest.approx(weights[0] / weights.sum(), abs=1e-5)


class JsonOnly(BaseHTTPRequestHandler):
    """A hand-made predictor, with no binary tensors and only the pages that a test gives it."""

    def do_GET(self):
        page = self.server.pages.get(self.path)
        self.answer(404 if page is None else 200, page)

    def do_POST(self):
        try:
            request = json.loads(self.rfile.read(int(self.headers["content-length"])))
        except ValueError:
            self.server.refused += 1
            return self.answer(422, {"error": "not JSON"})
        if self.path == "/v1/models/m:predict":
            batch = np.array([instance["data"] for instance in request["instances"]])
            return self.answer(200, {"predictions": batch.mean((2, 3)).tolist()})
        (tensor,) = request["inputs"]
        colours = np.reshape(tensor["data"], tensor["shape"]).mean((2, 3))
        output = {"name": "y", "datatype": "FP32", "shape": colours.shape, "data": colours.tolist()}
        return self.answer(200, {"outputs": [output]})

    def answer(self, status, document):
        self.send_response(status)
        self.end_headers()
        self.wfile.write(json.dumps(document).encode())

    def log_message(self, *_):
        pass


@contextmanager
def json_only(pages):
    with ThreadingHTTPServer(("127.0.0.1", 0), JsonOnly) as server:
        server.pages, server.refused = pages, 0
        threading.Thread(target=server.serve_forever, args=(0.05,)).start()
        try:
            yield server
        finally:
            server.shutdown()


V2_PROBES = {"/v2/health/ready": {}, "/v2/models/m/ready": {}}
ODD_METADATA = {"/v2/models/m": {"inputs": [{"name": "x", "datatype": "REAL", "shape": [-1]}]}}


@pytest.mark.parametrize(
    ("hop", "pages", "binary_attempts"),
    [
        ("v1", {"/v1/models/m": {}}, 0),
        ("v2", V2_PROBES, 0),
        ("v2", V2_PROBES | ODD_METADATA | {"/v2": {"name": "other", "extensions": []}}, 0),
        ("v2", V2_PROBES | {"/v2": {"name": "kserve"}}, 1),
    ],
    ids=["v1 alone", "no metadata", "odd metadata", "an old KServe"],
)
def test_a_predictor_without_binary_tensors(hop, pages, binary_attempts):
    with json_only(pages) as server:
        host = f"127.0.0.1:{server.server_port}"
        with transformer_for(SimpleNamespace(host=host, grpc_host=host), hop) as front:
            rows = [v1_raw(front, "m", image)[0] for image in IMAGES]
            assert ok(front.http.get("/v2/models/m"))["inputs"] == []
    np.testing.assert_allclose(rows, NORMALISED, atol=1e-4)
    assert server.refused == binary_attempts
