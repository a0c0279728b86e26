"""Exports that have their library's files beside them, against that library."""

import json
import sys
import warnings

import numpy as np
import pytest
import timm
import torch
import transformers
from PIL import Image

from pixrelay.errors import StartupError
from pixrelay.imaging.preprocess import Preprocessor, normalise
from pixrelay.protocol.request import Reply
from pixrelay.settings import ModelSettings
from pixrelay.tasks import task_of
from pixrelay_predictor.optimize import optimize
from pixrelay_predictor.storage.urls import _companions
from tests.predictor.small_models import PHOTO, convnet, exported, load, run, traced

pytestmark = pytest.mark.warm_starts
SIZES = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
SIZES |= {"num_attention_heads": 2, "patch_size": 8, "initializer_range": 0.3}
NAMES = {0: "cat", 1: "dog", 2: "bird"}
PROCESSOR = {"size": {"height": 32, "width": 32}}


class Outputs(torch.nn.Module):
    def __init__(self, model, names):
        super().__init__()
        self.model, self.names = model, names

    def forward(self, images):
        outputs = self.model(pixel_values=images)
        return tuple(outputs[name] for name in self.names)


class Normalise(torch.nn.Module):
    def forward(self, images):
        return (images - 0.5) / 0.25


def write_onnx(module, file, names=("logits",), image="pixel_values"):
    file.parent.mkdir(exist_ok=True)
    with warnings.catch_warnings(action="ignore"):
        example = (torch.rand(1, 3, 32, 32),)
        options = {"input_names": [image], "output_names": names, "verbose": False}
        torch.onnx.export(module.eval(), example, file, **options)
    return file


def answer(model, **options):
    pixels, placement = Preprocessor(10**8).prepare(PHOTO.read_bytes(), model.info.recipe)
    outputs = run(model, normalise(pixels, model.info.recipe)[None])
    reply = Reply(model.info, outputs, placements={0: placement})
    return task_of(model.info)(options).answers(reply)[0]


def scores(entries):
    return {entry["label"]: float(entry["score"]) for entry in entries}


@pytest.fixture(scope="module")
def vit(tmp_path_factory):
    """A multi-label classifier, its pipeline's scores, and its ONNX file."""
    torch.manual_seed(0)
    problem = {"id2label": NAMES, "problem_type": "multi_label_classification"}
    config = transformers.ViTConfig(image_size=32, **SIZES, **problem)
    model = transformers.ViTForImageClassification(config).eval()
    processor = transformers.ViTImageProcessor(**PROCESSOR)
    pipeline = transformers.pipeline("image-classification", model, image_processor=processor)
    folder = tmp_path_factory.mktemp("vit")
    model.config.architectures = ["ViTForImageClassification"]
    model.config.save_pretrained(folder)
    processor.save_pretrained(folder)
    module = Outputs(model, ["logits"]).eval()
    write_onnx(module, folder / "model.onnx")
    return module, scores(pipeline(Image.open(PHOTO))), folder


def copy(folder, to, *patterns):
    to.mkdir(exist_ok=True)
    for file in (file for pattern in patterns for file in folder.glob(pattern)):
        (to / file.name).write_bytes(file.read_bytes())


@pytest.mark.parametrize(("inside", "spec"), [("", ""), ("onnx", "onnx/model.onnx")])
def test_an_onnx_file_answers_as_the_pipeline_does(vit, tmp_path, inside, spec):
    _, expected, folder = vit
    copy(folder, tmp_path, "*.json")
    copy(folder, tmp_path / inside, "model.onnx*")
    assert scores(answer(load(tmp_path / spec))) == pytest.approx(expected, abs=5e-3)


@pytest.mark.parametrize("save", [exported, traced])
def test_so_do_torchs_own_exports(vit, tmp_path, save):
    module, expected, folder = vit
    copy(folder, tmp_path, "*.json")
    model = load(save(tmp_path, module, (2, 3, 32, 32)), engine="torch")
    assert scores(answer(model)) == pytest.approx(expected, abs=5e-3)


def test_a_changed_file_is_not_served_from_the_cache(vit, tmp_path):
    copy(vit[2], tmp_path, "*.json")
    file = exported(tmp_path, convnet())
    for mean in (0.25, 0.75):
        transformers.ViTImageProcessor(image_mean=[mean] * 3, **PROCESSOR).save_pretrained(tmp_path)
        assert load(file, cache_dir=tmp_path / "cache").info.recipe.mean == (mean,) * 3


def test_without_transformers_the_file_is_named_and_no_levels_are_guessed(
    vit, tmp_path, monkeypatch
):
    module, expected, folder = vit
    copy(folder, tmp_path, "*.json")
    file = exported(tmp_path, module)
    monkeypatch.setitem(sys.modules, "transformers.models.auto.image_processing_auto", None)
    monkeypatch.delitem(sys.modules, "pixrelay_predictor.formats.hub.processors", False)
    for recipe in (None, "{mode: squash}", "{mode: squash, mean: 0.5}"):
        with pytest.raises(
            StartupError, match=r"preprocessor_config.json .*transformers is missing"
        ):
            load(file, engine="torch", recipe=recipe)
    model = load(file, engine="torch", recipe="{mode: squash, mean: 0.5, std: 0.5}")
    assert scores(answer(model)) == pytest.approx(expected, abs=5e-3)


