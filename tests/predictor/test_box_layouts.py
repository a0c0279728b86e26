"""Exports that say nothing of their boxes: how each layout is read, and which are refused."""

import io
import warnings

import pytest
import torch
from PIL import Image
from torch.nn.functional import avg_pool2d, interpolate, pad
from torchvision.ops import batched_nms, box_convert
from torchvision.transforms.functional import pil_to_tensor

from pixrelay.errors import ModelError, StartupError
from pixrelay.imaging.geometry import Placement
from pixrelay.model.info import ModelInfo
from pixrelay.protocol.request import Reply
from pixrelay.tasks.detection import Detection
from tests.predictor.small_models import Function, load
from tests.predictor.test_detectors import config
from tests.support.spatial import answer, assert_same_boxes, photos

pytestmark = pytest.mark.warm_starts
WIDTH, HEIGHT = 160, 128
WEIGHTS = torch.randn(8, 3, generator=torch.Generator().manual_seed(3))
LABELS = "labels: [cat, dog, bird]\n"
PLAIN = "recipe: {size: 64, mode: squash, mean: 0, std: 1}\n"


def served(folder, forward, outputs, stated, example=None, inputs=("images",)):
    example = example or (torch.zeros(1, 3, 64, 64),)
    names = {"input_names": [*inputs], "output_names": outputs}
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(Function(forward), example, folder / "net.onnx", dynamo=False, **names)
    return load(folder / "net.onnx", config=config(folder, stated), task="detection")


def red_square():
    """At 200, 50, 300, 150."""
    picture = Image.new("RGB", (400, 200))
    picture.paste("red", (200, 50, 300, 150))
    picture.save(file := io.BytesIO(), "PNG")
    return file.getvalue()


def assert_finds_the_bird(model):
    (entry,) = answer(model, red_square())
    assert (entry["label"], [*entry["box"].values()]) == ("bird", [200, 50, 300, 150])
    assert entry["score"] == pytest.approx(0.9, abs=1e-3)


def yolox_maps(images):
    """One for each stride. They depend on the order of the channels and on the levels."""
    for stride in (8, 16, 32):
        cells = torch.einsum("nchw,fc->nhwf", avg_pool2d(images, stride) / 100 - 1, WEIGHTS)
        boxes = cells[..., :4].tanh() / 2 + torch.tensor([0.5, 0.5, 0, 0])
        yield stride, torch.cat([boxes, (cells[..., 4:] - 16 / stride).sigmoid()], 3)


def yolox(images):
    return torch.cat([cells.flatten(1, 2) for _, cells in yolox_maps(images)], 1)


def yolox_reference(picture, threshold):
    scale = min(WIDTH / picture.width, HEIGHT / picture.height)
    width, height = (int(side * scale) for side in picture.size)
    image = interpolate(
        pil_to_tensor(picture).flip(0)[None] * 1.0, (height, width), mode="bilinear"
    )
    rows = []
    for stride, cells in yolox_maps(pad(image, (0, WIDTH - width, 0, HEIGHT - height), value=114)):
        for y, line in enumerate(cells[0]):
            for x, cell in enumerate(line):
                box = torch.cat([cell[:2] + torch.tensor([x, y]), cell[2:4].exp()]) * stride
                rows.append(torch.cat([box, cell[4] * cell[5:]]))
    table = torch.stack(rows)
    boxes, (scores, labels) = box_convert(table[:, :4], "cxcywh", "xyxy"), table[:, 4:].max(1)
    kept = batched_nms(boxes, scores, labels, 0.45)
    kept = kept[
        (scores[kept] > threshold) & (boxes[kept, :2] < torch.tensor([width, height])).all(1)
    ]
    return {"boxes": boxes[kept] / scale, "scores": scores[kept], "labels": labels[kept]}


