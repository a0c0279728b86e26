"""What is recorded of each kind of request, and its top score. The predictor is in this process."""

import asyncio
import io
import json
from datetime import UTC, datetime

import numpy as np
import pytest
from PIL import Image

from pixrelay.protocol import jsontext
from pixrelay.protocol.headers import SEEN
from pixrelay.tasks.top_scores import top_score
from pixrelay.tensors import JsonText
from tests.support.calls import rest_request
from tests.support.colours import PRIMARIES
from tests.support.in_process import serving
from tests.support.recordings import lines_in
from tests.support.requests import b64, ok, png
from tests.support.services import ROOT
from tests.support.theatre import pictures

RED, GREEN, BLUE = pictures(PRIMARIES.values())
GREY = png((9, 9, 9))  # each of the three classes scores a third
V1, V2 = "/v1/models/m:predict", "/v2/models/m/infer"
STORED = ROOT / "tests/released/repository"


@pytest.fixture
def recorded(colours, tmp_path):
    """Sends requests, stops the predictor, and returns the replies and the recording's lines."""

    def send(*requests, model=colours, hook=None, **settings):
        if hook:
            (tmp_path / "hook.py").write_text(f"import base64\nclass Preprocess:\n def {hook}")
            settings["preprocess"] = tmp_path / "hook.py"
        settings = {"record": str(tmp_path / "kept"), "record_share": 1, **settings}

        async def scenario():
            async with serving(model, model_name="m", **settings) as (_, http):
                return [await http.post(path, **sent) for path, sent in requests]

        return asyncio.run(scenario()), lines_in(tmp_path / "kept")

    return send


def photos_and_labels(lines):
    return [(line["content"], line["answer"][0]["label"]) for line in lines]


def test_a_line_says_who_answered_what_and_holds_no_header(recorded, tmp_path, caplog):
    headers = {"x-request-id": "../../up", "x-api-key": "key-of-ours", "cookie": "private-cookie"}
    sent = {"files": {"f": ("../../name.gif", GREEN, "image/gif")}, "headers": headers}
    before = datetime.now(UTC)
    [reply], [line] = recorded((f"{V1}?top_k=2", sent), api_key="key-of-ours")
    time, path = datetime.fromisoformat(line.pop("time")), line.pop("path")
    assert before < time < datetime.now(UTC)
    assert path.parent == tmp_path / f"kept/m/{time:%Y-%m-%d}"
    assert path.match(f"{time:%Y%m%dT%H%M%S}.???Z-{'[0-9a-f]' * 16}.png")
    assert line == {
        "format_version": 1,
        "file": path.name,
        "content": GREEN,
        "request_id": "../../up",
        "model": "m",
        "version": "1",
        "digest": reply.headers["x-model-digest"],
        "reason": "share",
        "top_score": 1,
        "answer": ok(reply)["predictions"][0],
    }
    for each in (tmp_path / "kept", *(tmp_path / "kept").rglob("*")):
        assert each.stat().st_mode & 0o077 == 0
        content = b"" if each.is_dir() else each.read_bytes()
        assert b"key-of-ours" not in content and b"private-cookie" not in content
    assert "recording is on" in caplog.text


@pytest.mark.parametrize("hook", [None, "preprocess(self, body, *_): return body"])
def test_every_route_and_body_gives_the_file_that_was_sent(recorded, hook):
    uri = f"data:image/png;base64,{b64(BLUE)}"
    tensor = {"name": "image", "datatype": "BYTES", "shape": [2], "data": [b64(RED), uri]}
    replies, lines = recorded(
        (V1, {"json": {"instances": [{"b64": b64(RED)}, uri]}}),
        (V1, {"files": [("f", RED), ("g", BLUE)]}),
        (V2, {"json": {"inputs": [tensor], "outputs": [{"name": "answers"}], "id": "mine"}}),
        (V2, {"json": {"inputs": [tensor]}}),  # it asks only for tensors
        ("/models/m", {"json": {"inputs": [b64(RED), b64(BLUE)]}}),
        ("/serve/m", {"content": b64(RED)}),
        ("/predictions/m", {"files": {"data": BLUE}, "data": {"note": "n" * 100}}),
        hook=hook,
    )
    assert [reply.status_code for reply in replies] == [200] * 7
    assert photos_and_labels(lines) == [(RED, "red"), (BLUE, "blue")] * 6
    assert {line["top_score"] for line in lines} == {1}
    assert [line.get("v2_id") for line in lines[3:7]] == [None, "mine", "mine", None]
    assert lines[8]["answer"][0]["index"] == 0  # in our own form, whatever the route's


def test_a_bare_body_with_two_photos_gives_each_its_answer(recorded):
    _, lines = recorded(("/serve/m", {"content": rest_request("v1", "m", [RED, BLUE])[1]}))
    assert photos_and_labels(lines) == [(RED, "red"), (BLUE, "blue")]


def test_the_suffix_is_that_of_the_real_format(recorded):
    files = {}
    for suffix, kind in {".jpg": "JPEG", ".webp": "WEBP", ".bmp": "BMP", ".tiff": "TIFF"}.items():
        Image.new("RGB", (8, 8)).save(file := io.BytesIO(), kind)
        files[suffix] = file.getvalue()
    _, lines = recorded((V1, {"files": [("f", ("a.png", each)) for each in files.values()]}))
    assert {line["path"].suffix: line["content"] for line in lines} == files


