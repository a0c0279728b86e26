"""Instance masks and keypoints, against each model's own library."""

import warnings
from functools import partial

import numpy as np
import pytest
import torch
import torchvision
from torch.nn.functional import interpolate
from torchvision.transforms.functional import to_tensor

from pixrelay.errors import StartupError
from pixrelay_predictor.analysis.ranked_boxes import are_same_boxes
from tests.imaging.pictures import encode
from tests.predictor import detectors
from tests.predictor.small_models import load, run, scripted
from tests.predictor.test_detectors import (
    CODE,
    ENGINES,
    METADATA,
    V8,
    config,
    letterboxed,
    with_metadata,
    yolo_reference,
)
from tests.support.spatial import answer, assert_same_details, details_apart, instance_mask, photos

pytestmark = pytest.mark.warm_starts
IOU = {"yolov8": 0.7, "yolov5": 0.45, "yolov10": 1}
POSE = {"task": "pose", "kpt_shape": [17, 3]}


def yolo_details(module, picture, threshold=0.1):
    """The boxes with what Ultralytics makes of the further fields, written with torch."""
    layout, (image, (left, top, width, height)) = module.layout, letterboxed(picture)
    theirs = yolo_reference(layout, picture, threshold, IOU[layout])
    result = module.requires_grad_(False)(image)
    table, prototypes = result if isinstance(result, tuple) else (result, None)
    rows = (table[0].T if layout == "yolov8" else table[0])[theirs["cells"]]
    if prototypes is None:
        points = rows[:, -np.prod(module.shape) :].view(-1, *module.shape)
        points[..., :2] -= torch.tensor([left, top])
        points[..., :2] *= torch.tensor(picture.size) / torch.tensor([width, height])
        return theirs | {"keypoints": points}
    maps = torch.einsum("kc,chw->khw", rows[:, -32:], prototypes[0])
    maps = maps[None, :, top // 4 : (top + height) // 4, left // 4 : (left + width) // 4]
    masks = interpolate(maps, picture.size[::-1], mode="bilinear")[0] > 0
    xs, ys = map(torch.arange, picture.size)
    for mask, (xmin, ymin, xmax, ymax) in zip(masks, theirs["boxes"], strict=True):
        mask &= (xs >= xmin) & (xs < xmax) & ((ys >= ymin) & (ys < ymax))[:, None]
    return {key: rows[masks.any((1, 2))] for key, rows in (theirs | {"masks": masks}).items()}


@pytest.mark.parametrize(
    ("form", "layout"), [("onnx", "yolov8"), ("torchscript", "yolov10"), ("onnx", "yolov5")]
)
def test_a_yolo_segmenter_by_its_metadata(tmp_path, form, layout):
    module = detectors.YoloSeg(layout)
    about = METADATA[layout] | ({} if layout == "yolov5" else {"task": "segment"})
    model = load(with_metadata(tmp_path, form, module, about), engine=ENGINES[form])
    assert (model.info.task, model.info.box_layout) == ("detection", layout)
    for file, picture in photos((256, 128), (192, 96)):
        entries = answer(model, file, threshold=0.1)
        assert_same_details(entries, yolo_details(module, picture), picture.size)
    assert answer(model, file, threshold=1) == []


@pytest.mark.parametrize(
    ("form", "layout", "shape", "stated", "expected"),
    [
        ("onnx", "yolov8", (17, 3), {0: [*map(str, range(17))]}, [["nose", "left_eye"]] * 2),
        ("torchscript", "yolov10", (2, 2), {1: ["rim", "base"]}, [["0", "1"], ["rim", "base"]]),
    ],
)
def test_a_yolo_pose_model_by_its_metadata(tmp_path, form, layout, shape, stated, expected):
    module = detectors.YoloPose(layout, shape)
    about = V8 | {"task": "pose", "kpt_shape": shape, "kpt_names": stated}
    model = load(with_metadata(tmp_path, form, module, about), engine=ENGINES[form])
    for file, picture in photos((640, 300), (400, 350)):
        entries, theirs = answer(model, file, threshold=0.1), yolo_details(module, picture)
        assert_same_details(entries, theirs, picture.size)
        scores = theirs["keypoints"][0, :, 2].tolist() if shape[1] == 3 else [1, 1]
        assert [p["score"] for p in entries[0]["keypoints"]] == pytest.approx(scores, abs=0.02)
    names = {e["index"]: [point["name"] for point in e["keypoints"][:2]] for e in entries}
    assert [names[index] for index in range(len(expected))] == expected


@pytest.mark.parametrize(
    ("about", "problem"),
    [
        ({"task": "segment"}, "also need prototypes"),
        ({"task": "pose"}, "kpt_shape must"),
        (POSE | {"kpt_shape": [1, 2]}, "C is 3 labels"),
    ],
)
def test_metadata_that_promises_what_the_model_lacks(tmp_path, about, problem):
    file = with_metadata(tmp_path, "torchscript", detectors.Yolo(), V8 | about)
    with pytest.raises(StartupError, match=problem):
        load(file, engine="torch")


@pytest.mark.parametrize(
    ("kind", "about"), [(detectors.YoloSeg, {"task": "segment"}), (detectors.YoloPose, POSE)]
)
def test_the_proof_lets_boxes_change_places_only_with_their_details(tmp_path, kind, about):
    model = load(
        with_metadata(tmp_path, "torchscript", kind("yolov10"), V8 | about), engine="torch"
    )
    inputs = {"photos": letterboxed(photos((256, 192))[0][1])[0].numpy()}
    expected = run(model, inputs["photos"])
    name, table = next(iter(expected.items()))

    def passes(changed):
        return are_same_boxes(expected | changed, expected, inputs, model.info)

    assert passes({name: table[:, ::-1]})
    assert not passes({name: np.concatenate([table[:, ::-1, :6], table[..., 6:]], 2)})
    assert not any(passes({other: expected[other] * 1.1}) for other in expected)


def torchvisions(library, picture):
    with torch.no_grad():
        (found,) = library([to_tensor(picture)])
    return found | ({"masks": found["masks"][:, 0] > 0.5} if "masks" in found else {})


def onnx_export(library, folder):
    names = [*library([example := torch.rand(3, 96, 128)])[0]]
    free = {name: {0: "boxes"} for name in names}
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(
            library,
            (example[None],),
            file := folder / "net.onnx",
            output_names=names,
            dynamic_axes=free,
            dynamo=False,
        )
    return file


@pytest.mark.filterwarnings("ignore:.*always returns a")
@pytest.mark.parametrize("name", ["mask_rcnn", "keypoint_rcnn"])
@pytest.mark.parametrize(
    "form",
    [
        "openvino",
        *(pytest.param(form, marks=pytest.mark.large) for form in ("torch", "script", "onnx")),
    ],
)
def test_torchvisions_details(tmp_path, name, form):
    library, sizes = getattr(detectors, name)(), [(128, 96), (90, 70), (150, 90)]
    if form == "script":
        scripted(library).save(tmp_path / "script.pt")
        model = load(tmp_path / "script.pt")
    elif form == "onnx":
        recipe, sizes = "{mode: squash, mean: 0, std: 1}", [(128, 96)]
        model = load(onnx_export(library, tmp_path), task="detection", recipe=recipe)
    else:
        model = load(f"{CODE}:{name}", engine=form)
    for file, picture in photos(*sizes):
        entries, theirs = answer(model, file, threshold=0), torchvisions(library, picture)
        assert_same_details(entries, theirs, picture.size)
        if name == "mask_rcnn":
            assert sum(0.1 < share_of_its_box(entry) < 0.9 for entry in entries) >= 5
        else:
            scores = {point["name"]: point["score"] for point in entries[0]["keypoints"]}
            assert [*scores][::8] == ["nose", "right_elbow", "right_ankle"]
            logits = theirs["keypoints_scores"][0]
            assert [*scores.values()] == pytest.approx(logits.sigmoid().tolist(), abs=1e-3)
    if form == "openvino":
        with torch.profiler.profile() as profile:
            run(model, to_tensor(picture)[None].numpy())
        convolutions = [event for event in profile.events() if event.name == "aten::convolution"]
        assert len(convolutions) == {"mask_rcnn": 2, "keypoint_rcnn": 1}[name]  # the last layers


def share_of_its_box(entry):
    xmin, ymin, xmax, ymax = entry["box"].values()
    return instance_mask(entry).sum() / (xmax - xmin) / (ymax - ymin)


@pytest.mark.large
def test_a_mask_head_is_converted_although_the_trials_find_nothing():
    model = load(f"{CODE}:no_masks")
    assert (model.info.platform, model.info.has_instance_masks) == ("openvino", True)
    assert answer(model, photos((128, 96))[0][0], threshold=0) == []


def test_listing_the_outputs_leaves_the_masks_out(tmp_path):
    outputs = [
        {"name": "boxes", "shape": [-1, 20, 4]},
        {"name": "scores", "shape": [-1, 20]},
        {"name": "labels", "shape": [-1, 20], "dtype": "INT64"},
    ]
    listed = config(tmp_path, f"outputs: {outputs}")
    model = load(f"{CODE}:mask_rcnn", engine="torch", task="detection", config=listed)
    (entry,) = answer(model, photos((128, 96))[0][0], threshold=0, top_k=1)
    assert [*entry] == ["label", "index", "score", "box"]
    assert [*run(model, np.zeros((1, 3, 96, 128), np.float32))] == ["boxes", "scores", "labels"]


@pytest.mark.large
@pytest.mark.parametrize(
    ("name", "head"),
    [("maskrcnn_resnet50_fpn", {}), ("keypointrcnn_resnet50_fpn", {"num_keypoints": 5})],
)
def test_torchvision_by_name_with_heads_of_the_users_size(tmp_path, monkeypatch, name, head):
    few = {"rpn_post_nms_top_n_test": 30, "box_detections_per_img": 6}
    build = partial(torchvision.models.get_model, min_size=96, max_size=160, **few)
    monkeypatch.setattr(torchvision.models, "get_model", build)  # at full size, it takes minutes
    torch.manual_seed(0)
    library, (_, picture) = (
        build(name, weights_backbone=None, num_classes=3, **head),
        photos((128, 96))[0],
    )
    for part in library.modules():
        part.momentum = 1  # or a seeded network's features would vanish
    with torch.no_grad():
        library.backbone(library.transform([to_tensor(picture)] * 2)[0].tensors)
    torch.save(library.state_dict(), weights := tmp_path / "weights.pth")
    model = load(
        f"torchvision:{name}", weights=weights, config=config(tmp_path, "batch_norm_eps: 0.00001")
    )
    assert model.info.platform == "openvino"
    entries = answer(model, encode(picture, "PNG"), threshold=0)
    assert_same_details(entries, torchvisions(library.eval(), picture), picture.size)


def trained_on_discs(model):
    optimizer = torch.optim.Adam(model.train().parameters(), 3e-3)
    for step in range(200):
        pictures, targets = zip(*(detectors.discs(2 * step + row) for row in range(2)), strict=True)
        optimizer.zero_grad()
        sum(model([*map(to_tensor, pictures)], [*targets]).values()).backward()
        optimizer.step()
    return model.eval()


@pytest.mark.large
@pytest.mark.parametrize("name", ["mask_rcnn", "keypoint_rcnn"])
def test_a_trained_model_on_photos_that_we_shrink(tmp_path, name):
    library = trained_on_discs(getattr(detectors, name)())
    torch.save(library.state_dict(), weights := tmp_path / "weights.pth")
    model, found = load(f"{CODE}:{name}", weights=weights), []
    for seed, size in enumerate([(128, 96), (300, 210), (640, 480), (2000, 1500)], 1000):
        picture, _ = detectors.discs(seed, size)
        theirs = {key: rows[:6] for key, rows in torchvisions(library, picture).items()}
        found += details_apart(answer(model, encode(picture, "PNG"), threshold=0), theirs, size)
    values = np.concatenate(found)
    print(name, len(values), values.min(), values.max())
    assert values.min() > 0.95 if name == "mask_rcnn" else values.max() < 1
