import os
import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.support.services import running, transformer_for

OFFLINE = [
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--no-proxy-server",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]


@pytest.fixture(scope="session")
def zoo():
    """Six models behind the key `sesame`, by the service that is called."""
    code = {"table": "table", "tokens": "Tokens", "weighed": "Weighed", "digits": "digits"}
    models = dict.fromkeys(("colours", "rows"), "tests/support/tiny.py:NearestColour")
    models |= {name: f"tests/pages/models.py:{maker}" for name, maker in code.items()}
    settings = ["--config", "tests/pages/models.yaml", "--api-key", "sesame", "--engine", "torch"]
    with (
        running("predictor", *(f"--model={n}={s}" for n, s in models.items()), *settings) as back,
        transformer_for(back, "grpc-v2", "--api-key", "sesame") as front,
    ):
        yield {"predictor": back, "transformer": front}


# Not for the session: while Playwright runs, its event loop keeps other tests from starting one.
@pytest.fixture(scope="module")
def browser():
    if not (chromium := shutil.which("chromium") or shutil.which("chromium-browser")):
        stop = pytest.fail if os.environ.get("CI") == "true" else pytest.skip
        stop("chromium is not on PATH; on Debian, run: apt-get install chromium")
    expect.set_options(timeout=60_000)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium, args=OFFLINE)


@pytest.fixture
def page(browser):
    """Fails its test on a script error, a breach of the CSP, or a request to another host."""
    faults = []
    with browser.new_context(permissions=["clipboard-read", "clipboard-write"]) as context:
        page = context.new_page()
        page.set_default_timeout(60_000)
        page.on("pageerror", faults.append)
        page.on("console", lambda m: "Security Policy" in m.text and faults.append(m.text))
        ours = ("http://127.0.0.1:", "blob:", "data:")
        page.on("request", lambda r: r.url.startswith(ours) or faults.append(r.url))
        yield page
    assert faults == []
