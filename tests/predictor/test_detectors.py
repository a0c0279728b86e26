"""What a detector answers, against each detector's own library."""

import json
import warnings

import onnx
import pytest
import torch
import torchvision
import transformers
from torch.nn.functional import interpolate, pad
from torchvision.ops import batched_nms, box_convert
from torchvision.transforms.functional import center_crop, normalize, resize, to_tensor

from pixrelay.errors import StartupError
from pixrelay_predictor.pytorch.jit import restore_jit
from tests.imaging.pictures import encode
from tests.predictor import detectors
from tests.predictor.small_models import exported, load, scripted
from tests.support import services
from tests.support.requests import ok, png
from tests.support.spatial import answer, assert_same_boxes, assert_same_mask, photos

pytestmark = pytest.mark.warm_starts
CODE = detectors.__file__
NAMES = {0: "cup", 1: "spoon", 2: "saucer"}
V8 = {"task": "detect", "stride": 32, "imgsz": [192, 256], "names": NAMES, "args": {"nms": False}}
METADATA = {
    "yolov8": V8,
    "yolov10": V8 | {"end2end": True},
    "yolov5": {"stride": 32, "shape": [1, 3, 192, 256], "names": NAMES},
}
ENGINES = {"onnx": "auto", "torchscript": "torch"}  # where a conversion is not under test
FORMS = [*ENGINES]


def config(folder, text):
    (file := folder / f"config-{len([*folder.iterdir()])}.yaml").write_text(text)
    return file


def above(found, threshold):
    return {key: values[found["scores"] > threshold] for key, values in found.items()}


@pytest.fixture(scope="module")
def fcos(tmp_path_factory):
    folder, model = tmp_path_factory.mktemp("fcos"), detectors.trained(detectors.fcos())
    torch.save(model.state_dict(), folder / "weights.pth")
    scripted(model).save(folder / "script.pt")
    (folder / "labels.txt").write_text("\n".join(detectors.COLOURS))
    return model.requires_grad_(False), folder


@pytest.mark.filterwarnings("ignore:.*always returns a")
@pytest.mark.parametrize("form", ["code", "script"])
def test_a_trained_torchvision_detector(fcos, form):
    library, folder = fcos
    spec, weights = (f"{CODE}:fcos", folder / "weights.pth")
    spec, weights = (spec, weights) if form == "code" else (folder / "script.pt", None)
    model = load(spec, weights=weights, labels=folder / "labels.txt")
    platform, reason = ("openvino", "backbone and heads") if weights else ("torch", "TorchScript")
    assert (model.info.platform, reason in model.info.origins["engine"]) == (platform, True)
    # The last loses a pixel to torchvision's rounding.
    for size in ((100, 80), (640, 480), (700, 400), (211, 161))[: None if weights else 3]:
        picture, target = detectors.squares(-1, size)
        entries = answer(model, encode(picture))
        assert_same_boxes(entries, above(library([to_tensor(picture)])[0], 0.5), size)
        assert {e["label"] for e in entries} == {detectors.COLOURS[i] for i in target["labels"]}
    assert answer(model, encode(picture), top_k=2) == entries[:2]
    assert answer(model, encode(picture), threshold=1) == []


def test_labels_that_lack_the_background(tmp_path):
    (labels := tmp_path / "labels.txt").write_text("red\nlime\nblue")
    with pytest.raises(StartupError, match=r"3 labels, but the model has 4 classes.*background"):
        load(f"{CODE}:fcos", task="detection", labels=labels)


def test_fixed_inputs_keep_a_detectors_levels(tmp_path):
    stated = config(tmp_path, "inputs: [{shape: [-1, 3, 96, 128]}]")
    recipe = load(f"{CODE}:fcos", task="detection", config=stated).info.recipe
    assert (recipe.mode, recipe.size, recipe.std) == ("squash", (96, 128), (1, 1, 1))


def test_imagenets_recipe_leaves_out_what_a_detector_does_itself():
    assert load(f"{CODE}:fcos", recipe="imagenet", engine="torch").info.recipe.std == (1, 1, 1)


