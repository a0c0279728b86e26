"""The tensor is within a mean of 1/255 of what the model's own library makes."""

import io
import tracemalloc
from functools import partial

import numpy as np
import pytest
from PIL import Image, ImageOps

from pixrelay.imaging.geometry import Span
from pixrelay.imaging.recipe import Recipe
from pixrelay.imaging.resample import sample
from tests.imaging.pictures import COFFEE, PREPROCESSOR, encode, error, exif, levels, photo, tensor

SHAPES = [(500, 375), (333, 500), (343, 256), (90, 61), (224, 224), (1500, 1001)]


@pytest.fixture(scope="module")
def tv():
    return pytest.importorskip("torchvision.transforms")


@pytest.fixture(scope="module", params=SHAPES, ids=str)
def jpeg(request):
    return encode(photo(*request.param), "JPEG", quality=90)


def opened(data):
    return Image.open(io.BytesIO(data)).convert("RGB")


def off_by(data, recipe, expected):
    """In levels of 255, for a reference that is normalised as the recipe is."""
    difference = np.abs(tensor(data, recipe) - np.asarray(expected))
    return (difference * np.reshape(recipe.std, (-1, 1, 1))).mean() * 255


@pytest.mark.parametrize("interpolation", ["bilinear", "bicubic"])
@pytest.mark.parametrize("channels", ["RGB", "L"])
def test_without_antialiasing_matches_torch(tv, jpeg, interpolation, channels):
    recipe = Recipe(resize=256, interpolation=interpolation, antialias=False, channels=channels)
    steps = [
        tv.ToTensor(),
        tv.Resize(256, tv.InterpolationMode(interpolation), antialias=False),
        tv.CenterCrop(224),
        tv.Normalize(recipe.mean, recipe.std),
    ]
    picture = opened(jpeg).convert(channels)
    assert off_by(encode(picture, "PNG"), recipe, tv.Compose(steps)(picture)) < 1


@pytest.mark.parametrize("mode", ["RGB", "L", "CMYK"])
@pytest.mark.parametrize("size", [(90, 61), (1, 200), (200, 1), (1, 1), (7, 5)], ids=str)
def test_bilinear_sampling_of_any_window_is_within_a_level(mode, size):
    (width, height), chance = size, np.random.default_rng(0)
    pixels = chance.integers(256, size=(height, width, len(mode)), dtype=np.uint8)
    image = Image.frombytes(mode, size, pixels.tobytes())
    for start, stop in (0, 1), (0.37, 0.81):
        x, y = Span(start * width, stop * width, 20), Span(start * height, stop * height, 45)
        expected = pixels
        for axis, span in enumerate((y, x)):
            centres = span.start + (np.arange(span.length) + 0.5) * span.ratio - 0.5
            along = partial(np.interp, centres, range(pixels.shape[axis]))
            expected = np.apply_along_axis(along, axis, expected)
        assert np.abs(np.atleast_3d(sample(image, x, y, "bilinear")) - expected).max() <= 1


@pytest.mark.parametrize("orientation", range(2, 9))
def test_bilinear_sampling_rounds_a_turned_photo_as_an_upright_one(orientation):
    file = encode(photo(150, 83), "PNG", exif=exif(orientation))
    upright = encode(ImageOps.exif_transpose(Image.open(io.BytesIO(file))), "PNG")
    for size in 64, 256:
        recipe = Recipe(size=size, mode="pad", antialias=False)
        ours, expected = (PREPROCESSOR.prepare(each, recipe).pixels for each in (file, upright))
        assert (ours != expected).mean() < 0.001


def test_bilinear_sampling_copies_little_of_a_very_wide_image():
    image = Image.new("L", (300_000, 64))
    tracemalloc.start()
    try:
        sample(image, Span(0, image.width, 32), Span(0, image.height, 32), "bilinear")
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < image.width * image.height / 4


@pytest.mark.parametrize(
    "interpolation", ["nearest", "box", "bilinear", "hamming", "bicubic", "lanczos"]
)
@pytest.mark.parametrize(
    ("fields", "resize"),
    [
        ({}, 256),
        ({"resize": 232}, 232),
        ({"resize": (250, 300), "size": (224, 199)}, (250, 300)),
        ({"resize": 256, "size": (224, 160)}, 256),
        ({"resize": 201, "background": 0}, 201),
        ({"mode": "squash", "size": (128, 200)}, (128, 200)),
    ],
    ids=str,
)
def test_matches_torchvision(tv, jpeg, fields, resize, interpolation):
    recipe = Recipe(interpolation=interpolation, **fields)
    steps = [
        tv.Resize(resize, tv.InterpolationMode(interpolation)),
        tv.CenterCrop(recipe.size),
        tv.ToTensor(),
        tv.Normalize(recipe.mean, recipe.std),
    ]
    assert off_by(jpeg, recipe, tv.Compose(steps)(opened(jpeg))) < 1


