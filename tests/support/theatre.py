"""Fixtures around scripted_model.py, for tests that must hold or break a real model."""

import json
import os
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import pytest

from pixrelay.process.cpus import cpu_count
from tests.support.calls import metric, send
from tests.support.colours import write_colours
from tests.support.requests import png
from tests.support.services import HOPS, Running, every_front, running, wait_until

HOLD, RAISE, DROP_ROW, STATUS, EXIT = range(200, 205)
PUPPET = (
    "--model",
    "puppet=tests/support/scripted_model.py:Scripted",
    "--engine",
    "torch",
    "--device",
    "cpu",
)
BATCH, QUEUE = 4, 12
# With more lanes, each might take a single row, and no batch would be shared.
CORES = sorted(os.sched_getaffinity(0))[:2]
LANES = min(len(CORES), cpu_count())


def pictures(rows):
    return [png(tuple(row), (8, 8)) for row in rows]


@dataclass
class Theatre:
    folder: Path
    predictor: Running
    fronts: dict

    def batches(self):
        """What the model has been given since the test began."""
        return [json.loads(line) for line in (self.folder / "journal").read_text().splitlines()]

    def seen(self):
        return [row for batch in self.batches() for row in batch]

    def wait_for_queue(self, rows):
        wait_until(lambda: metric(self.predictor, "queue_rows") == rows, f"{rows} queued rows")

    @contextmanager
    def held(self):
        """Every lane is busy until the block ends. Gives a pool for callers that will wait."""
        (self.folder / "hold").touch()
        with ThreadPoolExecutor(LANES + 2 * QUEUE) as pool:
            try:
                for lane in range(LANES):
                    row = [HOLD, *divmod(lane, 256)]
                    pool.submit(send, self.predictor, "v1", "puppet", pictures([row]))
                    wait_until(lambda row=row: row in self.seen(), "a busy lane")
                yield pool
            finally:
                (self.folder / "hold").unlink()


@pytest.fixture(scope="session")
def _theatre(tmp_path_factory):
    folder = tmp_path_factory.mktemp("puppet")
    shared = ("--log-format", "json", "--log-level", "debug")
    bounds = ("--max-batch-size", BATCH, "--max-queue-size", QUEUE)
    env = {"PUPPET_FOLDER": folder}
    with (
        running(
            "predictor", *PUPPET, *bounds, *shared, env=env, cores=CORES, wait_for=None
        ) as predictor,
        every_front(predictor, *shared) as fronts,
    ):
        yield Theatre(folder, predictor, fronts)


@pytest.fixture
def theatre(_theatre):
    (_theatre.folder / "journal").write_text("")
    for front in _theatre.fronts.values():  # a transformer remembers a full queue for a moment
        wait_until(lambda f=front: send(f, "v1", "puppet", pictures([[0] * 3])).rows, "room", 20)
    (_theatre.folder / "journal").write_text("")
    return _theatre


@pytest.fixture(params=["predictor", *HOPS])
def stage(request, theatre):
    """The puppet, reached directly and through each hop in turn."""
    return theatre.fronts[request.param]


@pytest.fixture(scope="session")
def colours(tmp_path_factory):
    return write_colours(tmp_path_factory.mktemp("models") / "colours")
