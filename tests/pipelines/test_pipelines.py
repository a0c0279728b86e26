"""A detector and a second model as one model, on either service and over every hop."""

import json

import numpy as np
import pytest
import tritonclient.grpc
from jsonschema import validate
from PIL import Image

from pixrelay import Client
from tests.pipelines.conftest import HOOK
from tests.pipelines.scenes import edges, scene, stored, upright
from tests.support.calls import metric
from tests.support.requests import b64, ok, png, v1_base64, v1_raw
from tests.support.services import run, transformer_for

OBJECTS = ("red", "green", (40, 24, 200, 168)), ("blue", "red", (224, 40, 312, 152))
PHOTO = scene((320, 192), *OBJECTS)


def named(answer):
    return [(box["label"], box["classes"][0]["label"]) for box in answer]


def test_each_box_gets_the_class_of_its_crop(front):
    turned = [scene((320, 192), *OBJECTS, orientation=n) for n in range(1, 9)]
    *answers, nothing = v1_base64(front, "named", [*turned, png("grey")])
    assert nothing == []
    for answer, own in zip(answers, v1_base64(front, "patches", turned), strict=True):
        assert named(answer) == [("red", "green"), ("blue", "red")]
        assert [{k: v for k, v in box.items() if k != "classes"} for box in answer] == own
        for box, (_, _, drawn) in zip(answer, OBJECTS, strict=True):
            assert edges(box) == pytest.approx(drawn, abs=5)


@pytest.mark.parametrize("orientation", [1, 6, 7])
def test_a_crop_has_its_margin_and_is_upright(front, orientation):
    """The margin reaches past the top of the photo, and into the other object."""
    file = scene((320, 192), *OBJECTS, orientation=orientation)
    ((box,),) = v1_raw(front, "reds", file)
    left, top, right, bottom = edges(box)
    across, down = (right - left) / 4, (bottom - top) / 4
    crop = upright(file).crop((max(0, left - across), 0, right + across, min(192, bottom + down)))
    pixels = np.asarray(crop.resize((8, 8), Image.BILINEAR), float).transpose(2, 0, 1)
    vector = pixels.reshape(3, 2, 4, 2, 4).mean((2, 4)).ravel()
    assert box["label"] == "red"
    assert box["embedding"] == pytest.approx(vector / np.linalg.norm(vector), abs=0.002)


def test_options_apply_to_the_boxes_that_are_kept(front):
    assert named(v1_raw(front, "named", PHOTO, "?top_k=1")[0]) == [("red", "green")]
    assert len(v1_raw(front, "named", PHOTO, "?top_k=1")[0][0]["classes"]) == 3
    assert v1_raw(front, "named", PHOTO, "?threshold=0.995") == [[]]
    image = upright(scene((320, 192), ("blue", None, (0, 0, 99, 99))))
    image.paste((230, 0, 0), (160, 96, 320, 192))  # it scores less than the blue one
    ((box,),) = v1_raw(front, "reds", stored(image, 1), "?top_k=1")
    assert box["label"] == "red"
    assert front.http.post("/v1/models/named:predict?treshold=1", content=PHOTO).status_code == 400


def test_every_route_gives_the_same_answer(front):
    (answer,) = v1_raw(front, "named", PHOTO)
    assert ok(front.http.post("/serve/named", content=PHOTO)) == answer
    assert ok(front.http.post("/predictions/named", content=PHOTO)) == answer
    (output,) = ok(front.http.post("/v2/models/named/infer", content=PHOTO))["outputs"]
    assert [*map(json.loads, output["data"])] == [answer]
    image = tritonclient.grpc.InferInput("image", [1], "BYTES")
    with tritonclient.grpc.InferenceServerClient(front.grpc_host) as client:
        reply = client.infer("named", [image.set_data_from_numpy(np.array([PHOTO], object))])
    assert json.loads(reply.as_numpy("answers")[0]) == answer
    with Client(front.url, "named") as client:
        assert client.predict(PHOTO) == answer
        assert client.predict([PHOTO] * 21) == [answer] * 21  # too many crops for one request


def test_the_reply_and_the_metadata_name_the_models(front):
    for model, members in ("named", "patches/1, colours/1"), ("counted", "patches/1, colours/1"):
        reply = front.http.post(f"/v1/models/{model}:predict", content=PHOTO)
        assert reply.headers["x-pipeline-models"] == members
        properties = ok(front.http.get(f"/v2/models/{model}"))["properties"]
        assert reply.headers["x-model-digest"] == properties["digest"]
        assert json.loads(properties["labels"]) == ["red", "green", "blue"]
    assert front.http.get("/v2/models/named/ready").status_code == 200
    assert "named" in ok(front.http.get("/v1/models"))["models"]


def test_a_hook_sees_the_pipelines_answer(front):
    assert v1_base64(front, "counted", [PHOTO, png("grey")]) == [["green", "red"], []]
    body = {"instances": [{"b64": b64(PHOTO)}] * 21}
    reply = front.http.post("/v1/models/counted:predict", json=body)
    assert (reply.status_code, "42 crops" in reply.text) == (413, True)


def test_the_openapi_document_describes_the_answer(front):
    paths = ok(front.http.get("/openapi.json"))["paths"]
    for model, key in ("named", "classes"), ("reds", "embedding"):
        reply = paths[f"/serve/{model}"]["post"]["responses"]["200"]
        schema = reply["content"]["application/json"]["schema"]
        assert key in schema["items"]["properties"]
        validate(ok(front.http.post(f"/serve/{model}", content=PHOTO)), schema)


