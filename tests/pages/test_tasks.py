"""Boxes, masks and vectors in the playground, in real Chromium."""

import base64
import io
import json
from itertools import combinations

import pytest
from PIL import Image, ImageOps
from playwright.sync_api import expect

from tests.imaging.pictures import HEIC, encode, exif
from tests.pages.test_browser import choose
from tests.support.requests import b64, ok, png
from tests.support.spatial import mask_of
from tests.support.tasks import towers_folder
from tests.support.towers import shared_reference

TINT = "([x, y]) => [...mask.getContext('2d').getImageData(x, y, 1, 1).data]"
EDGES = """async () => {
  for (const _ of [1, 2]) await new Promise(requestAnimationFrame);  // the labels follow a resize
  return [...document.querySelectorAll("#boxes, .box span")].map((e) => e.getBoundingClientRect());
}"""
HOLD_NEXT_MASK = """() => {
  const decode = createImageBitmap;
  window.createImageBitmap = (file) => {
    window.createImageBitmap = decode;
    return new Promise((resolve) => {
      window.finishMask = async () => {
        resolve(await decode(file));
        await new Promise(requestAnimationFrame);
      };
    });
  };
}"""


@pytest.fixture
def front(task_fronts):
    return task_fronts["transformer"]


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


@pytest.mark.parametrize("kind", ["HEIC", "WEBP", "TIFF"])
def test_boxes_lie_on_an_upright_picture_whatever_the_browser_decodes(page, front, kind):
    (picture := Image.new("RGB", (1600, 400), "blue")).paste("red", (0, 0, 800, 400))
    if kind == "HEIC":
        file = (HEIC / "turned.heic").read_bytes()
    else:
        file = encode(picture, kind, exif=exif(6))
    (left,) = ok(front.http.post("/serve/boxes", content=file))
    open_model(page, front, "boxes")
    choose(page, file)
    expect(page.locator(".box")).to_be_visible()
    photo, box = (page.locator(name).bounding_box() for name in ("#sent img", ".box"))
    shape = 2 * left["box"]["xmax"] / left["box"]["ymax"]
    assert photo["width"] / photo["height"] == pytest.approx(shape, rel=0.01)
    assert box == pytest.approx(photo | {"width": photo["width"] / 2}, abs=1)
    if kind != "HEIC":
        source = page.locator("#sent img").get_attribute("src").partition(",")[2]
        drawn = Image.open(io.BytesIO(base64.b64decode(source)))
        upright = ImageOps.exif_transpose(Image.open(io.BytesIO(file))).resize(drawn.size)
        assert drawn.getpixel((9, 9)) == pytest.approx(upright.getpixel((9, 9)), abs=5)


def test_previews_come_through_a_predictors_hook(front):
    body = {"instances": [{"b64": b64(png("red", (width, 30)))} for width in (40, 3000)]}
    reply = ok(front.http.post("/v1/models/hooked-boxes:predict?previews=true", json=body))
    assert [(each["width"], each["height"]) for each in reply["previews"]] == [(40, 30), (3000, 30)]
    assert Image.open(io.BytesIO(base64.b64decode(reply["previews"][1]["b64"]))).width <= 1024


def test_every_label_is_whole_and_covers_no_other(page, front):
    open_model(page, front, "crowd")
    choose(page, png("white", (600, 400)))
    expect(page.locator(".box span:visible")).to_have_count(6)
    for width in (1280, 420):
        page.set_viewport_size({"width": width, "height": 720})
        frame, *labels = page.evaluate(EDGES)
        for label in labels:
            assert label["left"] >= frame["left"] - 1 <= label["right"] <= frame["right"] + 1
            assert label["top"] >= frame["top"] - 1 <= label["bottom"] <= frame["bottom"] + 1
        for a, b in combinations(labels, 2):
            across = min(a["right"], b["right"]) - max(a["left"], b["left"])
            assert min(across, min(a["bottom"], b["bottom"]) - max(a["top"], b["top"])) < 1