def test_a_photo_in_a_hooks_own_json_is_recorded_without_the_rest(recorded, tmp_path):
    hook = "preprocess(self, body, *_): return base64.b64decode(body.get('photo', PLAIN))"
    wrapped = json.dumps({"token": "t" * 64, "photo": b64(GREEN)}).replace("/", "\\/")
    replies, lines = recorded(
        ("/serve/m", {"content": wrapped}),
        ("/serve/m", {"json": {"token": "t" * 64}}),
        hook=hook.replace("PLAIN", repr(b64(RED))),
    )
    assert [ok(reply)[0]["label"] for reply in replies] == ["green", "red"]
    assert photos_and_labels(lines) == [(GREEN, "green")]
    assert "tttt" not in str(lines)


def test_tensors_and_failed_requests_are_not_recorded(recorded):
    asked = json.loads(rest_request("v2", "m", [RED])[1])
    replies, lines = recorded(
        (V1, {"json": {"instances": np.zeros((1, 3, 8, 8)).tolist()}}),
        (V1, {"files": [("f", RED), ("g", RED[:40])]}),
        (
            V2,
            {"json": asked | {"outputs": [{"name": "x"}]}},
        ),
    )
    assert ([reply.status_code for reply in replies], lines) == ([200, 400, 400], [])


def test_only_a_caller_who_names_a_recorded_photo_is_left_out(recorded):
    _, [line] = recorded((V1, {"content": RED}))
    name = "/".join(line["path"].parts[-2:])
    guesses = "recorded", "counted", f"{name[:-20]}{'0' * 16}.png", "../pixrelay-recording.json"
    sent = [(GREEN, name), *((BLUE, guess) for guess in guesses)]
    _, lines = recorded(*((V1, {"content": p, "headers": {SEEN: seen}}) for p, seen in sent))
    assert [line["content"] for line in lines] == [RED, *[BLUE] * len(guesses)]


def test_an_embedder_has_no_top_score(recorded):
    inputs = {"input": [f"data:image/png;base64,{b64(RED)}"], "encoding_format": "float"}
    requests = ("/v1/embeddings", {"json": inputs}), (V2, {"content": BLUE})
    (first, second), lines = recorded(*requests, model=STORED / "vectors/1")
    assert [(line["content"], line["top_score"]) for line in lines] == [(RED, None), (BLUE, None)]
    assert lines[0]["answer"] == pytest.approx(ok(first)["data"][0]["embedding"])
    assert lines[1]["answer"] == ok(second)["outputs"][0]["data"]


def test_an_unsure_photo_is_always_recorded_and_its_sure_neighbour_is_not(recorded):
    sent = {"files": [("f", RED), ("g", GREY)]}
    requests = (V1, sent), (f"{V1}?threshold=0.9", sent), (V2, sent)
    _, lines = recorded(*requests, record_share=0, record_below=0.5)
    assert [(line["content"], line["reason"]) for line in lines] == [(GREY, "below")] * 3
    assert [line["top_score"] for line in lines] == pytest.approx([1 / 3] * 3, abs=1e-5)
    assert lines[1]["answer"] == []


def test_a_detector_scores_its_best_box_or_else_0(recorded):
    requests = [(f"{V1}?threshold={each}", {"content": BLUE}) for each in (0.01, 1)]
    (reply, _), lines = recorded(*requests, model=STORED / "boxes/1")
    best = max(box["score"] for box in ok(reply)["predictions"][0])
    assert [line["top_score"] for line in lines] == pytest.approx([best, 0], abs=1e-5)


def test_the_share_is_drawn_for_each_request(recorded):
    _, lines = recorded(*[(V1, {"content": RED})] * 200, record_share=0.25)
    assert 20 <= len(lines) <= 85  # over five standard deviations from 50


BOX = {"label": 'a ,"box": },{"label":', "index": 0, "score": 0.75, "box": {"xmin": 1}}
CLASS = {key: value for key, value in BOX.items() if key != "box"}


@pytest.mark.parametrize(
    ("answer", "task", "expected"),
    [
        ([CLASS, CLASS | {"score": 0.25}], "embedding", 0.75),  # zero-shot
        ([CLASS] + [CLASS | {"score": 0}] * 1000, "classification", 0.75),
        ([BOX | {"classes": [CLASS | {"score": 1}]}], "detection", 0.75),
        ([BOX | {"classes": [CLASS | {"score": 1}], "embedding": [0.1] * 9000}], "detection", 0.75),
        ([], "detection", 0),
        ([], "raw", None),
        ([CLASS | {"score": 41.5}], "classification", None),  # a quantity, or a logit
        ([CLASS | {"score": "high"}], "classification", None),
        ([{"score": float("nan")}], "classification", None),
        ([0.5, 0.25], "embedding", None),
        ({"mask": "", "classes": [CLASS]}, "segmentation", None),
    ],
)
def test_the_top_score_is_the_same_in_json_text(answer, task, expected):
    assert top_score(answer, task) == expected
    assert top_score(JsonText(jsontext.dumps(answer)), task) == expected


def test_a_hooks_classes_may_be_in_any_order():
    assert top_score(JsonText(b' [ {"score": 0.25}, {"score": 0.5}]'), "raw") == 0.5