def test_yolox_is_decoded_and_never_taken_for_yolov5(tmp_path):
    def stating(layout):
        return served(tmp_path, yolox, ["output"], LABELS + layout, (torch.zeros(1, 3, 128, 160),))

    model = stating("box_layout: yolox")
    for file, picture in photos((320, 200), (512, 300)):
        best = yolox_reference(picture, 0)["scores"][:20]
        gap = (best[4:-1] - best[5:]).argmax() + 4  # so that no score lies at the threshold
        threshold = float(best[gap : gap + 2].mean())
        theirs = yolox_reference(picture, threshold)
        assert_same_boxes(answer(model, file, threshold=threshold), theirs, picture.size)
    with pytest.raises(StartupError, match=r"grid offsets.*--config: yolox if it is YOLOX[^;]*$"):
        stating("box_layout: yolov5")
    with pytest.raises(StartupError, match=r"yolov5 if it is YOLOv5.*yolox if it is YOLOX"):
        stating("")


def test_mmdeploy_needs_only_its_recipe(tmp_path):
    def forward(images):
        dets = torch.tensor([[[32.0, 16, 48, 48, 0.9], [0, 0, 0, 0, 0]]]) + 0 * images.mean()
        return dets, (torch.tensor([[2, -1]]) + 0 * images.mean()).long()

    assert_finds_the_bird(served(tmp_path, forward, ["dets", "labels"], LABELS + PLAIN))
    with pytest.raises(StartupError, match="--recipe"):
        served(tmp_path, forward, ["dets", "labels"], LABELS)


def test_dfine_is_told_the_size_of_its_tensor(tmp_path):
    def forward(images, sizes):
        zero = 0 * images.mean((1, 2, 3))[:, None]
        boxes = torch.tensor([[[0.5, 0.25, 0.75, 0.75]]]) * sizes.repeat(1, 2)[:, None]
        return (zero + 2).long(), boxes + zero[:, None], zero + 0.9

    example = torch.zeros(1, 3, 64, 96), torch.tensor([[96, 64]])
    stated = LABELS + "recipe: {mode: squash, mean: 0, std: 1}"
    names = ["labels", "boxes", "scores"]
    assert_finds_the_bird(
        served(tmp_path, forward, names, stated, example, ("images", "orig_target_sizes"))
    )


@pytest.mark.parametrize("names", [["logits", "pred_boxes"], ["labels", "dets"]])
def test_a_count_of_labels_does_not_choose_between_the_detrs(tmp_path, names):
    def forward(images):
        """As RF-DETR, which has sigmoids and one class more than it was trained on."""
        logits = torch.full((1, 20, 4), -5.0).index_put(
            (torch.tensor(0), torch.tensor(7), torch.tensor(2)), torch.tensor(0.9).logit()
        )
        boxes = torch.tensor([0.625, 0.5, 0.25, 0.5]).repeat(1, 20, 1)
        return logits + 0 * images.mean(), boxes + 0 * images.mean()

    for stated, message in [
        ("", r"detr if it is the original DETR.*detr_sigmoid if it is RF-DETR"),
        ("box_layout: detr", r"those of sigmoids.*--config: detr_sigmoid if"),
        ("box_layout: detr_sigmoid", r"C is 3 labels. Each of the model's classes needs a label"),
    ]:
        with pytest.raises(StartupError, match=message):
            served(tmp_path, forward, names, LABELS + PLAIN + stated)
    stated = "labels: [cat, dog, bird, unused]\nbox_layout: detr_sigmoid"
    assert_finds_the_bird(served(tmp_path, forward, names, PLAIN + stated))


