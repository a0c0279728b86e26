"""The example's DETR on both services and every hop, in the client and in the CLI."""

import json

import numpy as np
import pytest
import torch
import transformers
from PIL import Image

import pixrelay
from tests.support.requests import b64, ok
from tests.support.services import HOPS, every_front, run, running
from tests.support.spatial import assert_same_boxes, photos

MODEL = "facebook/detr-resnet-50"
V1 = "/v1/models/detr-resnet-50:predict"
SIZE = {"shortest_edge": 320, "longest_edge": 480}  # a sixth of the work of its own


@pytest.fixture(scope="module")
def fronts(tmp_path_factory):
    (config := tmp_path_factory.mktemp("detr") / "c.yaml").write_text("recipe: {size: [320, 480]}")
    with (
        running("predictor", "--model", MODEL, "--config", config) as back,
        every_front(back) as each,
    ):
        yield each


@pytest.fixture(scope="module")
def expected():
    """Each file, with transformers' boxes above 0.9 and its size."""
    processor = transformers.DetrImageProcessor.from_pretrained(MODEL, size=SIZE)
    model = transformers.DetrForObjectDetection.from_pretrained(MODEL)

    @torch.no_grad()
    def detect(picture):
        outputs = model(**processor(picture, return_tensors="pt"))
        return processor.post_process_object_detection(outputs, 0.9, [picture.size[::-1]])[0]

    return [
        (file, detect(picture), picture.size) for file, picture in photos((500, 375), (700, 400))
    ]


def assert_right(answers, expected):
    for entries, (_, theirs, size) in zip(answers, expected, strict=True):
        assert_same_boxes(entries, theirs, size, pixels=2, least=1)
    assert "cup" in [entry["label"] for entry in answers[0]]


@pytest.mark.large
@pytest.mark.parametrize("name", ["predictor", *HOPS])
def test_the_boxes_are_the_librarys(fronts, expected, name):
    http = fronts[name].http
    body = {"instances": [{"b64": b64(file)} for file, *_ in expected]}
    assert_right(
        ok(http.post(V1, json=body | {"parameters": {"threshold": 0.9}}))["predictions"], expected
    )
    metadata = ok(http.get("/v2/models/detr-resnet-50"))
    assert metadata["platform"] == "openvino"
    assert [output["name"] for output in metadata["outputs"]] == ["logits", "pred_boxes"]
    for option in ("threshold=1.5", "threshold=nan", "threshold=", "top_k=0"):
        refused = http.post(f"{V1}?{option}", content=expected[0][0])
        assert (refused.status_code, "number from" in refused.text) == (400, True)


@pytest.mark.large
def test_v2_gives_tensors_or_answers_or_both(fronts, expected):
    data = [b64(file) for file, *_ in expected]
    body = {"inputs": [{"name": "image", "datatype": "BYTES", "shape": [2], "data": data}]}
    route, http = "/v2/models/detr-resnet-50/infer?threshold=0.9", fronts["grpc-v2"].http
    assert [o["shape"] for o in ok(http.post(route, json=body))["outputs"]] == [
        [2, 100, 92],
        [2, 100, 4],
    ]
    for names in (["answers"], ["answers", "pred_boxes"]):
        outputs = ok(http.post(route, json=body | {"outputs": [{"name": n} for n in names]}))[
            "outputs"
        ]
        assert [output["name"] for output in outputs] == names
        assert_right([*map(json.loads, outputs[0]["data"])], expected)


@pytest.mark.large
@pytest.mark.parametrize("protocol", HOPS)
def test_the_client_leaves_top_k_to_the_task(fronts, expected, protocol):
    url = fronts["v2"].grpc_host if protocol == "grpc-v2" else fronts["v2"].url
    files = [file for file, *_ in expected]
    with pixrelay.Client(url, protocol=protocol) as client:
        assert_right(client.predict(files, threshold=np.float32(0.9)), expected)
        assert len(client.predict(files[0], threshold=0)) == 100
        assert len(client.predict(files[0], threshold=0, top_k=5)) == 5
        with pytest.raises(pixrelay.BadInputError, match="from 0 to 1"):
            client.predict(files[0], threshold=50)


@pytest.mark.large
def test_the_cli_lists_and_draws(fronts, expected, tmp_path):
    for folder, (file, *_) in zip("ab", expected, strict=True):
        (tmp_path / "in" / folder).mkdir(parents=True)
        (tmp_path / "in" / folder / "photo.jpg").write_bytes(file)
    command = "predict", tmp_path / "in", "--url", fronts["grpc-v2"].url
    done = run(*command, "--threshold", 0.9, "--draw", tmp_path / "out")
    assert (done.returncode, "% cup" in done.stdout) == (0, True), done.stderr
    for folder, (_, theirs, size) in zip("ab", expected, strict=True):
        drawn = Image.open(tmp_path / "out" / folder / "photo.jpg.png")
        xmin, _, xmax, ymax = theirs["boxes"][theirs["scores"].argmax()].tolist()
        edge = drawn.crop((xmin + 9, ymax - 4, xmax - 9, min(ymax + 3, size[1])))
        assert drawn.size == size
        assert any(len(np.unique(row, axis=0)) == 1 for row in np.asarray(edge))  # a line
    lines = run(*command, "--threshold", 0, "--format", "jsonl").stdout.splitlines()
    assert [len(json.loads(line)["prediction"]) for line in lines] == [100, 100]
    assert "among the photos" in run(*command, "--draw", tmp_path / "in/drawn").stderr


def test_a_classifier_draws_nothing(tiny_fronts, tmp_path):
    done = run("predict", "examples/coffee.jpg", "--url", tiny_fronts["v2"].url, "--draw", tmp_path)
    assert (done.returncode, "--task detection" in done.stderr) == (1, True)
