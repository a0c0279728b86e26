"""The recipe read from each kind of configuration gives what its library's own transform gives."""

import numpy as np
import pytest
import timm
import transformers
from PIL import Image

from pixrelay_predictor.formats import timm_models, transformers_models
from tests.predictor.small_models import PHOTO, levels_apart, our_tensor


@pytest.mark.parametrize("mode", ["center", "squash", "border"])
def test_timm_crop_modes(mode):
    about = {
        "input_size": (3, 160, 160),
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
        ("EfficientNet", {"rescale_offset": True, "rescale_factor": 1 / 127.5}),
    ],
)
def test_transformers_processors(tmp_path, family, options):
    processor = getattr(transformers, f"{family}ImageProcessor")(**options)
    processor.save_pretrained(tmp_path)
    recipe = transformers_models.recipe_of(tmp_path, 3)
    theirs = processor(Image.open(PHOTO), return_tensors="pt")["pixel_values"]
    assert np.shape(theirs)[1:] == recipe.shape
    assert levels_apart(our_tensor(recipe), theirs, recipe) < 1


def test_a_processor_without_a_fixed_size_gives_no_recipe(tmp_path):
    transformers.DetrImageProcessor().save_pretrained(tmp_path)
    assert transformers_models.recipe_of(tmp_path, 3) is None
