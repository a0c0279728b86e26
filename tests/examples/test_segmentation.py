"""The example's segmenter and its hook, on both services and every hop."""

import base64
import io
import runpy

import numpy as np
import pytest
import torch
from PIL import Image
from torchvision.transforms import functional

import pixrelay
from tests.imaging.pictures import encode
from tests.support.calls import metric
from tests.support.requests import b64, ok, png
from tests.support.services import HOPS, every_front, run, running, transformer_for
from tests.support.spatial import assert_same_mask, mask_of, photos

pytestmark = pytest.mark.warm_starts
CODE, CONFIG = "examples/segmentation/model.py", "examples/segmentation/cutout.yaml"
SEGMENTER = runpy.run_path(CODE)["NearestColour"]
V1 = "/v1/models/colours:predict"
AS_PNG = {"accept": "image/png"}


@pytest.fixture(scope="module")
def fronts():
    models = (f"--model={name}={CODE}:NearestColour" for name in ("colours", "cutout"))
    with running("predictor", *models, "--config", CONFIG) as back, every_front(back) as each:
        yield each


@pytest.fixture(params=["predictor", *HOPS])
def front(request, fronts):
    return fronts[request.param]


@pytest.fixture(scope="module")
def expected():
    def mask(picture):
        image = functional.pil_to_tensor(functional.resize(picture, 256)).float()[None]
        size = picture.size[::-1]
        return torch.nn.functional.interpolate(SEGMENTER()(image), size, mode="bilinear")[0].argmax(
            0
        )

    return [(file, mask(picture).numpy()) for file, picture in photos((500, 375), (2000, 1100))]


def test_masks_have_each_photos_size(front, expected):
    body = {"instances": [{"b64": b64(file)} for file, _ in expected]}
    reply = ok(front.http.post(f"{V1}?crops=true", json=body, headers=AS_PNG))
    for entry, (_, theirs) in zip(reply["predictions"], expected, strict=True):
        assert_same_mask(entry, theirs, SEGMENTER.labels)
    assert len(reply["crops"]) == 2


@pytest.mark.parametrize("route", [V1, "/serve/colours", "/predictions/colours"])
def test_one_mask_comes_as_a_png_if_asked(front, expected, route):
    file, theirs = expected[0]
    response = front.http.post(route, content=file, headers=AS_PNG)
    assert response.headers["content-type"] == "image/png"
    assert (np.asarray(Image.open(io.BytesIO(response.content))) == theirs).mean() > 0.98
    as_json = front.http.post(
        route, content=file, headers={"accept": "application/json, image/png"}
    )
    assert b64(response.content) in as_json.text


@pytest.mark.parametrize("protocol", HOPS)
def test_the_client(fronts, expected, protocol):
    url = fronts["v1"].grpc_host if protocol == "grpc-v2" else fronts["v1"].url
    with pixrelay.Client(url, "colours", protocol=protocol) as client:
        assert_same_mask(client.predict(expected[1][0]), expected[1][1], SEGMENTER.labels)
        (scores,) = client.infer({"x": np.zeros((1, 3, 8, 12), np.float32)}).values()
    assert scores.shape == (1, 4, 2, 3)


@pytest.mark.parametrize("hop", HOPS)
def test_the_predictor_makes_the_mask_from_the_transformers_tensor(fronts, expected, hop):
    def stages():
        names = ("preprocess", "postprocess")
        return np.array(
            [
                [
                    metric(fronts[name], "stage_seconds_count", model="colours", stage=s)
                    for s in names
                ]
                for name in (hop, "predictor")
            ]
        )

    before = stages()
    ok(fronts[hop].http.post(V1, content=expected[0][0]))
    assert (stages() - before).tolist() == [[1, 0], [0, 1]]


def test_a_transformers_own_labels_and_recipe(fronts, expected, tmp_path):
    (config := tmp_path / "c.yaml").write_text(
        "labels: [a, b, c, d]\nrecipe: {mode: pad, size: 512}"
    )
    with transformer_for(fronts["predictor"], "grpc-v2", "--config", config) as front:
        entry = ok(front.http.post("/serve/colours", content=expected[0][0]))
    assert {each["label"] for each in entry["classes"]} == set("abcd")
    assert (mask_of(entry) == expected[0][1]).mean() > 0.9


@pytest.mark.parametrize(
    "placement", ["[]", "[[0,9],[1,1],[0,0],[4,4]]", "[[99999,99999],[1,1],[0,0],[4,4]]"]
)
def test_a_forged_placement_is_refused(fronts, placement):
    headers = {"x-pixrelay-answers": "5", "x-pixrelay-placement": placement}
    body = {"instances": np.zeros((1, 3, 4, 4)).tolist()}
    assert fronts["predictor"].http.post(V1, json=body, headers=headers).status_code in (400, 413)


def test_a_mask_counts_against_the_memory_limit(tmp_path):
    model = "--model", f"{CODE}:NearestColour", "--task", "segmentation"
    assert run("optimize", *model, "--output", tmp_path).returncode == 0
    huge = encode(Image.new("L", (12000, 12000)), "JPEG")  # it is decoded at an eighth of that
    with running("predictor", "--model", tmp_path, "--memory-limit", 512 << 20) as back:
        refused = back.http.post("/serve/model", content=huge)
        assert (refused.status_code, "--memory-limit" in refused.text) == (413, True)
        # Each gives its memory back when it is made.
        body = {"instances": [{"b64": b64(png("red", (2000, 1500)))}] * 40}
        assert len(ok(back.http.post("/v1/models/model:predict", json=body))["predictions"]) == 40


def test_the_cli_draws_the_mask(fronts, expected, tmp_path):
    (file := tmp_path / "photo.jpg").write_bytes(expected[1][0])
    done = run(
        "predict", file, "--url", fronts["v2"].url, "--model", "colours", "--draw", tmp_path / "o"
    )
    assert (done.returncode, "% table" in done.stdout) == (0, True), done.stderr
    drawn, theirs = np.asarray(Image.open(tmp_path / "o/photo.jpg.png")), expected[1][1]
    is_green = drawn.argmax(2) == 1  # the tint of class 1
    assert (is_green == (theirs == 1)).mean() > 0.97 > (theirs != 1).mean()


def test_the_hook_of_one_model_answers_with_a_picture(front, expected):
    file, theirs = expected[1]
    response = front.http.post("/serve/cutout?without=1", content=file)
    assert (response.headers["content-type"], response.headers["content-security-policy"]) == (
        "image/png",
        "sandbox",
    )
    alpha = np.asarray(Image.open(io.BytesIO(response.content)))[..., 3]
    assert ((alpha == 0) == (theirs == 1)).mean() > 0.98
    body = {"instances": [{"b64": b64(file)}], "parameters": {"without": 1}}
    (entry,) = ok(front.http.post("/v1/models/cutout:predict", json=body))["predictions"]
    assert (entry["content_type"], base64.b64decode(entry["b64"])) == (
        "image/png",
        response.content,
    )
    assert front.http.post("/serve/cutout?without=x", content=file).status_code == 400
