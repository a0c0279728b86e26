"""Follows the tutorial and the guides as a reader would, block by block.

- An `sh` or `python` block is run. A `bash` or `py` block is not, as it needs a cluster, a bucket,
  another library or the reader's own files.
- `pixrelay serve` keeps running until the page starts another server.
- A block whose first line is a comment with a path, such as `# build/hook.py`, is saved there.
- A `text` block is part of the output of the block before it, where `...` stands for anything.
"""

import doctest
import os
import re
import shlex
import shutil
import subprocess
import sys
import time
from contextlib import ExitStack
from pathlib import Path

import pytest

from pixrelay.process.ports import free_ports
from tests.support.services import ROOT, environment, running

pytestmark = pytest.mark.large

BLOCK = re.compile(r"^```(\w+)\n(.*?)^```", re.MULTILINE | re.DOTALL)
TUTORIAL = ROOT / "docs/tutorial.md"
GUIDES = [
    page
    for page in sorted(ROOT.glob("docs/*.md"))
    if page != TUTORIAL and re.search("^```sh$", page.read_text(), re.MULTILINE)
] + [ROOT / "examples/recording/README.md"]
WAIT_FOR_A_START = 600  # seconds, since DETR alone can take two minutes to convert
WAIT_FOR_A_POLL = 60  # seconds, since a change to a repository doesn't show at once


def follow(page, folder):
    ports = free_ports(2)
    env = {
        "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
        "PIXRELAY_URL": f"http://127.0.0.1:{ports[0]}",
        "PIXRELAY_CACHE_DIR": folder / "cache",
    }

    def output_of(language, code):
        program = [sys.executable] if language == "python" else ["bash", "-e"]
        done = subprocess.run(
            [*program, "-c", code], cwd=folder, env=environment(env), capture_output=True, text=True
        )
        assert done.returncode == 0, f"{code}\n{done.stdout}\n{done.stderr}"
        return done.stdout + done.stderr

    with ExitStack() as server:
        for language, code in BLOCK.findall(page.read_text().replace(":8080", f":{ports[0]}")):
            if path := re.match(r"# (build/\S+)\n", code):
                (file := folder / path[1]).parent.mkdir(parents=True, exist_ok=True)
                file.write_text(code)
            elif language == "sh" and code.startswith("pixrelay serve"):
                server.close()
                command = shlex.split(code.replace("\\\n", ""), comments=True)[1:]
                started = running(*command, wait_for=None, env=env, ports=ports, cwd=folder)
                server.enter_context(started).wait_for("/v2/health/ready", timeout=WAIT_FOR_A_START)
            elif language in ("sh", "python"):
                output = output_of(*(last := (language, code)))
            elif language == "text":
                deadline = time.monotonic() + WAIT_FOR_A_POLL
                while not shows(output, code):
                    assert last[1].startswith("curl") and time.monotonic() < deadline, output
                    time.sleep(1)
                    output = output_of(*last)


def shows(output, expected):
    flags = doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE
    return doctest.OutputChecker().check_output(f"...{expected.strip()}...", output, flags)


@pytest.fixture(scope="module")
def after_the_tutorial(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tutorial")
    for name in ("docs", "examples"):
        (folder / name).symlink_to(ROOT / name)
    follow(TUTORIAL, folder)
    return folder


@pytest.mark.parametrize("page", GUIDES, ids=lambda p: p.stem.replace("README", p.parent.name))
def test_a_guide_works_after_the_tutorial(page, after_the_tutorial, tmp_path):
    follow(page, shutil.copytree(after_the_tutorial, tmp_path / "clone", symlinks=True))
