import compileall
import gc
import os
import sys
from contextlib import nullcontext

import pytest

from tests.support import warm_starts
from tests.support.bulk import live_repository  # noqa: F401
from tests.support.services import HOPS, ROOT, every_front, run, running
from tests.support.tasks import task_front, task_fronts  # noqa: F401
from tests.support.theatre import _theatre, colours, stage, theatre  # noqa: F401

os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
sys.modules["openvino_telemetry"] = None
# As in the predictor. Idle OpenMP threads would spin on the cores that the other workers need.
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")


def pytest_configure(config):
    config.pluginmanager.register(_SharedServices())
    # Under PYTHONDONTWRITEBYTECODE, each of hundreds of processes would compile our source.
    if not hasattr(config, "workerinput"):
        for folder in ("src", "transformer/src", "predictor/src"):
            compileall.compile_dir(ROOT / folder, quiet=2)


@pytest.fixture(scope="session", autouse=True)
def _private_cache(tmp_path_factory):
    """Conversions go to a folder of this run's; downloaded models stay where they are."""
    from huggingface_hub.constants import HF_HOME

    os.environ.update(HF_HOME=HF_HOME, XDG_CACHE_HOME=str(tmp_path_factory.mktemp("cache")))
    warm_starts.note_environment()


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """The libraries' objects live to the end, and each full collection would walk them all."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


def pytest_unconfigure():
    gc.unfreeze()  # or some libraries report leaks


@pytest.hookimpl(wrapper=True)
def pytest_runtest_protocol(item):
    is_marked = bool(item.get_closest_marker("warm_starts"))
    with warm_starts.turned(is_marked and not item.config.getoption("cold_starts")):
        return (yield)


class _SharedServices:
    """A plugin, because a conftest.py below the root is not told of the session's fixtures."""

    @pytest.hookimpl(wrapper=True)
    def pytest_fixture_setup(self, fixturedef):
        """What the whole run shares starts as a user's does, whichever test comes first."""
        with warm_starts.turned(False) if fixturedef.scope == "session" else nullcontext():
            return (yield)


@pytest.fixture(scope="session")
def coffee():
    return (ROOT / "examples/coffee.jpg").read_bytes()


@pytest.fixture(scope="session")
def tiny_folder(tmp_path_factory):
    """The model `tiny` as an optimized folder: a predictor starts from it in a second."""
    folder = tmp_path_factory.mktemp("models") / "tiny"
    done = run("optimize", "--model", "tests/support/tiny.py:NearestColour", "--output", folder)
    assert done.returncode == 0, done.stderr
    return folder


@pytest.fixture(scope="session")
def tiny_fronts(tiny_folder):
    """Shared by the whole run: a test may call these services, but not stop or flood them."""
    with (
        running("predictor", "--model", tiny_folder) as predictor,
        every_front(predictor) as fronts,
    ):
        yield fronts


@pytest.fixture(params=["predictor", *HOPS])
def front(request, tiny_fronts):
    """`tiny`, reached directly and through each hop in turn."""
    return tiny_fronts[request.param]


def pytest_itemcollected(item):
    if {"tiny_folder", "_theatre", "zoo_fronts", "live_repository", "task_fronts"} & {
        *item.fixturenames
    }:
        item.add_marker("services")


def pytest_addoption(parser):
    parser.addoption("--no-skips", action="store_true", help="A test that would be skipped fails.")
    parser.addoption("--cold-starts", action="store_true", help="Ignore the marker warm_starts.")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    return _unskipped((yield), item.config)


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(collector):
    return _unskipped((yield), collector.config)


def _unskipped(report, config):
    if report.skipped and config.getoption("no_skips") and not hasattr(report, "wasxfail"):
        report.outcome, report.longrepr = "failed", f"--no-skips: {report.longrepr[-1]}"
    return report