@pytest.mark.parametrize(
    ("crop_mode", "crop_pct", "fields"),
    [
        ("center", 0.95, {"resize": 235}),
        ("center", 0.875, {"size": (224, 160)}),
        ("squash", 0.95, {"mode": "squash", "resize": 235}),
        ("border", 1.0, {"mode": "pad", "background": (124, 116, 104)}),
        ("border", 0.95, {"mode": "pad", "resize": 235, "background": (124, 116, 104)}),
    ],
)
def test_matches_timm(jpeg, crop_mode, crop_pct, fields):
    recipe = Recipe(interpolation="bicubic", **fields)
    transform = pytest.importorskip("timm.data").create_transform(
        recipe.shape, interpolation="bicubic", crop_mode=crop_mode, crop_pct=crop_pct
    )
    assert off_by(jpeg, recipe, transform(opened(jpeg))) < 1


def test_matches_hugging_face(jpeg):
    processor = pytest.importorskip("transformers").BitImageProcessor(size={"shortest_edge": 256})
    recipe = Recipe(
        interpolation="bicubic", rounding="down", mean=processor.image_mean, std=processor.image_std
    )
    assert off_by(jpeg, recipe, processor(opened(jpeg))["pixel_values"][0]) < 1


@pytest.mark.parametrize("size", [(743, 1001), (1487, 1493), (2979, 2973)], ids=str)
def test_a_detailed_photo_survives_scaled_decoding(tv, size):
    """Just past each scale's threshold, with sides that are no multiple of the scale."""
    tiles = np.tile(Image.open(COFFEE), (8, 6, 1))[: size[1], : size[0]]
    data = encode(Image.fromarray(tiles), "JPEG", exif=exif(7))
    upright = ImageOps.exif_transpose(Image.open(io.BytesIO(data)))
    expected = tv.CenterCrop(112)(tv.Resize(128)(upright))
    assert error(levels(data, 112, mode="crop"), expected) < 1


@pytest.mark.parametrize("mode", ["crop", "squash", "pad"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_turning_after_the_crop_equals_turning_before(orientation, mode):
    stored = encode(photo(343, 257), exif=exif(orientation))
    upright = encode(ImageOps.exif_transpose(Image.open(io.BytesIO(stored))))
    assert error(levels(stored, (99, 120), mode=mode), levels(upright, (99, 120), mode=mode)) < 0.3


@pytest.mark.parametrize("interpolation", ["bilinear", "bicubic", "lanczos"])
def test_enlarging_where_pixel_centres_coincide(tv, interpolation):
    """The SIMD resizer has crashed on this: at a factor of 3, every third kernel is one tap."""
    for width in range(76, 84):
        image = photo(width, 75)
        resized = tv.Resize(225, tv.InterpolationMode(interpolation))(image)
        actual = levels(encode(image), 223, mode="crop", resize=225, interpolation=interpolation)
        assert error(actual, tv.CenterCrop(223)(resized)) < 1


def test_a_steep_reduction_matches(tv):
    image = photo(2500, 2100)
    assert error(levels(encode(image, "BMP"), 28), tv.Resize((28, 28))(image)) < 1


def test_channels_and_layout():
    data, rgb = encode(photo()), np.asarray(photo())
    assert error(levels(data, channels="BGR"), rgb[..., ::-1]) == 0
    assert error(levels(data, layout="CHW"), rgb.transpose(2, 0, 1)) == 0
    assert error(levels(data, channels="L")[..., 0], photo().convert("L")) == 0


@pytest.mark.parametrize("fields", [{}, {"channels": "BGR", "layout": "HWC"}, {"channels": "L"}])
def test_the_preview_is_the_crop(fields):
    recipe = Recipe(size=(48, 64), mode="squash", **fields)
    shown = Image.open(io.BytesIO(PREPROCESSOR.prepare(encode(photo()), recipe).to_png(recipe)))
    assert shown.tobytes() == photo().convert("L" if recipe.channels == "L" else "RGB").tobytes()


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize("fields", [{}, {"mode": "squash"}, {"mode": "pad"}, {"resize": 100}])
def test_the_placement_maps_a_mark_back_to_the_upright_photo(orientation, fields):
    stored = Image.new("RGB", (1800, 1100))
    stored.paste("white", (700, 620, 780, 700))
    data = encode(stored, "JPEG", exif=exif(orientation))
    upright = np.asarray(ImageOps.exif_transpose(Image.open(io.BytesIO(data))))[..., 0]

    def centre(plane):
        rows, columns = np.indices(plane.shape) + 0.5
        return [np.average(axis, weights=plane) for axis in (columns, rows)]

    recipe = Recipe(size=(128, 160), background=0, **fields)
    pixels, placement = PREPROCESSOR.prepare(data, recipe)
    assert (pixels.dtype, placement.size) == (np.uint8, upright.shape[::-1])
    point = np.tile(centre(pixels[0]), 2)
    assert placement.boxes_to_photo(point)[:2] == pytest.approx(centre(upright), abs=2)