def test_a_detector_inside_the_users_module_needs_a_word(fcos, tmp_path):
    settings = {"task": "detection", "engine": "torch"}
    with pytest.raises(StartupError, match=r"may change what its detector sees.*--recipe '{}'"):
        load(f"{CODE}:Wrapped", **settings)
    weights = tmp_path / "weights.pth"
    torch.save({f"detector.{key}": value for key, value in fcos[0].state_dict().items()}, weights)
    model = load(
        f"{CODE}:Wrapped", weights=weights, config=config(tmp_path, "recipe: {}"), **settings
    )
    picture, _ = detectors.squares(-1, (640, 480))
    theirs = above(fcos[0]([to_tensor(picture)])[0], 0.5)
    assert_same_boxes(answer(model, encode(picture)), theirs, picture.size)


@pytest.mark.parametrize(
    ("name", "size"),
    [
        ("fasterrcnn_mobilenet_v3_large_320_fpn", (300, 200)),
        ("ssdlite320_mobilenet_v3_large", (320, 320)),
    ],
)
@pytest.mark.large
def test_torchvision_by_name(tmp_path, name, size):
    torch.manual_seed(0)
    library = torchvision.models.get_model(name, weights_backbone=None, num_classes=3)
    ((file, picture),) = photos(size)
    for part in library.modules():
        part.momentum = 1  # or a seeded network's features would vanish
    target = {"boxes": torch.tensor([[9.0, 9, 99, 99]]), "labels": torch.tensor([1])}
    library([to_tensor(picture), to_tensor(picture).flip(1)], [target] * 2)
    torch.save(library.state_dict(), weights := tmp_path / "weights.pth")
    model = load(f"torchvision:{name}", weights=weights)
    info = model.info
    assert (info.task, info.labels, info.platform) == ("detection", None, "openvino")
    theirs = library.eval().requires_grad_(False)([to_tensor(picture)])[0]
    best = {key: values[:10] for key, values in theirs.items()}
    assert_same_boxes(answer(model, file, threshold=0, top_k=10), best, size)


def yolo_file(folder, form, layout, metadata):
    return with_metadata(folder, form, detectors.Yolo(layout), metadata)


def with_metadata(folder, form, module, metadata, shape=(1, 3, 192, 256)):
    """As Ultralytics and YOLOv5 store it."""
    example = torch.rand(shape)
    with warnings.catch_warnings(action="ignore"):
        if form == "torchscript":
            extras = {"config.txt": json.dumps(metadata)}
            script = restore_jit().trace(module.eval(), example)
            script.save(file := folder / "net.torchscript", _extra_files=extras)
            return file
        names = {"input_names": ["photos"], "output_names": ["scores"]}
        torch.onnx.export(
            module.eval(), example, file := folder / "net.onnx", dynamo=False, **names
        )
    onnx.helper.set_model_props(graph := onnx.load(file), {k: str(v) for k, v in metadata.items()})
    onnx.save(graph, file)
    return file


def letterboxed(picture):
    """The tensor, and the left, top, width and height of the picture in it."""
    scale = min(256 / picture.width, 192 / picture.height)
    width, height = (round(side * scale) for side in picture.size)
    left, top = (256 - width) // 2, (192 - height) // 2
    image = interpolate(to_tensor(picture)[None], (height, width), mode="bilinear")
    image = pad(image, (left, 256 - width - left, top, 192 - height - top), value=114 / 255)
    return image, (left, top, width, height)


