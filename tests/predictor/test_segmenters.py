"""What `--task segmentation` answers, against each segmenter's own library."""

import pytest
import torch
import torchvision
import transformers
from torch import nn
from torch.nn.functional import interpolate
from torchvision import transforms

from pixrelay.errors import StartupError
from tests.predictor.small_models import Function, exported, here, load, publish
from tests.predictor.test_onnx import export
from tests.support.requests import ok, png
from tests.support.services import running, transformer_for
from tests.support.spatial import answer, assert_same_mask, mask_of, photos

pytestmark = pytest.mark.warm_starts


def enlarged(scores, picture):
    return interpolate(scores.detach(), picture.size[::-1], mode="bilinear")[0]


@pytest.mark.large
def test_torchvision(tmp_path):
    """Briefly trained to tell four levels of brightness apart, as a seeded one gives noise."""
    torch.manual_seed(0)
    name = "lraspp_mobilenet_v3_large"
    library = torchvision.models.get_model(name, weights_backbone=None, num_classes=4)
    prepare = torchvision.models.get_model_weights(name).DEFAULT.transforms()
    pairs = photos((500, 375), (1400, 900))
    images = torch.stack([interpolate(prepare(p)[None], (128, 128))[0] for _, p in pairs])
    images = torch.cat([images, 2 * torch.randn(1, 3, 128, 128)])  # or noise would overflow it
    optimizer = torch.optim.Adam(library.classifier.parameters(), 3e-3)
    for part in library.modules():
        part.momentum = 1
    for _ in range(15):
        optimizer.zero_grad()
        target = torch.bucketize(images.mean(1), torch.tensor([-1.2, -0.3, 0.8]))
        nn.functional.cross_entropy(library(images)["out"], target).backward()
        optimizer.step()
    torch.save(library.eval().state_dict(), weights := tmp_path / "weights.pth")
    model = load(f"torchvision:{name}", weights=weights)
    assert (model.info.task, model.info.platform) == ("segmentation", "openvino")
    for file, picture in pairs:
        theirs = enlarged(library(prepare(picture)[None])["out"], picture).argmax(0)
        assert_same_mask(answer(model, file), theirs)


def test_torchvisions_labels_and_side_head(tmp_path, monkeypatch):
    name = "deeplabv3_mobilenet_v3_large"
    library = torchvision.models.get_model(name, weights_backbone=None, aux_loss=True)
    published = torchvision.models.get_model_weights(name).DEFAULT
    weights = publish(library.state_dict(), published, tmp_path, monkeypatch)
    info = load(f"torchvision:{name}", weights=weights, engine="torch").info
    assert (info.labels[15], [spec.name for spec in info.outputs]) == ("person", ["out"])


def test_transformers(tmp_path):
    torch.manual_seed(0)
    labels = ("sky", "cup", "spoon", "table", "wall")
    config = transformers.SegformerConfig(depths=[1] * 4, id2label=dict(enumerate(labels)))
    library = transformers.SegformerForSemanticSegmentation(config).eval()
    library.save_pretrained(tmp_path)
    processor = transformers.SegformerImageProcessor(size={"height": 128, "width": 160})
    processor.save_pretrained(tmp_path)
    assert load(tmp_path, engine="torch", task="raw").info.task == "raw"
    model = load(tmp_path)
    assert model.info.platform == "openvino"
    for file, picture in photos((500, 375), (700, 300)):
        outputs = library(**processor(picture, return_tensors="pt"))
        (theirs,) = processor.post_process_semantic_segmentation(outputs, [picture.size[::-1]])
        assert_same_mask(answer(model, file), theirs, labels)


@pytest.mark.parametrize("form", [exported, export])
@pytest.mark.parametrize("ending", [nn.Identity(), nn.Sigmoid()], ids=str)
def test_one_class_of_a_model_that_normalises_by_itself(tmp_path, form, ending):
    module = nn.Sequential(
        Function(lambda x: (x - 0.45) / 0.22), nn.Conv2d(3, 1, 1, bias=False), ending
    )
    nn.init.constant_(module[1].weight, 0.2)
    (labels := tmp_path / "labels.txt").write_text("bright")
    model = load(form(tmp_path, module, (2, 3, 96, 96)), task="segmentation", labels=labels)
    ((file, picture),) = photos((700, 300))
    image = transforms.ToTensor()(transforms.Resize((96, 96))(picture))[None]
    theirs = enlarged(module[:2](image), picture)[0] > 0
    assert_same_mask(answer(model, file), theirs, ("background", "bright"), least=2)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: x.mean((2, 3)), r"\[N, C, H, W\], and the model gives output-0 \[-1, 3\]"),
        (lambda x: x.permute(0, 2, 3, 1), r"gives output-0 \[-1, 32, 32, 3\]"),
        (lambda x: x.argmax(1, keepdim=True), r"as floats, and this one INT64 \[-1, 1, 32, 32\]"),
        (lambda x: (x + 1, x + 2), "several outputs could be the map"),
    ],
)
def test_an_output_that_does_not_fit_stops_start_up(tmp_path, function, message):
    with pytest.raises(StartupError, match=message):
        load(exported(tmp_path, Function(function)), task="segmentation", recipe="imagenet")


