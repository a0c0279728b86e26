"""Public suites, in the folder that PIXRELAY_TEST_IMAGES names. tests/README.md lists them."""

import os
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from pixrelay.errors import BadInputError
from tests.imaging.pictures import error, levels

FOLDER = os.environ.get("PIXRELAY_TEST_IMAGES")
pytestmark = pytest.mark.skipif(not FOLDER, reason="PIXRELAY_TEST_IMAGES is not set")


def each(pattern):
    paths = sorted(Path(FOLDER).glob(pattern)) if FOLDER else [Path(pattern)]
    assert paths, f"{FOLDER} has no {pattern}"
    return pytest.mark.parametrize("path", paths, ids=lambda path: path.name)


@each("pngsuite/*.png")
@pytest.mark.parametrize("background", [0, 255])
def test_pngsuite(path, background):
    with np.load(path.with_name("expected.npz")) as expected:
        rgba = expected[path.stem].astype(float)
    alpha = rgba[..., 3:] / 255
    flat = rgba[..., :3] * alpha + background * (1 - alpha)
    actual = levels(path.read_bytes(), flat.shape[:2], background=background)
    assert np.abs(actual - flat).max() <= 2


@each("orientation/*.jpg")
def test_orientation(path):
    upright = Image.open(path.with_name("Landscape_1.jpg")).resize((90, 60))
    assert error(levels(path.read_bytes(), (60, 90), mode="pad"), upright) < 3


@each("jpegsuite/*.jpg")
def test_jpegsuite(path):
    if "x12_" in path.name or "dnl" in path.name:
        with pytest.raises(BadInputError, match=r"12 bits|DNL"):
            levels(path.read_bytes())
    else:
        expected = Image.open(path).convert("RGB")
        assert error(levels(path.read_bytes(), expected.size[::-1]), expected) < 0.1


@each("heic/*.hei[cf]")
def test_heic(path):
    import pi_heif

    image = pi_heif.open_heif(path).to_pillow().convert("RGBA")
    flat = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image).convert("RGB")
    size = image.width * 64 // image.height, 64
    actual = levels(path.read_bytes(), size[::-1], mode="pad")
    # The iPhone photo is in Display P3, which the reference ignores.
    assert error(actual, flat.resize(size, Image.Resampling.BILINEAR)) < 4