def test_an_export_that_came_without_its_files(vit, tmp_path):
    copy(vit[2], tmp_path, "model.onnx*")
    with pytest.raises(StartupError, match=r"preprocessor_config.json .* does not lie beside it"):
        load(tmp_path, task="classification")


def test_a_model_that_also_normalises_by_itself_has_two_readings(vit, tmp_path):
    copy(vit[2], tmp_path, "*.json")
    module = torch.nn.Sequential(Normalise(), convnet()).eval()
    with pytest.raises(StartupError, match="also prepares photos by itself"):
        load(exported(tmp_path, module), engine="torch")


def test_an_export_of_another_size_keeps_the_levels(vit, tmp_path):
    copy(vit[2], tmp_path, "model.onnx*", "config.json")
    transformers.ViTImageProcessor().save_pretrained(tmp_path)
    with pytest.raises(StartupError, match=r"makes \[3, 224, 224\], but the model takes"):
        load(tmp_path)
    model = load(tmp_path, recipe="{size: 32}")
    assert scores(answer(model)) == pytest.approx(vit[1], abs=5e-3)


def test_levels_that_are_left_behind_must_be_stated_again(tmp_path):
    file = exported(tmp_path, convnet())
    transformers.ViTImageProcessor().save_pretrained(tmp_path)
    optimize(ModelSettings(model=(str(file),)), folder := tmp_path / "folder", None, 0)
    with pytest.raises(StartupError, match="State both mean and std"):
        load(folder, recipe="{size: 32}")
    assert load(folder, recipe="{size: 32, mean: 0.5, std: 0.5}").info.recipe.mean == (0.5,) * 3


def test_callers_are_not_told_where_the_files_lie(tmp_path):
    (tmp_path / "preprocessor_config.json").write_text('{"size": 32, "mean": 0.5}')
    properties = load(exported(tmp_path, convnet()), engine="torch").info.to_metadata()[
        "properties"
    ]
    assert "preprocessor_config.json beside it" in properties["recipe_problem"]
    assert str(tmp_path) not in properties["recipe_problem"]


@pytest.mark.parametrize("text", ['{"architecture": "mine", "epochs": 3}', "[1]", "// notes"])
def test_a_trainers_config_json_is_not_the_models(tmp_path, text):
    (tmp_path / "config.json").write_text(text)
    model = load(exported(tmp_path, convnet()), engine="torch", recipe="{mode: squash}")
    assert (model.info.labels, model.info.recipe.mode) == (None, "squash")


def test_timms_config(tmp_path):
    torch.manual_seed(0)
    module = timm.create_model("test_efficientnet", num_classes=3).eval()
    module.classifier.weight.data *= 1000
    timm.models.save_for_hf(module, tmp_path, {"label_names": [*NAMES.values()]})
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(module))
    images = transform(Image.open(PHOTO))[None]
    expected = dict(zip(NAMES.values(), module(images).softmax(1)[0].tolist(), strict=True))
    model = load(exported(tmp_path, module, images.shape), engine="torch")
    assert scores(answer(model)) == pytest.approx(expected, abs=5e-3)
    assert model.info.recipe.mean == module.pretrained_cfg["mean"]


def test_a_detector_gets_its_layout(tmp_path):
    torch.manual_seed(0)
    sizes = SIZES | {"image_size": [32, 32], "num_detection_tokens": 4}
    model = transformers.YolosForObjectDetection(transformers.YolosConfig(id2label=NAMES, **sizes))
    model.config.architectures = ["YolosForObjectDetection"]
    model.config.save_pretrained(tmp_path)
    (processor := transformers.DetrImageProcessor(**PROCESSOR)).save_pretrained(tmp_path)
    names = "logits", "pred_boxes"
    write_onnx(Outputs(model, names), tmp_path / "model.onnx", names)
    photo = Image.open(PHOTO)
    outputs = model(processor(photo, return_tensors="pt").pixel_values)
    (theirs,) = processor.post_process_object_detection(outputs, 0, [photo.size[::-1]])
    best = theirs["scores"].argmax()
    ours = answer(load(tmp_path), threshold="0")[0]
    assert ours["label"] == NAMES[int(theirs["labels"][best])]
    assert ours["score"] == pytest.approx(theirs["scores"][best].item(), abs=0.01)
    box = np.clip(theirs["boxes"][best].tolist(), 0, photo.size * 2)
    np.testing.assert_allclose([*ours["box"].values()], box, atol=5)


def test_the_steps_of_sentence_transformers_are_not_left_out(vit, tmp_path):
    copy(vit[2], tmp_path, "*")
    (tmp_path / "modules.json").write_text(json.dumps([]))
    with pytest.raises(StartupError, match=r"modules\.json beside it"):
        load(tmp_path / "model.onnx", task="embedding")


@pytest.mark.parametrize("name", ["model.onnx", "onnx/model.onnx", "model.pt2", "model.pt"])
def test_a_bucket_is_asked_for_the_same_files(name):
    assert {"preprocessor_config.json", "config.json", "modules.json"} <= {*_companions(name)}
