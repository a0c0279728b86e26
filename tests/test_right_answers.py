"""Models and files that once got a wrong answer with status 200, asked through a route."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest
import timm
import torch
import transformers
from PIL import Image

from tests.predictor.small_models import PHOTO, Function, convnet, exported, traced
from tests.predictor.test_detectors import small_detr
from tests.predictor.test_onnx import written
from tests.support.requests import ok, png
from tests.support.services import run, running
from tests.torchserve.archives import by_hand

FROM_1 = {1: "cat", 2: "dog", 3: "bird", 4: "fish"}
SIDES = {"shortest_edge": 96, "longest_edge": 160}


def save_detr(folder):
    torch.manual_seed(0)
    model = small_detr("Yolos")
    model.config.id2label = FROM_1
    model.class_labels_classifier.layers[-1].bias.data[1] = 9
    model.save_pretrained(folder)
    transformers.YolosImageProcessor(size=SIDES).save_pretrained(folder)


def save_classifier(folder):
    sizes = {"embedding_size": 4, "hidden_sizes": [4], "depths": [1]}
    model = transformers.ResNetForImageClassification(
        transformers.ResNetConfig(**sizes, id2label=FROM_1)
    )
    model.classifier[1].bias.data[1] = 9
    model.save_pretrained(folder)
    transformers.ViTImageProcessor().save_pretrained(folder)


def save_timm(folder):
    model = timm.create_model("test_resnet", num_classes=4)
    model.fc.bias.data[1] = 9
    timm.models.save_for_hf(model, folder, {"label_names": FROM_1}, safe_serialization=True)


def save_swin2sr(folder):
    config = transformers.Swin2SRConfig(embed_dim=8, depths=[1], num_heads=[1])
    transformers.Swin2SRForImageSuperResolution(config).save_pretrained(folder)
    transformers.Swin2SRImageProcessor().save_pretrained(folder)


CONFIG = """
models:
  mean: {task: raw, recipe: {mean: 0.5}}
  swin2sr: {recipe: {mode: fit, size: [128, 128]}}
  fingers: {labels: fingers.txt, recipe: imagenet}