def test_the_slider_does_not_make_an_old_result_look_new(page, front):
    open_model(page, front, "boxes")
    choose(page, png("red"), "old.png")
    expect(page.get_by_role("status")).to_have_text("old.png: 1 box")
    held = []
    page.route("**/*:predict*", lambda route: held.append(route))
    with page.expect_request("**/*:predict*"):
        choose(page, png("blue"), "new.png")
    page.get_by_label("Threshold").fill("0.2")
    expect(page.locator(".box")).to_have_count(2)
    expect(page.get_by_role("status")).to_have_text("Sending new.png…")
    expect(page.locator("#result")).to_have_attribute("aria-busy", "true")
    held[0].continue_()
    expect(page.get_by_role("status")).to_have_text("new.png: 2 boxes")
    expect(page.locator("#result")).to_have_attribute("aria-busy", "false")


def test_a_mask_that_is_decoded_late_stays_off_the_next_photo(page, front):
    open_model(page, front, "masks")
    photos = {"dark": png("black", (400, 200)), "light": png((230, 210, 190), (200, 100))}
    files = [{"name": n, "mimeType": "image/png", "buffer": data} for n, data in photos.items()]
    page.set_input_files("#file", files)
    expect(page.get_by_role("status")).to_have_text("dark: shadow")
    page.evaluate(HOLD_NEXT_MASK)
    for name in photos:
        page.get_by_role("button", name=name).click()
    expect(page.get_by_role("status")).to_have_text("light: china")
    page.evaluate("finishMask()")
    assert page.evaluate("[mask.width, mask.height]") == [200, 100]
    expect(page.locator("#classes li span")).to_have_text(["china"])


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


def test_the_cutout_example_takes_a_heic(page, front):
    file = (HEIC / "turned.heic").read_bytes()
    mask = mask_of(ok(front.http.post("/serve/masks", content=file)))
    open_model(page, front, "cutout")
    choose(page, file)
    expect(page.locator("#file-answer")).to_have_js_property("naturalWidth", mask.shape[1])
    expect(page.locator("#file-answer")).to_have_js_property("naturalHeight", mask.shape[0])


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


def test_a_text_ranks_the_photos(page, front, tmp_path_factory, tmp_path):
    files = [tmp_path / f"{colour}.png" for colour in ("red", "yellow", "blue")]
    for file in files:
        file.write_bytes(png(file.stem))
    open_model(page, front, "towers")
    field = page.get_by_label("Rank the photos by a text")
    reference = shared_reference(towers_folder(tmp_path_factory))
    field.fill("a red shoe")
    page.set_input_files("#file", files)
    for text in ("a red shoe", "<b>two</b> cats"):
        field.fill(text)
        cosines = reference.photos(files) @ reference.texts([text])[0]
        expect(page.locator("#ranking")).to_have_attribute("aria-busy", "false")
        expect(page.locator("#ranks span")).to_have_text(
            [files[i].name for i in (-cosines).argsort()]
        )
        shown = [*map(float, page.locator("#ranks data").all_inner_texts())]
        assert shown == pytest.approx(sorted(cosines, reverse=True), abs=0.002)
    field.fill("a dog " * 64)
    expect(page.locator("#ranking")).to_contain_text("the limit is 64 tokens")
    expect(page.locator("#ranks li")).to_have_count(0)
    page.get_by_label("Model", exact=True).select_option("vectors")
    expect(field).to_be_hidden()
    expect(page.locator("#ranking")).to_be_hidden()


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


def test_docs_send_no_option_that_the_user_did_not_give(page, front):
    page.goto(f"{front.url}/docs?model=classes")
    page.locator("[data-path='/v1/models/classes:predict']").click()
    body = {"instances": [{"b64": b64(png("red"))}], "parameters": {"top_k": 1}}
    expect(page.locator("textarea")).to_contain_text("instances")
    page.locator("textarea").fill(json.dumps(body))
    with page.expect_response("**/*:predict*") as sent:
        page.get_by_role("button", name="Execute").click()
    assert sent.value.url.endswith(":predict")
    assert [each["label"] for each in sent.value.json()["predictions"][0]] == ["red"]


def test_docs_show_a_large_reply(page, front):
    page.goto(f"{front.url}/docs?model=raw")
    page.locator("[data-path='/v1/models/raw:predict']").click()
    page.get_by_role("button", name="Execute").click()
    expect(page.locator(".live-responses-table")).to_contain_text("pooler_output")
