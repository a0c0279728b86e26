"""Instance masks, keypoints, tiles and pipelines in the playground, in real Chromium."""

import base64
import io

import numpy as np
import pytest
from PIL import Image
from playwright.sync_api import expect

from tests.imaging.pictures import encode, exif
from tests.pages.test_browser import choose
from tests.pages.test_tasks import open_model
from tests.support.requests import ok, png
from tests.support.spatial import instance_mask

CENTRES = """(dots) => dots.map((dot) => dot.getBoundingClientRect())
  .map(({ x, y, width, height }) => [x + width / 2, y + height / 2])"""
TURNED = encode(Image.new("RGB", (1500, 2100), "white"), "JPEG", exif=exif(6))
SIZE = 2100, 1500  # upright


@pytest.fixture
def front(task_fronts):
    return task_fronts["transformer"]


def tinted(page):
    file = base64.b64decode(page.evaluate("mask.toDataURL()").partition(",")[2])
    return np.asarray(Image.open(io.BytesIO(file)).getchannel("A")) > 0


def test_the_page_draws_masks_and_keypoints_on_the_upright_photo(page, front):
    entries = ok(front.http.post("/serve/figures?threshold=0.2", content=TURNED))
    open_model(page, front, "figures")
    choose(page, TURNED)
    expect(page.locator(".box")).to_have_count(1)
    for count in (1, 2):
        drawn = tinted(page)
        planes = Image.fromarray(np.any([*map(instance_mask, entries[:count])], 0))
        expected = np.asarray(planes.resize(drawn.shape[::-1], Image.Resampling.NEAREST))
        assert (drawn != expected).mean() < 1e-4 < 0.1 < expected.mean()
        expect(page.locator("#keypoints .bone")).to_have_count(18 * count)  # an ankle is hidden
        page.get_by_label("Threshold").fill("0.2")
        expect(page.locator(".box")).to_have_count(2)
    photo, dots = page.locator("#sent img").bounding_box(), page.locator("g:last-child .dot")
    seen = entries[0]["keypoints"][:-1]
    assert dots.all_text_contents() == [point["name"] for point in seen]
    places = np.array([(p["x"], p["y"]) for p in seen]) * photo["width"] / SIZE[0]
    places += photo["x"], photo["y"]
    np.testing.assert_allclose(dots.evaluate_all(CENTRES), places, atol=1)
    page.get_by_label("Model", exact=True).select_option("boxes")
    expect(page.locator("#keypoints *")).to_have_count(0)
    expect(page.locator("#mask")).to_be_hidden()


def test_the_page_shows_a_pipelines_classes_or_vectors_and_its_models(page, front):
    open_model(page, front, "named")
    (picture := Image.new("RGB", (400, 400), "blue")).paste("red", (0, 0, 200, 400))
    with page.expect_request("**/*:predict*threshold=0.5"):  # no crop that the page wouldn't show
        choose(page, encode(picture))
    expect(page.locator(".box")).to_contain_text(["<b>left</b> 90% (red "])
    expect(page.locator("#answer h2")).to_have_text("Answer from finder/1, namer/1")
    page.get_by_label("Threshold").fill("0.2")
    expect(page.locator("#classes small")).to_contain_text(["red", "blue"])
    page.get_by_label("Model", exact=True).select_option("embedded")
    expect(page.locator("#classes small")).to_have_text(["a vector of 3 numbers"] * 2)


def test_the_page_asks_for_tiles_and_its_snippets_do_too(page, front):
    photo, size = png("white", (600, 200)), page.get_by_label("Tile size")
    tiled = ok(front.http.post("/serve/boxes?tile=200&overlap=0&threshold=0.2", content=photo))
    open_model(page, front, "boxes")
    choose(page, photo)
    page.get_by_label("Threshold").fill("0.1")  # it is reset when the request is refused
    size.fill("20")
    size.press("Enter")
    expect(page.get_by_role("alert")).to_contain_text("Give a larger tile")
    size.fill("200")
    page.get_by_label("Overlap").fill("0")
    page.keyboard.press("Enter")
    expect(page.locator("#curl")).to_contain_text("?threshold=0.5&tile=200&overlap=0'")
    page.get_by_label("Threshold").fill("0.2")
    assert len(tiled) > 2
    expect(page.locator(".box")).to_have_count(len(tiled))
    expect(page.locator("#python")).to_contain_text("threshold=0.2, tile=200, overlap=0)")
    page.get_by_label("Model", exact=True).select_option("classes")
    expect(page.locator("#classes li span").first).to_have_text("white")
    expect(size).to_be_hidden()
    expect(page.locator("#curl")).not_to_contain_text("tile")