def tables(score):
    """The same scattered boxes in many forms. Each has the first class with this score."""
    random = torch.Generator().manual_seed(0)
    shares = torch.rand(420, 4, generator=random) * torch.tensor([1, 1, 0.3, 0.3]) + 0.01
    centred = shares * torch.tensor([WIDTH, HEIGHT] * 2)
    corners, scores = box_convert(centred, "cxcywh", "xyxy"), torch.full((420, 1), score)
    each, first, logits = scores * torch.tensor([1, 0.1, 0.1]), 0 * scores, scores.logit(1e-6)

    def table(*columns):
        return {"output": torch.hstack(columns)}

    def transposed(*columns):
        return {"output": torch.hstack(columns).T}

    def lists(boxes):
        return {"boxes": boxes, "scores": scores[:, 0], "labels": first[:, 0].long()}

    no_object = torch.hstack([logits + 5, first - 9, first - 9, first + 5])
    return {
        "yolov5": table(centred, scores, first + 1, each[:, 1:]),
        "yolov5 of one class": table(centred, scores, first + 0.98),
        "yolox": table(shares[:, :2], shares[:, 2:] * 9 - 0.5, scores, first + 1, each[:, 1:]),
        "yolov8": transposed(centred, each),
        "yolov8 in shares": transposed(shares, each),
        "yolov8 in corners": transposed(corners, each),
        "yolov8 with logits": transposed(centred, each.logit(1e-6)),
        "yolov10": table(corners, scores, first),
        "yolov10 with its class first": table(corners, first + 1, scores + 0.01),
        "rtdetr": table(shares, scores, first),
        "rtdetr of two classes": table(shares, each[:, :2] + 1e-9),
        "torchvision": lists(corners),
        "torchvision in shares": lists(box_convert(shares, "cxcywh", "xyxy")),
        "torchvision in centres": lists(centred),
        "mmdeploy": {"dets": torch.hstack([corners, scores]), "labels": first[:, 0].long()},
        "detr": {"logits": no_object, "pred_boxes": shares},
        "detr in pixels": {"logits": no_object, "pred_boxes": centred},
        "detr_sigmoid": {"logits": each.logit(1e-6), "pred_boxes": shares},
    }


def reply_of(outputs, layout, labels=None):
    info = ModelInfo("net", "detection", box_layout=layout, labels=labels)
    arrays = {name: values[None].numpy() for name, values in outputs.items()}
    return Reply(info, arrays, placements={0: Placement.of_tensor(WIDTH, HEIGHT)})


@pytest.mark.parametrize("score", [0.0, 0.01, 0.9])
def test_a_right_layout_passes_whatever_it_finds(score):
    for form, outputs in tables(score).items():
        if " " not in form or " of " in form:
            Detection.check_trial(reply := reply_of(outputs, form.split()[0]))
            (entries,) = Detection({}).answers(reply)
            assert {entry["index"] for entry in entries} == ({0} if score > 0.5 else set()), form


@pytest.mark.parametrize(
    ("form", "stated", "problem", "offered"),
    [
        ("yolox", "yolov5", "a few pixels wide", "yolox"),
        ("yolov5", "yolox", "far outside", "yolov5"),
        ("yolov5 of one class", "yolov10", "end before they begin", "yolov5"),
        ("yolov10", "yolov5", "corners were taken for centres", "yolov10"),
        ("yolov10", "rtdetr", "far outside", "yolov10"),
        ("rtdetr", "yolov10", "a few pixels wide", "rtdetr"),
        ("detr", "detr_sigmoid", "stood for no object", "detr"),
        ("detr_sigmoid", "detr", "those of sigmoids", "detr_sigmoid"),
        ("yolov8 in shares", "yolov8", "a few pixels wide", None),
        ("yolov8 in corners", "yolov8", "corners were taken for centres", None),
        ("yolov8 with logits", "yolov8", "scores are not from 0 to 1", None),
        ("yolov10 with its class first", "yolov10", "0.02 as a class", None),
        ("torchvision in shares", "torchvision", "a few pixels wide", None),
        ("torchvision in centres", "torchvision", "end before they begin", None),
        ("detr in pixels", "detr", "far outside", None),
    ],
)
def test_a_wrong_layout_is_refused_though_nothing_is_found(form, stated, problem, offered):
    with pytest.raises(ModelError, match=problem) as refusal:
        Detection.check_trial(reply_of(tables(0.01)[form], stated))
    message = str(refusal.value)
    assert f" {offered} if it is" in message if offered else " if it is" not in message


def test_boxes_that_no_trial_showed_are_checked_in_each_answer():
    with pytest.raises(ModelError, match="about a pixel wide"):
        Detection({}).answers(reply_of(tables(0.9)["torchvision in shares"], "torchvision"))


def test_only_a_class_that_is_found_needs_a_label():
    """RT-DETR is often trained on a few classes, with its head for 80 left as it is."""
    outputs = tables(0.01)["torchvision"]
    outputs["labels"] += 79
    Detection.check_trial(reply_of(outputs, "torchvision", ("cat",)))
    outputs["scores"] = outputs["scores"] + 0.8
    with pytest.raises(ModelError, match="1 labels, but the model gives class 79"):
        Detection.check_trial(reply_of(outputs, "torchvision", ("cat",)))
