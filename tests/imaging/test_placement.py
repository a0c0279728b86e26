"""Boxes, masks and keypoints, through every mode and orientation into the tensor, and back."""

import io
from typing import get_args

import numpy as np
import pytest
import torch
from PIL import Image, ImageDraw, ImageOps

from pixrelay.imaging.geometry import place
from pixrelay.imaging.instance_masks import patch_of
from pixrelay.imaging.masks import classes_in_photo, plane_in_photo
from pixrelay.imaging.recipe import Recipe
from pixrelay.imaging.run_lengths import empty
from pixrelay.model.facts import BoxDetails, MaskLayout
from pixrelay.model.info import ModelInfo
from pixrelay.protocol.request import Reply
from pixrelay.tasks.detection import Detection
from tests.imaging.pictures import PREPROCESSOR, encode, exif
from tests.support.marks import large
from tests.support.spatial import instance_mask, overlap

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
EACH_RECIPE_AND_ORIENTATION = pytest.mark.parametrize(
    ("fields", "orientation"),
    [
        # In `make test`, each recipe meets two orientations, of which one swaps the sides.
        large(fields, orientation) if (number - orientation) % 4 else (fields, orientation)
        for number, fields in enumerate(RECIPES)
        for orientation in range(1, 9)
    ],
    ids=str,
)


def extent(plane):
    return np.array(Image.fromarray(plane > 127).getbbox(), float)


@pytest.mark.parametrize("upright", [True, False])
@EACH_RECIPE_AND_ORIENTATION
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
        for layout in get_args(MaskLayout):
            entry = instance_in(pixels[0], layout, placement)
            assert entry["mask"]["size"] == [*as_sent.shape]
            # Ultralytics' way of cutting a mask, and torchvision's of pasting it, cost a pixel.
            slack = 0.75 * max(placement.scale) + 0.5 + (layout != "tensor")
            assert extent(instance_mask(entry) * 255) == pytest.approx(extent(as_sent), abs=slack)


def instance_in(plane, layout, placement, point=(0, 0)):
    """The answer of a detector that finds the plane's bright part, and gives it that keypoint."""
    box, chances = extent(plane), plane / np.float32(254)
    if layout == "prototypes":
        table = np.array([[[*box, 1, 0, 1]]])
        outputs = {"table": table, "prototypes": chances[None, None] - 0.5}
        details = BoxDetails(masks=layout)
    else:
        outputs = {"boxes": [box], "scores": [1], "labels": [0], "keypoints": [[[*point, 1]]]}
        outputs |= {"keypoints_scores": [[0]], "masks": [[chances]], "box_masks": [chances]}
        outputs |= {"mask_boxes": [[0, 0, *placement.tensor]]}
        outputs = {name: np.array([rows], np.float32) for name, rows in outputs.items()}
        details = BoxDetails(masks=layout, keypoints=(("dot",),))
    boxes = "yolov10" if layout == "prototypes" else "torchvision"
    info = ModelInfo("m", "detection", box_layout=boxes, box_details=details)
    ((entry,),) = Detection({}).answers(Reply(info, outputs, placements={0: placement}))
    return entry


@pytest.mark.parametrize("upright", [True, False])
@EACH_RECIPE_AND_ORIENTATION
def test_a_keypoint_and_a_lopsided_mask_come_back(fields, orientation, upright):
    """A triangle, unlike a box, shows a mask that is mirrored in its place."""
    random = np.random.default_rng([orientation, RECIPES.index(fields), upright])
    recipe = Recipe(size=(128, 160), background=0, upright=upright, **fields)
    size = random.integers(150, 400, 2)
    corners = size / 2 + size.min() * np.array([(-0.3, -0.3), (0.3, -0.2), (-0.1, 0.3)])
    x, y = size / 2 + size.min() * random.uniform(0.1, 0.25, 2)
    stored = Image.new("RGB", tuple(size))
    ImageDraw.Draw(stored).polygon([*corners.flat], "red")
    stored.paste((0, 255, 0), (int(x) - 4, int(y) - 4, int(x) + 4, int(y) + 4))
    data = encode(stored, "PNG", exif=exif(orientation))
    as_sent = np.asarray(ImageOps.exif_transpose(Image.open(io.BytesIO(data))))

    pixels, placement = PREPROCESSOR.prepare(data, recipe)
    for layout in get_args(MaskLayout):
        entry = instance_in(pixels[0], layout, placement, centre(pixels[1]))
        assert overlap(instance_mask(entry), as_sent[..., 0] > 127) > 0.9
    (point,) = entry["keypoints"]
    assert (point["x"], point["y"]) == pytest.approx(centre(as_sent[..., 1]), abs=1)


def centre(plane):
    rows, columns = np.indices(plane.shape) + 0.5
    return np.average(columns, weights=plane), np.average(rows, weights=plane)


@pytest.mark.parametrize("size", [(301, 417), (2000, 30), (9, 5), (1, 1)], ids=str)
def test_an_instances_mask_is_that_of_enlarging_its_map(size):
    scores = torch.randn(1, 1, 13, 22, generator=torch.Generator().manual_seed(3)) + 0.5
    expected = torch.nn.functional.interpolate(scores, size[::-1], mode="bilinear")[0, 0] > 0
    whole, placement = np.array([(0, 0), size]), place(size, 1, Recipe(mode="squash"))
    patch = patch_of(scores[0].numpy(), np.ones(1), 0, whole, whole, placement)
    mask = instance_mask({"mask": patch.run_lengths() or empty(size)})
    assert (mask != expected.numpy()).mean() < 1e-4
    assert np.diff(mask.T.ravel()).sum() <= patch.most_edges()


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