def test_a_map_may_be_as_high_as_it_has_classes(tmp_path):
    (config := tmp_path / "c.yaml").write_text("task: segmentation\nrecipe: {mode: fit, size: 64}")
    model = load(here("unchanged"), config=config, engine="torch")
    assert mask_of(answer(model, png("blue", (64, 3)))).tolist() == [[2] * 64] * 3


def test_a_transformer_sees_that_one_class_holds_chances(tmp_path):
    module = nn.Sequential(nn.Conv2d(3, 1, 1, bias=False), nn.Sigmoid())
    nn.init.constant_(module[0].weight, 1)
    flags = "--model", exported(tmp_path, module), "--engine", "torch", "--recipe", "imagenet"
    with (
        running("predictor", *flags) as back,
        transformer_for(back, "grpc-v2", "--task", "segmentation") as front,
    ):
        for index, colour in enumerate(("black", "white")):
            (only,) = ok(front.http.post("/serve/model", content=png(colour)))["classes"]
            assert (only["index"], only["share"]) == (index, 1)


def test_labels_must_fit_the_map(tmp_path):
    (labels := tmp_path / "labels.txt").write_text("a\nb")
    with pytest.raises(StartupError, match=r"C is 2 labels, and .* \[-1, 3, 32, 32\]"):
        load(exported(tmp_path, nn.ReLU()), task="segmentation", labels=labels, recipe="imagenet")


def segmenter(folder, classes, ending, size=(32, 32), **settings):
    torch.manual_seed(0)
    module = nn.Sequential(nn.Conv2d(3, classes, 1), Function(ending))
    file = exported(folder, module, (2, 3, *size))
    return load(file, engine="torch", task="segmentation", recipe="imagenet", **settings)


def test_a_softmax_for_other_models_leaves_a_binary_mask_as_it_is(tmp_path):
    ((file, _),) = photos((64, 48))
    plain, told = (
        answer(segmenter(tmp_path, 1, torch.sigmoid, **settings), file)
        for settings in ({}, {"scores": "softmax"})
    )
    assert (told, len(plain["classes"])) == (plain, 2)


def classes_last(x):
    return x.permute(0, 2, 3, 1)


@pytest.mark.parametrize(
    ("classes", "size", "labels"), [(3, (24, 32), 0), (5, (24, 32), 24), (32, (32, 32), 32)]
)
def test_classes_that_come_last_are_not_taken_for_rows(tmp_path, classes, size, labels):
    (file := tmp_path / "labels.json").write_text(str([f"c{i}" for i in range(labels)]))
    with pytest.raises(StartupError, match="come last, permute them"):
        segmenter(tmp_path, classes, classes_last, size, labels=file if labels else None)


@pytest.mark.parametrize("size", [(32, 32), (32, 48), (48, 32)])
def test_as_many_classes_as_the_map_has_rows_or_columns(tmp_path, size):
    (spec,) = segmenter(tmp_path, 32, torch.clone, size).info.outputs
    assert spec.shape == (-1, 32, *size)


@pytest.mark.parametrize(
    ("classes", "ending", "message"),
    [
        (1, lambda y: y.clamp(0, 1), "never negative.*--scores none if they are probabilities"),
        (1, lambda y: (y - y.amin((2, 3), True)) / 9, "never negative"),
        (1, lambda y: 255 * y.sigmoid(), "holds no probabilities"),
        (3, lambda y: (y - 3).sigmoid(), "some pixels are in no class"),
    ],
)
def test_a_map_that_holds_no_logits(tmp_path, classes, ending, message):
    with pytest.raises(StartupError, match=message):
        segmenter(tmp_path, classes, ending)


def test_a_map_that_ends_in_a_softmax(tmp_path):
    assert segmenter(tmp_path, 9, lambda y: y.softmax(1)).info.scores == "none"
