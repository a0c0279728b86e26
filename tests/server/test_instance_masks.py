"""What instance masks cost a service, and how they reach each kind of caller."""

import tracemalloc

import numpy as np
import pytest
from huggingface_hub import InferenceClient
from jsonschema import validate

from pixrelay import Client
from pixrelay.errors import DeadlineError, ModelError
from pixrelay.imaging.geometry import place
from pixrelay.imaging.recipe import Recipe
from pixrelay.imaging.run_lengths import Window, encode
from pixrelay.model.facts import BoxDetails
from pixrelay.model.info import ModelInfo
from pixrelay.model.pipelines import Pipeline
from pixrelay.process.threads import Job
from pixrelay.protocol import jsontext
from pixrelay.protocol.request import Reply
from pixrelay.tasks.detection import Detection
from tests.support.requests import b64, ok, png
from tests.support.spatial import instance_mask

INFO = ModelInfo("m", "detection", box_layout="yolov10", box_details=BoxDetails(masks="prototypes"))
PIPELINE = ModelInfo("p", "detection", pipeline=Pipeline(detect="m", then="n"))


def whole_photo_masks(count, size, *, is_ragged):
    random, side = np.random.default_rng(0), np.linspace(-1, 1, 160, dtype=np.float32)
    disc = 0.6 - np.hypot(side, side[:, None])
    prototype = random.standard_normal((160, 160), np.float32) if is_ragged else disc
    table = np.tile(np.float32([0, 0, 640, 640, 0.9, 0, 1]), (1, count, 1))
    outputs = {"table": table, "prototypes": prototype[None, None]}
    return Reply(INFO, outputs, placements={0: place(size, 1, Recipe(mode="pad", size=640))})


@pytest.mark.parametrize(("count", "is_ragged", "most_mib"), [(100, False, 60), (5, True, 150)])
def test_masks_of_36_megapixels_take_no_more_than_is_claimed(count, is_ragged, most_mib):
    task, reply = Detection({}), whole_photo_masks(count, (7200, 5040), is_ragged=is_ragged)
    claimed = task.memory(reply) + task.scratch(reply)
    tracemalloc.start()
    try:
        text = jsontext.dumps(task.answers(reply)[0])
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert text.count(b'"size":[5040,7200]') == count
    assert peak <= claimed <= most_mib << 20


def test_the_masks_end_with_their_caller():
    def leave_and_go_on():
        job.is_abandoned = True
        Detection({}).answers(whole_photo_masks(2, (640, 480), is_ragged=False))

    with pytest.raises(DeadlineError):
        (job := Job(leave_and_go_on))()


def test_a_map_that_is_not_finite_is_an_error():
    reply = whole_photo_masks(1, (640, 480), is_ragged=False)
    reply.outputs["prototypes"][0, 0, 80, 80] = np.nan
    with pytest.raises(ModelError, match="masks are not finite"):
        Detection({}).answers(reply)


@pytest.mark.parametrize("info", [INFO, PIPELINE], ids=["detector", "pipeline"])
def test_two_builds_agree_only_if_their_masks_and_keypoints_do(info):
    def found(shift=0, moved=0, score=0.9):
        points = [
            {"name": str(n), "x": 9 + moved * (n > 1), "y": 9, "score": score} for n in range(4)
        ]
        box = {"xmin": 0, "ymin": 0, "xmax": 40, "ymax": 30}
        mask = encode(Window(np.ones((20, 20), bool), shift), (50, 50))
        return {
            "label": "a",
            "index": 0,
            "score": 0.9,
            "box": box,
            "mask": mask,
            "keypoints": points,
        }

    def agreement(other):
        (measure := Detection.agreement(info)).add([found()], [other])
        assert measure.figure().measure.endswith("with the same mask or keypoints")
        return measure.figure().value

    assert [*map(agreement, (found(), found(shift=1, moved=2)))] == [1, 1]
    bare = {key: value for key, value in found().items() if key != "mask"}
    assert [*map(agreement, (found(shift=5), found(moved=3), found(score=0.1), bare))] == [0] * 4


def test_each_photo_of_a_request_gets_its_own_details_and_the_options(task_front):
    sizes = (300, 200), (90, 400)
    body = {"instances": [{"b64": b64(png("red", size))} for size in sizes]}
    for query, count in (("", 1), ("?threshold=0.2", 2), ("?threshold=0.2&top_k=1", 1)):
        reply = ok(task_front.http.post(f"/v1/models/figures:predict{query}", json=body))
        validate(reply["predictions"], {"type": "array", "items": Detection.schema})
        assert [*map(len, reply["predictions"])] == [count] * 2
    for (first,), size in zip(reply["predictions"], sizes, strict=True):
        rows, columns = np.nonzero(instance_mask(first))
        xmin, ymin, xmax, ymax = first["box"].values()
        assert first["mask"]["size"] == [*size[::-1]]
        middle = (xmin + xmax) / 2, (ymin + ymax) / 2
        assert (columns.mean(), rows.mean()) == pytest.approx(middle, abs=1)
        assert first["keypoints"][0]["x"] == pytest.approx(middle[0], abs=0.02)
    with Client(task_front.grpc_host, "figures", protocol="grpc-v2") as client:
        assert client.predict(png("red", sizes[1]))[0]["mask"] == first["mask"]


def test_hugging_faces_client_gets_masks_or_boxes(task_front):
    client = InferenceClient(model=f"{task_front.url}/models/figures", token="unused")
    photo = png("red", (300, 200))
    ours = ok(task_front.http.post("/serve/figures?threshold=0.2", content=photo))
    found = client.image_segmentation(photo, threshold=0.2, subtask="instance")
    assert [(each.label, each.score) for each in found] == [(e["label"], e["score"]) for e in ours]
    for each, entry in zip(found, ours, strict=True):
        np.testing.assert_array_equal(each.mask, 255 * instance_mask(entry))
    assert [each.mask.size for each in client.image_segmentation(photo)] == [(300, 200)]
    (box,) = client.object_detection(photo)
    assert (box.label, box.box.xmax) == ("person", int(ours[0]["box"]["xmax"]))
