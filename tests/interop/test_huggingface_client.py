"""Hugging Face's own `InferenceClient`, against both services."""

import numpy as np
import pytest
import torch
from huggingface_hub import InferenceClient
from huggingface_hub.errors import BadRequestError
from PIL import Image

from tests.imaging.pictures import encode, exif
from tests.support.calls import metric
from tests.support.requests import b64, ok, png
from tests.support.tiny import COLOURS, NearestColour

ORANGE = (200, 100, 90)


def client(service, model):
    return InferenceClient(model=f"{service.url}/models/{model}", token="unused")


def refusal(call, *args, **options):
    with pytest.raises(BadRequestError) as raised:
        call(*args, **options)
    return raised.value.response.json()["error"]


@pytest.mark.parametrize("function", [None, "softmax", "sigmoid", "none"])
def test_classes(task_front, function):
    mean, std = torch.tensor([0.485, 0.456, 0.406]), torch.tensor([0.229, 0.224, 0.225])
    logits = NearestColour()(((torch.tensor(ORANGE) / 255 - mean) / std).view(1, 3, 1, 1))[0]
    scores = {"sigmoid": logits.sigmoid(), "none": logits}.get(function, logits.softmax(0))
    top_k = function and 2
    found = client(task_front, "classes").image_classification(
        png(ORANGE), function_to_apply=function, top_k=top_k
    )
    best = scores.topk(top_k or 5)
    assert [each.label for each in found] == [[*COLOURS][i] for i in best.indices]
    assert [each.score for each in found] == pytest.approx(best.values.tolist(), rel=1e-3)


@pytest.mark.parametrize(
    ("model", "labels"),
    [("boxes", ["<b>left</b>", "corner"]), ("hooked-boxes/versions/1", ["LABEL_0", "LABEL_1"])],
)
def test_boxes_are_whole_numbers(task_front, model, labels):
    detect, photo = client(task_front, model).object_detection, png("red", (401, 202))
    assert [each.label for each in detect(photo)] == labels[:1]
    left, corner = detect(photo, threshold=0.2)
    assert (corner.label, corner.score) == (labels[1], pytest.approx(0.3))
    assert dict(left.box) == {"xmin": 0, "ymin": 0, "xmax": 200, "ymax": 202}
    assert (corner.box.xmin, corner.box.ymin, type(corner.box.xmax)) == (300, 151, int)


def test_a_mask_for_each_class_lies_on_the_upright_photo(task_front):
    (picture := Image.new("RGB", (512, 256), (230, 210, 190))).paste((25, 12, 8), (0, 0, 128, 256))
    segment = client(task_front, "masks").image_segmentation
    for options in ({}, {"subtask": "semantic"}):
        found = segment(encode(picture, "PNG", exif=exif(6)), **options)
        assert [(e.label, e.score, e.mask.mode) for e in found[:1]] == [("china", None, "L")]
        masks = {each.label: np.asarray(each.mask) for each in found}
        assert (sum(mask.astype(int) for mask in masks.values()) == np.full((512, 256), 255)).all()
        assert masks["shadow"][:126].all()
        assert masks["china"][130:].all()


def test_vectors_of_images(task_front):
    red, uri = b64(png("red")), f"data:image/png;base64,{b64(png('yellow'))}"
    for model in ("vectors", "hooked-vectors"):
        extract = client(task_front, model).feature_extraction
        assert extract(red, dimensions=3, truncate=False).tolist() == [1, 0, 0]
        assert extract([red, uri], normalize=False) == pytest.approx(np.tril(np.ones((2, 3))))


def test_no_option_is_ignored(task_front):
    photo, text = png("red"), b64(png("red"))
    segment = client(task_front, "masks").image_segmentation
    for name in ("threshold", "mask_threshold", "overlap_mask_area_threshold"):
        assert f"unknown option '{name}'" in refusal(segment, photo, **{name: 0.5})
    assert "takes 'semantic', got 'panoptic'" in refusal(segment, photo, subtask="panoptic")
    extract = client(task_front, "vectors").feature_extraction
    for name, value in {"prompt_name": "a", "dimensions": 2, "encoding_format": "base64"}.items():
        assert name in refusal(extract, text, **{name: value})
    classes = client(task_front, "classes")
    assert "function_to_apply" in refusal(
        classes.image_classification, photo, function_to_apply="x"
    )
    assert "no text tower" in refusal(classes.zero_shot_image_classification, photo, ["a", "b"])
    assert refusal(extract, [text, "a shoe"]).startswith("inputs[1]: vectors takes no texts")


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ({"instances": []}, 'expected a file or {"inputs"'),
        ({"inputs": []}, "inputs: expected a string"),
        ({"inputs": [1, 2]}, "inputs: expected a string"),
        ({"inputs": "AAAA", "parameters": [1]}, "parameters: expected an object"),
        ({"inputs": "http://127.0.0.1/cat.jpg"}, "got a URL, and the server never fetches"),
        ({"inputs": "AAAA"}, "not an image"),
        ({"inputs": [b64(png("red")), "AAAA"]}, "inputs[1]: not an image"),
    ],
)
def test_a_bad_body_is_explained(task_fronts, body, message):
    response = task_fronts["transformer"].http.post("/models/classes", json=body)
    assert (response.status_code, response.json()["error"][: len(message)]) == (400, message)


def test_a_list_a_hooks_file_and_the_metrics(task_front):
    before = metric(task_front, "requests_total", protocol="huggingface")
    body = {"inputs": [b64(png("red")), b64(png("blue"))], "parameters": {"top_k": 3}}
    answers = ok(task_front.http.post("/models/classes?top_k=1", json=body))
    assert [[(*each, each["label"]) for each in answer] for answer in answers] == [
        [("label", "score", "red")],
        [("label", "score", "blue")],
    ]
    cutout = task_front.http.post("/models/cutout?without=1", content=png("red"))
    assert cutout.headers["content-type"] == "image/png"
    assert metric(task_front, "requests_total", protocol="huggingface") == before + 2
