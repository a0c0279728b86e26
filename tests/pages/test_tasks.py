"""Boxes, masks and vectors in the playground, in real Chromium."""

import pytest
from PIL import Image
from playwright.sync_api import expect

from tests.imaging.pictures import encode, exif
from tests.pages.test_browser import choose
from tests.support.requests import png
from tests.support.services import running, transformer_for

SEGMENTER = "examples/segmentation/model.py:NearestColour"
MODELS = {
    "boxes": "tests/pages/models.py:TwoBoxes",
    **dict.fromkeys(("masks", "cutout"), SEGMENTER),
    **dict.fromkeys(("vectors", "raw"), "tests/pages/models.py:Tokenised"),
}
TINT = "([x, y]) => [...mask.getContext('2d').getImageData(x, y, 1, 1).data]"


@pytest.fixture(scope="module")
def front():
    models = (f"--model={name}={spec}" for name, spec in MODELS.items())
    with (
        running("predictor", *models, "--config=tests/pages/tasks.yaml", "--engine=torch") as back,
        transformer_for(back, "grpc-v2") as transformer,
    ):
        yield transformer


def open_model(page, front, name):
    page.goto(front.url)
    page.get_by_label("Model", exact=True).select_option(name)


def test_boxes_lie_on_the_upright_photo_and_follow_the_slider(page, front):
    open_model(page, front, "boxes")
    choose(page, encode(Image.new("RGB", (400, 200)), "JPEG", exif=exif(6)))
    expect(page.locator(".box")).to_have_text(["<b>left</b> 90%"])
    expect(page.locator(".box")).to_be_visible()
    photo, box = (page.locator(name).bounding_box() for name in ("#sent img", ".box"))
    assert photo["height"] == 2 * photo["width"]
    assert box == pytest.approx(photo | {"width": photo["width"] / 2}, abs=1)
    page.get_by_label("Threshold").fill("0.2")
    expect(page.locator("#classes li span")).to_have_text(["<b>left</b>", "corner"])
    expect(page.locator("#curl")).to_contain_text("threshold=0.2")
    page.get_by_label("Threshold").fill("0.95")
    expect(page.get_by_role("status")).to_have_text("photo.png: 0 boxes")
    expect(page.locator(".box")).to_have_count(0)


def test_a_mask_tints_each_class_and_a_hooks_picture_is_shown(page, front):
    open_model(page, front, "masks")
    (picture := Image.new("RGB", (400, 200), (230, 210, 190))).paste("black", (0, 0, 100, 200))
    choose(page, encode(picture))
    expect(page.locator("#classes li span")).to_contain_text(["china", "shadow"])
    expect(page.locator("#mask")).to_be_visible()
    assert page.locator("#mask").bounding_box() == page.locator("#sent img").bounding_box()
    shadow, china = (page.evaluate(TINT, point) for point in ([50, 100], [300, 100]))
    assert [tint.index(max(tint[:3])) for tint in (shadow, china)] == [0, 1]  # red and green
    page.get_by_label("Model", exact=True).select_option("cutout")
    expect(page.locator("#file-answer")).to_have_js_property("naturalWidth", 400)
    expect(page.locator("#mask")).to_be_hidden()


def test_an_embedder_compares_the_photos(page, front):
    open_model(page, front, "vectors")
    colours = ("red", "yellow", "blue")
    files = [{"name": f"{c}.png", "mimeType": "image/png", "buffer": png(c)} for c in colours]
    page.set_input_files("#file", files)
    cosines = ["1.00", "0.71", "0.00", "0.71", "1.00", "0.00", "0.00", "0.00", "1.00"]
    expect(page.locator("#cosines td")).to_have_text(cosines)
    page.get_by_label("Model", exact=True).select_option("raw")
    expect(page.locator("#other")).to_contain_text("384 numbers")
    expect(page.locator("#likeness")).to_be_hidden()
    text = page.locator("#other").inner_text()
    assert ("pooler_output" in text, len(text) < 300) == (True, True)


@pytest.mark.parametrize(("change", "version"), [("traffic", 1), ("weights", 1), ("unload", 2)])
def test_one_model_answers_all_the_photos_of_a_drop(page, live_repository, change, version):
    name, requests = live_repository.add(), []

    def change_before_the_third(route):
        requests.append(route)
        if len(requests) == 3 and change == "weights":
            live_repository.overwrite(name)
        elif len(requests) == 3:
            kept = "1: 0, " if change == "traffic" else ""
            live_repository.configure(name, f"traffic: {{{kept}2: 100}}")
        route.continue_()

    page.route("**/*:predict*", change_before_the_third)
    open_model(page, live_repository.predictor, name)
    copy = {"name": "red.png", "mimeType": "image/png", "buffer": png("red")}
    page.set_input_files("#file", [copy] * 6)
    expect(page.locator("#cosines td")).to_have_count(36)
    assert page.locator("#cosines td").all_inner_texts() == ["1.00"] * 36
    expect(page.locator("#answer h2")).to_have_text(f"Answer of version {version}")


def test_docs_show_a_large_reply(page, front):
    page.goto(f"{front.url}/docs")
    page.locator("[data-path='/v1/models/raw:predict']").click()
    page.get_by_role("button", name="Execute").click()
    expect(page.locator(".live-responses-table")).to_contain_text("pooler_output")
