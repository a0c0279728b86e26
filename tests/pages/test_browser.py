"""The playground and /docs, in real Chromium."""

import base64
import io
import json
import re
import subprocess
import sys

import pytest
from PIL import Image
from playwright.sync_api import expect

from tests.imaging.pictures import HEIC
from tests.support.requests import b64, png
from tests.support.services import environment, running, wait_until

HOSTILE_LABEL = "<img src=x onerror=alert(1)>"
HOSTILE_NAME = '<i>it\'s $(touch x) "é".png'
CLIPBOARD = "navigator.clipboard.readText()"
SEND = """([kind, data]) => {
  const files = new DataTransfer();
  files.items.add(new File([Uint8Array.from(atob(data), (c) => c.charCodeAt(0))], `${kind}.png`));
  document.body.dispatchEvent(kind === "drop"
    ? new DragEvent(kind, { dataTransfer: files, bubbles: true, cancelable: true })
    : new ClipboardEvent(kind, { clipboardData: files, bubbles: true }));
}"""


def choose(page, data, name="photo.png"):
    page.set_input_files("#file", {"name": name, "mimeType": "image/png", "buffer": data})


def top_class(page):
    return expect(page.locator("#classes li span").first)


def log_in(page, service):
    page.goto(service.url)
    expect(page.get_by_label("API key")).to_be_focused()
    page.keyboard.type("sesame\n")
    expect(page.locator("#choose")).to_be_focused()


def test_only_a_browser_gets_the_page(front):
    assert front.http.get("/").json() == {"status": "alive"}
    response = front.http.get("/", headers={"accept": "text/html,*/*"})
    assert response.headers["content-type"] == "text/html; charset=utf-8"
    assert response.headers["vary"] == "accept"
    assert "default-src 'none'" in response.headers["content-security-policy"]
    assert front.http.get("/static/pages.py").status_code == 404


@pytest.mark.parametrize(("service", "stage"), [("predictor", "infer"), ("grpc-v2", "predictor")])
def test_a_photo_gets_bars_its_crop_and_timings(page, tiny_fronts, service, stage):
    wide, file = Image.new("RGB", (900, 300), "red"), io.BytesIO()
    wide.paste("blue", (300, 0, 600, 300))
    wide.save(file, "PNG")
    page.goto(tiny_fronts[service].url)
    with page.expect_file_chooser() as chooser:
        page.locator("#choose").press("Enter")
    chooser.value.set_files({"name": "a.png", "mimeType": "image/png", "buffer": file.getvalue()})
    top_class(page).to_have_text("blue")
    expect(page.locator("#classes li")).to_have_count(5)
    expect(page.locator("#stages span", has_text=stage)).to_be_visible()
    expect(page.locator("#crop")).to_be_visible()
    source = page.locator("#crop img").get_attribute("src").partition(",")[2]
    assert Image.open(io.BytesIO(base64.b64decode(source))).getcolors() == [(224**2, (0, 0, 255))]


def test_drop_paste_and_an_error_under_a_prefix(page, tiny_fronts):
    url = tiny_fronts["v2"].url

    def proxy(route):
        assert route.request.url.startswith(f"{url}/under/here/")
        route.continue_(url=route.request.url.replace("/under/here", ""))

    page.route(f"{url}/**", proxy)
    page.goto(f"{url}/under/here/")
    page.evaluate(SEND, ["drop", b64(png("yellow"))])
    top_class(page).to_have_text("yellow")
    expect(page.locator("#curl")).to_contain_text(f"{url}/under/here/v1/models/tiny:predict")
    choose(page, b"<b>not a photo</b>", "notes.txt")
    expect(page.get_by_role("alert")).to_contain_text("notes.txt: not an image (starts with '<b>")
    expect(page.locator("#result")).to_be_hidden()
    page.evaluate(SEND, ["paste", b64(png("cyan"))])
    top_class(page).to_have_text("cyan")
    expect(page.get_by_role("alert")).to_be_hidden()


def test_a_key_several_models_and_hostile_text_on_a_phone(page, zoo):
    page.set_viewport_size({"width": 340, "height": 700})
    page.goto(zoo["transformer"].url)
    page.get_by_label("API key").fill("wrong")
    page.keyboard.press("Enter")
    expect(page.get_by_role("alert")).to_contain_text("not this server's API key")
    log_in(page, zoo["transformer"])
    choose(page, png("red", (900, 300)), HOSTILE_NAME)
    top_class(page).to_have_text(HOSTILE_LABEL)
    expect(page.get_by_role("status")).to_contain_text(HOSTILE_NAME)
    assert page.locator("img[src=x], i").count() == 0
    assert page.evaluate("document.documentElement.scrollWidth") <= 340
    assert "sesame" not in page.content()
    page.get_by_label("Model", exact=True).select_option("rows")
    expect(page.locator("#other")).to_be_visible()
    assert len(json.loads(page.locator("#other").inner_text())) == 8


