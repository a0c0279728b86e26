"""The README's local commands run as written, and the manual is whole and current."""

import json
import os
import re
import runpy
import signal
import subprocess
import sys

import pytest

from pixrelay.cli import pixrelay
from pixrelay.process.ports import free_ports
from tests.support.services import ROOT, environment, wait_until

README = (ROOT / "README.md").read_text()
PAGES = [
    *ROOT.glob("*.md"),
    *(p for d in ("docs", "examples", "charts", "stress") for p in (ROOT / d).rglob("*.md")),
    ROOT / "bench/README.md",
    ROOT / "tests/README.md",
]


def blocks(language):
    """In the README, `sh` marks what runs locally, and `bash` what needs a cluster."""
    return re.findall(rf"^```{language}\n(.*?)^```", README, re.MULTILINE | re.DOTALL)


def test_the_readmes_local_commands_work(tmp_path):
    http_port, grpc_port = free_ports(2)
    env = environment({"PIXRELAY_HTTP_PORT": http_port, "PIXRELAY_GRPC_PORT": grpc_port})
    env.pop("MAKEFLAGS", None)  # or the ARGS of `make test` would reach `make run`
    env.pop("ARGS", None)
    log = tmp_path / "log"

    def output(*command):
        argv = [part.replace(":8080", f":{http_port}") for part in command]
        return subprocess.run(argv, cwd=ROOT, env=env, capture_output=True, check=True).stdout

    def suggested_command():
        assert server.poll() is None, log.read_text()
        return re.search(r"try: (curl .*)\n", log.read_text())

    start, curl, predict = blocks("sh")
    with log.open("w") as file:
        server = subprocess.Popen(
            start, shell=True, cwd=ROOT, env=env, stdout=file, stderr=file, process_group=0
        )
    try:
        suggested = wait_until(suggested_command, "the line to try", timeout=600)[1]
        assert b'"espresso"' in output("sh", "-c", suggested)
        ((shown,),) = json.loads(blocks("json")[0])["predictions"]
        answer = json.loads(output("sh", "-c", curl))
        assert answer == {"predictions": [[pytest.approx(shown, abs=1e-3)]]}
        assert b"espresso" in output("sh", "-c", predict)
        assert output(sys.executable, "-c", *blocks("python")) == b"espresso\n"
    finally:
        os.killpg(server.pid, signal.SIGTERM)
        server.wait(30)


def test_the_page_of_settings_is_current():
    generator = runpy.run_path(ROOT / "docs/settings.py")
    assert generator["PAGE"].read_text() == generator["render"](), "run `make docs`"


def test_every_page_of_the_manual_is_listed_in_the_readme():
    assert [page for page in ROOT.glob("docs/*.md") if f"(docs/{page.name})" not in README] == []


def test_the_commands_on_every_page_have_their_flags():
    """This also covers the blocks that no test can run."""
    text = "".join(page.read_text() for page in PAGES).replace("\\\n", "")
    commands = re.findall(r"(?:^|`)pixrelay ([a-z]+) (.*?)(?:`|$)", text, re.MULTILINE)
    used = {(name, flag) for name, rest in commands for flag in re.findall(r"--[\w-]+", rest)}
    known = {
        (name, flag)
        for name, command in pixrelay.commands.items()
        for option in command.params
        for flag in (*option.opts, *option.secondary_opts, "--help")
    }
    assert ("evaluate", "--against") in used
    assert used - known == set()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#\s]*)#?([^)\s]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            slugs = [re.sub(r"[^\w -]", "", text.lower()).replace(" ", "-") for text in headings]
            assert anchor in slugs, f"{path}#{anchor}"
