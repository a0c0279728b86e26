"""The playground and /docs before a repository, whose models come, go and break."""

import os
import shutil

from playwright.sync_api import expect

from tests.pages.test_browser import choose, top_class
from tests.pages.test_tasks import open_model
from tests.repository.support import control
from tests.support.colours import write_colours
from tests.support.requests import ok, png
from tests.support.services import running, transformer_for

READY = {"ready": True}


def test_the_snippets_can_name_the_version_that_answered(page, live_repository):
    name = live_repository.add("classification", "traffic: {2: 100}")
    open_model(page, live_repository.transformer, name)
    choose(page, png("red"))
    expect(page.locator("#answer h2")).to_have_text("Answer of version 2")
    expect(page.locator("#curl")).to_contain_text(f"{name}:predict")
    page.get_by_label("Always ask version 2").check()
    expect(page.locator("#curl")).to_contain_text(f"{name}/versions/2:predict")
    expect(page.locator("#python")).to_contain_text(f'"{name}", version="2"')


def test_the_page_says_that_the_chosen_model_has_gone(page, live_repository):
    name = live_repository.add()
    with page.expect_response(f"**/v2/models/{name}"):  # The page must first see it loaded.
        open_model(page, live_repository.predictor, name)
    ok(control(live_repository.predictor, "unload", name))
    choose(page, png("red"))
    expect(page.locator("#result")).to_be_visible()
    expect(page.locator("#notice")).to_contain_text(f"{name} is no longer served, so the page now")


def test_a_broken_model_is_named_and_the_others_work(page, live_repository):
    (folder := live_repository.root / "a-broken/1").mkdir(parents=True)
    (folder / "pixrelay.json").write_text("{")
    assert control(live_repository.predictor, "load", "a-broken").status_code == 400
    page.goto(live_repository.transformer.url)
    expect(page.locator("#notice")).to_contain_text("Failed to load: a-broken")
    choose(page, png("red"))
    expect(page.locator("#result")).to_be_visible()
    page.get_by_role("link", name="API").click()
    expect(page.locator(".info")).to_contain_text("can't be served, and the log says why: a-broken")
    # Only the first few are described, and other tests may have added some.
    [first, *_] = ok(live_repository.predictor.http.post("/v2/repository/index", json=READY))
    expect(page.locator(f"[data-path='/v1/models/{first['name']}:predict']")).to_be_visible()


def test_the_pages_load_none_of_a_thousand_lazy_models(page, tmp_path):
    original = write_colours(tmp_path / "original")
    for number in range(1000):
        shutil.copytree(original, tmp_path / f"models/m{number:03}/1", copy_function=os.link)
    flags = "--model-repository", tmp_path / "models", "--model-control=lazy", "--load-model=m500"
    with running("predictor", *flags) as back, transformer_for(back, "grpc-v2") as front:

        def loaded():
            index = ok(back.http.post("/v2/repository/index", json=READY))
            return [entry["name"] for entry in index]

        for service in (back, front):
            assert len(ok(service.http.get("/v1/models"))["data"]) == 1000
            document = ok(service.http.get("/openapi.json"))
            described = {path for path in document["paths"] if path.startswith("/serve/")}
            assert described == {"/serve/m500", "/serve/{model}"}
            assert "Models not shown: 999" in document["info"]["description"]
        asked = []
        page.on("request", lambda r: "/models/" in r.url and asked.append(r.url.rpartition("/")[2]))
        with page.expect_response("**/v2/models/m500"):
            page.goto(front.url)
        expect(page.locator("#model option")).to_have_count(1000)
        assert (asked, loaded()) == (["m500"], ["m500"])
        page.get_by_label("Model", exact=True).select_option("m999")
        choose(page, png("blue"))
        top_class(page).to_have_text("blue")
        assert "/serve/m007" in ok(front.http.get("/openapi.json?model=m007"))["paths"]
        assert loaded() == ["m500", "m999"]