def test_the_copied_requests_run(page, zoo, tmp_path):
    (tmp_path / HOSTILE_NAME).write_bytes(png("blue"))
    log_in(page, zoo["predictor"])
    choose(page, png("blue"), HOSTILE_NAME)
    for name, interpreter in (("curl", "sh"), ("python", sys.executable)):
        page.locator(f"[data-copy={name}]").click()
        shown = page.locator(f"#{name}").text_content()
        wait_until(lambda shown=shown: page.evaluate(CLIPBOARD) == shown, "the copy", 30)
        done = subprocess.run(
            [interpreter, "-c", shown],
            cwd=tmp_path,
            env=environment({"PIXRELAY_API_KEY": "sesame", "no_proxy": "*"}),
            capture_output=True,
            text=True,
        )
        assert "blue" in done.stdout[:40], done.stderr
    assert [path.name for path in tmp_path.iterdir()] == [HOSTILE_NAME]


def test_a_hooks_answer_comes_once_the_server_is_back(page):
    hook = ("predictor", "--preprocess", "tests/client/hook.py")
    with running(*hook) as first:
        page.goto(first.url)
        expect(page.locator("#only-model")).to_have_text("hook")
    choose(page, b'say {"digit": 7}')
    expect(page.get_by_role("alert")).to_contain_text("can't be reached")
    with running(*hook, ports=first.ports):
        expect(page.locator("#other")).to_contain_text('"digit": 7')
    expect(page.locator("#pictures")).to_be_hidden()


def test_a_photo_waits_for_the_key_also_after_back(page, zoo):
    log_in(page, zoo["predictor"])
    page.get_by_role("link", name="API").click()
    page.go_back()
    expect(page.locator("#login")).to_contain_text("does not store it")
    choose(page, png("blue"))
    expect(page.get_by_role("alert")).to_have_text("Enter the server's API key to send photo.png.")
    page.keyboard.type("sesame\n")
    top_class(page).to_have_text("blue")


def test_every_dropped_file_is_answered_or_explained(page, tiny_fronts, tmp_path):
    page.goto(tiny_fronts["v2"].url)
    (tmp_path / "folder").mkdir()
    (tmp_path / "red.png").write_bytes(png("red"))
    (tmp_path / "notes.json").write_text('{"a": 1}')
    paths = [tmp_path / name for name in ("folder", "red.png", "notes.json")] + [
        HEIC / "plain.heic"
    ]
    data = {"items": [], "files": [*map(str, paths)], "dragOperationsMask": 1}
    devtools = page.context.new_cdp_session(page)
    for step in ("dragEnter", "dragOver", "drop"):
        devtools.send("Input.dispatchDragEvent", {"type": step, "x": 200, "y": 150, "data": data})
    top_class(page).to_have_text("red")
    expect(page.get_by_role("alert")).to_contain_text("folder: it can't be read")
    expect(page.get_by_role("alert")).to_contain_text("notes.json: this is JSON, not a photo")
    page.get_by_role("button", name="plain.heic").click()
    expect(page.locator("#needs")).to_contain_text("folder that holds plain.heic")
    expect(page.locator("#sent img")).to_be_visible()
    expect(page.locator("#crop")).to_be_visible()


def test_a_server_that_restarts_with_another_model(page, tiny_folder):
    with running("predictor", "--model", f"first={tiny_folder}") as first:
        page.goto(first.url)
        expect(page.locator("#only-model")).to_have_text("first")
    with running("predictor", "--model", f"second={tiny_folder}", ports=first.ports):
        choose(page, png("cyan"))
        top_class(page).to_have_text("cyan")
        expect(page.locator("#curl")).to_contain_text("second:predict")
        expect(page.locator("#notice")).to_contain_text("first is no longer served")


def test_docs_show_the_models_once_authorized_and_send_an_example(page, zoo):
    page.goto(f"{zoo['transformer'].url}/docs")
    page.get_by_role("button", name="Authorize", exact=True).click()
    page.locator(".auth-container input").fill("wrong")
    page.locator(".auth-btn-wrapper .authorize").click()
    expect(page.locator(".auth-container")).to_contain_text("not this server's API key")
    expect(page.locator(".auth-container")).not_to_contain_text("Authorized")
    page.locator(".auth-container input").fill("sesame")
    page.locator(".auth-btn-wrapper .authorize").click()
    page.locator(".close-modal").click()
    page.locator("[data-path='/v1/models/colours:predict']").click()
    for kind in ("application/octet-stream", "multipart/form-data") * 2:
        page.get_by_label("Request content type").select_option(kind)
        page.locator("input[type=file]").set_input_files("examples/coffee.jpg")
        page.get_by_label("Request content type").select_option("application/json")
        expect(page.locator("textarea")).to_have_value(re.compile('"b64": "iVBOR'))
    page.get_by_role("button", name="Execute").click()
    expect(page.locator(".live-responses-table")).to_contain_text(f'"label": "{HOSTILE_LABEL}"')