def yolo_reference(layout, picture, threshold, iou):
    """With torch's resizing and torchvision's suppression."""
    image, (left, top, width, height) = letterboxed(picture)
    table = detectors.Yolo("yolov5")(image)[0][0].detach()
    scores, labels = (table[:, 5:] * (table[:, 4:5] if layout == "yolov5" else 1)).max(1)
    boxes = box_convert(table[:, :4], "cxcywh", "xyxy")
    kept = batched_nms(boxes, scores, labels, iou)
    boxes = (boxes - torch.tensor([left, top] * 2)) * torch.tensor(picture.size * 2)
    boxes /= torch.tensor([width, height] * 2)
    found = {"boxes": boxes[kept], "scores": scores[kept], "labels": labels[kept], "cells": kept}
    return above(found, threshold)


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize(("layout", "iou"), [("yolov8", 0.7), ("yolov5", 0.45), ("yolov10", 1)])
def test_yolo_by_its_metadata(tmp_path, form, layout, iou):
    model = load(yolo_file(tmp_path, form, layout, METADATA[layout]))
    assert (model.info.platform, model.info.labels) == ("openvino", (*NAMES.values(),))
    for file, picture in photos((640, 300), (400, 350), (120, 100)):
        theirs = yolo_reference(layout, picture, 0.1, iou)
        assert len(theirs["boxes"]) < 48 or layout == "yolov10"
        assert_same_boxes(answer(model, file, threshold=0.1), theirs, picture.size)


def test_yolo_by_the_config_and_from_its_optimized_folder(tmp_path):
    file = yolo_file(tmp_path, "onnx", "yolov8", {})
    with pytest.raises(StartupError, match=r"gives scores \[-1, 7, 48\].*yolov8 if it is"):
        load(file, task="detection")
    with pytest.raises(StartupError, match=r"yolov5 is \[N, K, 5\+C\], but .* \[-1, 7, 48\]"):
        load(file, config=config(tmp_path, "box_layout: yolov5"))
    with pytest.raises(StartupError, match=r"\[-1, 7, 48\], and C is 2 labels"):
        load(file, config=config(tmp_path, "box_layout: yolov8\nlabels: [a, b]"))
    stated = config(tmp_path, "box_layout: YOLOv8\nnms_iou: 0.5")
    done = services.run("optimize", "--model", file, "--config", stated, "--output", tmp_path / "o")
    assert done.returncode == 0, done.stderr
    ((photo, picture),) = photos((640, 300))
    for model in (load(file, config=stated), load(tmp_path / "o")):
        theirs = yolo_reference("yolov8", picture, 0.1, 0.5)
        assert_same_boxes(answer(model, photo, threshold=0.1), theirs, picture.size)


def test_a_yolo_script_gives_tensors_on_request(tmp_path):
    file = yolo_file(tmp_path, "torchscript", "yolov8", V8)
    listed = config(tmp_path, "outputs: [{shape: [-1, 7, 48]}]")
    for settings in ({"task": "raw"}, {"config": listed}):
        info = load(file, engine="torch", **settings).info
        assert (info.task, info.recipe.mode, info.recipe.std) == ("raw", "pad", (1, 1, 1))


@pytest.mark.parametrize("form", FORMS)
def test_yolov10_whose_metadata_does_not_say_end2end(tmp_path, form):
    about = V8 | {"description": "Ultralytics best model trained on /data/rtdetr/coco.yaml"}
    model = load(yolo_file(tmp_path, form, "yolov10", about), engine=ENGINES[form])
    ((file, picture),) = photos((640, 300))
    theirs = yolo_reference("yolov10", picture, 0.1, 1)
    assert_same_boxes(answer(model, file, threshold=0.1), theirs, picture.size)


def test_a_script_that_was_unrolled_for_two_images_serves_one(tmp_path):
    about = V8 | {"batch": 2, "args": {"nms": True}}
    module, shape = detectors.ForTwoImages("yolov10"), (2, 3, 192, 256)
    model = load(with_metadata(tmp_path, "torchscript", module, about, shape), engine="torch")
    ((file, picture),) = photos((640, 300))
    theirs = yolo_reference("yolov10", picture, 0.1, 1)
    assert_same_boxes(answer(model, file, threshold=0.1), theirs, picture.size)


@pytest.mark.parametrize(
    ("layout", "about"),
    [
        ("rtdetr", {"head": "RTDETRDecoder"}),
        ("older rtdetr", {"description": "Ultralytics rtdetr-l model"}),
    ],
)
def test_ultralytics_rtdetr_squashes_the_photo(tmp_path, layout, about):
    model = load(yolo_file(tmp_path, "onnx", layout, V8 | about))
    ((file, picture),) = photos((640, 300))
    image = interpolate(to_tensor(picture)[None], (192, 256), mode="bilinear")
    table = detectors.Yolo("yolov10")(image)[0].detach()
    boxes = table[:, :4] * torch.tensor([640 / 256, 300 / 192] * 2)
    theirs = {"boxes": boxes, "scores": table[:, 4], "labels": table[:, 5]}
    assert_same_boxes(answer(model, file, threshold=0), theirs, picture.size)


