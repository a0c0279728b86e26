"""A repository whose models can be changed at an exact point in a run of `pixrelay predict`."""

import json
import os
import shutil
import subprocess
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from itertools import count
from pathlib import Path

import pytest
from click.testing import CliRunner

from pixrelay.cli import pixrelay
from tests.repository.support import control
from tests.support.colours import write_colours
from tests.support.requests import ok, png
from tests.support.services import PIXRELAY, Running, environment, running, transformer_for

# The strongest number in a red photo's answer has the index 0, 1 or 2, by the model's weights.
WEIGHTS = (0, 1, 2), (1, 0, 2), (1, 2, 0)
RED = png("red", (8, 8))
_NUMBERS = count()
# It holds the photo that ends in `hold` until the file `held` is deleted.
HOOK = """
import pathlib, time, pixrelay
class Preprocess:
    def preprocess(self, body, state, collect):
        if body.endswith(b"gone"):
            raise pixrelay.UnavailableError("gone")
        if body.endswith(b"hold"):
            (held := pathlib.Path({held!r})).touch()
            while held.exists():
                time.sleep(0.01)
        return body
"""


def write_model(folder, weights, task):
    shutil.rmtree(folder, ignore_errors=True)
    file = write_colours(folder, order=WEIGHTS[weights]) / "pixrelay.json"
    if task == "embedding":
        changes = {"version": 2, "task": task, "labels": None}
        file.write_text(json.dumps(json.loads(file.read_text()) | changes))
    return folder


@dataclass
class Repository:
    root: Path
    predictor: Running
    transformer: Running

    def add(self, task="embedding", config=""):
        """A model of this test's own, whose versions 1 and 2 have the weights 0 and 1."""
        name = f"model-{next(_NUMBERS)}"
        for version in (1, 2):
            write_model(self.root / name / str(version), version - 1, task)
        self.configure(name, config or "traffic: {1: 100}")
        return name

    def configure(self, name, config):
        (self.root / name / "config.yaml").write_text(config)
        ok(control(self.predictor, "load", name))

    def overwrite(self, name, task="embedding"):
        """Gives version 1 the weights 2. The transformer is not told."""
        write_model(self.root / name / "1", 2, task)
        ok(control(self.predictor, "load", name))


@pytest.fixture(scope="session")
def live_repository(tmp_path_factory):
    root = tmp_path_factory.mktemp("repository")
    write_model(root / "unused/1", 0, "embedding")
    flags = "--model-repository", root, "--model-control", "explicit", "--load-model", "unused"
    with running("predictor", *flags) as back, transformer_for(back, "grpc-v2") as front:
        yield Repository(root, back, front)


def predict(*args):
    """Runs the command in this process, which is quicker than starting one."""
    return CliRunner().invoke(pixrelay, ["predict", *map(str, args)])


@contextmanager
def started(folder, *args, program=None):
    """A command in progress. Afterwards, `out` and `err` hold what it printed."""
    command = [*((PIXRELAY[0], "-c", program) if program else PIXRELAY), *map(str, args)]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen(command, cwd=folder, env=environment(), text=True, **pipes) as process:
        try:
            yield process
            process.out, process.err = process.communicate(timeout=120)
        finally:
            process.kill()


@contextmanager
def paused_after_two(folder, *flags):
    """Runs `predict` on four photos. The third is a pipe, which is filled after the block."""
    for name in "abd":
        (folder / name).write_bytes(RED)
    os.mkfifo(folder / "c")
    with started(folder, "predict", *"abcd", "--concurrency", 1, *flags) as process:
        pipe = (folder / "c").open("wb")  # This waits until the command has come to that file.
        with suppress(BrokenPipeError), pipe:
            yield process
            pipe.write(RED)