"""


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    root = tmp_path_factory.mktemp("models")
    savers = {"detr": save_detr, "resnet": save_classifier, "timm": save_timm}
    savers |= {"mean": save_detr, "swin2sr": save_swin2sr}
    for name, save in savers.items():
        save(root / name)
    (root / "fingers.txt").write_text("0 fingers\n1 finger\n2 fingers\n")
    (root / "config.yaml").write_text(CONFIG)
    specs = {name: root / name for name in savers} | {"fingers": exported(root, convnet())}
    flags = [f"--model={name}={spec}" for name, spec in specs.items()]
    with running("predictor", *flags, "--config", root / "config.yaml", "--engine=torch") as server:
        yield root, server


def answer_of(server, name):
    return ok(server.http.post(f"/serve/{name}", content=PHOTO.read_bytes()))


def recipe_of(server, name):
    return json.loads(ok(server.http.get(f"/v2/models/{name}"))["properties"]["recipe"])


def test_labels_go_by_their_keys(served):
    root, server = served
    pipeline = transformers.pipeline("object-detection", str(root / "detr"), device="cpu")
    assert {box["label"] for box in pipeline(Image.open(PHOTO))} == {"cat"}
    for name in ("detr", "resnet", "timm"):
        best = answer_of(server, name)[0]
        assert (best["index"], best["label"]) == (1, "cat"), name


def test_a_recipe_field_changes_only_that_field(served):
    _, server = served
    assert recipe_of(server, "mean") == recipe_of(server, "detr") | {"mean": [0.5] * 3}
    assert recipe_of(server, "mean")["mode"] == "fit"


def test_a_stated_size_keeps_the_processors_levels(served):
    root, server = served
    picture = Image.open(PHOTO).resize((24, 16))
    processor = transformers.AutoImageProcessor.from_pretrained(root / "swin2sr")
    theirs = processor(picture, do_pad=False, return_tensors="pt")["pixel_values"][0]
    recipe = recipe_of(server, "swin2sr")
    levels = torch.tensor(picture.getpixel((0, 0))) * recipe["scale"]
    ours = (levels - torch.tensor(recipe["mean"])) / torch.tensor(recipe["std"])
    torch.testing.assert_close(ours, theirs[:, 0, 0])


def test_numbers_that_tell_names_apart_are_no_indexes(served):
    labels = {entry["index"]: entry["label"] for entry in answer_of(served[1], "fingers")}
    assert labels == {0: "0 fingers", 1: "1 finger", 2: "2 fingers"}


def test_every_kind_of_spec_loads_by_a_relative_path(served, tiny_folder, tmp_path):
    code = "def handle(rows, context): return rows and ['handled' for row in rows]"
    by_hand(tmp_path / "digits.mar", {"h.py": code})
    (tmp_path / "photo.png").write_bytes(png("red"))
    alone = run("check", "--model", "digits.mar", "photo.png", cwd=tmp_path)
    assert (alone.returncode, "handled" in alone.stdout) == (0, True), alone.stderr

    (tmp_path / "hub").symlink_to(served[0] / "resnet")
    (tmp_path / "optimized").symlink_to(tiny_folder)
    (tmp_path / "code.py").write_text("from torch.nn import Identity")
    written(tmp_path, "g (float[n,3,8,8] x) => (float[n,3,1,1] y) { y = GlobalAveragePool(x) }")
    exported(tmp_path, convnet()), traced(tmp_path, convnet())
    specs = (
        "digits.mar",
        "hub",
        "optimized",
        "code.py:Identity",
        "net.onnx",
        "model.pt2",
        "model.pt",
    )
    flags = [f"--model=m{index}={spec}" for index, spec in enumerate(specs)]
    done = run("check", *flags, "--recipe=imagenet", "photo.png", cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    assert (done.stdout.count("photo.png: "), "error" in done.stdout) == (len(specs), False)


def first_row_only(images):
    """As Ultralytics exports with nms=True: its loop is unrolled for a batch of one image."""
    is_red = (images[0, 0] - images[0, 1:].abs().sum(0)).mean() > 0.9
    rows = torch.zeros(images.shape[0], 300, 6) + 0 * images.mean((1, 2, 3))[:, None, None]
    rows[0, 0] = torch.tensor([8.0, 6, 24, 20, 0.9, 0]) * is_red
    return rows


@pytest.mark.filterwarnings("ignore")
@pytest.mark.warm_starts
def test_a_trial_that_finds_nothing_does_not_allow_batches(tmp_path):
    module, example = Function(first_row_only), torch.zeros(1, 3, 32, 32)
    free = {"input_names": ["x"], "dynamic_axes": {"x": [0, 2, 3]}}
    torch.onnx.export(module, example, file := tmp_path / "yolo.onnx", dynamo=False, **free)
    (config := tmp_path / "config.yaml").write_text("box_layout: yolov10\nrecipe: {size: 32}")
    flags = "--model", file, "--model", traced(tmp_path, module, (1, 3, 32, 32)), "--config", config
    with running("predictor", *flags) as server, ThreadPoolExecutor(16) as callers:
        for name in ("yolo", "model"):

            def boxes(_, name=name):
                return len(ok(server.http.post(f"/serve/{name}", content=png("red", (32, 32)))))

            assert set(callers.map(boxes, range(200))) == {1}
            rows = torch.zeros(4, 3, 32, 32).index_fill(1, torch.tensor(0), 1).tolist()
            tables = ok(server.http.post(f"/v1/models/{name}:predict", json={"instances": rows}))
            assert [table[0][4] for table in tables["predictions"]] == pytest.approx([0.9] * 4)
