"""What `--task embedding` and a two-tower model's `--labels` build, against each library."""

import string

import numpy as np
import pytest
import timm
import torch
import torchvision
import transformers
from PIL import Image

from pixrelay.errors import StartupError
from pixrelay.protocol.request import Reply
from pixrelay.settings import ModelSettings
from pixrelay.tasks import task_of
from pixrelay_predictor.optimize import optimize
from tests.predictor.small_models import PHOTO, exported, levels_apart, load, our_tensor, run
from tests.support.tasks import towers_folder
from tests.support.towers import TOWER, VISION, shared_reference


def answer(model, **options):
    reply = Reply(model.info, run(model, our_tensor(model.info.recipe)))
    return task_of(model.info)(options).answers(reply)[0]


def assert_embeds(model, library):
    expected = library(torch.from_numpy(our_tensor(model.info.recipe))).detach().flatten()
    assert (model.info.labels, model.info.platform) == (None, "openvino")
    np.testing.assert_allclose(answer(model, normalize="false"), expected, rtol=1e-3, atol=1e-4)
    np.testing.assert_allclose(answer(model), expected / expected.norm(), atol=1e-4)


def test_timm_and_the_cache_of_its_classifier(tmp_path):
    library, spec = timm.create_model("test_resnet", num_classes=2).eval(), tmp_path / "model"
    timm.models.save_for_hf(library, spec, {"label_names": ["a", "b"]}, safe_serialization=True)
    assert load(spec, cache_dir=tmp_path).info.labels
    library.reset_classifier(0)
    assert_embeds(load(spec, cache_dir=tmp_path, task="embedding"), library)


@pytest.mark.large
def test_a_published_timm_model_and_the_cache_of_its_classifier(tmp_path):
    spec = "timm/resnet18.a1_in1k"
    assert load(spec, cache_dir=tmp_path).info.labels
    library = timm.create_model(f"hf-hub:{spec}", pretrained=True, num_classes=0).eval()
    assert_embeds(load(spec, cache_dir=tmp_path, task="embedding"), library)


def test_a_timm_model_without_a_head_is_an_embedder(tmp_path):
    library = timm.create_model("test_resnet", num_classes=0).eval()
    timm.models.save_for_hf(library, tmp_path, safe_serialization=True)
    assert_embeds(load(tmp_path), library)


@pytest.mark.large
def test_torchvision(tmp_path):
    library = torchvision.models.resnet18(num_classes=3).eval()
    torch.save(library.state_dict(), weights := tmp_path / "weights.pth")
    library.fc = torch.nn.Identity()
    assert_embeds(load("torchvision:resnet18", weights=weights, task="embedding"), library)


def test_a_transformers_classifier(tmp_path):
    config = transformers.ResNetConfig(embedding_size=8, hidden_sizes=[8, 16], depths=[1, 1])
    transformers.ResNetForImageClassification(config).save_pretrained(tmp_path)
    transformers.ViTImageProcessor().save_pretrained(tmp_path)
    library = transformers.AutoModel.from_pretrained(tmp_path)
    assert_embeds(load(tmp_path, task="embedding"), lambda images: library(images).pooler_output)


def test_the_tokens_that_an_embedder_does_not_serve_are_not_computed(tmp_path):
    transformers.Dinov2Model(transformers.Dinov2Config(**VISION)).save_pretrained(tmp_path / "m")
    transformers.BitImageProcessor().save_pretrained(tmp_path / "m")
    library = transformers.AutoModel.from_pretrained(tmp_path / "m")
    embedder, raw = (
        load(tmp_path / "m", task=task, cache_dir=tmp_path, max_batch_size=1)
        for task in (None, "raw")
    )
    assert_embeds(embedder, lambda images: library(images).pooler_output)
    assert [len(model.engine.engine._graph.outputs) for model in (embedder, raw)] == [1, 2]


class Two(torch.nn.Module):
    def forward(self, images):
        return {"mean": images.mean((2, 3)), "most": images.amax((2, 3))}


def test_an_output_that_does_not_fit_stops_start_up(tmp_path):
    with pytest.raises(StartupError, match=r"\[N, D\].* output-0 \[-1, 3, 32, 32\]"):
        load(exported(tmp_path, torch.nn.ReLU()), task="embedding", recipe="imagenet")
    with pytest.raises(StartupError, match=r"several outputs.*mean \[-1, 3\], most"):
        load(file := exported(tmp_path, Two()), task="embedding", recipe="imagenet")
    (config := tmp_path / "model.yaml").write_text(
        "task: Embedding\nrecipe: imagenet\noutputs: [{name: most, shape: [-1, 3]}]"
    )
    assert_embeds(load(file, config=config), lambda images: images.amax((2, 3)))


