"""Transformers in front of two lazy predictors, which together hold more than either could."""

import shutil
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from types import SimpleNamespace

import pytest

from tests.repository.support import IMAGES, add_version, answering_version
from tests.support.calls import metric, send
from tests.support.requests import ok
from tests.support.services import running, transformer_for, wait_until

pytestmark = pytest.mark.warm_starts
MODELS = [f"m{n}" for n in range(40)]
SLOW_HOOK = """
import pathlib, time

class Preprocess:
    def load(self, local_file_name):
        (pathlib.Path({gate!r}) / "loading").touch()
        while not (pathlib.Path({gate!r}) / "open").exists():
            time.sleep(0.02)
"""


@pytest.fixture(scope="module")
def pods(tmp_path_factory):
    repository = tmp_path_factory.mktemp("lazy")
    first = add_version(repository, 1, "hot").parent
    for name in MODELS:
        shutil.copytree(first, repository / name)
    slow, gate = add_version(repository, 1, "slow"), tmp_path_factory.mktemp("gate")
    (slow / "hook.py").write_text(SLOW_HOOK.format(gate=str(gate)))
    (slow / "config.yaml").write_text("preprocess: hook.py")
    lazy = ("--model-repository", repository, "--model-control", "lazy")
    with ExitStack() as stack:
        predictors = [stack.enter_context(running("predictor", *lazy, wait_for=None)) for _ in "ab"]

        def front(hop, order):
            hosts = SimpleNamespace(
                host=",".join(each.host for each in order),
                grpc_host=",".join(each.grpc_host for each in order),
            )
            return stack.enter_context(transformer_for(hosts, hop, wait_for=None))

        fronts = [front("grpc-v2", predictors), front("grpc-v2", predictors[::-1])]
        fronts.append(front("v2", predictors))
        for each in fronts:
            each.wait_for("/v2/health/ready")
            wait_until(lambda f=each: metric(f, "predictors_ready") == 2, "both pods")
        yield SimpleNamespace(predictors=predictors, fronts=fronts, gate=gate)


def holders(pods, name):
    def held(predictor):
        index = ok(predictor.http.post("/v2/repository/index", json={"ready": True}))
        return {entry["name"] for entry in index}

    return [predictor for predictor in pods.predictors if name in held(predictor)]


def test_starting_listing_and_probing_load_nothing(pods):
    for front in pods.fronts:
        assert set(MODELS) < set(ok(front.http.get("/v1/models"))["models"])
        assert front.status("/v2/models/m39/ready") == 200
        assert front.status("/v2/models/absent/ready") == 404
        assert send(front, "v1", "absent", IMAGES).status == 404
        assert not metric(front, "requests_total", model="absent")
    assert not holders(pods, "m39")


def test_transformers_agree_on_one_home_for_each_model(pods):
    names = MODELS[:24]
    with ThreadPoolExecutor(2) as pool:
        for name in names:  # both transformers at once, so that neither can see the other's load
            assert set(pool.map(answering_version, pods.fronts[:2], [name] * 2)) == {1}
    homes = [holders(pods, name) for name in names]
    assert [len(home) for home in homes] == [1] * len(names)
    assert {home for (home,) in homes} == set(pods.predictors)
    for front in pods.fronts:
        assert metric(front, "retries_total") == 0


def test_a_model_is_used_where_it_is_already_loaded(pods):
    for n, name in enumerate(MODELS[24:36]):
        answering_version(predictor := pods.predictors[n % 2], name)
        for front in pods.fronts:
            answering_version(front, name)
        assert holders(pods, name) == [predictor]


def test_a_slow_load_holds_up_no_other_model_and_fails_no_predictor(pods):
    front = pods.fronts[0]
    with ThreadPoolExecutor(8) as pool:
        try:
            waiting = [pool.submit(send, front, "v1", "slow", IMAGES[:1]) for _ in range(8)]
            wait_until((pods.gate / "loading").exists, "the load")
            assert send(front, "v1", "slow", IMAGES[:1], deadline=0.2).status == 504
            for name in MODELS[:8]:
                answering_version(front, name)
            assert (metric(front, "predictors_ready"), metric(front, "retries_total")) == (2, 0)
        finally:
            (pods.gate / "open").touch()
    assert [caller.result().status for caller in waiting] == [200] * 8
    assert len(holders(pods, "slow")) == 1

    def status(_):
        return send(front, "v1", "slow", IMAGES[:1], deadline=6).status

    def has_tried_the_other_pod():
        assert set(pool.map(status, range(32))) == {200}
        return (pods.gate / "loading").exists()

    for switch in ("open", "loading"):  # a second copy can't load, so the first must answer all
        (pods.gate / switch).unlink()
    with ThreadPoolExecutor(16) as pool:
        try:
            wait_until(has_tried_the_other_pod, "a second load")
        finally:
            (pods.gate / "open").touch()


def test_a_hot_model_spreads(pods):
    def has_spread():
        assert set(pool.map(answering_version, pods.fronts[:1] * 32, ["hot"] * 32)) == {1}
        return len(holders(pods, "hot")) == 2

    with ThreadPoolExecutor(16) as pool:
        wait_until(has_spread, "a second copy")
