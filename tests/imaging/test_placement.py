"""Random boxes, through every mode and orientation into the tensor, and back."""

import io

import numpy as np
import pytest
import torch
from PIL import Image, ImageOps

from pixrelay.imaging.geometry import place
from pixrelay.imaging.masks import classes_in_photo, plane_in_photo
from pixrelay.imaging.recipe import Recipe
from tests.imaging.pictures import PREPROCESSOR, encode, exif
from tests.support.marks import large

RECIPES = [
    {"mode": "crop"},
    {"mode": "crop", "resize": 100, "rounding": "down"},
    {"mode": "squash"},
    {"mode": "pad"},
    {"mode": "pad", "antialias": False},
    {"mode": "fit"},
    {"mode": "fit", "multiple": 32, "rounding": "down"},
    {"mode": "fit", "enlarge": False},
    {"mode": "corner"},
    {"mode": "squash", "antialias": False, "interpolation": "bicubic"},
]


def extent(plane):
    return np.array(Image.fromarray(plane > 127).getbbox(), float)


@pytest.mark.parametrize("upright", [True, False])
@pytest.mark.parametrize(
    ("fields", "orientation"),
    [
        # In `make test`, each recipe meets two orientations, of which one swaps the sides.
        large(fields, orientation) if (number - orientation) % 4 else (fields, orientation)
        for number, fields in enumerate(RECIPES)
        for orientation in range(1, 9)
    ],
    ids=str,
)
def test_a_box_and_its_mask_come_back(fields, orientation, upright):
    random = np.random.default_rng([orientation, RECIPES.index(fields), upright])
    recipe = Recipe(size=(128, 160), background=0, upright=upright, **fields)
    for longest in (120, 600, 2400):  # enlarged, reduced, and decoded smaller
        size = random.integers(longest * 0.6, longest, 2)
        # Near enough to the middle to survive any crop.
        reach = size.min() * random.uniform(0.05, 0.3, (2, 2)) * [[-1], [1]]
        stored = Image.new("L", tuple(size))
        stored.paste(255, tuple((size / 2 + reach).astype(int).flat))
        data = encode(stored, "JPEG", exif=exif(orientation), quality=95)
        as_sent = np.asarray(ImageOps.exif_transpose(Image.open(io.BytesIO(data))))

        pixels, placement = PREPROCESSOR.prepare(data, recipe)
        assert pixels.shape[:0:-1] == placement.tensor
        expected = pytest.approx(extent(as_sent), abs=0.75 * max(placement.scale) + 0.5)
        assert placement.boxes_to_photo(extent(pixels[0])) == expected
        scores = np.stack([np.full_like(pixels[0], 127), pixels[0]]).astype(np.float32)
        masks = plane_in_photo(pixels[0], placement), classes_in_photo(scores, placement) == 1
        assert [mask.shape for mask in masks] == [as_sent.shape] * 2
        assert [extent(masks[0]), extent(masks[1] * 255)] == [expected] * 2


@pytest.mark.parametrize("classes", [2, 40, 300])
@pytest.mark.parametrize("size", [(301, 417), (9, 5), (1, 1)], ids=str)
def test_the_mask_is_that_of_enlarging_every_score(classes, size):
    scores = torch.randn(1, classes, 13, 22, generator=torch.Generator().manual_seed(classes))
    scores[:, 1, :7] += 9  # some tiles have one class, and some many
    expected = torch.nn.functional.interpolate(scores, size[::-1], mode="bilinear")[0].argmax(0)
    mask = classes_in_photo(scores[0].numpy(), place(size, 1, Recipe(mode="squash")))
    assert (mask != expected.numpy()).mean() < 1e-4


def test_what_a_crop_cut_off_has_no_class():
    mask = classes_in_photo(np.ones((2, 4, 4)), place((300, 100), 1, Recipe(size=50, resize=50)))
    assert mask[0].tolist() == [255] * 100 + [0] * 100 + [255] * 100


def test_a_fit_has_each_librarys_size():
    from torchvision.models.detection.transform import GeneralizedRCNNTransform
    from transformers.image_transforms import get_size_with_aspect_ratio

    transform = GeneralizedRCNNTransform(800, 1333, [0], [1]).eval()
    for width, height in np.random.default_rng(0).integers(200, 1500, (300, 2)).tolist():
        ours = [
            place((width, height), 1, Recipe(mode="fit", size=(800, 1333), rounding=rounding))
            for rounding in ("even", "down")
        ]
        resized, _ = transform.resize(torch.empty(1, height, width, device="meta"))
        theirs = [get_size_with_aspect_ratio((height, width), 800, 1333), resized.shape[1:]]
        assert [placement.tensor[::-1] for placement in ours] == theirs


@pytest.mark.parametrize("size", [(1, 5000), (5000, 1), (1, 1)], ids=str)
def test_a_strip_fits(size):
    recipe = Recipe(mode="fit", size=(100, 200))
    pixels, _ = PREPROCESSOR.prepare(encode(Image.new("RGB", size)), recipe)
    assert 0 < pixels.size <= 3 * 100 * 200