@pytest.mark.parametrize(
    ("form", "size", "softmax"),
    [("onnx", [64, 64], True), ("torchscript", [64, 64], False), ("onnx", [64, 96], True)],
)
def test_a_yolo_classifier_by_its_metadata(tmp_path, form, size, softmax):
    about = {"task": "classify", "stride": 1, "imgsz": size, "names": NAMES}
    export = with_metadata(tmp_path, form, detectors.yolo_cls(softmax), about, (1, 3, *size))
    model = load(export, engine=ENGINES[form])
    for file, picture in photos((640, 300), (400, 350)):
        image = center_crop(resize(picture, 64 if size == [64, 64] else size), size)
        assert_same_scores(answer(model, file), to_tensor(image))


@pytest.mark.parametrize("form", FORMS)
def test_a_yolov5_classifier_has_imagenets_levels(tmp_path, form):
    about = {"stride": 32, "names": NAMES} | ({} if form == "onnx" else {"shape": [1, 3, 64, 64]})
    export = with_metadata(tmp_path, form, detectors.yolo_cls(False), about, (1, 3, 64, 64))
    ((file, picture),) = photos((384, 192))
    image = interpolate(to_tensor(center_crop(picture, 192))[None], 64, mode="bilinear")[0]
    image = normalize(image, (0.485, 0.456, 0.406), (0.229, 0.224, 0.225))
    assert_same_scores(answer(load(export, engine=ENGINES[form]), file), image)


def assert_same_scores(entries, image):
    theirs = dict(
        zip(NAMES.values(), detectors.yolo_cls(True)(image[None])[0].tolist(), strict=True)
    )
    assert {e["label"]: e["score"] for e in entries} == pytest.approx(theirs, abs=0.01)


def test_a_yolo_semantic_segmenter_by_its_metadata(tmp_path):
    module = torch.nn.Conv2d(3, 3, 1).requires_grad_(False)
    module.weight[:, :, 0, 0], module.bias[:] = torch.eye(3), torch.tensor([-0.2, 0, 0.1])
    export = with_metadata(tmp_path, "torchscript", module, V8 | {"task": "semantic"})
    ((file, picture),) = photos((256, 150))
    entry = answer(load(export, engine="torch"), file)
    assert_same_mask(entry, module(to_tensor(picture)).argmax(0), [*NAMES.values()], least=2)


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("about", [V8 | {"task": "segment"}, METADATA["yolov5"]])
def test_prototypes_are_no_classes(tmp_path, form, about):
    file = with_metadata(tmp_path, form, detectors.YoloSeg(), about)
    with pytest.raises(StartupError, match=r"instance masks.*--task detection.*--task raw.*hook"):
        load(file, task="segmentation", config=config(tmp_path, "recipe: {mode: pad}"))


@pytest.mark.parametrize(("task", "kind"), [("obb", "oriented boxes"), ("new", "task new")])
def test_yolos_other_tasks_give_only_tensors(tmp_path, task, kind):
    file = yolo_file(tmp_path, "onnx", "yolov8", V8 | {"task": task})
    info = load(file).info
    assert (info.task, info.recipe, kind in info.origins["recipe"]) == ("raw", None, True)
    assert load(file, task="raw").info.recipe.background == (114,) * 3
    with pytest.raises(StartupError, match=kind):
        load(file, config=config(tmp_path, "box_layout: yolov8"))


def test_a_detector_that_finds_nothing_in_any_sample_stays_on_torch(tmp_path):
    stated = config(tmp_path, "box_layout: yolov10\nrecipe: {size: 32}")
    model = load(f"{CODE}:WhiteOnly", config=stated)
    assert model.info.platform == "torch"
    assert len(answer(model, png("white", (32, 32)))) == 1


