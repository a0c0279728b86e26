"""Old and new pods meet in every rollout. Each pairing must answer as the last release does.

The exception is a model that neither states nor shows its preprocessing: it needs --recipe.
"""

import json
import re
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import pytest
from prometheus_client.parser import text_string_to_metric_families

from pixrelay import Client
from pixrelay.errors import BadInputError
from tests.pipelines.scenes import scene
from tests.support.calls import PROTOCOLS, send
from tests.support.colours import PRIMARIES, write_colours, write_patches
from tests.support.requests import b64, ok, v1_raw
from tests.support.services import HOPS, ROOT, environment, running, transformer_for
from tests.support.theatre import pictures

IMAGES = RED, GREEN, BLUE = pictures(PRIMARIES.values())
MODELS = ("first", "tags", "vectors", "boxes", "masks", "hooked", "archive", "colours")
# Each release's transformer stands before the other's predictor, with each hop and wire type.
WIRES = [*((hop, "FP32") for hop in HOPS), ("grpc-v2", "UINT8")]
PAIRINGS = [f"{release} {hop} {dtype}" for release in ("old", "new") for hop, dtype in WIRES]
OTHER = {"old": "new", "new": "old"}
# A segmenter has no top_k, and an unknown option is now refused.
OPTIONS = {"masks": "crops=false", "boxes": "threshold=0.2&top_k=2", "vectors": "normalize=false"}
CLIENT = """
import json, sys, numpy, pixrelay
urls, files, found = json.loads(sys.argv[1]), sys.argv[2:], []
for protocol, url in urls:
    with pixrelay.Client(url, "colours", protocol=protocol) as client:
        tensors = client.infer({"images": numpy.ones((2, 3, 8, 8), "float32")})
        labels = [top["label"] for top, _ in client.predict(files * 30, top_k=2)]
    with pixrelay.Client(url, "boxes", version=1, protocol=protocol) as client:
        options = {}, {"threshold": 0.2}, {"threshold": 0.2, "top_k": 2}
        boxes = [len(client.predict(files[0], **each)) for each in options]
    with pixrelay.Client(url, "vectors", protocol=protocol) as client:
        vector = client.predict(files[0], normalize=False)
    found.append([tensors["logits"].tolist(), labels, boxes, vector])
print(json.dumps([pixrelay.__file__, found]))
"""


@pytest.fixture(scope="module")
def fronts(predictors, released):
    with ExitStack() as stack:
        started = {}
        for pairing in PAIRINGS:
            release, hop, dtype = pairing.split()
            env, back = released if release == "old" else None, predictors[OTHER[release]]
            started[pairing] = stack.enter_context(
                transformer_for(back, hop, "--wire-dtype", dtype, env=env, wait_for=None)
            )
        for front in started.values():
            front.wait_for("/v2/health/ready")
        yield started | predictors


def answers(front, model):
    """The manual gives each error's status, but not its wording."""
    predict, several = f"/v1/models/{model}:predict", [{"b64": b64(image)} for image in IMAGES]
    version = "2" if model == "colours" else "1"
    versioned = f"models/{model}/versions/{version}"
    requests = [
        (f"/v1/{versioned}:predict", {"json": {"instances": several}}),
        (f"/v1/{versioned}:predict?{OPTIONS.get(model, 'top_k=2')}", {"content": RED}),
        (f"/v1/{versioned}:predict", {"json": {"instances": [[[[1] * 8] * 8] * 3]}}),
        (f"/v2/{versioned}/infer", {"content": GREEN, "headers": {"x-request-id": "same"}}),
        (f"/serve/{model}/{version}", {"content": BLUE}),
        (f"/serve/{model}/{version}", {"json": {"image": b64(BLUE)}}),
        (f"/serve/{model}/{version}", {"json": {"no": "image"}}),
        (f"/serve/{model}/{version}", {"content": b"<html>"}),
        (f"/predictions/{model}/{version}", {"files": {"data": RED}}),
        (predict, {"json": {"instances": [{"b64": b64(RED)}, {"no": "image"}]}}),
        ("/v1/models/absent:predict", {"content": RED}),
    ]
    replies = [front.http.post(path, **sent) for path, sent in requests]
    headers = "x-model-version", "x-model-digest", "x-note"
    return [
        (reply.json(), *map(reply.headers.get, headers)) if reply.is_success else reply.status_code
        for reply in replies
    ]


def test_the_stored_models_open_and_give_their_answers(predictors):
    old, new = predictors["old"], predictors["new"]
    assert ok(old.http.get("/v2"))["version"] != ok(new.http.get("/v2"))["version"]
    found = {model: ok(new.http.post(f"/serve/{model}", content=BLUE)) for model in MODELS}
    assert [found[model][0]["label"] for model in ("first", "colours")] == ["a", "blue"]
    assert [tag["score"] for tag in found["tags"]] == pytest.approx([0.953, 0.269, 0.269], 0.01)
    assert found["vectors"] == pytest.approx([0.192, 0.192, 0.962], 0.01)
    assert [(box["label"], box["box"]["xmin"]) for box in found["boxes"]] == [("blue", 4)]
    assert found["masks"]["classes"] == [{"label": "blue", "index": 2, "share": 1}]
    assert found["hooked"] == {"best": 2, "size": len(BLUE)}


