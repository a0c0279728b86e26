"""The playground and /docs before a repository, whose models come, go and break."""

from playwright.sync_api import expect

from tests.pages.test_browser import choose
from tests.pages.test_tasks import open_model
from tests.repository.support import control
from tests.support.requests import ok, png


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
    expect(page.locator("[data-path='/v1/models/unused:predict']")).to_be_visible()