def test_logits_are_not_taken_for_scores(tmp_path):
    module = torch.nn.Sequential(torch.nn.Conv2d(3, 7, 4, 4), torch.nn.Flatten(2))
    torch.nn.init.constant_(module[0].bias, 3)
    with pytest.raises(StartupError, match=r"on a trial photo, with box_layout yolov8.*--task raw"):
        load(exported(tmp_path, module), config=config(tmp_path, "box_layout: yolov8"))


def small_detr(family):
    backbone = transformers.ResNetConfig(
        embedding_size=8, hidden_sizes=[8] * 4, depths=[1] * 4, out_indices=[2, 3, 4]
    )
    shared = {"num_labels": 4, "d_model": 32, "encoder_layers": 1, "decoder_layers": 1}
    shared |= {"num_queries": 12, "backbone_config": backbone}
    tower = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2, "num_labels": 4}
    fields = {
        "Yolos": tower | {"num_detection_tokens": 12, "intermediate_size": 32},
        "RTDetr": shared
        | {
            "encoder_in_channels": [8] * 3,
            "encoder_hidden_dim": 32,
            "decoder_in_channels": [32] * 3,
        },
    }
    config = getattr(transformers, f"{family}Config")(**fields.get(family, shared))
    return getattr(transformers, f"{family}ForObjectDetection")(config)


@pytest.mark.parametrize(
    ("family", "layout"),
    [("Yolos", "detr"), ("ConditionalDetr", "detr_sigmoid"), ("RTDetr", "detr_sigmoid")],
)
def test_the_detr_family_answers_as_its_processor(tmp_path, family, layout):
    torch.manual_seed(0)
    library = small_detr(family).eval().requires_grad_(False)
    library.save_pretrained(tmp_path)
    sides = (
        {"height": 96, "width": 128}
        if family == "RTDetr"
        else {"shortest_edge": 100, "longest_edge": 160}
    )
    processor = getattr(transformers, f"{family}ImageProcessor")(size=sides)
    processor.save_pretrained(tmp_path)
    model = load(tmp_path, engine="torch")
    assert (model.info.box_layout, len(model.info.labels)) == (layout, 4)
    for file, picture in photos((500, 375), (700, 300)):
        outputs = library(**processor(picture, return_tensors="pt"))
        (theirs,) = processor.post_process_object_detection(outputs, 0.0, [picture.size[::-1]])
        best = {key: values[theirs["scores"].argsort()[-12:]] for key, values in theirs.items()}
        assert_same_boxes(answer(model, file, threshold=0, top_k=12), best, picture.size)


@pytest.mark.parametrize(
    ("recipe", "mode", "size"),
    [
        (None, "fit", (512, 864)),
        ("{mode: squash}", "squash", (512, 864)),
        ("{size: 64}", "fit", (64, 64)),
    ],
)
def test_a_detr_gives_tensors_on_request(tmp_path, recipe, mode, size):
    small_detr("Yolos").save_pretrained(tmp_path)
    sides = {"shortest_edge": 512, "longest_edge": 864}
    transformers.YolosImageProcessor(size=sides).save_pretrained(tmp_path)
    stated = recipe and config(tmp_path, f"recipe: {recipe}")
    info = load(tmp_path, engine="torch", task="raw", config=stated).info
    assert (info.task, info.recipe.mode, info.recipe.size) == ("raw", mode, size)


def test_a_transformer_makes_boxes_of_a_raw_predictors_tensors(tmp_path):
    ((photo, picture),) = photos((640, 300))
    stated = config(tmp_path, "box_layout: yolov8")
    with (
        services.running("predictor", "--model", yolo_file(tmp_path, "onnx", "yolov8", {})) as back,
        services.transformer_for(back, "v2", "--config", stated) as front,
    ):
        entries = ok(front.http.post("/serve/net?threshold=0.1", content=photo))
    assert_same_boxes(entries, yolo_reference("yolov8", picture, 0.1, 0.7), picture.size)


def test_a_classifier_is_no_detector():
    with pytest.raises(
        StartupError, match=r"gives output-0 \[-1, 8\].*detr is logits \[N, K, C\+1\]"
    ):
        load("tests/support/tiny.py:NearestColour", task="detection")