def test_bad_requests_are_refused_with_their_cause(front):
    def refusal(*instances):
        reply = front.http.post("/v1/models/named:predict", json={"instances": instances})
        return reply.status_code, reply.json()["error"]

    good = {"b64": b64(PHOTO)}
    status, error = refusal(*[good] * 21)
    assert (status, "42 crops" in error, "--max-images" in error) == (413, True, True)
    for bad in b"no image", PHOTO[:-200]:
        status, error = refusal(good, {"b64": b64(bad)})
        assert (status, error[:13]) == (400, "instances[1]:")
    tensor = {"name": "image", "datatype": "FP32", "shape": [1], "data": [0]}
    reply = front.http.post("/v2/models/named/infer", json={"inputs": [tensor]})
    assert (reply.status_code, "only photos" in reply.text) == (400, True)


def test_what_only_its_second_model_could_do_is_refused(front):
    def refusal(path, **body):
        reply = front.http.post(path, json=body)
        assert reply.status_code == 400
        return reply.text

    photos = [{"b64": b64(PHOTO)}]
    for model, query, parameters, cause in [
        ("reds", "", {"normalize": False}, "never reach quarters"),
        ("named", "", {"function_to_apply": "none"}, "never reach colours"),
        ("reds", "", {"candidate_labels": ["a"]}, "reds is a pipeline"),
        ("reds", "?candidate_labels=a", {}, "reds is a pipeline"),
    ]:
        path = f"/v1/models/{model}:predict{query}"
        assert cause in refusal(path, instances=photos, parameters=parameters)
    assert "reds:predict" in refusal("/v1/embeddings", model="reds", input="a")
    image = {"name": "image", "datatype": "BYTES", "shape": [1], "data": [b64(PHOTO)]}
    outputs = [{"name": "embedding"}]
    assert "has ['answers']" in refusal("/v2/models/reds/infer", inputs=[image], outputs=outputs)


def test_a_transformer_can_define_one_and_offer_only_that(pipeline_fronts, tmp_path):
    (config := tmp_path / "config.yaml").write_text(
        "models: {own: {pipeline: {detect: patches, then: colours, classes: blue}}}"
    )
    flags = "--config", config, "--model-name", "own"
    with transformer_for(pipeline_fronts["predictor"], "grpc-v2", *flags) as front:
        assert named(v1_raw(front, "own", PHOTO)[0]) == [("blue", "red")]
        assert front.http.get("/v2/models/own/ready").status_code == 200
        assert front.http.post("/serve/patches", content=PHOTO).status_code == 404


def test_a_transformers_settings_reach_the_right_models(pipeline_fronts, tmp_path):
    """What all models share gives way to a model's own recipe and section."""
    (config := tmp_path / "config.yaml").write_text(
        "tile: 5\nmodels: {own: {pipeline: {detect: patches, then: quarters}}, patches: {tile: 0}}"
    )
    flags = "--config", config, "--model-name=own", "--recipe=imagenet", "--wire-dtype=UINT8"
    with transformer_for(back := pipeline_fronts["predictor"], "grpc-v2", *flags) as front:
        (boxes,), (own,) = v1_raw(front, "own", PHOTO), v1_raw(back, "patches", PHOTO)
    assert [{k: v for k, v in box.items() if k != "embedding"} for box in boxes] == own


def test_a_transformer_drops_no_setting_and_no_hook_of_the_predictor(pipeline_fronts, tmp_path):
    (hook := tmp_path / "hook.py").write_text(HOOK)
    (config := tmp_path / "config.yaml").write_text(
        "models: {own: {pipeline: {detect: hooked-tiles, then: colours}}, "
        "reds: {labels: [a, b, c]}, counted: {tile: 5}}"
    )
    flags = "--config", config, "--preprocess", hook
    with transformer_for(pipeline_fronts["predictor"], "v2", *flags) as front:
        assert ok(front.http.post("/serve/named", content=PHOTO)) == ["green", "red"]
        for model, status, cause in (
            ("own", 503, "hooked-tiles has a hook on the predictor"),
            ("reds", 503, "--config"),
            ("counted", 413, "tiles"),
        ):
            reply = front.http.post(f"/serve/{model}", content=PHOTO)
            assert (reply.status_code, cause in reply.text) == (status, True)


def test_check_shows_a_pipeline_and_a_bad_one_stops_the_start(members, tmp_path):
    config, photo = tmp_path / "config.yaml", tmp_path / "photo.png"
    photo.write_bytes(PHOTO)
    flags = [f"--model={members[name]}" for name in ("patches", "colours")]
    config.write_text("models: {p: {pipeline: {detect: patches, then: colours}}}")
    done = run("check", *flags, "--config", config, photo)
    assert (done.returncode, "pipeline: detect patches, then colours" in done.stdout) == (0, True)
    config.write_text("models: {p: {pipeline: {detect: patches, then: species}}}")
    done = run("check", *flags, "--config", config)
    assert (done.returncode, "then: no model named 'species'" in done.stderr) == (1, True)


@pytest.mark.parametrize("query", ["", "?tile=200"])
def test_a_pipelines_top_score_is_its_best_boxs_and_is_counted_once(pipeline_fronts, query):
    def totals():
        fronts = pipeline_fronts["grpc-v2"], pipeline_fronts["predictor"]
        parts = "version_top_score_count", "version_top_score_sum"
        return np.array([metric(front, part) for front in fronts for part in parts])

    before = totals()
    (boxes,) = v1_raw(pipeline_fronts["grpc-v2"], "named", PHOTO, query)
    assert totals() - before == pytest.approx([1, max(box["score"] for box in boxes), 0, 0])