def test_a_classifiers_folder_is_no_embedder(tiny_folder):
    with pytest.raises(StartupError, match="scores of classes, which are no embedding"):
        load(tiny_folder, task="embedding")


@pytest.mark.large
def test_the_folder_of_a_classifier_without_labels_is_no_embedder(tmp_path):
    torch.save(torchvision.models.resnet18(num_classes=3).state_dict(), file := tmp_path / "w.pth")
    optimize(ModelSettings(model=("torchvision:resnet18",), weights=file), tmp_path / "o", None, 0)
    with pytest.raises(StartupError, match="scores of classes, which are no embedding"):
        load(tmp_path / "o", task="embedding")


def test_a_tower_with_a_head_takes_labels_as_names(tmp_path):
    config = transformers.SiglipConfig(text_config=TOWER, vision_config=VISION, num_labels=2)
    transformers.SiglipForImageClassification(config).save_pretrained(tmp_path)
    transformers.SiglipImageProcessor().save_pretrained(tmp_path)
    (labels := tmp_path / "labels.txt").write_text("cat\ndog")
    info = load(tmp_path, labels=labels, engine="torch").info
    assert (info.labels, "texts" in info.origins) == (("cat", "dog"), False)


@pytest.fixture(params=["CLIP", "Siglip"])
def towers(request, tmp_path_factory):
    return towers_folder(tmp_path_factory, request.param)


@pytest.mark.parametrize(
    ("towers", "platform"),
    [
        ("CLIP", "openvino"),
        ("Siglip", "torch"),
        pytest.param("Siglip", "openvino", marks=pytest.mark.large),
    ],
    indirect=["towers"],
)
def test_two_towers_classify_as_their_pipeline_does(towers, platform, tmp_path):
    """The second list must not find the first one's conversion, and the third is read in parts."""
    many = [first + second for first in "abc" for second in string.ascii_lowercase]
    cases = (["a cup", "an old dog"], platform), (["zebra", "tea"], platform), (many, "torch")
    for number, (labels, expected) in enumerate(cases):
        (file := tmp_path / f"{number}.txt").write_text("\n".join(labels))
        engine = "auto" if expected == "openvino" else expected
        model = load(towers, labels=file, engine=engine, cache_dir=tmp_path)
        assert model.info.platform == expected
        ours = {entry["label"]: entry["score"] for entry in answer(model, top_k="99")}
        theirs = shared_reference(towers).scores(PHOTO, labels)
        assert ours == pytest.approx(theirs, rel=5e-3)
        assert max(theirs.values()) > 1.02 * min(theirs.values())


@pytest.mark.large
def test_the_published_siglip_classifies_as_its_pipeline_does(tmp_path):
    repo, labels = "google/siglip-base-patch16-224", ["a cup of coffee", "a cup of tea", "a dog"]
    (file := tmp_path / "labels.txt").write_text("\n".join(labels))
    model = load(repo, labels=file, cache_dir=tmp_path)
    pipeline = transformers.pipeline("zero-shot-image-classification", repo)
    theirs = {entry["label"]: entry["score"] for entry in pipeline(Image.open(PHOTO), labels)}
    assert [entry["label"] for entry in answer(model)] == [*theirs] == labels
    # Its logits are cosines times 117, which magnifies a level's rounding. So we compare halves.
    pixels = pipeline.image_processor(Image.open(PHOTO), return_tensors="pt").pixel_values
    assert levels_apart(our_tensor(model.info.recipe), pixels, model.info.recipe) < 1
    (entries,) = task_of(model.info)({}).answers(Reply(model.info, run(model, pixels.numpy())))
    assert {e["label"]: e["score"] for e in entries} == pytest.approx(theirs, rel=5e-3)


@pytest.mark.parametrize("engine", ["torch", pytest.param("auto", marks=pytest.mark.large)])
def test_two_towers_embed(towers, engine):
    """The tests of texts already compare both families' photos on OpenVINO."""
    library = shared_reference(towers).model
    model = load(towers, engine=engine)
    images, text = torch.from_numpy(our_tensor(model.info.recipe)), torch.ones(1, 1).long()
    expected = library(pixel_values=images, input_ids=text).image_embeds[0].detach()
    np.testing.assert_allclose(answer(model), expected, atol=1e-4)


@pytest.mark.parametrize(
    "towers", ["CLIP", pytest.param("Siglip", marks=pytest.mark.large)], indirect=True
)
def test_encoded_labels_are_not_renamed(towers, tmp_path):
    (made := tmp_path / "made.txt").write_text("cat\ndog")
    (other := tmp_path / "other.txt").write_text("tea\ncoffee")
    optimize(ModelSettings(model=(str(towers),), labels=made), tmp_path / "o", None, 0)
    assert load(tmp_path / "o").info.labels == ("cat", "dog")
    with pytest.raises(StartupError, match="labels are encoded in it"):
        load(tmp_path / "o", labels=other)