@pytest.mark.parametrize("pairing", ["new", *PAIRINGS])
def test_every_kind_of_model_answers_as_in_the_last_release(fronts, pairing):
    for model in MODELS:
        expected = answers(fronts["old"], model)
        assert sum(isinstance(each, tuple) for each in expected) >= 5, model
        if pairing.startswith("new "):
            # 0.2.0's predictor sends no error code, so /serve can't tell that a hook raised.
            expected = [400 if each == 422 else each for each in expected]
        assert answers(fronts[pairing], model) == expected, model
    # Only a hook or a handler keeps pixels from crossing as UINT8.
    assert {*re.findall(r"(\w+): --wire-dtype", fronts[pairing].log)} <= {"hooked", "archive"}


@pytest.mark.large
def test_the_exception_is_a_model_without_a_recipe_which_needs_the_flag(released):
    model = "--model", f"m={ROOT}/tests/released/repository/colours/1/model.onnx"
    with (
        running("predictor", *model, env=released, wait_for=None) as old,
        running("predictor", *model, "--recipe", "imagenet", wait_for=None) as told,
        running("predictor", *model) as new,
        transformer_for(new, "grpc-v2", env=released) as old_before_new,
    ):
        old.wait_for("/v2/health/ready")
        told.wait_for("/v2/health/ready")
        expected = np.array(send(old, "v1", "m", IMAGES).rows)
        assert send(told, "v1", "m", IMAGES).rows == pytest.approx(expected)
        assert [send(each, "v1", "m", IMAGES).status for each in (new, old_before_new)] == [400] * 2


def test_the_client_refuses_tiles_that_the_last_release_would_ignore(predictors):
    with (
        Client(predictors["old"].url, "boxes") as old,
        Client(predictors["new"].url, "boxes") as new,
    ):
        assert old.predict(BLUE) and new.predict(BLUE, tile=100)
        with pytest.raises(BadInputError, match=r"^tile: .*0\.3\.0 or later"):
            old.predict(BLUE, tile=100)


@pytest.mark.large
def test_the_last_transformer_leaves_pipelines_and_a_configs_tiles_to_the_predictor(
    released, tmp_path
):
    models = write_patches(tmp_path / "patches"), write_colours(tmp_path / "colours")
    (config := tmp_path / "config.yaml").write_text(
        "models: {patches: {tile: 100}, both: {pipeline: {detect: patches, then: colours}}}"
    )
    photo = scene((420, 300), ("red", None, (301, 203, 305, 207)))
    with (
        running("predictor", *(f"--model={each}" for each in models), "--config", config) as new,
        transformer_for(new, "grpc-v2", env=released) as old,
    ):
        for model in "patches", "both":
            (boxes,) = v1_raw(old, model, photo)
            assert ([box["label"] for box in boxes], [boxes]) == (
                ["red"],
                v1_raw(new, model, photo),
            )


@pytest.mark.parametrize("pairing", ["new", *PAIRINGS])
def test_the_traffic_is_split_and_no_answer_mixes_two_versions(fronts, pairing):
    replies = [fronts[pairing].http.post("/serve/colours", content=RED) for _ in range(40)]
    tops = {(r.headers["x-model-version"], ok(r)[0]["label"], ok(r)[0]["index"]) for r in replies}
    assert tops == {("1", "red", 0), ("2", "red", 2)}


@pytest.mark.parametrize("release", OTHER)
def test_either_client_calls_the_other_release(fronts, released, released_tree, release, tmp_path):
    files = [tmp_path / f"{name}.png" for name in PRIMARIES]
    list(map(Path.write_bytes, files, IMAGES))
    urls = [
        (protocol, front.grpc_host if protocol == "grpc-v2" else front.url)
        for front in (fronts[OTHER[release]], fronts[f"{OTHER[release]} grpc-v2 FP32"])
        for protocol in HOPS
    ]
    command = [sys.executable, "-c", CLIENT, json.dumps(urls), *files]
    env = environment(released if release == "old" else None)
    source, found = json.loads(subprocess.check_output(command, env=env))
    assert Path(source).is_relative_to(released_tree) == (release == "old")
    assert found == [[[[1, 1, 1]] * 2, [*PRIMARIES] * 30, [1, 3, 2], [1.25, 0.25, 0.25]]] * 6


def test_every_documented_metric_keeps_its_name_and_labels(fronts, released_tree):
    manual = "".join(page.read_text() for page in released_tree.glob("docs/*.md"))

    def series(release):
        transformer = fronts[f"{release} grpc-v2 FP32"]
        for front in (transformer, fronts[release]):
            for protocol in PROTOCOLS:
                assert send(front, protocol, "tags", IMAGES).status == 200
        text = "".join(front.http.get("/metrics").text for front in (transformer, fronts[release]))
        return {
            (sample.name, family.type, *sorted(sample.labels))
            for family in text_string_to_metric_families(text)
            for sample in family.samples
            if family.name in manual
        }

    old = series("old")
    assert ("pixrelay_requests_total", "counter", "model", "protocol", "status") in old
    assert old - series("new") == set()
