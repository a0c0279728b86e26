"""The recipe read from each kind of configuration gives what its library's own transform gives."""

import io
import json

import numpy as np
import pytest
import timm
import transformers
from PIL import Image

from pixrelay.errors import StartupError
from pixrelay_predictor.analysis.photos import tensor_of
from pixrelay_predictor.formats.hub import processors, timm_models
from tests.predictor.small_models import PHOTO, levels_apart, load, our_tensor


@pytest.mark.parametrize("mode", ["center", "squash", "border"])
@pytest.mark.parametrize("size", [(160, 160), (256, 128), (128, 256)])
def test_timm_crop_modes(mode, size):
    about = {
        "input_size": (3, *size),
        "crop_pct": 0.9,
        "crop_mode": mode,
        "interpolation": "bicubic",
        "mean": (0.4, 0.5, 0.6),
        "std": (0.2, 0.3, 0.4),
    }
    recipe = timm_models.recipe_of(about)
    theirs = timm.data.create_transform(**about)(Image.open(PHOTO))
    assert levels_apart(our_tensor(recipe), theirs, recipe) < 1


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("ViT", {}),
        ("DeiT", {}),
        ("Beit", {}),
        ("CLIP", {}),
        ("Siglip", {}),
        ("Levit", {}),
        ("PoolFormer", {}),
        ("MobileNetV2", {}),
        ("MobileViT", {}),
        ("ConvNext", {"size": {"shortest_edge": 384}}),
        ("EfficientNet", {}),
        ("Donut", {"size": {"height": 320, "width": 240}}),
        ("DPT", {}),
        ("EfficientNet", {"rescale_offset": True, "rescale_factor": 1 / 127.5}),
    ],
)
def test_transformers_processors(tmp_path, family, options):
    processor = getattr(transformers, f"{family}ImageProcessor")(**options)
    processor.save_pretrained(tmp_path)
    recipe, problem = processors.recipe_of(tmp_path, 3)
    assert not problem
    theirs = processor(Image.open(PHOTO), return_tensors="pt")["pixel_values"]
    assert np.shape(theirs)[1:] == recipe.shape
    assert levels_apart(our_tensor(recipe), theirs, recipe) < 1


@pytest.mark.parametrize(
    ("family", "options", "problem"),
    [
        ("Detr", {"size": {"max_height": 99, "max_width": 64}}, "gives no fixed size"),
        ("ViT", {"do_resize": False}, "makes [3, 375, 500] of a photo of 500 x 375"),
        ("DPT", {"keep_aspect_ratio": True}, "makes [3, 384, 512]"),
        ("Llama4", {"size": {"height": 96, "width": 96}}, ", 3, 96, 96] of a photo"),
        ("Owlv2", {"size": {"height": 96, "width": 96}}, "levels of 255"),
        ("Donut", {"size": {"height": 320, "width": 240}, "do_align_long_axis": True}, "levels"),
        ("Nougat", {"size": {"height": 320, "width": 240}}, "levels of 255"),
    ],
)
def test_a_processor_that_no_recipe_matches(tmp_path, family, options, problem):
    getattr(transformers, f"{family}ImageProcessor")(**options).save_pretrained(tmp_path)
    assert problem in processors.recipe_of(tmp_path, 3)[1]


SQUARE, BOX = {"height": 384, "width": 384}, {"max_height": 200, "max_width": 200}


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("RfDetr", {"size": SQUARE}),
        ("PPDocLayoutV2", {"size": SQUARE}),
        ("DepthPro", {"size": {"height": 1100, "width": 1100}}),
        ("Detr", {"size": BOX}),
        ("Detr", {"size": BOX, "pad_size": {"height": 200, "width": 200}}),
        ("RfDetr", {"size": BOX | {"max_width": 300}, "pad_size": SQUARE}),
    ],
)
def test_a_sharp_and_large_photo_is_within_a_level(tmp_path, family, options):
    processor = getattr(transformers, f"{family}ImageProcessor")(**options)
    processor.save_pretrained(tmp_path)
    recipe, problem = processors.recipe_of(tmp_path, 3)
    assert not problem
    picture = Image.fromarray(np.tile(Image.open(PHOTO), (7, 4, 1)))
    picture.save(file := io.BytesIO(), "BMP")
    theirs = processor(picture, return_tensors="pt")["pixel_values"]
    assert levels_apart(tensor_of(file.getvalue(), recipe), theirs, recipe) < 1


def test_a_processor_with_code_of_its_own_is_not_taken_for_the_built_in_one(tmp_path):
    transformers.ViTImageProcessor().save_pretrained(tmp_path)
    file, code = tmp_path / "preprocessor_config.json", {"AutoImageProcessor": "mine.Processor"}
    file.write_text(json.dumps(json.loads(file.read_text()) | {"auto_map": code}))
    assert "mine.Processor" in processors.recipe_of(tmp_path, 3)[1]


def small_vit(folder):
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    config = transformers.ViTConfig(**sizes, intermediate_size=8)
    transformers.ViTForImageClassification(config).save_pretrained(folder)


def test_an_unmatched_processor_stops_start_up_until_the_config_decides(tmp_path):
    small_vit(tmp_path)
    transformers.ViTImageProcessor(do_resize=False).save_pretrained(tmp_path)
    (unrelated := tmp_path / "unrelated.yaml").write_text("labels: [a, b]")
    for config in (None, unrelated):
        with pytest.raises(StartupError, match=r"no recipe matches its ViT.*--recipe"):
            load(tmp_path, engine="torch", config=config)
    (config := tmp_path / "c.yaml").write_text("recipe: {mode: squash}")
    assert load(tmp_path, engine="torch", config=config).info.recipe.mean == (0.5, 0.5, 0.5)


def test_a_processor_that_was_saved_with_its_tokenizer(tmp_path):
    small_vit(tmp_path)
    (words := tmp_path / "words").mkdir()
    (words / "vocab.json").write_text('{"<|startoftext|>": 0, "<|endoftext|>": 1}')
    (words / "merges.txt").write_text("#version: 0.2\n")
    tokenizer = transformers.CLIPTokenizer.from_pretrained(words)
    processor = transformers.CLIPProcessor(transformers.CLIPImageProcessor(), tokenizer)
    processor.save_pretrained(tmp_path)
    recipe = load(tmp_path, engine="torch").info.recipe
    theirs = processor(images=Image.open(PHOTO), return_tensors="pt")["pixel_values"]
    assert levels_apart(our_tensor(recipe), theirs, recipe) < 1
